"""One pure step: sample the guide and a batch's labels, update the guide and statistics, try one merge."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from bnp_jax.core import draws
from bnp_jax.core.record import Record, static_field
from bnp_jax.core.special import MIN_CONCENTRATION
from bnp_jax.infer.running.draw_storage import Parameters, get_label_dtype
from bnp_jax.infer.variational import guide
from bnp_jax.infer.variational.batches import Batches
from bnp_jax.infer.variational.components import ComponentGuide, ComponentSample
from bnp_jax.infer.variational.counts import compute_odds, merge_counts, update_moving_average
from bnp_jax.infer.variational.global_weights import GlobalWeightsModel

# The loss in the ELBO that a merge may cause, per item of the smaller slot. A merge is evaluated before the
# other slots adapt, so without this tolerance the fragments of a large cluster would never merge.
_MERGE_TOLERANCE = 0.02


class StepConfig(NamedTuple):
    """The inputs of one step. They are traced values, so that one compiled program serves every phase."""

    step_index: Any
    batch_index: Any
    averaging_rate: Any = 0.0  # of the running statistics
    learning_rate_scale: Any = 0.0  # multiplies the optimizer's update
    uses_initial_labels: Any = False
    is_frozen: Any = False  # whether hyperparameters are frozen, and every thinned atom is present
    allows_merges: Any = False  # whether slots merge and swap atoms
    num_label_sets: Any = 1  # to sample


class VariationalState(NamedTuple):
    guide: Array  # [2, D]
    optimizer_state: Any
    atom_index: Array  # [K]
    is_closed: Array  # [K], true for the source slots of merges, which would otherwise refill
    sizes: Array  # [K]; this and the later fields are moving averages, scaled to the full data
    # [K, 2, K], for the items of slot k and another slot l: the ELBO's cost of distinguishing k from l, and
    # the gain in the items' log likelihood under l.
    overlap: Array
    statistics: Any
    transition_counts: Any
    usage: Array | None


class StepInfo(NamedTuple):
    parameters: Parameters
    labels: Array  # [max_label_sets, n]
    log_likelihood: Array  # the sum over the batch's items of their log predictive density
    is_finite: Array


class VariationalProblem(Record):
    """A model and its data as arrays."""

    weights_model: GlobalWeightsModel
    component_guide: ComponentGuide
    batches: Batches
    initial_labels: Any  # [N]
    key: Any
    optimizer: optax.GradientTransformation = static_field()
    max_label_sets: int = static_field()  # the upper limit on `StepConfig.num_label_sets`

    def _run_model(self, key: Array, atom_index: Array, usage: Array | None) -> tuple[Any, ...]:
        hyperparameters, log_weights, atoms = self.weights_model(key, atom_index, usage)
        return hyperparameters, log_weights, atoms, self.component_guide.sample_sites(hyperparameters)

    def init_state(self) -> tuple[VariationalState, guide.InitialGuide]:
        max_components, field = self.weights_model.max_components, self.weights_model.field
        atom_index = jnp.arange(max_components, dtype=jnp.int32)
        usage = (
            jnp.zeros((field.shape[1], max_components)) if field is not None and field.is_thinned else None
        )
        initial = guide.init_guide(
            self.key,
            lambda: self._run_model(self.key, atom_index, usage),
            self.weights_model.get_initial_values(),
            self.weights_model.priors,
        )
        averages = (
            jnp.zeros(max_components),
            jnp.zeros((max_components, 2, max_components)),
            self.component_guide.init_statistics(),
        )
        state = VariationalState(
            initial.guide,
            self.optimizer.init(initial.guide),
            atom_index,
            jnp.zeros(max_components, bool),
            *averages,
            self.batches.init_transition_counts(max_components),
            usage,
        )
        return state, initial

    def run_step(
        self, initial: guide.InitialGuide, state: VariationalState, config: StepConfig
    ) -> tuple[VariationalState, StepInfo]:
        keys = draws.split_key(jax.random.fold_in(self.key, config.step_index), 9)
        batch = self.batches.get_batch(config.batch_index)
        component_guide = self.component_guide
        max_components = self.weights_model.max_components
        usage = None if state.usage is None else jnp.where(config.is_frozen, 1, state.usage)

        def compute_loss(guide_parameters: Array) -> tuple[Array, Any]:
            outputs, log_ratio = guide.sample_guide(
                keys[0], lambda: self._run_model(keys[1], state.atom_index, usage), guide_parameters
            )
            hyperparameters, log_weights, atoms, sites = lax.stop_gradient(outputs)
            sample = component_guide.sample_components(
                keys[2], state.statistics, hyperparameters, sites, batch.index, state.is_closed
            )
            weights = jnp.exp(log_weights)
            posterior = batch.compute_local_posterior(
                sample.likelihood, weights, hyperparameters, state.transition_counts
            )
            label_sets = lax.fori_loop(
                0,
                config.num_label_sets,
                lambda index, label_sets: label_sets.at[index].set(
                    posterior.sample_labels(draws.fold_in_key(keys[3], index))
                ),
                jnp.zeros((self.max_label_sets, len(batch.index)), jnp.int32),
            )
            labels = jnp.where(config.uses_initial_labels, self.initial_labels[batch.index], label_sets[0])
            masked_labels = jnp.where(batch.mask, labels, max_components)
            # The labels are sampled given the weights, so by Fisher's identity they can be held fixed.
            elbo = log_ratio + batch.compute_surrogate(
                labels, outputs[1], outputs[0], state.transition_counts
            )
            elbo += component_guide.compute_surrogate(
                state.statistics, outputs[0], outputs[3], batch.index, masked_labels, batch.num_batches
            )
            transitions = batch.sample_transitions(keys[4], weights, hyperparameters, state.transition_counts)
            info = StepInfo(
                Parameters(sample.components, weights, sample.hyperparameters, transitions, atoms),  # type: ignore[arg-type]
                label_sets.astype(get_label_dtype(max_components)),
                jnp.where(batch.mask, jnp.log(posterior.evidence) + sample.log_scale, 0).sum(),
                jnp.bool_(True),
            )
            return -elbo, (info, sample, labels, masked_labels, posterior.compute_joint(labels))

        gradient, (info, sample, labels, masked_labels, joint) = jax.grad(compute_loss, has_aux=True)(
            state.guide
        )
        updates, optimizer_state = self.optimizer.update(gradient, state.optimizer_state, state.guide)
        new_guide = state.guide + jnp.where(
            config.is_frozen & initial.is_hyperparameter,
            0,
            config.learning_rate_scale * initial.update_scale * updates,
        )

        weights = info.parameters.weights
        merge_ratio = (1 + batch.compute_prior_odds(labels, weights, sample.hyperparameters)) / (
            1 + compute_odds(joint, labels)
        )
        terms = (
            jnp.ones(len(labels)),
            jnp.log(merge_ratio),
            jnp.log(jnp.maximum(compute_odds(sample.likelihood, labels), MIN_CONCENTRATION)),
        )
        batch_sizes, *batch_overlap = (
            jax.ops.segment_sum(term, masked_labels, max_components) for term in terms
        )
        sizes = update_moving_average(state.sizes, batch_sizes, config.averaging_rate, batch.num_batches)
        overlap = update_moving_average(
            state.overlap,
            jnp.where(config.uses_initial_labels, 0, jnp.stack(batch_overlap, 1)),
            config.averaging_rate,
            batch.num_batches,
        )
        joint = jnp.where(config.uses_initial_labels, labels[:, None] == jnp.arange(max_components), joint)
        responsibilities = joint / joint.sum(1, keepdims=True)
        statistics = component_guide.update_shared(keys[8], state.statistics, sample, config.is_frozen)
        statistics = component_guide.update_statistics(
            keys[5],
            statistics,
            sample,
            batch.index,
            masked_labels,
            responsibilities,
            config.averaging_rate,
            batch.num_batches,
        )

        pair, gain = self._propose_merge(keys[6], config.step_index, sizes, overlap, statistics, sample)
        transition_counts = batch.update_transition_counts(
            state.transition_counts, labels, config.averaging_rate
        )
        gain += batch.compute_merge_gain(keys[7], weights, sample.hyperparameters, transition_counts, pair)
        is_merged = (config.allows_merges & ~config.is_frozen & (gain > 0)).astype(float)
        sizes = merge_counts(sizes, pair, is_merged)
        # A merge resets the pair's entries of `overlap[:, 0]`, which biases against their next merge.
        is_unchanged = 1 - is_merged * (jnp.arange(max_components)[:, None] == pair).any(1)
        overlap = overlap.at[:, 0].multiply(is_unchanged * is_unchanged[:, None])
        if state.usage is not None:
            usage = merge_counts(
                self.weights_model.update_usage(
                    state.usage, batch.time, masked_labels, config.averaging_rate > 0
                ),
                pair,
                is_merged,
                1,
            )
        state = VariationalState(
            new_guide,
            optimizer_state,
            jnp.where(config.allows_merges, self.weights_model.compute_atom_index(sizes), state.atom_index),
            state.is_closed.at[pair[0]].max(is_merged > 0),
            sizes,
            merge_counts(overlap, pair, is_merged),
            component_guide.merge_statistics(statistics, pair, is_merged),
            None
            if transition_counts is None
            else merge_counts(merge_counts(transition_counts, pair, is_merged), pair, is_merged, 1),
            usage,
        )
        return state, info._replace(
            is_finite=jnp.isfinite(new_guide).all() & jnp.isfinite(info.log_likelihood)
        )

    def _propose_merge(
        self,
        key: Array,
        step_index: Array,
        sizes: Array,
        overlap: Array,
        statistics: Any,
        sample: ComponentSample,
    ) -> tuple[Array, Array]:
        """Return a pair of slots [2] and the gain in the ELBO if they merge.

        The source cycles through the occupied slots with `step_index`. The target fits its items best.
        """
        is_occupied, classes = sizes > 0.5, jnp.asarray(self.weights_model.exchange_classes)
        source = jnp.argmax(is_occupied.cumsum() > step_index % jnp.maximum(is_occupied.sum(), 1))
        is_allowed = is_occupied & (classes == classes[source]) & (jnp.arange(len(sizes)) != source)
        target = jnp.where(is_allowed, overlap[source, 1], -jnp.inf).argmax()
        pair = jnp.stack([source, target])
        gain = self.component_guide.compute_merge_gain(
            key, statistics, sample.hyperparameters, pair, overlap[source, 1, target], sizes[source]
        )
        gain += overlap[source, 0, target] + overlap[target, 0, source]
        gain += _MERGE_TOLERANCE * sizes[pair].min()
        return pair, jnp.where(is_allowed[target], gain, -jnp.inf)
