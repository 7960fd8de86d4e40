"""Doing ahead of time what every worker would do first. Images run this, and so hold the compiled kernels."""

import gc
import traceback
from importlib import import_module

#: The libraries that bring their own libcurl or OpenSSL come before TensorFlow, which exports its own.
_MODULES = (
    *("starloom.worker.rank", "starloom.storage.s3", "starloom.storage.hdfs", "safetensors.numpy"),
    *("starloom.worker.training", "starloom.feed.prediction", "starloom.feed.streaming"),
    *("starloom.worker.supervised", "tensorboardX"),
)


def warm_up() -> None:
    """This never starts TensorFlow's runtime, so the process can still be forked."""
    gc.disable()
    try:
        _load()
    except Exception:
        # A worker that needs what failed here fails too, where its user sees why.
        traceback.print_exc()
    gc.freeze()
    gc.enable()


def _load() -> None:
    for module in _MODULES:
        import_module(module)
    import_module("starloom.feed.rehearsal").rehearse()
    import_module("starloom.training.communicator").preload()


if __name__ == "__main__":
    _load()
