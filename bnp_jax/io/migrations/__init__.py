"""Upgrading a file's contents to the current format, in memory. The file itself is not changed."""

from collections.abc import Callable

from bnp_jax.io.files import FORMAT_VERSION, Arrays, Manifest
from bnp_jax.io.migrations import (
    dependent_defaults,
    explicit_keys,
    isotropic_prior,
    poisson_prior,
    strided_probes,
)

# The steps from each version to the next, in order. A step modifies the manifest and the arrays in place.
STEPS: dict[int, list[Callable[[Manifest, Arrays], None]]] = {
    1: [
        explicit_keys.restructure_manifest,
        explicit_keys.rename_arrays,
        strided_probes.resample_label_subsamples,
        dependent_defaults.pin_distinct_times,
        dependent_defaults.pin_scaled_remainders,
        poisson_prior.pin_poisson_shape,
        isotropic_prior.pin_isotropic_prior,
    ]
}


def migrate_contents(version: int, manifest: Manifest, arrays: Arrays) -> None:
    """Upgrade `manifest` and `arrays` from format `version` to `FORMAT_VERSION`, in place."""
    for source_version in range(version, FORMAT_VERSION):
        for step in STEPS[source_version]:
            step(manifest, arrays)
