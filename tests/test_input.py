"""From files to keys, numbers and labels, and what is said about files that are wrong."""

import csv
import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from starloom.errors import DataError
from starloom.feed.keys import keys_of, salt_of
from starloom.feed.scaling import Scaler
from starloom.storage.formats import records
from starloom.storage.formats.base import Columns
from tests.support import engine

FEATURES = {
    "categorical": ["item"],
    "sequence": [{"name": "seen", "separator": "|", "table": "item", "max_length": 2}],
    "numeric": ["price"],
}
HEADER = "item,seen,price,click\n"


def decode(path, features=FEATURES, **data):
    return engine.decode(path, features, **data)


def saved(tmp_path, content):
    if isinstance(content, dict):
        pq.write_table(pa.table(content), path := tmp_path / "rows.parquet")
    else:
        (path := tmp_path / "rows.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    return path


@pytest.mark.parametrize(
    "content",
    [
        HEADER + "7,1|2|3,1.5,1\n,,,0\n",
        "\ufeff" + HEADER.replace("\n", "\r\n") + "7,1|2|3,1.5,1\r\n\r\n,,,0",
        HEADER.replace("\n", "\r") + "7,1|2|3,1.5,1\r,,,0\r",
        '\n"item", seen , price,click\n"7.0",1| 2|3|, 15e-1 ,True\n,|,NA,false\n\n',
        'note,click,price,seen,item\n"two\nlines",1.0,+1.5,1|2|3,7\n5" disk,0,null,,\n',
        "Item;SEEN; Price ;Click\r\n7;1|2|3;1,5;1\r\n;;;\r\n  \r\n;;;0\r\n;;;\r\n",
        "item\tseen\tprice\tclick\n7\t1|2|3\t1.5\t+1\n\t\t\t-1\n",
        "Clicks, by item\n\n" + HEADER + "7,1|2|3,1.5,yes\n,,,no\n",
        "\ufeffsep=;\nClicks;2026;;\n;;;\nitem;seen;price;click\n7;1|2|3;1.5;1\n;;;0",
        "note," + HEADER + "a\0b,7,1|2|3,1.5,1\nb,,,,0\n",
        '"Wrapped\nnote",' + HEADER + "a,7,1|2|3,1.5,1\nb,,,,0\n",
        {"ITEM": [7, None], "Seen": ["1|2|3", ""], "price": [1.5, None], "click": [1, -1]},
        {"item": [7, None], "seen": [[1, 2, None, 3], None], "price": [1.5, None], "click": [True, False]},
        {"click": [1.0, 0.0], "item": [7.0, np.nan], "seen": ["1|2|3", None], "price": ["1.5", None]},
    ],
)
def test_the_same_rows_decode_alike_however_they_were_saved(tmp_path, content):
    seven, two, three = keys_of(pa.array([7, 2, 3]), salt_of("item")).tolist()
    rows = decode(saved(tmp_path, content))
    assert rows == {
        "numbers": [[1.5], [None]],
        "ids_4": [[seven], [0]],
        "list_0": [[two, three], []],
        "labels": [[1], [0]],
        "weights": [1, 1],
    }


GOOD = {"item": [1, 2], "seen": ["1", "2"], "price": [1, 2], "click": [0, 1]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            HEADER + "1,2,3,0\n\n1,2,3,maybe\n",
            'rows.csv, line 4: label "click" is "maybe"; expected 0/1 or true/false.',
        ),
        (HEADER + '1,"a\nb",3,0\n1,2,3,2\n', 'rows.csv, line 4: label "click" is 2; expected 0/1'),
        (HEADER + "1,2,3,\n", 'line 2: label "click" is missing'),
        (HEADER + '1,2,3,0\n1,2,"1,500",0\n', 'line 3: number "price" is "1,500"; expected a number.'),
        (HEADER + "1,2,3,0\n\n1,2,3\n", "line 4: there are 3 fields, and the header has 4."),
        (HEADER + '1,2,3,0\n1,"2,3,0\n1,2,3,0\n', "line 3: a quote is never closed"),
        (
            HEADER.encode() + b"caf\xe9,2,3,0\n",
            "line 2: this is not UTF-8. Save it as UTF-8, or set data.format.enc",
        ),
        (HEADER.encode("utf-16"), "set data.format.encoding"),
        (HEADER, "There are no rows in"),
        ("", "There are no rows in"),
        (
            "item;seen;price;click\n1;2;1,234;0\n",
            'is "1,234"; expected a number. For commas in numbers, set data.format.decimal',
        ),
        (
            "item;seen;price;click\n1;2;12,5;0\n1;2;2.500;0\n",
            'line 3: number "price" is "2.500", among decimal commas.',
        ),
        (
            'item\tseen\tprice\tclick\n1\t"a\t3\t0\n1\tc"\t3\t0\n',
            "line 2: quotes join 2 lines that each look like a row",
        ),
        ("item:seen:price:click\n1:2:3:0\n", "see data.format.delimiter"),
        ("1,2,3,0\n4,5,6,1\n", "It has no header, so its columns are named by data.format.columns."),
        ("item,seen,prize,click\n1,2,3,0\n", 'has no column "price". Did you mean "prize"?'),
        ("item,seen,PRICE,Price,click\n1,2,3,4,0\n", 'has two columns named "price"'),
        (HEADER + '1,"2,3,0\n1,"5 disk,3,0\n', "line 2: a quote is never closed"),
        (HEADER + "1,2,3,0\n1,2,3,-1\n", 'line 3: label "click" is -1, and 0 in other rows.'),
        pytest.param(
            HEADER + "1," + "2|" * 100_000 + "2,3,0\n", 'line 2: "seen" has 100,001 values', id="long list"
        ),
        pytest.param(
            HEADER + "1," + "2" * 2**22 + ",3,0\n",
            "line 2: a quote is never closed, or the record is longer",
            id="long line",
        ),
        pytest.param("c," * 10_000 + HEADER + "0," * 10_003 + "0", "more than 10,000 columns", id="wide"),
        ("item,seen,price,click,click\n1,2,3,0,1\n", 'has two columns named "click"'),
        (GOOD | {"click": [0, None]}, 'rows.parquet, row 2: label "click" is missing'),
        (GOOD | {"item": [[1], [2]]}, 'id "item" has type list'),
        (GOOD | {"price": [[1], [2]]}, 'number "price" has type list'),
        (GOOD | {"seen": [[1.0], [2.0, 1e17]]}, 'row 2: "seen" is 1e+17, a float too large'),
        ({name: [] for name in GOOD}, "There are no rows in"),
    ],
)
def test_bad_rows_are_named(tmp_path, content, message):
    with pytest.raises(DataError) as refusal:
        decode(saved(tmp_path, content))
    assert message in str(refusal.value)


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (b"7\t\xe5\x90\x8d\t1234.5\t1\n", {"columns": ["item", "seen", "price", "click"]}),
        (HEADER + "7,名,1234.5,1\n", {"columns": ["a", "b"]}),
        ((HEADER + "7,名,1234.5,1\n").encode("utf-16"), {"encoding": "utf-16"}),
        ((HEADER + "7,名,1234.5,1\n").encode("gbk"), {"encoding": "gbk"}),
        ("item;seen;price;click\n7;名;1.234,5;1\n", {"decimal": ","}),
        (HEADER + '7,名,"1,234.5",1\n', {"decimal": "."}),
        ("item:seen:price:click\n7:名:1234.5:1\n", {"delimiter": ":"}),
        ("note," + HEADER + '"5 disk,7,名,1234.5,1\n', {"quoted": False}),
    ],
)
def test_the_key_that_an_error_names_settles_it(tmp_path, content, options):
    clean = decode(saved(tmp_path, HEADER + "7,名,1234.5,1\n"))
    assert decode(saved(tmp_path, content), format=options) == clean


def test_the_decimal_mark_changes_numbers_and_never_ids(tmp_path):
    path = saved(tmp_path, "item;seen;price;click\n1.234;12,34;1.234;1\n2.000;1,2;4,5;0\n")
    features = FEATURES | {"sequence": [{"name": "seen", "separator": ",", "table": "item"}]}
    rows = decode(path, features, format={"decimal": ","}, filter="item == '1.234' and price > 5")
    ids = keys_of(pa.array(["1.234", "12", "34"]), salt_of("item")).tolist()
    assert (rows["ids_4"], rows["list_0"], rows["numbers"]) == ([ids[:1]], [ids[1:]], [[1234]])


def test_labels_of_minus_one_and_zero_are_refused_however_far_apart(tmp_path):
    for label in (-1, 0):
        (tmp_path / f"{label + 1}.csv").write_text(f"{HEADER}1,2,3,{label}\n")
    with pytest.raises(DataError, match=r'1\.csv, line 2: label "click" is 0, and -1 in other rows'):
        decode(tmp_path)


def test_text_is_not_taken_for_a_list_without_a_separator(tmp_path):
    with pytest.raises(DataError, match="separator"):
        decode(saved(tmp_path, GOOD), {"multi_valued": ["seen"]})


def test_a_negative_weight_is_refused(tmp_path):
    with pytest.raises(DataError, match='row 2: weight "w" is -1'):
        decode(saved(tmp_path, GOOD | {"w": [1, -1]}), weight="w")


def test_a_truncated_parquet_file_and_an_unknown_format_are_named(tmp_path):
    path = saved(tmp_path, GOOD)
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(DataError, match=r"rows\.parquet cannot be read as Parquet"):
        decode(path)
    (tmp_path / "README").write_text("hello")
    with pytest.raises(DataError, match="README does not tell its format"):
        decode(tmp_path / "README")


@given(
    rows=st.lists(st.tuples(*[st.text('a1,"\n\r é', max_size=5)] * 2), min_size=1, max_size=40),
    ending=st.sampled_from(["\n", "\r\n"]),
    block_bytes=st.integers(40, 120),
)
def test_csv_blocks_hold_exactly_the_rows_that_were_written(tmp_path_factory, rows, ending, block_bytes):
    text = io.StringIO()
    csv.writer(
        text, lineterminator=ending, quoting=csv.QUOTE_ALL if ending == "\n" else csv.QUOTE_MINIMAL
    ).writerows([("a", "b"), *rows])
    columns = Columns(["a", "b"])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(records, "BLOCK_BYTES", block_bytes)
        source = engine.open_source(
            saved(tmp_path_factory.mktemp("csv"), text.getvalue()), columns, keeps_empty_rows=True
        )
        batches = [batch for block in range(len(source.sizes)) for batch in source.read(block, columns)]
    assert [tuple(row.values()) for batch in batches for row in batch.to_pylist()] == rows


def test_public_files_are_read(public_data):
    genres = {"multi_valued": [{"name": "genres", "separator": "|"}], "categorical": ["movie_id"]}
    rows = decode(public_data / "movietweetings/validation.csv", genres, label="liked")
    assert len(rows["labels"]) == 10_000
    assert rows["ids_4"][1] == keys_of(pa.array(["0404032"]), salt_of("movie_id")).tolist()
    assert (
        rows["list_0"][1]
        == keys_of(pa.array(["Crime", "Drama", "Horror", "Thriller"]), salt_of("genres")).tolist()
    )


def scaled(sample, numbers):
    scaler = Scaler.from_state(Scaler.fit(np.array(sample, float).reshape(-1, 1)).state())
    return scaler.apply(np.array(numbers, float).reshape(-1, 1), np.empty((len(numbers), 2), np.float32))


@pytest.mark.parametrize(
    "distort", [lambda z: np.exp(5 * z), lambda z: 1.7e9 + 100 * z, lambda z: -1e-12 * np.exp(-z)]
)
def test_any_unit_or_tail_is_scaled_back_to_a_normal_distribution(distort):
    normal = np.random.default_rng(0).normal(size=20_000)
    assert np.corrcoef(scaled(distort(normal), distort(normal))[:, 0], normal)[0, 1] > 0.98


@pytest.mark.parametrize("sample", [[np.nan], [3.0, 3.0], [0] * 999 + [1], range(100)])
def test_scaling_keeps_order_and_stays_small_beyond_its_sample(sample):
    out = scaled(sample, [-np.inf, -1e9, -1, 0, 0.5, 3, 500, 1e12, np.inf, np.nan])
    assert (np.diff(out[:-1, 0]) > 0).all()
    assert np.abs(out).max() < 8
    assert out[:, 1].tolist() == [0] * 9 + [1]
    assert out[-1, 0] == 0
