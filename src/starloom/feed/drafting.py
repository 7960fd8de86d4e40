"""A first spec for samples, guessed from their profile."""

import re
from typing import Any

from starloom.errors import SpecError
from starloom.feed.profile import ColumnProfile, Profile
from starloom.spec.schema import suggest

_LABEL_NAMES = re.compile(r"label|target|y|(is_?)?click(ed)?|liked", re.IGNORECASE)
_ID_NAMES = re.compile(r".*[a-z]I[dD]s?|(?i:(.*[_ .])?ids?|c[0-9]+|field_[0-9]+|user|item|zip)")
_TIME_NAMES = re.compile(r"(.*_)?(ts|time|timestamp|date|dt)", re.IGNORECASE)
#: An integer column with more values than this is taken for a quantity, unless its name says otherwise.
_FEW_VALUES = 32


def draft(
    profile: Profile, name: str, train: list[str], label: str | None
) -> tuple[dict[str, Any], dict[str, str]]:
    """The spec, and why each other column was left out."""
    columns = dict(profile.columns)
    label = label or _guess_label(columns)
    if label not in columns:
        raise SpecError(f'--label: there is no column "{label}". {suggest(label, columns)}')
    data: dict[str, Any] = {"train": train, "label": label}
    if options := profile.options.model_dump(exclude_defaults=True):
        data["format"] = options
    spec: dict[str, Any] = {"name": name, "data": data, "features": {}, "model": {"kind": "deepfm"}}
    if not _is_binary(columns.pop(label)):
        spec["model"]["losses"] = {label: {"kind": "mse"}}
    features, left_out = spec["features"], {}
    if {"indices", "values"} <= columns.keys():
        features["multi_valued"] = [{"name": "indices", "weights": "values", "pooling": "sum"}]
        left_out = {
            other: "it is in indices and values" for other in columns if re.match("(field|value)_", other)
        }
        columns = {
            other: column
            for other, column in columns.items()
            if other not in {"indices", "values", *left_out}
        }
    for column_name, column in columns.items():
        if reason := _why_unfit(column_name, column, profile.rows):
            left_out[column_name] = reason
        else:
            kind, feature = _feature(column_name, column)
            features.setdefault(kind, []).append(feature)
    if not features.keys() & {"categorical", "multi_valued"}:
        spec["model"]["kind"] = "dcn_v2"
    return spec, left_out


def _guess_label(columns: dict[str, ColumnProfile]) -> str:
    binary = [name for name, column in columns.items() if _is_binary(column) and column.distinct == 2]
    found = list(filter(_LABEL_NAMES.fullmatch, columns)) or binary
    if len(found) != 1:
        raise SpecError(f"Say which column is the label, with --label. {suggest('', found or columns)}")
    return found[0]


def _is_binary(column: ColumnProfile) -> bool:
    return (
        column.distinct == len({column.lowest, column.highest})
        and {column.lowest, column.highest} <= {-1, 0, 1}
        and not column.lengths
    )


def _why_unfit(name: str, column: ColumnProfile, rows: int) -> str | None:
    if column.distinct is None:
        return f"it is {column.type}"
    if column.distinct < 2:
        return "it never varies"
    if column.type.startswith(("timestamp", "date")) or _TIME_NAMES.fullmatch(name):
        return "it is a time. See data.split, and hour() and weekday() under data.derived"
    if column.distinct >= 0.99 * rows >= 99 and column.type not in ("float", "double") and not column.lengths:
        return "every row has its own value"
    return None


def _feature(name: str, column: ColumnProfile) -> tuple[str, Any]:
    is_id = _ID_NAMES.fullmatch(name)
    if column.type in ("list<float>", "list<double>") and len(column.lengths) == 1 and not is_id:
        return "vector", {"name": name, "size": min(column.lengths)}
    if column.lengths or column.has_bars:
        return "multi_valued", name if column.lengths else {"name": name, "separator": "|"}
    is_quantity = column.type.startswith(("float", "double", "decimal")) or (
        "int" in column.type and (column.distinct or 0) > _FEW_VALUES
    )
    return "numeric" if is_quantity and not is_id else "categorical", name
