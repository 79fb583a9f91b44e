"""Discovery and download with the real Hub client, against a local server that fails as the Hub does."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from huggingface_hub import constants
from huggingface_hub.file_download import http_get

from fairdyn.checkpoints import hub_retry, scratch
from fairdyn.checkpoints.fetch import TRANSFER_BUFFER_BYTES, Fetcher, configure_transfer_buffers
from fairdyn.checkpoints.hub_access import Access, EgressLimitError
from fairdyn.core.errors import CheckpointError, FetchError, InputError
from fairdyn.models.weight_reading import find_weight_files
from tests.support.discovery import (
    INDEX,
    build_adapter_files,
    build_model_files,
    build_shard_files,
    build_weights,
    discover,
    list_usable_steps,
    open_discovery,
    write_files,
)
from tests.support.hub_server import EGRESS_LIMIT_MESSAGE


def fetch_contents(checkpoint):
    with Fetcher(Access(), 10**6, lambda: None).fetch_weights(checkpoint) as paths:
        return [path.read_bytes() for path in paths]


@pytest.fixture
def checkpoint(client_hub):
    client_hub.publish("lab/model", "main", build_model_files(1))
    return discover("lab/model")["main"]


@pytest.fixture
def xet_enabled(monkeypatch, tmp_path):
    """Let the client use hf_xet, without hf_xet's own retries."""
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
    monkeypatch.setenv("HF_XET_CLIENT_RETRY_MAX_ATTEMPTS", "0")
    monkeypatch.setenv("HF_XET_TELEMETRY_ENABLED", "false")
    monkeypatch.setenv("HF_XET_CACHE", str(tmp_path / "xet"))


def test_one_revision_is_checked_against_the_whole_run(client_hub):
    final = build_model_files(9)
    branches = {"main": final, "step1": final, "step2": final | {"pytorch_model.bin": b"own"}, "step3": final}
    for name, files in branches.items():
        client_hub.publish("lab/run", name, files)
    assert "copy of main's" in discover("lab/run", revisions="step1")["step1"].excluded
    assert [file.name for file in discover("lab/run", revisions="step2")["step2"].weights] == ["pytorch_model.bin"]
    assert list(discover("lab/run")) == ["main"]


@pytest.mark.parametrize(
    ("repo_id", "revisions", "message"),
    [("lab/nope", None, "check the id"), ("lab/model", "step8", "no such revision")],
)
def test_unknown_repository_or_revision_is_an_input_error(checkpoint, repo_id, revisions, message):
    with pytest.raises(InputError, match=message):
        discover(repo_id, revisions=revisions)


@pytest.mark.parametrize(("main_seed", "expects_warning"), [(2, False), (3, True)])
def test_main_that_differs_from_the_last_step_gives_a_warning(client_hub, caplog, main_seed, expects_warning):
    for name, seed in {"step1": 1, "step2": 2, "main": main_seed}.items():
        client_hub.publish("lab/later", name, build_model_files(seed))
    assert list(discover("lab/later", revisions="all")) == ["step1", "step2"]
    assert ("--revisions all,main" in caplog.text) == expects_warning


def test_moved_branch_does_not_change_what_is_fetched(client_hub, checkpoint):
    client_hub.publish("lab/model", "main", build_model_files(2))
    with Fetcher(Access(), 10**6, lambda: None).fetch_weights(checkpoint) as (path,):
        assert path.read_bytes() == build_weights(1)
    assert not path.exists()
    assert discover("lab/model")["main"].key != checkpoint.key


def test_hub_cache_is_read_unless_its_file_is_corrupt(client_hub, checkpoint):
    cached_path = Access().api.hf_hub_download("lab/model", "model.safetensors")
    client_hub.faults = [["GET", "safetensors", 404, 9]]
    with Fetcher(Access(), 10**6, lambda: None).fetch_weights(checkpoint) as (path,):
        assert str(path) == cached_path
    path.write_bytes(path.read_bytes()[:-1] + b"!")
    with pytest.raises(FetchError, match="HTTP 404"):
        fetch_contents(checkpoint)
    assert path.exists()


def test_planner_and_scorer_read_the_shards_of_the_index(client_hub, tmp_path, monkeypatch):
    indexed = build_shard_files(2, 3)
    files = build_model_files(0) | build_shard_files(1, 2) | indexed
    del files["model.safetensors"]
    client_hub.publish("lab/sharded", "main", files)
    expected = sorted(indexed.keys() - {INDEX})
    assert [file.name for file in discover("lab/sharded")["main"].weights] == expected
    for source in (write_files(tmp_path / "model", files), "lab/sharded"):
        assert [path.name for path in find_weight_files(source)] == expected
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert [path.name for path in find_weight_files("lab/sharded")] == expected


@pytest.mark.parametrize("layout", ["branches", "directories"])
def test_repository_of_adapters_is_discovered_with_its_base(client_hub, layout):
    client_hub.publish("lab/base", "main", build_model_files(50))
    client_hub.publish("lab/base", "step7", build_model_files(7))
    adapters = {f"checkpoint-{step}": build_adapter_files(step, "lab/base", revision="step7") for step in (10, 20)}
    main = dict(adapters["checkpoint-20"])
    for name, files in adapters.items():
        if layout == "branches":
            client_hub.publish("lab/lora", name, files)
        else:
            main |= {f"{name}/{file_name}": content for file_name, content in files.items()}
    client_hub.publish("lab/lora", "main", main)
    checkpoints = discover("lab/lora", revisions="all")
    assert list_usable_steps(checkpoints) == {"base": 0, "checkpoint-10": 10, "checkpoint-20": 20}
    assert fetch_contents(checkpoints["checkpoint-10"]) == [build_weights(10)]
    assert fetch_contents(checkpoints["base"]) == [build_weights(7)]


def test_watch_resolves_a_hub_base_once(client_hub, tmp_path):
    client_hub.publish("lab/base", "main", build_model_files(50))
    discovery = open_discovery(write_files(tmp_path / "run/checkpoint-1", build_adapter_files(1, "lab/base")).parent)
    first_key = discovery.list_checkpoints("run", 0)[0].key
    client_hub.publish("lab/base", "main", build_model_files(51))
    client_hub.requests.clear()
    write_files(tmp_path / "run/checkpoint-2", build_adapter_files(2, "lab/base"))
    step_0, _, second_adapter = discovery.list_checkpoints("run", 0)
    assert step_0.key == second_adapter.base.key == first_key
    assert client_hub.requests == []


@pytest.mark.parametrize("method", ["HEAD", "GET"])
def test_http_402_gives_the_server_message_without_a_retry(client_hub, checkpoint, method):
    client_hub.faults = [[method, "safetensors", 402, 9]]
    with pytest.raises(EgressLimitError) as raised:
        fetch_contents(checkpoint)
    assert EGRESS_LIMIT_MESSAGE in str(raised.value)
    assert client_hub.faults[0][3] == 8


@pytest.mark.parametrize("path_pattern", ["/tree/", "config.json"])
def test_http_402_ends_planning(client_hub, path_pattern):
    client_hub.publish("lab/model", "main", build_model_files(1))
    client_hub.faults = [["GET", path_pattern, 402, 9]]
    with pytest.raises(EgressLimitError, match="egress allowance"):
        discover("lab/model")


@pytest.mark.usefixtures("xet_enabled")
class TestXetErrors:
    @pytest.mark.parametrize("status", [401, 403, 503])
    def test_transient_error_is_retried(self, client_hub, checkpoint, status):
        client_hub.faults = [["HEAD", "safetensors", f"xet-{status}", 2]]
        assert fetch_contents(checkpoint) == [build_weights(1)]
        assert sum(path.startswith(f"/xet-storage/{status}") for _, path in client_hub.requests) >= 2

    def test_rate_limit_is_waited_out_and_counts_as_no_failure(self, client_hub, checkpoint, monkeypatch, caplog):
        caplog.set_level("INFO", logger=hub_retry.__name__)
        monkeypatch.setattr(hub_retry, "MAX_RETRY_COUNT", 1)
        client_hub.faults = [["HEAD", "safetensors", "xet-429", 1]]
        assert fetch_contents(checkpoint) == [build_weights(1)]
        assert "rate limit is reached" in caplog.text

    def test_persistent_error_is_a_fetch_error(self, client_hub, checkpoint):
        client_hub.faults = [["HEAD", "safetensors", "xet-503", 99]]
        with pytest.raises(FetchError, match=r"model\.safetensors: HTTP 503 from Xet storage$"):
            fetch_contents(checkpoint)
        assert client_hub.faults[0][3] == 99 - hub_retry.MAX_RETRY_COUNT

    def test_http_402_ends_the_sweep(self, client_hub, checkpoint):
        client_hub.faults = [["HEAD", "safetensors", "xet-402", 9]]
        with pytest.raises(EgressLimitError, match="HTTP 402"):
            fetch_contents(checkpoint)


def test_hub_client_reads_the_buffer_sizes(hub, monkeypatch):
    from hf_xet import XetConfig

    for setting in ("SIZE", "PERFILE_SIZE", "LIMIT"):
        monkeypatch.setenv(f"HF_XET_RECONSTRUCTION_DOWNLOAD_BUFFER_{setting}", "")
        monkeypatch.delenv(f"HF_XET_RECONSTRUCTION_DOWNLOAD_BUFFER_{setting}")
    monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", constants.DOWNLOAD_CHUNK_SIZE)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    configure_transfer_buffers()
    hub.plain["/file"] = bytes(2**20)
    chunks = []
    http_get(f"{hub.url}/file", SimpleNamespace(write=chunks.append))
    assert [len(chunk) for chunk in chunks] == [256 * 1024] * 4
    assert dict(iter(XetConfig()))["reconstruction.download_buffer_limit"] == TRANSFER_BUFFER_BYTES


def test_corrupt_download_is_repeated_a_limited_number_of_times(client_hub, checkpoint):
    client_hub.faults = [["GET", "safetensors", "corrupt", 5]]
    with pytest.raises(FetchError, match="hash differs"):
        fetch_contents(checkpoint)
    assert fetch_contents(checkpoint) == [build_weights(1)]
    assert client_hub.faults[0][3] == 0


def test_reservation_waits_until_the_shared_budget_allows_it():
    is_waiting = threading.Event()

    def reserve_third():
        with scratch.reserve_directory(40, 100, is_waiting.set) as directory:
            return directory.is_dir()

    with ThreadPoolExecutor(1) as threads, scratch.reserve_directory(40, 100, pytest.fail):
        with scratch.reserve_directory(40, 100, pytest.fail):
            third = threads.submit(reserve_third)
            assert is_waiting.wait(60)
            assert not third.done()
        assert third.result(60)


@pytest.mark.parametrize(("size", "budget", "message"), [(101, 100, "disk_gb"), (10**18, 10**19, "the disk has")])
def test_reservation_that_can_never_fit_is_rejected(size, budget, message):
    with pytest.raises(CheckpointError, match=message), scratch.reserve_directory(size, budget, pytest.fail):
        pass
