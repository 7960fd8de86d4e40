"""Scalars as a file of TensorBoard's events."""

import math
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from starloom.spec.events import Point


def encode(scalars: Mapping[str, Sequence[Point]]) -> bytes:
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.record_writer import RecordWriter

    in_order = sorted(
        ((point, name) for name in scalars for point in scalars[name]), key=lambda pair: pair[0].at
    )
    with tempfile.TemporaryDirectory() as scratch:
        writer = RecordWriter(path := f"{scratch}/events")
        # Without this, TensorBoard takes any step that goes back for a restart, and hides points.
        writer.write(Event(wall_time=in_order[0][0].at, file_version="brain.Event:2").SerializeToString())
        for (step, at, value), name in in_order:
            summary = {"value": [{"tag": name, "simple_value": math.nan if value is None else value}]}
            writer.write(Event(wall_time=at, step=step, summary=summary).SerializeToString())
        writer.close()
        return Path(path).read_bytes()
