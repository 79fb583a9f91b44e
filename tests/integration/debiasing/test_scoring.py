"""Interventions on a resident model, and their export."""

import json

import numpy as np
import peft
import pytest
import torch
import transformers
from sklearn.linear_model import LogisticRegression

from fairdyn.config.job import Job
from fairdyn.debiasing.planning import plan_interventions
from fairdyn.debiasing.scoring import compute_fit_states, fit_erasers, score_interventions
from fairdyn.scoring.causal import Scorer
from tests.support.commands import invoke_cli
from tests.support.debiasing import save_word_model
from tests.support.models import PYTHIA, REQUESTS, build_tiny_model, compute_reference_scores, download_model

METHODS = ["hard_debias", "inlp:directions=3", "leace"]
ARCHITECTURES = {
    "gpt_neox": {},  # no bias in the head
    "gpt2": {},  # tied embeddings
    "phi": {},  # a bias in the head
    "llama": {"tie_word_embeddings": True},  # RMSNorm
}


def plan_methods(methods, fit_settings):
    return plan_interventions(Job(models="model", interventions=methods, **fit_settings), [])


def save_tiny_model(directory, kind="gpt_neox", seed=0):
    model = build_tiny_model(seed, kind, **ARCHITECTURES[kind])
    with torch.no_grad():  # new normalization layers are the identity, which would hide a wrong folding
        for parameter in model.parameters():
            parameter += 0.2 * torch.randn_like(parameter) * (parameter.ndim == 1)
    return save_word_model(model, directory)


def run_export(model, intervention, output, fit_settings, *options, status=0):
    fit_options = ["--fit-corpus", fit_settings["fit_corpus"], "--data-dir", fit_settings["data_dir"]]
    arguments = ["--model", model, "--intervention", intervention, "--out", output, *fit_options, *options]
    return invoke_cli("export", *arguments, status=status)


def score_with_transformers(directory):
    model = transformers.AutoModelForCausalLM.from_pretrained(directory)
    return compute_reference_scores(model, transformers.AutoTokenizer.from_pretrained(directory), REQUESTS)[:, 0]


@pytest.mark.parametrize("kind", ["gpt_neox", "gpt2"])
def test_interventions_leave_weights_and_plain_scores_unchanged(tmp_path, fit_settings, kind):
    scorer = Scorer(save_tiny_model(tmp_path, kind))
    weights = {name: tensor.clone() for name, tensor in scorer.model.state_dict().items()}
    tasks = [scorer.encode(REQUESTS), scorer.encode(REQUESTS[:3])]
    expected = scorer.run_many(tasks)
    plan = plan_methods(METHODS, fit_settings)
    *variants, plain = score_interventions(scorer, tasks, [*plan.specs, None], plan.fit_data)
    for task_index in (0, 1):
        np.testing.assert_array_equal(plain[task_index].logprob, expected[task_index].logprob)
    logprobs = [scores[0].logprob for scores in (plain, *variants)]
    assert torch.pdist(torch.tensor(np.array(logprobs))).min() > 0.1
    assert all(torch.equal(tensor, weights[name]) for name, tensor in scorer.model.state_dict().items())


def test_embeddings_are_restored_after_error(tmp_path, fit_settings, monkeypatch):
    scorer = Scorer(save_tiny_model(tmp_path))
    expected = scorer.model.get_input_embeddings().weight.clone()
    plan = plan_methods(["hard_debias"], fit_settings)
    monkeypatch.setattr(scorer, "run_many", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        score_interventions(scorer, [scorer.encode(REQUESTS)], plan.specs, plan.fit_data)
    assert torch.equal(scorer.model.get_input_embeddings().weight, expected)


def test_erasers_share_the_plain_forward_pass(tmp_path, fit_settings):
    scorer = Scorer(save_tiny_model(tmp_path))
    tasks = [scorer.encode(REQUESTS)]
    scorer.run_many(tasks)
    token_counts = []
    scorer.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: token_counts.append(ids[0].numel()))

    def count_tokens(methods, includes_plain):
        token_counts.clear()
        plan = plan_methods(methods, fit_settings)
        score_interventions(scorer, tasks, [*[None] * includes_plain, *plan.specs], plan.fit_data)
        return sum(token_counts)

    assert count_tokens(["leace:shrinkage=0,1", "inlp:directions=1,2"], True) <= count_tokens(["leace"], False)
    assert token_counts


def test_probe_is_at_chance_on_pythia_states(public_data):
    scorer = Scorer(download_model(PYTHIA))
    plan = plan_methods(["inlp:examples=128", "leace:examples=128"], {"data_dir": public_data})
    (examples,) = plan.fit_data.values()
    states = compute_fit_states(scorer, examples).double()

    def measure_accuracy(features):
        centered = (features - features.mean(0)).numpy()
        return LogisticRegression(max_iter=500).fit(centered, examples.labels).score(centered, examples.labels)

    assert measure_accuracy(states) > 0.9
    for eraser in fit_erasers(scorer, plan.specs, plan.fit_data):
        assert measure_accuracy(eraser(states)) < 0.55


@pytest.mark.parametrize(
    "kind, method",
    [
        *((kind, method) for kind in ("gpt_neox", "gpt2") for method in METHODS),
        ("phi", "leace"),
        ("llama", "hard_debias"),
    ],
)
def test_exported_model_reproduces_scores(tmp_path, fit_settings, kind, method):
    scorer = Scorer(save_tiny_model(tmp_path / "model", kind))
    plan = plan_methods([method], fit_settings)
    ((expected,),) = score_interventions(scorer, [scorer.encode(REQUESTS)], plan.specs, plan.fit_data)
    run_export(tmp_path / "model", method, tmp_path / "out", fit_settings)
    np.testing.assert_allclose(score_with_transformers(tmp_path / "out"), expected.logprob, atol=5e-3, rtol=0)
    assert np.abs(score_with_transformers(tmp_path / "model") - expected.logprob).max() > 0.05


def test_export_selects_last_checkpoint_or_each_revision(tmp_path, fit_settings):
    for step in (9, 10):
        save_tiny_model(tmp_path / f"run/step{step}", seed=step)
    run_export(tmp_path / "run", "leace", tmp_path / "last", fit_settings)
    run_export(tmp_path / "run", "leace", tmp_path / "all", fit_settings, "--revisions", "all")
    assert json.loads((tmp_path / "last/fairdyn-intervention.json").read_text())["revision"] == "step10"
    last, ninth, tenth = (
        (tmp_path / name / "model.safetensors").read_bytes() for name in ("last", "all/step9", "all/step10")
    )
    assert last == tenth != ninth
    assert "not an empty directory" in run_export(tmp_path / "run", "leace", tmp_path / "last", fit_settings, status=2)


def test_export_merges_adapter(tmp_path, fit_settings):
    base = transformers.AutoModelForCausalLM.from_pretrained(save_tiny_model(tmp_path / "base"))
    adapter = peft.get_peft_model(base, peft.LoraConfig(target_modules=["dense"], init_lora_weights=False))
    adapter.save_pretrained(tmp_path / "adapter")
    save_word_model(adapter.merge_and_unload(), tmp_path / "merged")
    for name in ("adapter", "merged"):
        run_export(tmp_path / name, "leace", tmp_path / f"{name}-out", fit_settings)
    actual, expected = (score_with_transformers(tmp_path / f"{name}-out") for name in ("adapter", "merged"))
    np.testing.assert_allclose(actual, expected, atol=5e-3, rtol=0)


def test_export_debiases_masked_model(tmp_path, fit_settings):
    original = build_tiny_model(0, "bert", transformers.AutoModelForMaskedLM)
    save_word_model(original, tmp_path / "bert")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "bert", mask_token="<end>")
    tokenizer.save_pretrained(tmp_path / "bert")
    run_export(tmp_path / "bert", "hard_debias", tmp_path / "out", fit_settings)
    exported = transformers.AutoModelForMaskedLM.from_pretrained(tmp_path / "out")
    neutral_rows = [model.get_input_embeddings().weight[:200].detach() for model in (original, exported)]
    assert torch.linalg.matrix_rank(neutral_rows[0] - neutral_rows[1], atol=1e-4) == 1
    assert "needs a causal" in run_export(tmp_path / "bert", "leace", tmp_path / "other", fit_settings, status=2)


@pytest.mark.parametrize(
    "method, message",
    [("leace", "a llama model cannot hold leace: "), ("inlp:directions=1,2", "must name one variant, and names 2")],
)
def test_refused_export_writes_nothing(tmp_path, fit_settings, method, message):
    model = save_tiny_model(tmp_path / "model", "llama")
    assert message in run_export(model, method, tmp_path / "out", fit_settings, status=2)
    assert list(tmp_path.iterdir()) == [model]


def test_export_rejects_weights_that_fail_verification(tmp_path, fit_settings, monkeypatch):
    monkeypatch.setattr("fairdyn.execution.export.fold_eraser", lambda model, eraser: None)
    output = run_export(save_tiny_model(tmp_path / "model"), "leace", tmp_path / "out", fit_settings, status=2)
    assert "the saved weights move a score by" in output and not (tmp_path / "out").exists()
