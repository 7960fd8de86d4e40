"""Kubernetes's control plane. Alone, it is for nodes that a test makes up; `node.py` adds a real one."""

import json
import secrets
from contextlib import suppress

import yaml
from kubernetes import client, config

from starloom.cluster.kubernetes.api import Api
from tests.testbed import network, programs
from tests.testbed.server import Server, reserve_port

#: Where pods reach whatever a test runs.
HOST = "10.200.0.1"
SERVICES = "10.96.0.0/16"


class ControlPlane(Server):
    """No controller looks after nodes, so that made-up ones stay ready without a kubelet."""

    def __init__(self, folder):
        network.require_private("Kubernetes")
        super().__init__(folder)
        self.kubeconfig, self._port = self.folder / "kubeconfig", reserve_port()
        self._etcd = f"http://127.0.0.1:{reserve_port()}"
        self._environment = self.environment = {
            "PATH": f"{programs.kubernetes()}:/usr/sbin:/usr/bin:/sbin:/bin",
            "HOME": str(self.folder),
            "KUBECONFIG": str(self.kubeconfig),
        }

    def api(self, token=None):
        """An administrator's, unless another's token is given."""
        config.load_kube_config(
            str(self.kubeconfig), client_configuration=(configuration := client.Configuration())
        )
        if token:
            configuration.refresh_api_key_hook = None
            configuration.api_key = dict.fromkeys(configuration.api_key, f"Bearer {token}")
        return Api(configuration)

    def kubectl(self, *arguments):
        return self._run("kubectl", *map(str, arguments))

    def get(self, *arguments):
        return json.loads(self.kubectl("get", "--output", "json", *arguments))

    def helm(self, *arguments):
        return self._run("helm", *map(str, arguments))

    def crash_api(self):
        (daemon := self._daemons.pop("api")).kill()
        daemon.wait()

    def start_api(self):
        """It has no history from before, so watches that were open have expired."""
        key, certificate = self.folder / "tls.key", self.folder / "tls.crt"
        flags = {
            "etcd-servers": self._etcd,
            "advertise-address": HOST,
            "bind-address": HOST,
            "secure-port": self._port,
            "tls-cert-file": certificate,
            "tls-private-key-file": key,
            "token-auth-file": self.folder / "tokens.csv",
            "authorization-mode": "RBAC",
            "service-account-issuer": "https://kubernetes.default.svc",
            "service-account-key-file": key,
            "service-account-signing-key-file": key,
            "service-cluster-ip-range": SERVICES,
            "kubelet-preferred-address-types": "InternalIP",
            "disable-admission-plugins": "TaintNodesByCondition",
        }
        self._start_daemon("api", "kube-apiserver", *options(flags))
        self._wait_for("--raw", "/readyz")

    def _create(self):
        self._run("ip", "address", "replace", f"{HOST}/32", "dev", "lo")
        names = f"subjectAltName=IP:{HOST},IP:10.96.0.1"
        files = ["-keyout", self.folder / "tls.key", "-out", self.folder / "tls.crt"]
        self._run(
            "openssl",
            "req",
            "-x509",
            "-newkey",
            "rsa:2048",
            "-nodes",
            "-subj",
            "/CN=test",
            "-addext",
            names,
            *files,
        )
        (self.folder / "tokens.csv").write_text(f"{(token := secrets.token_hex())},admin,1,system:masters\n")
        cluster = {
            "server": f"https://{HOST}:{self._port}",
            "certificate-authority": f"{self.folder}/tls.crt",
        }
        named = {"cluster": cluster, "user": {"token": token}, "context": {"cluster": "test", "user": "test"}}
        lists = {f"{kind}s": [{"name": "test", kind: content}] for kind, content in named.items()}
        self.kubeconfig.touch(0o600)
        self.kubeconfig.write_text(
            yaml.dump({"apiVersion": "v1", "kind": "Config", "current-context": "test"} | lists)
        )

    def _start(self):
        urls = dict.fromkeys(("listen-client-urls", "advertise-client-urls"), self._etcd)
        urls["listen-peer-urls"] = f"http://127.0.0.1:{reserve_port()}"
        self._start_daemon(
            "etcd", "etcd", "--unsafe-no-fsync", *options(urls | {"data-dir": self.folder / "etcd"})
        )
        self.start_api()
        shared = {"kubeconfig": self.kubeconfig, "leader-elect": "false", "secure-port": 0}
        shared |= {"kube-api-qps": 200, "kube-api-burst": 400}
        controllers = {
            "controllers": "*,-node-lifecycle-controller",
            "service-account-private-key-file": self.folder / "tls.key",
            "root-ca-file": self.folder / "tls.crt",
            "flex-volume-plugin-dir": self.folder / "flex",
        }
        self._start_daemon("controllers", "kube-controller-manager", *options(shared | controllers))
        self._start_daemon("scheduler", "kube-scheduler", *options(shared))
        self._wait_for("serviceaccount", "default")

    def _wait_for(self, *what):
        def is_there():
            with suppress(RuntimeError):
                return self.kubectl("get", *what)

        self._wait_until(is_there)


def options(flags):
    return [f"--{name}={value}" for name, value in flags.items()]
