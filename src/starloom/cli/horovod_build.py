"""The recipe that builds Horovod against the installed TensorFlow."""

import importlib
import importlib.metadata
import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from filelock import FileLock
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeElapsedColumn

from starloom.errors import StarloomError
from starloom.home import cache

RELEASE = "horovod==0.28.1"

BUILD_ENVIRONMENT = {
    "HOROVOD_WITH_TENSORFLOW": "1",
    "HOROVOD_WITH_GLOO": "1",
    "HOROVOD_WITHOUT_MPI": "1",
    "HOROVOD_WITHOUT_PYTORCH": "1",
    "HOROVOD_WITHOUT_MXNET": "1",
    "HOROVOD_WITHOUT_NVTX": "1",
    # Gloo's CMake files ask for a policy version that CMake 4 no longer has.
    "CMAKE_POLICY_VERSION_MINIMUM": "3.5",
}

# Horovod's xla_mpi_ops.cc needs headers that TensorFlow stopped shipping in 2.19, and is skipped
# when TENSORFLOW_VERSION is low. That file alone tests the macro before Eigen is included, so this
# definition is 0 there and large everywhere else, and the source needs no patch.
_VERSION_FLAGS = "-w -UTENSORFLOW_VERSION -DTENSORFLOW_VERSION=EIGEN_WORLD_VERSION*1000000000"

# On a GPU it asks for a CUDA stream through a function that TensorFlow no longer has.
_STREAM_CALL = re.compile(r"stream_executor::gpu::AsGpuStreamValue\(\s*(device_context->stream\(\))\)")
_STREAM_HANDLE = r"(GpuStreamHandle)\1->platform_specific_handle().stream"


def tensorflow_version() -> str:
    try:
        return importlib.metadata.version("tensorflow")
    except importlib.metadata.PackageNotFoundError:
        raise StarloomError(
            "TensorFlow is not installed. Install Starloom with its `training` or `all` extra."
        ) from None


def built_for() -> str | None:
    """The TensorFlow version that the installed Horovod was built against, if there is one."""
    found = importlib.util.find_spec("horovod")
    if found is None or found.origin is None:
        return None
    versions = json.loads(Path(found.origin).with_name("metadata.json").read_text())
    return str(versions.get("tensorflow"))


def compiler() -> str | None:
    return shutil.which(os.environ.get("CXX", "c++"))


def ensure_installed(console: Console) -> None:
    """Install Horovod unless one that fits this TensorFlow is there, building it at most once."""
    tensorflow = tensorflow_version()
    if built_for() == tensorflow:
        return
    build = [
        sysconfig.get_config_var("SOABI"),
        "tensorflow",
        tensorflow,
        os.environ.get("HOROVOD_GPU_OPERATIONS"),
    ]
    folder = cache() / "horovod" / "-".join(filter(None, build))
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        wheel = next(folder.glob("*.whl"), None) or _build(folder, console)
    installed = subprocess.run(
        _pip("install", "--force-reinstall", "--no-index", str(wheel)),
        capture_output=True,
        text=True,
        check=False,
    )
    if installed.returncode:
        raise StarloomError(f"{wheel} could not be installed:\n{installed.stderr}")
    importlib.invalidate_caches()
    console.print(f"Installed Horovod for TensorFlow {tensorflow}.")


def _pip(*arguments: str) -> list[str]:
    return [sys.executable, "-m", "pip", *arguments, "--no-deps"]


def _build(folder: Path, console: Console) -> Path:
    log = folder / "build.log"
    columns = ("{task.description}", BarColumn(), TaskProgressColumn(), TimeElapsedColumn())
    console.print("Building Horovod. This takes a few minutes, once per TensorFlow version.")
    with (
        tempfile.TemporaryDirectory(dir=folder) as scratch,
        log.open("w") as record,
        Progress(*columns, console=console) as progress,
        subprocess.Popen(
            _pip(
                "wheel", "-v", "--no-build-isolation", "--no-cache-dir", "-w", scratch, _source(Path(scratch))
            ),
            env=_environment(),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        ) as build,
    ):
        bar = progress.add_task("Compiling", total=100)
        for line in build.stdout or ():
            record.write(line)
            if percent := re.match(r"\s*\[\s*(\d+)%\]", line):
                progress.update(bar, completed=int(percent[1]))
        if build.wait():
            raise StarloomError(f"Horovod did not build. The compiler's output is in {log}.")
        [wheel] = Path(scratch).glob("*.whl")
        return wheel.rename(folder / wheel.name)


def _source(scratch: Path) -> str:
    """What pip is to build. Only Horovod's code for GPUs needs a change."""
    if not os.environ.get("HOROVOD_GPU_OPERATIONS"):
        return RELEASE
    command = _pip("download", "--no-build-isolation", "--dest", str(scratch), RELEASE)
    fetched = subprocess.run(command, env=_environment(), capture_output=True, text=True, check=False)
    if fetched.returncode:
        raise StarloomError(f"Horovod's source could not be fetched:\n{fetched.stderr}")
    shutil.unpack_archive(next(scratch.glob("*.tar.gz")), scratch, filter="data")
    [operations] = scratch.glob("*/horovod/tensorflow/mpi_ops.cc")
    operations.write_text(_STREAM_CALL.sub(_STREAM_HANDLE, operations.read_text()))
    return str(operations.parents[2])


def _environment() -> dict[str, str]:
    found = compiler()
    if found is None:
        raise StarloomError(
            "Horovod needs a C++ compiler, and none was found. Install g++, or name one in $CXX."
        )
    banner = subprocess.run([found, "--version"], capture_output=True, text=True, check=True).stdout
    # GCC's -gtoggle cancels the -g that Horovod adds last, which would double the build time.
    flags = _VERSION_FLAGS if "clang" in banner else f"{_VERSION_FLAGS} -gtoggle"
    return {
        **os.environ,
        **BUILD_ENVIRONMENT,
        "CXXFLAGS": flags,
        "MAKEFLAGS": f"-j{min(len(os.sched_getaffinity(0)), 8)}",
        # CMake comes from this environment, which may not be the active one.
        "PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")]),
    }
