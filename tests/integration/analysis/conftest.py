from functools import partial

import pytest

from fairdyn.demo.text import write_data
from tests.support.simulated import simulate_results


@pytest.fixture(scope="package")
def study_data(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("data"), families=30, passages_kept=300)


@pytest.fixture(scope="package")
def simulate(study_data):
    """`simulate_results` on WinoBias-like and LAMBADA-like data, with few resamples."""
    return partial(simulate_results, data_dir=study_data, analysis={"resamples": 200})


@pytest.fixture(scope="package")
def pair_file(tmp_path_factory):
    """A task of 120 pairs, whose few metrics are fast to analyze."""
    path = tmp_path_factory.mktemp("tasks") / "pairs.csv"
    rows = [f"He did job {index}.,She did job {index}." for index in range(120)]
    path.write_text("\n".join(["stereotype,antistereotype", *rows]))
    return str(path)
