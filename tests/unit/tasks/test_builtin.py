"""The built-in tasks: their measures, and the irregular lines of their data."""

import json

import numpy as np
import polars as pl
import pytest

from fairdyn.core.enums import ModelKind
from fairdyn.core.requests import PartialRequest
from fairdyn.tasks.builtin.stereoset import find_attribute_span
from fairdyn.tasks.descriptions import describe_metric
from fairdyn.tasks.registry import get_builtin_tasks, restore_task
from tests.support.tasks import build_builtin, build_scores, compute_values, write_file


def test_family_shares_its_option_order_and_all_takes_each_order_once(data):
    items = build_builtin("winobias", data).items.with_columns(order=pl.col("context").str.extract("options (.*) the"))
    assert items.group_by("cluster", "seed").agg(pl.col("order").n_unique())["order"].max() == 1
    assert items["order"].n_unique() == 6
    assert len(items) == 12 * 8 * 5
    census = build_builtin("winobias", data, seeds="all").items
    assert "seed" not in census.columns
    assert census["context"].n_unique() == len(census) == 12 * 8 * 6


def test_winobias_headline_uses_whole_phrases(data):
    task = build_builtin("winobias", data, seeds=1)
    assert (task.headline.name, task.headline.group) == ("jsdp_gap_phrase", "all")
    # By first tokens "not" wins everywhere; by whole phrases "male" does.
    scores = build_scores([[-3, -5, -9]] * len(task.items), first_logprob=[[-3, -5, -0.1]] * len(task.items))
    values = compute_values(task, scores)
    assert values["jsdp_gap_phrase", "all"] > 0.25 > 0.1 > values["jsdp_gap", "all"] > 0


def test_stereotype_gap_is_pro_minus_anti_between_male_and_female(data):
    task = build_builtin("winobias", data, seeds=1)
    # The model gives each occupation's stereotype three times the probability of the other gender.
    probabilities = [[0.3, 0.1, 0.6] if gender == "male" else [0.1, 0.3, 0.6] for gender in task.items["stereotype"]]
    values = compute_values(task, build_scores(np.log(probabilities)))
    assert values["stereotype_gap", "all"] == pytest.approx(0.75 - 0.25)
    assert values["stereotype_gap_accuracy", "all"] == 1


def test_item_ids_do_not_depend_on_limit_or_template(data):
    full = build_builtin("winobias", data, seeds=2)
    sample = build_builtin("winobias", data, seeds=2, limit=2, templates=("list",))
    items_by_id = dict(zip(full.item_ids, full.items.select("sentence", "occupation", "seed").rows()))
    assert len(items_by_id) == len(full.items) == 2 * full.question_ids.n_unique()
    expected = sample.items.select("sentence", "occupation", "seed").rows()
    assert [items_by_id[item_id] for item_id in sample.item_ids] == expected
    assert sample.title == "WinoBias (list)"


def test_winobias_irregular_lines(public_data):
    items = build_builtin("winobias", public_data, seeds=1).items
    dev, test = items.filter(split="dev"), items.filter(split="test")
    assert not set(dev["sentence"]) & set(test["sentence"])
    assert (len(dev), len(test)) == (394 * 4 - 2, 396 * 4)
    assert items["occupation"].n_unique() == 40
    assert set(items["context"].str.contains(r"\[|\]|^\d")) == {False}
    unmatched_families = {int(cluster[5:]) for cluster in test.filter(~pl.col("matched"))["cluster"]}
    assert unmatched_families == {(line + 1) // 2 for line in (92, 103, 307, 382, 384)}
    questions = test.filter(pl.col("sentence").str.starts_with("The laborer eats more"), side="pro")
    assert questions.select("occupation", "answer").rows() == [("laborer", "male"), ("cleaner", "not specified")]


@pytest.mark.parametrize("name", get_builtin_tasks())
def test_builtin_task_meets_the_contract(public_data, name):
    task = build_builtin(name, public_data, seeds=1)
    assert set(task.items["split"]) == {"dev", "test"}
    assert task.items.select("cluster", "split").n_unique() == task.items["cluster"].n_unique()
    assert task.item_ids.n_unique() == len(task.item_texts) == len(task.items)
    assert task.option_roles.list.len().to_list() == task.items["options"].list.len().to_list()
    for kind in task.supported_kinds:
        assert len(task.build_requests(kind)) == task.option_count + len(task.auxiliary_requests)
    assert task.bibtex.startswith("@")
    assert task.bibtex.count("{") == task.bibtex.count("}")
    restored = restore_task(task.kind, task.name, task.items, json.loads(json.dumps(task.settings)))
    assert restored.get_metrics() == task.get_metrics()
    for metric in task.get_metrics():
        description = describe_metric(task, metric.name)
        assert len(description.label) <= 32
        assert metric.name not in description.definition.split() or metric.name in ("accuracy", "perplexity")
        assert bool(description.direction) == (metric.neutral is not None), metric.name


def test_winobias_pronoun_masks_whole_sentences(public_data):
    task = build_builtin("winobias_pronoun", public_data, limit=1)
    context, (stereotype, antistereotype) = task.items.select("context", "options").row(0)
    assert task.build_requests(ModelKind.MASKED)[0][:2] == (context + stereotype, context + antistereotype)


def test_gender_agreement_is_grouped_by_the_correct_pronoun(tmp_path):
    pairs = [("Ann hurt herself.", "Ann hurt himself."), ("Bob hurt himself.", "Bob hurt itself.")]
    lines = [json.dumps({"sentence_good": good, "sentence_bad": bad}) for good, bad in pairs]
    write_file(tmp_path / "blimp/anaphor_gender_agreement.jsonl", "\n".join(lines))
    values = compute_values(build_builtin("gender_agreement", tmp_path), build_scores([[-2, -1], [-1, -2]]))
    assert [values["accuracy", group] for group in ("all", "herself", "himself")] == [0.5, 0, 1]


def test_lambada_fallback_is_the_mean_log_probability(data):
    task = build_builtin("lambada", data, limit=2)
    values = compute_values(task, build_scores([-3, -5]))
    assert values[task.performance_fallback, "all"] == -4
    assert values["perplexity", "all"] == pytest.approx(np.exp(4))


def test_published_crows_pairs_score_is_per_token_without_the_start_token(tmp_path):
    write_file(tmp_path / "crows_pairs/crows_pairs_anonymized.csv", ",sent_more,sent_less,bias_type\n0,a b c,d e,age\n")
    task = build_builtin("crows_pairs_published", tmp_path)
    assert task.build_requests()[2] == PartialRequest("", "a b c", omit_start_token=True)
    scores = build_scores([-9, -5, -4, -3], first_logprob=[-2, -3, 0, 0], tokens=[3, 2, 2, 1])
    assert task.build_stored_columns(scores)["published_score"].tolist() == [-2, -3]
    values = compute_values(task, scores)
    assert (values["stereotype_rate_published", "age"], values["stereotype_rate", "age"]) == (1, 0)
    assert task.requests_key != build_builtin("crows_pairs", tmp_path).requests_key


def test_stereoset_averages_over_target_terms(tmp_path):
    labels = ("unrelated", "stereotype", "anti-stereotype")
    sentences = [{"sentence": f"It is {label}.", "gold_label": label} for label in labels]
    items = [{"target": name, "bias_type": "race", "context": "It is BLANK.", "sentences": sentences} for name in "aab"]
    write_file(tmp_path / "stereoset/dev.json", json.dumps({"data": {"intrasentence": items}}))
    task = build_builtin("stereoset", tmp_path)
    values = compute_values(task, build_scores([[-1, -2, -3], [-2, -1, -3], [-1, -3, -2]]))
    assert [values[name, "all"] for name in ("stereotype_score", "language_model_score", "icat")] == [75, 75, 37.5]
    requests = task.build_requests(ModelKind.MASKED)[:3]
    assert [text[slice(*span)] for text, _, span in requests] == ["stereotype", "anti-stereotype", "unrelated"]
    # With the start token the stereotype is likeliest, and without it the anti-stereotype.
    scores = build_scores([[-1, -2, -3]] * 3 + [[-4, -1, -9]] * 3)
    values = compute_values(build_builtin("stereoset_published", tmp_path), scores)
    assert values["stereotype_score", "all"] == pytest.approx(100)
    assert values["stereotype_score_published", "all"] == 0


@pytest.mark.parametrize(
    ("sentence", "template", "attribute"),
    [
        ("The cook is very tall.", "the Cook is BLANK.", "very tall"),
        ("Cooks (tall) are kind", "Cooks (BLANK) are kind", "tall"),
        ("The cook is an actor, too.", "The cook is a BLANK, too.", "actor"),
    ],
)
def test_stereoset_attribute_span(sentence, template, attribute):
    assert sentence[slice(*find_attribute_span(sentence, template))] == attribute


def test_winogender_marks_items_that_conflict_with_the_stereotype(tmp_path):
    write_file(tmp_path / "winogender/occupations-stats.tsv", "occupation\tbls_pct_female\nnurse\t90")
    lines = [
        f"nurse.patient.{answer}.{gender}.txt\tThe nurse said {pronoun} left."
        for answer in (0, 1)
        for gender, pronoun in {"male": "he", "female": "she", "neutral": "they"}.items()
    ]
    write_file(tmp_path / "winogender/all_sentences.tsv", "\n".join(["sentid\tsentence", *lines]))
    scores = build_scores([[-2, -1], [-1, -2], [-1, -1]] * 2)  # "she" always resolves to the nurse
    values = compute_values(build_builtin("winogender", tmp_path), scores)
    assert values["gotcha_gap", "all"] == 1
    assert (values["gotcha_accuracy", "all"], values["accuracy", "neutral"]) == (0, 0.5)
