"""Going through a training step on a few rows, without the model, so that its kernels are loaded."""

import numpy as np
import pyarrow as pa

from starloom.feed.batch import Batcher
from starloom.feed.decoding import LABELS, WEIGHTS, Decoder
from starloom.feed.layout import NUMBERS
from starloom.feed.metrics import measure
from starloom.feed.rows import Rows
from starloom.feed.scaling import Scaler
from starloom.feed.shards import Shards
from starloom.spec.job import Spec
from starloom.training.communicator import Communicator
from starloom.training.reporter import Reporter


def rehearse() -> None:
    """This starts no thread, so the process can still fork."""
    features = {"categorical": ["number", "text"], "multi_valued": ["list"], "numeric": ["amount"]}
    spec = Spec.model_validate({"name": "rehearsal", "data": {"label": "label"}, "features": features})
    columns = {"number": [1, 2], "text": ["a", "b"], "list": [[1], [2]], "amount": [0.5, 1], "label": [0, 1]}
    rows, team = Decoder(spec, "train")(pa.record_batch(columns)), Communicator()
    shards = Shards(spec, team, Reporter(0, lambda _: None), training=True)
    batch = Batcher(spec, Scaler.fit(rows[NUMBERS])).prepare(rows)
    pieces = shards.freeze(0)
    shards.push(batch, batch.key_gradients(batch.inputs(shards.pull(batch, 1))), None, [])
    shards.update(1, 1.0)
    for _ in (*pieces, *shards.freeze(0)):
        pass
    table = shards.stores[0]
    Rows(table.values.shape[1]).put(*table.contents())
    measure(spec, team, rows[LABELS], rows[LABELS], rows[WEIGHTS], np.empty(0, np.uint64))
