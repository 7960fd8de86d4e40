"""Whole jobs on samples as they come: any format, unprepared, inspected or staged."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

from starloom.feed.drafting import draft
from starloom.feed.profile import Profile
from starloom.spec.access import Credentials
from starloom.spec.data import Format
from starloom.spec.loading import load_spec
from starloom.spec.work import Predict, Stage
from starloom.storage.inputs import InputFiles
from starloom.storage.pinning import pin
from tests.support import formats
from tests.support.engine import STORES, assert_same_state, decode, run_inline, run_workers
from tests.support.processes import starloom, starloom_json
from tests.support.samples import spec_for


def raw_log(rows):
    """A long stay is rare. It follows a pair of ids, the hour and a vector, and no id alone."""
    random = np.random.default_rng(0)
    user, item = random.integers(2, size=(2, rows))
    at, look = 1_772_323_200 + 60 * np.arange(rows), random.normal(size=(rows, 2)).astype(np.float32).round(2)
    logit = -4 + 2 * (user ^ item) + 1.5 * (at // 3600 % 24 < 6) + look[:, 0]
    stays = random.random(rows) < 1 / (1 + np.exp(-logit))
    columns = {
        "user": user + 2**62,
        "item": np.char.add("0", item.astype(str)),
        "at": at,
        "look": look.tolist(),
    }
    return pa.table(
        columns
        | {"age": random.integers(80, size=rows), "dwell": np.where(stays, 60, random.integers(-1, 9, rows))}
    )


RAW = {
    "data": {
        "label": "stayed",
        "derived": {
            "stayed": "dwell >= 30",
            "pair": "cross(user, item)",
            "hour": "hour(at)",
            "band": "bucket(age, [18, 40])",
        },
        "filter": "dwell >= 0",
        "split": {"by": "at", "last": "5d"},
        "keep_negatives": 0.2,
    },
    "features": {"categorical": ["pair", "hour", "band"], "vector": [{"name": "look", "size": 2}]},
    "model": {"kind": "lr"},
    "training": {"epochs": 3, "batch_size": 256},
}


def scores(spec, trained, path, tmp_path, **work):
    predict = Predict(model="m@1", samples="samples", output=str(tmp_path / "scores.parquet"), **work)
    run_inline(spec, tmp_path, predict, [str(path)], base=trained.checkpoint)
    return pq.read_table(predict.output)["score"].to_pylist()


def test_raw_logs_train_a_calibrated_model_that_scores_every_format_alike(tmp_path):
    log = raw_log(30_000)
    spec = spec_for(str(formats.write(log, tmp_path / "log.jsonl.gz")), **RAW)
    trained = run_inline(spec, tmp_path)
    assert trained.metrics["auc"] > 0.8
    assert trained.metrics["calibration"] == pytest.approx(1, abs=0.1)
    assert trained.dropped["filter"] == log["dwell"].to_pylist().count(-1)
    assert trained.samples < 3 * 0.35 * len(log)

    # Requests have no dwell time yet, and each gets a score.
    requests = log[:200].drop_columns("dwell")
    found = [
        scores(spec, trained, formats.write(requests, tmp_path / f"in.{name}"), tmp_path)
        for name in formats.NAMES
    ]
    assert len(set(found[0])) > 150
    assert found == [found[0]] * len(formats.NAMES)


def test_libsvm_and_libffm_train_and_score_as_their_rows_do_in_parquet(tmp_path):
    random = np.random.default_rng(0)
    indices, values = random.integers(5, size=(3000, 2)) + [0, 5], random.normal(size=(3000, 2)).round(3)  # noqa: RUF005
    labels = np.sign((values * np.cos(indices)).sum(axis=1)).tolist()
    table = pa.table({"label": labels, "indices": indices.tolist(), "values": values.tolist()})
    paths = [formats.write(table, tmp_path / "rows.parquet")]
    for name, item in (("rows.libsvm", "{1}:{2}"), ("rows.ffm", "{}:{}:{}")):
        rows = (
            [str(y), *map(item.format, range(2), *row)]
            for y, *row in zip(labels, indices, values, strict=True)
        )
        (tmp_path / name).write_text("\n".join(map(" ".join, rows)))
        paths.append(tmp_path / name)
    features = {"multi_valued": [{"name": "indices", "weights": "values", "pooling": "sum"}]}
    spec = spec_for(
        str(paths[1]), str(paths[2]), data={"label": "label"}, features=features, model={"kind": "lr"}
    )
    trained = run_inline(spec, tmp_path)
    assert trained.metrics["auc"] > 0.98
    assert [scores(spec, trained, path, tmp_path) for path in paths[1:]] == [
        scores(spec, trained, paths[0], tmp_path)
    ] * 2


def test_a_csv_from_a_spreadsheet_trains_the_same_model_and_its_empty_rows_are_scored(tmp_path):
    rows = [(f"00{n % 7}", n / 8, n % 3 == 0) for n in range(200)]
    clean, saved = tmp_path / "clean.csv", tmp_path / "saved.csv"
    clean.write_text("item_id,price,click\n" + "".join(f"{a},{b:.4f},{c:d}\n" for a, b, c in rows))
    lines = [
        "Clicks;;",
        ";;",
        "Item ID;Price ;CLICK",
        *(f"{a};{b:.4f};{c}".replace(".", ",").upper() for a, b, c in rows),
        ";;",
    ]
    saved.write_text("\r\n".join(lines), encoding="utf-8-sig")
    specs = [
        spec_for(str(path), features={"categorical": "item_id", "numeric": "price"})
        for path in (clean, saved)
    ]
    first, second = (run_inline(spec, tmp_path) for spec in specs)
    assert_same_state(first.checkpoint, second.checkpoint)
    assert len(scores(specs[0], first, saved, tmp_path)) == 201


def test_staging_keeps_the_good_rows_in_order_and_the_spec_reads_them_as_before(tmp_path):
    for part, name in enumerate(("csv", "jsonl.zst", "tfrecord")):
        formats.write(raw_log(900)[300 * part :][:300], tmp_path / f"log/part-{part}.{name}")
    (tmp_path / "log/part-3.csv").write_text("user,item,at,look,age,dwell\n1,1,1772323200,,20,5\n")
    with (tmp_path / "log/part-0.csv").open("a") as file:
        file.write("cut,short\n")
    data = {**RAW["data"], "keep_negatives": 1, "split": None, "max_bad_rows": 1}
    spec = spec_for(str(tmp_path / "log"), **RAW | {"data": data, "resources": {"workers": 2}})
    work = Stage(spec=load_spec(spec).spec, samples="samples", destination=str(tmp_path / "staged"))
    staged = run_workers(spec, tmp_path, work)
    assert (staged.samples, staged.dropped) == (901, {"max_bad_rows": 1})
    assert pin([staged.output], STORES.at) == staged.snapshot
    assert decode(staged.output, RAW["features"], **data | {"max_bad_rows": 0}) == decode(
        tmp_path / "log", RAW["features"], **data
    )


def profile_of(path, **options):
    return Profile(pin([str(path)], STORES.at), InputFiles(Credentials), Format(**options))


@pytest.mark.parametrize("name", ["parquet", "csv", "jsonl", "tfrecord"])
def test_a_profile_has_types_missing_values_and_distinct_ones(tmp_path, name):
    table = pa.table({"id": ["007", "7", None, "7"], "n": [1, 2, 2, None], "x": [0.5, 2.0, None, None]})
    for part in range(2):
        formats.write(table[2 * part :][:2], tmp_path / f"dt=2026-01-0{part + 1}/part.{name}")
    profile = profile_of(tmp_path)
    text, real = ("binary", "float") if name == "tfrecord" else ("string", "double")
    assert {name: (c.type, c.present, c.distinct) for name, c in profile.columns.items()} == {
        "id": (text, 3, 2),
        "n": ("int64", 3, 2),
        "x": (real, 2, 2),
        "dt": ("date32[day]", 4, 2),
    }


def test_a_starting_spec_reads_text_as_training_does(tmp_path):
    (path := tmp_path / "rows.csv").write_text("item;price;click\n007;12,5;yes\n008;3,25;no\n")
    spec = draft(profile_of(path), "m", [str(path)], None)[0]
    assert (spec["features"], spec["model"]) == (
        {"categorical": ["item"], "numeric": ["price"]},
        {"kind": "deepfm"},
    )


def test_many_distinct_values_are_estimated(tmp_path):
    pq.write_table(pa.table({"id": np.arange(600_000) % 400_000}), tmp_path / "ids.parquet")
    assert profile_of(tmp_path).columns["id"].distinct == pytest.approx(400_000, rel=0.015)


@pytest.mark.parametrize(
    ("name", "rows", "label"),
    [
        ("agaricus_test.libsvm", 1611, None),
        ("avazu_deepctr.csv", 100, None),
        ("criteo_deepctr.csv", 200, None),
        ("criteo_sample.te.tfrecords", 40, None),
        ("criteo_small_train.ffm", 200, None),
        ("movielens_multivalue.csv", 200, "rating"),
        ("alltypes_plain.parquet", 8, "bool_col"),
        ("spark_flights.orc", 255, "count"),
        ("flights_2015.json", 256, "count"),
    ],
)
def test_the_starting_spec_of_a_public_file_reads_it(public_data, name, rows, label):
    path = public_data / "formats" / name
    profile = profile_of(path)
    spec = load_spec(draft(profile, "m", [str(path)], label)[0]).spec
    data = {"label": spec.data.label, "model": spec.model.model_dump(include={"kind", "losses"})}
    assert profile.rows == len(decode(path, spec.features.model_dump(), **data)["labels"]) == rows


def test_inspecting_raw_criteo_gives_a_spec_that_trains(public_data, tmp_path):
    lines = (public_data / "formats/criteo_deepctr.csv").read_text().replace(",", "\t").splitlines()[1:]
    (path := tmp_path / "train.txt").write_text("\n".join(lines))
    found = starloom_json(
        "data", "inspect", path, "--write-spec", tmp_path / "ctr.yaml", "--label", "column_1"
    )
    assert (found["rows"], len(found["columns"]), found["distinct"]["column_1"]) == (200, 40, 2)
    assert (found["columns"]["column_15"], found["null_rates"]["column_2"]) == (
        "string",
        sum(not line.split("\t")[1] for line in lines) / 200,
    )
    assert "column_15" in yaml.safe_load((tmp_path / "ctr.yaml").read_text())["features"]["categorical"]
    assert run_inline(tmp_path / "ctr.yaml", tmp_path).samples == 200
    assert "exists already" in starloom("data", "inspect", path, "--write-spec", tmp_path / "ctr.yaml").stderr
