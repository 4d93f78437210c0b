"""Pytrees as named arrays. A leaf's name is its path, with each field replaced by its key in `schema`."""

from typing import Any

import jax
import numpy as np

from bnp_jax.io import schema
from bnp_jax.io.files import Arrays


def list_leaf_names(prefix: str, tree: Any) -> list[str]:
    """Return the array name of each leaf of `tree`, in the order of `jax.tree.leaves`."""
    names = []
    for path, child in jax.tree.leaves_with_path(tree, is_leaf=lambda node: node is not tree):
        if not path:  # `tree` is itself a leaf
            return [prefix]
        key = schema.get_key(type(tree), jax.tree_util.keystr(path, simple=True))
        names += list_leaf_names(f"{prefix}.{key}", child)
    return names


def flatten_tree(prefix: str, tree: Any) -> Arrays:
    """Return the leaves of `tree` by array name."""
    return dict(zip(list_leaf_names(prefix, tree), jax.tree.leaves(tree), strict=True))


def restore_tree(prefix: str, template: Any, arrays: Arrays, num_batch_axes: int) -> Any:
    """Return `template` with leaves from `arrays`, each with `num_batch_axes` extra leading axes."""
    leaves = []
    for name, expected in flatten_tree(prefix, template).items():
        if (shape := arrays[name].shape[num_batch_axes:]) != expected.shape:
            raise ValueError(f"{name} has shape {shape}, but the model needs {expected.shape}")
        leaves.append(arrays[name])
    return jax.tree.unflatten(jax.tree.structure(template), leaves)


def select_arrays(prefix: str, arrays: Arrays) -> Arrays:
    """Return the arrays whose names start with `prefix`, with `prefix` removed from their names."""
    return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}


def stack_trees(trees: list[Any]) -> Any:
    """Return one pytree whose leaves have a new leading axis of length `len(trees)`."""
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def unstack_tree(tree: Any) -> list[Any]:
    """Split `tree` along its leading axis: the inverse of `stack_trees`."""
    leaves, treedef = jax.tree.flatten(tree)
    return [jax.tree.unflatten(treedef, row) for row in zip(*leaves, strict=True)]
