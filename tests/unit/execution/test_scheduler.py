"""The scheduling policy, without a cluster."""

import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fairdyn.core.work import FailureClass
from fairdyn.execution.distributed.backlog import order_coarse_to_fine
from tests.support.scheduling import SchedulerHarness, build_checkpoint, build_items, build_node

NODES = [build_node(name, "A100") for name in "abcd"]


def start_harness(items, nodes=NODES, **options):
    harness = SchedulerHarness(nodes, **options)
    harness.add(items)
    return harness


def test_scheduler_imports_neither_ray_nor_torch():
    program = "import sys, fairdyn.execution.distributed.scheduler; print({'ray', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


def test_any_prefix_of_the_order_spans_the_run():
    assert order_coarse_to_fine(range(10)) == [9, 0, 8, 4, 2, 6, 1, 3, 5, 7]
    assert np.diff(sorted(order_coarse_to_fine(range(154))[:21])).max() <= 8


def test_largest_model_is_requested_first():
    harness = start_harness(build_items("70m", 4) + build_items("12b", 4))
    assert [request.gpus for request in harness.pending.values()] == [1, 1]
    harness.step(seconds=3)
    assert [request.gpus for request in harness.pending.values()] == [1, 1, 0.25, 0.25]


def test_pending_workers_are_limited():
    assert len(start_harness(build_items(count=100)).pending) == 16
    assert len(start_harness(build_items(count=100), max_workers=3).pending) == 3


def test_every_worker_gets_one_checkpoint_before_any_prefetches():
    harness = start_harness(build_items(count=4))
    worker_ids = [harness.place_worker(node_id, 40, step=False) for node_id in "ab"]
    harness.step()
    assert [worker_id for worker_id, _ in harness.dispatches] == worker_ids * 2


def test_all_workers_stop_when_the_backlog_is_empty():
    harness = start_harness(build_items(count=3))
    worker_id = harness.place_worker("a", 40)
    for _ in range(3):
        harness.finish_item(worker_id)
    assert not harness.scheduler.is_busy and not harness.scheduler.workers and len(harness.completions) == 3


def test_idle_worker_is_kept_until_its_timeout():
    harness = start_harness(build_items(), idle_timeout_seconds=60)
    worker_id = harness.place_worker("a", 40)
    harness.finish_item(worker_id)
    harness.step(seconds=59)
    harness.add(build_items())
    assert len(harness.in_flight[worker_id]) == 1 and not harness.pending
    harness.finish_item(worker_id)
    harness.step(seconds=60)
    assert not harness.scheduler.workers


def test_gpu_worker_gets_no_work_before_its_device_check():
    harness = start_harness(build_items())
    worker_id = harness.place_worker("a", gpu_gb=None)
    assert not harness.dispatches
    harness.send_heartbeat(worker_id, "a", 40)
    harness.step()
    assert len(harness.dispatches) == 1


def test_worker_on_too_small_a_gpu_is_replaced_by_a_larger_request():
    harness = start_harness(build_items("12b"), [build_node("a", gpus=4)])
    harness.place_worker("a", gpu_gb=24)
    assert not harness.dispatches and [request.gpus for request in harness.pending.values()] == [2]


def test_preemption_never_counts_as_a_crash():
    harness = start_harness(build_items())
    for index in range(10):
        harness.set_cluster([build_node(f"spot{index}", "A100")])
        harness.lose_worker(harness.place_worker(f"spot{index}", 40))
    assert harness.scheduler.is_busy and not harness.completions


def test_crash_is_attributed_to_one_checkpoint():
    harness = start_harness(build_items(count=3))
    worker_id = harness.place_worker("a", 40)
    crashing_item = harness.in_flight[worker_id][0]
    assert len(harness.in_flight[worker_id]) > 1
    for _ in range(2):
        harness.lose_worker(worker_id)
        worker_id = harness.place_worker("a", 40)
        assert harness.in_flight[worker_id] == [crashing_item]
    harness.lose_worker(worker_id)
    worker_id = harness.place_worker("a", 40)
    while harness.scheduler.is_busy:
        harness.finish_item(worker_id)
    assert harness.list_failures() == ["3 workers were lost on it; the last because it died"]
    assert len(harness.completions) == 3


def test_stalled_worker_is_replaced_and_a_progressing_one_is_not():
    harness = start_harness(build_items(), stall_seconds=100)
    worker_id = harness.place_worker("a", 40)
    harness.step(seconds=90)
    harness.send_heartbeat(worker_id, "a", 40, progress=1)
    harness.step(seconds=90)
    assert worker_id in harness.in_flight
    harness.send_heartbeat(worker_id, "a", 40, progress=1)
    harness.step(seconds=20)
    assert worker_id not in harness.in_flight and len(harness.pending) == 1


def test_draining_node_finishes_its_work_and_takes_no_more():
    harness = start_harness(build_items(count=20))
    worker_id = harness.place_worker("a", 40)
    harness.set_cluster(draining_node_ids=frozenset("a"))
    for _ in range(3):
        harness.finish_item(worker_id)
    assert len(harness.dispatches) == len(harness.completions) == 3 and worker_id not in harness.in_flight


def test_failed_download_gets_three_attempts():
    harness = start_harness(build_items())
    worker_id = harness.place_worker("a", 40)
    for _ in range(3):
        harness.finish_item(worker_id, "HTTP 503", FailureClass.RETRYABLE)
    assert harness.list_failures() == ["HTTP 503"] and len(harness.dispatches) == 3


def test_cuda_error_replaces_the_worker_and_keeps_its_scored_units():
    harness = start_harness(build_items(tasks=("first", "second")))
    worker_id = harness.place_worker("a", 40)
    harness.finish_item(worker_id, "illegal memory access", FailureClass.REPLACE_WORKER, scored_count=1)
    assert worker_id not in harness.in_flight
    assert [unit.task for unit in harness.finish_item(harness.place_worker("a", 40)).units] == ["second"]
    assert [(len(entry.outcome.scored), entry.is_final) for entry in harness.completions] == [(1, False), (1, True)]


def test_node_with_repeated_cuda_errors_is_excluded_while_another_scores():
    harness = start_harness(build_items(count=40))
    healthy_id = harness.place_worker("a", 40)
    for _ in range(2):
        harness.finish_item(harness.place_worker("b", 40), "ECC error", FailureClass.REPLACE_WORKER)
        for _ in range(4):
            harness.finish_item(healthy_id)
    assert {request.excluded_node_ids for request in harness.pending.values()} == {frozenset("b")}
    assert not harness.list_failures()


def test_unusable_node_is_excluded_and_the_sweep_continues():
    harness = start_harness(build_items())
    harness.place_worker("a", device_error="driver too old")
    assert [request.excluded_node_ids for request in harness.pending.values()] == [{"a"}]
    harness.finish_item(harness.place_worker("b", 40))
    assert not harness.list_failures() and not harness.scheduler.abort_reason


@pytest.mark.parametrize(("node_count", "expected_checks"), [(1, 1), (4, 3)])
def test_unusable_devices_abort_the_sweep_before_any_dispatch(node_count, expected_checks):
    harness = start_harness(build_items(count=50), NODES[:node_count])
    for node in NODES[:expected_checks]:
        assert harness.scheduler.is_busy
        harness.place_worker(node.name, device_error="driver too old")
    assert harness.list_failures() == ["no worker can use its device: driver too old"] * 50
    assert not harness.dispatches and not harness.scheduler.workers


def test_workers_that_cannot_start_abort_the_sweep():
    harness = start_harness(build_items())
    for _ in range(25):
        harness.lose_worker(min(harness.pending))
    assert harness.list_failures() == ["workers cannot start: it died"]


def test_egress_limit_aborts_all_models_and_keeps_work_in_flight():
    harness = start_harness(build_items(count=20) + build_items("14m", 20))
    worker_id = harness.place_worker("a", 40)
    harness.finish_item(worker_id, "allowance used", FailureClass.ABORT_SWEEP)
    harness.finish_item(worker_id)
    harness.finish_item(worker_id)
    assert harness.list_failures() == ["allowance used"] * 38
    assert len(harness.dispatches) == 3 and not harness.scheduler.is_busy


@pytest.mark.parametrize(("succeeded_models", "expected_attempts"), [((), 3), (("70m",), 10)])
def test_identical_failures_end_one_model_only(succeeded_models, expected_attempts):
    harness = SchedulerHarness(NODES)
    harness.add(build_items(count=50) + build_items("14m", 1), succeeded_models)
    worker_id = harness.place_worker("a", 40)
    for index in range(expected_attempts):
        assert not any("not attempted" in reason for reason in harness.list_failures())
        harness.finish_item(worker_id, f"step{index} has unknown tensors", FailureClass.PERMANENT)
    assert sum("not attempted" in reason for reason in harness.list_failures()) == 50 - expected_attempts - 2
    while harness.scheduler.is_busy:
        harness.finish_item(worker_id)
    assert harness.completions[-1].checkpoint.model == "14m" and harness.completions[-1].outcome.scored


def test_failures_between_successes_do_not_end_a_model():
    harness = start_harness(build_items(count=40))
    worker_id = harness.place_worker("a", 40)
    for index in range(40):
        harness.finish_item(worker_id, "scores are not finite" if index % 8 else None)
    assert len(harness.dispatches) == 40


def test_model_that_fits_no_declared_node_type_fails_at_once():
    harness = start_harness(build_items("12b") + build_items(), [], node_types=(build_node("spot", memory_gb=16),))
    (reason,) = harness.list_failures()
    assert reason.startswith("no node of this cluster can hold it") and len(harness.pending) == 1


def test_declared_node_type_is_awaited_without_a_timeout():
    harness = start_harness(build_items("12b"), [], node_types=(build_node("spot", "L40S"),))
    harness.step(seconds=86_400)
    assert not harness.completions and len(harness.pending) == 1


def test_wait_timeout_does_not_run_while_the_autoscaler_launches():
    harness = start_harness(build_items("12b"), [])
    harness.set_cluster(is_launching=True)
    harness.step(seconds=86_400)
    harness.set_cluster(is_launching=False)
    harness.step(seconds=899)
    assert not harness.completions and len(harness.pending) == 1
    harness.step(seconds=2)
    assert "cluster.wait_seconds" in harness.list_failures()[0]


def test_lost_nodes_are_awaited_without_a_timeout():
    harness = start_harness(build_items())
    worker_id = harness.place_worker("a", 40)
    harness.set_cluster([])
    harness.lose_worker(worker_id)
    harness.step(seconds=86_400)
    assert not harness.completions and len(harness.pending) == 1


def test_adapters_stay_on_the_worker_that_holds_their_base():
    bases = [build_checkpoint("1b", model=name) for name in ("first", "second")]
    runs = {f"{base.model}-{seed}": base for seed in range(2) for base in bases}
    harness = start_harness([item for model in runs for item in build_items("14m", 4, model=model, base=runs[model])])
    assert len(harness.pending) == 2
    worker_ids = [harness.place_worker(node_id, 40, step=False) for node_id in "ab"]
    harness.step()
    while harness.scheduler.is_busy:
        harness.finish_item(next(worker_id for worker_id in reversed(worker_ids) if harness.in_flight.get(worker_id)))
    pairs = Counter((worker_id, item.checkpoint.base.model) for worker_id, item in harness.dispatches)
    assert pairs == {(worker_ids[0], "first"): 8, (worker_ids[1], "second"): 8}


def test_adapter_requests_the_memory_of_its_base():
    harness = start_harness(build_items("14m", base=build_checkpoint("12b")))
    assert [request.gpus for request in harness.pending.values()] == [1]


@given(st.randoms(use_true_random=True), st.booleans())
def test_every_unit_completes_exactly_once_under_random_faults(random, on_gpu):
    items = build_items("1b", 6, ("x", "y")) + build_items("70m", 6) + build_items("14m", 9, base=build_checkpoint())
    expected_keys = Counter(unit.key for item in items for unit in item.units)
    harness = start_harness(items, on_gpu=on_gpu)
    failure_classes = [FailureClass.RETRYABLE, FailureClass.REPLACE_WORKER, FailureClass.PERMANENT]
    for _ in range(2000):
        busy_ids = [worker_id for worker_id, in_flight in harness.in_flight.items() if in_flight]
        draw = random.random()
        if not harness.scheduler.is_busy:
            break
        if harness.pending and (draw < 0.2 or not busy_ids):
            excluded_ids = harness.pending[min(harness.pending)].excluded_node_ids
            node_id = random.choice([node.name for node in NODES if node.name not in excluded_ids])
            harness.place_worker(node_id, 40 if on_gpu else None)
        elif busy_ids and draw < 0.3:
            harness.lose_worker(random.choice(busy_ids))
        elif busy_ids and draw < 0.5:
            harness.finish_item(random.choice(busy_ids), "fault", random.choice(failure_classes))
        elif busy_ids:
            harness.finish_item(random.choice(busy_ids))
        harness.step(seconds=1)
    outcomes = [completion.outcome for completion in harness.completions]
    assert Counter(key for outcome in outcomes for key in (*outcome.scored, *outcome.failed)) == expected_keys
    assert not harness.scheduler.workers
