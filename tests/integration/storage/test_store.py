import shutil
import subprocess
import urllib.request
from contextlib import suppress

import polars as pl
import pytest

import fairdyn
from fairdyn.core.errors import StoreError
from fairdyn.storage.store import Store
from tests.formats.recording import FORMATS_DIRECTORY
from tests.support.clusters import find_free_port
from tests.support.commands import invoke_cli, list_unit_files, run_cli, wait_until
from tests.support.models import save_run
from tests.support.training_runs import SimulatedTraining, read_steps, sweep, write_task


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    if not shutil.which("weed"):
        pytest.skip("needs seaweedfs")
    ports = {
        name: find_free_port()
        for part in ("master", "volume", "filer", "s3")
        for name in (f"{part}.port", f"{part}.port.grpc")
    }
    keys = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test-secret", "AWS_DEFAULT_REGION": "us-east-1"}
    for name, value in (keys | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['s3.port']}"}).items():
        monkeypatch.setenv(name, value)
    flags = [f"-{name}={port}" for name, port in ports.items()]
    flags += [
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        "-master.telemetry=false",
        "-master.volumeSizeLimitMB=16",
        "-volume.max=50",
    ]
    server = subprocess.Popen(
        ["weed", "server", "-s3", f"-dir={tmp_path}", *flags], stderr=subprocess.DEVNULL, cwd=tmp_path
    )

    def is_ready():
        with suppress(OSError, StoreError):
            urllib.request.urlopen(
                urllib.request.Request(f"http://127.0.0.1:{ports['filer.port']}/buckets/results/", method="POST")
            )
            Store("s3://results/probe").write("ready", "yes")
            return True

    try:
        wait_until(is_ready, 60)
        yield "s3://results/sweep"
    finally:
        server.kill()
        server.wait()


def test_results_are_written_to_and_resumed_from_s3(bucket, data, tmp_path):
    run = save_run(tmp_path / "run", range(4))
    job = ["run", "--model", run, "--task", "lambada", "--data-dir", data, "--out", bucket]
    assert "Scoring 2 of 2" in run_cli(*job, "--revisions", "0-1")
    assert "Scoring 2 of 4" in run_cli(*job)
    store = Store(bucket)
    assert set(pl.read_csv(store.read("metrics.csv"))["step"]) == {0, 1, 2, 3}
    assert len(fairdyn.load(bucket).scores) == 4 * 24


def test_truncated_unit_in_s3_is_scored_again_and_outputs_can_be_extended(bucket, tmp_path):
    job = SimulatedTraining(tmp_path / "run").train(10, 20).directory, write_task(tmp_path / "pairs.csv"), bucket
    sweep(*job)
    store = Store(bucket)
    unit_name = f"units/{min(store.list_units())}.parquet"
    store.write(unit_name, store.read(unit_name)[:100])
    assert "truncated" in invoke_cli("status", bucket, status=1)
    assert len(sweep(*job)) == 1
    assert read_steps(bucket) == {("run", "pairs"): [10, 20]}
    assert store.read_unit_metadata(min(store.list_units())).device == "simulated"
    store.write("metrics.csv", "header\n")
    store.append("metrics.csv", "row\n")
    assert (store.read("metrics.csv"), store.get_size("metrics.csv")) == (b"header\nrow\n", 11)


def test_full_disk_gives_a_clear_error_and_loses_no_unit(data, tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.call(["mount", "-t", "tmpfs", "-o", "size=200k", "tmpfs", disk], stderr=subprocess.DEVNULL):
        pytest.skip("needs the right to mount a small file system")
    try:
        run = save_run(tmp_path / "run", range(16))
        job = ["run", "--model", run, "--task", "winobias", "--data-dir", data, "--out", disk]
        assert "No space left on device" in run_cli(*job, status=1)
        stored_count = len(list_unit_files(disk))
        assert 0 < stored_count < 16 and not list(disk.rglob("*.partial"))
        assert fairdyn.load(disk).scores["revision"].n_unique() == stored_count
        subprocess.check_call(["mount", "-o", "remount,size=20m", disk])
        assert f"Scoring {16 - stored_count} of 16" in run_cli(*job)
    finally:
        subprocess.call(["umount", "-l", disk])


def test_report_is_written_for_a_format_1_directory(tmp_path):
    out = shutil.copytree(FORMATS_DIRECTORY / "1-sweep", tmp_path / "out")
    invoke_cli("report", out)
    assert "jsdp_gap" in (out / "report.html").read_text()
