"""The topics of single draws, for a sampler that integrated them out and stored only the labels.

Shapes: K topics, V words.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from bnp_jax.data import Data
from bnp_jax.families.categorical import compute_pseudo_counts
from bnp_jax.families.padding import pad_array
from bnp_jax.families.rows import Rows
from bnp_jax.infer.running.draw_storage import Draw, Parameters


class TopicDraw(NamedTuple):
    """A draw that has all its labels, and its sparse token counts [V, K]."""

    draw: Draw
    counts: sparse.csr_array

    @classmethod
    def from_draw(cls, draw: Draw, data: Data) -> "TopicDraw":
        shape = len(draw.parameters.hyperparameters["log_word_prior"]), len(draw.sizes)
        cells = data.values.reshape(-1).astype(np.int32), draw.labels.astype(np.int32)
        return cls(draw, sparse.coo_array((np.ones(data.num_items, np.int32), cells), shape).tocsr())

    def compute_parameters(self, words: np.ndarray) -> Parameters:
        """Return the draw's parameters, with its log mean topics at `words` [n] as the components [K, n]."""
        prior = compute_pseudo_counts(self.draw.parameters.hyperparameters, np)
        probs = (self.counts[words].toarray() + prior[words, None]) / (self.draw.sizes + prior.sum())
        return self.draw.parameters._replace(components=np.log(probs.T).astype(np.float32))


def restrict_vocabulary(rows: Rows, num_words: int) -> tuple[Rows, np.ndarray]:
    """Return `rows` as indices into the words that they use, and those words, padded to min(N, V)."""
    words, indices = np.unique(rows.values, return_inverse=True)
    restricted = rows._replace(values=indices.reshape(rows.values.shape).astype(np.int32))
    return restricted, pad_array(words, min(len(rows.values), num_words))
