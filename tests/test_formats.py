"""Every format gives the rows that its own tools give, and a damaged file is named with its row."""

import csv
import gzip
import json
import random
from collections import defaultdict
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.orc
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from starloom.errors import DataError
from starloom.feed.keys import keys_of, salt_of
from starloom.storage.formats import records
from starloom.storage.formats.base import Columns
from tests.support import formats
from tests.support.engine import decode, open_source
from tests.support.samples import clicks

FEATURES = {
    "categorical": ["user", "item"],
    "multi_valued": [{"name": "tags", "separator": "|"}],
    "numeric": ["price"],
}


def rows_of(location, names, lists=(), **options):
    columns = Columns(names, lists=frozenset(lists))
    source = open_source(location, columns, **options)
    return [
        row
        for n in range(len(source.sizes))
        for batch in source.read(n, columns)
        for row in batch.to_pylist()
    ]


def keys(ids, table):
    return [[key] for key in keys_of(pa.array(ids), salt_of(table)).tolist()]


@pytest.fixture(scope="module")
def table():
    table = clicks(300).select(["user", "item", "tags", "price", "click"])
    return table.set_column(3, "price", table["price"].cast(pa.float32()))


@pytest.mark.parametrize("name", formats.NAMES)
def test_the_same_rows_decode_alike_in_every_format(tmp_path, table, name, monkeypatch):
    monkeypatch.setattr(records, "BLOCK_BYTES", 2000)
    expected = decode(formats.write(table, tmp_path / "expected.parquet"), FEATURES)
    path = formats.write(table, tmp_path / f"rows.{name}")
    assert decode(path, FEATURES) == expected
    # As Hive and Hadoop name their files.
    kind = name.partition(".")[0].replace("arrows", "arrow")
    needed = {} if name in ("parquet", "orc", "arrow", "tfrecord") else {"format": kind}
    assert decode(path.rename(tmp_path / "000000_0"), FEATURES, **needed) == expected


@pytest.mark.parametrize("name", formats.NAMES)
def test_a_file_that_is_cut_short_is_named(tmp_path, table, name):
    path = formats.write(table, tmp_path / f"rows.{name}")
    path.write_bytes(path.read_bytes()[:-9])
    where = {
        "csv": ", line 301: there are",
        "tsv": ", line 301: there are",
        "jsonl": ", line 300: this is not",
        "tfrecord": ", record 300: ",
    }
    with pytest.raises(DataError, match=f"rows.{name}{where.get(name, '.*cut short')}"):
        decode(path, FEATURES)


@pytest.mark.parametrize("name", ["csv", "jsonl", "tfrecord", "arrow", "ffm", "jsonl.gz"])
def test_damage_anywhere_gives_rows_or_an_error_for_the_user(tmp_path, table, name):
    path, features, chance = tmp_path / f"rows.{name}", FEATURES, random.Random(0)
    if name == "ffm":
        features = {"categorical": ["field_0"]}
        path.write_text("1 qid:3 0:12:0.5 1:7:1 # note\n" * 5)
    else:
        formats.write(table[:5], path)
    whole, refused = path.read_bytes(), 0
    for _ in range(60):
        damaged = bytearray(whole)
        damaged[chance.randrange(len(whole))] = chance.choice(b'\0\xff\n":,{9')
        path.write_bytes(damaged)
        try:
            decode(path, features, label="label" if name == "ffm" else "click")
        except DataError as error:
            refused += f"rows.{name}" in str(error) or pytest.fail(str(error))
    assert refused > 5


def test_a_tf_example_parser_stays_within_any_bytes():
    """A checksum stops chance damage, so these go straight to the parser."""
    import tensorflow as tf

    from starloom.storage.formats.tf_example import Examples

    example, chance, parsed = tf.train.Example(), random.Random(0), 0
    example.features.feature["a"].int64_list.value.extend([-1, 300])
    example.features.feature["b"].float_list.value.append(1.5)
    example.features.feature["c"].bytes_list.value.extend([b"xy", b""])
    for _ in range(3000):
        content = bytearray(example.SerializeToString(deterministic=True))
        content[chance.randrange(len(content))] = chance.randrange(256)
        with suppress(records.BadRecordError):
            found = Examples(
                records.Records(np.frombuffer(bytes(content), np.uint8), np.int32([[0, len(content), 0]]))
            )
            for name in found.names:
                found.column(name, as_lists=True).validate(full=True)
            parsed += 1
    assert 500 < parsed < 2900


@pytest.mark.parametrize("codec", formats.CODECS)
def test_compressed_files_that_were_joined_are_read_to_the_end(tmp_path, table, codec):
    path = formats.write(table, tmp_path / f"rows.jsonl.{codec}")
    path.write_bytes(path.read_bytes() * 2)
    assert len(decode(path, FEATURES)["labels"]) == 2 * len(table)


def test_a_wrong_checksum_names_its_record(tmp_path, table):
    path = formats.write(table, tmp_path / "rows.tfrecord")
    content = bytearray(path.read_bytes())
    content[list(formats.tfrecord_frames(content))[41][0] + 20] ^= 1
    path.write_bytes(content)
    with pytest.raises(DataError, match=r"rows\.tfrecord, record 42: its checksum is wrong"):
        decode(path, FEATURES)


IDS = st.one_of(
    st.none(), st.integers(-(2**70), 2**70), st.sampled_from([42.0, 0.5, "007", "2026-01-01", True])
)


@given(st.lists(IDS, min_size=1, max_size=8), st.booleans())
def test_an_id_in_json_has_the_key_that_its_text_has(tmp_path_factory, ids, nested):
    path, name = tmp_path_factory.mktemp("json") / "rows.jsonl", "user.id" if nested else "id"
    rows = [{"user": {"id": id_}} if nested else {"id": id_} for id_ in ids]
    path.write_text("".join(json.dumps(row | {"click": 1}) + "\n" for row in rows))
    expected = keys(pa.array([None if id_ is None else str(id_) for id_ in ids], pa.string()), name)
    assert decode(path, {"categorical": [name]})["ids_4"] == expected


def test_a_rare_json_column_is_found_and_a_misspelt_one_is_refused(tmp_path):
    (path := tmp_path / "rows.json").write_text(
        '{"click": 0}\n' * 700 + '{"click": 1, "rare": [5]}\n{"click": 0}'
    )
    assert decode(path, {"multi_valued": ["rare"]})["list_0"][699:] == [[], keys([5], "rare")[0], []]
    with pytest.raises(DataError, match=r'has a column "rear"\. Did you mean "rare"'):
        decode(path, {"multi_valued": ["rear"]})


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", '[{"label": 1, "x": 1}]', "line 1: this is not a JSON object"),
        ("a.json", '{\n"label": 1, "x": 1\n}', "line 1: this is not one whole JSON object"),
        ("a.json", '{"label": 1, "x": 1}\n\n{"label": 1}{"label": 0}', "line 3: this is not one whole JSON"),
        ("a.json", '{"label": 1, "x": 1}\n{"x": 1}', 'line 2: label "label" is missing'),
        ("a.json", '{"label": 1, "x": ' + "[" * 900 + "]" * 900 + "}", "line 1: this is not one whole JSON"),
        ("a.ffm", "1 0:1:1\n0 5:1\n", 'line 2: "5:1" is not field:index:value'),
        ("a.ffm", "1 0:1:1\n0 0:99999999999999999999:1\n", "line 2: "),
        ("a.ffm", "1 0:1:1\n0 0:1:1 0:2:1\n", 'line 2: id "field_0" has 2 values; expected one.'),
        ("a.svm", "# note\n1 1:1\n0 1:one\n", "line 3: a label or a value is not a number"),
        ("a.svm", "1 1:1\n0 1:1 2:\n", 'line 2: "2:" is not index:value'),
        ("a.orc.gz", gzip.compress(b"ORC", mtime=0), "is ORC inside gzip"),
    ],
)
def test_a_malformed_row_is_named(tmp_path, name, content, message):
    (path := tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    feature = {"json": "x", "ffm": "field_0"}.get(name[2:], "value_1")
    with pytest.raises(DataError) as refusal:
        decode(path, {"categorical": [feature]}, label="label")
    assert message in str(refusal.value)


def test_files_of_one_table_may_differ_and_their_folders_are_columns(tmp_path):
    first = pa.table({"item": pa.array([7], pa.int8()), "click": [True]})
    formats.write(first, tmp_path / "Region=007/city=S%C3%A3o%2FP/part-0.parquet")
    formats.write(
        pa.table({"CLICK": [-1], "item": [7]}), tmp_path / "Region=8/city=__HIVE_DEFAULT_PARTITION__/a.orc"
    )
    formats.write(pa.table({"item": ["7"], "click": [1]}), tmp_path / "Region=9/city=x/part-0.jsonl.gz")
    for name in ("parquet", "orc", "arrow", "csv", "csv.gz", "jsonl.zst", "tfrecord.gz"):
        formats.write(pa.table({"other": pa.array([], pa.int8())}), tmp_path / f"Region=9/empty.{name}")
    rows = decode(tmp_path, {"categorical": ["item", "region", "city"]})
    columns = keys([7] * 3, "item"), keys(["007", "8", "9"], "region"), keys(["São/P", None, "x"], "city")
    assert rows["ids_4"] == [a + b + c for a, b, c in zip(*columns, strict=True)]
    assert rows["labels"] == [[1], [0], [1]]


@pytest.mark.parametrize("name", ["csv", "jsonl", "tfrecord"])
def test_a_files_own_column_is_found_in_any_case_and_comes_before_a_folders(tmp_path, name):
    path = formats.write(pa.table({"User": ["a", "b"], "click": [0, 1]}), tmp_path / f"user=etl/rows.{name}")
    assert decode(path, {"categorical": ["user"]})["ids_4"] == keys(["a", "b"], "user")


def _by_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def _by_tensorflow(path):
    import tensorflow as tf

    examples = (
        tf.train.Example.FromString(record)
        for record in tf.data.TFRecordDataset(str(path)).as_numpy_iterator()
    )
    return [
        {n: getattr(f, f.WhichOneof("kind")).value[0] for n, f in e.features.feature.items()}
        for e in examples
    ]


def _by_splitting(path):
    rows = []
    for label, *items in map(str.split, path.read_text().splitlines()):
        row = defaultdict(list, label=float(label))
        for *field, index, value in (item.split(":") for item in items):
            for name, number in (("indices", int(index)), ("values", float(value))):
                row[name].append(number)
            for name, number in (("field", int(index)), ("value", float(value))) if field else ():
                row[f"{name}_{field[0]}"].append(number)
        rows.append(row)
    return rows


REFERENCE_READERS = {
    ".csv": _by_csv,
    ".json": lambda path: list(map(json.loads, path.read_text().splitlines())),
    ".parquet": lambda path: pq.read_table(path).to_pylist(),
    ".orc": lambda path: pyarrow.orc.read_table(
        next(path.glob("part*")) if path.is_dir() else path
    ).to_pylist(),
    ".tfrecords": _by_tensorflow,
    ".libsvm": _by_splitting,
    ".ffm": _by_splitting,
}


def test_every_public_file_gives_the_rows_that_another_reader_gives(public_data):
    paths = sorted((public_data / "formats").iterdir())
    assert len(paths) >= 14
    for path in paths:
        expected = REFERENCE_READERS[path.suffix](path)
        names = list(dict.fromkeys(name for row in expected for name in row))
        lists = [name for name in names if path.suffix == ".ffm" and name != "label"]
        found = rows_of(path, names, lists)
        for row in found if path.name == "alltypes_plain.parquet" else ():
            assert row["timestamp_col"].tzname() == "UTC"
            row["timestamp_col"] = row["timestamp_col"].replace(tzinfo=None)
        assert found == [{name: row[name] for name in names} for row in expected], path.name


def test_fields_of_structs_are_columns(public_data):
    assert (
        rows_of(public_data / "formats/nulls.snappy.parquet", ["b_struct.b_c_int"])
        == [{"b_struct.b_c_int": None}] * 8
    )
    [first, _] = rows_of(public_data / "formats/TestOrcFile.test1.orc", ["middle.list"])
    assert first["middle.list"][1] == {"int1": 2, "string1": "sigh"}


def test_libsvm_gives_a_weighted_list_and_a_number_for_each_index(tmp_path):
    (path := tmp_path / "train.txt").write_text("+1 qid:4 3:0.5 9:-2e1\r\n-1\t9:1 # note\r\n\r\n")
    features = {
        "categorical": ["qid"],
        "multi_valued": [{"name": "indices", "weights": "values"}],
        "numeric": ["value_3"],
    }
    [[three], [nine]] = keys([3, 9], "indices")
    assert decode(path, features, label="label", format="libsvm") == {
        "numbers": [[0.5], [0]],
        "ids_4": keys([4, None], "qid"),
        "list_0": [[three, nine], [nine]],
        "list_0_weights": [[0.5, -20], [1]],
        "labels": [[1], [0]],
        "weights": [1, 1],
    }
