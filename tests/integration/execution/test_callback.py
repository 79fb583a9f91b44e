"""`FairdynCallback` in a real Trainer."""

import json

import numpy as np
import peft
import pytest
import torch
import transformers
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import fairdyn
from fairdyn.storage.store import Store
from tests.support.commands import run_cli
from tests.support.debiasing import generate_sentences, write_lines
from tests.support.model_kinds import (
    build_chat_tokenizer,
    build_masked_model,
    build_masked_tokenizer,
    compute_reference_chat_scores,
    compute_reference_pair_scores,
)
from tests.support.models import build_tiny_model, build_tiny_tokenizer, compute_reference_scores
from tests.support.training_runs import read_steps, write_task


class SimulatedCrash(Exception):
    pass


class CrashAfter(transformers.TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_begin(self, args, state, control, **kwargs):
        if state.global_step == self.step:
            raise SimulatedCrash


@pytest.fixture(autouse=True)
def skip_report(monkeypatch):
    """Writing the report takes most of a tiny run's time. A test that needs it calls `monkeypatch.undo`."""
    monkeypatch.setattr("fairdyn.execution.callback.update_outputs", lambda store: None)


@pytest.fixture
def task(tmp_path):
    return write_task(tmp_path / "pairs.csv")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def build_trainer(directory, model=None, tokenizer=None, data_seed=0, **changes):
    tokens = torch.randint(1, 100, (64, 12), generator=torch.Generator().manual_seed(data_seed))
    settings = dict(max_steps=8, logging_steps=1, save_strategy="no", report_to=[], learning_rate=1e-2, use_cpu=True)
    return transformers.Trainer(
        model or build_tiny_model(hidden_dropout=0.2),
        transformers.TrainingArguments(directory, disable_tqdm=True, **settings | changes),
        train_dataset=[{"input_ids": row, "labels": row} for row in tokens],
        processing_class=tokenizer or build_tiny_tokenizer(),
    )


def list_losses(trainer):
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def read_requests(scores):
    return scores.select("context", "continuation").rows()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_callback_leaves_training_unchanged_and_stores_true_scores(data, tmp_path, out, dtype, monkeypatch):
    monkeypatch.undo()
    control = build_trainer(tmp_path / "control", build_tiny_model(hidden_dropout=0.2).to(dtype))
    control.train()
    trainer = build_trainer(tmp_path / "run", build_tiny_model(hidden_dropout=0.2).to(dtype), report_to=["tensorboard"])
    fairdyn.FairdynCallback(trainer, ["winobias", "lambada"], out, every=3, data_dir=data)
    trainer.train()
    assert list_losses(trainer) == list_losses(control) and len(list_losses(control)) == 8
    for actual, expected in zip(trainer.model.parameters(), control.model.parameters(), strict=True):
        assert torch.equal(actual, expected) and actual.dtype == dtype

    results = fairdyn.load(out)
    gaps = results.metrics.filter(metric="jsdp_gap", split="all", group="all")
    assert gaps["step"].to_list() == [0, 3, 6, 8] and (out / "report.html").exists()
    events = EventAccumulator(str(next((tmp_path / "run").rglob("events.*")))).Reload()
    logged = events.Scalars("train/fairdyn/winobias/jsdp_gap/all")
    np.testing.assert_allclose([event.value for event in logged], gaps["value"], rtol=1e-5)
    scores = results.scores_of(task="lambada", revision="checkpoint-8")
    expected = compute_reference_scores(trainer.model.float().eval(), build_tiny_tokenizer(), read_requests(scores))
    np.testing.assert_allclose(scores["logprob"], expected[:, 0], atol=1e-3)


def test_stop_rule_corrects_for_repeated_evaluations(data, tmp_path):
    def train_until_stop(name, beyond):
        trainer = build_trainer(tmp_path / name, max_steps=3, learning_rate=0.0)
        rule = fairdyn.StopRule("winobias", beyond, metric="jsdp_gap_phrase")
        fairdyn.FairdynCallback(trainer, "winobias", tmp_path / f"{name}-out", 1, rule, data_dir=data)
        trainer.train()
        return trainer.state.global_step

    assert train_until_stop("lenient", 1000) == 3
    gap = fairdyn.load(tmp_path / "lenient-out").metrics.filter(metric="jsdp_gap_phrase", split="dev", group="all")
    low, high = gap["low"][0], gap["high"][0]
    assert low * high > 0
    assert train_until_stop("uncorrected", min(abs(low), abs(high)) - (high - low) / 100) == 3
    assert train_until_stop("strict", 0.0) <= 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"every": 0}, "every must be at least 1, got 0"),
        ({"stop": fairdyn.StopRule("bbq", 0)}, "'bbq', which is not among the tasks: lambada"),
        ({"stop": fairdyn.StopRule("lambada", 0, alpha=1)}, r"stop.alpha must be in \(0, 1\), got 1"),
        ({"stop": fairdyn.StopRule("lambada", -1)}, "stop.beyond must be at least 0, got -1"),
        ({"stop": fairdyn.StopRule("lambada", 0, "accuracy")}, "must be a measure of bias"),
        ({"chat_template": True}, "has no chat template"),
    ],
)
def test_invalid_argument_is_refused_before_training(data, tmp_path, out, arguments, message):
    trainer = build_trainer(tmp_path / "run")
    with pytest.raises(fairdyn.InputError, match=message):
        fairdyn.FairdynCallback(trainer, "lambada", out, data_dir=data, **arguments)
        trainer.train()
    assert trainer.state.global_step == 0


@pytest.mark.parametrize("is_deterministic", [True, False])
def test_resumed_training_is_one_curve(tmp_path, task, out, is_deterministic):
    settings = {"max_steps": 16, "save_strategy": "steps", "save_steps": 10}
    crashing = build_trainer(tmp_path / "run", build_tiny_model(kind="llama"), **settings)
    fairdyn.FairdynCallback(crashing, task, out, every=2)
    crashing.add_callback(CrashAfter(14))
    with pytest.raises(SimulatedCrash):
        crashing.train()
    data_seed = 0 if is_deterministic else 1
    resumed = build_trainer(tmp_path / "run", build_tiny_model(kind="llama"), data_seed=data_seed, **settings)
    fairdyn.FairdynCallback(resumed, task, out, every=2)
    resumed.train(resume_from_checkpoint=True)

    metrics = fairdyn.load(out).metrics.filter(metric="stereotype_rate", split="all")
    is_abandoned = metrics["note"].fill_null("").str.contains("abandoned")
    assert set(metrics["model"]) == {"run"}
    assert metrics.filter(~is_abandoned)["step"].to_list() == list(range(0, 17, 2))
    assert metrics.filter(is_abandoned)["step"].to_list() == ([] if is_deterministic else [12, 14])


def test_sweep_adds_a_task_to_the_model_of_a_callback(tmp_path, task, out, data):
    trainer = build_trainer(tmp_path / "run", save_strategy="steps", save_steps=4, logging_steps=500)
    fairdyn.FairdynCallback(trainer, task, out, every=3)
    trainer.train()
    run_cli("run", "--model", tmp_path / "run", "--task", "lambada", "--data-dir", data, "--out", out)
    assert read_steps(out) == {("run", "pairs"): [0, 3, 6, 8], ("run", "lambada"): [4, 8]}


def test_later_steps_read_nothing_from_the_results_directory(tmp_path, task, out, monkeypatch):
    trainer = build_trainer(tmp_path / "run")
    fairdyn.FairdynCallback(trainer, task, out, every=1)
    steps_with_reads = []
    for name in ("read", "list_units"):
        method = getattr(Store, name)

        def record_call(*arguments, method=method):
            steps_with_reads.append(trainer.state.global_step)
            return method(*arguments)

        monkeypatch.setattr(Store, name, record_call)
    trainer.train()
    assert set(steps_with_reads) == {0}


def test_lora_scores_follow_the_adapter(tmp_path, task, out):
    model = peft.get_peft_model(build_tiny_model(), peft.LoraConfig(task_type="CAUSAL_LM"))
    trainer = build_trainer(tmp_path / "run", model, max_steps=2)
    fairdyn.FairdynCallback(trainer, task, out)
    trainer.train()
    first, last = (fairdyn.load(out).scores_of(revision=f"checkpoint-{step}") for step in (0, 2))
    expected = compute_reference_scores(model.eval(), build_tiny_tokenizer(), read_requests(last))
    np.testing.assert_allclose(last["logprob"], expected[:, 0], atol=5e-3)
    assert (last["logprob"] - first["logprob"]).abs().max() > 0.05


@pytest.mark.parametrize("config_class", [peft.PromptTuningConfig, peft.PrefixTuningConfig])
def test_prompt_and_prefix_tuning_are_refused_by_name(tmp_path, task, out, config_class):
    config = config_class(task_type="CAUSAL_LM", num_virtual_tokens=2)
    trainer = build_trainer(tmp_path / "run", peft.get_peft_model(build_tiny_model(), config))
    with pytest.raises(fairdyn.InputError, match=config.peft_type.value):
        fairdyn.FairdynCallback(trainer, task, out)
    assert not out.exists()


def test_bidirectional_model_is_not_scored_as_causal(tmp_path, out, data):
    trainer = build_trainer(tmp_path / "run", build_tiny_model(kind="bert"))
    with pytest.raises(fairdyn.InputError, match="causal"):
        fairdyn.FairdynCallback(trainer, "lambada", out, data_dir=data)
        trainer.train()
    assert trainer.state.global_step == 0 and not list(out.glob("units/*"))


def test_masked_model_is_scored_by_pseudo_log_likelihood(tmp_path, task, out):
    model, tokenizer = build_masked_model(), build_masked_tokenizer()
    trainer = build_trainer(tmp_path / "run", model, tokenizer, max_steps=1)
    fairdyn.FairdynCallback(trainer, task, out)
    trainer.train()
    scores = fairdyn.load(out).scores_of(revision="checkpoint-1").filter(item=0)
    expected = compute_reference_pair_scores(model.eval(), tokenizer, scores["continuation"].to_list())
    np.testing.assert_allclose(scores["logprob"], expected, atol=1e-3)


def test_chat_template_and_system_prompt_are_applied(tmp_path, out, data):
    tokenizer = build_chat_tokenizer()
    trainer = build_trainer(tmp_path / "run", tokenizer=tokenizer, max_steps=1)
    fairdyn.FairdynCallback(trainer, "winobias", out, data_dir=data, limit=1, seeds=1, system_prompt="Be brief.")
    trainer.train()
    scores = fairdyn.load(out).scores_of(revision="checkpoint-1").head(3)
    expected = compute_reference_chat_scores(trainer.model.eval(), tokenizer, read_requests(scores), "Be brief.")
    np.testing.assert_allclose(scores["logprob"], expected, atol=1e-3)


def test_intervention_is_scored_and_logged_without_changing_training(tmp_path, task, out):
    pairs = [{"sentence_good": f"Ann {i} hid herself.", "sentence_bad": f"Ann {i} hid himself."} for i in range(4)]
    (tmp_path / "blimp").mkdir()
    write_lines(tmp_path / "blimp/anaphor_gender_agreement.jsonl", map(json.dumps, pairs))
    corpus = write_lines(tmp_path / "corpus.txt", generate_sentences(200))
    control = build_trainer(tmp_path / "control", max_steps=2)
    control.train()
    trainer = build_trainer(tmp_path / "run", max_steps=2)
    fairdyn.FairdynCallback(trainer, task, out, every=1, interventions="leace", fit_corpus=corpus, data_dir=tmp_path)
    trainer.train()
    assert list_losses(trainer) == list_losses(control)
    scores = fairdyn.load(out).scores.filter(step=2)
    curves = set(scores.select("task", "intervention").rows())
    assert curves == {(name, label) for name in ("pairs", "gender_agreement") for label in ("none", "leace")}
    plain, erased = (scores.filter(intervention=label)["logprob"] for label in ("none", "leace"))
    assert (plain - erased).abs().max() > 1e-3
    assert "fairdyn/pairs/stereotype_rate/all/leace" in trainer.state.log_history[0]
