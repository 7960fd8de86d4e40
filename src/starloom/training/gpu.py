"""Giving a worker its GPU, and learning from NCCL's log how the GPUs really talk."""

import os
import re
import resource
from collections.abc import Iterable
from pathlib import Path

from starloom.errors import StarloomError

GDR, LOCAL = "GPUDirect RDMA", "NCCL within one pod"
#: The slowest first.
_TRANSPORTS = _SOCKETS, _RDMA, _, _ = ("NCCL over sockets", "RDMA through host memory", GDR, LOCAL)

_PINNED_BYTES = 2**30

# Only a channel's line proves anything. "GPU Direct RDMA Enabled for HCA" says that it could be used.
_CHANNEL = re.compile(r"NCCL INFO (?:Channel|CollNet) .* via (?:COLL)?NET/(?P<net>[^/\n]+)(?P<rest>.*)")


def log_nccl_to(path: Path) -> None:
    os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_FILE=str(path))


def choose_gpu(local_rank: int) -> None:
    import tensorflow as tf

    if local_rank >= len(gpus := tf.config.list_physical_devices("GPU")):
        raise StarloomError(
            f"resources.gpu: TensorFlow sees {len(gpus)} GPUs, and needs {local_rank + 1} here. "
            "Check that the image has the CUDA libraries, and the node a driver."
        )
    tf.config.set_visible_devices(gpus[local_rank], "GPU")
    tf.config.experimental.set_memory_growth(gpus[local_rank], True)


def allow_pinning(*, is_gdr_required: bool) -> None:
    """RDMA pins memory. IPC_LOCK lifts the limit on that only for root, which no worker is."""
    _, most = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (most, most))
    if os.environ.get("NCCL_IB_DISABLE") == "0" and 0 <= most < _PINNED_BYTES:
        why = f"pods may lock only {most >> 20} MiB. Give containerd LimitMEMLOCK=infinity."
        if is_gdr_required:
            raise StarloomError(f'resources.gdr is "required", and {why}')
        print(f"RDMA is off, because {why}")
        os.environ["NCCL_IB_DISABLE"] = "1"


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
