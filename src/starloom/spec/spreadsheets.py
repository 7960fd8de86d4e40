"""Keeping text as text in CSV."""

from typing import Any

#: Some spreadsheets take the full-width ones too.
_FORMULA_SIGNS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")


def as_cell(value: Any) -> Any:
    """Text that a spreadsheet would take for a formula gets an apostrophe. Numbers keep their signs."""
    is_formula = isinstance(value, str) and (
        value.lstrip().startswith(_FORMULA_SIGNS) or value[:1] in ("\t", "\r")
    )
    return f"'{value}" if is_formula else value
