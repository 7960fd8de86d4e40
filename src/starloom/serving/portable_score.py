"""Scores rows with the exported model in this folder. It needs NumPy, pyarrow and TensorFlow, not Starloom.

    Model("news-ctr/3").score([{"user_id": 7, "article_id": "a12", "age": 31}])

It is written to be read, and ported, and not for speed. Columns that model.json lists under "derived"
are for the caller to work out; `cross` is here.
"""

import json
import math
import re
from collections.abc import Mapping, Sequence
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq
import tensorflow as tf

Row = Mapping[str, Any]

_ALL, _GOLDEN = 2**64 - 1, 0x9E3779B97F4A7C15


def _mix(bits: int) -> int:
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 & _ALL
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB & _ALL
    return bits ^ bits >> 31


def key_of(value: Any, salt: int) -> int:
    """An id's key in its table. 0 is a missing id. 42, 42.0, "42" and "42.0" are the same."""
    text = (
        b"" if value is None or value != value else value if isinstance(value, bytes) else str(value).encode()
    )
    if not (text := text.strip(b" ")):
        return 0
    if (number := re.fullmatch(rb"(-?)(0|[1-9][0-9]{0,19})(\.0+)?", text)) and (
        size := int(number[2])
    ) <= _ALL:
        return _mix(size ^ (~salt * _GOLDEN & _ALL if number[1] and size else salt)) or 1
    text = text.lower() if text.lower() in (b"true", b"false") else text
    words = (int.from_bytes(text[at : at + 8], "little") for at in range(0, len(text), 8))
    return reduce(lambda key, word: _mix(key ^ word), words, salt + len(text) * _GOLDEN & _ALL) or 1


def cross(*ids: Any) -> int | None:
    """What `cross(a, b)` gives in a spec."""
    keys = [key_of(value, 0) for value in ids]
    return (
        reduce(lambda first, then: _mix(_mix(first + _GOLDEN & _ALL) ^ then) or 1, keys)
        if all(keys)
        else None
    )


def scaled(number: float, knots: Sequence[float], scores: Sequence[float]) -> float:
    inside = min(max(number, knots[0]), knots[-1])
    beyond = min(abs(number - inside) / (knots[-1] - knots[0] or 1), 1e30)
    return float(np.interp(inside, knots, scores)) + math.copysign(
        math.log1p(math.log1p(beyond)), number - inside
    )


class Model:
    def __init__(self, folder: str | Path) -> None:
        self._about = json.loads(Path(folder, "model.json").read_bytes())
        self._dense = tf.saved_model.load(str(Path(folder, "dense")))
        self._tables = {}
        for dim in {group["dim"] for group in self._about["ids"]}:
            table = pq.read_table(Path(folder, f"table-{dim}.parquet"))
            vectors = table["vector"].combine_chunks().flatten().to_numpy().reshape(-1, dim)
            self._tables[dim] = table["key"].to_numpy(), vectors

    def score(self, rows: Sequence[Row]) -> dict[str, Any]:
        inputs = [self._inputs(row) for row in rows]
        stacked = {name: np.array([each[name] for each in inputs], np.float32) for name in inputs[0]}
        return {name: scores.numpy() for name, scores in self._dense.serve(stacked).items()}

    def _inputs(self, row: Row) -> dict[str, Any]:
        inputs: dict[str, Any] = {}
        for group in self._about["ids"]:
            name, dim, first = group["input"], group["dim"], group["features"][0]
            if "separator" not in first:
                inputs[name] = [
                    self._vector(dim, key_of(self._read(row, f), int(f["salt"]))) for f in group["features"]
                ]
                continue
            keys = [key_of(value, int(first["salt"])) for value in _items(self._read(row, first), first)]
            vectors = np.array([self._vector(dim, key) for key in keys if key]).reshape(-1, dim)
            if length := first.get("max_length"):
                vectors = vectors[-length:]
                inputs[name] = np.pad(vectors, [(0, length - len(vectors)), (0, 0)])
                inputs[f"{name}_mask"] = np.arange(length) < len(vectors)
                continue
            if first["weights"]:
                weights = np.nan_to_num(np.array(_items(row.get(first["weights"]), first), float))
                vectors = vectors * weights[np.array(keys, bool), None]
            inputs[name] = vectors.sum(axis=0, keepdims=True) / (
                max(1, len(vectors)) if first["pooling"] == "mean" else 1
            )
        if features := self._about["numbers"]:
            numbers = np.array([self._read(row, f) for f in features], float)
            found = [
                0 if n != n else scaled(n, f["knots"], f["scores"])
                for n, f in zip(numbers, features, strict=True)
            ]
            inputs["numbers"] = [*found, *np.isnan(numbers)]
        if features := self._about["vectors"]:
            parts = [_items(self._read(row, f), {}) or [0] * f["size"] for f in features]
            inputs["vectors"] = np.nan_to_num(np.array([number for part in parts for number in part], float))
        return inputs

    def _read(self, row: Row, feature: Row) -> Any:
        column = feature["column"]
        if column in self._about["derived"] and column not in row:
            raise KeyError(f"Give each row {column}, which is {self._about['derived'][column]}.")
        return row.get(column)

    def _vector(self, dim: int, key: int) -> Any:
        """An id that has no row reads as zeros."""
        keys, vectors = self._tables[dim]
        place = np.searchsorted(keys, np.uint64(key))
        return vectors[place] if place < len(keys) and keys[place] == key else np.zeros(dim, np.float32)


def _items(given: Any, feature: Row) -> list[Any]:
    return (
        [] if given is None else given.split(feature["separator"]) if isinstance(given, str) else list(given)
    )
