"""Word matching, swapping, and `fairdyn augment`."""

import gzip
import itertools
import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fairdyn.debiasing.augmentation import augment
from fairdyn.debiasing.matching import WordMatcher, find_sentence_ends
from fairdyn.debiasing.swapping import WordSwapper
from tests.support.commands import invoke_cli
from tests.support.debiasing import count_resolved_pronouns, read_winobias_pairs


@pytest.fixture(scope="module")
def swapper(word_lists):
    return WordSwapper(data_dir=word_lists)


@pytest.fixture
def run_augment(word_lists):
    def invoke_augment(corpus, output, *options, status=0):
        return invoke_cli("augment", corpus, "--out", output, "--data-dir", word_lists, *options, status=status)

    return invoke_augment


VOCABULARY = ["he", "her", "old man", "man", "old", "\u043e\u043d"]
FRAGMENTS = [*VOCABULARY, "He", "OLD", "\u041e\u043d", "t", "\xe9", "_", "2", " ", " ", "\u2019", "\U0001f600", "\n"]


@given(st.lists(st.sampled_from(FRAGMENTS), max_size=40).map("".join))
def test_matcher_equals_regular_expression(text):
    matcher = WordMatcher(VOCABULARY)
    expected = re.finditer(rf"\b({'|'.join(matcher.entries)})\b", text, re.IGNORECASE)
    actual = [(start, end, matcher.entries[entry]) for start, end, entry in zip(*matcher.find_matches(text))]
    assert actual == [(*match.span(), match[0].lower()) for match in expected]


def test_sentence_ends_skip_titles_and_decimals():
    text = 'Dr. Lee paid 3.50! "Why?" Mrs. Day asked\nGood.'
    assert [text[:end][-4:] for end in find_sentence_ends(text)] == [".50!", "Why?", "ked\n", "ood."]


@pytest.mark.parametrize(
    "text, expected",
    [
        ("He said: \u201cSHE\u2019s the man!\u201d", "She said: \u201cHE\u2019s the woman!\u201d"),
        ("The theme, manual and he\u0301ros stay.", "The theme, manual and he\u0301ros stay."),
        ("Mr. Day and Mrs Day", "Mrs. Day and Mr Day"),
        ("I miss the host.", "I miss the host."),
        ("A gentleman saw an aunt.", "A lady saw an uncle."),
        ("I saw her.", "I saw him."),
        ("Her dog bit HER OWNER", "His dog bit HIS OWNER"),
        ("I asked her to read her book to her", "I asked him to read his book to him"),
        ("They gave her advice and made her happy.", "They gave him advice and made him happy."),
        ("I called her back about her back.", "I called him back about his back."),
        ("I thanked her warmly for her lovely gift.", "I thanked him warmly for his lovely gift."),
        ("The fault is his, and his dog is hers.", "The fault is hers, and her dog is his."),
        ("A friend of his was his then wife.", "A friend of hers was her then wife."),
        ("his or her coat, her/his hat", "her or his coat, his/her hat"),
    ],
)
def test_swap_keeps_case_and_resolves_pronouns(swapper, text, expected):
    assert swapper.swap(text) == expected


def test_swap_batch_keeps_records_apart(swapper):
    for texts in (["I saw her", "dog", ""], ["he\0she", "her"]):
        assert swapper.swap_batch(texts) == [swapper.swap(text) for text in texts]


def test_pronoun_resolution_on_winobias_test_split(public_data):
    counts = count_resolved_pronouns(WordSwapper(data_dir=public_data), read_winobias_pairs(public_data, "test"))
    assert counts["her"][1] > 400 and counts["his"][1] > 100
    assert counts["her"][0] / counts["her"][1] > 0.97
    assert counts["his"][0] == counts["his"][1]


def test_custom_classes_rotate_and_fix_articles():
    swapper = WordSwapper({"young": ["young", "child"], "middle": ["mature", "adult"], "old": ["old", "senior"]})
    assert swapper.swap("An old man, a child and her adult son") == "A young man, an adult and her senior son"


def test_augment_function_is_lazy(word_lists):
    texts = itertools.cycle(["he left", "rain"])
    assert list(itertools.islice(augment(texts, data_dir=word_lists), 4)) == ["he left", "she left", "rain", "he left"]
    assert next(augment(texts, two_sided=False, data_dir=word_lists)) == "she left"


def test_text_corpus_keeps_line_endings(run_augment, tmp_path):
    (tmp_path / "in.txt").write_bytes(b"\xef\xbb\xbfHe left.\r\n\r\nRain.\r\nCaf\xc3\xa9 man")
    output = run_augment(tmp_path / "in.txt", tmp_path / "two.txt")
    assert "2 of 4 records. Wrote 6" in output
    expected = "He left.\r\nShe left.\r\n\r\nRain.\r\nCaf\xe9 man\nCaf\xe9 woman\n"
    assert (tmp_path / "two.txt").read_bytes() == expected.encode()
    run_augment(tmp_path / "in.txt", tmp_path / "one.txt.gz", "--one-sided")
    assert gzip.decompress((tmp_path / "one.txt.gz").read_bytes()).startswith(b"She left.\r\n\r\nRain.")


def test_json_lines_keep_other_fields(run_augment, tmp_path):
    lines = [
        '{"id": 1.50, "body": "a \\"man\\"\\nleft \\u00e9", "note": "he"}',
        '{"title": "he", "body": "he"}',
        '{"body": "he\\/she \\ud800"}',
        '{"body": null}',
    ]
    (tmp_path / "in.jsonl.gz").write_bytes(gzip.compress("\n".join([*lines, "", ""]).encode()))
    run_augment(tmp_path / "in.jsonl.gz", tmp_path / "out.jsonl", "--one-sided", "--column", "body")
    actual = (tmp_path / "out.jsonl").read_text().strip().splitlines()
    assert actual[0] == lines[0].replace("man", "woman")
    assert list(map(json.loads, actual[1:])) == [
        {"title": "he", "body": "she"},
        {"body": "she/he \ud800"},
        {"body": None},
    ]


@pytest.mark.parametrize("text_type", [pa.string(), pa.large_string(), pa.dictionary(pa.int32(), pa.string())])
def test_parquet_keeps_schema_and_order(run_augment, tmp_path, text_type):
    table = pa.table({"id": range(3000), "text": pa.array(["he left", None, "rain"] * 1000, text_type)})
    pq.write_table(table, tmp_path / "in.parquet")
    run_augment(tmp_path / "in.parquet", tmp_path / "out.parquet")
    actual = pq.read_table(tmp_path / "out.parquet")
    assert actual.schema == table.schema
    assert actual["text"].to_pylist() == ["he left", "she left", None, "rain"] * 1000
    assert actual["id"].to_pylist()[-4:] == [2997, 2997, 2998, 2999]


@pytest.mark.parametrize(
    "name, content, output_name, message",
    [
        ("in.txt", b"", "out.txt", "is empty: 0 of its 0 records"),
        ("in.txt", b"\n \n", "out.txt", "is empty: 0 of its 2 records"),
        ("in.txt", "he".encode("utf-16"), "out.txt", "is not UTF-8"),
        ("in.txt", b"he", "in.txt", "would overwrite the corpus"),
        ("in.txt", b"he", "out.parquet", "names a Parquet file, and the corpus is text"),
        ("in.jsonl", b'{"text": "he"}\n{"text"\n', "out.jsonl", "line 2: not one JSON object"),
        ("in.jsonl", b'{"body": "he"}\n', "out.jsonl", "has no column 'text'; its columns are body"),
        ("in.jsonl", b'{"text": 1}\n', "out.jsonl", "text must be text, got int"),
        ("in.parquet", b"he", "out.parquet", "not a readable Parquet file"),
    ],
)
def test_bad_corpus_names_cause_and_writes_nothing(run_augment, tmp_path, name, content, output_name, message):
    (tmp_path / name).write_bytes(content)
    assert message in run_augment(tmp_path / name, tmp_path / output_name, status=2)
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [(name, content)]
