"""gensim's online variational HDP, with its defaults."""

import math
from collections import Counter

from gensim.models import HdpModel

from benchmarks.datasets import Ragged
from benchmarks.harness import Result
from benchmarks.metrics import compute_perplexity
from benchmarks.timing import time_call

CHUNK_SIZE = 256


def measure_topic_curve(train: Ragged, test: Ragged, num_words: int, checkpoints: list[int]) -> Result:
    """Fit and score a new model for each number of passes over the corpus in `checkpoints`."""
    word_counts = [sorted(Counter(words.tolist()).items()) for words in train]
    id_to_word = {word: str(word) for word in range(num_words)}
    points = []
    for num_passes in checkpoints:
        num_chunks = num_passes * math.ceil(len(word_counts) / CHUNK_SIZE)
        model, seconds = time_call(
            HdpModel, word_counts, id_to_word, max_chunks=num_chunks, chunksize=CHUNK_SIZE, random_state=0
        )
        prior, topics = model.hdp_to_lda()
        score = compute_perplexity(topics / topics.sum(axis=1, keepdims=True), prior, test)
        points.append({"sweeps": num_passes, "seconds": seconds, "perplexity": score, "topics": len(topics)})
    return {"points": points, "compile": 0.0}
