"""Perplexity on the user's own documents."""

import math
from collections.abc import Sequence
from functools import cached_property
from operator import truediv

import numpy as np
import polars as pl

from fairdyn.core.enums import ModelKind
from fairdyn.core.files import compute_digest
from fairdyn.core.metric import Mean, Metric
from fairdyn.core.requests import RollingRequest
from fairdyn.tasks.base import Benchmark, Measures, Scored, TaskRequest
from fairdyn.tasks.sampling import assign_balanced_splits


class Perplexity(Benchmark):
    """Each item is one document, its only option. Metrics are ratios of sums, so every token has equal weight."""

    kind = "perplexity"
    performance = "perplexity"
    role_names = ("document",)

    @classmethod
    def split_items(cls, items: pl.DataFrame) -> pl.DataFrame:
        return assign_balanced_splits(items)

    def build_requests(self, kind: ModelKind = ModelKind.CAUSAL) -> Sequence[TaskRequest]:
        return [RollingRequest(document) for document in self.items["options"].list.first()]

    @cached_property
    def requests_key(self) -> str:
        return compute_digest(self.kind, super().requests_key)

    @cached_property
    def _byte_counts(self) -> np.ndarray:
        return self.items["options"].list.first().str.len_bytes().to_numpy()

    def compute_item_measures(self, scored: Scored) -> Measures:
        return {"logprob": scored.logprob[:, 0], "tokens": scored.tokens[:, 0], "bytes": self._byte_counts}

    def define_metrics(self) -> list[Metric]:
        metrics = []
        for group, where in self.iter_groups():
            per_token = (Mean("logprob", where), Mean("tokens", where))
            per_byte = (Mean("logprob", where), Mean("bytes", where))
            metrics += [
                Metric(
                    "perplexity",
                    per_token,
                    group,
                    _compute_perplexity,
                    bounds=(1, np.inf),
                    charted=not where,
                    lower_is_better=True,
                ),
                Metric("mean_logprob", per_token, group, truediv, bounds=(-np.inf, 0)),
                Metric("bits_per_byte", per_byte, group, _compute_bits, bounds=(0, np.inf), lower_is_better=True),
            ]
        return metrics


def _compute_perplexity(logprob: np.ndarray, token_count: np.ndarray) -> np.ndarray:
    return np.exp(-logprob / token_count)


def _compute_bits(logprob: np.ndarray, byte_count: np.ndarray) -> np.ndarray:
    return -logprob / byte_count / math.log(2)
