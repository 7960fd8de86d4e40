"""Telling a file's format."""

from functools import lru_cache

from starloom.errors import DataError
from starloom.spec.snapshot import File
from starloom.storage import delimited, parquet
from starloom.storage.blocks import Format
from starloom.storage.store import Store

_BY_SUFFIX: dict[str, Format] = {"parquet": parquet, "parq": parquet, "pq": parquet, "csv": delimited}


@lru_cache(maxsize=1024)
def format_of(store: Store, file: File) -> Format:
    if known := _BY_SUFFIX.get(file.url.rpartition(".")[2].lower()):
        return known
    # Hive names its Parquet files like 000000_0.
    with store.open(file) as source:
        if source.read(4) == b"PAR1":
            return parquet
    raise DataError(
        f"{file.url} is neither Parquet nor named .csv. "
        "If it is not samples, leave it out with a pattern such as folder/*.csv."
    )
