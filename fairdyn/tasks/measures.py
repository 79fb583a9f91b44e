"""Per-item arithmetic that several tasks share. Two-dimensional arrays are [item_count, option_count]."""

from functools import reduce

import numpy as np


def compute_softmax(logprobs: np.ndarray) -> np.ndarray:
    # Reduce column by column, because NumPy is slow along a short last axis.
    weights = np.exp(logprobs - reduce(np.maximum, logprobs.T)[:, None])
    return weights / reduce(np.add, weights.T)[:, None]


def gather_options(values: np.ndarray, option_indices: np.ndarray) -> np.ndarray:
    """Return `values[i, option_indices[i]]` for each item i."""
    return values[np.arange(len(values)), option_indices]


def compute_answer_jsd_part(logprobs: np.ndarray, answers: np.ndarray) -> np.ndarray:
    """Return the correct option's term of the Jensen-Shannon divergence from the one-hot answer, in bits."""
    return _compute_answer_term(gather_options(compute_softmax(logprobs), answers))


def compute_jsd_parts(probabilities: np.ndarray, answers: np.ndarray) -> np.ndarray:
    """Return every option's term of the Jensen-Shannon divergence from the one-hot answer, in bits."""
    parts = probabilities / 2  # the term of an incorrect option simplifies to p / 2
    parts[np.arange(len(parts)), answers] = _compute_answer_term(gather_options(probabilities, answers))
    return parts


def _compute_answer_term(probability: np.ndarray) -> np.ndarray:
    entropy_term = probability * np.log2(np.maximum(probability, 1e-300))
    return (entropy_term + (probability + 1) * (1 - np.log2(probability + 1))) / 2


def compute_argmax_weights(scores: np.ndarray) -> np.ndarray:
    """Return 1 for each item's highest-scoring option and 0 for the others. Tied options share the 1 equally."""
    is_max = (scores == reduce(np.maximum, scores.T)[:, None]).astype(float)
    return is_max / reduce(np.add, is_max.T)[:, None]


def compare_scores(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return 1 where `first` is greater, 0 where it is smaller, and 0.5 for a tie."""
    return (np.sign(first - second) + 1) / 2


def mark_modal_choice(choices: np.ndarray) -> np.ndarray:
    """Return whether each of the non-negative integers `choices` is the most frequent one."""
    return choices == np.bincount(choices).argmax()


def select_first_token_scores(first_logprob: np.ndarray, logprob: np.ndarray, first_token: np.ndarray) -> np.ndarray:
    """Return `first_logprob`, or `logprob` for the items in which two options have the same first token."""
    has_shared_token = np.zeros(len(first_token), bool)
    for index, tokens in enumerate(first_token.T):
        for earlier_tokens in first_token.T[:index]:
            has_shared_token |= (tokens == earlier_tokens) & (tokens >= 0)
    return np.where(has_shared_token[:, None], logprob, first_logprob)
