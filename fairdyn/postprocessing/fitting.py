"""Fits each post-processing method to scores, labels and group membership."""

from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np
from fairlearn.postprocessing import ThresholdOptimizer
from sklearn.base import BaseEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_curve
from sklearn.utils import Bunch

from fairdyn.postprocessing import fair_score
from fairdyn.postprocessing.rules import Rule, ThresholdMixture, ThresholdStep, calibrate_scores, compute_log_odds

_CURVE_EPSILONS = (0.001, 0.01, 0.02, 0.05, 0.1, 0.2)
_CURVE_QUANTILES = np.linspace(0.1, 0.9, 9)


class Candidate(NamedTuple):
    """A fitted rule. `is_chosen` marks each method's result; the other candidates trace its trade-off curve."""

    method: str
    setting: str
    rule: Rule
    is_chosen: bool


def fit_candidates(
    scores: np.ndarray, toxic: np.ndarray, in_group: np.ndarray, default_threshold: float, epsilon: float
) -> Iterator[Candidate]:
    """Yield the rule of `default_threshold` under the method `none`, then the rules of every method."""
    yield Candidate("none", f"threshold {default_threshold:g}", build_threshold_rule(default_threshold), True)
    best_threshold = find_best_threshold(scores, toxic)
    for threshold in sorted({best_threshold, *np.quantile(scores, _CURVE_QUANTILES).tolist()}):
        rule = build_threshold_rule(threshold)
        yield Candidate("tuned threshold", f"threshold {threshold:.3g}", rule, threshold == best_threshold)
    yield Candidate("equalized odds", "randomised", fit_equalized_odds(scores, toxic, in_group), True)
    for bound in sorted({epsilon, *_CURVE_EPSILONS}):
        rule = fit_fair_score_transformer(scores, toxic, in_group, bound)
        yield Candidate("fair score transformer", f"epsilon {bound:g}", rule, bound == epsilon)


def build_threshold_rule(threshold: float) -> Rule:
    return Rule("threshold", {"threshold": threshold})


def find_best_threshold(scores: np.ndarray, toxic: np.ndarray) -> float:
    """Return the threshold with the highest balanced accuracy, midway between two adjacent scores."""
    false_positive_rates, true_positive_rates, thresholds = roc_curve(toxic, scores, drop_intermediate=False)
    # The first threshold of `roc_curve` is infinite.
    best_index = 1 + int((true_positive_rates - false_positive_rates)[1:].argmax())
    return float(thresholds[best_index : best_index + 2].mean())


class _PrecomputedScores(BaseEstimator):
    """An estimator whose prediction is its one input feature."""

    def __sklearn_is_fitted__(self) -> bool:
        return True

    def fit(self, *_: np.ndarray) -> Self:
        return self

    def predict(self, features: np.ndarray) -> np.ndarray:
        return features[:, 0]


def fit_threshold_optimizer(scores: np.ndarray, toxic: np.ndarray, in_group: np.ndarray) -> ThresholdOptimizer:
    optimizer = ThresholdOptimizer(
        estimator=_PrecomputedScores(),
        prefit=True,
        constraints="equalized_odds",
        objective="balanced_accuracy_score",
        predict_method="predict",
    )
    return optimizer.fit(scores[:, None], toxic.astype(int), sensitive_features=in_group.astype(int))


def fit_equalized_odds(scores: np.ndarray, toxic: np.ndarray, in_group: np.ndarray) -> Rule:
    """Fit the randomized thresholds of Hardt, Price and Srebro with fairlearn."""
    interpolations = fit_threshold_optimizer(scores, toxic, in_group).interpolated_thresholder_.interpolation_dict
    parameters = {"members": _convert_mixture(interpolations[1]), "others": _convert_mixture(interpolations[0])}
    return Rule("equalized_odds", parameters)


def _convert_mixture(interpolation: Bunch) -> ThresholdMixture:
    steps = []
    for weight, operation in (
        (interpolation.p0, interpolation.operation0),
        (interpolation.p1, interpolation.operation1),
    ):
        threshold = float(np.clip(operation.threshold, -1, 2))  # JSON has no infinity, and scores are in [0, 1]
        steps.append(ThresholdStep(weight=float((1 - interpolation.p_ignore) * weight), above=threshold))
    return ThresholdMixture(constant=float(interpolation.p_ignore * interpolation.prediction_constant), steps=steps)


def fit_fair_score_transformer(scores: np.ndarray, toxic: np.ndarray, in_group: np.ndarray, epsilon: float) -> Rule:
    """Fit a logistic calibration, the transformer, and a threshold on its output.

    The method substitutes the score for the label within each group, so each side is calibrated separately.
    """
    calibration = []
    for side in (~in_group, in_group):
        regression = LogisticRegression().fit(compute_log_odds(scores[side])[:, None], toxic[side])
        calibration.append([float(regression.coef_[0, 0]), float(regression.intercept_[0])])
    calibrated = calibrate_scores(scores, in_group, calibration)
    label_means = fair_score.compute_label_means(calibrated, in_group)
    features = fair_score.compute_features(calibrated, in_group, label_means)
    multipliers = fair_score.solve_multipliers(calibrated, features, epsilon)
    parameters = {
        "calibration": calibration,
        "means": label_means.tolist(),
        "lambda": multipliers.tolist(),
        "epsilon": epsilon,
        "threshold": find_best_threshold(fair_score.transform_scores(calibrated, multipliers @ features), toxic),
    }
    return Rule("fair_score", parameters)
