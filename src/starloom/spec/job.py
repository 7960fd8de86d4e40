"""The spec of a feed model, as written in YAML, given to an operator or sent to the API."""

import re
from typing import Annotated, Literal, Self

from pydantic import Field, JsonValue, field_validator, model_validator

from starloom.errors import SpecError
from starloom.spec.data import Data
from starloom.spec.features import Dimension, Features, IdFeature
from starloom.spec.lineage import Checks
from starloom.spec.recipe import Checkpoints, Recipe, Shuffle
from starloom.spec.resources import Resources
from starloom.spec.schema import IMPORTABLE, Bytes, Name, Section, suggest
from starloom.spec.stream import Stream

BUILT_IN_MODELS = ("lr", "deepfm", "dcn_v2", "dlrm", "din")

OptimizerName = Literal["sgd", "adagrad", "adam", "ftrl"]
Widths = list[Annotated[int, Field(ge=1, le=65_536)]]


class Loss(Section):
    kind: Literal["binary", "mse"] = "binary"
    weight: float = Field(default=1.0, ge=0)


class Model(Section):
    kind: str = "deepfm"
    embedding_dim: Dimension = 16
    hidden: Widths = [256, 128, 64]
    cross_layers: int = Field(default=3, ge=1, le=16)
    dropout: float = Field(default=0.0, ge=0, lt=1)
    batch_norm: bool = False
    embedding_l2: float = Field(default=0.0, ge=0)
    losses: dict[str, Loss] = {}
    options: dict[str, JsonValue] = {}

    @property
    def is_built_in(self) -> bool:
        return self.kind in BUILT_IN_MODELS

    @field_validator("kind")
    @classmethod
    def _check_kind(cls, kind: str) -> str:
        if kind not in BUILT_IN_MODELS and not re.fullmatch(IMPORTABLE, kind):
            raise ValueError(
                f'"{kind}" is neither a built-in model nor package.module:function. '
                + suggest(kind, BUILT_IN_MODELS)
            )
        return kind


class Embeddings(Section):
    min_count: int = Field(default=1, ge=1, le=1_000_000)
    max_idle_steps: int | None = Field(default=None, ge=1)
    max_memory: Bytes | None = None


class Ftrl(Section):
    l1: float = Field(default=0.0, ge=0)
    l2: float = Field(default=0.0, ge=0)


class Training(Recipe):
    optimizer: OptimizerName = "adagrad"
    learning_rate: float | None = Field(default=None, gt=0)
    dense_optimizer: Literal["sgd", "adagrad", "adam", "lars", "lamb"] | None = None
    dense_learning_rate: float | None = Field(default=None, gt=0)
    ftrl: Ftrl = Ftrl()
    shuffle: Shuffle | None = Shuffle()

    @property
    def dense_rule(self) -> str:
        """FTRL is there to make rows sparse. Without its penalties, it is Adagrad."""
        return self.dense_optimizer or ("adagrad" if self.optimizer == "ftrl" else self.optimizer)

    @field_validator("shuffle", mode="before")
    @classmethod
    def _allow_switch(cls, given: object) -> object:
        return (Shuffle() if given else None) if isinstance(given, bool) else given


class FeedCheckpoints(Checkpoints):
    keep_versions: int = Field(default=48, ge=2)
    compact_after: int | None = Field(default=None, ge=1, le=10_000)


class Spec(Section):
    name: Name
    data: Data
    features: Features
    model: Model = Model()
    embeddings: Embeddings = Embeddings()
    training: Training = Training()
    checkpoints: FeedCheckpoints = FeedCheckpoints()
    resources: Resources = Resources()
    checks: Checks = Checks()
    stream: Stream | None = None

    @property
    def losses(self) -> dict[str, Loss]:
        """Every label's loss, in the order of the labels."""
        return {label: self.model.losses.get(label, Loss()) for label in self.data.label}

    def dim_of(self, feature: IdFeature) -> int:
        if self.model.kind == "lr":
            return 1
        return min(self.features.declared_dims(feature.table_name), default=self.model.embedding_dim)

    @model_validator(mode="after")
    def _check_labels(self) -> Self:
        labels = self.data.label
        if len(set(labels)) < len(labels):
            raise ValueError("data.label: a label is named twice.")
        # A label that is made from one column alone is given away by that column.
        telling = {made_of[0] for made_of in map(self.data.stored_columns, labels) if len(made_of) == 1}
        for feature in self.features.all:
            if feature.source in labels:
                raise ValueError(f'features: "{feature.source}" is a label, so it cannot be an input.')
            if leaked := telling.intersection(self.data.stored_columns(feature.source)):
                raise ValueError(
                    f'features: "{feature.name}" reads "{min(leaked)}", which gives a label away.'
                )
        if self.data.keep_negatives < 1 and self.losses[labels[0]].kind != "binary":
            raise ValueError("data.keep_negatives: this needs a binary first label.")
        for label in self.model.losses:
            if label not in labels:
                raise ValueError(f'model.losses: "{label}" is not a label. {suggest(label, labels)}')
        return self

    @model_validator(mode="after")
    def _check_model(self) -> Self:
        kind, features = self.model.kind, self.features
        if self.model.options and self.model.is_built_in:
            raise ValueError(f"model.options: these are for your own model, and {kind} takes none.")
        if kind == "lr" and len(self.data.label) > 1:
            raise ValueError("model.kind: lr has one weight per id, so it learns only one label.")
        if kind in ("deepfm", "dlrm") and not features.ids:
            raise ValueError(f"model.kind: {kind} needs at least one id feature.")
        if kind == "din" and not features.sequence:
            raise ValueError("model.kind: din needs a feature under features.sequence.")
        for sequence in features.sequence if kind == "din" else ():
            target = features.target_of(sequence)
            if target is None or self.dim_of(target) != self.dim_of(sequence):
                raise ValueError(
                    f'features.sequence: din compares "{sequence.name}" with one categorical feature '
                    "of the same dim. Give them the same `table`, or name it as `target`."
                )
        return self

    def check_validation(self, is_given: bool) -> None:
        """Validation samples may come from a DAG, so this cannot be checked with the rest."""
        if is_given and self.data.split:
            raise SpecError("data.split: there are validation samples already. Use one or the other.")
        if self.training.patience and not (is_given or self.data.split):
            raise SpecError("training.patience: early stopping needs validation samples.")

    def check_continues(self, parent: "Spec", label: str) -> None:
        """Refuse a change that the parent's weights would not fit. Features may be added."""

        def refuse(what: str, how: str = "this differs from") -> SpecError:
            return SpecError(f"{what}: {how} the parent {label}, whose weights would not fit.")

        inherited = parent._structure()
        for key, value in self._structure().items():
            if value != inherited[key]:
                raise refuse(key)
        mine, theirs = self._feature_shapes(), parent._feature_shapes()
        for name, shape in theirs.items():
            if name not in mine:
                raise refuse("features", f'"{name}" is missing, and is an input of')
            if mine[name] != shape:
                raise refuse("features", f'the kind, table, dim or size of "{name}" differs from')
        if [name for name in mine if name in theirs] != list(theirs):
            raise refuse("features", "their order differs from")

    def _structure(self) -> dict[str, object]:
        model, training = self.model, self.training
        shape = ("kind", "embedding_dim", "hidden", "cross_layers", "batch_norm", "options")
        return {
            "data.label": self.data.label,
            **{f"model.{key}": getattr(model, key) for key in shape},
            "training.optimizer": training.optimizer,
            "training.dense_optimizer": training.dense_rule,
            "training.momentum": training.dense_momentum > 0,
            "training.precision": training.precision,
        }

    def _feature_shapes(self) -> dict[str, object]:
        return {
            f.name: (type(f), f.table_name, self.dim_of(f))
            if isinstance(f, IdFeature)
            else (type(f), getattr(f, "size", None))
            for f in self.features.all
        }
