"""Expressions over a row's columns: a small part of Python's syntax, which is never executed."""

import ast
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from itertools import pairwise
from typing import Annotated, Any

from pydantic import AfterValidator, Field

from starloom.spec.schema import suggest

TIME_PARTS = ("minute", "hour", "weekday", "day", "month")
#: The fewest and the most arguments of each function.
FUNCTIONS = {
    **dict.fromkeys((*TIME_PARTS, "abs", "log1p", "column"), (1, 1)),
    **dict.fromkeys(("cross", "min", "max", "coalesce"), (2, 16)),
    "bucket": (2, 2),
    "time": (1, 2),
}
_ARITHMETIC = ast.Add | ast.Sub | ast.Mult | ast.Div | ast.FloorDiv | ast.Mod
_MAX_DEPTH = 50


@lru_cache(maxsize=1024)
def parse(text: str) -> ast.expr:
    try:
        tree = ast.parse(f"({text}\n)", mode="eval").body
    except (SyntaxError, RecursionError, MemoryError):
        raise ValueError(
            f'"{text}" is not understood. Write it as in Python, like country == "US" and dwell > 0.'
        ) from None
    list(_columns(tree, 0))
    return tree


def column_name(node: ast.expr) -> str | None:
    """The column that a node stands for, if it is no more than that."""
    match node:
        case ast.Name(id=name) if name not in ("true", "false"):
            return name
        case ast.Attribute(value=inner, attr=field) if outer := column_name(inner):
            return f"{outer}.{field}"
        case ast.Call(func=ast.Name(id="column"), args=[ast.Constant(value=str(name))]):
            return name
    return None


def constant(node: ast.expr) -> Any:
    """The number, text or list of them that a node spells, or None."""
    match node:
        case ast.Constant(value=int() | float() as value) if abs(value) > 1e300:
            raise ValueError("a number is too large.")
        case ast.Constant(value=int() | float() | str() as value):
            return value
        case ast.Name(id="true" | "false" as word):
            return word == "true"
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float()) as number):
            return -constant(number)
        case ast.List(elts=items) | ast.Tuple(elts=items) | ast.Set(elts=items):
            values = [constant(item) for item in items]
            return values if values and all(isinstance(v, int | float | str) for v in values) else None
    return None


def columns_in(text: str) -> list[str]:
    return list(_columns(parse(text), 0))


def trace(names: Iterable[str], derived: Mapping[str, str]) -> tuple[dict[str, str], list[str]]:
    """The derived columns that `names` need, in order, and the stored columns that all come from.

    An expression sees those defined above it, so one may replace a stored column of its own name.
    """
    wanted, needed = dict.fromkeys(names), {}
    for name, text in reversed(list(derived.items())):
        if name in wanted:
            del wanted[name]
            needed[name] = text
            wanted |= dict.fromkeys(columns_in(text))
    return dict(reversed(needed.items())), list(wanted)


def _columns(node: ast.expr, depth: int) -> Iterator[str]:
    if depth > _MAX_DEPTH:
        raise ValueError(f"an expression may nest {_MAX_DEPTH} deep. Split it into derived columns.")
    if name := column_name(node):
        yield name
    elif not isinstance(constant(node), int | float):
        for operand in _operands(node):
            yield from _columns(operand, depth + 1)


def _operands(node: ast.expr) -> list[ast.expr]:
    """Raises for what the language does not have."""
    match node:
        case ast.BoolOp():
            return node.values
        case ast.UnaryOp(op=ast.Not() | ast.USub()):
            return [node.operand]
        case ast.BinOp() if isinstance(node.op, _ARITHMETIC):
            return [node.left, node.right]
        case ast.IfExp():
            return [node.test, node.body, node.orelse]
        case ast.Compare(ops=[ast.Is() | ast.IsNot()], comparators=[ast.Constant(value=None)]):
            return [node.left]
        case ast.Compare(ops=[ast.In() | ast.NotIn()], comparators=[items]) if isinstance(
            constant(items), list
        ):
            return [node.left]
        case ast.Compare() if not any(
            isinstance(op, ast.Is | ast.IsNot | ast.In | ast.NotIn) for op in node.ops
        ):
            return [side for side in (node.left, *node.comparators) if not isinstance(constant(side), str)]
        case ast.Call(func=ast.Name(id=function), keywords=[]):
            return _arguments(function, node.args)
    hint = " Text can only be compared." if isinstance(constant(node), str) else ""
    raise ValueError(f"{ast.unparse(node)} cannot stand here.{hint}")


def _arguments(function: str, arguments: list[ast.expr]) -> list[ast.expr]:
    if function not in FUNCTIONS:
        raise ValueError(f'there is no function "{function}". {suggest(function, FUNCTIONS)}')
    fewest, most = FUNCTIONS[function]
    if not fewest <= len(arguments) <= most or function == "column":
        raise ValueError(f"{function}() does not take these arguments.")
    if function == "bucket":
        bounds = constant(arguments[1])
        if (
            not isinstance(bounds, list)
            or str in map(type, bounds)
            or any(a >= b for a, b in pairwise(bounds))
        ):
            raise ValueError("bucket() needs rising bounds, like bucket(age, [18, 25, 35]).")
    elif function == "time" and arguments[1:] and not isinstance(constant(arguments[1]), str):
        raise ValueError('time() needs a format, like time(stamp, "%Y%m%d%H").')
    return arguments[:1] if function in ("bucket", "time") else arguments


def _check(text: str) -> str:
    if not columns_in(text):
        raise ValueError(f'"{text}" uses no column.')
    return text


Expression = Annotated[str, Field(max_length=20_000), AfterValidator(_check)]
