"""Telling a file's format and compression."""

from starloom.errors import DataError
from starloom.spec.snapshot import File
from starloom.storage.formats import arrow
from starloom.storage.formats.base import FileFormat, Reading
from starloom.storage.formats.delimited import Csv, Tsv
from starloom.storage.formats.json_lines import JsonLines
from starloom.storage.formats.libsvm import Libffm, Libsvm
from starloom.storage.formats.orc import Orc
from starloom.storage.formats.parquet import Parquet
from starloom.storage.formats.records import RecordFormat
from starloom.storage.formats.tfrecord import TfRecord, is_tfrecord
from starloom.storage.store import Readable

_BY_SUFFIX: dict[str, type[FileFormat]] = {
    **dict.fromkeys(("parquet", "parq", "pq"), Parquet),
    **dict.fromkeys(("arrow", "arrows", "feather", "ipc"), arrow.Arrow),
    **dict.fromkeys(("jsonl", "json", "ndjson"), JsonLines),
    **dict.fromkeys(("tfrecord", "tfrecords", "tfrec"), TfRecord),
    **dict.fromkeys(("libsvm", "svm"), Libsvm),
    **dict.fromkeys(("libffm", "ffm"), Libffm),
    "orc": Orc,
    "csv": Csv,
    "tsv": Tsv,
}
_BY_MAGIC: dict[bytes, type[FileFormat]] = {b"PAR1": Parquet, b"ORC": Orc, arrow.MAGIC: arrow.Arrow}
_CODECS = {b"\x1f\x8b\x08": "gzip", b"\x28\xb5\x2f\xfd": "zstd"}
_CODEC_SUFFIXES = ("gz", "gzip", "zst", "zstd")


def detect(store: Readable, file: File, reading: Reading) -> FileFormat:
    """By its name; failing that, as Hive names its files, by its first bytes or by the spec."""
    suffixes = file.url.rpartition("/")[2].lower().split(".")[1:]
    if suffixes and (named := _BY_SUFFIX.get(suffixes[-1])) and not issubclass(named, RecordFormat):
        return named(store, file, reading, None)
    head = store.open(file).read(12)
    if is_tfrecord(head):
        return TfRecord(store, file, reading, None)
    codec = next((name for magic, name in _CODECS.items() if head.startswith(magic)), None)
    suffix = next((suffix for suffix in reversed(suffixes) if suffix not in _CODEC_SUFFIXES), "")
    options = reading.options
    is_delimited = suffix == "txt" or options.columns or options.delimiter
    kind = (
        _BY_SUFFIX.get(suffix)
        or next((kind for magic, kind in _BY_MAGIC.items() if head.startswith(magic)), None)
        or _BY_SUFFIX.get(options.kind or ("csv" if is_delimited else ""))
    )
    if kind is None:
        raise DataError(
            f"The name of {file.url} does not tell its format. Name that in data.format or, if this is "
            "not samples, leave it out with a pattern such as folder/*.csv. Compression may be gzip or zstd."
        )
    if codec and not issubclass(kind, RecordFormat):
        raise DataError(
            f"{file.url} is {kind.title} inside {codec}. Unpack it: {kind.title} compresses itself."
        )
    return kind(store, file, reading, codec)
