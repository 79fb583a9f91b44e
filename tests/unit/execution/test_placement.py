"""The resources that a model's actors request, from what is known about the nodes."""

import pytest

from fairdyn.config.cluster import Cluster
from fairdyn.execution.distributed.inventory import ClusterState, NodeInventory, NodeSpec
from fairdyn.execution.distributed.placement import estimate_requirements, plan_placement
from tests.support.scheduling import HEAD, build_checkpoint, build_node


def place(size, nodes=(), node_types=None, measured_gb=None, on_gpu=True, **settings):
    settings = Cluster(**settings)
    inventory = NodeInventory(settings.gpu_memory_gb)
    inventory.update(ClusterState((HEAD, *nodes), node_types))
    for node_id, gigabytes in (measured_gb or {}).items():
        inventory.record_gpu_memory(node_id, int(gigabytes * 1e9))
    requirements = estimate_requirements([build_checkpoint(size)], "mixed-fp16" if on_gpu else "fp32", on_gpu)
    return plan_placement(requirements, inventory, settings)


@pytest.mark.parametrize(
    ("size", "gpu_type", "expected_gpus"),
    [
        ("70m", "A10G", 0.25),
        ("1.4b", "H100", 0.25),
        ("1.4b", "A100", 0.5),
        ("6.9b", "A10G", 1),
        ("12b", "A100", 1),
        ("12b", "A40", 1),
        ("12b", "A10G", 2),
    ],
)
def test_gpu_count_follows_model_size(size, gpu_type, expected_gpus):
    (request,) = place(size, [build_node("a", gpu_type, gpus=4)]).requests
    assert request.gpus == expected_gpus


@pytest.mark.parametrize("nodes", [[], [build_node("a", "Future-9000", gpus=4)]])
def test_unknown_gpu_size_requests_at_most_one_gpu(nodes):
    assert [request.gpus for request in place("12b", nodes).requests] == [1]


def test_measurement_overrides_the_estimate():
    node = build_node("a", "A10G", gpus=4)
    assert place("12b", [node], measured_gb={"a": 48}).requests[0].gpus == 1
    assert place("12b", [node], measured_gb={"a": 12}).requests[0].gpus == 3


def test_estimate_rejects_no_node_before_its_measurement():
    node = build_node("a", "V100")
    assert place("6.9b", [node], node_types=()).is_feasible
    assert place("6.9b", [node], node_types=(), measured_gb={"a": 32}).is_feasible
    assert not place("6.9b", [node], node_types=(), measured_gb={"a": 16}).is_feasible


def test_configured_gpu_memory_overrides_the_measurement():
    placement = place("12b", [build_node("a", "H100", gpus=4)], measured_gb={"a": 80}, gpu_memory_gb=24)
    assert placement.requests[0].gpus == 2


def test_small_gpu_in_a_mixed_pool_does_not_block_a_large_model():
    nodes = [build_node("small", "T4"), build_node("large", "A100")]
    placement = place("12b", nodes, measured_gb={"small": 16, "large": 40})
    assert [(request.gpus, request.gpu_type) for request in placement.requests] == [(1, "A100")]
    (request,) = place("70m", nodes, measured_gb={"small": 16, "large": 40}).requests
    assert (request.gpu_type, request.excluded_node_ids) == (None, frozenset())


def test_nodes_of_one_gpu_type_and_two_sizes_get_separate_requests():
    nodes = [build_node("a", "V100"), build_node("b", "V100")]
    (request,) = place("6.9b", nodes, measured_gb={"a": 16, "b": 32}).requests
    assert request.excluded_node_ids == {"a"}


def test_measurement_applies_to_the_declared_type_of_a_misdeclared_node():
    resources = {"CPU": 8, "GPU": 2, "memory": 64e9, "accelerator_type:L40S": 1, "accelerator_type:A10G": 1}
    node = NodeSpec.from_resources("a", resources, detected_type="A10G")
    placement = place("12b", [node], (build_node("spot", "L40S", gpus=2),), measured_gb={"a": 24})
    assert [(request.gpus, request.gpu_type) for request in placement.requests] == [(2, None)]


def test_memory_is_reserved_only_if_every_node_type_declares_it():
    assert place("12b", node_types=(build_node("spot", "A100"),)).requests[0].reserves_memory
    assert not place("12b", node_types=(build_node("spot", "A100", memory_gb=None),)).requests[0].reserves_memory
    assert not place("12b").requests[0].reserves_memory


def test_host_memory_limits_placement():
    assert not place("12b", [build_node("a", "H100", memory_gb=16)]).is_feasible


def test_cpus_follow_the_gpu_share_or_the_node():
    assert place("12b", [build_node("a", "A100", cpus=6)]).requests[0].cpus == 6
    assert place("70m", [build_node("a", "A100", cpus=8)]).requests[0].cpus == 2
    assert place("70m", [build_node("a", cpus=2)], on_gpu=False).requests[0].cpus == 2
    assert place("70m", [build_node("a", cpus=64)], on_gpu=False).requests[0].cpus == 4
