"""The `features` section of a spec: which columns a model reads, and as what."""

from collections import Counter
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from starloom.spec.schema import Section, one_or_many

Dimension = Annotated[int, Field(ge=1, le=1024)]


class Feature(Section):
    name: str = Field(min_length=1)
    column: str | None = None

    @property
    def source(self) -> str:
        """The column that holds this feature."""
        return self.column or self.name


class IdFeature(Feature):
    table: str | None = None
    dim: Dimension | None = None

    @property
    def table_name(self) -> str:
        return self.table or self.name


class ListFeature(IdFeature):
    separator: str | None = Field(default=None, min_length=1)


class MultiValuedFeature(ListFeature):
    pooling: Literal["mean", "sum"] = "mean"
    #: A column with one number for each id, by which its vector is multiplied.
    weights: str | None = None


class SequenceFeature(ListFeature):
    max_length: int = Field(default=50, ge=1, le=10_000)
    target: str | None = None


class VectorFeature(Feature):
    size: int = Field(ge=1, le=16_384)


_or_name = BeforeValidator(lambda given: {"name": given} if isinstance(given, str | int) else given)


class Features(Section):
    categorical: Annotated[list[Annotated[IdFeature, _or_name]], one_or_many] = []
    multi_valued: Annotated[list[Annotated[MultiValuedFeature, _or_name]], one_or_many] = []
    sequence: Annotated[list[Annotated[SequenceFeature, _or_name]], one_or_many] = []
    numeric: Annotated[list[Annotated[Feature, _or_name]], one_or_many] = []
    vector: Annotated[list[VectorFeature], one_or_many] = []

    @property
    def lists(self) -> list[ListFeature]:
        return [*self.multi_valued, *self.sequence]

    @property
    def ids(self) -> list[IdFeature]:
        return [*self.categorical, *self.lists]

    @property
    def all(self) -> list[Feature]:
        return [*self.ids, *self.numeric, *self.vector]

    def declared_dims(self, table: str) -> set[int]:
        return {f.dim for f in self.ids if f.table_name == table and f.dim}

    def target_of(self, sequence: SequenceFeature) -> IdFeature | None:
        """The candidate that a sequence is compared with: the one named, or its table's only id."""
        if sequence.target:
            found = [f for f in self.categorical if f.name == sequence.target]
        else:
            found = [f for f in self.categorical if f.table_name == sequence.table_name]
        return found[0] if len(found) == 1 else None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.all:
            raise ValueError("name at least one feature.")
        inputs = [f.name for f in self.all]
        inputs += [f"{f.name}_mask" for f in self.sequence]
        inputs += [f"{f.name}_missing" for f in self.numeric]
        [(name, uses)] = Counter(inputs).most_common(1)
        if uses > 1:
            raise ValueError(
                f'two inputs are named "{name}". Give one feature another name, '
                f"like {{name: {name}_2, column: {name}}}."
            )
        for table in {f.table_name for f in self.ids}:
            if len(dims := self.declared_dims(table)) > 1:
                raise ValueError(f'the features of table "{table}" disagree on dim: {sorted(dims)}.')
        for sequence in self.sequence:
            if sequence.target and not self.target_of(sequence):
                raise ValueError(
                    f'the target of "{sequence.name}", "{sequence.target}", is not a categorical feature.'
                )
        return self
