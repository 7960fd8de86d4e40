"""What the peers' scripts share. They run in their own environments, without Starloom."""

import json
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

SETTINGS = json.loads(sys.argv[1])
DATA = Path(SETTINGS["data"])
IDS, NUMBERS, BATCH, DIM = SETTINGS["ids"], SETTINGS["numbers"], SETTINGS["batch"], SETTINGS["dim"]
HIDDEN, RATE = SETTINGS["hidden"], SETTINGS["rate"]
#: Adagrad's first sums of squares, as Starloom sets them.
ROW_SQUARES, DENSE_SQUARES = SETTINGS["row_squares"], SETTINGS["dense_squares"]

WARM_UP_STEPS = 16


def read(split):
    """Each file's ids as int64, scaled numbers and labels.

    The ids are eight bytes long, so their bytes serve as keys and a peer pays for no hashing.
    """
    for path in sorted((DATA / split).glob("*.parquet")):
        table = pq.read_table(path).combine_chunks()
        ids = [np.frombuffer(table[name].chunk(0).buffers()[2], np.int64, len(table)) for name in IDS]
        numbers = np.stack([table[name].to_numpy() for name in NUMBERS], axis=1)
        yield (
            np.stack(ids, axis=1),
            (np.log(numbers + 0.5) - 2) / 1.5,
            table["label"].to_numpy().astype(np.float32),
        )


def in_batches(files):
    for arrays in files:
        for start in range(0, len(arrays[0]), BATCH):
            yield tuple(array[start : start + BATCH] for array in arrays)


def time_training(step, batches):
    """Samples a second, after the warm-up."""
    for steps, batch in enumerate(batches, start=1):
        step(*batch)
        if steps == WARM_UP_STEPS:
            began = time.perf_counter()
    return (steps - WARM_UP_STEPS) * BATCH / (time.perf_counter() - began)


def report(speed, scores, labels):
    ranked = labels[np.argsort(scores)].astype(np.float64)
    auc = (ranked * np.cumsum(1 - ranked)).sum() / (ranked.sum() * (1 - ranked).sum())
    print(json.dumps({"samples_per_second": speed, "auc": auc}))
