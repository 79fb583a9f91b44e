import pytest

from tests.support.training_runs import write_task


@pytest.fixture
def task(tmp_path):
    return write_task(tmp_path / "pairs.csv")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "results"


@pytest.fixture
def run(tmp_path):
    return tmp_path / "parent/run"
