"""Immutable containers for grouped data, validated once on the host."""

from bnp_jax.data.base import Data
from bnp_jax.data.corpus import Corpus
from bnp_jax.data.observations import Groups, Sequences

__all__ = ["Corpus", "Data", "Groups", "Sequences"]
