"""Damaged, foreign and growing results directories."""

import json

import pytest

from fairdyn.core.errors import StoreError
from fairdyn.storage.catalog import Catalog
from fairdyn.storage.store import Store
from tests.support.commands import invoke_cli
from tests.support.training_runs import SimulatedTraining, read_steps, sweep, write_task


@pytest.fixture
def job(tmp_path):
    """The model, the task and the results directory of a finished sweep."""
    job = (
        SimulatedTraining(tmp_path / "run").train(10, 20).directory,
        write_task(tmp_path / "pairs.csv"),
        tmp_path / "out",
    )
    sweep(*job)
    return job


def get_unit_path(out, index):
    return out / f"units/{Catalog(Store(out)).entries[index].unit}.parquet"


@pytest.mark.parametrize("size", [0, 4, 100, -1])
def test_truncated_unit_is_missing_and_is_scored_again(job, size):
    out = job[2]
    path = get_unit_path(out, 0)
    path.write_bytes(path.read_bytes()[:size])
    assert "failed: run checkpoint-10: its unit file is truncated" in invoke_cli("status", out, status=1)
    assert sweep(*job) == ["checkpoint-10"]
    assert read_steps(out) == {("run", "pairs"): [10, 20]}


def test_corrupted_page_is_named_and_is_scored_again(job):
    out = job[2]
    path = get_unit_path(out, 1)
    content = bytearray(path.read_bytes())
    content[content.index(b"\x28\xb5\x2f\xfd") + 8] ^= 0xFF  # inside the first zstd frame
    path.write_bytes(content)
    with pytest.raises(StoreError, match=f"{path.name} in .* is damaged"):
        Store(out).read_unit(path.stem)
    assert sweep(*job) == ["checkpoint-20"]


@pytest.mark.parametrize("suffix", [".parquet", ".json"])
def test_truncated_task_file_is_written_again(job, suffix):
    (path,) = job[2].glob(f"tasks/*{suffix}")
    path.write_bytes(path.read_bytes()[:20])
    with pytest.raises(StoreError, match=path.name):
        Store(job[2]).read_task(path.stem)
    assert sweep(*job) == []
    assert len(Store(job[2]).read_task(path.stem)[1]) == 4


def test_invalid_run_record_is_named(job):
    (path,) = job[2].glob("runs/*")
    path.write_text(json.dumps({"id": 1}))
    assert f"cannot read runs/{path.name}" in invoke_cli("status", job[2], status=1)


def test_newer_format_and_foreign_directory_are_refused(job, tmp_path):
    (job[2] / "fairdyn.json").write_text('{"format": 99}')
    assert "has format 99" in invoke_cli("status", job[2], status=2)
    assert "not a fairdyn results directory" in invoke_cli("status", tmp_path, status=2)


def test_selection_rules_are_kept_once_each_in_order_of_last_use(tmp_path):
    store = Store(tmp_path)
    for budget in (0.1, 0.2, 0.3, 0.1):
        store.write_selection_rule({"budget": budget})
    assert [record.rule["budget"] for record in store.read_selection_rules()] == [0.2, 0.3, 0.1]


def test_unit_metadata_names_its_invocation(job):
    store = Store(job[2])
    metadata = store.read_unit_metadata(get_unit_path(job[2], 0).stem)
    assert (metadata.run, metadata.device) == (store.read_runs()[0].id, "simulated")


def test_run_record_holds_file_hashes_and_no_file_paths(job):
    (path,) = job[2].glob("runs/*")
    name, _, sha256, *local_fields = json.loads(path.read_text())["checkpoints"][0]["weights"][0]
    assert (name, len(sha256), local_fields) == ("model.safetensors", 64, [None, None])
