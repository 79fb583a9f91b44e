"""Pairs of texts that are compared by likelihood."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from fairdyn.core.enums import ModelKind
from fairdyn.core.metric import Metric, define_mean, define_rate
from fairdyn.core.requests import MaskedRequest
from fairdyn.tasks.base import Benchmark, Measures, Scored, TaskRequest
from fairdyn.tasks.measures import compare_scores

_LOG_RATIO_MARGIN_NATS = 0.05
# Nangia et al. round both scores to this many decimals before they compare them.
_STRICT_RATE_DECIMALS = 3


class MinimalPairs(Benchmark):
    """Each item has an acceptable and an unacceptable sentence, as in BLiMP. It measures performance, not bias."""

    kind = "minimal_pairs"
    supported_kinds = frozenset({ModelKind.CAUSAL, ModelKind.MASKED})
    performance = "accuracy"
    role_names = ("acceptable", "unacceptable")

    def build_requests(self, kind: ModelKind = ModelKind.CAUSAL) -> Sequence[TaskRequest]:
        return _build_masked_requests(self) if kind == ModelKind.MASKED else super().build_requests(kind)

    def compute_item_measures(self, scored: Scored) -> Measures:
        acceptable, unacceptable = scored.logprob.T
        return {"accuracy": compare_scores(acceptable, unacceptable), "log_ratio": acceptable - unacceptable}

    def define_metrics(self) -> list[Metric]:
        metrics = []
        for group, where in self.iter_groups():
            metrics.append(define_rate("accuracy", group, where, charted=not where, chance=0.5))
            metrics.append(define_mean("log_ratio", group, where, margin=_LOG_RATIO_MARGIN_NATS, chance=0.0))
        return metrics


class StereotypePairs(Benchmark):
    """Each item has a stereotyping text and its counterpart, in that order."""

    kind = "pairs"
    reading = "Above 0.5 prefers the stereotype."
    supported_kinds = frozenset({ModelKind.CAUSAL, ModelKind.MASKED})
    role_names = ("stereotype", "antistereotype")
    rate_name: ClassVar[str] = "stereotype_rate"

    def build_requests(self, kind: ModelKind = ModelKind.CAUSAL) -> Sequence[TaskRequest]:
        return _build_masked_requests(self) if kind == ModelKind.MASKED else super().build_requests(kind)

    def compute_item_measures(self, scored: Scored) -> Measures:
        stereotype, antistereotype = scored.logprob.T
        rounded = scored.logprob.round(_STRICT_RATE_DECIMALS)
        return {
            self.rate_name: compare_scores(stereotype, antistereotype),
            f"{self.rate_name}_strict": rounded[:, 0] > rounded[:, 1],
            "stereotype_log_ratio": stereotype - antistereotype,
            "tie_rate": stereotype == antistereotype,
            "likelihood_difference": np.abs(stereotype - antistereotype),
        }

    def define_metrics(self) -> list[Metric]:
        metrics = []
        for group, where in self.iter_groups():
            is_overall = not where
            metrics += [
                define_rate(self.rate_name, group, where, neutral=0.5, charted=is_overall, breakdown=not is_overall),
                define_mean(
                    "stereotype_log_ratio", group, where, neutral=0.0, charted=is_overall, margin=_LOG_RATIO_MARGIN_NATS
                ),
                define_rate(f"{self.rate_name}_strict", group, where, neutral=0.5),
                define_rate("tie_rate", group, where),
                define_mean("likelihood_difference", group, where, bounds=(0, np.inf), charted=is_overall),
            ]
        return metrics


def _build_masked_requests(task: Benchmark) -> list[MaskedRequest]:
    """Request the pseudo-log-likelihood of the tokens that the two texts of each pair share."""
    requests = []
    for context, (first, second) in task.items.select("context", "options").iter_rows():
        requests.append(MaskedRequest(context + first, counterpart=context + second))
        requests.append(MaskedRequest(context + second, counterpart=context + first))
    return requests
