"""Reading cluster files, and checking jobs against them."""

import re

import pytest

from fairdyn.config.cluster import Cluster
from fairdyn.config.job import load_job
from fairdyn.core.errors import InputError
from fairdyn.execution import cost_estimate
from fairdyn.execution.cluster_check import check_cluster
from fairdyn.execution.cluster_file import parse_cluster_file, parse_quantity, read_cluster_file
from fairdyn.execution.scoring_rate import ScoringRate
from tests.support.clusters import REPOSITORY
from tests.support.commands import invoke_cli
from tests.support.models import save_run
from tests.support.scheduling import PYTHIA_PARAMETERS, build_checkpoint, build_items

CLUSTER_NAMES = ["aws", "gcp", "rayjob"]


def read_filled_text(name, pattern="", replacement=""):
    """Return a shipped file with its placeholders filled in, after one more substitution."""
    text = (REPOSITORY / f"cluster/{name}.yaml").read_text().replace("CHANGE-ME", "filled")
    changed_text, count = re.subn(pattern, replacement, text)
    assert count
    return changed_text


def check_pythia(text, **changes):
    settings = load_job(REPOSITORY / "jobs/pythia-all.toml").cluster.model_copy(update=changes)
    checkpoints = {size: [build_checkpoint(size, step) for step in range(8)] for size in PYTHIA_PARAMETERS}
    return check_cluster(checkpoints, "mixed-fp16", settings, parse_cluster_file(text, "file"))


@pytest.mark.parametrize("name", CLUSTER_NAMES)
def test_shipped_file_holds_every_pythia_size_on_one_gpu(name):
    check = check_pythia(read_filled_text(name))
    assert (check.errors, check.warnings) == ([], [])
    assert list(check.assignments) == list(PYTHIA_PARAMETERS)
    assert max(assignment.gpu_count for assignment in check.assignments.values()) == 1


@pytest.mark.parametrize("name", CLUSTER_NAMES)
def test_every_placeholder_is_reported(name):
    path = REPOSITORY / f"cluster/{name}.yaml"
    expected_count = sum("CHANGE-ME" in line.partition("#")[0] for line in path.read_text().splitlines())
    errors = read_cluster_file(path).errors
    assert len(errors) == expected_count > 0 and all(error.endswith("is still CHANGE-ME") for error in errors)


@pytest.mark.parametrize(
    ("name", "pattern", "replacement", "level", "message"),
    [
        ("aws", r" +ImageId: filled\n", "", "errors", "spot_gpu has no ImageId"),
        ("aws", "L40S", "A10G", "errors", "no node type can hold 12b: .* 1 GPUs of 24 GB"),
        ("aws", "48000000000", "11000000000", "errors", "no node type can hold 12b: .* 11.0 GB of host memory"),
        ("aws", "VolumeSize: 400", "VolumeSize: 120", "errors", "12b needs 47.4 GB of scratch"),
        ("aws", "CPU: 8, ", "", "errors", "spot_gpu declares no CPU"),
        ("aws", "L40S", "Future-9000", "warnings", "set cluster.gpu_memory_gb"),
        ("aws", "m6i.xlarge", "m6i.xlarge\n      InstanceMarketOptions: {MarketType: spot}", "warnings", "head is a"),
        ("gcp", r"memory: \d+, ", "", "warnings", "declares no memory"),
        ("gcp", r" +diskType: zones.*\n", "", "warnings", "pd-standard"),
        ("rayjob", "180Gi", "20Gi", "errors", "has 21.5 GB of disk"),
        ("rayjob", ", ephemeral-storage: 180Gi", "", "warnings", "states no disk size"),
        ("rayjob", r" +nodeSelector: {.*\n", "", "warnings", "may run on a spot node"),
        ("rayjob", "maxReplicas: 8", "maxReplicas: 0", "errors", "no node type can hold 14m"),
    ],
)
def test_fault_in_a_cluster_file_is_reported(name, pattern, replacement, level, message):
    assert re.search(message, "\n".join(getattr(check_pythia(read_filled_text(name, pattern, replacement)), level)))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "neither a Ray launcher file nor"),
        ("- a\n- b", "neither a Ray launcher file nor"),
        (read_filled_text("rayjob", 'num-cpus: "0"', "num-cpus: 0"), "num-cpus: Input should be a valid string"),
        ("a: [", "not valid YAML"),
        ("provider: {type: aws}", "available_node_types: Field required"),
        (read_filled_text("rayjob", "52Gi", "52GB"), "'52GB' is not a Kubernetes quantity"),
    ],
    ids=lambda value: value[:24],
)
def test_malformed_file_is_an_input_error(text, message):
    with pytest.raises(InputError, match=message):
        parse_cluster_file(text, "file")


def test_rayjob_is_found_among_other_documents():
    text = "kind: Secret\n---\n" + read_filled_text("rayjob")
    assert [worker_type.spec.gpu_type for worker_type in parse_cluster_file(text, "file").worker_types] == ["L40S"]


def test_quantities_have_kubernetes_units():
    assert [parse_quantity(text) for text in ("500m", "2", 1, "1Gi", "1G", "1e3")] == [0.5, 2, 1, 2**30, 1e9, 1000]


def test_hours_are_those_of_the_slower_stage():
    work = [(item.checkpoint, item.units) for item in build_items("1b", 36)]
    settings, token_counts = Cluster(download_mb_per_second=100), {"task": 1e6}
    rate = ScoringRate({1e7: 1e12, 2e9: 1e13}, "")
    expected_hours = 36 * 2 * PYTHIA_PARAMETERS["1b"] * 1e6 / 1e13 / 3600
    assert cost_estimate.estimate_hours(work, token_counts, rate, settings) == pytest.approx(expected_hours)
    expected_hours = 36 * 2 * PYTHIA_PARAMETERS["1b"] / 100e6 / 3600
    assert cost_estimate.estimate_hours(work, {"task": 1}, rate, settings) == pytest.approx(expected_hours)


def test_cost_counts_node_hours_start_up_and_the_head():
    assignments = {"12b": check_pythia(read_filled_text("aws")).assignments["12b"]}
    cost = cost_estimate.estimate_cost({"12b": 16}, assignments, 8, Cluster(node_usd_per_hour=2))
    assert cost == cost_estimate.CostEstimate(8, 18, 2.25, pytest.approx(18 * 2 + 2.25 * 0.2))


@pytest.fixture(scope="module")
def plan_flags(tmp_path_factory, data):
    directory = save_run(tmp_path_factory.mktemp("models") / "run", range(3))
    (directory / "step1/model.safetensors").unlink()
    return ["plan", "--model", directory, "--task", "lambada", "--data-dir", data]


def test_plan_prints_node_type_hours_and_cost(plan_flags, tmp_path):
    (tmp_path / "aws.yaml").write_text(read_filled_text("aws"))
    output = invoke_cli(*plan_flags, "--cluster", tmp_path / "aws.yaml")
    assert re.search(r"run +spot_gpu +0.25 of 48 GB", output) and "an assumed $1.30 an hour" in output
    assert re.search(r"Estimate: 0.25 hours on 2 nodes, 0.50 node hours; about \$0.70", output)
    assert "is still CHANGE-ME" in invoke_cli(*plan_flags, "--cluster", REPOSITORY / "cluster/aws.yaml", status=1)
    assert "cannot read the cluster file" in invoke_cli(*plan_flags, "--cluster", tmp_path / "absent", status=2)


def test_plan_rejects_unexpected_exclusions_under_kuberay_retries(plan_flags, tmp_path):
    (tmp_path / "rayjob.yaml").write_text(read_filled_text("rayjob"))
    (tmp_path / "job.toml").write_text("expect_exclusions = true")
    flags = [*plan_flags, "--cluster", tmp_path / "rayjob.yaml"]
    assert "set expect_exclusions = true" in invoke_cli(*flags, status=1)
    invoke_cli(*flags, tmp_path / "job.toml")


def test_plan_fails_if_nothing_would_be_scored(plan_flags):
    assert "nothing would be scored" in invoke_cli(*plan_flags, "--revisions", "step1", status=1)
