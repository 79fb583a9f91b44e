import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

# Before anything imports Ray or a cloud client: tests talk to loopback only.
os.environ |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "AWS_EC2_METADATA_DISABLED": "true"}
os.environ.pop("RAY_ADDRESS", None)
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
PUBLIC_DATA = os.environ.get("FAIRDYN_DATA_DIR")

settings.register_profile("seeded", derandomize=True, max_examples=30, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def isolate_data_and_cache(tmp_path_factory):
    os.environ.pop("FAIRDYN_DATA_DIR", None)  # not at import, or parallel workers would never see it
    os.environ["FAIRDYN_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def public_data():
    if not PUBLIC_DATA:
        pytest.skip("set FAIRDYN_DATA_DIR to a directory with the public data sets")
    return Path(PUBLIC_DATA).resolve()


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """Generated files in the layouts of WinoBias and LAMBADA."""
    from fairdyn.demo import text

    return text.write_data(tmp_path_factory.mktemp("data"), families=6, passages_kept=24)


@pytest.fixture
def hub():
    from tests.support.hub_server import HubServer

    with HubServer() as server:
        yield server


def pytest_collection_modifyitems(items):
    """Mark each test `unit`, `integration` or `gpu` by its directory."""
    for item in items:
        level = item.path.relative_to(Path(__file__).parent).parts[0]
        item.add_marker(level)
        if level == "gpu" and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
