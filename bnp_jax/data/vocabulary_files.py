"""Read a vocabulary file, one word per line, and detect the layouts that would shift or alter the words."""

import os
import re
from typing import Any

import numpy as np
import pandas as pd

from bnp_jax.data.labels import build_vocabulary, is_default, is_permutation
from bnp_jax.data.text_files import Path, read_text

_QUOTED_WORDS = (re.compile(r'"((?:[^"]|"")+)"'), re.compile(r"'((?:[^']|'')+)'"))
# A delimiter, or a number beside the word. Phrases such as "new york" and numbers such as 1,000 are words.
_MULTIPLE_COLUMNS = re.compile(r"[,;|]|^\d+(?:[.)]? +|[:=] *)\S|\S(?: +|[:=] *)\d+(?:\.\d+)?$")
_HEADER = re.compile(
    r"(?i)#+\s.+|```.*|sep=.|v1|x|vocab.*"
    r"|(?:word|term|token|feature|lemma|type|name)s?(?:[ _]?(?:list|name)s?)?"
)
_HEADER_FORMATS = ("[A-Z].|.[A-Z]", r"\s", "^#.")  # capitals, a phrase or a comment, if no other line has one
_SPECIAL_TOKEN = re.compile(r"<\S+>|\[\S+\]|_+\w+|UNK|PAD")
_MIN_WORDS_FOR_EVIDENCE = 10


def read_vocabulary(source: Any) -> pd.Index | None:
    """Read a vocabulary from a sequence or mapping of words, or from a file with one word per line."""
    if not isinstance(source, str | os.PathLike):
        return None if source is None else build_vocabulary(source)
    lines = [line.strip() for line in read_text(source).split("\n")[:-1]]
    if len(lines) > 1 and all(line.endswith((",", ";")) for line in lines):  # an empty second column
        lines = [line[:-1].rstrip() for line in lines]
    words = _remove_quotes(lines)
    has_columns = [_MULTIPLE_COLUMNS.search(word) is not None for word in words]
    is_multicolumn = 2 * sum(has_columns) > len(words) > 1
    line_numbers: dict[str, int] = {}
    for line_number, word in enumerate(words, start=1):
        if not word:
            raise ValueError(
                f"{source}, line {line_number}: a blank line would shift the ids of the words after it"
            )
        if "\t" in word or (is_multicolumn and has_columns[line_number - 1]):
            raise ValueError(
                f"{source}, line {line_number}: {word[:60]!r} has several columns; keep only that of the "
                "words, or pass the words as a list"
            )
        if line_numbers.setdefault(word, line_number) != line_number:
            hint = "; remove line 1 if it is a header" * (line_numbers[word] == 1)
            raise ValueError(
                f"{source}, line {line_number}: {word!r} is a duplicate of line {line_numbers[word]}{hint}"
            )
    return build_vocabulary(words)


def validate_word_order(source: Any) -> None:
    """Raise if `source`, which names word ids, is a Series whose index contradicts its order."""
    if isinstance(source, pd.Series) and is_permutation(source.index) and not is_default(source.index):
        raise ValueError(
            "vocabulary is a Series whose index could be either the word ids or row numbers: pass "
            ".to_dict() to match by id, or .to_numpy() to match by position"
        )


def validate_no_header(path: Path, vocabulary: pd.Index, word_ids: np.ndarray) -> None:
    """Raise if the first line of the file at `path` appears to be a header, given the `word_ids` in use.

    A header leaves the last word unused, but so can a subset of a corpus, so more evidence is required.
    """
    used_count = int(word_ids.max(initial=-1)) + 1
    first_word, other_words = vocabulary[0], vocabulary[1:]
    if used_count in (0, len(vocabulary)) or _SPECIAL_TOKEN.fullmatch(first_word):
        return
    is_formatted_differently = any(
        re.search(pattern, first_word) and not other_words.str.contains(pattern).any()
        for pattern in _HEADER_FORMATS
    )
    is_only_last_unused = used_count == len(other_words) and np.bincount(word_ids).all()
    breaks_sort_order = other_words.is_monotonic_increasing and first_word > other_words[0]
    has_evidence = len(other_words) >= _MIN_WORDS_FOR_EVIDENCE and (is_only_last_unused or breaks_sort_order)
    if (
        _HEADER.fullmatch(first_word)
        or first_word == str(len(other_words))
        or is_formatted_differently
        or has_evidence
    ):
        raise ValueError(
            f"{path}, line 1: {first_word[:60]!r} looks like a header, which would shift every word: the "
            f"file has {len(vocabulary):,} lines, but the documents' ids end at {used_count - 1:,}. Remove "
            "the line, or pass the words as a list if it is one of them"
        )


def _remove_quotes(lines: list[str]) -> list[str]:
    """Unquote `lines` if most are quoted. A few quoted lines are tokens that contain quotation marks."""
    for pattern in _QUOTED_WORDS:
        matches = [pattern.fullmatch(line) for line in lines]
        if 2 * sum(match is not None for match in matches) > len(lines):
            return [
                line if match is None else match[1].replace(2 * line[0], line[0])
                for line, match in zip(lines, matches, strict=True)
            ]
    return lines
