"""A real node for a control plane: containerd, the kubelet, kube-proxy and CoreDNS.

It changes nothing of the machine's. Its pods stay in the caller's cgroups, so no limit of theirs is enforced.
"""

import json
import resource
import shutil
from contextlib import suppress
from pathlib import Path

import psutil

from tests.testbed import image, programs
from tests.testbed.kubernetes import HOST, SERVICES
from tests.testbed.server import Server

NAME = "real"
_PODS = "10.244.0.0/24"


class Node(Server):
    def __init__(self, folder, plane):
        super().__init__(folder)
        self._plane = plane
        self._environment = plane.environment | {
            "PATH": f"{programs.coredns().parent}:{plane.environment['PATH']}"
        }

    def processes(self, word):
        """Those in its pods that have this as an argument."""
        found = []
        for process in psutil.Process(self._daemons["node"].pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                found += [process] * (word in process.cmdline())
        return found

    def _create(self):
        image.write_archive(self.folder / "images.tar", image.environment())
        for name in ("lib", "log", "cni"):
            (self.folder / name).mkdir()
        for name, content in self._files().items():
            (self.folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
        (self.folder / "runc").chmod(0o755)
        # Both belong to the private network.
        self._run("sysctl", "net.ipv4.ip_forward=1", "net.bridge.bridge-nf-call-iptables=1")
        self._run("ip", "route", "replace", SERVICES, "dev", "lo", "src", HOST)

    def _start(self):
        # Whatever it starts or mounts goes when this one process does.
        apart = ["unshare", "--mount", "--pid", "--mount-proc", "--fork", "--kill-child"]
        self._start_daemon(
            "node", *apart, "sh", Path(__file__).with_suffix(".sh"), NAME, HOST, _PODS, cwd=self.folder
        )
        self._wait_until(self._is_ready)

    def _is_ready(self):
        conditions = [c for node in self._plane.get("nodes")["items"] for c in node["status"]["conditions"]]
        return any((c["type"], c["status"]) == ("Ready", "True") for c in conditions)

    def _files(self):
        folder, runc = self.folder, shutil.which("runc", path=self._environment["PATH"])
        ipam = {"type": "host-local", "subnet": _PODS, "routes": [{"dst": "0.0.0.0/0"}]}
        bridge = {"type": "bridge", "bridge": "pods", "isGateway": True, "hairpinMode": True, "ipam": ipam}
        signals = (
            "memory.available",
            "nodefs.available",
            "nodefs.inodesFree",
            "imagefs.available",
            "imagefs.inodesFree",
        )
        return {
            # Only without root's powers does runc go on when it cannot make a cgroup.
            "runc": f'#!/bin/sh\nexec {runc} --rootless=true "$@"\n',
            "containerd.toml": f"""
                version = 2
                root = "{folder}/containerd"
                disabled_plugins = ["io.containerd.internal.v1.opt"]
                [plugins."io.containerd.grpc.v1.cri"]
                sandbox_image = "{image.SANDBOX}"
                disable_apparmor = true
                disable_cgroup = true
                restrict_oom_score_adj = true
                cni = {{bin_dir = "/usr/lib/cni", conf_dir = "{folder}/cni"}}
                [plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
                runtime_type = "io.containerd.runc.v2"
                options = {{BinaryName = "{folder}/runc"}}
            """,
            "cni/pods.conflist": {"cniVersion": "1.0.0", "name": "pods", "plugins": [bridge]},
            "kubelet.json": {
                "apiVersion": "kubelet.config.k8s.io/v1beta1",
                "kind": "KubeletConfiguration",
                "address": HOST,
                "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
                "authorization": {"mode": "AlwaysAllow"},
                "cgroupsPerQOS": False,
                "enforceNodeAllocatable": [],
                "failSwapOn": False,
                "oomScoreAdj": 0,
                "maxOpenFiles": resource.getrlimit(resource.RLIMIT_NOFILE)[1],
                "evictionHard": dict.fromkeys(signals, "0%"),
                "imageGCHighThresholdPercent": 100,
                "volumePluginDir": f"{folder}/flex",
                "resolvConf": "",
                "clusterDNS": [HOST],
                "clusterDomain": "cluster.local",
            },
            "Corefile": f"""
                .:53 {{
                    bind {HOST}
                    kubernetes cluster.local {{
                        kubeconfig {self._plane.kubeconfig} test
                        ttl 1
                    }}
                }}
            """,
        }
