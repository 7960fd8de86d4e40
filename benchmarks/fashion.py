"""The data and specs of the supervised benchmarks. Fashion-MNIST is by Zalando Research (MIT)."""

import json
import os
import sys
from pathlib import Path

from starloom.cluster.environment import job_settings, process_settings
from starloom.spec.loading import load_any
from starloom.spec.supervised import SupervisedSpec

FOLDER = Path("/usr/share/datasets/fashion-mnist")
ROWS = 60_000
DAGS = Path(__file__).parents[1] / "dags"


def spec_of(model: str, rows: int = ROWS, **sections: dict) -> SupervisedSpec:
    if not FOLDER.exists():
        raise SystemExit("These need Fashion-MNIST: apt install dataset-fashion-mnist")
    data = {"train": f"{FOLDER}/train-*", "validation": f"{FOLDER}/t10k-*"}
    task = {"task": "models:Chosen", "options": {"model": model, "rows": rows}}
    return load_any({"name": model, "data": data, **task, **sections}).spec


def code() -> dict[str, str]:
    examples = {f"workloads/{path.name}": path.read_text() for path in DAGS.glob("workloads/*.py")}
    return examples | {"models.py": (Path(__file__).parent / "peers/models.py").read_text()}


def peer(script: str, spec: SupervisedSpec, **settings: object) -> tuple[list[str], dict[str, str]]:
    """The command and environment of one that trains as `spec` says. It gets our workers' settings too."""
    given = spec.training.model_dump() | spec.options | {"folder": str(FOLDER)} | settings
    environment = os.environ | process_settings() | job_settings(spec.resources) | {"PYTHONPATH": str(DAGS)}
    return [sys.executable, str(Path(__file__).parent / "peers" / script), json.dumps(given)], environment
