"""`starloom simulate`."""

import csv
from collections import Counter
from random import Random

import pytest

from starloom.cluster.simulator import nodes_of, simulate
from starloom.cluster.trace import TraceJob, read_trace
from starloom.errors import StarloomError
from tests.support.processes import starloom, starloom_json

HEADER = "job,space,submit_s,duration_s,gpus\n"


def test_work_beyond_a_quota_borrows_is_evicted_and_pays_for_it(tmp_path):
    (trace := tmp_path / "trace.csv").write_text(HEADER + "wide,a,0,1000,16\n=own,$b_$,100,50.5,8\n")
    outputs = "--schedule", tmp_path / "out.csv", "--plot", tmp_path / "plot.png"
    summary = starloom_json("simulate", trace, "--nodes", 2, *outputs)
    assert (summary["evictions"], summary["max_wait_s"], summary["quotas"]) == (1, 110.5, {"a": 8, "$b_$": 8})
    assert summary["busy_while_waiting"] == 0.5
    header, *rows = csv.reader((tmp_path / "out.csv").read_text().splitlines())
    assert header == ["job", "node", "gpus", "start_s", "end_s"]
    assert [[name, *rest] for name, _, *rest in rows] == [
        *[["wide", "8", "0", "100"]] * 2,
        ["'=own", "8", "100", "150.5"],
        *[["wide", "8", "150.5", "1110.5"]] * 2,
    ]
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    assert "can never start" in starloom("simulate", trace, "--nodes", 1).stderr
    assert 'Did you mean "a"' in starloom("simulate", trace, "--nodes", 2, "--quota", "A=3").stderr


@pytest.mark.parametrize("seed", range(3))
def test_every_job_runs_its_whole_time_and_no_gpu_runs_two(seed):
    chance = Random(seed)
    trace = [
        TraceJob(
            job=f"j{i}",
            space=chance.choice("abc"),
            submit_s=chance.randrange(50_000),
            duration_s=chance.choice([0, 100, 3000, 20_000]),
            gpus=chance.choice([1, 1, 2, 8, 16]),
        )
        for i in range(200)
    ]
    replay = simulate(trace, nodes_of(4), {"a": 16, "b": 8, "c": 8})
    ran, held, changes = Counter(), Counter(), []
    for stint in replay.stints:
        assert (stint.start >= stint.job.submit_s, sum(stint.placement.values())) == (True, stint.job.gpus)
        ran[stint.job] += stint.end - stint.start - 60 * stint.is_evicted
        for node, gpus in stint.placement.items():
            changes += [(stint.start, gpus, node), (stint.end, -gpus, node)]
    assert dict(ran) == {job: job.duration_s for job in trace}
    for _, change, node in sorted(changes):
        held[node] += change
        assert held[node] <= 8


def test_a_trace_as_a_spreadsheet_saves_it_reads_the_same(tmp_path):
    (clean := tmp_path / "clean.csv").write_text(HEADER + "j,a,0,5,2\n")
    (saved := tmp_path / "saved.csv").write_bytes(
        b'\xef\xbb\xbfGPUs, Job,space,submit_s,duration_s,\r\n2.0, "j",a ,0,5,\r\n,,,,,\r\n'
    )
    assert read_trace(saved) == read_trace(clean)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("job,space\n", 'has no column "submit_s"'),
        (HEADER, "has no jobs"),
        (HEADER + "j,a,0,nan,1\n", "line 2: duration_s"),
        (HEADER + "j,a,0,1,0\n", "line 2: gpus"),
        (HEADER + "j,a,0,1\n", "line 2: gpus: this key is required"),
        (HEADER + "j,a,0,1,200,1\n", "line 2: there are more values than columns"),
        (HEADER + "j,a,0,1,1\nj,a,0,1,1\n", 'line 3: job "j" is there twice'),
    ],
)
def test_a_bad_trace_is_refused_with_its_line(tmp_path, content, words):
    (trace := tmp_path / "trace.csv").write_text(content)
    with pytest.raises(StarloomError, match=words):
        read_trace(trace)
