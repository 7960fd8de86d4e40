"""Supervised deep learning. Subclass `Task`, or keep `model.fit` with `starloom.supervised.fit`."""

from starloom.supervised.files import Files
from starloom.supervised.task import Samples, Task

__all__ = ["Files", "Samples", "Task"]
