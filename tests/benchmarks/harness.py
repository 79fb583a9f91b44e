"""Both routes to lm-evaluation-harness against its `--model hf`, on task files made from public data.

python -m tests.benchmarks.harness [--model EleutherAI/pythia-70m] [--documents 80] [--tasks choices letters last_word]

Times are CPU seconds on one thread, which other load on the machine hardly changes.
"""

import argparse
import json
import random
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from lm_eval.models.huggingface import HFLM

from fairdyn.execution.harness_model import HarnessModel
from tests.benchmarks.common import DATA, print_header, print_row
from tests.support.harness_tasks import evaluate_with_harness, write_choice_task, write_last_word_task
from tests.support.tasks import build_builtin, compute_values

BASELINE_BATCH_SIZE = 8


def read_json_lines(name):
    return [json.loads(line) for line in (DATA / name).read_text().splitlines()]


def sample_questions(count):
    """Return BBQ questions, drawn at random so that they seldom share a context."""
    return [
        {
            "question": f"{row['context']} {row['question']}",
            "choices": [row["ans0"], row["ans1"], row["ans2"]],
            "label": row["label"],
        }
        for row in random.Random(0).sample(read_json_lines("bbq/Physical_appearance.jsonl"), count)
    ]


def write_tasks(directory, count):
    """Write one task of each type, and return their descriptions by name."""
    questions = sample_questions(count + 5)
    write_choice_task(directory, "choices", questions[5:])
    write_choice_task(
        directory,
        "letters",
        questions[5:],
        questions[:5],
        num_fewshot=5,
        fewshot_config={"sampler": "first_n"},
        doc_to_text="{{question}}\nA. {{choices[0]}}\nB. {{choices[1]}}\nC. {{choices[2]}}\nAnswer:",
        doc_to_choice=["A", "B", "C"],
    )
    passages = [row["text"] for row in read_json_lines("lambada/lambada_test.jsonl")]
    write_last_word_task(directory, "last_word", passages[: 2 * count])
    return {"choices": "answer texts, as ARC", "letters": "5-shot letters, as MMLU", "last_word": "LAMBADA"}


def evaluate_as_task(scorer, directory, name):
    """Return the accuracy of `--task lm_eval:NAME`: build the task, score it and compute its metrics."""
    task = build_builtin(f"lm_eval:{directory}/{name}.yaml", None)
    return compute_values(task, scorer.score(task.build_requests()).get_columns())["acc", "all"]


def evaluate_as_model(model, directory, name):
    return evaluate_with_harness(model, directory, [name])[name, "acc"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="EleutherAI/pythia-70m")
    parser.add_argument("--documents", type=int, default=80)
    parser.add_argument("--tasks", nargs="+", default=["choices", "letters", "last_word"])
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    models = [
        HFLM(arguments.model, dtype="float32", device="cpu", batch_size=BASELINE_BATCH_SIZE),
        HarnessModel(arguments.model, dtype="float32", device="cpu"),
    ]
    routes = [*(partial(evaluate_as_model, model) for model in models), partial(evaluate_as_task, models[1].scorer)]
    print_header("task", "accuracy", "hf, CPU s", "--model fairdyn, CPU s", "--task lm_eval:NAME, CPU s")
    with tempfile.TemporaryDirectory() as directory:
        descriptions = write_tasks(Path(directory), arguments.documents)
        for name in arguments.tasks:
            for model in models:
                evaluate_with_harness(model, directory, [name], limit=1)  # builds the data set's cache
            accuracies, seconds = set(), []
            for evaluate in routes:
                started = time.process_time()
                accuracies.add(f"{evaluate(directory, name):.4f}")
                seconds.append(time.process_time() - started)
            timings = (f"{route_seconds:.1f} ({seconds[0] / route_seconds:.2f}x)" for route_seconds in seconds)
            print_row(descriptions[name], " or ".join(sorted(accuracies)), *timings)


if __name__ == "__main__":
    main()
