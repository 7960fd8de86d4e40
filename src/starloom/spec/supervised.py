"""The spec of a supervised model, which a user's `Task` describes."""

import re
from typing import Annotated, Literal, Self

from pydantic import Field, JsonValue, field_validator, model_validator

from starloom.errors import SpecError
from starloom.spec.data import Format
from starloom.spec.recipe import Checkpoints, Recipe, Shuffle
from starloom.spec.resources import Resources
from starloom.spec.schema import IMPORTABLE, Bytes, Name, Section, one_or_many

Algorithm = Literal["direct", "ring", "hierarchical", "torus2d", "torus3d"]


class Communication(Section):
    allreduce: Literal["auto", Algorithm] = "auto"
    #: The most that is fused into one collective. By default it is measured.
    fusion: Bytes | None = None
    compression: Literal["fp16", "int4", "topk"] | None = None
    #: The share of the gradient that top-k sends.
    density: float | None = Field(default=None, gt=0, le=1)

    @property
    def sums_buckets(self) -> bool:
        return self.compression in (None, "fp16")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.sums_buckets and (self.allreduce != "auto" or self.fusion):
            raise ValueError(f"{self.compression} sums no buckets: leave out `allreduce` and `fusion`.")
        if self.density and self.compression != "topk":
            raise ValueError("`density` is for `compression: topk`.")
        return self


class TaskData(Section):
    train: Annotated[list[str], one_or_many] = []
    validation: Annotated[list[str], one_or_many] = []
    #: Of files that the task reads as a table, here and below.
    format: Format = Format()
    window: Shuffle = Shuffle(rows=16_384)
    #: Processes that decode for each worker, by default one for each of its threads. With 0, a thread does.
    decoders: int | None = Field(default=None, ge=0, le=256)


class TaskTraining(Recipe):
    batch_size: int = Field(default=128, ge=1, le=4_194_304)
    optimizer: Literal["sgd", "adagrad", "adam", "lars", "lamb"] = "adam"
    learning_rate: float | None = Field(default=None, gt=0)
    shuffle: bool = True
    #: The most rows that a worker takes through the model at once. Their gradients are accumulated.
    micro_batch_size: int | None = Field(default=None, ge=1)
    recompute: bool = False
    #: By default wherever it is the faster.
    xla: bool | None = None

    @property
    def dense_rule(self) -> str:
        return self.optimizer


class SupervisedSpec(Section):
    name: Name
    task: str
    #: The arguments that the task is made with.
    options: dict[str, JsonValue] = {}
    data: TaskData = TaskData()
    training: TaskTraining = TaskTraining()
    communication: Communication = Communication()
    checkpoints: Checkpoints = Checkpoints()
    resources: Resources = Resources()

    def check_validation(self, is_given: bool) -> None:
        if self.training.patience and not is_given:
            raise SpecError("training.patience: early stopping needs validation samples.")

    @field_validator("task")
    @classmethod
    def _check_task(cls, task: str) -> str:
        if not re.fullmatch(IMPORTABLE, task):
            raise ValueError(f'"{task}" does not name a class as package.module:Class.')
        return task

    @model_validator(mode="after")
    def _check(self) -> Self:
        training, communication = self.training, self.communication
        if communication.compression == "topk" and training.precision == "mixed_float16":
            raise ValueError(
                "communication.compression: topk cannot take back what it sent in a step that mixed_float16 "
                "then skips. Use mixed_bfloat16, or fp16 compression."
            )
        if not communication.sums_buckets and training.noise_every:
            raise ValueError(
                f"training.noise_every: this needs the whole gradient, and not {communication.compression}."
            )
        if communication.allreduce == "direct" and self.resources.gpu:
            raise ValueError(
                "communication.allreduce: direct goes through host memory. With a gpu, use auto."
            )
        return self
