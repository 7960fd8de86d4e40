"""Generated click data in the shape of Criteo's: 26 text id columns and 13 heavy-tailed numbers."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

#: Distinct values of each id column in Criteo's Display Advertising Challenge.
CARDINALITIES = (
    *(1460, 583, 10131227, 2202608, 305, 24, 12517, 633, 3, 93145, 5683, 8351593, 3194),
    *(27, 14992, 5461306, 10, 5652, 2173, 4, 7046547, 18, 15, 286181, 105, 142572),
)
IDS = [f"C{i + 1}" for i in range(len(CARDINALITIES))]
NUMBERS = [f"I{i + 1}" for i in range(13)]
ZIPF = 1.05
FILE_ROWS = 262_144


def generate(folder: Path, train_rows: int, validation_rows: int) -> Path:
    """Write `train/` and `validation/` below a folder named for the sizes, unless they are there."""
    folder /= f"criteo-{train_rows}-{validation_rows}"
    if (folder / "done").exists():
        return folder
    random = np.random.default_rng(0)
    cumulative = [np.cumsum(np.arange(1, size + 1) ** -ZIPF) for size in CARDINALITIES]
    for split, rows in (("train", train_rows), ("validation", validation_rows)):
        (folder / split).mkdir(parents=True, exist_ok=True)
        for part, start in enumerate(range(0, rows, FILE_ROWS)):
            table = _clicks(random, cumulative, min(FILE_ROWS, rows - start))
            pq.write_table(table, folder / split / f"part-{part:03}.parquet")
    (folder / "done").touch()
    return folder


def hexadecimal(numbers: np.ndarray) -> pa.Array:
    """Eight hex digits each, as Criteo writes its ids."""
    digits = numbers.astype(">u4").tobytes().hex().encode()
    return pa.FixedSizeBinaryArray.from_buffers(
        pa.binary(8), len(numbers), [None, pa.py_buffer(digits)]
    ).cast(pa.string())


def _clicks(random: np.random.Generator, cumulative: list[np.ndarray], rows: int) -> pa.Table:
    """Clicks follow each id's own effect, products of two ids' factors, and the numbers' logs."""
    columns, logit, previous = {}, np.full(rows, -1.4), np.zeros(rows)
    for column, (name, weights) in enumerate(zip(IDS, cumulative, strict=True)):
        rank = np.searchsorted(weights, random.random(rows) * weights[-1])
        scrambled = (rank + column * 12_345_678) * 2_654_435_761 % 2**32
        columns[name] = hexadecimal(scrambled)
        factor = np.sin(scrambled % 10_007)
        logit += 0.3 * np.cos(scrambled % 9973) + 0.25 * factor * previous
        previous = factor
    for column, name in enumerate(NUMBERS):
        normal = random.standard_normal(rows)
        columns[name] = np.floor(np.exp(2 + 1.5 * normal)).astype(np.float32)
        logit += 0.15 * (-1) ** column * normal
    columns["label"] = (random.random(rows) < 1 / (1 + np.exp(-logit))).astype(np.int8)
    return pa.table(columns)
