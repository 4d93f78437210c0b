"""Format 1 predates the default `Poisson` prior that adapts to each channel."""

import numpyro.distributions as dist

from bnp_jax.io.defaults import pin_default
from bnp_jax.io.files import Arrays, Manifest


def pin_poisson_shape(manifest: Manifest, arrays: Arrays) -> None:
    """Make the former default prior on `shape` explicit, which selects the plain gamma prior on rates."""
    pin_default(manifest, "Poisson", "shape", dist.Gamma(2.0, 1.0))
