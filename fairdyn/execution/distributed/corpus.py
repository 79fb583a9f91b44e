"""Co-occurrence counts of a corpus, computed with Ray Data."""

import pickle
from collections.abc import Sequence
from functools import partial

import numpy as np

from fairdyn.core.errors import InputError
from fairdyn.debiasing.cooccurrence import CooccurrenceCounter
from fairdyn.debiasing.corpus import Partition
from fairdyn.execution.distributed.session import Session


def count_on_cluster(counter: CooccurrenceCounter, partitions: Sequence[Partition], address: str) -> np.ndarray:
    """Return the summed count matrix of `partitions`. Each is read on the node that counts it."""
    with Session(address) as session:
        session.connect()
        import ray.data

        rows = [{"partition": pickle.dumps(partition)} for partition in partitions]
        dataset = ray.data.from_items(rows, override_num_blocks=len(rows))
        dataset.context.print_on_execution_start = False
        results = dataset.map(partial(_count_row, counter)).iter_rows()
        return counter.add_counts(_load_counts(row["counts"]) for row in results)


def _count_row(counter: CooccurrenceCounter, row: dict[str, bytes]) -> dict[str, bytes]:
    """An `InputError` is returned as a value, because Ray Data would log a traceback for a raised one."""
    result: np.ndarray | InputError
    try:
        result = counter.count_partition(pickle.loads(row["partition"]))
    except InputError as error:
        result = error
    return {"counts": pickle.dumps(result)}


def _load_counts(payload: bytes) -> np.ndarray:
    result = pickle.loads(payload)
    if isinstance(result, InputError):
        raise InputError(f"on a cluster node: {result}")
    return result
