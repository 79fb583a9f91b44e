"""Prefix trees and targets built from small descriptions."""

import numpy as np

from fairdyn.batching.encoding import TOKEN, Encoded
from fairdyn.batching.packing import pack_requests
from fairdyn.batching.targets import TargetsBuilder


def build_tree(branches):
    """Each branch is (shared_count, new_count): it leaves the previous one after `shared_count` nodes."""
    path, sequences = [], []
    for token, (shared_count, new_count) in enumerate(branches):
        path = path[:shared_count] + [token] * new_count
        sequences.append(np.array([*path, 0], TOKEN).tobytes())
    encoded = Encoded(sequences, np.ones(len(branches), np.int32), np.zeros(len(branches), bool))
    (pack,) = pack_requests(encoded, 10**6)
    (tree,) = pack.trees
    return tree


def build_targets(pairs):
    """One request for each (row, token) pair."""
    builder = TargetsBuilder()
    for request, (row, token) in enumerate(pairs):
        builder.add_request(request, [row], [token])
    return builder.build()
