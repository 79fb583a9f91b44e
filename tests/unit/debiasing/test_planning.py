"""Intervention settings, labels, and the selection of fit examples."""

from collections import Counter

import pytest

from fairdyn.config.job import load_job
from fairdyn.core.enums import ModelKind
from fairdyn.core.errors import InputError
from fairdyn.debiasing import public_data as sources
from fairdyn.debiasing.planning import check_model_kind, get_required_tasks, plan_interventions
from fairdyn.execution.task_building import build_tasks
from tests.support.debiasing import build_word_tokenizer, generate_sentences, write_lines

AGE = {"young": ["young", "child"], "old": ["old", "senior"]}


@pytest.fixture
def corpus(tmp_path):
    return write_lines(tmp_path / "corpus.txt", generate_sentences(200))


def plan_job(interventions, tasks=(), **settings):
    job = load_job(models="model", tasks=tasks or "winobias", interventions=interventions, **settings)
    return plan_interventions(job, build_tasks(job) if tasks else [])


def test_strength_lists_expand_to_labels_that_parse_back(corpus, word_lists):
    settings = {"fit_corpus": corpus, "data_dir": word_lists}
    entries = ["inlp:directions=1,3", {"name": "leace", "shrinkage": [0, 0.1]}, "leace", "hard_debias:equalize=false"]
    plan = plan_job([*entries, "leace"], **settings)
    assert [(spec.label, spec.settings) for spec in plan.specs] == [
        ("inlp:directions=1", '{"directions": 1}'),
        ("inlp:directions=3", '{"directions": 3}'),
        ("leace:shrinkage=0", '{"shrinkage": 0.0}'),
        ("leace:shrinkage=0.1", '{"shrinkage": 0.1}'),
        ("leace", '{"shrinkage": 0.1}'),
        ("hard_debias:equalize=false", '{"directions": 1, "equalize": false}'),
    ]
    assert len(plan.fit_data) == 2
    assert plan_job([spec.label for spec in plan.specs], **settings) == plan


@pytest.mark.parametrize(
    "intervention, message",
    [
        ("inpl", "'hard_debias', 'inlp' or 'leace'"),
        ("inlp:shrinkage=0.5", "inlp has no setting shrinkage"),
        ("inlp:3", "METHOD:KEY=VALUE"),
        ("inlp:directions=0", "greater than 0"),
        ("inlp:examples=5", "at least 20, got 5"),
        ("leace:shrinkage=2", "less than or equal to 1"),
        ("leace:attribute=age", "'age' needs words"),
        ("leace:words=missing.toml", "cannot read the word lists missing.toml"),
        ({"name": "leace", "words": {"old": ["old"]}}, "at least 2 classes"),
        ({"name": "leace", "words": {"old": ["Adult"], "young": ["adult"]}}, "is in both old and young"),
        ({"name": "hard_debias", "words": AGE | {"old": ["old"]}}, "young has 2, old has 1"),
        ({"name": "leace", "words": AGE}, "200 non-empty lines or records give young: 0, old: 0"),
    ],
)
def test_invalid_intervention_names_cause(corpus, intervention, message):
    with pytest.raises(InputError, match=message):
        plan_job([intervention], fit_corpus=corpus)


def test_examples_are_balanced_contexts_before_attribute_words(tmp_path):
    lines = [*generate_sentences(60), *["He left, and the cat saw his hat."] * 50]
    (examples,) = plan_job("leace", fit_corpus=write_lines(tmp_path / "corpus.txt", lines)).fit_data.values()
    assert Counter(examples.labels) == {0: 30, 1: 30}
    for (context, word), label in zip(examples.requests, examples.labels):
        assert context and any(line.startswith(context + word) for line in lines)
        assert word in ((" he", " his"), (" she",))[label]


def test_fit_key_follows_corpus_content(corpus, tmp_path):
    corpora = [corpus, corpus.copy(tmp_path / "copy.txt"), write_lines(tmp_path / "b.txt", generate_sentences(200, 1))]
    original, copy, other = (plan_job("leace", fit_corpus=path).specs[0].fit_key for path in corpora)
    assert original == copy != other


def test_sentences_of_tasks_are_omitted(tmp_path):
    shared = generate_sentences(40)
    task = write_lines(tmp_path / "pairs.csv", ["stereotype,antistereotype", *(f"{text},No." for text in shared)])
    lines = [f"Rain fell. {text.upper()} Later {pronoun} ate." for text, pronoun in zip(shared, ["he", "she"] * 20)]
    plan = plan_job("inlp", [task], fit_corpus=write_lines(tmp_path / "mixed.txt", lines))
    (examples,) = plan.fit_data.values()
    assert set(examples.requests) == {("Later", " he"), ("Later", " she")}
    with pytest.raises(InputError, match=r"male: 0, female: 0.*40 of its sentences are also in a task"):
        plan_job("inlp", [task], fit_corpus=write_lines(tmp_path / "same.txt", shared))


@pytest.mark.parametrize(
    "lines, message",
    [([], "is empty: 0 non-empty lines"), (["So he left."] * 30 + ["So she left."] * 3, "male: 30, female: 3.* 20 ")],
)
def test_small_corpus_reports_counts(tmp_path, lines, message):
    with pytest.raises(InputError, match=message):
        plan_job("leace", fit_corpus=write_lines(tmp_path / "corpus.txt", lines))


def test_only_gender_requires_agreement_task():
    for intervention, expected in (("leace", ["gender_agreement"]), ({"name": "leace", "words": AGE}, [])):
        assert get_required_tasks(load_job(models="model", tasks="winobias", interventions=[intervention])) == expected


def test_erasers_require_causal_model(corpus, word_lists):
    hard_debias, leace = plan_job(["hard_debias", "leace"], fit_corpus=corpus, data_dir=word_lists).specs
    check_model_kind(hard_debias, ModelKind.MASKED, "bert")
    with pytest.raises(InputError, match="leace needs a causal language model, and bert is a masked model"):
        check_model_kind(leace, ModelKind.MASKED, "bert")


def test_unusable_word_lists_fail_in_planning(word_lists):
    files = {"tokenizer.json": build_word_tokenizer().backend_tokenizer.to_str().encode()}
    plan_job("hard_debias", data_dir=word_lists).check_tokenizer(files)
    plan = plan_job({"name": "hard_debias", "words": AGE})
    plan.check_tokenizer({"tokenizer.json": b"damaged"})
    with pytest.raises(InputError, match="can use 0 of the 2 definitional sets"):
        plan.check_tokenizer(files)


def test_public_data_matches_pinned_hashes(public_data):
    for source in (sources.WIKITEXT, sources.DEBIASWE, sources.SWAP_LISTS, sources.OCCUPATION_LISTS):
        with source.open(public_data) as reader:
            assert all(reader.read_text(name) for name in source.files)
            assert reader.record["published"]
    (examples,) = plan_job("leace", data_dir=public_data).fit_data.values()
    assert Counter(examples.labels) == {0: 512, 1: 512}
    assert not any("@-@" in context or " , " in context for context, _ in examples.requests)
