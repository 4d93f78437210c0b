"""The eight topic models of Chen, Rao, Buntine and Teh (2013), as settings of HDP, MNRM and TNRM.

Each takes a family, and forwards other keyword arguments to the model. They keep the paper's independent
priors on q. Its document layer is an NGG; all but `hngg` use the faster DP unless passed `layer="ngg"`.
"""

from functools import partial
from typing import Any

import numpy as np
import numpyro.distributions as dist

from bnp_jax.families import Family
from bnp_jax.models import HDP, MNRM, TNRM

__all__ = ["hdp", "hmngg", "hmngp", "hngg", "hsngg", "htngg", "mngg", "tngg"]


def hngg(family: Family, **settings: Any) -> MNRM:
    """Return an NGG over an NGG, with time ignored."""
    return partial(MNRM, num_regions=1, q=1.0, period="all", layer="ngg")(family, **settings)


def mngg(family: Family, **settings: Any) -> MNRM:
    """Return mixed NGGs, with one time per document."""
    return partial(MNRM, num_regions=20, period="group", layer="flat")(family, **settings)


def tngg(family: Family, **settings: Any) -> TNRM:
    """Return thinned NGGs, with one time per document."""
    return partial(TNRM, num_regions=20, period="group", layer="flat")(family, **settings)


def hsngg(family: Family, num_times: int, **settings: Any) -> MNRM:
    """Return mixed NGGs with one region per time, shared with the two adjacent times."""
    return MNRM(family, q=np.tri(num_times, k=1) - np.tri(num_times, k=-2), **settings)


def hmngg(family: Family, **settings: Any) -> MNRM:
    """Return mixed NGGs over time, with a document layer."""
    return partial(MNRM, q=dist.Gamma(0.1, 0.1))(family, **settings)


def htngg(family: Family, **settings: Any) -> TNRM:
    """Return thinned NGGs over time, with a document layer."""
    return partial(TNRM, q=dist.Beta(0.5, 0.5))(family, **settings)


def hmngp(family: Family, **settings: Any) -> MNRM:
    """Return mixed gamma processes over time, with a document layer."""
    return hmngg(family, sigma=0.0, **settings)


def hdp(family: Family, **settings: Any) -> HDP:
    """Return a DP over a DP, with time ignored."""
    return HDP(family, **settings)
