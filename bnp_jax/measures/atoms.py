"""The atoms of a mixed or thinned measure, and the updates common to its truncated and untruncated forms.

Shapes: R regions, T times, K slots. `counts` [T, K] are the draws made from each time's measure. Each time
has an auxiliary u ~ Gamma(its draw count, its total mass), which removes the normalising constant from the
likelihood. An atom's tilt is the sum over times of u times its multiplier.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.nn import log_sigmoid, logsumexp, sigmoid

from bnp_jax.core import backend, draws
from bnp_jax.core.hyperparameters import HyperparameterState
from bnp_jax.core.slice_sampling import sample_slice_step
from bnp_jax.core.targets import is_tuned_for_gpu
from bnp_jax.core.xla_utils import materialize_array
from bnp_jax.distributions.markov import LOG_ZERO
from bnp_jax.distributions.multipliers import FieldPrior, LearnedFieldPrior
from bnp_jax.distributions.random_measures import compute_log_multipliers
from bnp_jax.distributions.thinning import QuadratureGrid, compute_log_laplace_factor

# log u at a time with no draws.
LOG_ZERO_TILT = -200.0


class Atoms(NamedTuple):
    field: Array  # [R, T], log q or logit q
    log_u: Array  # [T]
    log_totals: Array  # [T], each time's total mass
    log_remaining_mass: Array  # [R], each region's mass outside the slots
    log_jumps: Array  # [K]
    region: Array  # [K]
    is_remainder: Array  # [K]
    pattern: Array | None  # [T, K], thinning indicators: true where an atom is present
    is_anchor: Array | None = None  # [K], if the prior `has_anchor` and the measure is truncated

    @property
    def is_unthinned(self) -> Array:
        """A mask [K] of the slots of a thinned measure whose pattern has no effect."""
        return self.is_remainder if self.is_anchor is None else self.is_anchor

    def compute_log_multipliers(self) -> Array:
        """Return the log multiplier [T, K] of each jump at each time."""
        return compute_log_multipliers(
            self.field, self.region, self.pattern, self.is_remainder, self.is_anchor
        )

    def compute_log_tilts(self) -> Array:
        """Return each atom's log tilt [K]."""
        return logsumexp(self.compute_log_multipliers() + self.log_u[:, None], 0)

    def sum_by_region(self, terms: Array) -> Array:
        """Return the sums [R, ...] of `terms` [K, ...] over each region's slots."""
        return backend.sum_segments(terms, self.region, len(self.field))

    def compute_region_log_likelihood(self, counts: Array) -> Array:
        """Return the log probability [K] of each atom's pattern and its draws' times, given its region."""
        log_fractions = self.compute_log_multipliers() + self.log_u[:, None] - self.compute_log_tilts()
        terms = counts * log_fractions
        if self.pattern is not None:
            logit = self.field[self.region].T
            terms += log_sigmoid(jnp.where(self.pattern, logit, -logit))
        return terms.sum(0)

    def enable_all_times(self, condition: Array | bool) -> "Atoms":
        """Return a copy in which, if `condition`, every thinning indicator with q > 0 is true."""
        if self.pattern is None:
            return self
        return self._replace(pattern=self.pattern | (condition & (self.field[self.region].T > -50)))

    def permute_slots(self, order: Any) -> "Atoms":
        """Return a copy whose slot k is the current slot `order[k]`."""
        names = ["log_jumps", "region", "is_remainder", *["is_anchor"] * (self.is_anchor is not None)]
        per_slot = {name: getattr(self, name)[order] for name in names}
        return self._replace(**per_slot, pattern=None if self.pattern is None else self.pattern[:, order])


def init_atoms(prior: FieldPrior, region: Array, is_remainder: Array) -> Atoms:
    """Return atoms with equal jumps, present at every time with q > 0."""
    field, max_components = prior.init_field(), len(region)
    pattern = jnp.zeros((field.shape[1], max_components), bool) if prior.is_thinned else None
    log_jumps, zeros = jnp.full(max_components, -jnp.log(max_components), float), jnp.zeros(field.shape[1])
    atoms = Atoms(
        field, zeros, zeros, jnp.full(len(field), LOG_ZERO, float), log_jumps, region, is_remainder, pattern
    ).enable_all_times(True)
    return atoms._replace(log_totals=logsumexp(log_jumps + atoms.compute_log_multipliers(), 1))


def sample_patterns(key: Array, logit: Array) -> Array:
    """Sample independent Bernoulli thinning indicators with log odds `logit`."""
    return draws.sample_uniform(key, logit.shape) < sigmoid(logit)


def update_time_variables(
    key: Array,
    prior: FieldPrior,
    atoms: Atoms,
    hyperparameters: dict[str, Array],
    counts: Array,
    is_untruncated: bool,
) -> Atoms:
    """Update the per-time variables u, q and the patterns, given the jumps.

    In a thinned measure that `is_untruncated`, the unoccupied atoms are integrated out.
    """
    keys, time_counts = draws.split_key(key, 3), counts.sum(1)
    atoms = atoms._replace(
        log_u=jnp.where(
            time_counts > 0, draws.sample_log_gamma(keys[0], time_counts) - atoms.log_totals, LOG_ZERO_TILT
        )
    )
    if isinstance(prior, LearnedFieldPrior):
        atoms = _update_field(keys[1], prior, atoms, hyperparameters, counts, is_untruncated)
    if not prior.is_thinned:
        return atoms
    # A pattern that has no effect is sampled from its prior.
    exposure = jnp.where(atoms.is_unthinned, 0, _compute_exposure(atoms.log_u[:, None] + atoms.log_jumps))
    is_present = sample_patterns(keys[2], atoms.field[atoms.region].T - exposure)
    return atoms._replace(pattern=is_present | ((counts > 0) & ~atoms.is_unthinned))


def estimate_field_scratch_bytes(prior: FieldPrior, max_components: int) -> int:
    """Estimate the scratch bytes of `update_time_variables`.

    A GPU stores several arrays that cover every slice proposal at half of the times.
    """
    return 256 * prior.shape[1] * max_components if is_tuned_for_gpu() else 0


def _compute_exposure(log_exposure: Array) -> Array:
    return jnp.exp(jnp.minimum(log_exposure, 50.0))


def _update_field(
    key: Array,
    prior: LearnedFieldPrior,
    atoms: Atoms,
    hyperparameters: dict[str, Array],
    counts: Array,
    is_untruncated: bool,
) -> Atoms:
    """Slice-sample the field, for all regions in parallel, with the patterns summed out.

    A CPU updates the times sequentially. A GPU updates the even times in parallel, and then the odd times.
    """
    num_regions, num_times = atoms.field.shape
    to_log_q = log_sigmoid if prior.is_thinned else lambda field: field
    # Masks of the atoms that q scales and of those that it thins. An anchor is in neither.
    is_scaled = (atoms.is_remainder & (atoms.is_anchor is None)) | (not prior.is_thinned)
    is_thinned = ~atoms.is_unthinned & ((counts.sum(0) > 0) | (not is_untruncated))
    is_scaled_member = is_scaled & (atoms.region == jnp.arange(num_regions)[:, None])
    log_scaled_mass = logsumexp(jnp.where(is_scaled_member, atoms.log_jumps, LOG_ZERO), 1)
    if not prior.is_thinned:
        log_scaled_mass = jnp.logaddexp(log_scaled_mass, atoms.log_remaining_mass)
    has_laplace_term = prior.is_thinned and is_untruncated
    grid = QuadratureGrid.from_log_tilts(atoms.log_u)
    scaled_counts = atoms.sum_by_region((counts * is_scaled).T).T

    def compute_slope(log_product: Array, column: Array, log_u: Array) -> Array:
        """Return the slope [R] of the Laplace exponent, which is linear in one time's q.

        `log_product` is the log Laplace product over all times, including that of `column`.
        """
        log_other_factors = log_product - compute_log_laplace_factor(
            column[:, None], grid.compute_exposure(log_u)
        )
        integrand = jnp.exp(log_other_factors) * -jnp.expm1(-grid.compute_exposure(log_u))
        return hyperparameters["mass"] * grid.integrate(integrand, hyperparameters["sigma"])

    def update_column(field: Array, time: Array, slope: Array | None) -> tuple[Array, Array]:
        """Return the new column [R] and log u of one `time`, given the other columns."""
        keys, old, log_u = draws.split_key(draws.fold_in_key(key, time)), field[:, time], atoms.log_u[time]
        compute_log_prior = prior.build_conditional(hyperparameters, field, time)
        expected_counts = _compute_exposure(log_u + log_scaled_mass + to_log_q(old))

        def compute_log_density(step: Array) -> Array:
            log_q_change = to_log_q(old + step) - to_log_q(old)
            log_density = (
                compute_log_prior(old + step)
                + scaled_counts[time] * log_q_change
                - expected_counts * jnp.expm1(log_q_change)
            )
            if prior.is_thinned:
                logit = (old + step)[atoms.region]
                log_factor = compute_log_laplace_factor(logit, _compute_exposure(log_u + atoms.log_jumps))
                log_density += atoms.sum_by_region(
                    jnp.where(is_thinned, jnp.where(counts[time] > 0, log_sigmoid(logit), log_factor), 0)
                )
            return log_density if slope is None else log_density - slope * sigmoid(old + step)

        new = old + sample_slice_step(keys[0], compute_log_density, (num_regions,))
        if prior.is_thinned:
            return new, log_u
        # Multiplying a time's q and dividing its u by the same factor changes only the prior density.
        shift = sample_slice_step(keys[1], lambda step: compute_log_prior(new + step).sum())
        return new + shift, log_u - shift

    def update_one_time(carry: tuple[Array, Any], time: Array) -> tuple[tuple[Array, Any], Array]:
        field, log_product = carry
        old = carry[0][:, time]
        exposure = grid.compute_exposure(atoms.log_u[time])
        slope = compute_slope(log_product, old, atoms.log_u[time]) if has_laplace_term else None
        new, log_u = update_column(field, time, slope)
        if has_laplace_term:
            log_product += compute_log_laplace_factor(new[:, None], exposure) - compute_log_laplace_factor(
                old[:, None], exposure
            )
        return (field.at[:, time].set(new), log_product), log_u

    def compute_exponent(field: Array) -> Array:
        return hyperparameters["mass"] * grid.integrate(
            -jnp.expm1(grid.compute_log_laplace_product(field, atoms.log_u)), hyperparameters["sigma"]
        )

    def update_alternate_times(field: Array, parity: Array) -> tuple[Array, Array]:
        times, slopes = jnp.arange(num_times), None
        is_updated, updated_times = times % 2 == parity, jnp.minimum(times[::2] + parity, num_times - 1)
        if has_laplace_term:
            # The Laplace exponent couples all the times. The slices use its slopes at a field that does not
            # depend on the updated columns, and a Metropolis step for each region corrects the difference.
            reference = jnp.where(is_updated, field[:, jnp.where(times > 0, times - 1, 1) % num_times], field)
            slopes = jax.vmap(compute_slope, (None, 1, 0))(
                grid.compute_log_laplace_product(reference, atoms.log_u),
                reference[:, updated_times],
                atoms.log_u[updated_times],
            )
        columns, log_u = jax.vmap(update_column, (None, 0, 0))(field, updated_times, slopes)
        new = jnp.where(is_updated, columns[times // 2].T, field)
        if slopes is not None:
            log_ratio = (slopes[times // 2].T * (sigmoid(new) - sigmoid(field))).sum(1)
            log_ratio -= compute_exponent(new) - compute_exponent(field)
            is_accepted = materialize_array(
                jnp.log(draws.sample_uniform(key, (num_regions,), parity)) < log_ratio
            )
            new = jnp.where(is_accepted[:, None], new, field)
        return new, log_u

    if is_tuned_for_gpu():
        field, log_u = lax.scan(update_alternate_times, atoms.field, jnp.arange(min(num_times, 2)))
        return atoms._replace(field=field, log_u=log_u.T.ravel()[:num_times])
    log_product = grid.compute_log_laplace_product(atoms.field, atoms.log_u) if has_laplace_term else None
    (field, _), log_u = lax.scan(update_one_time, (atoms.field, log_product), jnp.arange(num_times))
    return atoms._replace(field=field, log_u=log_u)


def update_scales(
    key: Array,
    prior: FieldPrior,
    atoms: Atoms,
    hypers: HyperparameterState,
    compute_log_density: Callable[[dict[str, Array], Array], Array],
) -> tuple[Atoms, HyperparameterState]:
    """Update the hyperparameters and the overall scales of q and u, with the jumps integrated out.

    `compute_log_density(hyperparameters, shift)` returns each region's log density [R], with its tilts
    multiplied by exp(shift) [R]. Updates that condition on the jumps change these scales by a relative amount
    of only 1 / sqrt(number of draws).
    """
    keys, region_shift = draws.split_key(key, 5), jnp.zeros(len(atoms.field))
    for name, subkey in zip(("mass", "sigma"), keys, strict=False):
        hypers = hypers.resample_density(
            subkey,
            name,
            lambda hyperparameters: compute_log_density(hyperparameters, jnp.zeros_like(region_shift)),
        )
    hyperparameters = hypers.values
    if isinstance(prior, LearnedFieldPrior) and not prior.is_thinned:
        region_shift = sample_slice_step(
            keys[2],
            lambda step: (
                compute_log_density(hyperparameters, step)
                + prior.compute_log_density(hyperparameters, atoms.field + step[:, None])
            ),
            region_shift.shape,
        )
    old_log_density = compute_log_density(hyperparameters, region_shift)
    global_shift = sample_slice_step(
        keys[3],
        lambda step: (compute_log_density(hyperparameters, region_shift + step) - old_log_density).sum(),
    )
    log_u = jnp.where(atoms.log_u > LOG_ZERO_TILT / 2, atoms.log_u + global_shift, LOG_ZERO_TILT)
    atoms = atoms._replace(field=atoms.field + region_shift[:, None], log_u=log_u)
    return atoms, prior.update_hyperparameters(keys[4], hypers, atoms.field) if isinstance(
        prior, LearnedFieldPrior
    ) else hypers
