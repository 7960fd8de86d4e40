"""How a spec's id features are grouped into the tensors that the dense model takes."""

from dataclasses import dataclass
from itertools import groupby

from starloom.spec.features import IdFeature, MultiValuedFeature, SequenceFeature
from starloom.spec.job import Spec

NUMBERS, VECTORS = "numbers", "vectors"
#: The groups of a checkpoint that every layer holds whole.
DENSE, OPTIMIZER, SCALER = "dense", "optimizer", "scaler"


@dataclass(frozen=True)
class Group:
    """Ids that are embedded into one tensor.

    All single ids of one dim form a group, so that a model with 200 features takes one tensor and
    not 200. A multi-valued or sequence feature is a group of its own.
    """

    name: str
    dim: int
    features: tuple[IdFeature, ...]

    @property
    def bag(self) -> MultiValuedFeature | None:
        return first if isinstance(first := self.features[0], MultiValuedFeature) else None

    @property
    def sequence(self) -> SequenceFeature | None:
        return first if isinstance(first := self.features[0], SequenceFeature) else None

    @property
    def shape(self) -> tuple[int, int]:
        """Of one row's tensor."""
        return self.sequence.max_length if self.sequence else len(self.features), self.dim

    @property
    def mask_name(self) -> str:
        return f"{self.name}_mask"

    @property
    def weights_name(self) -> str:
        return f"{self.name}_weights"


def groups_of(spec: Spec) -> list[Group]:
    singles = groupby(sorted(spec.features.categorical, key=spec.dim_of), key=spec.dim_of)
    return [Group(f"ids_{dim}", dim, tuple(features)) for dim, features in singles] + [
        Group(f"list_{i}", spec.dim_of(feature), (feature,)) for i, feature in enumerate(spec.features.lists)
    ]


def dims_of(spec: Spec) -> list[int]:
    """All tables of one dim are stored as one, so these name the stored tables."""
    return sorted({spec.dim_of(feature) for feature in spec.features.ids})
