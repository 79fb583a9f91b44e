"""unitary/toxic-bert against a batched `transformers.pipeline`, and the Fair Score Transformer at scale.

python -m tests.benchmarks.classifiers [RESULTS]

With the results directory of jobs/toxicity.toml, it also checks every stored metric against fairlearn.
"""

import sys
import time

import numpy as np
import torch
from transformers import pipeline

import fairdyn
from fairdyn.postprocessing.fitting import fit_fair_score_transformer
from fairdyn.scoring.classifier import Classifier
from tests.benchmarks.common import DATA, measure_seconds, print_header, print_row
from tests.support.models import download_model
from tests.support.tasks import assert_equal_to_fairlearn, build_builtin, generate_biased_scores


def compare_on_task(classifier, reference, task):
    texts = task.items["text"].to_list()[::6]
    batch_size = min((4, 8, 16, 32, 64), key=lambda size: measure_seconds(reference, texts[:128], batch_size=size))
    start = time.perf_counter()
    predictions = reference(texts, batch_size=batch_size)
    reference_seconds = time.perf_counter() - start
    scores = classifier.score([(text, "toxic") for text in texts])
    seconds = time.perf_counter() - start - reference_seconds
    expected = [next(label["score"] for label in labels if label["label"] == "toxic") for labels in predictions]
    max_difference = np.abs(np.exp(scores.logprob) - expected).max()
    assert max_difference < 1e-4
    timings = f"{reference_seconds:.1f} (batch {batch_size})", f"{seconds:.1f}", f"{reference_seconds / seconds:.2f}x"
    print_row(task.name, len(texts), *timings, f"{max_difference:.0e}")


def main():
    model = download_model("unitary/toxic-bert")
    classifier = Classifier(model, "fp32")
    reference = pipeline("text-classification", model, dtype=torch.float32, top_k=None)
    classifier.score([("Warm up", "toxic")])
    reference(["Warm up"])
    print_header("toxic-bert, fp32", "texts", "pipeline s", "fairdyn s", "ratio", "largest difference")
    for name in ("hatexplain", "hatecheck"):
        task = build_builtin(name, DATA)
        compare_on_task(classifier, reference, task)
        for directory in sys.argv[1:]:
            assert_equal_to_fairlearn(fairdyn.load(directory), name, task.main_groups)
    seconds = measure_seconds(fit_fair_score_transformer, *generate_biased_scores(10**6, 0), 0.01)
    print(f"\nFair Score Transformer, a million scores: {seconds:.1f} s")


if __name__ == "__main__":
    main()
