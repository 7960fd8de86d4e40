"""What a predictor needs to know to serve a model. docs/prediction.md describes the stored form."""

from starloom.spec.job import Spec
from starloom.spec.manifest import CheckpointRef
from starloom.spec.schema import Record


class Release(Record):
    #: Such as "news-ctr@3".
    model: str
    revision: int
    spec: Spec
    code: dict[str, str] = {}
    checkpoint: CheckpointRef
    #: Rises with each change to what is served, so that a late answer from a store is seen to be old.
    number: int = 0
    #: Where later releases appear. None for a version that was asked for by its number.
    url: str | None = None
