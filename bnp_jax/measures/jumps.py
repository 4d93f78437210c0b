"""Split and merge proposals for the jumps of a pair of slots, for every top-level measure.

Each measure is the set of atoms that arrived before a threshold time. Given the threshold, their jumps are
independent, with the distributions of `generalised_gamma`, so the prior contributes a ratio of densities to a
move. A split overwrites the small jump of an empty slot; a merge samples that jump from its prior.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.nn import log_sigmoid, logsumexp
from jax.scipy.special import gammaln

from bnp_jax.core import draws
from bnp_jax.core.special import MIN_CONCENTRATION
from bnp_jax.distributions.generalised_gamma import compute_jump_parameters, compute_log1p_arrival_time

# A thinned atom's split proposal is an equal mixture of two. In each, this is the probability that a time at
# which the atom is present goes only to the first slot, and also that it goes only to the second.
_EXCLUSIVE_PROBABILITIES = (1e-3, 1 / 3)


class JumpPrior(NamedTuple):
    """Each slot's jump and its prior. Every field after the first two is [K], or a scalar for all slots."""

    log_jumps: Array  # [K]
    log_totals: Array  # [T], the total masses, which normalise jumps to weights
    is_movable: Any
    mass: Any
    sigma: Any
    arrival: Any  # the threshold, as an arrival of the unit Poisson process
    is_early: Any = True  # arrived before the threshold, not at it
    is_remainder: Any = False

    def select_slots(self, slots: Array) -> "JumpPrior":
        """Return the prior of `slots` only."""
        per_slot = (jnp.broadcast_to(field, self.log_jumps.shape)[slots] for field in self[2:])
        return JumpPrior(self.log_jumps[slots], self.log_totals, *per_slot)

    def compute_log_exposure(self, log_jumps: Array) -> Array:
        """Return log(threshold time * jump)."""
        log1p_time = jnp.maximum(
            compute_log1p_arrival_time(self.arrival, self.mass, self.sigma), MIN_CONCENTRATION
        )
        return log1p_time + jnp.log(-jnp.expm1(-log1p_time)) + log_jumps

    def compute_log_density(self, log_jumps: Array) -> Array:
        """Return the prior log density of each of `log_jumps`, on the log scale."""
        log_exposure = self.compute_log_exposure(log_jumps)
        log_arrived = jnp.where(log_exposure < -15, log_exposure, jnp.log(-jnp.expm1(-jnp.exp(log_exposure))))
        log_early = (
            jnp.log(self.mass / jnp.maximum(self.arrival, 1e-20)) - self.sigma * log_jumps + log_arrived
        )
        shape, log_rate = compute_jump_parameters(self.arrival, self.is_remainder, self.mass, self.sigma)
        log_scaled = log_jumps + jnp.where(self.is_early, 0, log_rate)
        return jnp.where(self.is_early, log_early, shape * log_scaled) - jnp.exp(log_scaled) - gammaln(shape)

    def sample_log_jumps(self, key: Array) -> Array:
        """Sample log jumps from the prior."""
        keys = draws.split_key(key)
        arrival = self.arrival * jnp.where(
            self.is_early, draws.sample_uniform(keys[0], self.arrival.shape), 1
        )
        shape, log_rate = compute_jump_parameters(arrival, self.is_remainder, self.mass, self.sigma)
        return draws.sample_log_gamma(keys[1], shape) - log_rate


class FractionProposal(NamedTuple):
    """A logistic proposal for the logit of a split's mass fraction. The default slightly favours 0 and 1."""

    loc: Any = 0.0
    scale: Any = 1.5


class JumpProposal(NamedTuple):
    """Proposed values for one pair of slots, or with a leading axis for several disjoint pairs."""

    log_jumps: Array  # [2]
    pattern: Array | None  # [2, T], for a thinned measure
    log_ratio: Array  # log(prior / proposal) in the split state, minus that in the merged state


def propose_jumps(
    key: Array,
    prior: JumpPrior,
    atoms: Any,
    pair: Array,
    is_split: Array,
    fraction_proposal: FractionProposal,
) -> JumpProposal:
    """Propose to split the jump of slot `pair[0]` into `pair` if `is_split`, or else to merge into it."""
    keys, prior = draws.split_key(key, 3), prior.select_slots(pair)
    # The fraction is of a jump's mass over all times, whose multiplier differs between mixed regions.
    is_mixed = atoms is not None and atoms.pattern is None
    log_scales = logsumexp(atoms.field[atoms.region[pair]], 1) if is_mixed else jnp.zeros(2)
    log_masses, u = prior.log_jumps + log_scales, draws.sample_uniform(keys[0])
    log_odds = jnp.where(
        is_split,
        fraction_proposal.loc + fraction_proposal.scale * (jnp.log(u) - jnp.log1p(-u)),
        log_masses[0] - log_masses[1],
    )
    log_total = jnp.where(is_split, log_masses[0], logsumexp(log_masses))
    split = log_total + log_sigmoid(jnp.stack([log_odds, -log_odds])) - log_scales
    merged = jnp.stack([log_total - log_scales[0], prior.sample_log_jumps(keys[1])[1]])
    standardised = (log_odds - fraction_proposal.loc) / fraction_proposal.scale
    log_proposal = log_sigmoid(standardised) + log_sigmoid(-standardised) - jnp.log(fraction_proposal.scale)
    log_ratio = prior.compute_log_density(split).sum() - prior.compute_log_density(merged)[0] - log_proposal

    log_jumps = jnp.where(is_split, split, merged)
    if atoms is None or atoms.pattern is None:
        return JumpProposal(log_jumps, None, log_ratio)
    logit = atoms.field[atoms.region[pair]].T
    pattern, pattern_log_ratio = _propose_patterns(keys[2], atoms.pattern[:, pair], logit, is_split)
    return JumpProposal(log_jumps, pattern.T, log_ratio + pattern_log_ratio)


def apply_jumps(weights: Any, prior: JumpPrior, pairs: Array, proposal: JumpProposal) -> Any:
    """Return `weights` with `proposal` applied to the slots `pairs` [..., 2]. Slot index K is ignored."""
    # XLA fuses a mask and a gather with later operations, whereas a scatter needs a separate kernel.
    matches = pairs.reshape(-1, 1) == jnp.arange(len(prior.log_jumps))
    is_replaced, position = matches.any(0), matches.argmax(0)
    log_jumps = proposal.log_jumps.ravel()[position]
    atoms, log_masses = weights.atoms, log_jumps
    if atoms is not None:
        atoms = atoms._replace(log_jumps=jnp.where(is_replaced, log_jumps, atoms.log_jumps))
        if proposal.pattern is not None:
            pattern = proposal.pattern.reshape(pairs.size, -1)[position].T
            atoms = atoms._replace(pattern=jnp.where(is_replaced, pattern, atoms.pattern))
        log_masses += atoms.compute_log_multipliers()

    log_weights = jnp.where(is_replaced, log_masses - prior.log_totals[:, None], weights.log_weights)
    log_normaliser = jnp.logaddexp(logsumexp(log_weights, 1), weights.log_remaining_weight)
    return weights._replace(
        log_weights=log_weights - log_normaliser[:, None],
        log_remaining_weight=weights.log_remaining_weight - log_normaliser,
        atoms=None if atoms is None else atoms._replace(log_totals=atoms.log_totals + log_normaliser),
    )


def _propose_patterns(key: Array, pattern: Array, logit: Array, is_split: Array) -> tuple[Array, Array]:
    """Return a pair's proposed thinning indicators [T, 2] and their log ratio. A merge takes their union."""
    u, probabilities = draws.sample_uniform(key, (3, len(pattern))), jnp.array(_EXCLUSIVE_PROBABILITIES)
    probability = jnp.where(u[0, 0] < 0.5, probabilities[0], probabilities[1])
    union = pattern[:, 0] | (pattern[:, 1] & ~is_split)
    split = jnp.where(
        is_split, union[:, None] & jnp.stack([u[1] > probability, u[1] < 1 - probability], 1), pattern
    )
    merged = jnp.stack([union, jnp.log(u[2]) < log_sigmoid(logit[:, 1])], 1)

    def compute_log_prior(pattern: Array) -> Array:
        return log_sigmoid(jnp.where(pattern, logit, -logit)).sum(0)

    num_shared = split.all(1).sum()
    log_proposal = logsumexp(
        num_shared * jnp.log1p(-2 * probabilities) + (union.sum() - num_shared) * jnp.log(probabilities),
        b=0.5,
    )
    log_ratio = compute_log_prior(split).sum() - compute_log_prior(merged)[0] - log_proposal
    return jnp.where(is_split, split, merged), log_ratio
