"""Parse the LDA-C and UCI bag-of-words formats."""

import os
import re
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from bnp_jax.data.limits import validate_size
from bnp_jax.data.text_files import Path, read_text
from bnp_jax.data.tokens import resolve_id_vocabulary
from bnp_jax.data.vocabulary_files import read_vocabulary, validate_no_header, validate_word_order

_MAX_EMPTY_DOCUMENTS = 1_000_000  # without a limit, a short header could allocate gigabytes
_NUMBER = r"[0-9]{1,18}"  # 18 digits always fit int64
_LDAC_LINE = rf"{_NUMBER}(?:[ \t]+{_NUMBER}:{_NUMBER})*"
_UCI_LINE = rf"{_NUMBER}[ \t]+{_NUMBER}[ \t]+{_NUMBER}"


def read_ldac(path: Path, vocabulary: Any) -> tuple[sparse.coo_array, pd.Index]:
    """Read counts [G, V] and vocabulary [V] from one line per document: `pairs id:count ...`, ids from 0."""
    validate_word_order(vocabulary)
    text = read_text(path)
    numbers = _parse_integers(
        text, _LDAC_LINE, "'pairs id:count id:count ...', or '0' for an empty document", path
    )
    pair_counts = np.array([line.count(":") for line in text.split("\n")[:-1]])
    line_offsets = np.cumsum(2 * pair_counts + 1) - (2 * pair_counts + 1)
    if (is_mismatched := numbers[line_offsets] != pair_counts).any():
        row = is_mismatched.argmax()
        raise ValueError(
            f"{path}, line {row + 1}: declares {numbers[line_offsets[row]]} pairs but has {pair_counts[row]}"
        )
    word_ids, counts = np.delete(numbers, line_offsets).reshape(-1, 2).T
    rows = np.repeat(np.arange(len(pair_counts)), pair_counts)
    words = resolve_id_vocabulary(
        word_ids, read_vocabulary(vocabulary), lambda index: f"{path}, line {rows[index] + 1}"
    )
    _validate_total_count(counts, rows + 1, path)
    if isinstance(vocabulary, str | os.PathLike):
        validate_no_header(vocabulary, words, word_ids)
    return sparse.coo_array((counts, (rows, word_ids)), shape=(len(pair_counts), len(words))), words


def read_uci(path: Path, vocabulary: Any) -> tuple[sparse.coo_array, pd.Index | None]:
    """Read counts [G, V] and vocabulary from three header lines, then `document word count`, ids from 1."""
    validate_word_order(vocabulary)
    *header, body = read_text(path).split("\n", 3)
    expected = "a header of three lines with one number each: documents, words, entries"
    sizes = _parse_integers("\n".join([*header, ""]), _NUMBER, expected, path).tolist()
    if len(sizes) < 3:
        raise ValueError(f"{path}, line {len(sizes) + 1}: the file ends, but expected {expected}")
    for line, (parameter, size) in enumerate(
        zip(("num_groups", "num_words", "num_items"), sizes, strict=True), start=1
    ):
        validate_size(f"{path}, line {line}", **{parameter: size})
    if sizes[0] > max(_MAX_EMPTY_DOCUMENTS, 10 * body.count("\n")):
        raise ValueError(
            f"{path}, line 1: declares {sizes[0]:,} documents, nearly all of which would be empty"
        )
    entries = _parse_integers(body, _UCI_LINE, "'document word count'", path, first_line=4).reshape(-1, 3)
    if len(entries) != sizes[2]:
        raise ValueError(f"{path}, line 3: declares {sizes[2]:,} entries but the file has {len(entries):,}")
    if (is_out_of_range := (entries[:, :2] < 1) | (entries[:, :2] > sizes[:2])).any():
        row, axis = np.argwhere(is_out_of_range)[0]
        raise ValueError(
            f"{path}, line {row + 4}: the {('document', 'word')[axis]} id {entries[row, axis]} "
            f"is out of range; UCI ids run from 1 to the header's {sizes[axis]}"
        )
    words = read_vocabulary(vocabulary)
    if words is not None and len(words) != sizes[1]:
        raise ValueError(
            f"{path}, line 2: declares {sizes[1]:,} words but the vocabulary has {len(words):,}"
            + f"; remove its first line, {words[0]!r}, if that is a header" * (len(words) == sizes[1] + 1)
        )
    rows, word_ids, counts = entries.T
    _validate_total_count(counts, np.arange(len(counts)) + 4, path)
    return sparse.coo_array((counts, (rows - 1, word_ids - 1)), shape=tuple(sizes[:2])), words


def _parse_integers(
    text: str, line_pattern: str, expected: str, path: Path, first_line: int = 1
) -> np.ndarray:
    """Validate that each line of `text` matches `line_pattern`, and return all the numbers as int64."""
    # Possessive quantifiers are avoided, as Python 3.11.2 matches them incorrectly.
    if invalid_line := re.search(rf"^(?![ \t]*{line_pattern}[ \t]*\n|\Z)", text, re.MULTILINE):
        start = invalid_line.start()
        line = text[start : text.index("\n", start)].strip()
        prefix = re.match(line_pattern, line)
        excerpt = line[max(0, prefix.end() - 20) if prefix else 0 :][:60]
        actual = repr(excerpt) if line else "a blank line"
        line_number = first_line + text.count("\n", 0, start)
        raise ValueError(f"{path}, line {line_number}: found {actual}, but expected integers as {expected}")
    return np.fromstring(text.replace(":", " "), dtype=np.int64, sep=" ")


def _validate_total_count(counts: np.ndarray, line_numbers: np.ndarray, path: Path) -> None:
    if not counts.any():
        raise ValueError(f"{path}: no data, every document is empty")
    validate_size(
        f"{path} (largest count on line {line_numbers[counts.argmax()]})", num_items=counts.sum(dtype=float)
    )
