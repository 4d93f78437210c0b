"""The SVI driver: build a problem, optimise it on a schedule, and sample the fitted guide."""

import time
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from itertools import islice
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from bnp_jax.assignments.initial_labels import sample_initial_labels
from bnp_jax.core.hyperparameters import is_learned
from bnp_jax.core.targets import REPEATABLE_OPTIONS, Target, get_target, jit_for_target, jit_per_target
from bnp_jax.data import Data
from bnp_jax.families.base import Emission
from bnp_jax.families.categorical import CategoricalEmission
from bnp_jax.families.conjugate import ConjugateEmission
from bnp_jax.families.rows import Rows, has_missing_in_window
from bnp_jax.infer.builder import validate_data
from bnp_jax.infer.running.draw_storage import Draw, compute_probabilities, get_label_dtype, subsample_labels
from bnp_jax.infer.running.placement import CPU_OPTIONS
from bnp_jax.infer.running.progress import ProgressBar
from bnp_jax.infer.running.record import Run, Settings
from bnp_jax.infer.sampler import SIZEABLE_FRACTION
from bnp_jax.infer.variational.batches import Batches, GroupBatches, ItemBatches
from bnp_jax.infer.variational.components import CategoricalGuide, ComponentGuide, ConjugateGuide, NormalGuide
from bnp_jax.infer.variational.global_weights import GlobalWeightsModel
from bnp_jax.infer.variational.memory import validate_svi_memory
from bnp_jax.infer.variational.step import StepConfig, StepInfo, VariationalProblem
from bnp_jax.infer.variational.windows import WindowBatches
from bnp_jax.models import HDPHMM, DependentModel, Model

OPTIMIZER = optax.adam(0.1, b1=0.8, b2=0.95)
# Fractions of the steps: hyperparameters are frozen for the first, merges end at the second, and the final
# average of the statistics starts at the third.
_FROZEN_FRACTION, _MERGE_FRACTION, _AVERAGING_START = 0.1, 0.6, 0.75
_MIN_LABEL_SETS, _LABEL_BUDGET, _SEGMENT_LENGTH, _EFFECTIVE_UNITS = 8, 1 << 21, 16, 200
MAX_SLOTS, MAX_BATCH_CELLS = 4096, 1 << 28
# The host queues this many steps before it waits for their results.
_QUEUED_STEPS = 16
_XLA_OPTIONS = {"cpu": CPU_OPTIONS} | REPEATABLE_OPTIONS


def run_svi(
    model: Model,
    data: Data,
    settings: Settings,
    batch_size: int,
    optimizer: optax.GradientTransformation,
    progress_bar: bool,
) -> Run:
    """Optimise the guide for `settings.num_warmup` steps, and return `settings.num_samples` draws from it."""
    call_time, rng = time.perf_counter(), np.random.default_rng(settings.seed)
    num_steps, num_draws = settings.num_warmup, settings.num_samples
    with ProgressBar(total=num_steps, desc="compiling", unit="step", disable=not progress_bar) as bar:
        problem = build_problem(rng, model, data, batch_size, optimizer)
        batches, num_batches = problem.batches, problem.batches.num_batches
        # The draws need a pass over the data for their labels, and a step each for their parameters.
        num_sets = int(min(max(_LABEL_BUDGET // data.num_items, _MIN_LABEL_SETS), num_draws))
        num_passes = -(-num_draws // num_batches)
        sets_per_pass = -(-num_sets // num_passes)
        problem = jax.device_put(problem.replace(max_label_sets=sets_per_pass))
        compiled_step = _compile_step(problem, settings)
        state, initial = _init_state(problem)
        start_time = time.perf_counter()

        def run_steps(
            configs: Iterable[StepConfig], with_draws: bool
        ) -> Iterator[tuple[StepConfig, StepInfo]]:
            """Yield each of `configs` and its host output, with labels and parameters if `with_draws`."""
            nonlocal state
            remaining = iter(configs)
            while queued := list(islice(remaining, _QUEUED_STEPS)):
                infos = []
                for config in queued:
                    state, info = compiled_step(problem, initial, state, _cast_config(config))
                    infos.append(info if with_draws else info._replace(parameters=None, labels=None))
                for config, info in zip(queued, jax.device_get(infos), strict=True):
                    if not info.is_finite:
                        raise FloatingPointError(
                            f"the guide became non-finite at step {config.step_index + 1:,}: "
                            "try a smaller learning rate"
                        )
                    yield config, info

        bar.set_description("optimising", refresh=False)
        bar.reset()
        item_counts, history = batches.mask.sum(1), np.zeros(num_steps, np.float32)
        for config, info in run_steps(generate_schedule(rng, num_steps, problem), with_draws=False):
            history[config.step_index] = float(info.log_likelihood) / item_counts[config.batch_index]
            bar.set_postfix(log_likelihood=f"{history[config.step_index]:.3f}", refresh=False)
            bar.update()

        bar.set_description("drawing")
        max_components = problem.weights_model.max_components
        labels = np.zeros((num_passes, sets_per_pass, data.num_items), get_label_dtype(max_components))
        parameters, log_likelihoods = [], np.zeros(num_passes)
        configs = (
            StepConfig(num_steps + index, index % num_batches, num_label_sets=sets_per_pass)
            for index in range(num_passes * num_batches)
        )
        for index, (config, info) in enumerate(run_steps(configs, with_draws=True)):
            pass_index, mask = index // num_batches, batches.mask[config.batch_index]
            labels[pass_index][:, batches.index[config.batch_index][mask]] = info.labels[:, mask]
            log_likelihoods[pass_index] += float(info.log_likelihood) / data.num_items
            if index < num_draws:
                parameters.append(info.parameters)

    label_sets = labels.swapaxes(0, 1).reshape(-1, data.num_items)[:num_sets]
    propagated = [
        np.asarray(problem.component_guide.rows.propagate_labels(label_set)) for label_set in label_sets
    ]
    draws = [
        Draw.from_labels(index, draw_parameters, draw_labels)
        for index, (draw_parameters, draw_labels) in enumerate(zip(parameters, propagated, strict=False))
    ]
    for index in range(num_sets, num_draws):  # with large data, draws share label sets
        source = draws[index % num_sets]
        draws.append(Draw(index, parameters[index], source.sizes, subsample_labels(source.labels)))
    draws = [draw._replace(parameters=_normalise_parameters(draw.parameters)) for draw in draws]
    trace = _build_trace(model, data, draws) | {
        "mean_log_likelihood": log_likelihoods[np.arange(num_draws) // num_batches][None]
    }
    seconds = {
        "compile": start_time - call_time,
        "first_sweep": start_time - call_time,
        "sampling": time.perf_counter() - start_time,
    }
    return Run(
        model,
        data,
        settings,
        trace,
        [draws],
        num_warmup_completed=num_steps,
        seconds=seconds,
        history=history,
    )


def build_problem(
    rng: np.random.Generator, model: Model, data: Data, batch_size: int, optimizer: Any = OPTIMIZER
) -> VariationalProblem:
    """Validate `model` and `data`, and build the batches and the initial labels."""
    validate_data(model, data)
    priors = model.get_priors(data)
    max_components = model.get_max_components(data)
    emission = model.family.bind(data)
    if "group_sigma" in priors:
        raise ValueError("svi cannot marginalise the group weights of layer='ngg': use layer='dp', or sample")
    if (
        isinstance(model, DependentModel)
        and model.layer == "flat"
        and isinstance(emission, CategoricalEmission)
    ):
        raise ValueError(
            "svi needs each group's own weights to distinguish topics, and layer='flat' has none: "
            "use layer='dp', or sample"
        )
    if max_components > MAX_SLOTS:
        raise ValueError(f"svi takes up to {MAX_SLOTS:,} slots, but max_components is {max_components:,}")
    field, times = None, np.zeros(len(data), np.int32)
    if isinstance(model, DependentModel):
        field, times = model.build_field_prior(data), model.build_timeline(data).index.astype(np.int32)
    batches: Batches
    if isinstance(model, HDPHMM):
        batches = WindowBatches.from_data(rng, data, batch_size)
    else:
        batches = (GroupBatches if "alpha" in priors else ItemBatches).from_data(rng, data, times, batch_size)
    if batches.index.shape[1] * max_components > MAX_BATCH_CELLS:
        raise ValueError(
            f"a batch of {batches.index.shape[1]:,} items is too large at {max_components} slots: lower "
            "batch_size or max_components, or split the largest groups, as a batch contains complete groups"
        )
    rows = emission.build_training_rows(data)
    emission.check_size(rows, max_components)
    key = jax.random.wrap_key_data(
        jax.device_put(rng.integers(2**32, size=2, dtype=np.uint32)), impl="threefry2x32"
    )
    if isinstance(emission, CategoricalEmission):
        initial_labels = _init_categorical_labels(rng, data, max_components, isinstance(model, HDPHMM))
    else:
        initial_labels = _init_numeric_labels(emission, rows, key, np.zeros(max_components))
    weights_model = GlobalWeightsModel(priors, max_components, field, times, data.lengths.astype(float))
    return VariationalProblem(
        weights_model,
        _build_component_guide(emission, _mask_gaps(emission, rows, data), max_components, model),
        batches,
        initial_labels,
        key,
        optimizer,
        1,
    )


def generate_schedule(
    rng: np.random.Generator, num_steps: int, problem: VariationalProblem
) -> Iterator[StepConfig]:
    """Yield the config of each step. Each pass over the batches has a new random order."""
    num_batches, rate = problem.batches.num_batches, 1.0
    # The optimizer needs more steps than a conjugate update to fit components to the initial labels.
    uses_optimizer = isinstance(problem.component_guide, NormalGuide)
    num_initial_steps = max(
        int(_FROZEN_FRACTION * num_steps) if uses_optimizer else min(num_batches, num_steps // 20), 1
    )
    # The moving averages span at most one pass. With few parameters, a shorter span adapts faster.
    min_rate = 1 / num_batches
    if not isinstance(problem.component_guide, CategoricalGuide):
        min_rate = max(min_rate, min(problem.batches.num_units / _EFFECTIVE_UNITS, 0.5))
    for step in range(num_steps):
        if step % num_batches == 0:
            order = rng.permutation(num_batches)
        progress = step / num_steps
        if step:  # an unweighted average in the first and last phases
            is_unweighted = step < num_initial_steps or progress > _AVERAGING_START
            rate = rate / (1 + rate) if is_unweighted else max((1 + step) ** -0.6, min_rate)
        learning_rate_scale = min((1 - progress) / (1 - _MERGE_FRACTION), 1) ** 2
        phases = (
            step < num_initial_steps,
            step < num_initial_steps + _FROZEN_FRACTION * num_steps,
            progress < _MERGE_FRACTION,
        )
        yield StepConfig(step, order[step % num_batches], rate, learning_rate_scale, *phases)


_init_state = jit_per_target(VariationalProblem.init_state, xla_options=_XLA_OPTIONS)


def _compile_step(problem: VariationalProblem, settings: Settings) -> Any:
    """Compile `VariationalProblem.run_step` from shapes. Raise MemoryError if the run will not fit."""
    state, initial = jax.eval_shape(VariationalProblem.init_state, problem)
    lowered = _jit_step(get_target()).lower(problem, initial, state, _cast_config(StepConfig(0, 0)))
    validate_svi_memory(problem, settings, lowered.out_info, _QUEUED_STEPS)
    compiled = lowered.compile()
    validate_svi_memory(problem, settings, lowered.out_info, _QUEUED_STEPS, compiled)
    return compiled


@cache
def _jit_step(target: Target) -> Any:
    return jit_for_target(VariationalProblem.run_step, target, _XLA_OPTIONS, donate_argnums=2)


def _cast_config(config: StepConfig) -> StepConfig:
    dtypes: tuple[Callable[[Any], Any], ...] = (
        np.int32,
        np.int32,
        np.float32,
        np.float32,
        *[np.bool_] * 3,
        np.int32,
    )
    return StepConfig(*(dtype(value) for dtype, value in zip(dtypes, config, strict=True)))


def _build_component_guide(
    emission: Emission, rows: Rows, max_components: int, model: Model
) -> ComponentGuide:
    if isinstance(emission, CategoricalEmission):
        return CategoricalGuide(
            emission, rows, max_components, rows.incomplete_indices is None and not isinstance(model, HDPHMM)
        )
    return (
        ConjugateGuide(emission, rows, max_components)
        if isinstance(emission, ConjugateEmission)
        else NormalGuide(emission, rows, max_components)
    )


def _mask_gaps(emission: Emission, rows: Rows, data: Data) -> Rows:
    """Return `rows` in which a step with a missing value or lag has the same likelihood in every state."""
    if not emission.memory or rows.incomplete_indices is None:
        return rows
    has_gap = has_missing_in_window(data, emission.memory)
    return rows._replace(position=np.where(has_gap, 0, rows.position))


@partial(jit_per_target, xla_options=_XLA_OPTIONS)
def _init_numeric_labels(emission: Emission, rows: Rows, key: jax.Array, slots: jax.Array) -> jax.Array:
    labels = sample_initial_labels(key, emission.coordinates(rows), rows, jnp.int32(len(slots)), len(slots))
    return rows.propagate_labels(labels)


def _init_categorical_labels(
    rng: np.random.Generator, data: Data, max_components: int, is_ordered: bool
) -> np.ndarray:
    """Sample labels [N] shared by most items of a group, or of a sequence segment if `is_ordered`.

    Independent random labels would give nearly identical components.
    """
    segment = np.arange(data.num_items) // _SEGMENT_LENGTH if is_ordered else data.group_index
    shared_labels = rng.integers(max_components, size=segment[-1] + 1)[segment]
    item_labels = rng.integers(max_components, size=data.num_items)
    return np.where(rng.random(data.num_items) < 0.8, shared_labels, item_labels).astype(np.int32)


def _normalise_parameters(parameters: Any) -> Any:
    with np.errstate(divide="ignore"):
        weights, transitions = (
            x if x is None else compute_probabilities(np.log(x))
            for x in (parameters.weights, parameters.transitions)
        )
    return parameters._replace(weights=weights, transitions=transitions)


def _build_trace(model: Model, data: Data, draws: list[Draw]) -> dict[str, np.ndarray]:
    sizes = np.array([draw.sizes for draw in draws])
    learned_names = [name for name, prior in model.get_priors(data).items() if is_learned(prior)]
    trace = {
        name: np.array([draw.parameters.hyperparameters[name] for draw in draws]) for name in learned_names
    }
    trace["num_components"] = (sizes > 0).sum(1)
    trace["num_sizeable"] = (sizes > SIZEABLE_FRACTION * data.num_items).sum(1)
    return {name: values[None] for name, values in trace.items()}
