"""The defaults of `MNRM` and `TNRM` in format 1."""

from bnp_jax.io.defaults import pin_default
from bnp_jax.io.files import Arrays, Manifest


def pin_distinct_times(manifest: Manifest, arrays: Arrays) -> None:
    """Pin `period="distinct"`: `period=None` never merged time stamps, so each one has its own weights."""
    for kind in ("MNRM", "TNRM"):
        pin_default(manifest, kind, "period", "distinct")


def pin_scaled_remainders(manifest: Manifest, arrays: Arrays) -> None:
    """Pin `remainders="scaled"`: a finite thinned measure multiplied its remainders by q."""
    pin_default(manifest, "TNRM", "remainders", "scaled")
