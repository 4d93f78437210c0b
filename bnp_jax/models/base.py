"""The base class of models: a family, a truncation and named hyperparameters."""

from abc import ABC, abstractmethod
from typing import ClassVar

import numpyro.distributions as dist

from bnp_jax.blocks.dirichlet import MAX_COMPONENTS
from bnp_jax.core.hyperparameters import Hyperparameter
from bnp_jax.core.record import Record, static_field
from bnp_jax.core.validation import validate_count
from bnp_jax.data import Corpus, Data, Groups
from bnp_jax.families import Family


class Model(Record, ABC):
    """An immutable pytree whose call is a NumPyro model, with the assignments marginalised."""

    family: Family
    max_components: int | None = static_field(default=None)
    data_types: ClassVar[tuple[type[Data], ...]] = (Corpus, Groups)

    def __post_init__(self) -> None:
        if not isinstance(self.family, Family):
            raise TypeError(f"family must be an instance such as families.Normal(), got {self.family!r}")
        if self.max_components is not None:
            validate_count("max_components", self.max_components, 1, MAX_COMPONENTS)

    def get_max_components(self, data: Data) -> int:
        """Return the truncation K: `max_components`, or by default 128 for a corpus and 32 otherwise."""
        return int(self.max_components or (128 if isinstance(data, Corpus) else 32))

    def validate_data(self, data: object) -> None:
        """Raise `TypeError` unless `data` is an instance of one of `data_types`."""
        if not isinstance(data, self.data_types):
            expected = " or ".join(
                "a Corpus" if data_type is Corpus else data_type.__name__ for data_type in self.data_types
            )
            raise TypeError(f"{type(self).__name__} takes {expected}, got {type(data).__name__}")

    @abstractmethod
    def get_priors(self, data: Data) -> dict[str, Hyperparameter]:
        """Return the fixed value or prior of every hyperparameter for `data`, including the family's."""

    @abstractmethod
    def __call__(self, data: Data, observed: bool = True) -> None:
        """Run the NumPyro model. With `observed=False`, site "obs" simulates data of the same shape."""


def validate_model(model: object) -> None:
    """Raise `TypeError` unless `model` is a `Model`."""
    if not isinstance(model, Model):
        raise TypeError(f"model must be a bnp_jax model such as HDP(...), got {type(model).__name__}")


def get_concentration_prior(value: Hyperparameter | None, is_sparse: bool = False) -> Hyperparameter:
    """Return `value`, or if None the default prior of a DP concentration: mean 10, or 1 if `is_sparse`."""
    return dist.Gamma(1.0, 1.0 if is_sparse else 0.1) if value is None else value
