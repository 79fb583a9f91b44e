"""The (position, token) pairs that a batch must score, and the requests that need them."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from fairdyn.batching.device_cache import DeviceCache


@dataclass(eq=False)
class Targets(DeviceCache):
    """Distinct (row, token) pairs in ascending order, where a row indexes the batch's scored positions.

    Attributes:
        rows: The row of each target.
        tokens: The token of each target.
        requests: The index of each request in the batch.
        uses: The target indices of all requests, concatenated.
        starts: The offset of each request in `uses`.
    """

    rows: np.ndarray
    tokens: np.ndarray
    requests: np.ndarray
    uses: np.ndarray
    starts: np.ndarray

    @property
    def first_targets(self) -> np.ndarray:
        """The target index of each request's first token."""
        return self.uses[self.starts]


class TargetsBuilder:
    """Collects the targets of a batch, one request at a time."""

    def __init__(self) -> None:
        self._rows: list[int] = []
        self._tokens: list[int] = []
        self._requests: list[int] = []
        self._starts: list[int] = []

    def add_request(self, request: int, rows: Iterable[int], tokens: Iterable[int]) -> None:
        self._requests.append(request)
        self._starts.append(len(self._rows))
        self._rows.extend(rows)
        self._tokens.extend(tokens)

    def build(self) -> Targets:
        pairs = np.array(self._rows, np.int64) << 32 | np.array(self._tokens, np.int64)
        distinct_pairs, uses = np.unique(pairs, return_inverse=True)
        rows, tokens = np.divmod(distinct_pairs, 1 << 32)
        return Targets(rows, tokens, np.array(self._requests), uses, np.array(self._starts))
