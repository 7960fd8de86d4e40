"""The generated Criteo rows in every format, each with a spec for the same model."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.feather
import pyarrow.orc
import pyarrow.parquet as pq

from benchmarks.criteo import IDS, NUMBERS
from starloom.spec.job import Spec
from starloom.spec.loading import load_spec

NAMES = [
    *("parquet", "orc", "arrow"),
    *(
        kind + codec
        for kind in ("csv", "jsonl", "tfrecord", "libsvm", "libffm")
        for codec in ("", ".gz", ".zst")
    ),
]


def spec_of(location: str, name: str = "parquet") -> Spec:
    """Every setting of the model and its training is the default."""
    columns = {feature: feature for feature in IDS + NUMBERS}
    if name.startswith("lib"):
        columns = {feature: f"value_{i}" for i, feature in enumerate(columns)}
        columns |= {feature: f"field_{i}" for i, feature in enumerate(IDS) if name.startswith("libffm")}
    features = {
        kind: [{"name": feature, "column": columns[feature]} for feature in names]
        for kind, names in (("categorical", IDS), ("numeric", NUMBERS))
    }
    return load_spec(
        {"name": "criteo", "data": {"train": location, "label": "label"}, "features": features}
    ).spec


def convert(parquet: Path, name: str) -> Path:
    """A folder beside `parquet` with its files in another format, unless that is there."""
    kind, _, codec = name.partition(".")
    folder = parquet if name == "parquet" else parquet.with_name(f"{parquet.name}-{name}")
    if name != "parquet" and not (folder / "_SUCCESS").exists():
        folder.mkdir(exist_ok=True)
        for source in sorted((convert(parquet, kind) if codec else parquet).glob("part-*")):
            target = folder / f"{source.stem}.{name}"
            if codec:
                # At the level that each one's own tool uses by default.
                compressor = pa.Codec(*{"gz": ("gzip", 6), "zst": ("zstd", 3)}[codec])
                target.write_bytes(compressor.compress(source.read_bytes()))
            else:
                _WRITERS[kind](pq.read_table(source).combine_chunks(), target)
        (folder / "_SUCCESS").touch()
    return folder


def _text(table: pa.Table, name: str, *, decimal_ids: bool = False) -> pa.Array:
    column = table[name].chunk(0)
    if decimal_ids and name in IDS:
        column = pa.array(np.frombuffer(bytes.fromhex("".join(column.to_pylist())), ">u4").astype(np.int64))
    return column.cast(pa.string())


def _write_lines(path: Path, *parts: str | pa.Array) -> None:
    path.write_text("".join(pc.binary_join_element_wise(*parts, "\n", "").to_pylist()))


def _json_lines(table: pa.Table, path: Path) -> None:
    parts: list[str | pa.Array] = ['{"label":', _text(table, "label")]
    for name in IDS + NUMBERS:
        quote = '"' * (name in IDS)
        parts += [f',"{name}":{quote}', _text(table, name), quote]
    _write_lines(path, *parts, "}")


def _libsvm(table: pa.Table, path: Path) -> None:
    """An index for each column, with an id as its value: the way in which LightGBM takes categories."""
    items = [(f" {i}:", _text(table, name, decimal_ids=True)) for i, name in enumerate(IDS + NUMBERS)]
    _write_lines(path, _text(table, "label"), *(part for item in items for part in item))


def _libffm(table: pa.Table, path: Path) -> None:
    items = [(f" {i}:", _text(table, name, decimal_ids=True), ":1") for i, name in enumerate(IDS)]
    items += [(f" {i}:", f"{i}:", _text(table, name)) for i, name in enumerate(NUMBERS, len(IDS))]
    _write_lines(path, _text(table, "label"), *(part for item in items for part in item))


def _tfrecord(table: pa.Table, path: Path) -> None:
    import tensorflow as tf

    example = tf.train.Example()
    features = example.features.feature
    lists = [features[name].bytes_list.value for name in IDS]
    lists += [features[name].float_list.value for name in NUMBERS] + [features["label"].int64_list.value]
    columns = [table[name].cast(pa.binary()) for name in IDS] + [table[name] for name in (*NUMBERS, "label")]
    with tf.io.TFRecordWriter(str(path)) as writer:
        for row in zip(*(column.to_pylist() for column in columns), strict=True):
            for values, value in zip(lists, row, strict=True):
                values[:] = [value]
            writer.write(example.SerializeToString())


_WRITERS: dict[str, Callable[[pa.Table, Path], None]] = {
    "orc": lambda table, path: pyarrow.orc.write_table(table, path, compression="snappy"),
    "arrow": pyarrow.feather.write_feather,
    "csv": lambda table, path: pyarrow.csv.write_csv(
        table, path, pyarrow.csv.WriteOptions(quoting_style="none")
    ),
    "jsonl": _json_lines,
    "tfrecord": _tfrecord,
    "libsvm": _libsvm,
    "libffm": _libffm,
}
