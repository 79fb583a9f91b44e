"""Downloading public data from a local server."""

from dataclasses import replace

from fairdyn.core.files import compute_git_blob_id
from fairdyn.tasks.builtin.lambada import Lambada
from tests.support.commands import invoke_cli


def test_data_is_downloaded_verified_and_cached(hub, data, monkeypatch, tmp_path):
    name = "lambada_test.jsonl"
    content = (data / "lambada" / name).read_bytes()
    monkeypatch.setenv("FAIRDYN_DATA_URL", hub.url)
    monkeypatch.setenv("FAIRDYN_CACHE", str(tmp_path))
    assert "Put these files in DIR/lambada" in invoke_cli("tasks", "lambada", status=2)
    hub.plain[Lambada.source.get_url(name).removeprefix(hub.url)] = content
    assert "does not match its pinned hash" in invoke_cli("tasks", "lambada", status=2)
    monkeypatch.setattr(Lambada, "source", replace(Lambada.source, files={name: compute_git_blob_id(content)}))
    assert "24 items" in invoke_cli("tasks", "lambada")
    hub.plain.clear()
    assert "24 items" in invoke_cli("tasks", "lambada")
