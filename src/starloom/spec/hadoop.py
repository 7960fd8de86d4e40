"""Finding NameNodes in the configuration that Hadoop's own clients read."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import urlsplit
from xml.etree import ElementTree

from starloom.errors import SpecError


def read_settings() -> dict[str, str]:
    """The properties in `$HADOOP_CONF_DIR`, if that is set."""
    folder = os.environ.get("HADOOP_CONF_DIR")
    settings: dict[str, str] = {}
    paths = [Path(folder, name) for name in ("core-site.xml", "hdfs-site.xml")] if folder else []
    for path in filter(Path.exists, paths):
        try:
            properties = ElementTree.parse(path).iter("property")
        except (ElementTree.ParseError, OSError) as error:
            raise SpecError(f"{path} cannot be read: {error}.") from None
        settings |= {p.findtext("name", "").strip(): p.findtext("value", "").strip() for p in properties}
    return settings


def namenodes(settings: Mapping[str, str]) -> dict[str, list[str]]:
    """WebHDFS URLs by nameservice, by RPC address, and under "" for the default file system."""
    scheme = "https" if settings.get("dfs.http.policy") == "HTTPS_ONLY" else "http"
    default = urlsplit(settings.get("fs.defaultFS", "")).netloc
    found: dict[str, list[str]] = {}
    for key, address in settings.items():
        if match := re.fullmatch(rf"dfs\.namenode\.{scheme}-address(\.([^.]+).*)?", key):
            rpc = settings.get(f"dfs.namenode.rpc-address{match[1] or ''}", default)
            # A NameNode that listens on every interface is reached where its RPC port is.
            url = f"{scheme}://{address.replace('0.0.0.0', rpc.partition(':')[0])}"
            for name in {match[2] or default, rpc}:
                found.setdefault(name, []).append(url)
    return found | ({"": found[default]} if default in found else {})
