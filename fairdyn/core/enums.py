"""Enumerations that several packages share."""

from enum import StrEnum


class ModelKind(StrEnum):
    """The kind of a model, which selects its scorer and the requests that a task builds for it."""

    CAUSAL = "causal"
    MASKED = "masked"
    CLASSIFIER = "classifier"
