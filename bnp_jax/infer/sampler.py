"""One pure sweep for every model: table counts, then the top-level measure, then components and labels."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bnp_jax.assignments.base import AssignmentSampler, AssignmentState, Partition
from bnp_jax.assignments.initial_labels import move_to_allowed_slots
from bnp_jax.core import backend, draws
from bnp_jax.core.hyperparameters import Hyperparameter, HyperparameterState, get_initial_value, is_learned
from bnp_jax.core.record import Record, static_field
from bnp_jax.core.xla_utils import apply_if
from bnp_jax.distributions.multipliers import LOG_ABSENT
from bnp_jax.infer.moves.base import SplitMerge
from bnp_jax.measures.base import Measure, Weights

# Initial values of learned hyperparameters, if within their priors' support. The default is 1.
INITIAL_HYPERPARAMETERS = {"alpha": 20.0, "gamma": 10.0, "kappa": 20.0, "concentration": 0.05, "spread": 0.1}
INITIAL_HYPERPARAMETERS |= {"sigma": 0.05, "group_sigma": 0.05, "q_range": 5.0}
# They are frozen for this many sweeps: fitted to the arbitrary initial labels, they would favour them.
NUM_FROZEN_SWEEPS = 10
# A component is sizeable if it contains more than this fraction of the items.
SIZEABLE_FRACTION = 0.01


class State(NamedTuple):
    """The complete state of one chain between sweeps. NumPyro reads `z` and `rng_key` by name."""

    z: dict[str, Array]  # the trace: scalars that are invariant to permutations of the components
    hyperparameters: dict[str, Array]  # fixed and learned
    weights: Weights
    assignments: AssignmentState
    rng_key: Array
    sweep_count: Array  # sweeps completed


class Snapshot(NamedTuple):
    """A `State` as plain arrays that can be stored on the host, saved, and restored on any device."""

    hyperparameters: dict[str, Any]
    weights: Weights
    assignments: AssignmentState  # with labels [N] in data order
    key: Any  # uint32 [2]
    sweep_count: Any


class Sampler(Record):
    """A model and its data as arrays. Its methods are pure: the caller applies jit and vmap."""

    priors: dict[str, Hyperparameter]
    measure: Measure
    assignment_sampler: AssignmentSampler
    move_rate: Any = None  # split-merge attempts per sweep; None for no move
    move: SplitMerge | None = static_field(default=None)

    def init_state(
        self,
        key: Array,
        num_components: Array,
        labels: Array | None = None,
        hyperparameters: dict[str, Array] | None = None,
    ) -> State:
        """Return an initial state with the items in `num_components` slots, or with `labels` [N] if given.

        An entry of `hyperparameters` replaces the default initial value if this model learns it, and the
        shapes match.
        """
        assignment_sampler, weights = self.assignment_sampler, self.measure.init_weights()
        initial_values = {
            name: get_initial_value(prior, INITIAL_HYPERPARAMETERS.get(name, 1.0))
            for name, prior in self.priors.items()
        }
        initial_values |= assignment_sampler.emission.shared()
        for name, value in (hyperparameters or {}).items():
            is_fixed = name in self.priors and not is_learned(self.priors[name])
            if name in initial_values and not is_fixed and jnp.shape(value) == initial_values[name].shape:
                initial_values[name] = jnp.asarray(value, float)

        if labels is None:
            labels = assignment_sampler.init_labels(draws.fold_in_key(key, 0), num_components)
        else:
            labels = assignment_sampler.to_block_order(jnp.asarray(labels, jnp.int32))
        if self.measure.get_shared_weights(weights).atoms is not None:
            # A q fixed at zero excludes a slot at a time, and an item initialised there might never move.
            labels = move_to_allowed_slots(
                labels, assignment_sampler.get_item_times(), weights.log_weights > LOG_ABSENT * 0.9
            )
        return self.build_state(
            key, initial_values, weights, assignment_sampler.init_state(labels), jnp.int32(0)
        )

    def create_snapshot(self, state: State) -> Snapshot:
        """Return `state` in a device-independent form."""
        return Snapshot(
            state.hyperparameters,
            state.weights,
            self.assignment_sampler.export_state(state.assignments),
            jax.random.key_data(state.rng_key),
            state.sweep_count,
        )

    def restore_state(self, snapshot: Snapshot) -> State:
        """Invert `create_snapshot`."""
        key = jax.random.wrap_key_data(snapshot.key, impl="threefry2x32")
        assignments = self.assignment_sampler.restore_state(snapshot.assignments)
        return self.build_state(
            key, snapshot.hyperparameters, snapshot.weights, assignments, snapshot.sweep_count
        )

    def run_sweep(self, state: State, may_approximate: Array | None = None) -> State:
        """Run one Gibbs sweep over all variables. It is exact unless `may_approximate`, for early warm-up."""
        key, subkey = jax.random.split(state.rng_key)
        keys = draws.split_key(subkey, 4)
        hypers = HyperparameterState(
            self.priors, state.hyperparameters, is_frozen=state.sweep_count < NUM_FROZEN_SWEEPS
        )
        counts, assignments, hypers = self.assignment_sampler.sample_table_counts(
            keys[0], state.assignments, state.weights, hypers
        )
        weights, hypers = self.measure.update_weights(keys[1], state.weights, hypers, counts)
        if self.move is not None and self.move_rate is not None:
            num_attempts = jnp.where(
                hypers.is_frozen, 0, self.move.count_attempts(self.move_rate, state.sweep_count)
            )
            num_attempts = backend.reduce_max_over_chains(num_attempts)
            assignments, weights = self.run_split_merge(
                keys[3], assignments, weights, hypers.values, num_attempts
            )
        if may_approximate is None:
            assignments, hypers = self.assignment_sampler.update_assignments(
                keys[2], assignments, weights, hypers
            )
        else:
            assignments, hypers = self.assignment_sampler.update_assignments_approximately(
                keys[2], assignments, weights, hypers, may_approximate
            )
        return self.build_state(key, hypers.values, weights, assignments, state.sweep_count + 1)

    def run_split_merge(
        self,
        key: Array,
        assignments: AssignmentState,
        weights: Weights,
        hyperparameters: dict[str, Array],
        num_attempts: Array,
    ) -> tuple[AssignmentState, Weights]:
        """Make `num_attempts` split-merge attempts, between `update_weights` and `update_assignments`."""
        assert self.move is not None
        attempt_move = self.move.attempt_move

        def run_attempts(carry: tuple[AssignmentState, Weights]) -> tuple[AssignmentState, Weights]:
            assignments, weights = carry
            items = self.assignment_sampler.get_items(assignments)

            def run_attempt(index: Array, carry: tuple[Partition, Array]) -> tuple[Partition, Array]:
                subkey = draws.fold_in_key(key, index)
                partition, is_accepted = attempt_move(
                    subkey, self.measure, self.assignment_sampler, items, hyperparameters, carry[0]
                )
                return partition, carry[1] | is_accepted

            initial = Partition(items.labels, weights, assignments.components), jnp.bool_(False)
            partition, has_changed = jax.lax.fori_loop(0, num_attempts, run_attempt, initial)
            assignments = apply_if(
                backend.reduce_max_over_chains(has_changed),
                lambda assignments: self.assignment_sampler.replace_labels(assignments, partition.labels),
                assignments,
            )
            return assignments._replace(components=partition.components), partition.weights

        with jax.named_scope("split_merge"):
            return apply_if(num_attempts > 0, run_attempts, (assignments, weights))

    def build_state(
        self,
        key: Array,
        hyperparameters: dict[str, Array],
        weights: Weights,
        assignments: AssignmentState,
        sweep_count: Array,
    ) -> State:
        """Return a `State` with these fields, and the trace computed from them."""
        trace = {name: hyperparameters[name] for name, prior in self.priors.items() if is_learned(prior)}
        sizes = self.assignment_sampler.count_slot_items(assignments)
        trace["num_components"] = (sizes > 0).sum()
        trace["num_sizeable"] = (sizes > SIZEABLE_FRACTION * sizes.sum()).sum()
        trace["mean_log_likelihood"] = assignments.mean_log_likelihood
        return State(
            trace | self.measure.compute_trace(weights),
            hyperparameters,
            weights,
            assignments,
            key,
            sweep_count,
        )
