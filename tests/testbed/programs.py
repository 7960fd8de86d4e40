"""Installing the programs that the servers run."""

import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from filelock import FileLock

MINIO_VERSION = "2025.01.20.14.49.07"
KUBERNETES_VERSION = "1.34.3"
SPARK_VERSION = "4.2.1"
# Neither Debian nor conda-forge packages HDFS, but this old PySpark bundles the servers of Hadoop 2.7.4.
SPARK_VERSION_WITH_HDFS = "3.0.1"

JAVA_HOME = Path("/usr/lib/jvm/default-java")
DEBIAN_JARS = Path("/usr/share/java")
DEBIAN_PACKAGES = (
    "busybox-static",
    "ceph-fuse",
    "ceph-mds",
    "ceph-mon",
    "ceph-osd",
    "chromium",
    "conntrack",
    "containerd",
    "containernetworking-plugins",
    "dataset-fashion-mnist",
    "default-jre-headless",
    "iproute2",
    "iptables",
    "libasm-java",
    "libjersey1-core-java",
    "libjersey1-server-java",
    "libjersey1-servlet-java",
    "libjsr311-api-java",
    "openssl",
    "postgresql-15",
    "procps",
    "python3.11-venv",
    "radosgw",
    "runc",
)


class InstallError(Exception):
    pass


def install():
    _install_debian_packages()
    hadoop_jars()
    minio()
    spark_venv()
    kubernetes()
    coredns()
    torch_python()


def hadoop_jars():
    return installed(f"hadoop-of-pyspark-{SPARK_VERSION_WITH_HDFS}", _unpack_hadoop)


def minio():
    return _from_conda(f"minio-{MINIO_VERSION}", f"minio-server={MINIO_VERSION}") / "minio"


def kubernetes():
    """The folder with its programs, etcd and helm."""
    parts = [f"kubernetes-{part}={KUBERNETES_VERSION}" for part in ("server", "node", "client")]
    return _from_conda(f"kubernetes-{KUBERNETES_VERSION}", *parts, "etcd=3.4.16", "kubernetes-helm=4.2.0")


def coredns():
    return _from_conda("coredns-1.8.4", "coredns=1.8.4") / "coredns"


def torch_python():
    """An environment that has PyTorch and nothing of Starloom's."""
    return _from_conda("pytorch", "python=3.12", "pytorch-cpu", "numpy", "nomkl") / "python"


def spark_venv():
    return installed(f"pyspark-{SPARK_VERSION}", _install_spark)


def installed(name, install_into):
    """The cache's folder `name`, filled on first use.

    A marker tells a finished folder from an interrupted one. Renaming it into place would not do, because
    virtual environments hold their own path.
    """
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "starloom/testbed"
    folder = cache / name
    marker = folder / ".installed"
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(cache / f"{name}.lock"):
        if not marker.exists():
            print(f"Installing {folder}", file=sys.stderr)
            shutil.rmtree(folder, ignore_errors=True)
            install_into(folder)
            marker.touch()
    return folder


def _install_debian_packages():
    if not shutil.which("dpkg-query"):
        raise InstallError("The testbed takes its servers from Debian 12, and this system has no dpkg.")
    query = ["dpkg-query", "--show", "--showformat=${Package} ${db:Status-Status}\n", *DEBIAN_PACKAGES]
    states = subprocess.run(query, capture_output=True, text=True, check=False).stdout.splitlines()
    missing = [package for package in DEBIAN_PACKAGES if f"{package} installed" not in states]
    if not missing:
        return
    if os.geteuid() != 0:
        raise InstallError(f"The testbed lacks packages. As root, run: apt-get install {' '.join(missing)}")
    print(f"Installing {' '.join(missing)}", file=sys.stderr)
    apt = ["env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "--option", "DPkg::Lock::Timeout=300"]
    run(*apt, "update")
    run(*apt, "install", "--yes", "--no-install-recommends", *missing)


def _unpack_hadoop(folder):
    folder.mkdir()
    with tempfile.TemporaryDirectory() as downloads:
        _pip(sys.executable, "download", "--no-deps", "-d", downloads, f"pyspark=={SPARK_VERSION_WITH_HDFS}")
        [release] = Path(downloads).iterdir()
        with tarfile.open(release) as archive:
            for member in archive:
                path = Path(member.name)
                if path.match("deps/jars/*.jar"):
                    (folder / path.name).write_bytes(archive.extractfile(member).read())


def _from_conda(name, *packages):
    def create(folder):
        if not shutil.which("micromamba"):
            raise InstallError(f"The testbed installs {name} with `micromamba`. Put that on PATH.")
        where = ["--root-prefix", folder.parent / "mamba", "--prefix", folder]
        run(
            "micromamba",
            "create",
            "--yes",
            *where,
            "--override-channels",
            "--channel",
            "conda-forge",
            *packages,
        )

    return installed(name, create) / "bin"


def _install_spark(folder):
    run(sys.executable, "-m", "venv", folder)
    _pip(folder / "bin/python", "install", f"pyspark=={SPARK_VERSION}")


def _pip(python, *arguments):
    # Each Spark release is hundreds of megabytes, which pip's cache would hold a second time.
    run(python, "-m", "pip", "--no-cache-dir", *arguments)


def run(*command, **options):
    done = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False, **options
    )
    if done.returncode != 0:
        raise InstallError(f"`{' '.join(map(str, command))}` failed:\n{done.stdout[-4000:]}")
