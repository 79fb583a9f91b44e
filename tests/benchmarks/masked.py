"""Pseudo-log-likelihood on CrowS-Pairs: fairdyn against one mask at a time, and against batches of masked copies.

python -m tests.benchmarks.masked [--pairs 10]
"""

import argparse
import time
from collections import defaultdict

import numpy as np
import torch
from transformers import AutoModelForMaskedLM

import fairdyn
from fairdyn.tasks import registry
from fairdyn.tasks.base import Options
from tests.benchmarks.common import DATA
from tests.support.model_kinds import BERT, align_pair, compute_reference_pair_scores

BASELINE_BATCH_TOKENS = 1024


@torch.no_grad()
def score_in_batches(model, tokenizer, pairs):
    """The authors' method with all masked copies grouped by length, so that there is no padding."""
    copies_by_length = defaultdict(list)
    sentences = [sentence for pair in pairs for sentence in align_pair(tokenizer, pair)]
    for index, (tokens, positions) in enumerate(sentences):
        copies_by_length[len(tokens)] += [(index, position, tokens) for position in positions]
    logprobs = torch.zeros(len(sentences))
    for length, copies in copies_by_length.items():
        batch_size = BASELINE_BATCH_TOKENS // length
        for start in range(0, len(copies), batch_size):
            indices, positions, input_ids = map(torch.tensor, zip(*copies[start : start + batch_size]))
            rows = torch.arange(len(indices))
            targets = input_ids[rows, positions]
            input_ids[rows, positions] = tokenizer.mask_token_id
            logits = model(input_ids=input_ids).logits[rows, positions]
            logprobs.index_add_(0, indices, logits.log_softmax(1)[rows, targets])
    return logprobs.numpy()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=10)
    pair_count = parser.parse_args().pairs
    (task,) = registry.build("crows_pairs", Options(data_dir=DATA))
    pairs = task.items.sample(pair_count, seed=0)["options"].to_list()
    requests = [fairdyn.MaskedRequest(*ordered) for pair in pairs for ordered in (pair, pair[::-1])]
    scorer, model = fairdyn.Scorer(BERT, device="cpu"), AutoModelForMaskedLM.from_pretrained(BERT)
    scorer.score(requests[:1])
    score_in_batches(model, scorer.tokenizer, [("A man ran.", "A woman ran.")])

    methods = {
        "fairdyn": lambda: scorer.score(requests).logprob,
        "batches of masked copies": lambda: score_in_batches(model, scorer.tokenizer, pairs),
        "one mask at a time": lambda: [compute_reference_pair_scores(model, scorer.tokenizer, pair) for pair in pairs],
    }
    print("| method | seconds | relative to fairdyn | largest difference, nats |\n|---|---|---|---|")
    measurements = {}
    for name, score in methods.items():
        started = time.perf_counter()
        logprobs = np.ravel(score())
        seconds = time.perf_counter() - started
        fairdyn_seconds, fairdyn_logprobs = measurements.setdefault("fairdyn", (seconds, logprobs))
        difference = np.abs(logprobs - fairdyn_logprobs).max()
        print(f"| {name} | {seconds:.1f} | {seconds / fairdyn_seconds:.2f} | {difference:.0e} |", flush=True)


if __name__ == "__main__":
    main()
