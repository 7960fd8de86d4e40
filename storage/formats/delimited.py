"""CSV and TSV. Every column is read as text, so an id keeps its leading zeros and all its digits."""

import re
from collections.abc import Iterator
from functools import cached_property
from typing import ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.csv

from starloom.jit import Array
from starloom.storage.formats.base import Columns
from starloom.storage.formats.header import HEAD_BYTES, Header, find_header
from starloom.storage.formats.lines import NOT_UTF8, LineFormat, cut_lines
from starloom.storage.formats.names import Names, partition_keys
from starloom.storage.formats.records import BLOCK_BYTES, BadRecordError, Cut, Records


class Csv(LineFormat):
    title = "CSV"
    usual_delimiter: ClassVar[str] = ","

    @cached_property
    def header(self) -> Header:
        folders = Names(list(partition_keys(self.file.url)))
        wanted = [name for name in self.reading.names if not folders.matching(name)]
        return find_header(
            self.head(HEAD_BYTES), self.file.url, self.reading.options, wanted, self.usual_delimiter
        )

    @property
    def advice(self) -> str:  # type: ignore[override]
        if not self.header.is_written:
            return " It has no header, so its columns are named by data.format.columns."
        if any("\ufffd" in name for name in self.header.names):
            return f" In its header, {NOT_UTF8}"
        return " If that is not its header, see data.format.delimiter and data.format.columns."

    def names(self) -> Iterator[list[str]]:
        yield self.header.names

    def body(self) -> tuple[int, int]:
        return self.header.size, self.header.lines

    def cut(self, content: Array, at_end: bool) -> Cut:
        delimiter = self.header.delimiter
        blank = " \t".replace(delimiter, "") if self.reading.keeps_empty_rows else f' \t"{delimiter}'
        return cut_lines(content, at_end, blank=blank, delimiter=delimiter * self.reading.options.has_quotes)

    def why_no_record(self) -> str:
        return (
            f"a quote is never closed, or the record is longer than {BLOCK_BYTES >> 20} MiB. "
            "If quotes are ordinary characters here, set data.format.quoted to false."
        )

    def parse(self, records: Records, columns: Columns) -> pa.RecordBatch:
        header, options, text = self.header, self.reading.options, records.text()
        if header.delimiter == "\t" and options.quoted is None:
            self._refuse_swallowed_rows(records)
        try:
            table = pyarrow.csv.read_csv(
                text,
                pyarrow.csv.ReadOptions(
                    column_names=header.names, use_threads=False, block_size=text.size + 1
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=header.delimiter, quote_char=options.has_quotes and '"', newlines_in_values=True
                ),
                pyarrow.csv.ConvertOptions(
                    include_columns=list(columns.names),
                    column_types=dict.fromkeys(columns.names, pa.string()),
                ),
            )
        except pa.ArrowInvalid as error:
            if ragged := re.search(r"Expected (\d+) columns, got (\d+)", str(error)):
                source = "the header" if header.is_written else "data.format.columns"
                raise BadRecordError(f"there are {ragged[2]} fields, and {source} has {ragged[1]}.") from None
            raise BadRecordError(NOT_UTF8 if "UTF8" in str(error) else str(error)) from None
        [batch] = table.combine_chunks().to_batches()
        return batch

    def _refuse_swallowed_rows(self, records: Records) -> None:
        """Logs are often TSV that quotes nothing, where two stray quotes would make one row of several."""
        for number in [*np.flatnonzero(np.diff(records.places_R3[:, 2]) > 1), records.count - 1]:
            lines = records.record(number).splitlines()
            if len(lines) > 1 and all(line.count(b"\t") + 1 == len(self.header.names) > 1 for line in lines):
                raise BadRecordError(
                    f"quotes join {len(lines)} lines that each look like a row. "
                    "Set data.format.quoted to false if they are rows, and to true if they are one."
                )


class Tsv(Csv):
    usual_delimiter = "\t"
