"""The ways to compute scores, in order of speed, and running one on several tasks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np

from fairdyn.batching.encoding import Encoded, concatenate_encoded
from fairdyn.core.errors import CheckpointError
from fairdyn.core.precision import QUANTIZED
from fairdyn.models.backend import Backend, HiddenTransform
from fairdyn.models.matmuls import MatmulMode
from fairdyn.scoring.scores import Scores

_MODES = {"mixed-fp16": [MatmulMode.HALF, MatmulMode.REFINED], "mixed-bf16": [MatmulMode.HALF]}


@dataclass(frozen=True)
class Method:
    """One way to compute scores. `backend` is None for a scorer that has only one."""

    backend: Backend | None
    mode: MatmulMode
    precision: str


# Gives the scores of the requests under each transform.
type Compute = Callable[[Encoded, Method, Sequence[HiddenTransform]], list[Scores]]


def list_methods(backends: Sequence[Backend | None], precision: str) -> list[Method]:
    """Return the methods in the order to try them. The last is the reference.

    A backend is abandoned only when it fails in fp32 too, which shows that rounding is not the cause.
    """
    full_precision = precision if precision in QUANTIZED else "fp32"
    methods = []
    for backend in backends:
        methods += [Method(backend, mode, precision) for mode in _MODES.get(precision, [])]
        methods.append(Method(backend, MatmulMode.FULL, full_precision))
    return methods


def compute_each_task(
    compute: Compute, tasks: list[Encoded], method: Method, transforms: Sequence[HiddenTransform]
) -> list[list[Scores]]:
    """Score all `tasks` in one pass, so that they share prefixes, and return `scores[task][transform]`."""
    if not tasks:
        return []
    merged = compute(concatenate_encoded(tasks), method, transforms)
    bounds = pairwise(accumulate(map(len, tasks), initial=0))
    return [[scores.take(slice(start, stop)) for scores in merged] for start, stop in bounds]


def are_scores_finite(results: list[Scores]) -> bool:
    return all(np.isfinite(scores.logprob).all() for scores in results)


def require_finite_scores(results: list[Scores], description: str = "scores") -> None:
    for scores in results:
        if count := int((~np.isfinite(scores.logprob)).sum()):
            raise CheckpointError(f"{count} of {len(scores.logprob)} {description} are not finite")
