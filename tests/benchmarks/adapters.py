"""One `fairdyn run` over LoRA adapters of pythia-160m, against lm-evaluation-harness's loop over them.

python -m tests.benchmarks.adapters [--adapters 20] [--documents 16]

The harness runs as one command for each adapter, and as a loop in one process. All times include process start-up.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM

import fairdyn
from tests.benchmarks.common import print_header, print_row, time_python
from tests.benchmarks.harness import BASELINE_BATCH_SIZE, sample_questions
from tests.support.harness_tasks import write_choice_task
from tests.support.model_kinds import build_adapter
from tests.support.models import download_model

HARNESS_LOOP = """
import pathlib, sys
from tests.support.harness_tasks import evaluate_with_harness
base, directory, batch_size = sys.argv[1:]
for adapter in pathlib.Path(directory, "run").iterdir():
    model_args = {"pretrained": base, "peft": str(adapter), "dtype": "float32"}
    evaluate_with_harness("hf", directory, ["choices"], model_args=model_args, device="cpu", batch_size=batch_size)
"""


def save_adapters(base, run_directory, count):
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    for step in range(1, count + 1):
        peft_model = build_adapter(model, seed=step, scale=0.003)
        peft_model.save_pretrained(run_directory / f"checkpoint-{step}")
        model = peft_model.unload()


def read_harness_logprobs(output_directory):
    (path,) = output_directory.rglob("samples_*.jsonl")
    samples = [json.loads(line) for line in path.read_text().splitlines()]
    return np.array([float(logprob) for sample in samples for logprob, _ in sample["filtered_resps"]])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--adapters", type=int, default=20)
    parser.add_argument("--documents", type=int, default=16)
    arguments = parser.parse_args()
    base = download_model("EleutherAI/pythia-160m")
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        save_adapters(base, directory / "run", arguments.adapters)
        task = write_choice_task(directory, "choices", sample_questions(arguments.documents))
        job = "--model", directory / "run", "--task", f"lm_eval:{task}", "--out", directory / "results"
        sweep_seconds = time_python("-m", "fairdyn", "run", *job)
        scores = fairdyn.load(directory / "results").scores
        harness_seconds, differences = [], []
        for step in range(1, arguments.adapters + 1):
            model_args = f"pretrained={base},peft={directory}/run/checkpoint-{step},dtype=float32"
            output_directory = directory / f"harness-{step}"
            harness_seconds.append(
                time_python(
                    *("-m", "lm_eval", "--model", "hf", "--model_args", model_args, "--tasks", task, "--device", "cpu"),
                    *("--batch_size", BASELINE_BATCH_SIZE, "--log_samples", "--output_path", output_directory),
                )
            )
            logprobs = scores.filter(step=step)["logprob"].to_numpy()
            differences.append(np.abs(logprobs - read_harness_logprobs(output_directory)).max())
        loop_seconds = time_python("-c", HARNESS_LOOP, base, directory, BASELINE_BATCH_SIZE)
    print_header("", "seconds", "relative")
    for label, seconds in (
        ("fairdyn run", sweep_seconds),
        ("lm_eval, a command for each adapter", sum(harness_seconds)),
        ("lm_eval, a loop in one process", loop_seconds),
    ):
        print_row(label, f"{seconds:.0f}", f"{seconds / sweep_seconds:.1f}")
    print(f"\nLargest difference: {max(differences):.0e} nats")


if __name__ == "__main__":
    main()
