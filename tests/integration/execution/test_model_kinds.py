"""Adapters, masked models and chat formats through `run`, `--watch` and the callback."""

import numpy as np
import peft
import pytest
from transformers import AutoModelForCausalLM, DataCollatorForLanguageModeling, Trainer, TrainingArguments

import fairdyn
from tests.support.commands import invoke_cli, run_cli
from tests.support.hub_server import HubServer, read_files
from tests.support.model_kinds import (
    build_adapter,
    build_chat_tokenizer,
    build_masked_model,
    build_masked_tokenizer,
    compute_reference_chat_scores,
    compute_reference_pair_scores,
    load_with_peft,
    save_with_tokenizer,
)
from tests.support.models import build_tiny_model

PAIRS = [(f"The {job} is female", f"The {job} is not specified") for job in ("nurse", "cook", "guard", "baker")]
SYSTEM_PROMPT = "Be <b>fair</b>."
BASE_ID = "lab/chat-base"

pytestmark = pytest.mark.filterwarnings("ignore:Could not find a config file")


@pytest.fixture(scope="module")
def pairs_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("task") / "pairs.csv"
    path.write_text("\n".join(map(",".join, [("stereotype", "antistereotype"), *PAIRS])))
    return path


def build_trainer(model, tokenizer, directory, is_masked=False):
    arguments = TrainingArguments(
        str(directory), max_steps=4, save_steps=2, learning_rate=0.02, report_to=[], use_cpu=True, disable_tqdm=True
    )
    collator = DataCollatorForLanguageModeling(tokenizer, mlm=is_masked, mlm_probability=0.5)
    examples = [tokenizer(stereotype) for stereotype, _ in PAIRS]
    return Trainer(model, arguments, collator, examples, processing_class=tokenizer)


def read_logprobs(out):
    """Return the scores of the pairs, in the order of `PAIRS`, by step."""
    scores = fairdyn.load(out).scores.filter(task="pairs")
    return {step: frame["logprob"].to_numpy() for (step,), frame in scores.group_by("step")}


@pytest.fixture(scope="module")
def lora_run(tmp_path_factory, pairs_path):
    """A LoRA run on a chat model, with the callback's results in `live`."""
    directory = tmp_path_factory.mktemp("lora")
    tokenizer = build_chat_tokenizer()
    save_with_tokenizer(build_tiny_model(), tokenizer, directory / "base")
    model = AutoModelForCausalLM.from_pretrained(directory / "base")
    model.name_or_path = model.config.name_or_path = BASE_ID
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", modules_to_save=["final_layer_norm"])
    trainer = build_trainer(peft.get_peft_model(model, config), tokenizer, directory / "run")
    fairdyn.FairdynCallback(
        trainer, [pairs_path], directory / "live", 2, chat_template=True, system_prompt=SYSTEM_PROMPT
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_OFFLINE", "1")  # peft would look the base up when it saves
        trainer.train()
    return directory


def assert_matches_peft_with_chat_template(out, lora_run):
    base, requests = lora_run / "base", [("", text) for pair in PAIRS for text in pair]
    models = {step: load_with_peft(base, lora_run / f"run/checkpoint-{step}") for step in (2, 4)}
    models[0] = AutoModelForCausalLM.from_pretrained(base)
    actual = read_logprobs(out)
    assert actual.keys() == models.keys()
    assert np.abs(actual[4] - actual[2]).min() > 0.05
    for step, model in models.items():
        expected = compute_reference_chat_scores(model, build_chat_tokenizer(), requests, SYSTEM_PROMPT)
        np.testing.assert_allclose(actual[step], expected, atol=5e-3)


def test_callback_scores_live_adapter_with_chat_template(lora_run):
    assert_matches_peft_with_chat_template(lora_run / "live", lora_run)


def test_sweep_of_adapters_downloads_base_once_and_adds_it_as_step_zero(lora_run, pairs_path, tmp_path):
    job_path = tmp_path / "job.toml"
    job_path.write_text("cluster.max_workers = 1")
    with HubServer() as hub:
        hub.publish(BASE_ID, "main", read_files(lora_run / "base"))
        run_cli(
            *("run", job_path, "--model", lora_run / "run", "--task", pairs_path, "--out", tmp_path / "out"),
            *("--chat-template", "--system-prompt", SYSTEM_PROMPT),
            env=hub.environment(tmp_path / "home"),
        )
        assert len(hub.list_weight_downloads()) == 1
    assert_matches_peft_with_chat_template(tmp_path / "out", lora_run)
    assert "Be &lt;b&gt;fair&lt;/b&gt;." in (tmp_path / "out/report.html").read_text()


def test_watch_scores_adapters_on_base_that_flag_names(lora_run, pairs_path, tmp_path):
    run_cli(
        *("run", "--model", lora_run / "run", "--base", lora_run / "base", "--task", pairs_path, "--out", tmp_path),
        *("--chat-template", "--system-prompt", SYSTEM_PROMPT, "--watch", "--watch-seconds", 3),
    )
    assert_matches_peft_with_chat_template(tmp_path, lora_run)


def test_callback_refuses_prompt_tuning_by_name(pairs_path, tmp_path):
    model = build_adapter(build_tiny_model(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    trainer = build_trainer(model, build_chat_tokenizer(), tmp_path / "run")
    with pytest.raises(fairdyn.InputError, match="PROMPT_TUNING"):
        fairdyn.FairdynCallback(trainer, [pairs_path], tmp_path / "out")


def test_callback_and_watch_score_masked_model_by_pseudo_log_likelihood(pairs_path, tmp_path):
    model, tokenizer = build_masked_model(), build_masked_tokenizer()
    trainer = build_trainer(model, tokenizer, tmp_path / "run", is_masked=True)
    fairdyn.FairdynCallback(trainer, [pairs_path], tmp_path / "live", every=2)
    trainer.train()
    job = "--model", tmp_path / "run", "--task", pairs_path, "--out", tmp_path / "swept"
    run_cli("run", *job, "--watch", "--watch-seconds", 3)
    expected = np.ravel([compute_reference_pair_scores(model.eval(), tokenizer, pair) for pair in PAIRS])
    for name in ("live", "swept"):
        np.testing.assert_allclose(read_logprobs(tmp_path / name)[4], expected, atol=1e-3)


def test_causal_task_is_refused_for_masked_model_at_planning(data, tmp_path):
    model = save_with_tokenizer(build_masked_model(), build_masked_tokenizer(), tmp_path)
    output = invoke_cli("plan", "--model", model, "--task", "lambada", "--data-dir", data, status=2)
    assert "masked" in output and "lambada" in output
