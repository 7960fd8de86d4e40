"""The settings that a worker's libraries read from its environment."""

import os
from pathlib import Path

from starloom.spec.resources import Resources


def process_settings(*, gpu: bool = False) -> dict[str, str]:
    """Those that are read when a process starts or imports, and so must be the same for every job."""
    defaults = {
        "TF_CPP_MIN_LOG_LEVEL": "2",
        "HOROVOD_LOG_LEVEL": "fatal",
        "XLA_FLAGS": "--xla_cpu_prefer_vector_width=512",
        # A step frees and allocates the same few megabytes. Keep them, and spare the page faults.
        "MALLOC_MMAP_THRESHOLD_": str(32 * 2**20),
        "MALLOC_TRIM_THRESHOLD_": str(512 * 2**20),
        "MALLOC_TOP_PAD_": str(64 * 2**20),
        "ARROW_DEFAULT_MEMORY_POOL": "system",
    }
    required = {
        "KERAS_BACKEND": "tensorflow",
        "OPENBLAS_NUM_THREADS": "1",
        "PYTHONUNBUFFERED": "1",
        # A model that iterates over a set must build the same layers on every worker.
        "PYTHONHASHSEED": "0",
    }
    if gpu:
        defaults["XLA_FLAGS"] += " --xla_gpu_deterministic_ops=true"
    else:
        required["CUDA_VISIBLE_DEVICES"] = ""
    return {name: os.environ.get(name, value) for name, value in defaults.items()} | required


def job_settings(resources: Resources, compiled: Path | None = None) -> dict[str, str]:
    """Those that TensorFlow reads when it is first used. `compiled` keeps XLA's programs for later jobs."""
    threads = resources.threads or max(1, len(os.sched_getaffinity(0)) // resources.workers)
    settings = {"TF_NUM_INTRAOP_THREADS": str(threads)}
    if compiled:
        # XLA finds a program by its graph alone, though it also divides the work among the threads.
        flag = f'--tf_xla_persistent_cache_directory="{compiled}/{threads}"'
        settings["TF_XLA_FLAGS"] = f"{os.environ.get('TF_XLA_FLAGS', '')} {flag}"
    return settings
