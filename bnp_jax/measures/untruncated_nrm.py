"""The untruncated mixed or thinned normalized random measure (NRM), conditioned on at most K occupied atoms.

Empty slots are filled in arrival order, as in `dirichlet.SliceDP`. Only the total mass outside the slots is
approximate: after at least 33 more atoms, each region's tail is one gamma variable with the exact mean.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.nn import log_sigmoid, logsumexp, softplus
from jax.scipy.special import gammaln

from bnp_jax.core import draws
from bnp_jax.core.hyperparameters import HyperparameterState
from bnp_jax.core.record import static_field
from bnp_jax.core.special import compute_lgamma_difference
from bnp_jax.distributions.generalised_gamma import (
    RegionLayout,
    compute_laplace_exponent,
    compute_log1p_arrival_time,
)
from bnp_jax.distributions.markov import LOG_ZERO
from bnp_jax.distributions.multipliers import FieldPrior
from bnp_jax.distributions.thinning import QuadratureGrid, compute_log_tail_mass
from bnp_jax.measures.atoms import (
    LOG_ZERO_TILT,
    Atoms,
    estimate_field_scratch_bytes,
    init_atoms,
    sample_patterns,
    update_scales,
    update_time_variables,
)
from bnp_jax.measures.base import Measure, PredictiveWeights, Weights
from bnp_jax.measures.jumps import JumpPrior

_NUM_EXTRA_ATOMS, _MAX_BATCHES, _NUM_REGION_ROUNDS = 32, 100_000, 4


class _ArrivalState(NamedTuple):
    """The state of the loop that samples unoccupied atoms in arrival order."""

    num_batches: Array
    arrival: Array  # of the last atom
    num_excess: Array  # atoms accepted so far, minus the number of empty slots
    log1p_threshold: Array  # log(1 + arrival time) of the first atom without a slot
    log_remaining: Array  # [T], the mass of the atoms without a slot
    atoms: Atoms


class SliceNRM(Measure):
    prior: FieldPrior
    max_components: int = static_field()

    def init_weights(self) -> Weights:
        region = jnp.asarray(RegionLayout.from_sizes(self.max_components, self.prior.shape[0]).region)
        atoms = init_atoms(self.prior, region, jnp.zeros(self.max_components, bool))
        log_weights = atoms.log_jumps + atoms.compute_log_multipliers() - atoms.log_totals[:, None]
        return Weights(log_weights, jnp.full_like(atoms.log_u, LOG_ZERO), jnp.zeros(()), atoms, region >= 0)

    def estimate_scratch_bytes(self) -> int:
        return estimate_field_scratch_bytes(self.prior, self.max_components)

    def compute_trace(self, weights: Weights) -> dict[str, Array]:
        return {"truncated_mass": jnp.exp(weights.log_remaining_weight).mean()}

    def update_weights(
        self, key: Array, weights: Weights, hypers: HyperparameterState, counts: Array
    ) -> tuple[Weights, HyperparameterState]:
        keys, counts = draws.split_key(key, 3), counts.astype(float)
        atoms = update_time_variables(
            keys[0], self.prior, weights.atoms, hypers.values, counts, is_untruncated=True
        )
        atoms, hypers = self._update_collapsed(
            keys[1], atoms.enable_all_times(hypers.is_frozen), hypers, counts
        )
        return self._sample_unoccupied_atoms(keys[2], atoms, hypers.values, counts.sum(0)), hypers

    def build_jump_prior(self, key: Array, weights: Weights, hyperparameters: dict[str, Array]) -> JumpPrior:
        atoms = weights.atoms
        mass = self._get_region_masses(hyperparameters).sum()
        sigma = hyperparameters["sigma"]
        arrival = mass * compute_laplace_exponent(weights.aux_state, sigma)  # aux_state is log(1 + threshold)
        return JumpPrior(atoms.log_jumps, atoms.log_totals, weights.is_active, mass, sigma, arrival)

    def _get_region_masses(self, hyperparameters: dict[str, Array]) -> Array:
        return jnp.broadcast_to(hyperparameters["mass"], self.prior.shape[:1])

    def _compute_log_q(self, atoms: Atoms) -> Array:
        return log_sigmoid(atoms.field) if self.prior.is_thinned else atoms.field

    def _update_collapsed(
        self, key: Array, atoms: Atoms, hypers: HyperparameterState, counts: Array
    ) -> tuple[Atoms, HyperparameterState]:
        """Update regions, scales and hyperparameters, with all jumps and unoccupied atoms integrated out."""
        keys, slot_counts = draws.split_key(key), counts.sum(0)

        def compute_log_evidence(hyperparameters: dict[str, Array], region: Array, log_tilts: Array) -> Array:
            sigma, clipped_counts = hyperparameters["sigma"], jnp.maximum(slot_counts, 1)
            jump_term = (
                compute_lgamma_difference(clipped_counts, 0.0, -sigma)
                - gammaln(1 - sigma)
                - slot_counts * softplus(-log_tilts)
            )
            return jnp.where(
                slot_counts > 0,
                jnp.log(self._get_region_masses(hyperparameters))[region]
                + jump_term
                + sigma * softplus(log_tilts),
                0,
            )

        def compute_slot_log_density(region: Array) -> Array:
            proposed = atoms._replace(region=region)
            return proposed.compute_region_log_likelihood(counts) + compute_log_evidence(
                hypers.values, region, proposed.compute_log_tilts()
            )

        def update_regions(carry: tuple[Array, Array], u: Array) -> tuple[tuple[Array, Array], None]:
            region = (u[0] * len(atoms.field)).astype(jnp.int32) % len(atoms.field)
            log_density = compute_slot_log_density(region)
            is_accepted = jnp.log(u[1]) < log_density - carry[1]
            return (
                jnp.where(is_accepted, region, carry[0]),
                jnp.where(is_accepted, log_density, carry[1]),
            ), None

        uniforms = draws.sample_uniform(keys[0], (_NUM_REGION_ROUNDS, 2, self.max_components))
        initial = atoms.region, compute_slot_log_density(atoms.region)
        (region, _), _ = lax.scan(update_regions, initial, uniforms)
        new_atoms = atoms._replace(region=region)
        log_tilts, grid = new_atoms.compute_log_tilts(), QuadratureGrid.from_log_tilts(atoms.log_u)

        def compute_log_density(hyperparameters: dict[str, Array], shift: Array) -> Array:
            if self.prior.is_thinned:
                exponent = grid.integrate(
                    -jnp.expm1(grid.compute_log_laplace_product(atoms.field, atoms.log_u)),
                    hyperparameters["sigma"],
                    shift,
                )
            else:
                exponent = compute_laplace_exponent(
                    softplus(logsumexp(atoms.field + atoms.log_u, 1) + shift), hyperparameters["sigma"]
                )
            log_evidence = compute_log_evidence(
                hyperparameters, new_atoms.region, log_tilts + shift[new_atoms.region]
            )
            return new_atoms.sum_by_region(log_evidence) - hyperparameters["mass"] * exponent

        return update_scales(keys[1], self.prior, new_atoms, hypers, compute_log_density)

    def _sample_marks(
        self, key: Array, atoms: Atoms, hyperparameters: dict[str, Array], num_atoms: int
    ) -> Atoms:
        """Sample the regions and patterns of `num_atoms` atoms from the prior."""
        keys = draws.split_key(key)
        region = draws.sample_categorical(
            keys[0], jnp.tile(self._get_region_masses(hyperparameters)[:, None], num_atoms)
        )
        pattern = sample_patterns(keys[1], atoms.field[region].T) if self.prior.is_thinned else None
        return atoms._replace(region=region, pattern=pattern, is_remainder=jnp.zeros(num_atoms, bool))

    def _sample_unoccupied_atoms(
        self, key: Array, atoms: Atoms, hyperparameters: dict[str, Array], slot_counts: Array
    ) -> Weights:
        """Sample new atoms for the empty slots, the occupied atoms' jumps, and the remaining mass."""
        keys, sigma, is_empty = draws.split_key(key, 4), hyperparameters["sigma"], slot_counts == 0
        batch_size = self.max_components + _NUM_EXTRA_ATOMS + 1
        regions = jnp.arange(len(atoms.field))[:, None]
        empty_slots, total_mass = jnp.argsort(~is_empty), self._get_region_masses(hyperparameters).sum()

        def sample_atom_batch(carry: _ArrivalState) -> _ArrivalState:
            """Sample the prior's next arrivals, and accept each with its probability of being unoccupied."""
            subkeys, stored = draws.split_key(draws.fold_in_key(keys[0], carry.num_batches), 3), carry.atoms
            u = draws.sample_uniform(subkeys[0], (2, batch_size))
            batch = self._sample_marks(subkeys[1], atoms, hyperparameters, batch_size)
            arrivals = carry.arrival + jnp.cumsum(-jnp.log(u[0]))
            log1p_times = compute_log1p_arrival_time(arrivals, total_mass, sigma)
            log_rate_ratio = softplus(batch.compute_log_tilts() - log1p_times)
            is_accepted = jnp.log(u[1]) < (sigma - 1) * log_rate_ratio
            log_jumps = (
                draws.sample_log_gamma(subkeys[2], jnp.full(batch_size, 1 - sigma))
                - log1p_times
                - log_rate_ratio
            )
            # This is 1 at the first atom without a slot.
            num_excess = carry.num_excess + jnp.cumsum(is_accepted, dtype=jnp.int32)
            slot = jnp.where(
                is_accepted & (num_excess < 1),
                empty_slots[num_excess + is_empty.sum() - 1],
                self.max_components,
            )
            log_excess_jumps = jnp.where(is_accepted & (num_excess >= 1), log_jumps, LOG_ZERO)
            stored = stored._replace(
                log_jumps=stored.log_jumps.at[slot].set(log_jumps, mode="drop"),
                region=stored.region.at[slot].set(batch.region, mode="drop"),
                pattern=None
                if stored.pattern is None
                else stored.pattern.at[:, slot].set(batch.pattern, mode="drop"),
                log_remaining_mass=jnp.logaddexp(
                    stored.log_remaining_mass,
                    logsumexp(jnp.where(batch.region == regions, log_excess_jumps, LOG_ZERO), 1),
                ),
            )
            return _ArrivalState(
                num_batches=carry.num_batches + 1,
                arrival=arrivals[-1],
                num_excess=num_excess[-1],
                log1p_threshold=carry.log1p_threshold
                + jnp.where(is_accepted & (num_excess == 1), log1p_times, 0).sum(),
                log_remaining=jnp.logaddexp(
                    carry.log_remaining, logsumexp(log_excess_jumps + batch.compute_log_multipliers(), 1)
                ),
                atoms=stored,
            )

        log_jumps = draws.sample_log_gamma(keys[1], jnp.maximum(slot_counts, 1) - sigma) - softplus(
            atoms.compute_log_tilts()
        )
        initial = _ArrivalState(
            num_batches=jnp.int32(0),
            arrival=jnp.zeros(()),
            num_excess=-is_empty.sum(dtype=jnp.int32),
            log1p_threshold=jnp.zeros(()),
            log_remaining=jnp.full_like(atoms.log_u, LOG_ZERO),
            atoms=atoms._replace(
                log_jumps=log_jumps, log_remaining_mass=jnp.full_like(atoms.log_remaining_mass, LOG_ZERO)
            ),
        )
        with jax.named_scope("refill"):
            final = lax.while_loop(
                lambda carry: (carry.num_excess <= _NUM_EXTRA_ATOMS) & (carry.num_batches < _MAX_BATCHES),
                sample_atom_batch,
                initial,
            )

        log_q, atoms = self._compute_log_q(atoms), final.atoms
        log1p_time = compute_log1p_arrival_time(final.arrival, total_mass, sigma)
        log_rate = jnp.logaddexp(log1p_time, logsumexp(log_q + atoms.log_u, 1))
        tail_shape = self._get_region_masses(hyperparameters) * jnp.exp(sigma * log_rate) / (1 - sigma)
        log_tail = draws.sample_log_gamma(keys[2], tail_shape) - log_rate + jnp.log1p(-sigma)
        # If the loop reached _MAX_BATCHES, NaN stops the run; a finite value would look like a valid tail.
        log_tail = jnp.where(final.num_excess > _NUM_EXTRA_ATOMS, log_tail, jnp.nan)
        log_share = log_q  # [R, T], of the tail's mass at each time
        if self.prior.is_thinned:  # an unoccupied atom is present with a probability below q
            log_share = compute_log_tail_mass(atoms.field, atoms.log_u, log1p_time, sigma)
            log_share -= (sigma - 1) * log_rate[:, None]
        log_remaining = jnp.logaddexp(final.log_remaining, logsumexp(log_share + log_tail[:, None], 0))
        log_masses = atoms.log_jumps + atoms.compute_log_multipliers()
        log_totals = jnp.logaddexp(logsumexp(log_masses, 1), log_remaining)
        log_threshold = final.log1p_threshold + jnp.log(-jnp.expm1(-final.log1p_threshold))
        has_arrived = (
            jnp.log(-jnp.log(draws.sample_uniform(keys[3], slot_counts.shape)))
            < log_threshold + atoms.log_jumps
        )
        atoms = atoms._replace(
            log_totals=log_totals, log_remaining_mass=jnp.logaddexp(atoms.log_remaining_mass, log_tail)
        )
        return Weights(
            log_masses - log_totals[:, None],
            log_remaining - log_totals,
            final.log1p_threshold,
            atoms,
            has_arrived | is_empty,
        )


class MarginalNRM(SliceNRM):
    """The measure of `SliceNRM` for the marginal sampler, which reads `Weights.predictive`.

    Empty slots have a region and a pattern sampled from the prior, and represent all the unoccupied atoms.
    """

    def init_weights(self) -> Weights:
        weights = super().init_weights()
        return weights._replace(
            predictive=PredictiveWeights(weights.log_weights, jnp.zeros(self.max_components), jnp.zeros(()))
        )

    def update_weights(
        self, key: Array, weights: Weights, hypers: HyperparameterState, counts: Array
    ) -> tuple[Weights, HyperparameterState]:
        keys, counts = draws.split_key(key, 4), counts.astype(float)
        atoms = weights.atoms._replace(log_u=jnp.where(counts.any(1), weights.atoms.log_u, LOG_ZERO_TILT))
        atoms, hypers = self._update_collapsed(keys[0], atoms, hypers, counts)
        hyperparameters, is_empty = hypers.values, ~counts.any(0)
        weights = self._sample_unoccupied_atoms(keys[1], atoms, hyperparameters, counts.sum(0))
        atoms = update_time_variables(
            keys[2], self.prior, weights.atoms, hyperparameters, counts, is_untruncated=True
        )

        marks = self._sample_marks(keys[3], atoms, hyperparameters, self.max_components)
        pattern = (
            None if atoms.pattern is None else jnp.where(is_empty, jnp.asarray(marks.pattern), atoms.pattern)
        )
        atoms = atoms._replace(region=jnp.where(is_empty, marks.region, atoms.region), pattern=pattern)
        log_rates = softplus(atoms.compute_log_tilts())
        log_new = (
            jnp.log(self._get_region_masses(hyperparameters).sum()) + hyperparameters["sigma"] * log_rates
        )
        predictive = PredictiveWeights(
            atoms.compute_log_multipliers() + atoms.log_u[:, None] - log_rates,
            log_new,
            hyperparameters["sigma"],
        )
        return weights._replace(atoms=atoms, predictive=predictive), hypers
