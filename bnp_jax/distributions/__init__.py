"""Probability on plain arrays: log-space priors, random measures and Markov chains."""

from bnp_jax.distributions.constructions import dish_sticks, franchise, restaurant, sticks, table_sticks
from bnp_jax.distributions.random_measures import GeneralisedGamma, Mixed, Thinned
from bnp_jax.distributions.truncation import expected_components, expected_occupied, truncation_for

__all__ = [
    "GeneralisedGamma",
    "Mixed",
    "Thinned",
    "dish_sticks",
    "expected_components",
    "expected_occupied",
    "franchise",
    "restaurant",
    "sticks",
    "table_sticks",
    "truncation_for",
]
