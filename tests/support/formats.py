"""Writing one table in every format, with other writers than Starloom's readers."""

import csv
import json
import struct

import pyarrow as pa
import pyarrow.feather
import pyarrow.orc
import pyarrow.parquet as pq

CODECS = {"gz": "gzip", "zst": "zstd"}
#: Those in which any table can be written. Lists go into CSV with "|" between their items.
NAMES = [
    *("parquet", "orc", "arrow", "arrows"),
    *(f"{kind}{codec}" for kind in ("csv", "tsv", "jsonl", "tfrecord") for codec in ("", ".gz", ".zst")),
]


def write(table, path):
    """In the format that the path's suffixes name."""
    path.parent.mkdir(parents=True, exist_ok=True)
    suffixes = path.name.split(".")
    codec = CODECS.get(suffixes[-1])
    kind = suffixes[-2 if codec else -1]
    if kind == "parquet":
        pq.write_table(table, path, row_group_size=100)
    elif kind == "orc":
        pyarrow.orc.write_table(table, path, stripe_size=1, batch_size=100)
    elif kind == "arrow":
        pyarrow.feather.write_feather(table, path, chunksize=100)
    elif kind == "arrows":
        with pa.ipc.new_stream(str(path), table.schema) as writer:
            writer.write_table(table, 100)
    else:
        plain = path.with_name(f".{path.name}") if codec else path
        {"jsonl": _json_lines, "tfrecord": _tfrecord}.get(kind, _delimited)(table, plain)
        if codec:
            path.write_bytes(pa.compress(plain.read_bytes(), codec, asbytes=True))
    return path


def _delimited(table, path):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, delimiter="\t" if ".tsv" in path.name else ",")
        writer.writerow(table.column_names)
        for row in table.to_pylist():
            writer.writerow("|".join(map(str, v)) if isinstance(v, list) else v for v in row.values())


def _json_lines(table, path):
    """Without the nulls, as Spark writes it."""
    rows = ({name: value for name, value in row.items() if value is not None} for row in table.to_pylist())
    path.write_text("".join(json.dumps(row, default=str) + "\n" for row in rows))


def as_example(row):
    import tensorflow as tf

    example = tf.train.Example()
    for name, value in row.items():
        feature = example.features.feature[name]
        for item in value if isinstance(value, list) else [] if value is None else [value]:
            if isinstance(item, float):
                feature.float_list.value.append(item)
            elif isinstance(item, int):
                feature.int64_list.value.append(int(item))
            else:
                feature.bytes_list.value.append(str(item).encode())
    return example.SerializeToString()


def _tfrecord(table, path):
    import tensorflow as tf

    with tf.io.TFRecordWriter(str(path)) as writer:
        for row in table.to_pylist():
            writer.write(as_example(row))


def tfrecord_frames(content):
    """The start and end of each whole record."""
    at = 0
    while at < len(content):
        yield at, (at := at + 16 + struct.unpack_from("<Q", content, at)[0])
