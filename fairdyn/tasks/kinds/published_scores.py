"""The sentence score of StereoSet's and bias-bench's code for causal models.

It is the mean log-probability per token, in which the first token follows the start token and the other tokens are
scored without it. That takes a second request for each sentence.
"""

from functools import cached_property

import numpy as np

from fairdyn.core.requests import PartialRequest
from fairdyn.tasks.base import Benchmark, Columns

_COLUMN = "published_score"


class PublishedSentenceScores(Benchmark):
    """A mixin for tasks whose options are whole sentences."""

    kind = "published_sentence_scores"

    @cached_property
    def auxiliary_requests(self) -> list[PartialRequest]:
        return [PartialRequest("", sentence, omit_start_token=True) for sentence in self.items["options"].explode()]

    def build_stored_columns(self, scores: Columns) -> dict[str, np.ndarray]:
        columns = super().build_stored_columns(scores)
        auxiliary_rows = slice(self.option_count, None)
        logprob = columns["first_logprob"] + scores["logprob"][auxiliary_rows]
        return columns | {_COLUMN: logprob / (1 + scores["tokens"][auxiliary_rows])}

    def get_published_scores(self, columns: Columns) -> np.ndarray:
        """Return [item_count, option_count] mean log-probabilities per token."""
        return columns[_COLUMN].reshape(self.option_mask.shape)
