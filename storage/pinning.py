"""Turning locations into a snapshot of the files that they hold now."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import partial
from itertools import islice

from starloom.errors import DataError, NotFoundError
from starloom.spec.snapshot import MAX_FILES, File, Snapshot
from starloom.storage.store import MARKER, Listing

#: How Hadoop, Spark, Hive, Flume and Flink name what they are still writing.
_UNFINISHED = re.compile(
    r"/(_temporary|\.spark-staging|\.hive-staging)|\.(_COPYING_|tmp|inprogress(\.[^/]*)?)$"
)
_KNOWN_MARKERS = re.compile(
    r"\.|_(SUCCESS|(common_|spark_)?metadata|delta_log|_MACOSX|_pycache__)$|_(started|committed)_"
)


def pin(locations: Iterable[str], store_at: Callable[[str], Listing], *, whole: bool = False) -> Snapshot:
    """Pin files, folders and globs. A file that several of them name is taken once.

    :param whole: they are not tables, so an empty file or one named as `_DSC1.jpg` may be a sample.
    """
    files: dict[str, File] = {}
    for location in locations:
        found = list(islice(_find(location, store_at(location), whole), MAX_FILES + 1))
        if not found:
            raise DataError(f"There are no samples at {location}: it is missing or empty.")
        if odd := next((file.url for file in found if re.search("[\ud800-\udfff]", file.url)), None):
            raise DataError(f"The name {os.fsencode(odd)!r} is not UTF-8. Rename the file.")
        files.update((file.url, file) for file in sorted(found, key=_natural_order))
        if len(files) > MAX_FILES:
            raise DataError(f"{location} has more than {MAX_FILES:,} files. Merge the small ones.")
    return Snapshot(files=list(files.values()))


def by_relative_path(locations: Iterable[str], snapshot: Snapshot) -> dict[str, File]:
    """The files by their path below the folder that the locations share.

    Hive's `key=value` folders stay in the path, because they are columns.
    """
    paths = [file.url.split("/") for file in snapshot.files]
    shared = os.path.commonprefix(  # noqa: RUF071 (of names, not characters)
        [*(path[:-1] for path in paths), *(place.rstrip("/").split("/") for place in locations)]
    )
    keys = [name for name in shared if "=" in name]
    return {
        "/".join(filter(None, keys + path[len(shared) :])): file
        for path, file in zip(paths, snapshot.files, strict=True)
    }


def is_finished(location: str, store: Listing, marker: str | None = MARKER) -> bool:
    """Whether a file is there, or a folder has its marker. A glob's is in the folder before the pattern.

    With no marker to look for, a folder is finished when it has samples and nothing is being written.
    """
    names = location.rstrip("/").split("/")
    folder = "/".join(names[: _fixed_names(names)])
    for url in (location, f"{folder}/{marker}") if marker else (location,):
        with suppress(NotFoundError):
            return bool(store.stat(url))
    if marker:
        return False
    met = []

    def note(url: str) -> bool:
        """Folders are met too, so an empty `_temporary` is seen."""
        met.append(url)
        return True

    files = [file.url for file in store.list(folder, note)]
    return not any(_UNFINISHED.search(url.removeprefix(folder)) for url in met + files) and any(
        _find(location, store)
    )


def _fixed_names(names: list[str]) -> int:
    return next((i for i, name in enumerate(names) if re.search(r"[*?[]", name)), len(names))


def _find(location: str, store: Listing, whole: bool = False) -> Iterator[File]:
    with suppress(NotFoundError):
        return iter([store.stat(location)])
    names = location.rstrip("/").split("/")
    fixed = _fixed_names(names)
    if location.endswith("://"):
        names, fixed = [*names, ""], 2
    # A folder's own name may hold brackets, so it is tried as it stands before it is a pattern.
    if fixed < len(names) and any(store.list(location)):
        fixed = len(names)

    def matches(url: str, *, so_far: bool) -> bool:
        below = url.split("/")[fixed:]
        return not any(_is_bookkeeping(name, whole) for name in below) and _matches(
            below, names[fixed:], so_far
        )

    listed = store.list("/".join(names[:fixed]) or "/", partial(matches, so_far=True))
    return (
        file
        for file in listed
        if (file.size or whole)
        and not file.url.endswith(("/", "_$folder$"))
        and matches(file.url, so_far=False)
    )


def _matches(names: list[str], pattern: list[str], so_far: bool) -> bool:
    """Whether a path is, or lies in, what the pattern names. With `so_far`, or may lead to it."""
    if not pattern or not names:
        return not pattern or so_far
    if pattern[0] == "**":
        return _matches(names, pattern[1:], so_far) or _matches(names[1:], pattern, so_far)
    return fnmatchcase(names[0], pattern[0]) and _matches(names[1:], pattern[1:], so_far)


def _is_bookkeeping(name: str, whole: bool) -> bool:
    """Spark's and Hadoop's markers, checksums and unfinished files."""
    is_hidden = bool(_KNOWN_MARKERS.match(name)) if whole else name.startswith(("_", "."))
    return (is_hidden and "=" not in name) or bool(_UNFINISHED.search(f"/{name}"))


def _natural_order(file: File) -> tuple[list[str | int], str]:
    """Puts part-2 before part-10."""
    pieces = re.split(r"([0-9]+)", file.url)
    return [int(piece) if i % 2 else piece for i, piece in enumerate(pieces)], file.url
