"""Writing a checkpoint and its deltas as one whole checkpoint. This needs no TensorFlow."""

from collections.abc import Callable, Iterator

from starloom.feed.layout import DENSE, OPTIMIZER, SCALER, dims_of
from starloom.feed.optimizers import RowOptimizer
from starloom.feed.table import Table
from starloom.spec.job import Spec
from starloom.spec.manifest import CheckpointRef, Manifest
from starloom.storage.checkpoints import Checkpoint, Piece, write_manifest, write_parts
from starloom.storage.store import Store

#: A table is merged a range of keys at a time, each about this large.
_RANGE_BYTES = 2**30


def compact(
    spec: Spec, checkpoint: Checkpoint, store: Store, url: str, pulse: Callable[[], None]
) -> CheckpointRef:
    """`url` is that of the new manifest."""

    def pieces() -> Iterator[Piece]:
        for group in (DENSE, OPTIMIZER, SCALER):
            yield Piece(group, checkpoint.state(group))
        for table, share, shares in merged_tables(spec, checkpoint, RowOptimizer.of(spec), pulse):
            for piece in table.freeze(share, shares)[0]:
                yield piece
                pulse()

    parts = list(write_parts(store, url, 0, pieces()))
    return write_manifest(store, url, Manifest(position=checkpoint.manifest.position, parts=parts))


def merged_tables(
    spec: Spec, checkpoint: Checkpoint, optimizer: RowOptimizer | None, pulse: Callable[[], None]
) -> Iterator[tuple[Table, int, int]]:
    """Each share of each table with all its deltas applied, its number, and how many shares there are."""
    size = max(sum(part.size for part in layer.manifest.parts) for layer in checkpoint.layers)
    shares = size // _RANGE_BYTES + 1
    for dim in dims_of(spec):
        for share in range(shares):
            table = Table(dim, optimizer)
            for _ in table.load(checkpoint.layers, share, shares):
                pulse()
            yield table, share, shares
