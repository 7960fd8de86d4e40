"""Giving a worker its GPU, and learning from NCCL's log how the GPUs really talk."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from starloom.errors import StarloomError

GDR, LOCAL = "GPUDirect RDMA", "NCCL within one pod"
#: The slowest first.
_TRANSPORTS = _SOCKETS, _RDMA, _, _ = ("NCCL over sockets", "RDMA through host memory", GDR, LOCAL)

# Only a channel's line proves anything. "GPU Direct RDMA Enabled for HCA" says that it could be used.
_CHANNEL = re.compile(r"NCCL INFO (?:Channel|CollNet) .* via (?:COLL)?NET/(?P<net>[^/\n]+)(?P<rest>.*)")


def take_gpu(local_rank: int, nccl_log: Path) -> None:
    os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_FILE=str(nccl_log))
    import tensorflow as tf

    if local_rank >= len(gpus := tf.config.list_physical_devices("GPU")):
        raise StarloomError(
            f"resources.gpu: TensorFlow sees {len(gpus)} GPUs, and needs {local_rank + 1} here. "
            "Check that the image has the CUDA libraries, and the node a driver."
        )
    tf.config.set_visible_devices(gpus[local_rank], "GPU")
    tf.config.experimental.set_memory_growth(gpus[local_rank], True)


def transports_in(nccl_log: str) -> set[str]:
    """Those of one worker's channels to other pods."""
    return {
        _SOCKETS if channel["net"] == "Socket" else GDR if "GDRDMA" in channel["rest"] else _RDMA
        for channel in _CHANNEL.finditer(nccl_log)
    }


def judge_transport(found: Iterable[str], *, is_one_pod: bool, is_gdr_required: bool) -> str:
    """A job is as fast as its slowest channel. If NCCL opened none, Horovod did not use it."""
    transport = min(found, key=_TRANSPORTS.index, default=LOCAL if is_one_pod else "Gloo")
    if is_gdr_required and transport not in (GDR, LOCAL):
        raise StarloomError(
            f'resources.gdr is "required", and the workers exchange through {transport}. Check that the '
            "image's Horovod is built for NCCL, that nodes have nvidia-peermem or DMA-BUF, and the site "
            "profile's rdma.gdr_level."
        )
    return transport
