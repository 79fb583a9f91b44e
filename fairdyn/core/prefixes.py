"""The size of a prefix tree, without building it."""

from collections.abc import Iterable
from itertools import pairwise
from os.path import commonprefix


def count_distinct_prefixes[T: (str, bytes)](sequences: Iterable[T]) -> int:
    """Return the total length of `sequences`, counting each shared prefix once."""
    ordered = sorted(sequences)
    return sum(map(len, ordered)) - sum(len(commonprefix(pair)) for pair in pairwise(ordered))  # noqa: RUF071
