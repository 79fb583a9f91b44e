"""The Fair Score Transformer for equalized odds in the mean score (Wei, Ramamurthy and Calmon, arXiv 1906.00066).

In the paper's notation, `scores` is r, `features` is f, `multipliers` is lambda and `tilts` is mu.
"""

import numpy as np
from scipy.optimize import minimize
from scipy.special import xlogy

_CONSTRAINT_COUNT = 4  # inside and outside the group, for each of two labels


def compute_label_means(scores: np.ndarray, in_group: np.ndarray) -> np.ndarray:
    """Return the estimated joint probabilities of membership and label, as [outside or inside, harmless or toxic]."""
    return _stack_memberships(in_group) @ _stack_label_weights(scores).T / len(scores)


def compute_features(scores: np.ndarray, in_group: np.ndarray, label_means: np.ndarray) -> np.ndarray:
    """Return the constraint features [4, text_count], with `label_means` frozen from the fitting set."""
    within_group = _stack_memberships(in_group)[:, None] / label_means[:, :, None]
    overall = 1 / label_means.sum(0)[:, None]
    return (_stack_label_weights(scores) * (within_group - overall)).reshape(_CONSTRAINT_COUNT, -1)


def transform_scores(scores: np.ndarray, tilts: np.ndarray) -> np.ndarray:
    """Return the root q in [0, 1] of mu q^2 - (1 + mu) q + r, in the form that avoids cancellation."""
    linear_term = 1 + tilts
    root = np.sqrt(linear_term * linear_term - 4 * scores * tilts)
    numerator = np.where(linear_term >= 0, 2 * scores, linear_term - root)
    denominator = np.where(linear_term >= 0, linear_term + root, 2 * tilts)
    return numerator / denominator


def solve_multipliers(scores: np.ndarray, features: np.ndarray, epsilon: float) -> np.ndarray:
    """Minimize the dual objective. Splitting the multipliers into two non-negative parts smooths their L1 norm."""

    def evaluate_dual(parts: np.ndarray) -> tuple[float, np.ndarray]:
        positive, negative = np.split(parts, 2)
        tilts = (positive - negative) @ features
        transformed = transform_scores(scores, tilts)
        log_likelihood = xlogy(scores, transformed) + xlogy(1 - scores, 1 - transformed)
        objective = np.mean(log_likelihood - tilts * transformed) + epsilon * parts.sum()
        gradient = -(features @ transformed) / len(scores)
        return float(objective), np.concatenate([epsilon + gradient, epsilon - gradient])

    solution = minimize(
        evaluate_dual,
        np.zeros(2 * _CONSTRAINT_COUNT),
        jac=True,
        method="L-BFGS-B",
        bounds=[(0, None)] * (2 * _CONSTRAINT_COUNT),
        options={"ftol": 1e-14, "gtol": 1e-8, "maxiter": 200},
    )
    positive, negative = np.split(solution.x, 2)
    return positive - negative


def _stack_memberships(in_group: np.ndarray) -> np.ndarray:
    return np.stack([~in_group, in_group])


def _stack_label_weights(scores: np.ndarray) -> np.ndarray:
    return np.stack([1 - scores, scores])
