"""The truncated mixed or thinned normalized random measure (NRM) of the NumPyro models.

Atoms are indexed as in `generalised_gamma.RegionLayout`. Given the arrival of a region's last jump, the
earlier atoms are exchangeable, and every jump integrates out in closed form.
"""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.nn import logsumexp, softplus
from jax.scipy.special import gammaln

from bnp_jax.core import draws
from bnp_jax.core.hyperparameters import HyperparameterState
from bnp_jax.core.record import static_field
from bnp_jax.core.slice_sampling import sample_slice_step
from bnp_jax.core.special import (
    MIN_CONCENTRATION,
    compute_expm1_ratio,
    compute_lgamma_difference,
    compute_log1p_ratio,
)
from bnp_jax.distributions.generalised_gamma import (
    RegionLayout,
    compute_jump_parameters,
    compute_log1p_arrival_time,
)
from bnp_jax.distributions.markov import LOG_ZERO
from bnp_jax.distributions.multipliers import FieldPrior
from bnp_jax.measures.atoms import (
    Atoms,
    estimate_field_scratch_bytes,
    init_atoms,
    update_scales,
    update_time_variables,
)
from bnp_jax.measures.base import Measure, Weights
from bnp_jax.measures.jumps import JumpPrior

_NUM_SWAP_ROUNDS = 6


class TruncatedNRMState(NamedTuple):
    """The `Weights.aux_state` of `TruncatedNRM`."""

    atom_index: Array  # [K], each slot's index in the layout
    arrival: Array  # [R], of each region's last jump; zero if the region has only a remainder


class _JumpParameters(NamedTuple):
    """Per slot [K]: the gamma prior of a last jump or a remainder, and the parameters of an earlier jump."""

    is_early: Array
    shape: Array
    log_rate: Array
    log_early_mass: Array  # log(mass / arrival of the last jump)
    log_rate_range: Array  # log((1 + tilt + arrival time of the last jump) / (1 + tilt))


class TruncatedNRM(Measure):
    prior: FieldPrior
    max_components: int = static_field()

    @property
    def _layout(self) -> RegionLayout:
        return RegionLayout.from_sizes(self.max_components, self.prior.shape[0])

    def _apply_layout(self, atoms: Atoms, atom_index: Array) -> Atoms:
        layout = self._layout
        return atoms._replace(
            region=jnp.asarray(layout.region)[atom_index],
            is_remainder=jnp.asarray(layout.is_remainder)[atom_index],
            is_anchor=atom_index == self.max_components - 1 if self.prior.has_anchor else None,
        )

    def init_weights(self) -> Weights:
        layout = self._layout
        aux_state = TruncatedNRMState(
            jnp.arange(self.max_components, dtype=jnp.int32), jnp.asarray(layout.num_jumps, float)
        )
        atoms = init_atoms(self.prior, jnp.asarray(layout.region), jnp.asarray(layout.is_remainder))
        return self.build_weights(self._apply_layout(atoms, aux_state.atom_index), aux_state)

    def build_weights(self, atoms: Atoms, aux_state: TruncatedNRMState) -> Weights:
        log_masses = atoms.log_jumps + atoms.compute_log_multipliers()
        log_totals = logsumexp(log_masses, 1)
        log_remaining = jnp.full_like(log_totals, LOG_ZERO)
        return Weights(
            log_masses - log_totals[:, None],
            log_remaining,
            aux_state,
            atoms=atoms._replace(log_totals=log_totals),
        )

    def estimate_scratch_bytes(self) -> int:
        return estimate_field_scratch_bytes(self.prior, self.max_components)

    def compute_trace(self, weights: Weights) -> dict[str, Array]:
        return {"truncated_mass": (jnp.exp(weights.log_weights) * weights.atoms.is_remainder).sum(1).mean()}

    def update_weights(
        self, key: Array, weights: Weights, hypers: HyperparameterState, counts: Array
    ) -> tuple[Weights, HyperparameterState]:
        keys, counts = draws.split_key(key, 5), counts.astype(float)
        atoms = update_time_variables(
            keys[0], self.prior, weights.atoms, hypers.values, counts, is_untruncated=False
        )
        atoms = atoms.enable_all_times(hypers.is_frozen)
        aux_state = self._swap_atom_indices(keys[1], atoms, weights.aux_state, hypers.values, counts)
        atoms, slot_counts = self._apply_layout(atoms, aux_state.atom_index), counts.sum(0)
        log_tilts = atoms.compute_log_tilts()

        def compute_log_density(
            hyperparameters: dict[str, Array], shift: Array, aux_state: TruncatedNRMState
        ) -> Array:
            return atoms.sum_by_region(
                self._compute_log_evidence(
                    atoms, aux_state, hyperparameters, slot_counts, log_tilts + shift[atoms.region]
                )
            )

        def compute_arrival_log_density(step: Array) -> Array:
            proposed = aux_state._replace(arrival=aux_state.arrival * jnp.exp(step))
            return (
                self._layout.num_jumps * step
                - proposed.arrival
                + compute_log_density(hypers.values, 0 * step, proposed)
            )

        aux_state = aux_state._replace(
            arrival=aux_state.arrival
            * jnp.exp(sample_slice_step(keys[2], compute_arrival_log_density, aux_state.arrival.shape))
        )
        rescaled, hypers = update_scales(
            keys[3], self.prior, atoms, hypers, partial(compute_log_density, aux_state=aux_state)
        )
        log_jumps = self._sample_log_jumps(keys[4], rescaled, aux_state, hypers.values, slot_counts)
        return self.build_weights(rescaled._replace(log_jumps=log_jumps), aux_state), hypers

    def build_jump_prior(self, key: Array, weights: Weights, hyperparameters: dict[str, Array]) -> JumpPrior:
        return self._build_jump_prior(weights.atoms, weights.aux_state, hyperparameters)

    def _build_jump_prior(
        self, atoms: Atoms, aux_state: TruncatedNRMState, hyperparameters: dict[str, Array]
    ) -> JumpPrior:
        atom_index, arrival = aux_state
        return JumpPrior(
            atoms.log_jumps,
            atoms.log_totals,
            is_movable=True,
            mass=jnp.broadcast_to(hyperparameters["mass"], arrival.shape)[atoms.region],
            sigma=hyperparameters["sigma"],
            arrival=arrival[atoms.region],
            is_early=~(atoms.is_remainder | jnp.asarray(self._layout.is_last_jump)[atom_index]),
            is_remainder=atoms.is_remainder,
        )

    def _compute_jump_parameters(
        self, atoms: Atoms, aux_state: TruncatedNRMState, hyperparameters: dict[str, Array], log_tilts: Array
    ) -> _JumpParameters:
        *_, mass, _, arrival, is_early, _ = self._build_jump_prior(atoms, aux_state, hyperparameters)
        log1p_time = jnp.maximum(
            compute_log1p_arrival_time(arrival, mass, hyperparameters["sigma"]), MIN_CONCENTRATION
        )
        log_rate_range = softplus(log1p_time + jnp.log(-jnp.expm1(-log1p_time)) - softplus(log_tilts))
        gamma_parameters = compute_jump_parameters(
            arrival, atoms.is_remainder, mass, hyperparameters["sigma"]
        )
        return _JumpParameters(
            is_early,
            *gamma_parameters,
            jnp.log(mass / jnp.maximum(arrival, 1e-20)),
            jnp.maximum(log_rate_range, MIN_CONCENTRATION),
        )

    def _compute_log_evidence(
        self,
        atoms: Atoms,
        aux_state: TruncatedNRMState,
        hyperparameters: dict[str, Array],
        slot_counts: Array,
        log_tilts: Array,
    ) -> Array:
        """Return log(E[(tilt w) ** n exp(-tilt w)] / n!) [K] for n = `slot_counts`, over each jump w."""
        params = self._compute_jump_parameters(atoms, aux_state, hyperparameters, log_tilts)
        sigma = hyperparameters["sigma"]
        shape = jnp.where(params.is_early, 1 - sigma, params.shape)
        log_scaled_tilts = log_tilts - jnp.where(params.is_early, 0, params.log_rate)
        common_term = (
            compute_lgamma_difference(slot_counts, 1.0, shape)
            - gammaln(shape)
            - slot_counts * softplus(-log_scaled_tilts)
        )
        arrival_term = params.log_early_mass + jnp.log(
            params.log_rate_range * compute_expm1_ratio((sigma - slot_counts) * params.log_rate_range)
        )
        return common_term + jnp.where(
            params.is_early,
            arrival_term + sigma * softplus(log_scaled_tilts),
            -shape * softplus(log_scaled_tilts),
        )

    def _swap_atom_indices(
        self,
        key: Array,
        atoms: Atoms,
        aux_state: TruncatedNRMState,
        hyperparameters: dict[str, Array],
        counts: Array,
    ) -> TruncatedNRMState:
        """Apply Metropolis swaps of `atom_index` to disjoint pairs of slots, so atoms can change region."""

        def compute_log_density(atom_index: Array) -> Array:
            new_atoms = self._apply_layout(atoms, atom_index)
            new_state = aux_state._replace(atom_index=atom_index)
            return new_atoms.compute_region_log_likelihood(counts) + self._compute_log_evidence(
                new_atoms, new_state, hyperparameters, counts.sum(0), new_atoms.compute_log_tilts()
            )

        def swap_pairs(carry: tuple[Array, Array], u: Array) -> tuple[tuple[Array, Array], None]:
            atom_index, log_density = carry
            slots = jnp.arange(self.max_components)
            partner = ((u[-1] * self.max_components).astype(jnp.int32) - slots) % self.max_components
            new_log_density = compute_log_density(atom_index[partner])
            log_ratio = new_log_density - log_density
            is_accepted = jnp.log(u[jnp.minimum(slots, partner)]) < log_ratio + log_ratio[partner]
            return (
                jnp.where(is_accepted, atom_index[partner], atom_index),
                jnp.where(is_accepted, new_log_density, log_density),
            ), None

        uniforms = draws.sample_uniform(key, (_NUM_SWAP_ROUNDS, self.max_components + 1))
        return aux_state._replace(
            atom_index=lax.scan(
                swap_pairs, (aux_state.atom_index, compute_log_density(aux_state.atom_index)), uniforms
            )[0][0]
        )

    def _sample_log_jumps(
        self,
        key: Array,
        atoms: Atoms,
        aux_state: TruncatedNRMState,
        hyperparameters: dict[str, Array],
        slot_counts: Array,
    ) -> Array:
        keys, log_tilts, sigma = draws.split_key(key), atoms.compute_log_tilts(), hyperparameters["sigma"]
        params = self._compute_jump_parameters(atoms, aux_state, hyperparameters, log_tilts)
        # An early atom's arrival time adds an exponential, truncated at `log_rate_range`, to its log rate.
        decay = (sigma - slot_counts) * params.log_rate_range
        u = draws.sample_uniform(keys[0], slot_counts.shape)
        log_rate_offset = (
            u * params.log_rate_range * compute_expm1_ratio(decay) * compute_log1p_ratio(u * jnp.expm1(decay))
        )
        log_rate = jnp.where(
            params.is_early, softplus(log_tilts) + log_rate_offset, jnp.logaddexp(params.log_rate, log_tilts)
        )
        return draws.sample_log_gamma(keys[1], slot_counts + params.shape) - log_rate
