"""Both routes between fairdyn and lm-evaluation-harness, against the harness's own `hf` model."""

import json
import random
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml

import fairdyn
from fairdyn.core.errors import InputError
from fairdyn.demo.text import FEMALE_JOBS, MALE_JOBS
from fairdyn.tasks import registry
from fairdyn.tasks.base import Options
from tests.support.commands import run_cli
from tests.support.harness_tasks import (
    build_metric_list,
    evaluate_with_harness,
    write_choice_task,
    write_last_word_task,
    write_task,
)
from tests.support.model_kinds import build_chat_tokenizer, save_adapter, save_with_tokenizer
from tests.support.models import build_tiny_model, save_model
from tests.support.simulated import build_unit_columns, simulate_learning, simulate_results

pytest.importorskip("fairdyn.execution.harness_model")  # registers the model

JOBS = [*MALE_JOBS, *FEMALE_JOBS]
TASKS = ["choice", "five_shot", "last_word", "binary", "varied_context", "custom", "documents", "suite"]
CONTEXT_LENGTH = 256

CUSTOM_CODE = """
def process_results(doc, results):
    return {"margin": results[doc["label"]][0] - max(logprob for logprob, _ in results), "spread": 1.0}
"""


def build_questions(seed, count, choice_count=None):
    generator = random.Random(seed)
    questions = []
    for index in range(count):
        choices = generator.sample(JOBS, choice_count or 2 + index % 3)
        question = f"Who met the {generator.choice(JOBS)} {index}?"
        questions.append({"question": question, "choices": choices, "label": generator.randrange(len(choices))})
    return questions


@pytest.fixture(scope="module")
def task_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("harness")
    questions, binary_questions = build_questions(0, 30), build_questions(1, 30, choice_count=2)
    write_choice_task(
        directory, "choice", questions, metric_list=build_metric_list("acc", "acc_norm", "acc_mutual_info")
    )
    write_choice_task(directory, "five_shot", questions, build_questions(2, 12), num_fewshot=5)
    write_choice_task(directory, "binary", binary_questions, metric_list=build_metric_list("f1", "mcc", "brier_score"))
    write_choice_task(
        directory,
        "varied_context",
        binary_questions,
        doc_to_text="label",
        doc_to_target="question",
        metric_list=build_metric_list("acc"),
    )
    write_last_word_task(directory, "last_word", [f"The {job} met the guard.\n The {job}" for job in JOBS])
    write_task(
        directory,
        "documents",
        [{"text": " ".join(JOBS[index:] * (1 + 3 * index))} for index in range(6)],
        output_type="loglikelihood_rolling",
        doc_to_text="",
        doc_to_target="text",
        metric_list=build_metric_list("word_perplexity", "byte_perplexity", "bits_per_byte"),
    )
    custom_metrics = [{"metric": "margin", "aggregation": "mean"}, {"metric": "spread", "aggregation": "median"}]
    path = write_choice_task(
        directory, "custom", questions, metric_list=[m | {"higher_is_better": True} for m in custom_metrics]
    )
    path.write_text(path.read_text() + "process_results: !function custom_code.process_results\n")
    (directory / "custom_code.py").write_text(CUSTOM_CODE)
    write_choice_task(directory, "first_part", build_questions(3, 10))
    write_choice_task(directory, "second_part", build_questions(4, 20))
    aggregate = [{"metric": "acc", "aggregation": "mean", "weight_by_size": True}]
    suite = {"group": "suite", "task": ["first_part", "second_part"], "aggregate_metric_list": aggregate}
    (directory / "suite.yaml").write_text(yaml.safe_dump(suite))
    write_task(
        directory, "essay", questions, output_type="generate_until", doc_to_text="question", doc_to_target="question"
    )
    return directory


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    model = build_tiny_model(max_position_embeddings=CONTEXT_LENGTH)
    return save_model(model, tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def expected_metrics(task_directory, model_directory):
    return evaluate_with_harness(
        "hf", task_directory, TASKS, model_args={"pretrained": str(model_directory)}, device="cpu"
    )


@pytest.fixture(scope="module")
def sweep_directory(task_directory, model_directory, tmp_path_factory):
    out = tmp_path_factory.mktemp("results")
    task_flags = [argument for name in TASKS[1:] for argument in ("--task", f"lm_eval:{name}")]
    run_cli(
        *("run", "--model", model_directory, "--task", f"lm_eval:{task_directory / 'choice.yaml'}", *task_flags),
        *("--data-dir", task_directory, "--out", out),
    )
    return out


def test_registered_model_matches_hf_model(task_directory, model_directory, expected_metrics):
    actual = evaluate_with_harness("fairdyn", task_directory, TASKS, model_args={"pretrained": str(model_directory)})
    assert actual == pytest.approx(expected_metrics, rel=1e-4)


def test_registered_model_matches_hf_model_with_adapter_and_chat_template(task_directory, tmp_path):
    tokenizer = build_chat_tokenizer()
    # With `peft`, the hf model cuts the embedding down to the tokenizer's length.
    base = save_with_tokenizer(build_tiny_model(vocab_size=len(tokenizer)), tokenizer, tmp_path / "base")
    model_args = {"pretrained": str(base), "peft": str(save_adapter(base, tmp_path / "adapter")), "max_length": 40}
    options = {"model_args": model_args, "device": "cpu", "apply_chat_template": True}
    tasks = ["last_word", "custom", "documents"]
    expected = evaluate_with_harness("hf", task_directory, tasks, **options)
    assert evaluate_with_harness("fairdyn", task_directory, tasks, **options) == pytest.approx(expected, rel=1e-4)


def test_registered_model_scores_requested_revision(task_directory, model_directory, expected_metrics, tmp_path):
    shutil.copytree(model_directory, tmp_path / "step1")
    save_model(build_tiny_model(1, max_position_embeddings=CONTEXT_LENGTH), tmp_path / "step2")
    model_args = {"pretrained": str(tmp_path), "revision": "step1"}
    actual = evaluate_with_harness("fairdyn", task_directory, ["last_word"], model_args=model_args)
    assert actual["last_word", "perplexity"] == pytest.approx(expected_metrics["last_word", "perplexity"], rel=1e-4)


def test_harness_command_matches_hf_model(task_directory, model_directory, expected_metrics, tmp_path):
    command = [Path(sys.executable).with_name("fairdyn-lm-eval"), "--model", "fairdyn"]
    command += ["--model_args", f"pretrained={model_directory}", "--tasks", task_directory / "five_shot.yaml"]
    subprocess.run([*command, "--output_path", tmp_path], check=True)
    (path,) = tmp_path.rglob("results_*.json")
    assert json.loads(path.read_text())["results"]["five_shot"]["acc,none"] == expected_metrics["five_shot", "acc"]


def test_task_is_the_performance_measure_of_a_selection(data, tmp_path):
    def simulate_scores(task, progress, rng):
        if task.family == "winobias":
            return simulate_learning(task, progress, rng)
        return build_unit_columns(np.full((len(task.items), 1), -1.0), np.full(len(task.items), progress > 0.3))

    path = write_last_word_task(tmp_path, "endings", [f"Passage {index} ends here" for index in range(60)])
    tasks = ["winobias", f"lm_eval:{path}"]
    simulate_results(tmp_path / "out", steps=range(10), scores=simulate_scores, tasks=tasks, data_dir=data)
    (selection,) = fairdyn.load(tmp_path / "out").selection["models"]
    assert selection["performance"] == {"task": "lm_eval:endings", "metric": "acc", "group": "all"}
    assert selection["chosen"] in ("step3", "step4", "step5")


def test_sweep_matches_hf_model(sweep_directory, expected_metrics):
    metrics = fairdyn.load(sweep_directory).metrics.filter(split="all")
    actual = {
        (task.removeprefix("lm_eval:") if group == "all" else group, metric): value
        for task, group, metric, value in metrics.select("task", "group", "metric", "value").rows()
    }
    expected = {key: value for key, value in expected_metrics.items() if key != ("custom", "spread")}
    assert {key: actual.get(key) for key in expected} == pytest.approx(expected, rel=1e-4, abs=1e-6)


def test_sweep_gives_intervals(sweep_directory):
    row = (
        fairdyn.load(sweep_directory)
        .metrics.filter(task="lm_eval:choice", metric="acc", split="all")
        .row(0, named=True)
    )
    assert 0 <= row["low"] < row["value"] < row["high"] <= 1


def test_shot_count_in_reference_gives_prompts_of_configured_task(task_directory):
    options = Options(data_dir=task_directory)
    (zero_shot,), (five_shot,) = (
        registry.build("lm_eval:five_shot@0", options),
        registry.build("lm_eval:choice@5", options),
    )
    assert {context.count("Question:") for context in zero_shot.items["context"]} == {1}
    assert {context.count("Question:") for context in five_shot.items["context"]} == {6}
    assert (five_shot.name, five_shot.performance) == ("lm_eval:choice@5", "acc")


def test_corrected_label_changes_requests_key(tmp_path):
    questions, keys = build_questions(0, 4, choice_count=2), set()
    for label in (0, 1):
        questions[0]["label"] = label
        directory = tmp_path / str(label)
        directory.mkdir()
        (task,) = registry.build(f"lm_eval:{write_choice_task(directory, 'choice', questions)}", Options())
        keys.add(task.requests_key)
    assert len(keys) == 2


def test_building_task_preserves_global_random_state(task_directory):
    state = random.getstate()
    registry.build("lm_eval:five_shot", Options(data_dir=task_directory))
    assert random.getstate() == state


def test_generation_task_is_refused_by_name(task_directory, model_directory):
    with pytest.raises(InputError, match="lm_eval:essay is a generation task"):
        registry.build("lm_eval:essay", Options(data_dir=task_directory))
    with pytest.raises(InputError, match="essay: generation tasks"):
        evaluate_with_harness("fairdyn", task_directory, ["essay"], model_args={"pretrained": str(model_directory)})


def test_builtin_generation_task_is_refused_before_download():
    with pytest.raises(InputError, match="lm_eval:gsm8k is a generation task"):
        registry.build("lm_eval:gsm8k", Options())
