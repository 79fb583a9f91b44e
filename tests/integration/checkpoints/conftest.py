import pytest
from huggingface_hub import constants

from fairdyn.checkpoints import hub_retry


@pytest.fixture
def client_hub(hub, monkeypatch, tmp_path):
    """The local Hub server, with this process's Hub client pointed at it and with empty caches."""
    settings = {
        "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
        "ENDPOINT": hub.url,
        "HF_HUB_OFFLINE": False,
        "HF_HUB_CACHE": str(tmp_path / "hf"),
        "HF_HUB_ETAG_TIMEOUT": 60,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setenv("FAIRDYN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(hub_retry, "BACKOFF_BASE_SECONDS", 0.001)
    return hub
