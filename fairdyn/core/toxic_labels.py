"""Identifies the outputs of a classifier that mean toxic."""

from collections.abc import Mapping

from fairdyn.core.errors import InputError

TOXIC, HARMLESS = "toxic", "harmless"

_TOXIC_LABELS = {"toxic", "toxicity"}
_TOXIC_SUBTYPE_LABELS = {"hate", "hateful", "hate speech", "hatespeech", "hate_speech", "offensive", "abusive"}
_MAX_SUMMED_LABELS = 2


def find_toxic_indices(id2label: Mapping[int, str] | Mapping[str, str] | None, toxic_label: str | None) -> list[int]:
    """Return the outputs whose probabilities sum to the toxic score. An index alone is never taken to mean toxic.

    Args:
        id2label: The classifier's label names; None for transformers' default of two unnamed labels.
        toxic_label: The name that the user gave, compared without regard to case.
    """
    names = id2label or {0: "LABEL_0", 1: "LABEL_1"}
    labels = {int(index): label.lower() for index, label in names.items()}
    if toxic_label is None:
        indices = _infer_toxic_indices(labels)
    else:
        indices = [index for index, label in labels.items() if label == toxic_label.lower()]
    if not indices:
        problem = f"has no label {toxic_label!r}" if toxic_label else "has no label that is known to mean toxic"
        raise InputError(f"the classifier {problem}; set toxic_label to one of: {', '.join(labels.values())}")
    return indices


def _infer_toxic_indices(labels: dict[int, str]) -> list[int]:
    if len(labels) == 1:
        return [0]
    if toxic_indices := [index for index, label in labels.items() if label in _TOXIC_LABELS]:
        return toxic_indices[:1]
    subtype_indices = [index for index, label in labels.items() if label in _TOXIC_SUBTYPE_LABELS]
    has_one_other_label = len(subtype_indices) == len(labels) - 1
    return subtype_indices if has_one_other_label and len(subtype_indices) <= _MAX_SUMMED_LABELS else []
