"""Z-scores from many independent short chains, whose standard errors need no autocorrelation estimate."""

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers

from bnp_jax.assignments.tokens.base import TokenSampler
from bnp_jax.assignments.tokens.collapsed import CollapsedTokenSampler
from bnp_jax.core import draws
from bnp_jax.core.hyperparameters import HyperparameterState
from bnp_jax.families.categorical import compute_pseudo_counts
from bnp_jax.infer.running.placement import compile_for_devices, shard_sampler
from bnp_jax.models import DependentModel
from tests import oracles

# A correct sampler exceeds this absolute z-score in 1 of 150,000 comparisons.
MAX_Z_SCORE = 4.5


def get_item_labels(assignment_sampler, assignments):
    return assignment_sampler.export_state(assignments).labels


def replace_block_size(sampler, data, block_size):
    """Return `sampler` with blocks of `block_size` tokens, or unchanged if it has no CPU block step."""
    if not isinstance(current := sampler.assignment_sampler, CollapsedTokenSampler):
        return sampler
    return sampler.replace(
        assignment_sampler=CollapsedTokenSampler.from_data(
            current.emission, current.max_components, data, current.grouping, block_size
        )
    )


def compute_partition_z_scores(
    sampler, expected, num_chains=400, num_warmup=60, num_samples=200, device_group=()
):
    """Return the z-score of each partition's frequency, followed by that of the mean number of blocks."""
    partitions = oracles.list_partitions(5)
    same_block = partitions[:, :, None] == partitions[:, None, :]

    def run_chain(sampler, key):
        def run_sweep(state, _):
            state = sampler.run_sweep(state)
            labels = get_item_labels(sampler.assignment_sampler, state.assignments)
            return state, (same_block == (labels[:, None] == labels)).all((1, 2))

        return jax.lax.scan(run_sweep, sampler.init_state(key, 2), length=num_warmup + num_samples)[1][
            num_warmup:
        ].mean(0)

    run_chains = compile_for_devices(jax.vmap(run_chain, (None, 0)), tuple(device_group), "shared", False)
    observed = np.asarray(
        run_chains(
            shard_sampler(sampler, tuple(device_group)), jax.random.split(jax.random.key(0), num_chains)
        ),
        float,
    )
    observed = np.column_stack([observed, oracles.compute_expected_blocks(observed)])
    expected = np.append(expected, oracles.compute_expected_blocks(expected))
    # A rarely sampled partition has an underestimated standard deviation, which would inflate its z-score.
    # The lower bound is the standard deviation of independent draws, times the median inflation factor.
    independent_std = np.sqrt(np.abs(expected * (1 - expected)).clip(1e-9, 0.25) / num_samples)
    inflation = max(np.median((observed.std(0) / independent_std)[expected > 0]), 1)
    std = np.maximum(observed.std(0), independent_std * inflation)
    return (observed.mean(0) - expected) / std * np.sqrt(num_chains)


def compute_geweke_z_scores(model, data, sampler, num_chains=4000, num_rounds=12):
    """Return the z-scores, by statistic, of Geweke's (2004) joint-distribution test.

    Each replica starts as a draw of the NumPyro model, then alternates simulating data and sweeping. A
    correct sweep leaves the joint distribution of parameters, labels and data invariant.
    """
    run_replica = _run_token_replica if isinstance(sampler.assignment_sampler, TokenSampler) else _run_replica

    def compute_differences(sampler, key):
        keys = jax.random.split(key, 3)
        sites = handlers.trace(handlers.seed(model, keys[0])).get_trace(data, observed=False)
        state = sampler.init_state(keys[1], 1)._replace(sweep_count=jnp.int32(1000))
        hyperparameters = {
            name: sites[name]["value"] if name in sites else x for name, x in state.hyperparameters.items()
        }
        if isinstance(model, DependentModel):
            before, after = _run_dependent_replica(
                sampler, state._replace(hyperparameters=hyperparameters), sites, keys[2], num_rounds
            )
        else:
            weights = state.weights._replace(log_weights=sites["log_weights"]["value"][None])
            before, after = run_replica(
                sampler,
                state._replace(hyperparameters=hyperparameters, weights=weights),
                sites["obs"]["fn"],
                keys[2],
                num_rounds,
            )
        return {name: jnp.float32(after[name]) - jnp.float32(before[name]) for name in before}

    changes = jax.jit(jax.vmap(compute_differences, (None, 0)))(
        sampler, jax.random.split(jax.random.key(0), num_chains)
    )
    changes = {name: np.asarray(x, float) for name, x in changes.items()}
    return {name: x.mean() / x.std() * np.sqrt(num_chains) for name, x in changes.items() if x.any()}


def _compute_statistics(state, labels, values):
    scalars = {
        name: jnp.log(x).ravel()[0] for name, x in state.hyperparameters.items() if name != "log_word_prior"
    }
    weights = jnp.exp(state.weights.log_weights[0])
    num_blocks = (jnp.bincount(labels, length=64) > 0).sum()
    is_tied, is_close = labels[0] == labels[1], jnp.abs(values[0] - values[1]).sum() < 1
    summary = {
        "blocks": num_blocks,
        "tied": is_tied,
        "ends tied": labels[0] == labels[-1],
        "tied, close": is_tied & is_close,
    }
    summary |= {"first item's weight": weights[labels[0]], "largest weight": weights.max(), "close": is_close}
    if "shared_covariance" in state.hyperparameters:
        shared = state.hyperparameters["shared_covariance"]
        summary["shared correlation"] = shared[0, 0, -1] ** 2 / (shared[0, 0, 0] * shared[0, -1, -1])
        scalars["last shared variance"] = jnp.log(
            shared[-1, -1, -1] / state.hyperparameters["channel_spread"][-1, -1]
        )
    if "log_word_prior" in state.hyperparameters:
        summary["first word's prior"] = jnp.exp(state.hyperparameters["log_word_prior"][values[0, 0]])
    for i, leaf in enumerate(jax.tree.leaves(state.assignments.components)):
        parameter = leaf[labels[-1]].ravel()
        summary |= {
            f"parameter {i}": jnp.tanh(parameter[0]),
            f"parameter {i}, last": jnp.tanh(parameter[-1] ** 2),
        }
        summary[f"parameter {i} by value"] = jnp.tanh(parameter[0]) * jnp.tanh(values[-1, 0])
    products = {f"{name} by blocks": x * num_blocks for name, x in scalars.items()}
    return scalars | products | {f"{name} squared": x**2 for name, x in scalars.items()} | summary


def _run_replica(sampler, state, likelihood, key, num_rounds):
    emission, rows = sampler.assignment_sampler.emission, sampler.assignment_sampler.rows
    labels = likelihood.sample_labels(jax.random.fold_in(key, num_rounds))
    state = state._replace(
        assignments=state.assignments._replace(labels=labels, components=likelihood.components)
    )

    def simulate_values(round_index, assignments):
        return emission.simulate(
            jax.random.fold_in(key, round_index), assignments.components, assignments.labels, rows
        )

    def run_round(state, round_index):
        values = simulate_values(round_index, state.assignments)
        before = _compute_statistics(state, state.assignments.labels, values)
        if rows.incomplete_indices is not None:
            state = state._replace(assignments=state.assignments._replace(imputed_values=values))
        assignment_sampler = sampler.assignment_sampler.replace(rows=rows._replace(values=values))
        state = sampler.replace(assignment_sampler=assignment_sampler).run_sweep(state)
        imputed = (
            state.assignments.imputed_values
            if emission.memory and rows.incomplete_indices is not None
            else values
        )
        return state, (before, _compute_statistics(state, state.assignments.labels, imputed))

    return _get_first_and_last(jax.lax.scan(run_round, state, jnp.arange(num_rounds))[1])


def _run_token_replica(sampler, state, likelihood, key, num_rounds):
    assignment_sampler = sampler.assignment_sampler

    def replace_words(words):
        rows = assignment_sampler.to_block_order(words)
        if not isinstance(assignment_sampler, CollapsedTokenSampler):
            return assignment_sampler.replace(words=rows)
        rows = jnp.where(
            assignment_sampler.to_block_order(jnp.ones_like(words)), rows, assignment_sampler.words.num_rows
        )
        block_index = assignment_sampler.words.replace(
            rows=rows, repeated_tokens=jnp.argsort(rows), max_repeats=rows.shape[1]
        )
        return assignment_sampler.replace(words=block_index)

    def run_round(state, round_index):
        keys = jax.random.split(jax.random.fold_in(key, round_index), 3)
        labels = get_item_labels(assignment_sampler, state.assignments)
        word_prior = jnp.tile(
            compute_pseudo_counts(state.hyperparameters), (assignment_sampler.max_components, 1)
        )
        topics = jnp.where(
            round_index == 0, likelihood.components, draws.sample_log_dirichlet(keys[0], word_prior)
        )
        words = assignment_sampler.emission.simulate(keys[1], topics, labels, None)
        before = _compute_statistics(state, labels, words)

        updated = replace_words(words[:, 0])
        # New words invalidate the stored table counts; one label update samples them again.
        hyperparameters = HyperparameterState(sampler.priors, state.hyperparameters)
        assignments, _ = updated.update_assignments(
            keys[2], updated.init_state(state.assignments.labels), state.weights, hyperparameters
        )
        state = sampler.replace(assignment_sampler=updated).run_sweep(state._replace(assignments=assignments))
        return state, (
            before,
            _compute_statistics(state, get_item_labels(assignment_sampler, state.assignments), words),
        )

    labels = assignment_sampler.to_block_order(likelihood.sample_labels(jax.random.fold_in(key, num_rounds)))
    state = state._replace(assignments=state.assignments._replace(labels=labels))
    return _get_first_and_last(jax.lax.scan(run_round, state, jnp.arange(num_rounds))[1])


def _run_dependent_replica(sampler, state, sites, key, num_rounds):
    """The model lacks the measure's auxiliary variables, so they must converge from their initial values."""
    assignment_sampler, likelihood = sampler.assignment_sampler, sites["obs"]["fn"]
    emission, rows = assignment_sampler.emission, assignment_sampler.rows

    def compute_statistics(state, labels, components, field, region, present):
        values = emission.simulate(key, components, labels, rows)
        summary = _compute_statistics(
            state._replace(assignments=state.assignments._replace(components=components)), labels, values
        )
        item_q, contrast = field[region[labels[0]]], jnp.tanh(field[0] - field[1])
        summary |= {
            "first item's q": item_q[0],
            "first item's last q": item_q[-1],
            "q": field.mean(),
            "q squared": (field**2).mean(),
        }
        summary |= {"q contrast product": contrast[0] * contrast[1], "first item's region": region[labels[0]]}
        summary |= {
            "same region": region[labels[0]] == region[labels[-1]],
            "present at the last time": present[-1, labels[0]],
        }
        return {name: x for name, x in summary.items() if "weight" not in name}

    def run_round(state, round_index):
        values = emission.simulate(
            jax.random.fold_in(key, round_index), state.assignments.components, state.assignments.labels, rows
        )
        return sampler.replace(
            assignment_sampler=assignment_sampler.replace(rows=rows._replace(values=values))
        ).run_sweep(state), None

    field, num_slots = sites["q_field"]["value"], likelihood.log_weights.shape[1]
    present = sites["present"]["value"] if "present" in sites else jnp.ones((1, num_slots))
    labels = likelihood.sample_labels(jax.random.fold_in(key, num_rounds))
    before = compute_statistics(
        state, labels, likelihood.components, field, jnp.arange(num_slots) % len(field), present
    )
    components = jax.tree.map(lambda leaf: leaf[: assignment_sampler.max_components], likelihood.components)
    state = state._replace(assignments=state.assignments._replace(components=components))
    state = jax.lax.scan(run_round, state, jnp.arange(num_rounds))[0]
    atoms = sampler.measure.get_shared_weights(state.weights).atoms
    present = jnp.ones((1, assignment_sampler.max_components)) if atoms.pattern is None else atoms.pattern
    return before, compute_statistics(
        state, state.assignments.labels, state.assignments.components, atoms.field, atoms.region, present
    )


def _get_first_and_last(history):
    return jax.tree.map(lambda x: x[0], history[0]), jax.tree.map(lambda x: x[-1], history[1])


def get_max_abs_z_score(z_scores):
    """Return the largest absolute value in `z_scores`, a dict or an array. NaN counts as infinite."""
    abs_z_scores = np.abs(list(z_scores.values()) if isinstance(z_scores, dict) else z_scores)
    return np.nan_to_num(abs_z_scores, nan=np.inf).max()
