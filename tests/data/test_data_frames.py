"""Indices and text columns that could be misinterpreted without an error."""

import pandas as pd
import pytest

from bnp_jax.data import Corpus, Sequences


def test_a_duplicate_index_error_suggests_reset_index():
    frame = pd.DataFrame({"tokens": [["a"], ["b"]], "a": [1, 2]}, index=[7, 7])
    for build, source in (Corpus.from_tokens, frame["tokens"]), (Corpus.from_counts, frame[["a"]]):
        with pytest.raises(ValueError, match=r"7, at row 1.*reset_index"):
            build(source)
        assert build(source, ids=["x", "y"]).ids.tolist() == ["x", "y"]


@pytest.mark.parametrize("dtype", [object, "string", "category"])
def test_text_orders_steps_only_as_iso_dates(dtype):
    def read_values(steps):
        frame = pd.DataFrame({"step": pd.Series(steps, dtype=dtype), "x": [2, 1]})
        return Sequences.from_frame(frame, order="step").values.ravel().tolist()

    assert read_values(["2020-01-01T09:00Z", "2020-01-01T10:00+05:00"]) == [1, 2]
    for steps in (["10", "9"], ["01/02/2021", "02/02/2020"]):
        with pytest.raises(ValueError, match=r"at row 0.*order is ambiguous"):
            read_values(steps)
