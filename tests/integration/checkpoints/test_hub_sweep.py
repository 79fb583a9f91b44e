"""Sweeps of faulty repositories on a faulty server, through the command line."""

import tempfile
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

import fairdyn
from fairdyn.checkpoints.scratch import measure_directory_bytes
from tests.support.commands import run_cli
from tests.support.hub_server import HubServer, read_files
from tests.support.models import (
    assert_matches,
    build_tiny_model,
    build_tiny_tokenizer,
    compute_reference_scores,
    save_model,
)

TOKEN = "hf_" + "s3cret" * 5
SCRATCH_BUDGET_BYTES = 260_000


def build_files(seed, layout="safetensors"):
    with tempfile.TemporaryDirectory() as directory:
        return read_files(save_model(build_tiny_model(seed), directory, layout))


def publish_faulty_repositories(hub):
    """Publish the faults of pythia-2.8b and pythia-12b. Returns the seed of each recoverable revision."""
    main = build_files(9) | build_files(9, "bin")
    metadata = {name: content for name, content in main.items() if name.endswith(".json")}
    last = build_files(9, "safetensors-sharded")
    changed_config = metadata["config.json"].replace(b'"eos_token_id": 0', b'"eos_token_id": 2')
    assert changed_config != metadata["config.json"]
    branches = {
        "main": main,
        "step0": main | build_files(0, "safetensors-sharded"),
        "step1": main | build_files(0, "safetensors-sharded"),
        "step2": main,
        "step3": build_files(9) | build_files(3, "bin"),
        "step4": last,
        "step5": metadata,
        "step6": build_files(6, "bin-sharded") | {"config.json": changed_config},
        "step7": last,
    }
    for name, files in branches.items():
        hub.publish("lab/wide", name, files)

    tags = [build_files(seed, "bin-sharded") for seed in (11, 12, 13, 14)]
    first_shard = min(name for name in tags[-1] if name.endswith(".bin"))
    tags[1][first_shard] = tags[-1][first_shard]
    hub.publish("lab/tall", "main", tags[-1])
    for step, files in enumerate(tags):
        hub.publish("lab/tall", f"global_step{step}", files, "tags")
    wide_seeds = {("lab/wide", f"step{step}"): seed for step, seed in {0: 0, 1: 0, 3: 3, 6: 6, 7: 9}.items()}
    tall_seeds = {("lab/tall", f"global_step{step}"): seed for step, seed in {0: 11, 2: 13, 3: 14}.items()}
    return wide_seeds | tall_seeds


@pytest.fixture(scope="module")
def sweep(data, tmp_path_factory):
    directory = tmp_path_factory.mktemp("sweep")
    scratch_directory = directory / "cache/scratch"
    (scratch_directory / "999-orphan/files").mkdir(parents=True)
    job = directory / "job.toml"
    job.write_text(
        'models = ["lab/wide", "lab/tall"]\nrevisions = "all"\ntasks = ["lambada"]\n'
        f"[cluster]\ncpus_per_worker = 1\ndisk_gb = {SCRATCH_BUDGET_BYTES / 1e9:f}"
    )
    # A short path, because Ray puts sockets in it.
    with HubServer() as hub, tempfile.TemporaryDirectory(dir="/tmp") as ray_directory:
        seeds = publish_faulty_repositories(hub)
        hub.token = TOKEN
        hub.faults = [
            ["GET", "/refs", 429, 1],
            ["GET", "/refs", 503, 1],
            ["GET", "/tree/", 500, 2],
            ["HEAD", r"\.bin$", 429, 1],
            ["GET", r"\.bin$", 502, 1],
            ["GET", r"\.safetensors$", "cut", 2],
            ["GET", r"\.safetensors$", "corrupt", 1],
        ]
        scratch_samples = []
        log_directory = Path(ray_directory, "retained")
        log_directory.mkdir()

        def sample_node():
            scratch_samples.append(measure_directory_bytes(scratch_directory))
            # Ray's directory is deleted when the sweep ends. A hard link also keeps what is written later.
            for path in Path(ray_directory).glob("*/ray/session_latest/logs/*"):
                with suppress(OSError):
                    (log_directory / path.name).hardlink_to(path)

        hub.on_download = sample_node
        env = hub.environment(directory / "hf")
        env |= {"HF_TOKEN": TOKEN, "FAIRDYN_CACHE": str(directory / "cache"), "RAY_TMPDIR": ray_directory}
        out = directory / "out"
        output = run_cli("run", job, "--data-dir", data, "--out", out, env=env, status=1)
        yield SimpleNamespace(
            hub=hub,
            seeds=seeds,
            job=job,
            env=env,
            out=out,
            output=output,
            results=fairdyn.load(out),
            scratch_directory=scratch_directory,
            log_directory=log_directory,
            scratch_samples=scratch_samples,
        )


def test_each_recoverable_revision_is_scored_with_its_own_weights(sweep):
    scores = sweep.results.scores.partition_by("model", "revision", as_dict=True)
    assert scores.keys() == sweep.seeds.keys()
    for key, rows in scores.items():
        requests = rows.select("context", "continuation").rows()
        expected = compute_reference_scores(build_tiny_model(sweep.seeds[key]), build_tiny_tokenizer(), requests)
        assert_matches(SimpleNamespace(**rows.to_dict()), expected)
    assert set(sweep.results.metrics.filter(revision="step1")["note"]) == {"same weights as step0"}
    assert [fault[3] for fault in sweep.hub.faults] == [0] * 7


def test_each_other_revision_is_excluded_with_its_reason(sweep):
    reasons = {revision: reason for _, revision, reason in sweep.results.missing}
    assert reasons.keys() == {"step2", "step4", "step5", "global_step1"}
    assert "copy of main's" in reasons["step2"]
    assert "copy of step7's" in reasons["step4"]
    assert "holds no weights" in reasons["step5"]
    assert "00001-of" in reasons["global_step1"]


def test_scratch_space_stays_within_its_budget_and_is_removed(sweep):
    assert 0 < max(sweep.scratch_samples) <= SCRATCH_BUDGET_BYTES
    assert [path.name for path in sweep.scratch_directory.iterdir() if path.is_dir()] == []


def test_token_is_in_no_output_result_or_log(sweep):
    log_files = list(sweep.log_directory.iterdir())
    result_files = [path for path in sweep.out.rglob("*") if path.is_file()]
    assert any(path.name.startswith("worker-") for path in log_files)
    assert result_files
    assert TOKEN not in sweep.output
    assert [path for path in log_files + result_files if TOKEN.encode() in path.read_bytes()] == []


def test_second_plan_costs_one_request_for_each_model(sweep, data):
    sweep.hub.requests.clear()
    assert "copy of main's" in run_cli("plan", sweep.job, "--data-dir", data, env=sweep.env)
    paths = [path for _, path in sweep.hub.requests if "/lab/" in path]
    assert paths == ["/api/models/lab/wide/refs", "/api/models/lab/tall/refs"]


def test_stalled_download_is_requeued_and_a_forbidden_one_fails(hub, data, tmp_path):
    for step in range(3):
        hub.publish("lab/slow", f"step{step}", build_files(step))
    commits = hub.refs["lab/slow"]["branches"]
    hub.faults = [["GET", f"{commits['step1']}/model", 600.0, 1], ["GET", f"{commits['step0']}/model", 403, 99]]
    job = tmp_path / "job.toml"
    job.write_text('models = ["lab/slow"]\nrevisions = "all"\ntasks = ["lambada"]\n[cluster]\nstall_seconds = 15')
    env = hub.environment(tmp_path / "hf") | {"HF_HUB_DOWNLOAD_TIMEOUT": "600"}
    output = run_cli("run", job, "--data-dir", data, "--out", tmp_path / "out", env=env, status=1)
    assert "step0: cannot download model.safetensors: HTTP 403" in output
    assert set(fairdyn.load(tmp_path / "out").metrics["step"]) == {1, 2}
    stalled_count = sum(commits["step1"] in path for path in hub.list_weight_downloads())
    forbidden_count = sum(commits["step0"] in path for path in hub.list_weight_downloads())
    assert stalled_count == 2
    assert 3 <= forbidden_count <= 4
