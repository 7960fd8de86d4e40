"""Apache HDFS: an active NameNode, a standby one and a DataNode."""

import getpass
import shutil
from xml.etree import ElementTree

from tests.testbed import network, programs
from tests.testbed.server import Server, http_get, reserve_port

NAMESERVICE = "warehouse"
NAMENODES = ("nn1", "nn2")

# WebHDFS is written for Jersey 1, which Debian has. The Jersey 2 that comes with Spark would shadow it.
JERSEY_1 = ("asm", "jersey1-core", "jersey1-server", "jersey1-servlet", "jsr311-api")
UNWANTED_JARS = ("hive-", "jakarta.ws.rs-", "jcl-over-slf4j-", "jersey-", "scala-", "spark-")

LOG4J = """\
log4j.rootLogger=INFO, stderr
log4j.appender.stderr=org.apache.log4j.ConsoleAppender
log4j.appender.stderr.target=System.err
log4j.appender.stderr.layout=org.apache.log4j.PatternLayout
log4j.appender.stderr.layout.ConversionPattern=%d %p %c{1}: %m%n
"""


class Hdfs(Server):
    """`namenodes` are the WebHDFS addresses, `user` is the superuser and `conf` suits HADOOP_CONF_DIR."""

    def __init__(self, folder):
        super().__init__(folder)
        self.namenodes = [f"http://{_address()}" for _ in NAMENODES]
        self.user = getpass.getuser()
        self.conf = self.folder / "conf"
        self._resources = self.folder / "resources"
        self._active, self._standby = NAMENODES

    @property
    def active(self):
        """The one of `namenodes` that serves. It is the first until `fail_over()`, and outlasts a restart."""
        return self.namenodes[NAMENODES.index(self._active)]

    def fail_over(self):
        self._run(*self._java("tools.DFSHAAdmin"), "-failover", self._active, self._standby)
        self._active, self._standby = self._standby, self._active
        self._wait_until(self._is_writable)

    def _create(self):
        network.require_private("HDFS")
        self.conf.mkdir()
        core = {"fs.defaultFS": f"hdfs://{NAMESERVICE}", "hadoop.tmp.dir": self.folder}
        _write_site(self.conf / "core-site.xml", core)
        _write_site(self.conf / "hdfs-site.xml", self._settings())
        self._write_resources()
        (self.folder / "edits").mkdir()
        first, second = NAMENODES
        self._run(*self._namenode(first), "-format", "-force")
        # A copy does what -bootstrapStandby would, without waiting for the first NameNode to run.
        shutil.copytree(self.folder / first, self.folder / second)

    def _start(self):
        for name in NAMENODES:
            self._start_daemon(name, *self._namenode(name))
        self._start_daemon("datanode", *self._java("server.datanode.DataNode"))
        self._wait_until(lambda: all(map(_has_datanode, self.namenodes)))
        self._run(*self._java("tools.DFSHAAdmin"), "-transitionToActive", self._active)
        self._wait_until(self._is_writable)

    def _is_writable(self):
        return _bean(self.active, "NameNodeInfo").get("Safemode") == ""

    def _settings(self):
        settings = {
            "dfs.nameservices": NAMESERVICE,
            f"dfs.ha.namenodes.{NAMESERVICE}": ",".join(NAMENODES),
            f"dfs.client.failover.proxy.provider.{NAMESERVICE}": (
                "org.apache.hadoop.hdfs.server.namenode.ha.ConfiguredFailoverProxyProvider"
            ),
            "dfs.namenode.shared.edits.dir": (self.folder / "edits").as_uri(),
            # A fail-over insists on a fencing method, though an orderly one never uses it.
            "dfs.ha.fencing.methods": "shell(true)",
            "dfs.datanode.hostname": "127.0.0.1",
            "dfs.datanode.address": _address(),
            "dfs.datanode.http.address": _address(),
            "dfs.datanode.ipc.address": _address(),
            "dfs.replication": 1,
            # Small blocks, so that files of a test's size span several.
            "dfs.blocksize": 8 << 20,
            # The defaults would add half a minute to every restart.
            "dfs.heartbeat.interval": 1,
            "dfs.namenode.safemode.extension": 0,
        }
        for name, url in zip(NAMENODES, self.namenodes, strict=True):
            settings[f"dfs.namenode.rpc-address.{NAMESERVICE}.{name}"] = _address()
            settings[f"dfs.namenode.http-address.{NAMESERVICE}.{name}"] = url.removeprefix("http://")
        return settings

    def _write_resources(self):
        """The daemons refuse to start without the folders of their web pages, which the jars leave out."""
        for application in ("datanode", "hdfs", "static"):
            folder = self._resources / "webapps" / application / "WEB-INF"
            folder.mkdir(parents=True)
            (folder / "web.xml").write_text("<web-app/>")
        (self._resources / "log4j.properties").write_text(LOG4J)

    def _namenode(self, name):
        own = [f"-Ddfs.ha.namenode.id={name}", f"-Ddfs.namenode.name.dir={(self.folder / name).as_uri()}"]
        return [*self._java("server.namenode.NameNode"), *own]

    def _java(self, main_class):
        jars = [programs.DEBIAN_JARS / f"{name}.jar" for name in JERSEY_1]
        jars += sorted(
            jar for jar in programs.hadoop_jars().glob("*.jar") if not jar.name.startswith(UNWANTED_JARS)
        )
        return [
            programs.JAVA_HOME / "bin/java",
            "-Xmx1g",
            # A killed JVM would leave its counters behind in the machine's temporary folder.
            "-XX:-UsePerfData",
            f"-Djava.io.tmpdir={self.folder}",
            "-Djava.net.preferIPv4Stack=true",
            "-classpath",
            ":".join(map(str, [self.conf, self._resources, *jars])),
            f"org.apache.hadoop.hdfs.{main_class}",
        ]


def _address():
    return f"127.0.0.1:{reserve_port()}"


def _write_site(path, settings):
    configuration = ElementTree.Element("configuration")
    for name, value in settings.items():
        setting = ElementTree.SubElement(configuration, "property")
        ElementTree.SubElement(setting, "name").text = name
        ElementTree.SubElement(setting, "value").text = str(value)
    ElementTree.indent(configuration)
    ElementTree.ElementTree(configuration).write(path, encoding="UTF-8", xml_declaration=True)


def _has_datanode(namenode):
    return _bean(namenode, "FSNamesystemState").get("NumLiveDataNodes")


def _bean(namenode, name):
    """A group of the NameNode's metrics, which is empty while it starts."""
    response = http_get(f"{namenode}/jmx?qry=Hadoop:service=NameNode,name={name}")
    beans = response.json()["beans"] if response.is_success else []
    return beans[0] if beans else {}
