"""The Helm chart, installed on a real one-node cluster with PostgreSQL and MinIO beside it."""

import json
import secrets
from contextlib import ExitStack, contextmanager
from pathlib import Path

from cryptography.fernet import Fernet

from starloom.client import Client
from starloom.errors import UnavailableError
from tests.support.processes import eventually
from tests.support.s3 import S3Server
from tests.testbed import image
from tests.testbed.kubernetes import HOST, ControlPlane
from tests.testbed.minio import Minio
from tests.testbed.node import Node
from tests.testbed.postgres import Postgres

CHART = Path(__file__).parents[2] / "helm"
NAMESPACE = "platform"


@contextmanager
def installed(folder):
    with ExitStack() as servers:
        plane = servers.enter_context(ControlPlane(folder / "plane"))
        node = servers.enter_context(Node(folder / "node", plane))
        postgres = servers.enter_context(Postgres(folder / "postgres", HOST))
        s3 = S3Server(servers.enter_context(Minio(folder / "minio", host=HOST)).endpoint)
        yield Release(folder, plane, node, postgres, s3)


class Release:
    def __init__(self, folder, plane, node, postgres, s3):
        self.plane, self.node, self.postgres, self.s3 = plane, node, postgres, s3
        self.token, self._values = secrets.token_urlsafe(), folder / "values.json"
        #: Airflow's home. Pods see the examples' samples at the same path.
        self.home = folder / "home"
        (self.home / "examples").mkdir(parents=True)
        plane.kubectl("create", "namespace", NAMESPACE)
        self.add_secret(
            "server",
            STARLOOM_DATABASE_URL=postgres.make_database(),
            STARLOOM_CATALOG_KEY=Fernet.generate_key().decode(),
            STARLOOM_TOKEN=self.token,
        )
        self.apply()
        self.url = self.url_of("server")
        self.client = Client(self.url, self.token)
        eventually(self.client.health, 30, ignoring=UnavailableError)

    def add_secret(self, name, **variables):
        literals = [f"--from-literal={key}={value}" for key, value in variables.items()]
        self.plane.kubectl("create", "secret", "generic", name, "--namespace", NAMESPACE, *literals)

    def apply(self, serving=None, **workers):
        """Installs or upgrades, and waits until every pod is ready."""
        programs, examples = str(image.environment()), str(self.home / "examples")
        small = {"requests": {"cpu": "50m"}}
        offline = {"AWS_EC2_METADATA_DISABLED": "true"}
        values = {
            "server": {"image": image.IMAGE, "secret": "server", "resources": small, "env": offline},
            "serving": {name: each | {"resources": small} for name, each in (serving or {}).items()},
            "pods": {
                "imagePullPolicy": "Never",
                "volumes": [{"name": "programs", "hostPath": {"path": programs}}],
                "volumeMounts": [{"name": "programs", "mountPath": programs}],
            },
            "workers": {
                "cpu": {"image": image.IMAGE, "cpus": 0.25, "memory": "512Mi"},
                "image_pull_policy": "Never",
                "env": offline,
                "warm_pods": 0,
                "volumes": [
                    {"path": path, "source": {"hostPath": {"path": path}}, "read_only": path == examples}
                    for path in (programs, examples)
                ],
            }
            | workers,
        }
        self._values.write_text(json.dumps(values))
        options = ["--namespace", NAMESPACE, "--values", self._values, "--wait", "--timeout", "100s"]
        self.plane.helm("upgrade", "--install", "starloom", CHART, *options)
        eventually(lambda: len(self._servers()) == 2, 30)  # or an old one may still run the controller

    def url_of(self, component):
        spec = self.plane.get("service", f"starloom-{component}", "--namespace", NAMESPACE)["spec"]
        return f"http://{spec['clusterIP']}:{spec['ports'][0]['port']}"

    def add_space(self, name):
        self.client.create_space(name)
        client = Client(self.url, self.token, name)
        client.set_store(self.s3.make_bucket(f"store-{name}"), self.s3.access)
        return client

    def objects(self, kind, space):
        return self.plane.get(kind, "--namespace", f"starloom-space-{space}")["items"]

    def await_warm(self, space, count):
        """The names of the space's pods, once it has just this many and they have done their imports."""

        def warm():
            pods = [pod["metadata"] for pod in self.objects("pods", space)]
            logs = (self.plane.kubectl("logs", "--namespace", pod["namespace"], pod["name"]) for pod in pods)
            return (
                len(pods) == count
                and all(log.endswith("Warm.\n") for log in logs)
                and [p["name"] for p in pods]
            )

        return eventually(warm, ignoring=RuntimeError, pause=1)

    def ranks(self):
        """The processes that launchers in pods have forked."""
        everyone = self.node.processes("starloom.worker.pod")
        return sorted({child for each in everyone for child in each.children()}, key=lambda each: each.pid)

    def server_logs(self):
        return [self.plane.kubectl("logs", "--namespace", NAMESPACE, name) for name in self._servers()]

    def _servers(self):
        found = self.plane.get(
            "pods", "--namespace", NAMESPACE, "--selector", "app.kubernetes.io/component=server"
        )
        return [pod["metadata"]["name"] for pod in found["items"]]
