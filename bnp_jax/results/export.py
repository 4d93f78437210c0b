"""Export of a fit to ArviZ's container: `InferenceData` before ArviZ 1.0, a `DataTree` since."""

from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from bnp_jax.core.validation import validate_count
from bnp_jax.families.categorical import CategoricalEmission
from bnp_jax.families.poisson import PoissonEmission
from bnp_jax.infer.running.draw_storage import select_labelled_draws
from bnp_jax.results import pointwise, quantities
from bnp_jax.results.prediction import find_observed_items
from bnp_jax.results.selection import select_components, validate_result_size
from bnp_jax.results.view import FitView

_DRAW_DIMS = ("chain", "draw")


def export_trace_to_arviz(fit: FitView) -> Any:
    """Return every draw of the label-invariant quantities."""
    return _build_container({"posterior": _build_trace_dataset(fit)})


def export_to_arviz(
    fit: FitView,
    variables: Any = None,
    *,
    components: Any = None,
    log_likelihood: bool = False,
    predictive: bool = False,
    unit: str = "item",
    num_draws: int | None = None,
    seed: int = 0,
) -> Any:
    """Export the stored draws of every chain, in the fit's numbering, with their trace and the data.

    Args:
        variables: names, as in `intervals`; by default all but "group_weights" and "probs", which are large.
        components: one index or several; by default the sizeable components.
        log_likelihood: add the terms for `az.loo` and `az.compare`. The attribute "unit" describes one term.
        predictive: add a replicate of the data for each draw, for predictive checks.
        unit: "item", or "sequence" to leave out whole sequences.
        num_draws: the maximum number of draws from each chain.
    """
    if variables is None:
        variables = [
            name for name in quantities.list_quantities(fit) if name not in ("group_weights", "probs")
        ]
    variables = [variables] if isinstance(variables, str) else list(variables)
    component_indices, groups = select_components(fit, components), np.arange(len(fit.data))
    unit_description = pointwise.describe_unit(fit, unit) if log_likelihood else None
    chains = fit.posterior.draws
    if log_likelihood or predictive or any(quantities.needs_labels(fit, name) for name in variables):
        chains = list(map(select_labelled_draws, chains))
    if num_draws is not None:
        validate_count("num_draws", num_draws, 1, 2**31)
        chains = [draws[:: -(-len(draws) // num_draws)] for draws in chains]
    draws, rng = list(chain.from_iterable(chains)), np.random.default_rng(seed)
    cells_per_draw = (
        fit.data.num_items * (log_likelihood and unit == "item") + fit.data.values.size * predictive
    )
    validate_result_size(
        "the export", len(draws) * cells_per_draw, "lower num_draws, or compare by fit.score"
    )

    posterior = _build_trace_dataset(fit).isel(draw=[draw.trace_index for draw in chains[0]])
    draw_coords = {name: posterior[name].values for name in _DRAW_DIMS}

    def build_draw_array(values: Any, template: xr.DataArray) -> xr.DataArray:
        values = np.reshape(values, (len(chains), -1, *template.shape))
        return xr.DataArray(values, draw_coords | dict(template.coords), (*_DRAW_DIMS, *template.dims))

    for name in variables:
        template = quantities.get_estimate(fit, name, component_indices, groups)
        template = (
            template.rename(time="group_time")
            if "group" in template.dims and "time" in template.coords
            else template
        )
        key = f"component.{name}" if name in fit.trace else name  # a user's family may have its own "alpha"
        posterior[key] = build_draw_array(
            quantities.stack_draws(fit, name, draws, component_indices, groups, rng), template
        )
    items, rows = find_observed_items(fit.data), fit.emission.rows(fit.data)
    observed = _build_observed_array(fit, items)
    datasets = {"posterior": posterior, "observed_data": observed.to_dataset(name="obs")}
    if log_likelihood:
        sequences = np.asarray(fit.data.ids)[pointwise.find_informative_sequences(fit)]
        coords = {"item": observed["item"]} if unit == "item" else {"sequence": sequences}
        terms = [pointwise.compute_log_likelihood(fit, draw, rows, unit) for draw in draws]
        term_array = (
            build_draw_array(terms, xr.Dataset(coords=coords)[unit])
            .astype(float, copy=False)
            .assign_attrs(unit=unit_description)
        )
        datasets["log_likelihood"] = xr.Dataset({"obs": term_array}, attrs={"unit": unit_description})
    if predictive:
        replicates = np.empty((len(draws), *observed.shape), observed.dtype)
        for row, draw in zip(replicates, draws, strict=True):
            row[...] = pointwise.sample_replicate(fit, draw, rows, rng)[items].reshape(observed.shape)
        if observed.isnull().any():
            replicates[:, observed.isnull().values] = np.nan
        datasets["posterior_predictive"] = build_draw_array(replicates, observed).to_dataset(name="obs")
    return _build_container(datasets)


def _build_observed_array(fit: FitView, items: np.ndarray) -> xr.DataArray:
    """Return the values (item) or (item, channel) of `items`. ArviZ plots integers as discrete."""
    data = fit.data
    values = data.values.reshape(data.num_items, -1)[items]
    if isinstance(fit.emission, CategoricalEmission | PoissonEmission) and not np.isnan(values).any():
        values = values.astype(np.int64)
    observed = (
        fit._build_array(values[:, 0], "item")
        if values.shape[1] == 1
        else fit._build_array(values, "item", "channel")
    )
    return observed.assign_coords(
        item=items, item_group=("item", np.asarray(data.ids)[data.group_index[items]])
    )


def _build_trace_dataset(fit: FitView) -> xr.Dataset:
    variables = {name: ((*_DRAW_DIMS, "region")[: values.ndim], values) for name, values in fit.trace.items()}
    coords = dict(zip(_DRAW_DIMS, map(np.arange, fit.trace["num_components"].shape), strict=True))
    return xr.Dataset(variables, coords, {"inference_library": "bnp_jax"})


def _build_container(datasets: dict[str, xr.Dataset]) -> Any:
    import arviz  # slow to import, and not needed to sample

    tree = xr.DataTree.from_dict({name: _convert_coordinates(dataset) for name, dataset in datasets.items()})
    return arviz.from_datatree(tree) if hasattr(arviz, "from_datatree") else tree


def _convert_coordinates(dataset: xr.Dataset) -> xr.Dataset:
    """Convert coordinate labels that netCDF cannot store, such as paths, tuples and periods, to strings."""
    converted = {
        name: (coordinate.dims, _convert_labels(np.asarray(coordinate.values)))
        for name, coordinate in dataset.coords.items()
        if coordinate.dtype.kind == "O" or not isinstance(coordinate.dtype, np.dtype)
    }
    return dataset.assign_coords(converted)


def _convert_labels(labels: np.ndarray) -> np.ndarray:
    codes, distinct = pd.factorize(labels, use_na_sentinel=False)
    texts = [str(label) for label in distinct]
    if len(set(texts)) < len(texts):  # as for the labels 1 and "1"
        texts = [repr(label) for label in distinct]
    return np.array(texts, object)[codes]
