"""Looking over samples: their rows, and each column's type, missing values and distinct ones."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from starloom.errors import DataError
from starloom.feed import values
from starloom.feed.keys import MISSING, is_text, keys_of
from starloom.jit import Array
from starloom.spec.data import Format
from starloom.spec.snapshot import File, Snapshot
from starloom.storage.formats.base import Columns, Malformed, Reading
from starloom.storage.formats.delimited import Csv
from starloom.storage.formats.files import SampleFile, check_width
from starloom.storage.formats.names import plain
from starloom.storage.store import Readable
from starloom.training.reader import prefetched
from starloom.training.source import BadValueError

#: Up to this many distinct values are counted exactly. More are estimated, to within about 1%.
EXACT_DISTINCT = 65_536

_INTEGER = r"^-?(0|[1-9][0-9]*)$"
#: Digits with a leading zero are an id, and not a number.
_PADDED = r"^-?0[0-9]"


@dataclass
class ColumnProfile:
    present: int = 0
    #: Of text: whether some holds "|".
    has_bars: bool = False
    #: The shortest and the longest list that is not empty.
    lengths: set[int] = field(default_factory=set)
    lowest: float = np.inf
    highest: float = -np.inf
    _types: set[str] = field(default_factory=set)
    _smallest_keys: Array = field(default_factory=lambda: np.empty(0, np.uint64))

    @property
    def type(self) -> str:
        """One that holds every file's values."""
        is_list = any(kind.startswith("list<") for kind in self._types)
        kinds = {kind[5:-1] if kind.startswith("list<") else kind for kind in self._types} - {"null"}
        if len(kinds) > 1:
            integers = {kind for kind in kinds if kind.startswith(("int", "uint"))}
            widest = "uint64" if "uint64" in kinds else "int64"
            kinds = {
                widest
                if kinds == integers
                else "string"
                if kinds - integers - {"float", "double"}
                else "double"
            }
        kind = min(kinds, default="null")
        return f"list<{kind}>" if is_list else kind

    @property
    def distinct(self) -> int | None:
        """From the smallest hashes: the more values there are, the closer together those lie."""
        keys = self._smallest_keys
        if len(keys) > EXACT_DISTINCT:
            return min(
                round(EXACT_DISTINCT * 2.0**64 / float(keys[-1])), self.present if not self.lengths else 2**63
            )
        return len(keys) if len(keys) or not self.present else None

    def add(self, column: pa.Array) -> None:
        column = values.plain(column)
        items, present = column, column.is_valid().to_numpy(zero_copy_only=False)
        if values.is_list(column) and not pa.types.is_map(column.type):
            items, lengths = column.flatten(), pc.list_value_length(column).fill_null(0).to_numpy()
            present = lengths > 0
            self.lengths |= {int(pick(lengths[present])) for pick in (np.min, np.max) if present.any()}
        if present.any():
            self._types.add(str(column.type) if items is column else f"list<{items.type}>")
        if not pa.types.is_nested(items.type) and len(items):
            keys = self._add_items(items)
            present = keys != MISSING if items is column else present
        self.present += int(present.sum())

    def _add_items(self, items: pa.Array) -> Array:
        kind = items.type
        if is_text(kind):
            self.has_bars = self.has_bars or bool(
                pc.any(pc.match_substring(items.cast(pa.binary()), "|")).as_py()
            )
        elif pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
            numbers = values.numbers_of(items)
            self.lowest, self.highest = (
                np.fmin.reduce(numbers, initial=self.lowest),
                np.fmax.reduce(numbers, initial=self.highest),
            )
            if pa.types.is_floating(kind):
                # Whole numbers count as they do in a file that holds them as integers.
                whole = (np.abs(numbers) < 2**53) & (numbers == np.floor(numbers))
                bits = np.where(whole, np.where(whole, numbers, 0).astype(np.int64), numbers.view(np.int64))
                items = pa.array(bits, mask=np.isnan(numbers))
        keys, known = keys_of(items, np.uint64(1)), self._smallest_keys
        new = keys[(keys != MISSING) & (keys < known[-1] if len(known) > EXACT_DISTINCT else True)]
        merged = np.sort(np.concatenate([known, new]))
        self._smallest_keys = merged[np.diff(merged, prepend=MISSING) > 0][: EXACT_DISTINCT + 1]
        return keys


class Profile:
    def __init__(self, snapshot: Snapshot, store: Readable, options: Format, most: int | None = None) -> None:
        """With `most`, only so many batches are read from the start of each file."""
        self.rows, self.files, self._most = 0, len(snapshot.files), most
        self.columns: dict[str, ColumnProfile] = defaultdict(ColumnProfile)
        #: What a spec must say to read these files.
        self.options = options
        self._spelling: dict[str, str] = {}
        for file in snapshot.files:
            self._add(store, file, options)
        if not self.rows:
            raise DataError(f"There are no rows in {snapshot.files[0].url}, or in any file beside it.")

    def _add(self, store: Readable, file: File, options: Format) -> None:
        opened = SampleFile(store, file, Reading(options))
        if not (blocks := list(islice(opened.scan(), self._most))):
            return
        stored = list(
            dict.fromkeys(
                name for names in islice(opened.format.names(), self._most) for name in names if name
            )
        )
        check_width(len(stored), file.url)
        folders = [key for key in opened.partition if plain(key) not in map(plain, stored)]
        is_csv = isinstance(opened.format, Csv)
        if isinstance(opened.format, Csv) and not opened.format.header.is_written:
            self.options = options.model_copy(update={"columns": stored})
        # A name that differs from an earlier file's only in case is the same column.
        names = {
            name: name if name in self.columns else self._spelling.get(plain(name), name)
            for name in stored + folders
        }
        self._spelling = {plain(name): name for name in names.values()} | self._spelling
        for block in blocks:
            row = 0
            for batch in prefetched(
                islice(opened.read(block, Columns(list(names) or ["_"])), self._most), depth=2
            ):
                if isinstance(batch, Malformed):
                    raise DataError(f"{file.url}, {opened.format.locate(block, row)}: {batch.problem}")
                for name, known_as in names.items():
                    self.columns[known_as].add(
                        _typed(batch[name], options.decimal) if is_csv or name in folders else batch[name]
                    )
                row += len(batch)
            self.rows += row


def _typed(text: pa.Array, decimal: str | None) -> pa.Array:
    """Text in the type that it spells, if all of it does."""
    words = values.words_of(text, lower=False)
    if words.null_count == len(words):
        return pa.nulls(len(words))
    kinds = [pa.date32(), pa.timestamp("us"), pa.timestamp("us", "UTC")]
    if pc.any(pc.match_substring_regex(words, _PADDED)).as_py():
        return text
    if pc.all(pc.match_substring_regex(words, _INTEGER)).as_py():
        kinds = [pa.int64(), pa.uint64()]
    for kind in kinds:
        with suppress(pa.ArrowInvalid):
            words[:64].cast(kind)  # a cast that fails takes far longer than one that does not
            return words.cast(kind)
    if pa.int64() in kinds:
        return text
    with suppress(BadValueError):
        values.numbers_of(words[:64], locale := values.Locale(decimal=decimal))
        numbers = pa.array(values.numbers_of(words, locale), from_pandas=True)
        return (
            numbers if pc.any(pc.match_substring_regex(words, "[0-9]")).as_py() else numbers.cast(pa.bool_())
        )
    return text
