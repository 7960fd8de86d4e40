"""Whole folders on this machine: pinned inputs laid out as one, and one stored as a checkpoint."""

import os
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby, takewhile
from pathlib import Path
from tempfile import TemporaryFile

from starloom.errors import DamagedError, DataError
from starloom.spec import locations
from starloom.spec.snapshot import File, Snapshot
from starloom.storage.cache import CHUNK_BYTES
from starloom.storage.checkpoints import Checkpoint, Piece
from starloom.storage.store import TRANSFERS, Readable, Store

#: The group of a checkpoint that holds files. An array is a stretch of one, and is named "offset:path".
FILES = "files"

_PART_BYTES = 64 * 2**20


def lay_out(
    snapshot: Snapshot, places: Sequence[str], reader: Readable, folder: Path, pulse: Callable[[], None]
) -> None:
    """Put each file at its path below the folder that the files, and the `places` that named them, share.

    A user's own files on this machine are linked. The rest are copied, so a job cannot change a dataset.
    """

    def place(file: File, names: list[str]) -> None:
        if {"", ".", ".."}.intersection(names):
            raise DataError(f"{file.url} has a name that no file in a folder can have.")
        (path := folder.joinpath(*names)).parent.mkdir(parents=True, exist_ok=True)
        if not locations.scheme_of(file.url):
            reader.read_range(file, 0, min(1, file.size))  # which fails if it has changed
            path.symlink_to(file.url)
            return
        with path.open("wb") as copy:
            for start in range(0, file.size, CHUNK_BYTES):
                copy.write(reader.read_range(file, start, min(file.size, start + CHUNK_BYTES)))
                pulse()
        path.chmod(0o400)

    paths = [file.url.split("/") for file in snapshot.files]
    depth = len(os.path.commonprefix([path[:-1] for path in paths]))  # noqa: RUF071 (of names)
    depth = min([depth, *(len(list(takewhile(_is_fixed, p.rstrip("/").split("/")))) for p in places)])
    # Files in different stores share nothing, and then lie below their stores' names.
    below = [path[depth:] if depth > 2 else list(filter(None, path[depth:])) for path in paths]
    folder.mkdir(parents=True)
    with ThreadPoolExecutor(TRANSFERS // 2) as pool:
        for _ in pool.map(place, snapshot.files, below):
            pulse()


def _is_fixed(name: str) -> bool:
    return not set(name).intersection("*?[")


def pieces_of(folder: Path) -> Generator[Piece, None, None]:
    import numpy as np

    arrays, held = {}, 0
    for path in sorted(filter(Path.is_file, folder.rglob("*"))):
        for offset in range(0, max(1, path.stat().st_size), _PART_BYTES):
            stretch = np.fromfile(path, np.uint8, _PART_BYTES, offset=offset)
            arrays[f"{offset}:{path.relative_to(folder)}"], held = stretch, held + len(stretch)
            if held >= _PART_BYTES:
                yield Piece(FILES, arrays)
                arrays, held = {}, 0
    if arrays:
        yield Piece(FILES, arrays)


def unpack(checkpoint: Checkpoint, store: Store, folder: str, pulse: Callable[[], None]) -> None:
    """Write a checkpoint's files as they were saved."""
    for name, stretches in groupby(_stretches(checkpoint), lambda stretch: stretch[0]):
        if {"", ".."}.intersection(name.split("/")):
            raise DamagedError(f'{checkpoint.ref.url} holds "{name}", which is no path within a folder.')
        with TemporaryFile() as file:
            for _, content in stretches:
                file.write(content)
                pulse()
            file.seek(0)
            store.write(locations.join(folder, name), file)


def _stretches(checkpoint: Checkpoint) -> Iterator[tuple[str, bytes]]:
    for arrays in checkpoint.arrays(FILES):
        # A part has at most one stretch of a file. Those that go on in the next part come last.
        for key in sorted(arrays, key=lambda key: Path(key.partition(":")[2])):
            yield key.partition(":")[2], arrays[key].tobytes()
