"""What a stock DAG gives to `horovodrun`: `cold_job.py SPEC SAMPLES PARENT OUTPUT`.

It is Starloom's engine, so that only the way of running it differs. It loads a whole checkpoint if there
is one, trains on a partition, and writes a whole checkpoint.
"""

import json
import sys
from pathlib import Path

import starloom.worker.jobs  # isort: skip
import horovod.tensorflow

from benchmarks.ours import assign
from starloom.spec.access import Credentials
from starloom.spec.loading import load_spec
from starloom.spec.manifest import CheckpointRef
from starloom.training.checkpointer import Checkpointer
from starloom.training.communicator import Communicator
from starloom.training.reporter import Reporter

spec, samples, parent, output = (
    json.loads(sys.argv[1]),
    sys.argv[2],
    Path(sys.argv[3], "ref.json"),
    sys.argv[4],
)
spec["data"]["train"] = samples
horovod.tensorflow.init()
Checkpointer.build_on = lambda *_: None
base = CheckpointRef.model_validate_json(parent.read_bytes()) if parent.exists() else None
assignment = assign(load_spec(spec).spec, output).model_copy(update={"base": base})
result = starloom.worker.jobs.run_job(
    assignment, Credentials, Communicator(), Reporter(0, lambda _: None), Path()
)
Path(output, "ref.json").write_text(result.checkpoint.model_dump_json())
