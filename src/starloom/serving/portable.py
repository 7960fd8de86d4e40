"""Exporting a version for use without Starloom. docs/prediction.md describes the folder."""

import io
import json
import tempfile
from collections.abc import Callable
from importlib import resources
from itertools import groupby
from pathlib import Path
from typing import Any

import keras
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import tensorflow as tf

from starloom.feed.compaction import merged_tables
from starloom.feed.keys import salt_of
from starloom.feed.layout import DENSE, SCALER, groups_of
from starloom.feed.metrics import correction_of
from starloom.feed.network import build_model
from starloom.spec import locations
from starloom.spec.job import Spec
from starloom.spec.work import score_columns
from starloom.storage.checkpoints import Checkpoint
from starloom.storage.store import Store
from starloom.training.replica import Replica

_ROW_GROUP_ROWS = 2**18


def export(
    label: str, spec: Spec, checkpoint: Checkpoint, store: Store, folder: str, pulse: Callable[[], None]
) -> None:
    """`model.json` is written last, so a folder that has it is whole."""
    with tempfile.TemporaryDirectory() as scratch:
        _save_dense(spec, checkpoint, Path(scratch, "dense"))
        _save_tables(spec, checkpoint, Path(scratch), pulse)
        Path(scratch, "score.py").write_bytes(
            (resources.files(__package__) / "portable_score.py").read_bytes()
        )
        for path in filter(Path.is_file, Path(scratch).rglob("*")):
            with path.open("rb") as file:
                store.write(locations.join(folder, path.relative_to(scratch)), file)
            pulse()
    description = json.dumps(_describe(label, spec, checkpoint), indent=1)
    store.write(locations.join(folder, "model.json"), io.BytesIO(description.encode()))


def _save_dense(spec: Spec, checkpoint: Checkpoint, folder: Path) -> None:
    model = build_model(spec)
    Replica(model).load(checkpoint.state(DENSE))

    def scores(inputs: dict[str, Any]) -> dict[str, Any]:
        logits = tf.unstack(model(inputs, training=False)[0] + correction_of(spec), axis=1)
        return {
            name: tf.sigmoid(column) if loss.kind == "binary" else column
            for name, column, loss in zip(score_columns(spec), logits, spec.losses.values(), strict=True)
        }

    archive = keras.export.ExportArchive()
    archive.track(model)
    signature = {tensor.name: tf.TensorSpec(tensor.shape, name=tensor.name) for tensor in model.inputs}
    archive.add_endpoint("serve", scores, [signature])
    archive.write_out(str(folder), verbose=False)


def _save_tables(spec: Spec, checkpoint: Checkpoint, folder: Path, pulse: Callable[[], None]) -> None:
    for dim, shares in groupby(merged_tables(spec, checkpoint, None, pulse), lambda share: share[0].dim):
        schema = pa.schema({"key": pa.uint64(), "vector": pa.list_(pa.float32(), dim)})
        with pq.ParquetWriter(folder / f"table-{dim}.parquet", schema, use_dictionary=False) as writer:
            for table, *_ in shares:
                keys, _, values = table.rows.contents()
                order = np.argsort(keys)
                for rows in np.split(order, range(_ROW_GROUP_ROWS, len(order), _ROW_GROUP_ROWS)):
                    vectors = pa.FixedSizeListArray.from_arrays(values[rows].reshape(-1), dim)
                    writer.write_table(pa.table([keys[rows], vectors], schema=schema))
                    pulse()


def _describe(label: str, spec: Spec, checkpoint: Checkpoint) -> dict[str, object]:
    scaler, features = checkpoint.state(SCALER), spec.features
    return {
        "format": 1,
        "model": label,
        "outputs": dict(zip(score_columns(spec), spec.data.label, strict=True)),
        "derived": spec.data.derived,
        "ids": [
            {
                "input": group.name,
                "dim": group.dim,
                "features": [
                    # As text, because many JSON readers would round it.
                    f.model_dump(exclude={"table", "dim", "target"})
                    | {"column": f.source, "salt": str(salt_of(f.table_name))}
                    for f in group.features
                ],
            }
            for group in groups_of(spec)
        ],
        "numbers": [
            {"column": feature.source, "knots": knots[:count].tolist(), "scores": scores[:count].tolist()}
            for feature, knots, scores, count in zip(
                features.numeric, scaler["knots"], scaler["scores"], scaler["counts"], strict=True
            )
        ],
        "vectors": [{"column": feature.source, "size": feature.size} for feature in features.vector],
    }
