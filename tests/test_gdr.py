"""From a site profile to a pod's spec, and from NCCL's log to a verdict. No GPU is involved."""

import os
import re
import resource

import pytest

from starloom.cluster.kubernetes import objects
from starloom.cluster.kubernetes.profile import SiteProfile
from starloom.errors import StarloomError
from starloom.spec.resources import Resources
from starloom.training import gpu

SITE = SiteProfile(
    cpu={"image": "cpu", "cpus": 1, "memory": "1Gi"},
    gpu={"image": "gpu", "cpus": 4, "memory": "8Gi"},
    rdma={"resource": "rdma/hca", "network": "net/roce", "hcas": ["mlx5_1", "mlx5_2"], "gid_index": 3},
)


def pod_for(gdr, pods=2):
    pod = objects.pod(SITE, "news", Resources(workers=4, gpu="A100", gdr=gdr), pods, {})
    [container] = pod["spec"]["containers"]
    nccl = {
        each["name"]: each["value"] for each in container["env"] if each["name"].startswith(("NCCL", "CUDA"))
    }
    added = container["securityContext"]["capabilities"]["add"]
    return pod["metadata"]["annotations"], container["resources"]["limits"], added, nccl


def test_required_asks_for_all_that_gdr_needs_and_forbids_sockets():
    assert pod_for("required") == (
        {"k8s.v1.cni.cncf.io/networks": "net/roce,net/roce"},
        {"nvidia.com/gpu": "2", "rdma/hca": "2"},
        ["IPC_LOCK"],
        {
            "NCCL_NET": "IB",
            "NCCL_IB_DISABLE": "0",
            "NCCL_IB_HCA": "=mlx5_1,mlx5_2",
            "NCCL_IB_GID_INDEX": "3",
            "NCCL_SOCKET_IFNAME": "=eth0",
        },
    )
    assert pod_for("required")[3].keys() - pod_for("preferred")[3].keys() == {"NCCL_NET"}


@pytest.mark.parametrize(("gdr", "pods"), [("off", 2), ("required", 1)])
def test_without_gdr_or_a_network_a_pod_gets_no_rdma(gdr, pods):
    annotations, limits, added, nccl = pod_for(gdr, pods)
    assert (annotations, list(limits), added, nccl["NCCL_IB_DISABLE"]) == ({}, ["nvidia.com/gpu"], [], "1")


def log_of(*ways):
    lines = [f"pod:1:9 [0] NCCL INFO Channel 00/0 : 0[0] -> 8[0] [send] via {way}" for way in ways]
    return "\n".join(["pod:1:9 [0] NCCL INFO NET/IB : GPU Direct RDMA Enabled for HCA 0 'mlx5_0'", *lines])


@pytest.mark.parametrize(
    ("ways", "transport"),
    [
        (["NET/IB/0/GDRDMA", "P2P/CUMEM/read"], "GPUDirect RDMA"),
        (["NET/IB/0(3)/GDRDMA(PCI)", "NET/IBext_v8/1/GDRDMA/Shared"], "GPUDirect RDMA"),
        (["NET/AWS Libfabric/2/GDRDMA"], "GPUDirect RDMA"),
        (["NET/IB/0/GDRDMA", "NET/IB/1/Shared"], "RDMA through host memory"),
        (["NET/IB/0", "NET/Socket/0"], "NCCL over sockets"),
        (["SHM/direct/direct"], "Gloo"),
        ([], "Gloo"),
    ],
)
def test_the_slowest_channel_is_the_transport_and_only_gdr_will_do_if_required(ways, transport):
    found = gpu.transports_in(log_of(*ways))
    assert gpu.judge_transport(found, is_one_pod=False, is_gdr_required=False) == transport
    if transport == gpu.GDR:
        assert gpu.judge_transport(found, is_one_pod=False, is_gdr_required=True) == transport
    else:
        with pytest.raises(StarloomError, match=f"exchange through {transport}"):
            gpu.judge_transport(found, is_one_pod=False, is_gdr_required=True)


def test_one_pod_needs_no_network():
    found = gpu.transports_in(log_of("P2P/IPC"))
    assert gpu.judge_transport(found, is_one_pod=True, is_gdr_required=True) == "NCCL within one pod"


def test_no_two_spaces_share_a_namespace_and_each_is_valid():
    spaces = ["news", "News", "a_b", "a-b", "a.b", "a--b", "a-", "x" * 100, "x" * 99]
    names = list(map(SITE.namespace_of, spaces))
    assert (names[0], len(set(names))) == ("starloom-space-news", len(spaces))
    assert all(re.fullmatch(r"starloom-space-[a-z0-9-]{0,47}[a-z0-9]", name) for name in names)


def test_a_low_limit_on_locked_memory_is_named_or_turns_rdma_off(monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (2**16, 2**23))
    monkeypatch.setattr(resource, "setrlimit", lambda *_: None)
    monkeypatch.setenv("NCCL_IB_DISABLE", "0")
    with pytest.raises(StarloomError, match="may lock only 8 MiB"):
        gpu.allow_pinning(is_gdr_required=True)
    gpu.allow_pinning(is_gdr_required=False)
    assert os.environ["NCCL_IB_DISABLE"] == "1"
