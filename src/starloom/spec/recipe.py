"""The keys of `training` that feed and supervised specs share: how long to train, and how to converge."""

import math
from typing import Literal, Self

from pydantic import Field, model_validator

from starloom.errors import SpecError
from starloom.spec.schema import Seconds, Section

Schedule = Literal["constant", "linear", "cosine", "one_cycle", "cyclical"]


class Recipe(Section):
    epochs: int = Field(default=1, ge=1)
    patience: int | None = Field(default=None, ge=1)
    batch_size: int = Field(default=4096, ge=1, le=4_194_304)
    seed: int = Field(default=0, ge=0, lt=2**31)
    parent: str | None = None

    # In a feed model, the rest apply to the dense part.
    momentum: float | None = Field(default=None, ge=0, lt=1)
    weight_decay: float = Field(default=0.0, ge=0)
    clip_norm: float | None = Field(default=None, gt=0)
    #: How the learning rate, which was chosen for `base_batch_size`, grows with the batch.
    scaling: Literal["linear", "sqrt"] | None = None
    base_batch_size: int | None = Field(default=None, ge=1)
    #: Steps or, below 1, a share of the job's steps.
    warmup: float = Field(default=0.0, ge=0)
    schedule: Schedule = "constant"
    cycle_steps: int | None = Field(default=None, ge=2)
    smoothout: float = Field(default=0.0, ge=0)
    precision: Literal["float32", "mixed_float16", "mixed_bfloat16"] = "float32"
    #: The gradient noise scale is measured every so many steps.
    noise_every: int | None = Field(default=None, ge=1)
    #: Look for a learning rate instead of training.
    range_test: bool = False

    @property
    def dense_rule(self) -> str:
        """The name of the optimizer of the Keras model."""
        raise NotImplementedError

    @property
    def dense_momentum(self) -> float:
        return (0.9 if self.dense_rule == "lars" else 0.0) if self.momentum is None else self.momentum

    @property
    def batch_factor(self) -> float:
        """What `scaling` multiplies the learning rate by."""
        ratio = self.batch_size / (self.base_batch_size or self.batch_size)
        return math.sqrt(ratio) if self.scaling == "sqrt" else ratio

    def check_makes_version(self) -> None:
        if self.range_test:
            raise SpecError("training.range_test: this makes no version. Run it with `starloom train`.")

    def check_endless(self) -> None:
        self.check_makes_version()
        if self.schedule not in ("constant", "cyclical"):
            raise SpecError(f"training.schedule: {self.schedule} needs a last step, and a stream has none.")
        if 0 < self.warmup < 1:
            raise SpecError("training.warmup: a stream has no length to take a share of. Give steps.")

    @model_validator(mode="after")
    def _check_recipe(self) -> Self:
        if (self.scaling is None) != (self.base_batch_size is None):
            raise ValueError("`scaling` and `base_batch_size`, which the rate was chosen for, go together.")
        if (self.schedule == "cyclical") != (self.cycle_steps is not None):
            raise ValueError("`schedule: cyclical` and `cycle_steps` go together.")
        if self.schedule == "one_cycle" and self.warmup:
            raise ValueError("one_cycle rises by itself, so it takes no `warmup`.")
        if self.momentum is not None and self.dense_rule not in ("sgd", "lars"):
            raise ValueError(f"`momentum` is for sgd and lars, and the optimizer is {self.dense_rule}.")
        return self


class Checkpoints(Section):
    every: Seconds = 60.0
    keep: int = Field(default=3, ge=2)


class Shuffle(Section):
    rows: int = Field(default=524_288, ge=1)
    streams: int = Field(default=8, ge=1, le=4096)
