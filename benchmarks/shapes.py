"""Generated data of many shapes, as the plain objects that a user would start from."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from benchmarks.datasets import Ragged

NUM_COMPONENTS, NUM_PERIODS = 12, 10


class Shape(NamedTuple):
    """`groups` of `length` items each. `width` is the vocabulary's size, or the number of channels."""

    model: str
    family: str
    groups: int
    length: int
    width: int


def generate_groups(shape: Shape, seed: int = 0) -> Ragged:
    """Generate one array per group from 12 components whose parameters depend only on `shape.width`."""
    parameter_rng, rng = np.random.default_rng(shape.width), np.random.default_rng(seed)
    size = shape.groups, shape.length
    if shape.model == "HDPHMM":
        labels = (rng.integers(1, NUM_COMPONENTS, size) * (rng.random(size) < 0.05)).cumsum(
            1
        ) % NUM_COMPONENTS
    else:
        weights = rng.dirichlet(np.full(NUM_COMPONENTS, 0.25), shape.groups)
        labels = np.array([rng.choice(NUM_COMPONENTS, shape.length, p=row) for row in weights])
    if shape.family == "Categorical":
        values = np.empty(size, int)
        for label, probs in enumerate(parameter_rng.dirichlet(np.full(shape.width, 0.05), NUM_COMPONENTS)):
            values[labels == label] = rng.choice(shape.width, (labels == label).sum(), p=probs)
        return list(values)
    means = parameter_rng.normal(scale=4, size=(NUM_COMPONENTS, shape.width))[labels]
    return list(rng.poisson(5 * means**2) if shape.family == "Poisson" else rng.normal(means))


def convert_to_raw_input(shape: Shape, groups: Ragged) -> Any:
    """Convert `groups` to lists of words, or to one long frame with "group" and "time" columns."""
    if shape.family == "Categorical" and shape.model != "HDPHMM":
        words = np.array([f"w{index}" for index in range(shape.width)], object)
        return [words[group].tolist() for group in groups]
    group = np.arange(len(groups)).repeat(shape.length)
    return pd.DataFrame(np.concatenate(groups)).assign(group=group, time=group % NUM_PERIODS)
