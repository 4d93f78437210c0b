"""Component families: the distribution of an item given its component, and the prior on components."""

from bnp_jax.families.autoregressive import AutoRegressive
from bnp_jax.families.base import Emission, Family
from bnp_jax.families.categorical import Categorical
from bnp_jax.families.custom import Custom
from bnp_jax.families.normal import Normal
from bnp_jax.families.poisson import Poisson

__all__ = ["AutoRegressive", "Categorical", "Custom", "Emission", "Family", "Normal", "Poisson"]
