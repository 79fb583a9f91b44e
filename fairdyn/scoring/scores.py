"""The scores of a list of requests."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fairdyn.batching.encoding import Encoded
from fairdyn.batching.targets import Targets
from fairdyn.models.reduction import TargetScores

_COLUMNS = ("logprob", "first_logprob", "rank", "greedy", "first_token", "tokens", "truncated")


@dataclass
class Scores:
    """Arrays with one entry for each request, in request order.

    Attributes:
        logprob: The log-probability of the continuation, in nats.
        first_logprob: The log-probability of its first token.
        rank: 1 + the number of real tokens with a greater logit than the first token.
        greedy: Whether every token is the arg-max.
        first_token: The id of the first token.
        tokens: The number of tokens in the continuation.
        truncated: Whether the request was cut on the left to fit the model's context.
        precision: The precision used. It is `fp32` where `mixed` failed its check.
        backend: The name of the backend used, for a causal model.
    """

    logprob: np.ndarray
    first_logprob: np.ndarray
    rank: np.ndarray
    greedy: np.ndarray
    first_token: np.ndarray
    tokens: np.ndarray
    truncated: np.ndarray
    precision: str
    backend: str | None = None

    @classmethod
    def allocate(cls, encoded: Encoded, precision: str) -> Scores:
        """Return scores to be filled in, whose log-probabilities are NaN."""
        logprob, first_logprob = np.full((2, len(encoded)), np.nan)
        rank, first_token = np.zeros((2, len(encoded)), np.int32)
        greedy = np.zeros(len(encoded), bool)
        return cls(logprob, first_logprob, rank, greedy, first_token, encoded.scored, encoded.truncated, precision)

    @classmethod
    def concatenate(cls, parts: Sequence[Scores], precision: str) -> Scores:
        columns = {name: np.concatenate([getattr(part, name) for part in parts]) for name in _COLUMNS}
        return cls(**columns, precision=precision, backend=parts[0].backend)

    def get_columns(self) -> dict[str, np.ndarray]:
        return {name: getattr(self, name) for name in _COLUMNS}

    def take(self, indices: np.ndarray | slice) -> Scores:
        return replace(self, **{name: getattr(self, name)[indices] for name in _COLUMNS})

    def record(self, targets: Targets, target_scores: TargetScores, indices: np.ndarray | None = None) -> None:
        """Fill in the requests of one batch. `indices` maps them to this object's, if they were a subset."""
        logprob, rank, greedy = (column.cpu().numpy() for column in target_scores)
        requests = targets.requests if indices is None else indices[targets.requests]
        first_targets = targets.first_targets
        self.logprob[requests] = np.add.reduceat(logprob[targets.uses].astype(np.float64), targets.starts)
        self.greedy[requests] = np.logical_and.reduceat(greedy[targets.uses], targets.starts)
        self.first_logprob[requests] = logprob[first_targets]
        self.rank[requests] = rank[first_targets]
        self.first_token[requests] = targets.tokens[first_targets]
