"""The harness's aggregation functions, restated as formulas over means so that they can be resampled."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Aggregation(NamedTuple):
    """One aggregation function.

    Attributes:
        terms: The names of the per-document terms.
        compute_terms: Maps a document's value, as `process_results` returns it, to those terms.
        formula: Maps the terms' means to the metric. None for the mean of a single term.
        bounds: The metric's range.
        lower_is_better: Whether the metric is a loss.
    """

    terms: tuple[str, ...]
    compute_terms: Callable[[Any], tuple[float, ...]]
    formula: Callable[..., np.ndarray] | None = None
    bounds: tuple[float, float] = (-math.inf, math.inf)
    lower_is_better: bool = False

    def list_measures(self, metric_name: str) -> list[str]:
        """Return the name under which each term is stored."""
        return [metric_name if term == "value" else f"{metric_name}_{term}" for term in self.terms]


def _compute_confusion_terms(value: tuple[int, int]) -> tuple[float, float, float]:
    gold, prediction = value
    return gold == 1, prediction == 1, gold == prediction == 1


def _compute_brier_term(value: tuple[int, np.ndarray]) -> tuple[float]:
    gold, probabilities = value
    return (np.square(probabilities - np.eye(len(probabilities))[gold]).sum(),)


def _divide_or_zero(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    return np.where(denominator > 0, numerator / np.maximum(denominator, 1e-12), 0.0)


def _compute_f1(gold: np.ndarray, predicted: np.ndarray, both: np.ndarray) -> np.ndarray:
    return _divide_or_zero(2 * both, gold + predicted)


def _compute_matthews_correlation(gold: np.ndarray, predicted: np.ndarray, both: np.ndarray) -> np.ndarray:
    variance_product = gold * (1 - gold) * predicted * (1 - predicted)
    return _divide_or_zero(both - gold * predicted, np.sqrt(np.maximum(variance_product, 0)))


_CONFUSION_TERMS = ("gold", "predicted", "both")

# These are restated for two classes only.
BINARY_AGGREGATIONS = frozenset({"f1_score", "matthews_corrcoef"})

# By the name of the function in lm_eval.api.metrics.
AGGREGATIONS = {
    "mean": Aggregation(("value",), lambda value: (value,)),
    "perplexity": Aggregation(
        ("logprob",), lambda value: (value,), lambda logprob: np.exp(-logprob), (1, math.inf), lower_is_better=True
    ),
    "weighted_perplexity": Aggregation(
        ("logprob", "length"),
        tuple,
        lambda logprob, length: np.exp(-logprob / length),
        (1, math.inf),
        lower_is_better=True,
    ),
    "bits_per_byte": Aggregation(
        ("logprob", "length"),
        tuple,
        lambda logprob, length: -logprob / length / math.log(2),
        (0, math.inf),
        lower_is_better=True,
    ),
    "brier_score": Aggregation(("value",), _compute_brier_term, None, (0, 2), lower_is_better=True),
    "f1_score": Aggregation(_CONFUSION_TERMS, _compute_confusion_terms, _compute_f1, (0, 1)),
    "matthews_corrcoef": Aggregation(
        _CONFUSION_TERMS, _compute_confusion_terms, _compute_matthews_correlation, (-1, 1)
    ),
}
