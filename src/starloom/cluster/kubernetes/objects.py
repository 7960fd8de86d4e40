"""The objects that the backend creates."""

import math

from starloom.cluster.environment import process_settings
from starloom.cluster.kubernetes.api import Object
from starloom.cluster.kubernetes.profile import Rdma, SiteProfile, Worker
from starloom.cluster.state import Amounts, Shape
from starloom.spec.access import REVEAL
from starloom.spec.pods import TICKET_FILE, TICKET_FOLDER, Ticket
from starloom.spec.resources import CPU, Resources

INSTALL, ATTEMPT, WARM = "starloom/install", "starloom/attempt", "starloom/warm"
INDEX = "batch.kubernetes.io/job-completion-index"
#: Holds a pod back until all of its Job's exist, and it has been told its node.
GATE = "starloom/placement"
#: Changing it has the kubelet refresh a warm pod's Secret, which it otherwise does about once a minute.
NUDGE = "starloom/nudge"
CONTAINER = "worker"

_SCRATCH = "/scratch"


def name_of(attempt: str) -> str:
    return f"job-{attempt}"


def _defaults_for(site: SiteProfile, resources: Resources) -> Worker:
    return site.gpu if resources.gpu and site.gpu else site.cpu


def image_of(site: SiteProfile, resources: Resources) -> str:
    return resources.image or _defaults_for(site, resources).image


def shape_of(site: SiteProfile, resources: Resources) -> Shape:
    default = _defaults_for(site, resources)
    need = Amounts(
        gpus=int(bool(resources.gpu)),
        millicores=round(1000 * (resources.cpus or default.cpus)),
        memory=math.ceil(resources.memory or default.memory),
        rdma=int(bool(resources.gpu and site.rdma) and resources.gdr != "off" and resources.workers > 1),
        slots=1,
    )
    return Shape(str(resources.gpu or CPU), need)


def namespace(site: SiteProfile, space: str) -> Object:
    labels = site.namespace_labels | {INSTALL: site.install}
    return {
        "metadata": {
            "name": site.namespace_of(space),
            "labels": labels,
            "annotations": {"starloom/space": space},
        }
    }


def role_binding(site: SiteProfile) -> Object:
    assert site.identity
    return {
        "metadata": {"name": "starloom-server"},
        "roleRef": {
            "apiGroup": "rbac.authorization.k8s.io",
            "kind": "ClusterRole",
            "name": site.identity.role,
        },
        "subjects": [
            {"kind": "ServiceAccount", "name": site.identity.name, "namespace": site.identity.namespace}
        ],
    }


def closed_ports(site: SiteProfile) -> Object:
    """No pod of ours takes a connection, unless another policy lets it."""
    return {
        "metadata": {"name": "starloom-closed"},
        "spec": {"podSelector": {"matchLabels": {INSTALL: site.install}}, "policyTypes": ["Ingress"]},
    }


def own_ports(attempt: str, owner: Object) -> Object:
    """Horovod's rendezvous has no authentication, so only the attempt's own pods may reach each other."""
    own = {"matchLabels": {ATTEMPT: attempt}}
    return {
        "metadata": _owned(name_of(attempt), owner),
        "spec": {
            "podSelector": own,
            "policyTypes": ["Ingress"],
            "ingress": [{"from": [{"podSelector": own}]}],
        },
    }


def service(attempt: str, owner: Object) -> Object:
    return {
        "metadata": _owned(name_of(attempt), owner),
        "spec": {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": {ATTEMPT: attempt}},
    }


def secret(ticket: Ticket, owner: Object) -> Object:
    return {
        "metadata": _owned(owner["metadata"]["name"], owner),
        "stringData": {TICKET_FILE: ticket.model_dump_json(context=REVEAL)},
    }


def job(site: SiteProfile, attempt: str, space: str, resources: Resources, pods: int) -> Object:
    name, labels = name_of(attempt), {INSTALL: site.install, ATTEMPT: attempt}
    template = pod(site, space, resources, pods, {"secretName": name})
    template["metadata"]["labels"] = labels
    template["spec"]["subdomain"] = name
    spec = {
        "completionMode": "Indexed",
        "completions": pods,
        "parallelism": pods,
        # No pod runs twice, and the end of one does not have the others killed before they say what they saw.
        "backoffLimitPerIndex": 0,
        "template": template,
    }
    if site.kueue_queue:
        labels = labels | {"kueue.x-k8s.io/queue-name": site.kueue_queue}
        spec["suspend"] = True
    else:
        template["spec"]["schedulingGates"] = [{"name": GATE}]
    return {"metadata": {"name": name, "labels": labels}, "spec": spec}


def on_node(node: str) -> Object:
    """The part of a pod's spec that leaves kube-scheduler only this node to bind it to."""
    term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}
    return {
        "affinity": {
            "nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
        }
    }


def pod(site: SiteProfile, space: str, resources: Resources, pods: int, ticket: Object) -> Object:
    """One of the `pods` that share a job's workers. `ticket` is the source of its Secret's volume."""
    workers, need = resources.workers // pods, shape_of(site, resources).need
    rdma = site.rdma if need.rdma and pods > 1 else None
    limits = {site.gpu_resource: str(workers)} if resources.gpu else {}
    requests = {"cpu": f"{workers * need.millicores}m", "memory": str(workers * need.memory)}
    if resources.memory:
        limits["memory"] = requests["memory"]
    if rdma:
        limits[rdma.resource] = str(workers)
    mounts: dict[str, tuple[str, Object, bool]] = {
        "ticket": (TICKET_FOLDER, {"secret": ticket}, True),
        "scratch": (_SCRATCH, {"emptyDir": {}}, False),
        "shm": ("/dev/shm", {"emptyDir": {"medium": "Memory"}}, False),
    }
    mounts |= {f"site-{i}": (v.path, v.source, v.read_only) for i, v in enumerate(site.volumes_of(space))}
    environment = process_settings(gpu=bool(resources.gpu)) | {"HOME": _SCRATCH, "USER": "starloom"}
    if resources.gpu:
        environment |= _nccl_settings(rdma, is_required=resources.gdr == "required")
    else:
        environment["NVIDIA_VISIBLE_DEVICES"] = "void"  # CUDA's images ask for all of a node's GPUs
    container = {
        "name": CONTAINER,
        "image": image_of(site, resources),
        "imagePullPolicy": site.image_pull_policy,
        "command": ["python", "-P", "-m", "starloom.worker.pod"],
        "workingDir": _SCRATCH,
        "env": [{"name": name, "value": value} for name, value in (environment | site.env).items()],
        "resources": {"requests": requests, "limits": limits},
        "volumeMounts": [
            {"name": name, "mountPath": at, "readOnly": ro} for name, (at, _, ro) in mounts.items()
        ],
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"], "add": ["IPC_LOCK"] if rdma else []},
        },
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    type_label = {site.gpu_type_label: resources.gpu} if resources.gpu not in (False, "gpu") else {}
    spec = {
        "containers": [container],
        "volumes": [{"name": name, **source} for name, (_, source, _) in mounts.items()],
        "restartPolicy": "Never",
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": site.run_as_user,
            "runAsGroup": site.run_as_user,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        # The launcher kills its workers first, and then still has to report.
        "terminationGracePeriodSeconds": math.ceil(site.stop_timeout) + 10,
        "priorityClassName": site.priority_classes.get("low" if resources.priority == "low" else "high", ""),
        "nodeSelector": site.node_selector | type_label,
        "tolerations": [t.model_dump() for t in site.tolerations_of(gpu=bool(resources.gpu))],
        "imagePullSecrets": [{"name": name} for name in site.image_pull_secrets],
    }
    networks = (
        {"k8s.v1.cni.cncf.io/networks": ",".join([rdma.network] * workers)} if rdma and rdma.network else {}
    )
    return {"metadata": {"annotations": networks}, "spec": spec}


def _nccl_settings(rdma: Rdma | None, *, is_required: bool) -> dict[str, str]:
    settings: Object = {"NCCL_SOCKET_IFNAME": "=eth0", "NCCL_IB_DISABLE": int(rdma is None)}
    if rdma:
        settings |= {
            # Without it, NCCL falls back to sockets and says little.
            "NCCL_NET": "IB" if is_required else None,
            # Without the "=", mlx5_1 would match mlx5_10 too.
            "NCCL_IB_HCA": f"={','.join(rdma.hcas)}" if rdma.hcas else None,
            "NCCL_IB_GID_INDEX": rdma.gid_index,
            "NCCL_NET_GDR_LEVEL": rdma.gdr_level,
        }
    return {name: str(value) for name, value in settings.items() if value is not None}


def _owned(name: str, owner: Object) -> Object:
    """Kubernetes deletes it with its owner."""
    reference = {key: owner[key] for key in ("apiVersion", "kind")} | {
        key: owner["metadata"][key] for key in ("name", "uid")
    }
    return {"name": name, "ownerReferences": [reference]}
