"""Today's code must give the unit keys and the metrics that format 1 recorded for the same jobs."""

import pytest

import fairdyn
from tests.formats.comparison import assert_metrics_reproduced, list_unit_keys
from tests.formats.recording import FORMATS_DIRECTORY, JOBS


@pytest.fixture(scope="module", params=["sweep", "callback"])
def directories(request, tmp_path_factory):
    """The results directory of a job that ran now, and the recorded one."""
    return JOBS[request.param](tmp_path_factory.mktemp(request.param)), FORMATS_DIRECTORY / f"1-{request.param}"


def test_unit_keys_are_reproduced(directories):
    actual, recorded = directories
    assert list_unit_keys(actual) == list_unit_keys(recorded)


def test_metrics_are_reproduced(directories):
    actual, recorded = directories
    assert_metrics_reproduced(fairdyn.load(actual).metrics, recorded, rescored=True)
