import gzip

import pytest

from bnp_jax.data import Corpus

FILES = {"ldac": "2 2:1 0:2\n0\n1 1:3\n", "uci": "3\n3\n3\n1 3 1\n1 1 2\n3 2 3\n"}


def write_and_load(tmp_path, kind, text, words=None):
    (tmp_path / "docs").write_bytes(text.encode())
    if words is not None:
        (tmp_path / "words").write_bytes(words.encode())
    vocabulary = None if words is None else tmp_path / "words"
    return getattr(Corpus, f"from_{kind}")(tmp_path / "docs", vocabulary=vocabulary)


@pytest.mark.parametrize("kind", FILES)
@pytest.mark.parametrize(
    "transform",
    [
        str,
        str.rstrip,
        lambda text: "\ufeff" + text,
        lambda text: text + "\n \n",
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", " \n"),
        lambda text: text.replace(" ", "\t"),
    ],
)
def test_whitespace_line_endings_and_bom_are_accepted(tmp_path, kind, transform):
    corpus = write_and_load(tmp_path, kind, transform(FILES[kind]), transform("café\nnull\nnaïve\n"))
    assert corpus.counts().toarray().tolist() == [[2, 0, 1], [0, 0, 0], [0, 3, 0]]
    assert corpus.vocabulary.tolist() == ["café", "null", "naïve"]


@pytest.mark.parametrize("kind", FILES)
def test_gzip_files_load_unless_truncated(tmp_path, kind):
    reader, path = getattr(Corpus, f"from_{kind}"), tmp_path / "docs.gz"
    path.write_bytes(gzip.compress(FILES[kind].encode()))
    assert reader(str(path), vocabulary=list("abc")).lengths.tolist() == [3, 0, 3]
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(ValueError, match=r"docs\.gz: not a complete gzip"):
        reader(path)


@pytest.mark.parametrize(
    ("kind", "text", "words", "message"),
    [
        ("ldac", "", None, "docs: no data"),
        ("ldac", "0\n0\n", None, "docs: no data"),
        ("ldac", "1 0:1\n\n1 0:1\n", None, "docs, line 2: found a blank line"),
        ("ldac", "1 0:1\n1 0:0.5\n", None, "docs, line 2: .*0:0.5"),
        ("ldac", "1 0:1\n3 0:1\n", None, "docs, line 2: declares 3 pairs but has 1"),
        ("ldac", "0\n1 2:1\n", "a\nb\n", "docs, line 2: .*out of range"),
        ("ldac", "1 99999999999:1\n", None, "docs, line 1: .*limit"),
        ("ldac", "1 0:99999999999\n", None, "line 1.*limit"),
        ("ldac", "1 0:1\n", "a\n\nb\n", "words, line 2: a blank line"),
        ("ldac", "1 0:1\n", "a\nb\na\n", "words, line 3: 'a' is a duplicate of line 1"),
        ("ldac", "1 0:1\n", "a\nb\t17\n", "words, line 2: .*several columns"),
        ("uci", "99999999\n1\n1\n1 1 1\n", None, "docs, line 1: declares 99,999,999 documents"),
        ("uci", "1\n1\n1999999999\n1 1 1\n", None, "docs, line 3: declares"),
        ("uci", "1\n1\n", None, "docs, line 3"),
        ("uci", "999999999999\n1\n1\n1 1 1\n", None, "docs, line 1: .*limit"),
        ("uci", "1\n1\n2\n1 1 1\n", None, "docs, line 3: declares 2 entries"),
        ("uci", "1\n1\n1\n1 0 1\n", None, "docs, line 4: the word id 0"),
        ("uci", "1\n1\n1\n1 1 -1\n", None, "docs, line 4"),
        ("uci", "1\n1\n1\n1 1 1\n", "a\nb\n", "docs, line 2: .*vocabulary has 2"),
    ],
)
def test_errors_name_the_file_and_line(tmp_path, kind, text, words, message):
    with pytest.raises(ValueError, match=message):
        write_and_load(tmp_path, kind, text, words)


def test_a_non_utf8_encoding_is_rejected(tmp_path):
    path = tmp_path / "words"
    path.write_bytes("a\ncafé\n".encode("cp1252"))
    (tmp_path / "docs").write_text(FILES["ldac"])
    with pytest.raises(ValueError, match="words, line 2: not UTF-8"):
        Corpus.from_ldac(tmp_path / "docs", vocabulary=path)


WORDS = ["pear", "apple", "fig", "plum", "lime", "kiwi", "date", "peach", "mango", "melon", "grape"]
ALL_WORDS_LDAC = "11 " + " ".join(f"{index}:1" for index in range(11))


@pytest.mark.parametrize("header", ["word", "11", "Wort", "palabra", "# from the 2020 crawl"])
def test_a_header_line_in_the_vocabulary_is_reported(tmp_path, header):
    with pytest.raises(ValueError, match=f"words, line 1: '{header}' looks like a header"):
        write_and_load(tmp_path, "ldac", ALL_WORDS_LDAC, "\n".join([header, *WORDS]))


def test_a_subset_of_a_corpus_may_leave_the_last_words_unused(tmp_path):
    assert write_and_load(tmp_path, "ldac", "2 0:1 9:1", "\n".join(WORDS)).vocabulary.tolist() == WORDS
    with pytest.raises(ValueError, match="'term' looks like a header"):
        write_and_load(tmp_path, "ldac", "2 0:1 9:1", "\n".join(["term", *WORDS]))


@pytest.mark.parametrize("layout", ["{},12", "0 {}", "{} 12", "{};noun", '"{}",12', "1. {}", "{}:3"])
def test_a_vocabulary_with_several_columns_is_reported(tmp_path, layout):
    with pytest.raises(ValueError, match=r"words, line 1: .*pear.* has several columns"):
        write_and_load(tmp_path, "ldac", ALL_WORDS_LDAC, "\n".join(map(layout.format, WORDS)))


def test_quotes_are_removed_only_if_most_lines_have_them(tmp_path):
    assert write_and_load(tmp_path, "uci", FILES["uci"], '"a"\n"b,c"\n"d""e"').vocabulary.tolist() == [
        "a",
        "b,c",
        'd"e',
    ]
    words = ['"a"', "1,000", "new york"]
    assert write_and_load(tmp_path, "uci", FILES["uci"], "\n".join(words)).vocabulary.tolist() == words


@pytest.mark.parametrize("leading_words", [["<UNK>"], ["[PAD]"], ["#covid", "#news"], ["000"], ["I"]])
def test_an_unusual_first_word_is_not_a_header(tmp_path, leading_words):
    words = leading_words + WORDS
    assert write_and_load(tmp_path, "ldac", "2 1:1 3:2", "\n".join(words)).vocabulary.tolist() == words


@pytest.mark.parametrize("layout", ["{},", '"{}";'])
def test_a_delimiter_after_every_word_is_removed(tmp_path, layout):
    corpus = write_and_load(tmp_path, "ldac", ALL_WORDS_LDAC, "\n".join(map(layout.format, WORDS)))
    assert corpus.vocabulary.tolist() == WORDS


def test_a_code_fence_around_the_vocabulary_is_reported(tmp_path):
    with pytest.raises(ValueError, match="line 1: '```text' looks like a header"):
        write_and_load(tmp_path, "ldac", ALL_WORDS_LDAC, "\n".join(["```text", *WORDS, "```"]))
