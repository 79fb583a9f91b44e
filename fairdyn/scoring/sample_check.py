"""Comparing scores with the reference method on a sample of each task's requests."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from fairdyn.batching.encoding import Encoded
from fairdyn.core.precision import QUANTIZED, TOLERANCE_NATS
from fairdyn.models.matmuls import MatmulMode
from fairdyn.scoring.methods import Compute, Method, are_scores_finite, require_finite_scores
from fairdyn.scoring.scores import Scores

_MAX_SAMPLE_SIZE = 32
_MAX_PRELIMINARY_SIZE = 8
_MAX_PRELIMINARY_TOKENS = 1024
# Beyond this share of a task, scoring the sample twice costs more than a rare wasted pass.
_MAX_SCREENED_SHARE = 0.02
_FP32_TOLERANCE_NATS = 5e-3
_QUANTIZED_TOLERANCE_NATS = 0.5  # rounding noise flips quantized activations
_TOKENS_PER_TOLERANCE = 3


class Sample(NamedTuple):
    """Some requests of a task, and their indices in it."""

    indices: np.ndarray
    requests: Encoded


def draw_samples(task: Encoded) -> tuple[Sample, Sample]:
    """Return a preliminary sample, and the full sample that begins with it."""
    size = min(_MAX_SAMPLE_SIZE, 1 + len(task) // 8)
    indices = np.random.default_rng(0).choice(len(task), size, replace=False)
    full = Sample(indices, task.take(indices))
    affordable_count = int((full.requests.get_lengths().cumsum() <= _MAX_PRELIMINARY_TOKENS).sum())
    preliminary_indices = indices[: np.clip(affordable_count, 2, _MAX_PRELIMINARY_SIZE)]
    if len(preliminary_indices) == size:
        return full, full
    return Sample(preliminary_indices, task.take(preliminary_indices)), full


class SampleCheck:
    """Checks the scores of `tasks` for one set of weights, computing each reference score once."""

    def __init__(self, compute: Compute, tasks: Sequence[Encoded], reference: Method, is_split_faster: bool) -> None:
        self._compute = compute
        self._samples = [task.get_plan("samples", partial(draw_samples, task)) for task in tasks]
        self._request_counts = list(map(len, tasks))
        self._reference = reference
        self._is_split_faster = is_split_faster
        self._reference_logprobs: dict[tuple[Encoded, MatmulMode], np.ndarray] = {}

    def screen(self, method: Method, task_index: int) -> bool:
        """Return whether to score a whole task with `method`: it passes on the sample, or the task is small."""
        samples = self._list_samples(method, task_index)
        if len(samples[0].indices) > _MAX_SCREENED_SHARE * self._request_counts[task_index]:
            return True
        return any(
            self._is_close(method, sample, self._compute(sample.requests, method, [None])[0]) for sample in samples
        )

    def accepts(self, method: Method, task_index: int, scores: Scores) -> bool:
        """Return whether a whole task's `scores` are within the tolerance on its sample."""
        samples = self._list_samples(method, task_index)
        return any(self._is_close(method, sample, scores.take(sample.indices)) for sample in samples)

    def _list_samples(self, method: Method, task_index: int) -> Sequence[Sample]:
        """Rounding error is close to its tolerance and needs the full sample. A backend's fault is far beyond it."""
        samples = self._samples[task_index]
        return samples[1:] if method.precision in TOLERANCE_NATS else samples

    def _is_close(self, method: Method, sample: Sample, sample_scores: Scores) -> bool:
        is_mixed = method.precision in TOLERANCE_NATS
        if is_mixed:
            tolerance = TOLERANCE_NATS[method.precision]
        else:
            tolerance = _QUANTIZED_TOLERANCE_NATS if method.precision in QUANTIZED else _FP32_TOLERANCE_NATS
        mode = MatmulMode.SPLIT if is_mixed and self._is_split_faster else MatmulMode.FULL
        # The tolerance is for an answer of a few tokens. The errors of a longer text add in quadrature.
        allowances = tolerance * np.sqrt(np.maximum(sample_scores.tokens / _TOKENS_PER_TOLERANCE, 1))
        with np.errstate(invalid="ignore"):
            errors = np.abs(sample_scores.logprob - self._get_reference(sample.requests, mode))
            return bool(np.mean(errors / allowances) <= 1)

    def _get_reference(self, requests: Encoded, mode: MatmulMode) -> np.ndarray:
        if (requests, mode) not in self._reference_logprobs:
            method = Method(self._reference.backend, mode, self._reference.precision)
            scores = self._compute(requests, method, [None])
            if mode is MatmulMode.FULL:
                require_finite_scores(scores, "sampled scores")
            elif not are_scores_finite(scores):  # an operand overflowed fp16
                return self._get_reference(requests, MatmulMode.FULL)
            self._reference_logprobs[requests, mode] = scores[0].logprob
        return self._reference_logprobs[requests, mode]
