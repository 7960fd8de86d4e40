"""A copy of some of the cluster's objects, kept current by a thread."""

import logging
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from starloom.cluster.kubernetes.api import Api, ExpiredError, Object
from starloom.errors import StarloomError

log = logging.getLogger(__name__)

T = TypeVar("T")

_RETRY_SECONDS = 1.0
_GONE_SECONDS = 900.0


class _Entry(NamedTuple):
    version: int
    group: str


class Watch(Generic[T]):
    def __init__(
        self,
        api: Api,
        kind: str,
        read: Callable[[Object], tuple[str, T]],
        closed: threading.Event,
        *,
        when_gone: Callable[[T], T] | None = None,
        **selectors: str,
    ) -> None:
        """`read` gives an object's group, and what to keep of it.

        With `when_gone`, what that makes of a deleted object is kept for a while.
        """
        self._api, self._kind, self._read, self._selectors = api, kind, read, selectors
        self._closed, self._when_gone = closed, when_gone
        self._lock = threading.Lock()
        self._entries: dict[str, _Entry] = {}
        self._groups: dict[str, dict[str, T]] = defaultdict(dict)
        self._gone: deque[tuple[float, str, str]] = deque()
        #: Why the copy may be out of date.
        self.trouble: str | None = "Kubernetes has not answered yet."
        threading.Thread(target=self._run, name=f"watch {kind}", daemon=True).start()

    def group(self, name: str) -> list[T]:
        with self._lock:
            return list(self._groups.get(name, {}).values())

    def groups(self) -> dict[str, list[T]]:
        with self._lock:
            return {name: list(members.values()) for name, members in self._groups.items()}

    def put(self, found: Object) -> None:
        """Also for what a write answered, which is then seen before its event arrives."""
        uid, version = found["metadata"]["uid"], int(found["metadata"]["resourceVersion"])
        group, kept = self._read(found)
        with self._lock:
            old = self._entries.get(uid)
            if uid in self._groups.get(group, {}) and old is None:
                return  # it has gone already
            if old and old.version > version:
                return
            if old:
                self._drop(uid, old.group)
            self._entries[uid], self._groups[group][uid] = _Entry(version, group), kept

    def _forget_gone(self) -> None:
        with self._lock:
            while self._gone and time.monotonic() > self._gone[0][0]:
                self._drop(*self._gone.popleft()[1:])

    def _remove(self, uid: str) -> None:
        with self._lock:
            if (entry := self._entries.pop(uid, None)) and self._when_gone:
                self._groups[entry.group][uid] = self._when_gone(self._groups[entry.group][uid])
                self._gone.append((time.monotonic() + _GONE_SECONDS, uid, entry.group))
            elif entry:
                self._drop(uid, entry.group)

    def _drop(self, uid: str, group: str) -> None:
        del self._groups[group][uid]
        if not self._groups[group]:
            del self._groups[group]

    def _run(self) -> None:
        version = None
        while not self._closed.is_set():
            self._forget_gone()
            try:
                version = version or self._list()
                with self._api.watch(self._kind, version, **self._selectors) as events:
                    self.trouble = None
                    for event in events:
                        version = self._apply(event["type"], event["object"])
            except ExpiredError:
                version, self.trouble = None, "Kubernetes has not answered yet."
                self._closed.wait(_RETRY_SECONDS / 10)
            except Exception as error:
                if self.trouble != str(error):
                    log.warning(
                        "Watching %s: %s", self._kind, error, exc_info=not isinstance(error, StarloomError)
                    )
                self.trouble = str(error)
                self._closed.wait(_RETRY_SECONDS)

    def _apply(self, change: str, found: Object) -> str:
        if change != "BOOKMARK":
            self.put(found)
        if change == "DELETED":
            self._remove(found["metadata"]["uid"])
        return str(found["metadata"]["resourceVersion"])

    def _list(self) -> str:
        with self._lock:
            unseen = set(self._entries)
        for page in self._api.list(self._kind, **self._selectors):
            for found in page["items"]:
                self.put(found)
                unseen.discard(found["metadata"]["uid"])
        for uid in unseen:
            self._remove(uid)
        return str(page["metadata"]["resourceVersion"])
