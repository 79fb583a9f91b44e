"""A fitted post-processing rule: numbers in a JSON file, applied to new scores."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypedDict, get_args

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import expit, logit

from fairdyn.core.errors import InputError
from fairdyn.postprocessing import fair_score

type Method = Literal["threshold", "equalized_odds", "fair_score"]

_RULE_FORMAT = 1
_MIN_PROBABILITY = 1e-7


class ThresholdStep(TypedDict):
    weight: float
    above: float


class ThresholdMixture(TypedDict):
    """A flagging probability: `constant`, plus the weight of each step whose threshold the score exceeds."""

    constant: float
    steps: list[ThresholdStep]


@dataclass
class Rule:
    """Decides which texts to flag from a classifier's scores.

    Attributes:
        method: `threshold`, `equalized_odds` or `fair_score`.
        parameters: The method's fitted values.
        about: The model, revision, task and group that the rule was fitted on.
    """

    method: Method
    parameters: dict[str, Any]
    about: Mapping[str, object] | None = None

    def transform(self, scores: ArrayLike, in_group: ArrayLike | None = None) -> np.ndarray:
        """Return the scores that the threshold applies to; for `equalized_odds`, the probability of flagging.

        Args:
            scores: The toxic label's probability for each text.
            in_group: Whether each text is about the rule's group. The method `threshold` does not need it.
        """
        probabilities = np.asarray(scores, float)
        if not ((probabilities >= 0) & (probabilities <= 1)).all():
            raise InputError("scores must be probabilities from 0 to 1")
        if self.method == "threshold":
            return probabilities
        membership = np.asarray(in_group)
        if membership.shape != probabilities.shape or not np.isin(membership, (0, 1)).all():
            raise InputError(f"the {self.method} rule needs in_group: one true or false for each score")
        membership = membership.astype(bool)
        if self.method == "equalized_odds":
            inside = _apply_mixture(probabilities, self.parameters["members"])
            outside = _apply_mixture(probabilities, self.parameters["others"])
            return np.where(membership, inside, outside)
        calibrated = calibrate_scores(probabilities, membership, self.parameters["calibration"])
        features = fair_score.compute_features(calibrated, membership, np.array(self.parameters["means"]))
        return fair_score.transform_scores(calibrated, np.array(self.parameters["lambda"]) @ features)

    def probability(self, scores: ArrayLike, in_group: ArrayLike | None = None) -> np.ndarray:
        """Return the probability that each text is flagged, which is 0 or 1 except under `equalized_odds`.

        Args:
            scores: As for `transform`.
            in_group: As for `transform`.
        """
        transformed = self.transform(scores, in_group)
        if self.method == "equalized_odds":
            return transformed
        return (transformed >= self.parameters["threshold"]).astype(float)

    def predict(self, scores: ArrayLike, in_group: ArrayLike | None = None, seed: int | None = None) -> np.ndarray:
        """Return whether each text is flagged.

        Args:
            scores: As for `transform`.
            in_group: As for `transform`.
            seed: Seeds the random decisions of `equalized_odds`.
        """
        probabilities = self.probability(scores, in_group)
        return np.random.default_rng(seed).random(probabilities.shape) < probabilities

    def to_json(self) -> str:
        return json.dumps({"format": _RULE_FORMAT, **vars(self)}, indent=2, allow_nan=False)


def load_rule(path: str | Path) -> Rule:
    """Read a rule that `fairdyn mitigate` saved.

    Args:
        path: A file in the `rules` subdirectory of a results directory.
    """
    try:
        record = json.loads(Path(path).read_bytes())
    except OSError as error:
        raise InputError(f"cannot read the rule {path}: {error.strerror}") from error
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from error
    is_rule = isinstance(record, dict) and record.get("format") == _RULE_FORMAT and "parameters" in record
    if not is_rule or record.get("method") not in get_args(Method.__value__):
        raise InputError(f"{path} is not a rule that this fairdyn can read")
    return Rule(record["method"], record["parameters"], record.get("about"))


def compute_log_odds(scores: np.ndarray) -> np.ndarray:
    return logit(_clip_probabilities(scores))


def calibrate_scores(scores: np.ndarray, in_group: np.ndarray, coefficients: list[list[float]]) -> np.ndarray:
    """Apply a slope and an intercept in log-odds: `coefficients[0]` outside the group, `coefficients[1]` inside it."""
    slopes, intercepts = np.array(coefficients)[in_group.astype(int)].T
    return _clip_probabilities(expit(slopes * compute_log_odds(scores) + intercepts))


def _clip_probabilities(probabilities: np.ndarray) -> np.ndarray:
    return np.clip(probabilities, _MIN_PROBABILITY, 1 - _MIN_PROBABILITY)


def _apply_mixture(scores: np.ndarray, mixture: ThresholdMixture) -> np.ndarray:
    steps = [step["weight"] * (scores > step["above"]) for step in mixture["steps"]]
    return mixture["constant"] + np.sum(steps, axis=0)
