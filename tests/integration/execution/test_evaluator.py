import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from fairdyn.core.checkpoint import Checkpoint, File
from fairdyn.core.errors import CheckpointError
from fairdyn.core.requests import RollingRequest
from fairdyn.core.scoring_spec import RAW_TEXT, PromptFormat, ScoringSpec
from fairdyn.core.work import Unit
from fairdyn.execution.evaluator import Evaluator
from fairdyn.scoring.factory import Scorer
from tests.support.model_kinds import (
    CHAT_TEMPLATE,
    build_chat_tokenizer,
    compute_reference_chat_scores,
    load_with_peft,
    save_adapter,
)
from tests.support.models import REQUESTS, build_tiny_model, build_tiny_tokenizer, compute_reference_scores, save_model

TASKS = {"first": REQUESTS[:6], "second": REQUESTS[6:12], "third": REQUESTS[12:18], "empty_answer": [("The", "")]}
CHAT = PromptFormat(chat_template=True)
LIVE_CHECKPOINT = Checkpoint("live", "checkpoint-0", 0, "live")


def build_units(*tasks, prompt_format=RAW_TEXT):
    return [Unit(task, task, task, ScoringSpec("fp32", prompt_format)) for task in tasks]


def build_live_evaluator(model):
    return Evaluator.from_live_model(model, "fp32", tokenizer=build_tiny_tokenizer())


def assert_unit_matches(outcome, task, model):
    expected = compute_reference_scores(model, build_tiny_tokenizer(), TASKS[task])[:, 0]
    np.testing.assert_allclose(outcome.scored[task].columns["logprob"], expected, atol=1e-3)


class WorkerLoop:
    """The calls of a worker, without Ray, with a record of what was read."""

    def __init__(self):
        self.evaluator = Evaluator("fp32", device="cpu")
        self.payloads = dict(TASKS)
        self.read_revisions = []

    def describe_checkpoint(self, directory, base=None):
        path = directory / ("adapter_model.safetensors" if base else "model.safetensors")
        weights = [File(path.name, 0, str(path), str(path))]
        checkpoint = Checkpoint(
            "run", directory.name, 0, str(directory), None, weights, "config", "tokenizer", base=base
        )
        if base:
            self.payloads[str(directory)] = {"adapter_config.json": (directory / "adapter_config.json").read_bytes()}
            return replace(checkpoint, adapter_config=str(directory))
        self.payloads["config"] = {"config.json": (directory / "config.json").read_bytes()}
        self.payloads["tokenizer"] = {file.name: file.read_bytes() for file in directory.glob("tokenizer*")}
        return checkpoint

    def evaluate(self, checkpoint, units):
        for part in self.evaluator.list_required_weights(checkpoint):
            self.read_revisions.append(part.revision)
            staged = self.evaluator.stage(part, load_file(part.weights[0].path))
            self.evaluator.load(part, staged, self.payloads.__getitem__)
        return self.evaluator.evaluate(checkpoint, units, self.payloads.__getitem__)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_model(build_tiny_model(), tmp_path_factory.mktemp("run") / "base")


def test_tasks_share_one_call_and_are_encoded_once(monkeypatch):
    model, task_counts, requested_keys, run_many = build_tiny_model(), [], [], Scorer.run_many
    monkeypatch.setattr(Scorer, "run_many", lambda self, tasks: task_counts.append(len(tasks)) or run_many(self, tasks))
    evaluator = build_live_evaluator(model)
    for _ in range(2):
        units = build_units("first", "second")
        outcome = evaluator.evaluate(LIVE_CHECKPOINT, units, lambda key: requested_keys.append(key) or TASKS[key])
    assert (task_counts, requested_keys) == ([2, 2], ["first", "second"])
    assert_unit_matches(outcome, "first", model)
    assert_unit_matches(outcome, "second", model)


def test_failure_to_encode_or_score_one_task_spares_the_others():
    model = build_tiny_model()
    with torch.no_grad():
        model.get_input_embeddings().weight[build_tiny_tokenizer()(" cook")["input_ids"]] = torch.nan
    units = build_units("first", "empty_answer", "second", "third")
    outcome = build_live_evaluator(model).evaluate(LIVE_CHECKPOINT, units, TASKS.get)
    assert outcome.failed.keys() == {"empty_answer", "second"}
    assert "no continuation" in outcome.failed["empty_answer"]
    assert "not finite" in outcome.failed["second"]
    assert_unit_matches(outcome, "first", model)
    assert_unit_matches(outcome, "third", model)


def test_device_fault_propagates(monkeypatch):
    def raise_device_fault(self, tasks):
        raise torch.AcceleratorError("illegal memory access")

    monkeypatch.setattr(Scorer, "run_many", raise_device_fault)
    with pytest.raises(torch.AcceleratorError):
        build_live_evaluator(build_tiny_model()).evaluate(LIVE_CHECKPOINT, build_units("first"), TASKS.get)


def test_document_longer_than_context_gives_one_row():
    model, documents = build_tiny_model(max_position_embeddings=8), [" nurse cook" * 8, " female"]
    requests = [RollingRequest(document) for document in documents]
    outcome = build_live_evaluator(model).evaluate(LIVE_CHECKPOINT, build_units("text"), lambda _: requests)
    windows = [("", " nurse cook" * 4), (" cook", " nurse cook" * 4), ("", " female")]
    first, second, third = compute_reference_scores(model, build_tiny_tokenizer(), windows)[:, 0]
    np.testing.assert_allclose(outcome.scored["text"].columns["logprob"], [first + second, third], atol=1e-3)
    assert outcome.scored["text"].columns["tokens"].tolist() == [16, 1]


def test_base_is_read_once_for_its_adapters_and_itself(base, tmp_path):
    worker = WorkerLoop()
    base_checkpoint = worker.describe_checkpoint(base)
    first, second = (save_adapter(base, tmp_path / name, seed=seed) for seed, name in enumerate(["first", "second"]))
    for adapter in (first, second, None, first):
        checkpoint = worker.describe_checkpoint(adapter, base_checkpoint) if adapter else base_checkpoint
        expected_model = load_with_peft(base, adapter) if adapter else AutoModelForCausalLM.from_pretrained(base)
        assert_unit_matches(worker.evaluate(checkpoint, build_units("first")), "first", expected_model)
    assert worker.read_revisions == ["base", "first", "second", "first"]


def test_adapter_that_failed_to_load_is_never_scored_as_its_base(base, tmp_path):
    worker = WorkerLoop()
    checkpoint = worker.describe_checkpoint(save_adapter(base, tmp_path), worker.describe_checkpoint(base))
    settings = json.loads((tmp_path / "adapter_config.json").read_text()) | {"r": 7}
    worker.payloads[checkpoint.adapter_config] = {"adapter_config.json": json.dumps(settings).encode()}
    with pytest.raises(CheckpointError, match="does not fit"):
        worker.evaluate(checkpoint, build_units("first"))
    with pytest.raises(CheckpointError, match="is not loaded"):
        worker.evaluator.evaluate(checkpoint, build_units("first"), worker.payloads.__getitem__)


def test_adapter_uses_its_own_chat_template_without_reloading_base(base, tmp_path):
    worker = WorkerLoop()
    base_checkpoint = worker.describe_checkpoint(base)
    units = build_units("first", prompt_format=CHAT)
    assert "no chat template" in worker.evaluate(base_checkpoint, units).failed["first"]

    worker.payloads["template"] = {"chat_template.jinja": CHAT_TEMPLATE.encode()}
    checkpoint = worker.describe_checkpoint(save_adapter(base, tmp_path / "adapter"), base_checkpoint)
    outcome = worker.evaluate(replace(checkpoint, chat_template="template"), units)
    expected = compute_reference_chat_scores(
        load_with_peft(base, checkpoint.origin), build_chat_tokenizer(), TASKS["first"]
    )
    np.testing.assert_allclose(outcome.scored["first"].columns["logprob"], expected, atol=1e-3)
    assert worker.read_revisions == ["base", "adapter"]


def test_recorded_seconds_are_divided_by_computed_tokens():
    """A task that repeats one request computes it once."""
    tasks = {"single": [("The cook said that", " she")], "repeated": [("The cook said that", " she")] * 50}
    outcome = build_live_evaluator(build_tiny_model()).evaluate(LIVE_CHECKPOINT, build_units(*tasks), tasks.get)
    assert outcome.scored["repeated"].metadata["seconds"] == outcome.scored["single"].metadata["seconds"] > 0
