"""Stream jobs under a real server."""

import numpy as np
import pyarrow as pa

from starloom.feed.keys import keys_of, salt_of
from tests.support.engine import state_of
from tests.support.processes import eventually
from tests.support.samples import spec_for


def stream_spec(name, topic, stream=None, **sections):
    return spec_for(
        None, name=name, stream={"topic": topic, "delta_every": "100ms"} | (stream or {}), **sections
    )


def counting_spec(name, topic, stream=None, **sections):
    """No id is ever admitted, so the checkpoint counts how often each was trained on."""
    settings = {"features": {"categorical": ["row"]}, "embeddings": {"min_count": 1_000_000}}
    return stream_spec(name, topic, stream, **settings, **sections)


def numbered(start, stop):
    return [{"row": number, "click": number % 2} for number in range(start, stop)]


def counts(client, reference, rows):
    """How often the model has seen each of the first `rows` numbers. It must have seen no other."""
    state = state_of(client.release_of(reference).checkpoint)
    seen = dict(
        zip(state["candidates-4/keys"].tolist(), state["candidates-4/counts"][:, 0].tolist(), strict=True)
    )
    found = [seen.pop(key, 0) for key in keys_of(pa.array(np.arange(rows)), salt_of("row")).tolist()]
    assert not seen
    return found


def running(client, job_id):
    job = client.job(job_id)
    assert job.is_active, (job.failure, client.log(job_id).lines)
    return job


def reach(client, job_id, records):
    """The job's latest version, once that is past this many records of its topic."""

    def reached():
        model = running(client, job_id).model
        return model and sum((version := client.version(model)).offsets.values()) >= records and version

    return eventually(reached)


def stop(client, job_id):
    client.cancel(job_id)
    return client.wait(job_id)
