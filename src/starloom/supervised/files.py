"""The pinned files of a supervised job, as its task sees them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from starloom.storage.formats.base import Columns
from starloom.training.source import Source


@dataclass(frozen=True)
class Table:
    source: Source
    columns: Columns


class Files:
    def __init__(self, mount: Callable[[], Path], scan: Callable[[Columns], Source]) -> None:
        self._mount, self._scan = mount, scan

    @cached_property
    def folder(self) -> Path:
        """Holds the files, below the folder that they share. Remote ones are copied to each node first."""
        return self._mount()

    @property
    def paths(self) -> list[Path]:
        """Every file in `folder`, in the same order on every worker."""
        return sorted(path for path in self.folder.rglob("*") if path.is_file())

    def table(self, *columns: str) -> Table:
        """These columns, for `Samples`. They are read while training goes on, so any amount will do."""
        return Table(self._scan(Columns(columns)), Columns(columns))
