"""Ceph on one node: S3 through its gateway, and CephFS through a FUSE mount."""

import json
import os
import subprocess
import uuid

from tests.testbed import network
from tests.testbed.server import KEY_ID, REGION, SECRET, Server, http_get, reserve_port

SETTINGS = {
    "public addr": "127.0.0.1",
    "auth client required": "none",
    "auth cluster required": "none",
    "auth service required": "none",
    # The default, encrypted mode needs authentication.
    "ms mon client mode": "crc",
    # A socket's path is limited to 108 bytes, which a test's folder can exceed.
    "admin socket": '""',
    "log to file": "false",
    "log to stderr": "true",
    "mon cluster log to file": "false",
    # BlueStore, on a sparse file, because the in-memory store loses everything when it is killed.
    "osd objectstore": "bluestore",
    "bluestore block create": "true",
    "bluestore block size": 16 << 30,
    "bluestore cache autotune": "false",
    "bluestore cache size": 128 << 20,
    # One copy of everything, in as few placement groups as can be.
    "mon allow pool size one": "true",
    "osd crush chooseleaf type": 0,
    "osd pool default size": 1,
    "osd pool default pg num": 1,
    "osd pool default pg autoscale mode": "off",
    # The monitor otherwise shuts down when the machine's disk is 95% full.
    "mon data avail crit": 0,
    # Starting takes dozens of changes to the cluster's maps, and each would wait a second for company.
    "paxos propose interval": 0.01,
    "paxos min wait": 0.01,
    # Peers find a restarted daemon at once, however long it was away.
    "ms max backoff": 0.5,
    "mon client hunt interval": 0.5,
    "mon client hunt interval backoff": 1,
    "mds beacon interval": 0.5,
    "objecter tick interval": 0.25,
    "objecter timeout": 0.5,
    # With its cache on, a new gateway waits ten seconds for the killed one to acknowledge a change.
    "rgw cache enabled": "false",
    # The mount is never shut out for having been silent while the servers were down.
    "mds session blocklist on evict": "false",
    "mds session blocklist on timeout": "false",
}


class Ceph(Server):
    """`endpoint` is the S3 gateway and `mount` is CephFS.

    The mount belongs to a client, so it outlives `stop()`. What it cannot answer from its cache then waits
    until `start()`.
    """

    key_id, secret, region = KEY_ID, SECRET, REGION

    def __init__(self, folder):
        super().__init__(folder)
        self._gateway = f"127.0.0.1:{reserve_port()}"
        self.endpoint = f"http://{self._gateway}"
        self.mount = self.folder / "mount"
        self._conf = self.folder / "ceph.conf"
        self._environment = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "CEPH_CONF": str(self._conf)}
        self._fuse = None

    def _create(self):
        network.require_private("Ceph")
        cluster, monitor = str(uuid.uuid4()), f"[v2:127.0.0.1:{reserve_port()}]"
        self._write_conf(cluster, monitor)
        monmap = self.folder / "monmap"
        self._run("monmaptool", "--create", "--fsid", cluster, "--addv", "a", monitor, monmap)
        self._run("ceph-mon", "--id", "a", "--mkfs", "--monmap", monmap)
        self._start_monitor()
        self._run("ceph", "osd", "create")
        self._run("ceph-osd", "--id", "0", "--mkfs")
        for pool in ("metadata", "files"):
            self._run("ceph", "osd", "pool", "create", pool)
        self._run("ceph", "fs", "new", "cephfs", "metadata", "files")
        self._start_services()
        keys = ["--access-key", self.key_id, "--secret-key", self.secret]
        self._run("radosgw-admin", "user", "create", "--uid", "test", "--display-name", "Test", *keys)
        self.mount.mkdir()
        self._fuse = self._spawn("fuse", "ceph-fuse", "-f", self.mount)
        self._wait_until(self._is_mounted)

    def _start(self):
        self._start_monitor()
        self._start_services()

    def _close(self):
        if self._fuse:
            self._fuse.kill()
            self._fuse.wait()
            # This fails when the client never got as far as mounting, which leaves nothing to undo.
            subprocess.run(["umount", "--lazy", self.mount], capture_output=True, check=False)
        super()._close()

    def _write_conf(self, cluster, monitor):
        folders = {f"{daemon} data": self.folder / daemon for daemon in ("mon", "osd", "mds", "rgw")}
        folders |= {"run dir": self.folder / "run", "crash dir": self.folder / "crashes"}
        for folder in folders.values():
            folder.mkdir()
        own = {"fsid": cluster, "mon host": monitor, "rgw frontends": f"beast endpoint={self._gateway}"}
        lines = [f"{name} = {value}\n" for name, value in (own | folders | SETTINGS).items()]
        self._conf.write_text("".join(["[global]\n", *lines]))

    def _start_monitor(self):
        self._start_daemon("mon", "ceph-mon", "-f", "--id", "a")

    def _start_services(self):
        crashed = self._metadata_server().get("gid")
        self._start_daemon("osd", "ceph-osd", "-f", "--id", "0")
        self._start_daemon("mds", "ceph-mds", "-f", "--id", "a")
        self._start_daemon("rgw", "radosgw", "-f", "--name", "client.rgw")
        self._wait_until(lambda: http_get(self.endpoint).is_success)
        self._wait_until(lambda: self._has_replaced(crashed))

    def _has_replaced(self, crashed):
        """The monitor calls a killed metadata server active until its successor reports."""
        current = self._metadata_server()
        return current.get("state") == "up:active" and current["gid"] != crashed

    def _metadata_server(self):
        filesystem = json.loads(self._run("ceph", "fs", "get", "cephfs", "--format", "json"))
        return next(iter(filesystem["mdsmap"]["info"].values()), {})

    def _is_mounted(self):
        if self._fuse.poll() is not None:
            raise RuntimeError(f"ceph-fuse could not mount CephFS:\n{self._log('fuse').read_text()}")
        return os.path.ismount(self.mount)
