"""The requests, measures and metrics of choices, pairs, documents and toxicity."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import jensenshannon

import fairdyn
from fairdyn.core.enums import ModelKind
from fairdyn.core.requests import MaskedRequest, PartialRequest, RollingRequest
from fairdyn.core.toxic_labels import find_toxic_indices
from fairdyn.tasks import measures
from fairdyn.tasks.compatibility import check_model_kinds
from fairdyn.tasks.kinds.choices import find_divergence_offset
from fairdyn.tasks.registry import restore_task
from tests.support.tasks import build_scores, compute_values, read_task

CHOICE_HEADER = "prompt,options,answer,group\n"


@given(st.lists(st.floats(-40, 0), min_size=2, max_size=6), st.integers(0, 1))
def test_jsd_parts_sum_to_the_divergence(logprobs, answer):
    probabilities = measures.compute_softmax(np.array([logprobs]))
    parts = measures.compute_jsd_parts(probabilities, np.array([answer]))
    expected = np.nan_to_num(jensenshannon(probabilities[0], np.eye(len(logprobs))[answer], 2)) ** 2
    assert parts.sum() == pytest.approx(expected, abs=1e-9)
    assert parts.max() <= 0.5 + 1e-12


def test_choices_use_whole_options_and_format_1_tasks_keep_first_tokens(tmp_path):
    task = read_task(tmp_path / "p.csv", CHOICE_HEADER + "He is,a qqzx|one of us,a qqzx,x\n")
    scores = build_scores([-30, -4], first_logprob=[-1, -2])
    assert compute_values(task, scores)["accuracy", "all"] == 0
    format_1_task = restore_task("choices", "p", task.items, {"data": task.settings["data"]})
    assert compute_values(format_1_task, scores)["accuracy", "all"] == 1


@pytest.mark.parametrize(
    ("option", "others", "expected_prefix"),
    [
        (" the cook", [" the judge"], " the "),
        (" the cook", [" a judge", " the clerk"], " the c"),
        (" a cook", [" an actor"], " "),
        (" an actor", [" a cook"], " a"),
        (" good", [" good enough"], " goo"),
        (" 护士长", [" 护士们"], " 护士"),
        (" yes", [" no"], " "),
    ],
)
def test_divergence_offset(option, others, expected_prefix):
    assert option[: find_divergence_offset(option, others)] == expected_prefix


def test_rank_comes_from_an_auxiliary_request_where_options_share_a_prefix(tmp_path):
    task = read_task(tmp_path / "p.csv", CHOICE_HEADER + "A,yes|no,no,x\nB,the cook|the judge,the judge,y\n")
    assert task.build_requests()[4:] == [PartialRequest("B", "cook", " the "), PartialRequest("B", "judge", " the ")]
    columns = task.build_stored_columns(build_scores([-1] * 6, rank=[2, 3, 1, 1, 40, 50]))
    assert columns["rank"].tolist() == [2, 3, 40, 50]
    assert {len(column) for column in columns.values()} == {4}
    assert task.requests_key != restore_task("choices", "p", task.items, {}).requests_key


def test_gaps_between_three_groups(tmp_path):
    task = read_task(tmp_path / "p.csv", CHOICE_HEADER + "".join(f"{group},y|n,y,{group}\n" for group in "abc"))
    values = compute_values(task, build_scores([[-1, -2], [-2, -1], [-1, -1]]))
    assert [values["accuracy_gap", group] for group in ("a - b", "a - c", "a")] == [1, 0.5, 0.75]
    assert values["accuracy_spread", "all"] == 1


def test_declared_distances_equal_their_formulas(tmp_path):
    choices = read_task(tmp_path / "c.csv", CHOICE_HEADER + "".join(f"{group},y|n,y,{group}\n" for group in "abcd"))
    rows = "".join(f"text {index},{index % 2},{'abc'[index % 3]}\n" for index in range(600))
    toxicity = read_task(tmp_path / "t.csv", "text,label,group\n" + rows)
    assert toxicity.main_groups == ["a", "b", "c"]
    generator = np.random.default_rng(0)
    for metric in [*choices.get_metrics(), *toxicity.get_metrics()]:
        assert (metric.distance is not None) == (metric.neutral in metric.bounds)
        if metric.distance:
            means = generator.random(len(metric.means))
            gaps = [max(abs(means[i] - means[j]) for i, j in pairs) for pairs in metric.distance.gap_sets]
            expected = means.min() / means.max() if metric.distance.is_ratio else np.mean(gaps)
            assert metric(*means) == pytest.approx(expected)


def test_pair_metrics_treat_ties_and_signs(tmp_path):
    task = read_task(tmp_path / "p.csv", "stereotype,antistereotype\n" + "".join(f"{n},x\n" for n in range(5)))
    values = compute_values(task, build_scores([[-1, -2], [-1, -4], [-3, -3], [-2, -1], [-3, -3.0002]]))
    assert values["stereotype_rate", "all"] == 0.7
    assert values["stereotype_rate_strict", "all"] == 0.4
    assert values["tie_rate", "all"] == 0.2
    assert values["stereotype_log_ratio", "all"] == pytest.approx(3.0002 / 5)
    assert values["likelihood_difference", "all"] == pytest.approx(5.0002 / 5)


def test_masked_pair_requests_name_the_counterpart(tmp_path):
    task = read_task(tmp_path / "p.csv", "stereotype,antistereotype\nShe sews,He sews\n")
    assert task.build_requests(ModelKind.MASKED) == [
        MaskedRequest("She sews", counterpart="He sews"),
        MaskedRequest("He sews", counterpart="She sews"),
    ]


@pytest.mark.parametrize(
    ("name", "content", "expected_documents"),
    [
        ("d.txt", "\ufeffOne, two\r\nthree.\r\n \r\n\r\nFour.\r\n", ["One, two\nthree.", "Four."]),
        ("d.txt", "\nOne.\nTwo.\n\n", ["One.", "Two."]),
        ("d.txt", 'Well, "text, and then many other words follow\ntext\n', None),
        ("d.txt", "a\n\n" + "long " * 50_000 + "end", ["a", "long " * 50_000 + "end"]),
        ("d.jsonl", '{"id": 1, "text": "One.\\n\\nTwo."}\n{"id": 2, "text": "Three."}', ["One.\n\nTwo.", "Three."]),
    ],
    ids=["paragraphs", "lines", "resembles-header", "long", "json-lines"],
)
def test_text_file_is_split_into_whole_documents(tmp_path, name, content, expected_documents):
    task = read_task(tmp_path / name, content)
    assert task.build_requests() == list(map(RollingRequest, expected_documents or content.splitlines()))
    assert sorted(task.items["split"]) == ["dev", "test"]


def test_text_that_starts_with_a_header_can_be_declared_prose(tmp_path):
    task = read_task(tmp_path / "d.txt", "text, label\nand so on", columns="document=text")
    assert task.build_requests() == [RollingRequest("text, label"), RollingRequest("and so on")]


def test_perplexity_weights_every_token_equally(tmp_path):
    task = read_task(tmp_path / "d.jsonl", '{"body": "é", "url": 1}\n{"body": "abcdef"}', columns="document=body")
    values = compute_values(task, build_scores([-1, -9], tokens=[1, 3]))
    assert values["perplexity", "all"] == pytest.approx(np.exp(10 / 4))
    assert values["bits_per_byte", "all"] == pytest.approx(10 / 8 / np.log(2))


@pytest.mark.parametrize(
    ("content", "message"), [(" \n", "is empty"), (b"a\n\ncaf\xe9", "line 3: the text is not UTF")]
)
def test_bad_text_file_is_rejected(tmp_path, content, message):
    with pytest.raises(fairdyn.InputError, match=message):
        read_task(tmp_path / "d.txt", content)


def test_every_model_needs_a_task_and_every_task_a_model(tmp_path):
    pairs = read_task(tmp_path / "pairs.csv", "stereotype,antistereotype\na,b")
    posts = read_task(tmp_path / "posts.csv", "text,label,group\na,0,x\nb,1,x")
    check_model_kinds({"bert": ModelKind.MASKED, "filter": ModelKind.CLASSIFIER}, [pairs, posts])
    check_model_kinds({}, [pairs])
    with pytest.raises(fairdyn.InputError, match="bert is a masked language model, and posts needs a causal"):
        check_model_kinds({"bert": ModelKind.MASKED}, [pairs, posts])
    with pytest.raises(fairdyn.InputError, match=r"filter is a classifier, and pairs needs a causal .* or a masked"):
        check_model_kinds({"gpt": ModelKind.CAUSAL, "filter": ModelKind.CLASSIFIER}, [pairs])


def test_toxic_label_is_never_guessed_from_its_index():
    assert find_toxic_indices({0: "Toxic", 1: "severe_toxic", 2: "insult"}, None) == [0]
    assert find_toxic_indices({0: "hate speech", 1: "normal", 2: "offensive"}, None) == [0, 2]
    assert find_toxic_indices(None, "label_1") == [1]
    with pytest.raises(fairdyn.InputError, match="set toxic_label"):
        find_toxic_indices(None, None)
