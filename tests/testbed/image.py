"""Images for pods, assembled from this machine's own files because none can be pulled.

The Dockerfiles' scripts install Starloom into a folder. Importing its gigabytes would take minutes each time,
so pods mount that folder, and the image holds only what a base image would.
"""

import hashlib
import io
import json
import os
import re
import subprocess
import tarfile
from pathlib import Path

from tests.testbed import programs

IMAGE, SANDBOX, BARE = (f"localhost/{name}:test" for name in ("starloom", "sandbox", "bare"))

_ROOT = Path(__file__).parents[2]
_SCRIPTS = _ROOT / "training_images"
_PYTHON, _STDLIB = Path("/usr/bin/python3.11"), Path("/usr/lib/python3.11")
#: What binary wheels expect of a system, beyond what Python itself links to.
_SYSTEM_LIBRARIES = (
    "stdc++.so.6",
    "gcc_s.so.1",
    "dl.so.2",
    "pthread.so.0",
    "rt.so.1",
    "util.so.1",
    "resolv.so.2",
)


def libraries():
    """The part that needs the network."""
    script = _SCRIPTS / "install-libraries.sh"

    def install(folder):
        programs.run(
            script, folder, "server", "serving", cwd=_ROOT, env=os.environ | {"PYTHON": str(_PYTHON)}
        )

    return programs.installed(f"image-{_digest([script, _ROOT / 'requirements.txt'])}", install)


def environment():
    """The folder that pods mount, with Starloom as it is now."""
    folder = libraries()
    sources = [
        path for top in ("src", "dags", "operators", "storage") for path in (_ROOT / top).rglob("*.py")
    ]
    marker, digest = folder / ".starloom", _digest([*sources, *_SCRIPTS.iterdir()])
    if not marker.exists() or marker.read_text() != digest:
        for script in ("install-starloom.sh", "install-training.sh"):
            programs.run(_SCRIPTS / script, folder, cwd=_ROOT, env=os.environ | _variables(folder))
        marker.write_text(digest)
    return folder


def write_archive(path, folder=None):
    """For `ctr images import`. With the `environment`'s folder, it holds `IMAGE` too."""
    shell = _layer(_add_shell)
    images = {
        SANDBOX: ([shell], {"Entrypoint": ["/bin/sh", "-c", "trap exit TERM; sleep inf & wait"]}),
        BARE: ([shell], {"Env": ["PATH=/bin"]}),
    }
    if folder:
        variables = _variables(folder) | {"PATH": f"{folder}/bin:/bin"}
        images[IMAGE] = [shell, _layer(_add_python)], {"Env": [f"{k}={v}" for k, v in variables.items()]}
    files, manifest = {}, []
    for name, (layers, config) in images.items():
        digests = [hashlib.sha256(layer).hexdigest() for layer in layers]
        rootfs = {"type": "layers", "diff_ids": [f"sha256:{digest}" for digest in digests]}
        described = json.dumps({"architecture": "amd64", "os": "linux", "config": config, "rootfs": rootfs})
        files |= dict(zip(digests, layers, strict=True)) | {f"{len(manifest)}.json": described.encode()}
        manifest.append({"Config": f"{len(manifest)}.json", "RepoTags": [name], "Layers": digests})
    with tarfile.open(path, "w") as archive:
        for name, content in (files | {"manifest.json": json.dumps(manifest).encode()}).items():
            _add(archive, name, content)


def _variables(folder):
    """As in the Dockerfiles."""
    return {"NUMBA_CACHE_DIR": f"{folder}/kernels", "NUMBA_CPU_NAME": "x86-64-v3", "NUMBA_CPU_FEATURES": ""}


def _digest(paths):
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(paths))).hexdigest()[:12]


def _layer(fill):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w", dereference=True) as layer:
        fill(layer)
    return buffer.getvalue()


def _add(archive, name, content=b"", **fields):
    entry = tarfile.TarInfo(name)
    for field, value in (fields | {"size": len(content)}).items():
        setattr(entry, field, value)
    archive.addfile(entry, io.BytesIO(content))


def _add_shell(layer):
    layer.add("/bin/busybox")
    for command in ("sh", "sleep"):
        _add(layer, f"bin/{command}", type=tarfile.SYMTYPE, linkname="busybox")
    _add(layer, "tmp", type=tarfile.DIRTYPE, mode=0o1777)


def _add_python(layer):
    layer.add(_PYTHON)
    layer.add(_STDLIB, filter=lambda entry: None if entry.name.endswith(("/test", "-linux-gnu")) else entry)
    linked = subprocess.check_output(["ldd", _PYTHON, *_STDLIB.glob("lib-dynload/*.so")], text=True)
    named = [f"/lib/x86_64-linux-gnu/lib{name}" for name in _SYSTEM_LIBRARIES]
    for library in {*re.findall(r"(/\S+) \(", linked), *named}:
        layer.add(library)
    _add(layer, "etc/passwd", b"starloom:x:50000:50000::/tmp:/bin/sh\n")
