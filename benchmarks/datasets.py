"""Readers, splits and synthetic data. All functions return plain NumPy arrays."""

import argparse
import csv
import gzip
import json
import re
import string
from pathlib import Path

import numpy as np

Ragged = list[np.ndarray]

ALPHABET = " " + string.ascii_lowercase


def parse_corpus_directory(text: str) -> Path:
    """Parse a command-line argument as a directory that `load_corpus` can read."""
    for name in ("docs.ldac.gz", "vocab.txt"):
        if not Path(text, name).is_file():
            raise argparse.ArgumentTypeError(f"{text} has no {name}")
    return Path(text).resolve()


def load_corpus(directory: Path | None) -> tuple[str, Ragged, int]:
    """Return a corpus's name, documents (word ids) and vocabulary size. None is the default corpus."""
    if directory is None:
        return "sotu", *load_state_of_the_union()
    documents = []
    with gzip.open(directory / "docs.ldac.gz", "rt") as file:
        for line in file:
            ids_and_counts = np.array(line.replace(":", " ").split()[1:], dtype=np.int64)
            documents.append(ids_and_counts[::2].repeat(ids_and_counts[1::2]))
    return directory.name, documents, len((directory / "vocab.txt").read_bytes().splitlines())


def load_years(directory: Path | None) -> np.ndarray:
    """Return the year of each document that `load_corpus` returns."""
    if directory is not None:
        return np.loadtxt(directory / "years.txt", dtype=np.int64)
    from models.state_of_the_union import load_passages

    corpus = load_passages()
    return corpus.times[corpus.lengths > 0].astype(np.int64)


def load_state_of_the_union() -> tuple[Ragged, int]:
    """Return the non-empty State of the Union passages and their vocabulary size."""
    from models.state_of_the_union import load_passages

    counts = load_passages().counts().sorted_indices()
    documents = np.split(counts.indices.repeat(counts.data), counts.sum(1).cumsum()[:-1])
    return [words for words in documents if len(words)], counts.shape[1]


def split_train_test(documents: Ragged, seed: int = 0) -> tuple[Ragged, Ragged]:
    """Hold out 10% of `documents`. Tokens are shuffled, so any half of a document is a uniform sample."""
    rng = np.random.default_rng(seed)
    shuffled_tokens = list(map(rng.permutation, documents))
    shuffled_documents = [shuffled_tokens[index] for index in rng.permutation(len(shuffled_tokens))]
    num_test = len(shuffled_documents) // 10
    return shuffled_documents[num_test:], shuffled_documents[:num_test]


def generate_sequences(lengths: list[int], ar_coefficient: float = 0.0, seed: int = 0) -> Ragged:
    """Generate 4 Gaussian channels from 10 states of mean duration 20; AR(1) if `ar_coefficient` > 0."""
    from scipy.signal import lfilter

    rng = np.random.default_rng(seed)
    means = rng.normal(scale=3, size=(10, 4))
    sequences = []
    for length in lengths:
        jumps = (rng.random(length) < 0.05) * rng.integers(1, 10, length)
        states = (rng.integers(10) + jumps.cumsum()) % 10
        inputs = (1 - ar_coefficient) * means[states] + rng.normal(size=(length, 4))
        sequences.append(lfilter([1], [1, -ar_coefficient], inputs, axis=0).astype(np.float32))
    return sequences


def pad_sequences(sequences: Ragged) -> tuple[np.ndarray, np.ndarray]:
    """Return `sequences` as one [sequence, step, channel] array, and the mask of non-padding steps."""
    lengths = np.array([len(sequence) for sequence in sequences])
    mask = np.arange(lengths.max()) < lengths[:, None]
    padded = np.zeros((*mask.shape, sequences[0].shape[1]))
    padded[mask] = np.concatenate(sequences)
    return padded, mask


def load_mocap6(directory: Path) -> tuple[Ragged, Ragged]:
    """Return six motion-capture recordings, and each step's action as the data set's authors labelled it."""
    sensors = np.loadtxt(directory / "sensor_data_per_tstep.csv", delimiter=",", skiprows=1)
    with open(directory / "actions_per_tstep.csv", newline="") as file:
        actions = np.array([row["action_name"] for row in csv.DictReader(file)])
    starts = np.flatnonzero(np.diff(sensors[:, 0])) + 1
    return np.split(sensors[:, 2:], starts), np.split(actions, starts)


def load_alice(directory: Path) -> np.ndarray:
    """Return the lower-cased text as indices into ALPHABET, with each run of non-letters as one space."""
    text = " ".join(re.findall("[a-z]+", (directory / "alice29.txt").read_text("latin-1").lower()))
    return np.array([ALPHABET.index(character) for character in text])


def load_well_log(directory: Path) -> tuple[np.ndarray, list[list[int]]]:
    """Return every sixth reading, which is the annotated series, and each annotator's change points."""
    annotations = json.loads((directory / "annotations.json").read_text())
    return np.loadtxt(directory / "well_log.txt")[::6, None], list(annotations.values())


def load_earthquakes(directory: Path) -> np.ndarray:
    """Return the yearly counts of major earthquakes, [year, 1]."""
    return np.loadtxt(directory / "earthquakes.csv", delimiter=",", skiprows=1, dtype=np.int64)[:, 1:]
