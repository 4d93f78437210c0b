"""A model's hyperparameters and shared weights as NumPyro sites, from its blocks. Shapes: T times, K slots.

The prior's atoms are not exchangeable: early sticks are longer, and atoms belong to regions. `atom_index` [K]
maps each slot to an atom, so that large components can use the early atoms.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpyro import handlers

from bnp_jax.blocks import stick_breaking
from bnp_jax.blocks.dependent import sample_random_measure
from bnp_jax.core import draws
from bnp_jax.core.hyperparameters import Hyperparameter, get_initial_value, sample_hyperparameters
from bnp_jax.core.record import Record, static_field
from bnp_jax.distributions.generalised_gamma import RegionLayout
from bnp_jax.distributions.markov import LOG_ZERO
from bnp_jax.distributions.multipliers import LOG_ABSENT, FieldPrior, FixedFieldPrior, IndependentFieldPrior
from bnp_jax.infer.sampler import INITIAL_HYPERPARAMETERS
from bnp_jax.measures.atoms import Atoms


class GlobalWeightsModel(Record):
    """Stick-breaking weights, or with a `field` prior a mixed or thinned measure.

    Attributes:
        time, lengths: [G], each group's row index into the weights, and its number of items.
    """

    priors: dict[str, Hyperparameter]
    max_components: int = static_field()
    field: FieldPrior | None
    time: Any
    lengths: Any

    @property
    def is_thinned(self) -> bool:
        return self.field is not None and self.field.is_thinned

    @property
    def is_anchor(self) -> Array | None:
        """A mask [K] by atom index; None if the prior has no anchor."""
        has_anchor = self.field is not None and self.field.has_anchor
        return jnp.arange(self.max_components) == self.max_components - 1 if has_anchor else None

    @property
    def exchange_classes(self) -> np.ndarray:
        """Each slot's class [K], within which it swaps atoms or merges: its region if q is a fixed array."""
        if isinstance(self.field, FixedFieldPrior) and jnp.ndim(self.field.q):
            return RegionLayout.from_sizes(self.max_components, self.field.shape[0]).region
        return np.zeros(self.max_components, np.int32)

    def get_initial_values(self) -> dict[str, Any]:
        """Return site values with the sampler's initial hyperparameters and approximately equal weights."""
        values: dict[str, Any] = {
            name: get_initial_value(prior, INITIAL_HYPERPARAMETERS.get(name, 1.0))
            for name, prior in self.priors.items()
        }
        if self.field is None:
            return values | {
                "sticks": -values["gamma"] * np.log1p(-1 / np.arange(self.max_components, 1, -1))
            }
        num_regions = self.field.shape[0]
        gaps = values["mass"].mean() * min(num_regions / self.max_components, 1) * 2
        values |= {"jumps_gaps": gaps, "jumps_body": 1.5, "jumps_tail": 0.5, "q_noise": 0.0}
        if isinstance(self.field, IndependentFieldPrior):
            values["q"] = get_initial_value(self.field.prior, 0.5)
        return values

    def __call__(
        self, key: Array, atom_index: Array, usage: Array | None
    ) -> tuple[dict[str, Array], Array, Any]:
        """Sample the hyperparameters, the log weights [T, K] and any `Atoms` from NumPyro sites.

        `usage` [T, K] is the number of items in each slot of a thinned measure at each time.
        """
        hyperparameters = sample_hyperparameters(self.priors)
        if self.field is None:
            return (
                hyperparameters,
                stick_breaking("", hyperparameters["gamma"], self.max_components)[None, atom_index],
                None,
            )

        def sample_indicators(site: dict[str, Any]) -> Array | None:
            if site["name"] != "present":
                return None
            assert usage is not None
            atom_usage = jnp.zeros_like(usage).at[:, atom_index].set(usage)
            probability = self.compute_presence_probability(
                site["fn"].base_dist.logits, sites["log_jumps"]["value"], hyperparameters, atom_usage
            )
            return draws.sample_uniform(key, probability.shape) < lax.stop_gradient(probability)

        arguments = {
            name: hyperparameters[name]
            for name in ("mass", "sigma", "q_range", "q_scale")
            if name in hyperparameters
        }
        with handlers.trace() as sites, handlers.substitute(substitute_fn=sample_indicators):
            log_weights = sample_random_measure(self.field, arguments, self.max_components)
        site_values = {name: site["value"] for name, site in sites.items()}
        layout = RegionLayout.from_sizes(self.max_components, self.field.shape[0])
        num_regions, num_times = self.field.shape
        placeholders = jnp.zeros(num_times), jnp.zeros(num_times), jnp.full(num_regions, LOG_ZERO, float)
        slot_fields = site_values["log_jumps"], jnp.asarray(layout.region), jnp.asarray(layout.is_remainder)
        atoms = Atoms(
            site_values["q_field"], *placeholders, *slot_fields, site_values.get("present"), self.is_anchor
        )
        atoms = atoms._replace(
            log_totals=jax.nn.logsumexp(atoms.log_jumps + atoms.compute_log_multipliers(), 1)
        )
        return hyperparameters, log_weights[:, atom_index], atoms.permute_slots(atom_index)

    def compute_presence_probability(
        self, logit: Array, log_jumps: Array, hyperparameters: dict[str, Array], usage: Array
    ) -> Array:
        """Return the probability [T, K] that a thinned atom is present, which is 1 if it has an item.

        Otherwise its odds are the prior odds times the probability that none of that time's draws from the
        measure selects it.
        """
        assert self.field is not None
        alpha = hyperparameters.get("alpha")
        is_remainder = RegionLayout.from_sizes(self.max_components, self.field.shape[0]).is_remainder
        table_counts = self.lengths if alpha is None else alpha * jnp.log1p(self.lengths / alpha)
        num_draws = jax.ops.segment_sum(table_counts, self.time, len(usage))[:, None]
        occupancy, jumps = jnp.minimum(usage, 1), jax.nn.softmax(log_jumps)
        is_unthinned = is_remainder if self.is_anchor is None else self.is_anchor
        masses = jumps * jnp.where(
            is_unthinned, jax.nn.sigmoid(logit) if self.is_anchor is None else 1, occupancy
        )
        other_mass = jnp.maximum(masses.sum(1, keepdims=True) - masses, 1e-20)
        empty_probability = jax.nn.sigmoid(logit - num_draws * jnp.log1p(jumps / other_mass))
        # An indicator follows its prior if it has no effect, or if its q is 0 or 1.
        follows_prior = is_unthinned | (jnp.abs(logit) >= -LOG_ABSENT)
        return jnp.where(
            follows_prior, jax.nn.sigmoid(logit), occupancy + (1 - occupancy) * empty_probability
        )

    def update_usage(self, usage: Array, time: Array, labels: Array, rate: Array) -> Array:
        """Add a batch's `labels` to `usage`. Each time decays by the fraction of its items in the batch."""
        counts = jnp.zeros_like(usage).at[time, labels].add(1, mode="drop")
        num_items = jax.ops.segment_sum(self.lengths, self.time, len(usage))[:, None]
        return (1 - rate * counts.sum(1, keepdims=True) / jnp.maximum(num_items, 1)) * usage + rate * counts

    def compute_atom_index(self, sizes: Array) -> Array:
        """Return each slot's atom index [K], in decreasing order of `sizes` [K] within an exchange class."""
        classes = self.exchange_classes
        order = jnp.lexsort((-sizes, classes)) if classes.any() else jnp.argsort(-sizes)
        return (
            jnp.zeros(self.max_components, jnp.int32)
            .at[order]
            .set(np.argsort(classes, kind="stable").astype(np.int32))
        )
