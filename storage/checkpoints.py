"""Reading and writing the objects of a checkpoint. Every read is checked against its hash."""

import hashlib
import io
import json
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING

from starloom.errors import DamagedError, NotFoundError, StarloomError
from starloom.spec import locations
from starloom.spec.manifest import FORMAT, CheckpointRef, Manifest, Part
from starloom.storage.store import TRANSFERS, Store
from starloom.storage.stores import Stores

if TYPE_CHECKING:
    from starloom.jit import Array


@dataclass(frozen=True)
class Piece:
    """Named arrays that are stored as one part."""

    group: str
    arrays: "dict[str, Array]"
    keys: tuple[int, int] | None = None
    floor: int = 0


def write_parts(store: Store, manifest_url: str, rank: int, pieces: Iterable[Piece]) -> Iterator[Part]:
    from safetensors.numpy import save

    for number, piece in enumerate(pieces):
        name, content = f"part-{rank}-{number}.safetensors", save(piece.arrays)
        store.write(locations.join(locations.parent(manifest_url), name), io.BytesIO(content))
        about = {"group": piece.group, "keys": piece.keys, "floor": piece.floor}
        yield Part(name=name, size=len(content), sha256=_hash(content), **about)


def write_manifest(store: Store, url: str, manifest: Manifest) -> CheckpointRef:
    """Commit a checkpoint whose parts are all stored."""
    content = manifest.model_dump_json().encode()
    store.write(url, io.BytesIO(content))
    return CheckpointRef(url=url, sha256=_hash(content))


def find_manifest(store: Store, url: str) -> tuple[CheckpointRef, Manifest] | None:
    """Read a manifest that nobody has recorded yet, if it is there."""
    try:
        content = store.read(url)
    except NotFoundError:
        return None
    return CheckpointRef(url=url, sha256=_hash(content)), _parse(content, url)


class Checkpoint:
    """One manifest and its parts, which for a delta are not all of the state."""

    def __init__(self, stores: Stores, ref: CheckpointRef) -> None:
        self.ref = ref
        self._stores, self._store = stores, stores.at(ref.url)
        self._manifest_bytes = self._read(ref.url, ref.sha256)
        self.manifest = _parse(self._manifest_bytes, ref.url)

    @cached_property
    def layers(self) -> "list[Checkpoint]":
        """The whole checkpoint at the bottom, each delta in turn, and this one."""
        return self.layers_after(None)

    def layers_after(self, held: str | None) -> "list[Checkpoint]":
        """Those that lead here from the state with this identity, which must be among them."""
        identities = [None, *(layer.identity for layer in self.ref.layers)]
        start = identities.index(held)
        with ThreadPoolExecutor(TRANSFERS) as pool:
            refs = (CheckpointRef(**dict(layer)) for layer in self.ref.beneath[start:])
            found = [*pool.map(partial(Checkpoint, self._stores), refs), self][: len(identities) - 1 - start]
        for layer, previous in zip(found, identities[start:], strict=False):
            if layer.manifest.follows != previous:
                raise DamagedError(
                    f"{layer.ref.url} does not follow the checkpoint that is listed before it."
                )
        return found

    def state(self, *groups: str) -> "dict[str, Array]":
        """The arrays of groups that each layer holds whole."""
        return {name: a for group in groups for part in self.arrays(group) for name, a in part.items()}

    def floor(self, group: str) -> int:
        return max((part.floor for part in self.manifest.parts if part.group == group), default=0)

    def arrays(self, group: str, keys: tuple[int, int] | None = None) -> "Iterator[dict[str, Array]]":
        """The parts of a group, one at a time. With `keys`, only those that may hold such keys."""
        from safetensors.numpy import load

        for part in self.manifest.parts:
            apart = keys and part.keys and (part.keys[1] < keys[0] or keys[1] < part.keys[0])
            if part.group == group and not apart:
                yield load(self.read(part))

    def read(self, part: Part) -> bytes:
        return self._read(locations.join(locations.parent(self.ref.url), part.name), part.sha256)

    def copy(self, store: Store, folder: str) -> Iterator[Part]:
        """Copy a whole checkpoint to another store, the manifest last, yielding each part in turn."""
        for part in self.manifest.parts:
            store.write(locations.join(folder, part.name), io.BytesIO(self.read(part)))
            yield part
        store.write(locations.join(folder, "manifest.json"), io.BytesIO(self._manifest_bytes))

    def _read(self, url: str, sha256: str) -> bytes:
        try:
            content = self._store.read(url)
        except NotFoundError:
            raise DamagedError(f"{url} is missing.") from None
        if _hash(content) != sha256:
            raise DamagedError(f"{url} is damaged: it does not have the hash that was recorded.")
        return content


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _parse(content: bytes, url: str) -> Manifest:
    try:
        fields = json.loads(content)
        if fields["format"] > FORMAT:
            raise StarloomError(f"{url} has format {fields['format']}. Upgrade Starloom to read it.")
        return Manifest.model_validate(fields)
    except (ValueError, KeyError, TypeError):
        raise DamagedError(f"{url} is damaged: it is not a manifest.") from None
