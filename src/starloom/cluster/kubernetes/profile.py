"""The site profile: what an administrator says about a cluster. The Helm chart's `workers` is one."""

import hashlib
import re
from pathlib import Path
from typing import Annotated, Literal, Self

import yaml
from pydantic import Field, JsonValue

from starloom.errors import SpecError
from starloom.spec.schema import Bytes, Seconds, Section, validate

Label = Annotated[str, Field(pattern=r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?$", max_length=40)]


class Rdma(Section):
    #: Each worker asks for one.
    resource: str
    #: The SR-IOV network to attach, as `namespace/name`.
    network: str | None = None
    hcas: list[str] = []
    gid_index: int | None = Field(default=None, ge=0)
    #: How far from its GPU an HCA may be.
    gdr_level: Literal["LOC", "PIX", "PXB", "PHB", "SYS"] | None = None


class Volume(Section):
    path: str = Field(pattern=r"^/")
    #: As in a pod's spec, such as `{nfs: {server: …, path: …}}`.
    source: dict[str, JsonValue]
    read_only: bool = True
    #: Whose pods get it. By default everyone's.
    spaces: list[str] | None = None


class Toleration(Section):
    key: str = ""
    operator: Literal["Equal", "Exists"] = "Equal"
    value: str = ""
    effect: Literal["", "NoSchedule", "PreferNoSchedule", "NoExecute"] = ""

    def tolerates(self, taint: dict[str, str]) -> bool:
        return (
            self.key in ("", taint["key"])
            and self.effect in ("", taint["effect"])
            and (self.operator == "Exists" or self.value == taint.get("value", ""))
        )


class Worker(Section):
    """What a worker gets unless its job says otherwise."""

    image: str
    cpus: float = Field(gt=0)
    memory: Bytes


class Identity(Section):
    """The server's service account, and the ClusterRole that it binds to itself in each namespace."""

    namespace: str
    name: str
    role: str


class SiteProfile(Section):
    #: Tells this server's objects from another's, and begins its namespaces' names.
    install: Label = "starloom"
    cpu: Worker
    gpu: Worker | None = None
    image_pull_policy: Literal["Always", "IfNotPresent", "Never"] = "IfNotPresent"
    image_pull_secrets: list[str] = []
    run_as_user: int = Field(default=50_000, ge=1)
    env: dict[str, str] = {}
    volumes: list[Volume] = []
    node_selector: dict[str, str] = {}
    tolerations: list[Toleration] = []
    namespace_labels: dict[str, str] = {}
    priority_classes: dict[Literal["high", "low"], str] = {}
    identity: Identity | None = None

    gpu_resource: str = "nvidia.com/gpu"
    gpu_type_label: str = "nvidia.com/gpu.product"
    switch_label: str = "starloom/switch"
    rdma: Rdma | None = None

    reclaim_notice: Seconds = 1800.0
    start_timeout: Seconds = 1200.0
    pull_timeout: Seconds = 120.0
    stop_timeout: Seconds = 120.0
    warm_pods: int = Field(default=2, ge=0, le=64)
    warm_for: Seconds = 7200.0
    #: The LocalQueue, in each space's namespace, that admits jobs in place of the planner.
    kueue_queue: str | None = None

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            return validate(cls, yaml.safe_load(path.read_bytes()), str(path))
        except (OSError, yaml.YAMLError) as error:
            raise SpecError(f"The site profile cannot be read: {error}") from None

    def namespace_of(self, space: str) -> str:
        """A name that has to be changed gets "--" and a hash, so it can be no other space's."""
        name = f"{self.install}-space-{space}"
        if len(name) <= 63 and re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+)*", space):
            return name
        digest = hashlib.sha256(space.encode()).hexdigest()
        return f"{re.sub('[^a-z0-9]', '-', name.lower())[:51]}--{digest[:10]}"

    def volumes_of(self, space: str) -> list[Volume]:
        return [volume for volume in self.volumes if volume.spaces is None or space in volume.spaces]

    def tolerations_of(self, *, gpu: bool) -> list[Toleration]:
        """Nodes with GPUs are commonly tainted with the resource's name."""
        return self.tolerations + [Toleration(key=self.gpu_resource, operator="Exists")] * gpu
