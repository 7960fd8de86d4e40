"""What a user writes to train a supervised model."""

import inspect
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from starloom.errors import SpecError
from starloom.spec.supervised import SupervisedSpec
from starloom.supervised.files import Files


@dataclass(frozen=True)
class Samples:
    """Rows that are decoded a batch at a time.

    :param rows: an array, a list, a tuple or dict of those with one length, or `Files.table`.
    :param decode: is given some of the rows in the same form, or a `pyarrow.RecordBatch` of a table, and
        a generator for all its randomness. It gives `(inputs, labels)` or `(inputs, labels, weights)`.
    """

    rows: Any
    decode: Callable[[Any, np.random.Generator], tuple[Any, ...]] | None = None


class Task(ABC):
    """Each worker makes one, with the spec's `options` as its arguments."""

    @abstractmethod
    def model(self) -> Any:
        """A Keras model. It need not be built or compiled."""

    @abstractmethod
    def data(self, files: Files, training: bool) -> Samples | tuple[Any, ...]:
        """All the samples in these files, in the same order on every worker.

        Those that need no decoding may be given as `(inputs, labels)` or `(inputs, labels, weights)`.
        Several inputs or labels go in a dict or a tuple.
        """

    @abstractmethod
    def loss(self, labels: Any, outputs: Any) -> Any:
        """The loss of each row, as Keras's loss functions give it."""

    def metrics(self) -> Sequence[Any]:
        """Keras metrics, which validation reports by their names."""
        return []


def task_of(spec: SupervisedSpec) -> Task:
    try:
        kind = pkgutil.resolve_name(spec.task)
    except (ImportError, AttributeError) as error:
        raise SpecError(f"task: {spec.task} cannot be imported on the workers: {error}") from None
    if not (isinstance(kind, type) and issubclass(kind, Task)):
        raise SpecError(f"task: {spec.task} must be a subclass of starloom.supervised.Task.")
    if missing := sorted(kind.__abstractmethods__):
        raise SpecError(f"task: {spec.task} must define {', '.join(missing)}.")
    try:
        inspect.signature(kind).bind(**spec.options)
    except TypeError as error:
        raise SpecError(f"options: these do not fit {spec.task}: {error}.") from None
    return kind(**spec.options)
