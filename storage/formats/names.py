"""Matching the columns that a spec names with those that a file has."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from urllib.parse import unquote


def plain(name: str) -> str:
    """Hive lowers a name's case, and people type "User ID" for user_id."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


class Names:
    def __init__(self, present: Sequence[str]) -> None:
        self.present = present
        self._exact: dict[str, list[str]] = defaultdict(list)
        for name in present:
            self._exact[name].append(name)

    def matching(self, name: str) -> list[str]:
        """Those spelled exactly so or, if there are none, those that differ in case or spacing."""
        return self._exact.get(name) or self._loose.get(plain(name), [])

    @cached_property
    def _loose(self) -> dict[str, list[str]]:
        found = defaultdict(list)
        for name in self.present:
            found[plain(name)].append(name)
        return found


def partition_keys(url: str) -> dict[str, str | None]:
    """The columns that Hive's `key=value` folders stand for."""
    pairs = (folder.partition("=") for folder in url.split("/")[:-1])
    return {
        unquote(key): None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
        for key, equals, value in pairs
        if key and equals
    }
