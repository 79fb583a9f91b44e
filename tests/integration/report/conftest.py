import pytest

from tests.support import report_cases
from tests.support.browser import find_chromium, launch_browser
from tests.support.commands import invoke_cli


@pytest.fixture(scope="package")
def browser():
    if not find_chromium():
        pytest.skip("needs Chromium")
    with launch_browser() as launched:
        yield launched


@pytest.fixture(scope="package")
def report_data(tmp_path_factory):
    from fairdyn.demo.text import write_data

    return write_data(tmp_path_factory.mktemp("data"), families=40, passages_kept=300)


@pytest.fixture(scope="package")
def get_case(tmp_path_factory, report_data):
    """Return a function from a case's name to its results directory, with the report written. Tests only read it."""
    directories = {}

    def get_directory(name):
        if name not in directories:
            write_case = getattr(report_cases, f"write_{name}")
            directory = tmp_path_factory.mktemp(name) / "results"
            directories[name] = write_case(directory, data_dir=report_data, seeds=3, select={"budget": 0.06})
            invoke_cli("report", directories[name])
        return directories[name]

    return get_directory
