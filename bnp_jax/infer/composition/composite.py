"""NUTS on a user's own parameters, alternating with Gibbs updates of the blocks.

Given the labels, an atom's posterior equals its prior while its slot is empty, and is far narrower when the
slot has many items. No single mass matrix suits both, so each step adds the Fisher information of each slot's
current items to the adapted mass matrix. This is exact: NUTS holds the labels fixed, and the information per
item is estimated in warm-up only.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpyro.infer import NUTS, Gibbs
from numpyro.infer.hmc import HMCState
from numpyro.infer.hmc_util import HMCAdaptState

from bnp_jax.core import backend
from bnp_jax.core.xla_utils import apply_if
from bnp_jax.infer.composition.assignments import Assignments
from bnp_jax.infer.composition.embedding import get_block_calls

# The warm-up steps between estimates of the information, and the estimates that its moving average spans.
_SCORE_INTERVAL, _SCORE_WINDOW = 4, 12
# Arguments of `fold_in`. 0 and 1 would repeat the keys that `Gibbs` splits off.
_SCORE_STREAM, _BLOCK_STREAMS = 2, (3, 4)


class CompositeState(NamedTuple):
    z: dict[str, Array]
    block_states: tuple[Any, Any]  # NUTS's, then that of `Assignments`
    rng_key: Array
    # By labels site and then NUTS site, [K, ...]: the square root of each slot's Fisher information per item.
    scores: Any

    def __getattr__(self, name: str) -> Any:
        """Return a field of NUTS's state, so that `extra_fields` takes the same names as under `NUTS`."""
        if name not in HMCState._fields:
            raise AttributeError(f"the state of GibbsWithNUTS has no field {name!r}")
        return getattr(self.block_states[0], name)


class GibbsWithNUTS(Gibbs):
    """A kernel for `numpyro.infer.MCMC`, for a model that is built from `blocks`.

    Args:
        keep_labels: whether the draws include each likelihood's labels, as "<name>_labels".
        options: for `numpyro.infer.NUTS`.
    """

    default_fields = ("z", "diverging")

    def __init__(self, model: Callable[..., Any], *, keep_labels: bool = False, **options: Any) -> None:
        block = Assignments(model)
        super().__init__([(NUTS(block.model, **options), None), (block, block.sites)])
        self._original_model, self._keep_labels, self._num_warmup = model, keep_labels, 0
        self._is_forward_mode = options.get("forward_mode_differentiation", False)

    @property
    def model(self) -> Callable[..., Any]:
        """The unmodified model, with the labels marginalised. ArviZ computes its log likelihood from this."""
        return self._original_model

    @property
    def _assignments(self) -> Assignments:
        return self.blocks[1][0]

    def init(
        self, rng_key: Array, num_warmup: int, init_params: Any, model_args: Any, model_kwargs: Any
    ) -> CompositeState:
        self._num_warmup = num_warmup
        state = super().init(rng_key, num_warmup, init_params, model_args, model_kwargs)
        zero_scores = {
            sites.labels: {
                name: jnp.zeros((state.z[sites.measure].shape[-1], *value.shape))
                for name, value in state.block_states[0].z.items()
            }
            for sites in self._assignments.block_sites
        }
        return CompositeState(state.z, state.block_states, state.rng_key, zero_scores)

    def sample(self, state: CompositeState, model_args: Any, model_kwargs: Any) -> CompositeState:
        # `MCMC.run` sets only the outer key, so the blocks' keys must derive from it.
        nuts, assignments = (
            block_state._replace(rng_key=jax.random.fold_in(state.rng_key, stream))
            for block_state, stream in zip(state.block_states, _BLOCK_STREAMS, strict=True)
        )

        def update_scores(scores: Any) -> Any:
            estimate = self._estimate_scores(state, model_args, model_kwargs)
            rate = 1 / jnp.minimum(nuts.i // _SCORE_INTERVAL + 1, _SCORE_WINDOW)
            return jax.tree.map(
                lambda old, new: jnp.where(jnp.isfinite(new), old + rate * (new - old), old), scores, estimate
            )

        should_update = (nuts.i < self._num_warmup) & (nuts.i % _SCORE_INTERVAL == 0)
        scores = apply_if(should_update, update_scores, state.scores)
        adapted = nuts.adapt_state
        augmented = _add_fisher_information(adapted, scores, state.z)
        new_state = super().sample(
            state._replace(block_states=(nuts._replace(adapt_state=augmented), assignments)),
            model_args,
            model_kwargs,
        )
        nuts, assignments = new_state.block_states
        # Restore each matrix that NUTS did not change, and keep those that it adapted.
        restored = jax.tree.map(
            lambda old, used, new: jnp.where((new == used).all(), old, new),
            *(
                (adapt_state.inverse_mass_matrix, adapt_state.mass_matrix_sqrt)
                for adapt_state in (adapted, augmented, nuts.adapt_state)
            ),
        )
        nuts = nuts._replace(
            adapt_state=nuts.adapt_state._replace(
                inverse_mass_matrix=restored[0], mass_matrix_sqrt=restored[1]
            )
        )
        return new_state._replace(block_states=(nuts, assignments), scores=scores)

    def _estimate_scores(self, state: CompositeState, args: Any, kwargs: Any) -> Any:
        """Return a noisy estimate of `CompositeState.scores`, from items simulated under random labels."""
        (nuts, _), (block, _) = self.blocks
        key = jax.random.fold_in(state.rng_key, _SCORE_STREAM)

        def sum_log_likelihoods(z: dict[str, Array]) -> dict[str, Array]:
            trace = block.get_trace(
                args, kwargs, state.block_states[1].z | nuts.get_constrain_fn(args, kwargs)(z)
            )
            slot_sums, keys = {}, jax.random.split(key)
            for sites in block.block_sites:
                max_components, shape = sites.get_max_components(trace), state.z[sites.labels].shape
                labels = (
                    jax.random.randint(keys[0], (), 0, max_components) + np.arange(np.prod(shape))
                ) % max_components
                distribution = (
                    get_block_calls(trace)[sites.labels].component(labels.reshape(shape)).expand(shape)
                )
                try:
                    terms = distribution.log_prob(lax.stop_gradient(distribution.sample(keys[1]))).ravel()
                except NotImplementedError:  # no `sample` method, so only NUTS adapts the mass matrix
                    terms = jnp.zeros(len(labels))
                counts = jnp.bincount(labels, length=max_components)
                slot_sums[sites.labels] = backend.sum_segments(terms, labels, max_components) / jnp.sqrt(
                    counts.clip(1)
                )
            return slot_sums

        jacobian = jax.jacfwd if self._is_forward_mode else jax.jacrev
        # The mean absolute value, scaled to a normal's standard deviation, is robust to outlying empty atoms.
        return jax.tree.map(
            lambda x: jnp.abs(x) * (np.pi / 2) ** 0.5, jacobian(sum_log_likelihoods)(state.block_states[0].z)
        )

    def postprocess_fn(self, model_args: Any, model_kwargs: Any) -> Callable[..., Any]:
        base_postprocess = super().postprocess_fn(model_args, model_kwargs)

        def postprocess_draw(z: dict[str, Array]) -> dict[str, Array]:
            draw = dict(base_postprocess(z))
            for sites in self._assignments.block_sites:
                sizes = jnp.bincount(z[sites.labels].ravel(), length=z[sites.measure].shape[-1])
                draw[f"{sites.likelihood}_num_components"] = (sizes > 0).sum()
                if not self._keep_labels:
                    del draw[sites.labels]
            return draw

        return postprocess_draw


def _add_fisher_information(adapted: HMCAdaptState, scores: Any, z: dict[str, Array]) -> HMCAdaptState:
    """Add the Fisher information under the labels in `z` to the diagonal mass matrices of `adapted`."""

    def compute_information(name: str) -> Any:
        site_scores = {labels: by_site[name] for labels, by_site in scores.items()}
        return sum(
            jnp.tensordot(
                jnp.bincount(z[labels].ravel(), length=len(score)).astype(float), score**2, 1
            ).ravel()
            for labels, score in site_scores.items()
        )

    inverse_mass, mass_sqrt = dict(adapted.inverse_mass_matrix), dict(adapted.mass_matrix_sqrt)
    for names, variance in adapted.inverse_mass_matrix.items():
        if variance.ndim == 1:
            mass = 1 / variance + jnp.concatenate([compute_information(name) for name in names])
            inverse_mass[names], mass_sqrt[names] = 1 / mass, jnp.sqrt(mass)
    return adapted._replace(inverse_mass_matrix=inverse_mass, mass_matrix_sqrt=mass_sqrt)
