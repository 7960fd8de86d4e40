"""`starloom doctor`: what is missing, and how to get it."""

import importlib.metadata
import os
import subprocess
import sys
from collections.abc import Iterator
from typing import NamedTuple

import typer

from starloom.cli import horovod_build
from starloom.cli.output import AsJson, show, show_table
from starloom.client import Client
from starloom.errors import StarloomError

_EXTRAS = {
    "training": ("tensorflow", "keras", "numba", "pyarrow", "safetensors"),
    "server": ("fastapi", "uvicorn", "sqlalchemy", "alembic", "cryptography"),
    "airflow": ("apache-airflow",),
}


class Finding(NamedTuple):
    check: str
    ok: bool
    detail: str


def doctor(as_json: AsJson = False) -> None:
    """Check this installation. Exits with 1 if something is missing."""
    findings = list(_examine())
    healthy = all(finding.ok for finding in findings)
    if as_json:
        show({"ok": healthy, "checks": [finding._asdict() for finding in findings]}, as_json)
    else:
        show_table(["check", "ok", ""], findings)
    raise typer.Exit(0 if healthy else 1)


def _examine() -> Iterator[Finding]:
    yield Finding("system", sys.platform == "linux", f"{sys.platform}; workers need Linux")
    extras = {extra: _check_extra(extra) for extra in _EXTRAS}
    yield from extras.values()
    if extras["training"].ok:
        yield _check_horovod()
    if extras["server"].ok or os.environ.get("STARLOOM_URL"):
        yield _check_server()


def _check_extra(extra: str) -> Finding:
    try:
        found = [f"{name} {importlib.metadata.version(name)}" for name in _EXTRAS[extra]]
    except importlib.metadata.PackageNotFoundError as error:
        return Finding(
            f"{extra} extra", False, f"{error.name} is missing. Install Starloom with [{extra}] or [all]."
        )
    return Finding(f"{extra} extra", True, ", ".join(found))


def _check_horovod() -> Finding:
    built, needed = horovod_build.built_for(), horovod_build.tensorflow_version()
    if built != needed:
        problem = f"It was built for TensorFlow {built}, not {needed}." if built else "It is not installed."
        first = "Run" if horovod_build.compiler() else "Install a C++ compiler, such as g++, and run"
        return Finding("horovod", False, f"{problem} {first} `starloom install-horovod`.")
    loaded = subprocess.run(
        [sys.executable, "-c", "import horovod.tensorflow"], capture_output=True, text=True, check=False
    )
    if loaded.returncode:
        reason = loaded.stderr.strip().rpartition("\n")[2]
        return Finding(
            "horovod",
            False,
            f"It does not load ({reason}). Uninstall it, and run `starloom install-horovod`.",
        )
    return Finding("horovod", True, f"built for TensorFlow {built}")


def _check_server() -> Finding:
    try:
        return Finding("server", True, f"answers; checkpoints go to {Client().spaces()[0].store}")
    except (StarloomError, OSError) as error:
        return Finding("server", False, str(error))
