"""Batched linear algebra that is robust to float32 rounding and degenerate data."""

import math
from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from bnp_jax.core.targets import is_tuned_for_gpu

_MAX_UNROLLED_TERMS = 320  # up to this many terms, unrolled sums are faster than a matrix product
_NUM_BANDS = 4
# On a GPU, small problems are elementwise expressions, which fuse, and not library calls, which do not.
_MAX_FUSED_PRODUCTS, _MAX_FUSED_INNER_SIZE, _MAX_FUSED_ORDER = 1 << 20, 32, 6
# A GPU tries all of a factorisation's diagonal increments at once, if the copies have up to this many cells.
_MAX_STACKED_CELLS = 1 << 24
_MAX_INCREMENT = 0.2


def matmul(a: Array, b: Array) -> Array:
    """Return the matrix product at full precision, which is not a GPU's default."""
    if is_tuned_for_gpu() and min(a.ndim, b.ndim) > 1 and a.shape[-1] <= _MAX_FUSED_INNER_SIZE:
        left, right = a[..., None], b[..., None, :, :]
        if math.prod(np.broadcast_shapes(left.shape, right.shape)) <= _MAX_FUSED_PRODUCTS:
            return (left * right).sum(-2)
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


@jax.custom_jvp
def cholesky(matrix: Array) -> Array:
    """Return lower Cholesky factors of matrices [..., C, C] that are positive definite up to rounding.

    Each diagonal is increased by the smallest relative increment, among powers of 4 times the machine
    epsilon, that exceeds its rounding error.
    """

    epsilon, order = jnp.finfo(matrix.dtype).eps, matrix.shape[-1]

    def factorise_matrix(increment: Array) -> tuple[Array, Array]:
        """Return whether the factors for `increment` [...] must be rejected, and the factors."""
        regularised = matrix * (1 + increment[..., None, None] * jnp.eye(order))
        is_fused = is_tuned_for_gpu() and order <= _MAX_FUSED_ORDER
        lower = _factorise_elementwise(regularised) if is_fused else jnp.linalg.cholesky(regularised)
        # Without rounding, every pivot would be at least the amount added to its diagonal entry.
        pivots, diagonal = jnp.diagonal(lower, 0, -2, -1) ** 2, jnp.diagonal(matrix, 0, -2, -1)
        return ~(pivots >= increment[..., None] / 2 * diagonal).all(-1) & (increment < _MAX_INCREMENT), lower

    increments = epsilon * 4.0 ** np.arange(1, math.ceil(math.log(_MAX_INCREMENT / epsilon, 4)) + 1)
    if is_tuned_for_gpu() and len(increments) * matrix.size <= _MAX_STACKED_CELLS:
        is_rejected, lower = jax.vmap(factorise_matrix)(jnp.asarray(increments, matrix.dtype))
        return jnp.take_along_axis(lower, is_rejected.argmin(0)[None, ..., None, None], 0)[0]

    def retry_factorisation(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        increment = jnp.where(carry[1], 4 * carry[0], carry[0])
        return increment, *factorise_matrix(increment)

    initial_increment = jnp.full(matrix.shape[:-2], epsilon, matrix.dtype)
    return lax.while_loop(
        lambda carry: carry[1].any(), retry_factorisation, (initial_increment, initial_increment > 0, matrix)
    )[2]


def _factorise_elementwise(matrix: Array) -> Array:
    """Compute `jnp.linalg.cholesky` by arithmetic on single entries."""
    entries: dict[tuple[int, int], Array] = {}
    for row, column in np.argwhere(np.tri(matrix.shape[-1])).tolist():
        residual = matrix[..., row, column] - sum(entries[row, k] * entries[column, k] for k in range(column))
        entries[row, column] = jnp.sqrt(residual) if row == column else residual / entries[column, column]
    return _assemble_matrices(entries, matrix)


def _invert_lower_elementwise(lower: Array) -> Array:
    """Compute `invert_lower` by forward substitution on single entries."""
    entries: dict[tuple[int, int], Array] = {}
    for row, column in np.argwhere(np.tri(lower.shape[-1])).tolist():
        partial_sum = sum(lower[..., row, k] * entries[k, column] for k in range(column, row))
        entries[row, column] = (float(row == column) - partial_sum) / lower[..., row, row]
    return _assemble_matrices(entries, lower)


def _assemble_matrices(entries: dict[tuple[int, int], Array], template: Array) -> Array:
    """Return matrices shaped like `template` [..., C, C]: `entries` [...] by (row, column), else zero."""
    order, matrices = template.shape[-1], jnp.zeros_like(template)
    cells = lax.broadcasted_iota(jnp.int32, (order * order,), 0).reshape(order, order)
    for (row, column), entry in entries.items():
        matrices = jnp.where(cells == row * order + column, entry[..., None, None], matrices)
    return matrices


@cholesky.defjvp
def _cholesky_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # The retries cannot be differentiated, and the derivative needs only the factor.
    lower = cholesky(*primals)
    inverse, order = invert_lower(lower), lower.shape[-1]
    whitened = matmul(matmul(inverse, (tangents[0] + tangents[0].mT) / 2), inverse.mT)
    return lower, matmul(lower, whitened * (jnp.tri(order) - jnp.eye(order) / 2))


def invert_lower(lower: Array) -> Array:
    """Invert lower triangular matrices [..., C, C]."""
    if is_tuned_for_gpu() and lower.shape[-1] <= _MAX_FUSED_ORDER:
        return _invert_lower_elementwise(lower)
    identity = jnp.broadcast_to(jnp.eye(lower.shape[-1], dtype=lower.dtype), lower.shape)
    return lax.linalg.triangular_solve(lower, identity, left_side=True, lower=True)


def restrict_matrix(matrix: Array, mask: Array) -> Array:
    """Return `matrix` [..., C, C] on the rows and columns in `mask` [..., C], and the identity elsewhere."""
    return jnp.where(mask[..., :, None] & mask[..., None, :], matrix, jnp.eye(matrix.shape[-1]))


def compute_squared_norms(transform: Array, features: Array) -> Array:
    """Return |transform[k] @ features[:, i]| ** 2, shaped [K, n], for `features` [F, n].

    The last C columns of `transform` [K, C, F] are lower triangular, and the zeros are skipped.
    """
    max_components, num_channels, num_features = transform.shape
    norms, offset = jnp.zeros((max_components, features.shape[1])), num_features - num_channels
    if num_channels * num_features <= _MAX_UNROLLED_TERMS:
        for c in range(num_channels):
            norms += sum(transform[:, c, j, None] * features[j] for j in range(offset + c + 1)) ** 2
        return norms
    for start, stop in pairwise(np.unique(np.linspace(0, num_channels, _NUM_BANDS + 1).astype(int))):
        band = transform[:, start:stop, : offset + stop].swapaxes(0, 1).reshape(-1, offset + stop)
        norms += (matmul(band, features[: offset + stop]).reshape(stop - start, max_components, -1) ** 2).sum(
            0
        )
    return norms
