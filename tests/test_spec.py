"""Specs, gates and code bundles."""

import pytest
import yaml

from starloom.errors import SpecError
from starloom.spec.code import bundle
from starloom.spec.gate import Gate
from starloom.spec.loading import load_spec
from tests.support.samples import spec_for

TYPED = """\
name: news-ctr
data:
  train: clicks/train
  validation: [s3://bucket/v.csv, ../v.csv]
  label: click
features:
  categorical: [user_id, 7]
  numeric: age
training: {learning_rate: 1e-3, patience: null, parent: null}
embeddings: {max_memory: 1.5GiB}
checkpoints: {every: 2m}
"""


@pytest.mark.parametrize("content", [TYPED.encode(), TYPED.replace("\n", "\r\n").encode("utf-8-sig")])
def test_a_file_is_read_as_it_was_meant(tmp_path, content):
    (tmp_path / "specs").mkdir()
    (tmp_path / "specs/a.yaml").write_bytes(content)
    spec = load_spec("specs/a.yaml", tmp_path).spec
    assert spec.data.train == [f"{tmp_path}/specs/clicks/train"]
    assert spec.data.validation == ["s3://bucket/v.csv", f"{tmp_path}/v.csv"]
    assert [feature.name for feature in spec.features.all] == ["user_id", "7", "age"]
    assert (spec.training.learning_rate, spec.checkpoints.every, spec.embeddings.max_memory) == (
        0.001,
        120,
        1.5 * 2**30,
    )
    assert type(spec).model_validate_json(spec.model_dump_json()) == spec


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        (
            {"training": {"learning_rat": 1}},
            'training: unknown key "learning_rat". Did you mean "learning_rate"?',
        ),
        ({"resource": {}}, 'unknown key "resource". Did you mean "resources"?'),
        (
            {"features": {"categorical": [{"name": "a", "dims": 3}]}},
            'features.categorical[0]: unknown key "dims"',
        ),
        ({"training": {"batch_size": 0}}, "training.batch_size: Input should be greater than or equal to 1"),
        ({"training": {"learning_rate": float("nan")}}, "training.learning_rate: Input should be a finite"),
        ({"training": {"optimizer": "adamw"}}, "training.optimizer: Input should be 'sgd'"),
        ({"checkpoints": {"every": "soon"}}, 'checkpoints.every: "soon" is not understood'),
        ({"model": {"kind": "deepfn"}}, 'Did you mean "deepfm"?'),
        ({"name": "../up"}, 'name: "../up" is not a name'),
        ({"data": {"label": None}}, "data.label"),
        ({"data": {"train": "ftp://host/a"}}, 'cannot open "ftp://"'),
        ({"data": {"train": "s3://key:secret@bucket/a"}}, "must not hold credentials"),
        ({"features": {}}, "features: name at least one feature"),
        ({"features": {"categorical": ["click"]}}, '"click" is a label, so it cannot be an input'),
        ({"features": {"categorical": ["a"], "numeric": ["a"]}}, 'two inputs are named "a"'),
        (
            {"features": {"categorical": [{"name": "a", "dim": 2}, {"name": "b", "table": "a", "dim": 3}]}},
            "disagree on dim",
        ),
        (
            {"model": {"kind": "din"}, "features": {"categorical": ["a"], "sequence": ["b"]}},
            'din compares "b"',
        ),
        ({"model": {"losses": {"clicks": {}}}}, 'model.losses: "clicks" is not a label'),
    ],
)
def test_a_wrong_spec_names_its_key(sections, message):
    with pytest.raises(SpecError) as refusal:
        load_spec(spec_for("x", **sections))
    assert message in str(refusal.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TYPED + "name: other\n", '"name" is set twice'),
        ("a: [", "not valid YAML"),
        ("", "expected keys and values"),
    ],
)
def test_a_wrong_file_is_named(tmp_path, text, message):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(SpecError, match=f"a.yaml.*{message}"):
        load_spec(tmp_path / "a.yaml")


def test_a_gate_passes_only_when_every_condition_is_known_to_hold():
    gate = Gate({"auc": ">= 0.7", "calibration": "> .9, <1.1"})
    assert gate.objections({"auc": 0.7, "calibration": 1}) == []
    assert gate.objections({"auc": 0.69, "calibration": 1.1}) == [
        "auc is 0.69, and must be >= 0.7",
        "calibration is 1.1, and must be < 1.1",
    ]
    for unknown in ({"auc": None}, {"auc": float("nan")}, {}):
        assert len(gate.objections(unknown | {"calibration": 1})) == 1


def test_a_malformed_gate_is_refused():
    with pytest.raises(SpecError, match=r'publish_if: auc: "0\.7" is not a condition'):
        Gate({"auc": 0.7})
    with pytest.raises(SpecError, match=r'no metric "AUC"\. Did you mean "auc"'):
        Gate({"AUC": "> 0"}).check_metrics(load_spec(spec_for("x")).spec)


def test_a_bundle_holds_the_model_and_what_it_imports_and_nothing_else(tmp_path):
    sources = {
        "ranker.py": "import keras\nfrom layers.towers import tower\ndef build(inputs): ...",
        "layers/towers.py": "import widths",
        "widths.py": "import ranker",
    }
    (tmp_path / "layers").mkdir()
    for name, source in (sources | {"dag_with_passwords.py": ""}).items():
        (tmp_path / name).write_text(source)

    def bundled(kind):
        (tmp_path / "a.yaml").write_text(yaml.safe_dump(spec_for("x", model={"kind": kind})))
        return bundle(load_spec(tmp_path / "a.yaml"))

    assert bundled("ranker:build") == sources
    assert bundled("starloom.feed.models:dlrm") == {}
    with pytest.raises(SpecError, match=r'model\.kind: there is no module "rankr"'):
        bundled("rankr:build")
    with pytest.raises(SpecError, match='has no function "make"'):
        bundled("ranker:make")
