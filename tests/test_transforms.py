"""Raw logs: derived columns, filters, the split by time, downsampling and rows that may be bad."""

from datetime import UTC, date, datetime

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from starloom.errors import DataError, SpecError
from starloom.feed.expressions import Derived
from starloom.feed.selection import Selection
from starloom.spec.data import Data
from starloom.spec.loading import load_spec
from starloom.storage.formats import records
from starloom.storage.formats.base import Columns
from starloom.training.source import BadValueError
from tests.support import formats
from tests.support.engine import decode, on_threads, open_source
from tests.support.samples import spec_for

ITEM = {"categorical": ["item"]}


def work_out(expression, zone="UTC", **columns):
    data = Data(label="y", derived={"it": expression}, timezone=zone)
    return Derived(pa.record_batch(columns), data, ["it"])["it"].to_pylist()


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("n >= 2", [0, 1, 1, None]),
        ("1 < n < 30", [0, 1, 0, None]),
        ("n == 1 or country == 'US'", [1, 0, 1, 1]),
        ("n > 1 and country != 'US'", [0, 1, 0, 0]),
        ("not n in (1, 30)", [0, 1, 0, None]),
        ("country not in ['US', 'FR']", [1, 1, 0, 0]),
        ("n is None", [0, 0, 0, 1]),
        ("-n % 4 + n // 2 * 0.5", [3, 2.5, 9.5, None]),
        ("2 / (n - 1)", [None, 2, 2 / 29, None]),
        ("bucket(n, [2, 18.5])", [0, 1, 2, None]),
        ("min(n, 5) if country == 'US' else max(abs(-n), 1.5)", [1.5, 2, 5, None]),
        ("coalesce(log1p(n - n), 7)", [0, 0, 0, 7]),
        ("big == 9007199254740993", [0, 1, None, 0]),
        ("n == big", [0, 0, None, None]),
        ("column('is new') == true", [1, 0, 1, 0]),
    ],
)
def test_an_expression_gives_the_same_for_typed_columns_and_for_text(expression, expected):
    typed = {"n": [1, 2, 30, None], "big": [2**53, 2**53 + 1, None, 0], "is new": [True, False] * 2}
    text = {name: ["" if value is None else str(value) for value in values] for name, values in typed.items()}
    for columns in (typed, text):
        assert work_out(expression, country=["CN", "DE", "US", "US"], **columns) == expected


def test_how_a_number_or_its_absence_is_written_changes_no_condition():
    assert work_out("x is None", x=["NA", "\\N", "null", "", "0"]) == [1, 1, 1, 1, 0]
    assert work_out("x == y * 1 and (x > 0) == flag", x=["1.50"], y=["1.5"], flag=[True]) == [1]
    assert work_out("x >= 0.7", x=pa.array([0.7], pa.float32())) == [1]
    assert work_out("t - time(t)", "Asia/Shanghai", t=["2026-03-01 08:00"]) == [0]


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), min_size=1))
def test_a_cross_is_one_id_for_each_ordered_pair_however_it_is_stored(pairs):
    first, second = map(list, zip(*pairs, strict=True))
    crossed = work_out("cross(a, b)", a=first, b=second)
    assert len(set(crossed)) == len(set(pairs)) == len(set(zip(crossed, pairs, strict=True)))
    assert work_out("cross(a, b)", a=list(map(str, first)), b=list(map(float, second))) == crossed


def test_crosses_keep_their_value_because_stored_rows_are_found_by_it():
    assert work_out("cross(a, b)", a=[1, 1], b=["x", None]) == [377664187192331667, None]


MOMENT = datetime(2026, 3, 1, 17, 5, tzinfo=UTC)


@pytest.mark.parametrize(
    "stored",
    [
        *(int(MOMENT.timestamp()) * unit for unit in (1, 10**3, 10**6, 10**9)),
        *(str(MOMENT.timestamp()), MOMENT, "2026-03-01T17:05:00.250Z", "2026-03-02 02:05+09:00"),
        *(datetime(2026, 3, 2, 1, 5), " 2026-03-02 01:05:00"),  # noqa: DTZ001
    ],
)
def test_time_parts_are_in_the_specs_zone(stored):
    parts = [
        work_out(f"{part}(t)", "Asia/Shanghai", t=[stored, None])
        for part in ("month", "day", "weekday", "hour", "minute")
    ]
    assert parts == [[3, None], [2, None], [0, None], [1, None], [5, None]]
    assert work_out("t >= '2026-03-02'", "Asia/Shanghai", t=[stored]) == [1]


def test_other_times_need_their_format():
    assert work_out('hour(time(t, "%y%m%d%H"))', t=[14102109]) == [9]
    assert work_out("weekday(t)", "America/New_York", t=[date(2026, 3, 1)]) == [6]
    for stored in (20260301, 20260301080000, "01/03/2026"):
        with pytest.raises(BadValueError, match=rf'"t" is "?{stored}"?; expected a time .* time\(column'):
            work_out("hour(t)", t=[stored])
    with pytest.raises(BadValueError, match="too many digits"):
        work_out("user % 10", user=[2**60 + 1])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"filter": "country = 'US'"}, "data.filter: \"country = 'US'\" is not understood"),
        ({"filter": "__import__('os')"}, 'there is no function "__import__"'),
        ({"filter": "a.b()"}, "a.b() cannot stand here"),
        ({"filter": "a + 'x'"}, "Text can only be compared"),
        ({"filter": "a < " + "9" * 400}, "a number is too large"),
        ({"filter": "1 < 2"}, "uses no column"),
        ({"filter": "-" * 60 + "a"}, "may nest 50 deep"),
        ({"derived": {"b": "buckets(a, [1])"}}, 'Did you mean "bucket"'),
        ({"derived": {"b": "bucket(a, [2, 1])"}}, "rising bounds"),
        ({"derived": {"click": "item > 3"}}, '"item" reads "item", which gives a label away'),
        ({"timezone": "Shanghai"}, "is not a time zone"),
        ({"split": {"by": "t"}}, "give either `at`"),
        ({"format": "xml"}, "data.format.kind"),
        ({"format": {"encoding": "zip"}}, "is not an encoding"),
    ],
)
def test_mistakes_are_refused_with_the_spec(data, message):
    with pytest.raises(SpecError) as refusal:
        load_spec(spec_for("x", features=ITEM, data=data))
    assert message in str(refusal.value)


def select(location, team=None, **data):
    """The `row` of the kept rows and of the held-out ones, and the counts of the rest."""
    selection = Selection(load_spec(spec_for("x", features=ITEM, data=data)).spec, True, False)
    row = Columns(["row"])
    kept, held_out, dropped = selection.apply(open_source(location, selection.all_columns | row, team))

    def numbers(source):
        blocks = [
            [int(n) for batch in source.read(i, row) for n in batch["row"].to_pylist()]
            for i in range(len(source.sizes))
        ]
        assert list(map(len, blocks)) == source.sizes
        return [n for block in blocks for n in block]

    return numbers(kept), held_out and numbers(held_out), dropped


def test_every_row_has_one_fate_whatever_the_format_and_the_workers(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "BLOCK_BYTES", 5000)
    row = np.arange(2400)
    log = pa.table({"row": row, "item": row % 7, "dwell": row % 10, "at": 1_772_323_200 + 360 * row})
    data = {
        "derived": {"click": "dwell >= 8"},
        "filter": "item != 3",
        "split": {"by": "at", "last": "1d"},
        "keep_negatives": 0.25,
    }
    kept, held_out, dropped = expected = select(formats.write(log, tmp_path / "log.parquet"), **data)
    passing = [n for n in range(2400) if n % 7 != 3]
    assert held_out == [n for n in passing if n >= 2160]
    assert [n for n in kept if n % 10 >= 8] == [n for n in passing if n < 2160 and n % 10 >= 8]
    negatives = sum(n % 10 < 8 for n in kept)
    assert negatives / (negatives + dropped["keep_negatives"]) == pytest.approx(0.25, abs=0.03)
    assert (dropped["filter"], len(kept + held_out) + sum(dropped.values())) == (343, 2400)

    for name in ("csv", "jsonl.gz"):
        path = formats.write(log, tmp_path / f"log.{name}")
        assert on_threads(3, lambda team, path=path: select(path, team, **data)) == [expected] * 3
    assert (
        select(path, **data | {"split": {"by": "at", "at": "2026-03-10 08:00"}, "timezone": "Asia/Shanghai"})
        == expected
    )
    with pytest.raises(DataError, match=r"data\.filter takes 343, .* None is left to validate on"):
        select(path, **data | {"split": {"by": "at", "at": "2030-01-01"}})


def test_bad_rows_are_dropped_only_as_far_as_allowed_and_counted(tmp_path):
    lines = [f"{n},{n % 5},{n % 2}" for n in range(50)]
    lines[3], lines[4], lines[20], lines[49] = "3,1,maybe", "4,1", "20,0,maybe", "49,1,1,1"
    (path := tmp_path / "log.csv").write_text("\n".join(["row,item,click", *lines]))
    assert select(path, max_bad_rows=4) == (
        [n for n in range(49) if n not in (3, 4, 20)],
        None,
        {"max_bad_rows": 4},
    )
    assert select(path, max_bad_rows=3, filter="item > 0")[2] == {"max_bad_rows": 3, "filter": 10}
    with pytest.raises(DataError, match=r"line 51: there are 4 fields.* more than data\.max_bad_rows, 3"):
        select(path, max_bad_rows=3)


def test_a_bad_row_is_named_by_its_own_line_after_others_were_filtered_out(tmp_path):
    (path := tmp_path / "log.csv").write_text("item,click\n0,junk\n0,1\n1,1\n1,maybe\n")
    for more in ({}, {"keep_negatives": 0.5}):
        with pytest.raises(DataError, match='line 5: label "click" is "maybe"'):
            decode(path, ITEM, filter="item > 0", **more)


def test_a_vector_is_a_list_or_text_of_one_length(tmp_path):
    features = {"categorical": ["item"], "vector": [{"name": "v", "size": 2}]}
    (path := tmp_path / "log.csv").write_text('item,v,click\n1,"[0.5, -1]",1\n1,0.5 -1e0,1\n1,,1\n1,[],1\n')
    assert decode(path, features)["vectors"] == [[0.5, -1]] * 2 + [[0, 0]] * 2
    path.write_text("item,v,click\n1,1|2,1\n1,1|2|3,1\n")
    with pytest.raises(DataError, match='line 3: vector "v" has 3 values; its size is 2'):
        decode(path, features)
