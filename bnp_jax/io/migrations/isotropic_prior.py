"""In format 1, the Gaussian families had only the isotropic prior, which a given `spread` now selects."""

import numpyro.distributions as dist

from bnp_jax.io.defaults import pin_default
from bnp_jax.io.files import Arrays, Manifest


def pin_isotropic_prior(manifest: Manifest, arrays: Arrays) -> None:
    """Pin the default `spread` to its format 1 prior."""
    for kind in ("Normal", "AutoRegressive"):
        pin_default(manifest, kind, "spread", dist.LogUniform(1e-6, 1.0))
