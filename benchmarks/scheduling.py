"""The planner on real traces, its speed, its placements beside kube-scheduler's, and warm pods.

The last two parts take their servers from the testbed, so they need root.
"""

import argparse
import json
import os
import sys
from pathlib import Path

from benchmarks import placement, planning, traces, warm_pods
from tests.testbed.__main__ import main as testbed
from tests.testbed.network import is_private

PARTS = {
    "waits": traces.measure,
    "plan": planning.measure,
    "placement": placement.measure,
    "warm": warm_pods.measure,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    default = Path(os.environ.get("STARLOOM_TEST_DATA", "../shared/data"), "traces")
    parser.add_argument("--traces", type=Path, default=default, help="the folder of ElasticFlow's traces")
    arguments = parser.parse_args()
    if not (jobs := traces.read_spaces(arguments.traces)):
        parser.error(f"{arguments.traces} holds no traces.")
    if {"placement", "warm"}.intersection(arguments.only) and not is_private():
        sys.exit(testbed(["run", sys.executable, "-m", "benchmarks.scheduling", *sys.argv[1:]]))
    figures: dict[str, float] = {}
    for part in arguments.only:
        figures |= PARTS[part](jobs)
        print(flush=True)
    print(json.dumps({name: round(figure, 4) for name, figure in figures.items()}))


if __name__ == "__main__":
    main()
