"""What the planner sends to the workers: the settings of a variant, and the data that it is fitted on."""

import json
from dataclasses import asdict, dataclass
from typing import Self

from fairdyn.core.files import compute_digest
from fairdyn.core.requests import Request

type WordSet = tuple[str, ...]


@dataclass(frozen=True)
class MethodSettings:
    """The parameters of one variant. Those that its method does not take are None.

    Attributes:
        directions: The number of directions to remove. None makes `inlp` iterate until its classifier is at chance.
        shrinkage: The weight of the isotropic term in the covariance of `leace`, in [0, 1].
        equalize: Whether `hard_debias` equalizes the listed word sets.
    """

    directions: int | None = None
    shrinkage: float | None = None
    equalize: bool | None = None

    def to_json(self) -> str:
        return json.dumps({key: value for key, value in asdict(self).items() if value is not None}, sort_keys=True)

    @classmethod
    def from_json(cls, text: str) -> Self:
        return cls(**json.loads(text))


@dataclass(frozen=True)
class FitExamples:
    """The contexts on whose last hidden states `inlp` and `leace` are fitted.

    Attributes:
        requests: Each context with the attribute word that follows it.
        labels: The class index of each request's word. All classes have the same count.
    """

    requests: tuple[Request, ...]
    labels: tuple[int, ...]


@dataclass(frozen=True)
class EmbeddingWords:
    """The word lists of `hard_debias`. A word set has one word for each class.

    Attributes:
        definitional_sets: The sets whose differences define the subspace.
        equalized_sets: The sets that are made equidistant from every neutral word.
        specific_words: Further words that carry the attribute by definition, and are not neutralized.
    """

    definitional_sets: tuple[WordSet, ...]
    equalized_sets: tuple[WordSet, ...]
    specific_words: tuple[str, ...] = ()


type FitData = FitExamples | EmbeddingWords


def compute_fit_key(fit_data: FitData) -> str:
    """Return the digest of everything in `fit_data`."""
    return compute_digest(asdict(fit_data))
