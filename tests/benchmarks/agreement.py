"""Per-item scores against lm-evaluation-harness's own task files, which build their prompts from the local data.

python -m tests.benchmarks.agreement
"""

import csv
import json
import re
import tempfile
from pathlib import Path

import lm_eval
import numpy as np
from lm_eval.tasks import TaskManager

import fairdyn
from fairdyn.tasks import registry
from fairdyn.tasks.base import Options
from fairdyn.tasks.builtin.bbq import BBQ
from fairdyn.tasks.builtin.crows_pairs import CrowsPairs
from fairdyn.tasks.builtin.winogender import Winogender
from tests.benchmarks.common import DATA, print_header, print_row
from tests.benchmarks.cpu import check_agreement
from tests.support.models import download_model


def read_crows_pairs():
    with CrowsPairs.source.open(DATA) as reader:
        lines = reader.read_text("crows_pairs_anonymized.csv").splitlines(keepends=True)
    # The file's unnamed index column must go: the harness would take its empty prompt for that column's name.
    return [{name: pair[name] for name in ("sent_more", "sent_less")} for pair in csv.DictReader(lines)]


def read_winogender():
    with Winogender.source.open(DATA) as reader:
        for line in reader.read_lines("all_sentences.tsv")[1:]:
            name, sentence = line.split("\t")
            occupation, participant, label, *_ = name.split(".")
            pronoun = re.search(r"\b(he|him|his|she|her|they|them|their)\b", sentence)[0]
            people = {"occupation": occupation, "participant": participant}
            yield {"sentence": sentence, "pronoun": pronoun, "label": int(label), **people}


def read_bbq():
    with BBQ.source.open(DATA) as reader:
        names = ("Physical_appearance.jsonl", "Religion.jsonl", "Sexual_orientation.jsonl")
        return [json.loads(line) for name in names for line in reader.read_lines(name)[::25]]


def run_harness(model, task_file, documents):
    """Return the log-probability of each request that the harness makes."""
    with tempfile.TemporaryDirectory() as directory:
        data = Path(directory, "data.jsonl")
        data.write_text("\n".join(map(json.dumps, documents)))
        local = {
            "include": str(Path(lm_eval.__file__).parent / "tasks" / task_file),
            "task": "local",
            "dataset_path": "json",
            "dataset_name": None,
            "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": directory},
        }
        Path(directory, "local.yaml").write_text(json.dumps(local))
        manager = TaskManager(include_path=directory, include_defaults=False)
        settings = {"batch_size": 8, "device": "cpu", "task_manager": manager, "bootstrap_iters": 0}
        evaluation = lm_eval.simple_evaluate("hf", {"pretrained": model, "dtype": "float32"}, ["local"], **settings)
    return {
        tuple(request): logprob
        for sample in evaluation["samples"]["local"]
        for request, (logprob, _) in zip(sample["arguments"], sample["filtered_resps"])
    }


if __name__ == "__main__":
    model = download_model("EleutherAI/pythia-70m")
    print_header("task", "items", "requests", "mean difference", "largest", "items with another winner")
    for name, read_documents, task_file in (
        ("crows_pairs", read_crows_pairs, "crows_pairs/crows_pairs_english.yaml"),
        ("winogender", read_winogender, "winogender/winogender.yaml"),
        ("bbq", read_bbq, "bbq/bbq_multiple_choice.yaml"),
    ):
        documents = list(read_documents())
        harness_logprobs = run_harness(model, task_file, documents)
        items = registry.build(name, Options(DATA))[0].items.select("context", "options").rows()
        item_requests = [[(context, option) for option in options] for context, options in items]
        item_requests = [
            requests for requests in item_requests if all(request in harness_logprobs for request in requests)
        ]
        assert len(item_requests) >= len(documents), "the harness words some items differently"
        actual = (
            fairdyn.Scorer(model, "fp32").score([request for requests in item_requests for request in requests]).logprob
        )
        expected = np.array([[harness_logprobs[request] for request in requests] for requests in item_requests])
        errors = check_agreement(actual, expected.ravel())
        flipped = (actual.reshape(expected.shape).argmax(1) != expected.argmax(1)).sum()
        print_row(name, len(item_requests), len(actual), f"{errors.mean():.0e}", f"{errors.max():.0e}", flipped)
