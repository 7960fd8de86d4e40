"""Turning locations into a snapshot of the files that they hold now."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import partial
from itertools import islice

from starloom.errors import DataError, NotFoundError
from starloom.spec.snapshot import MAX_FILES, File, Snapshot
from starloom.storage.store import Store
from starloom.storage.stores import Stores


def pin(locations: Iterable[str], stores: Stores) -> Snapshot:
    """Pin files, folders and globs. A file that several of them name is taken once."""
    files: dict[str, File] = {}
    for location in locations:
        found = list(islice(_find(location, stores.at(location)), MAX_FILES + 1))
        if not found:
            raise DataError(f"There are no samples at {location}: it is missing or empty.")
        files.update((file.url, file) for file in sorted(found, key=_natural_order))
        if len(files) > MAX_FILES:
            raise DataError(f"{location} has more than {MAX_FILES:,} files. Merge the small ones.")
    return Snapshot(files=list(files.values()))


def _find(location: str, store: Store) -> Iterator[File]:
    with suppress(NotFoundError):
        return iter([store.stat(location)])
    names = location.rstrip("/").split("/")
    fixed = next((i for i, name in enumerate(names) if re.search(r"[*?[]", name)), len(names))
    # A folder's own name may hold brackets, so it is tried as it stands before it is a pattern.
    if fixed < len(names) and any(store.list(location)):
        fixed = len(names)

    def matches(url: str, *, so_far: bool) -> bool:
        below = url.split("/")[fixed:]
        return not any(map(_is_bookkeeping, below)) and _matches(below, names[fixed:], so_far)

    listed = store.list("/".join(names[:fixed]) or "/", partial(matches, so_far=True))
    return (file for file in listed if file.size and matches(file.url, so_far=False))


def _matches(names: list[str], pattern: list[str], so_far: bool) -> bool:
    """Whether a path is, or lies in, what the pattern names. With `so_far`, or may lead to it."""
    if not pattern or not names:
        return not pattern or so_far
    if pattern[0] == "**":
        return _matches(names, pattern[1:], so_far) or _matches(names[1:], pattern, so_far)
    return fnmatchcase(names[0], pattern[0]) and _matches(names[1:], pattern[1:], so_far)


def _is_bookkeeping(name: str) -> bool:
    """Spark's and Hadoop's markers, checksums and unfinished files."""
    return (name.startswith(("_", ".")) and "=" not in name) or name.endswith("._COPYING_")


def _natural_order(file: File) -> tuple[list[str | int], str]:
    """Puts part-2 before part-10."""
    pieces = re.split(r"([0-9]+)", file.url)
    return [int(piece) if i % 2 else piece for i, piece in enumerate(pieces)], file.url
