"""Working out a spec's expressions for a batch of rows.

An operator decides how it reads its operands, whatever their stored type, so every format gives the
same result. As in SQL, what is worked out from a missing value is missing. A truth is 1, 0 or NaN.
"""

import ast
from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from starloom.feed import values
from starloom.feed.keys import MISSING, crossed, is_text, keys_of
from starloom.jit import Array
from starloom.spec.data import Data
from starloom.spec.expression import TIME_PARTS, column_name, constant, parse, trace
from starloom.training.source import BadValueError

_EXACT = 2.0**53
_OPERATORS: dict[type, Callable[[Array, Array], Array]] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.FloorDiv: np.floor_divide,
    ast.Mod: np.mod,
    ast.Lt: np.less,
    ast.LtE: np.less_equal,
    ast.Gt: np.greater,
    ast.GtE: np.greater_equal,
}
_ON_NUMBERS: dict[str, Callable[..., Array]] = {
    "abs": np.abs,
    "log1p": np.log1p,
    "min": lambda *terms: reduce(np.minimum, terms),
    "max": lambda *terms: reduce(np.maximum, terms),
    "coalesce": lambda *terms: reduce(lambda first, other: np.where(np.isnan(first), other, first), terms),
}


def locale_of(data: Data) -> values.Locale:
    return values.Locale(data.timezone, data.format.decimal)


class Derived:
    """The stored columns of a batch, with those derived ones that `names` need."""

    def __init__(self, batch: pa.RecordBatch, data: Data, names: Iterable[str]) -> None:
        self._columns = dict(zip(batch.schema.names, batch.columns, strict=True))
        self.locale, self.size = locale_of(data), len(batch)
        for name, text in trace(names, data.derived)[0].items():
            with np.errstate(all="ignore"):
                self._columns[name] = self._value(parse(text))

    def __getitem__(self, name: str) -> pa.Array:
        return self._columns[name]

    def satisfies(self, condition: str) -> Array:
        with np.errstate(all="ignore"):
            return np.asarray(self._truth(parse(condition)) == 1)

    def _value(self, node: ast.expr) -> pa.Array:
        if name := column_name(node):
            return self._columns[name]
        if (given := constant(node)) is not None:
            return pa.repeat(given if isinstance(given, str) else float(given), self.size)
        if _function(node) == "cross":
            assert isinstance(node, ast.Call)
            keys = reduce(crossed, map(self._keys, node.args))
            return pa.array(keys, mask=keys == MISSING)
        numbers = self._work_out(node)
        return pa.array(numbers, mask=~np.isfinite(numbers))

    def _work_out(self, node: ast.expr) -> Array:
        match node:
            case ast.BoolOp(op=op, values=terms):
                truths = [self._truth(term) for term in terms]
                if isinstance(op, ast.And):
                    return reduce(_both, truths)
                return np.asarray(1 - reduce(_both, (1 - truth for truth in truths)))
            case ast.UnaryOp(op=op, operand=term):
                return 1 - self._truth(term) if isinstance(op, ast.Not) else -self._numbers(term)
            case ast.BinOp(left=left, op=op, right=right):
                read = self._exact_numbers if isinstance(op, ast.Mod | ast.FloorDiv) else self._numbers
                return _OPERATORS[type(op)](read(left), read(right))
            case ast.IfExp(test=test, body=body, orelse=other):
                return np.where(self._truth(test) == 1, self._exact_numbers(body), self._exact_numbers(other))
            case ast.Compare(left=first, ops=ops, comparators=rest):
                return reduce(_both, map(self._compare, [first, *rest], ops, rest))
            case ast.Call(args=arguments):
                return self._call(_function(node), arguments)
        raise AssertionError("the spec checks this")

    def _call(self, function: str, arguments: list[ast.expr]) -> Array:
        first = arguments[0]
        if function == "time":
            return self._times(first, *map(constant, arguments[1:]))
        if function in TIME_PARTS:
            times = (
                pa.array(self._times(first), from_pandas=True)
                .cast(pa.int64())
                .cast(pa.timestamp("s", self.locale.zone))
            )
            return values.numbers_of(
                pc.day_of_week(times) if function == "weekday" else pc.call_function(function, [times])
            )
        if function == "bucket":
            numbers = self._numbers(first)
            return np.where(
                np.isnan(numbers), np.nan, np.searchsorted(constant(arguments[1]), numbers, "right")
            )
        return _ON_NUMBERS[function](
            *map(self._exact_numbers if function == "coalesce" else self._numbers, arguments)
        )

    def _compare(self, left: ast.expr, op: ast.cmpop, right: ast.expr) -> Array:
        if isinstance(op, ast.Is | ast.IsNot):
            return np.asarray(self._read(left, _is_missing) == isinstance(op, ast.Is), float)
        if isinstance(op, ast.In | ast.NotIn | ast.Eq | ast.NotEq):
            left, right = (right, left) if constant(left) is not None else (left, right)
            given = constant(right)
            same = (
                self._is_among(left, given if isinstance(given, list) else [given])
                if given is not None
                else self._is_same(left, right)
            )
            return same if isinstance(op, ast.In | ast.Eq) else 1 - same
        read = (
            self._times if any(isinstance(constant(side), str) for side in (left, right)) else self._numbers
        )
        first, second = read(left), read(right)
        return np.where(np.isnan(first) | np.isnan(second), np.nan, _OPERATORS[type(op)](first, second))

    def _is_among(self, node: ast.expr, given: list[Any]) -> Array:
        """As numbers, so that "01" is 1. With text, or an integer too long for a float, as ids."""
        if all(not isinstance(each, str) and abs(each) < _EXACT for each in given):
            numbers = self._numbers(node)
            return np.where(np.isnan(numbers), np.nan, np.isin(numbers, given))
        keys = self._keys(node)
        return np.where(keys == MISSING, np.nan, np.isin(keys, _unsalted(pa.array(map(str, given)))))

    def _is_same(self, left: ast.expr, right: ast.expr) -> Array:
        if not all(column_name(side) or _function(side) == "cross" for side in (left, right)):
            gap = self._numbers(left) - self._numbers(right)
            return np.where(np.isnan(gap), np.nan, gap == 0)
        first, second = self._keys(left), self._keys(right)
        return np.where((first == MISSING) | (second == MISSING), np.nan, first == second)

    def _truth(self, node: ast.expr) -> Array:
        return np.asarray(np.sign(np.abs(self._numbers(node))))

    def _numbers(self, node: ast.expr) -> Array:
        return self._read(node, self._as_written)

    def _as_written(self, column: pa.Array) -> Array:
        """A float32 0.7 is a little less than 0.7, and must still pass a threshold of 0.7."""
        if column.type == pa.float32():
            column = column.cast(pa.string()).cast(pa.float64())
        return values.numbers_of(column, self.locale)

    def _exact_numbers(self, node: ast.expr) -> Array:
        """For a result that may be taken for an id."""
        return self._read(node, lambda column: _exact(self._as_written(column)))

    def _keys(self, node: ast.expr) -> Array:
        return self._read(node, _unsalted)

    def _times(self, node: ast.expr, pattern: str | None = None) -> Array:
        return self._read(node, lambda column: values.times_of(column, self.locale.zone, pattern))

    def _read(self, node: ast.expr, convert: Callable[[pa.Array], Array]) -> Array:
        column = self._value(node)
        with values.naming(
            f'"{column_name(node) or constant(node) or ast.unparse(node)}"', "one value a row"
        ):
            return convert(column)


def _function(node: ast.expr) -> str:
    return node.func.id if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) else ""


def _both(first: Array, second: Array) -> Array:
    return np.where((first == 0) | (second == 0), 0, first * second)


def _unsalted(column: pa.Array) -> Array:
    return keys_of(column, np.uint64(0))


def _is_missing(column: pa.Array) -> Array:
    column = values.plain(column)
    if is_text(column.type):
        return np.asarray(values.words_of(values.text_of(column), lower=True).is_null())
    if values.is_list(column):
        return np.asarray(pc.list_value_length(column).fill_null(0).to_numpy() == 0)
    return (
        np.isnan(values.numbers_of(column))
        if pa.types.is_floating(column.type)
        else _unsalted(column) == MISSING
    )


def _exact(numbers: Array) -> Array:
    if (large := np.abs(numbers) >= _EXACT).any():
        raise BadValueError(int(large.argmax()), "has too many digits to be worked with exactly.")
    return numbers
