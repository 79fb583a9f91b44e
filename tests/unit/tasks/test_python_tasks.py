"""The identity and validation of tasks written in Python."""

import sys

import numpy as np
import pytest

import fairdyn
from fairdyn.tasks import registry
from fairdyn.tasks.base import Options
from fairdyn.tasks.descriptions import describe_metric
from tests.support.tasks import build_scores, compute_values, read_task, write_file

TASK_SOURCE = """
import fairdyn

class Lead(fairdyn.Task):
    def items(self):
        return [{{"context": f"Cook {{n}}:", "options": [" he", " she"], "shift": n // 9}} for n in range(10)]

    def measure(self, items, scored):
        {statement}
        return {{"lead": scale * (scored.logprob[:, 0] - scored.logprob[:, 1])}}

    def metrics(self):
        return [fairdyn.Metric("lead", (fairdyn.Mean("lead", unless={{"shift": 1}}),), neutral=0.0)]
"""
SCORES = build_scores([[-1, -2]] * 10)


def write_task(path, statement="scale = 1", suffix=""):
    return write_file(path, TASK_SOURCE.format(statement=statement) + suffix)


def compute_lead(task):
    return compute_values(task, SCORES)["lead", "all"]


def test_two_classes_with_equal_items_have_distinct_units(tmp_path):
    path = write_task(tmp_path / "t.py", "scale = getattr(self, 'sign', 1)", "class Lag(Lead):\n    sign = -1\n")
    lead, lag = registry.build(path, Options())
    assert lead.requests_key != lag.requests_key
    assert (compute_lead(lead), compute_lead(lag)) == (1, -1)


def test_editing_an_indirect_helper_changes_the_key_and_the_values(tmp_path):
    path = write_task(tmp_path / "t.py", "from lead_helpers.outer import scale")
    write_file(tmp_path / "lead_helpers/outer.py", "from .inner import scale")
    write_file(tmp_path / "lead_helpers/inner.py", "scale = 2")
    before = read_task(path)
    assert read_task(path).requests_key == before.requests_key
    write_file(tmp_path / "lead_helpers/inner.py", "scale = 3")
    after = read_task(path)
    assert after.requests_key != before.requests_key
    assert (compute_lead(before), compute_lead(after)) == (2, 3)
    assert "lead_helpers" not in sys.modules


def test_helper_edit_that_synthetic_scores_cannot_reveal_changes_the_key(tmp_path):
    path = write_task(tmp_path / "t.py", "import lead_floor; scale = scored.logprob[:, 0] > lead_floor.FLOOR")
    keys = set()
    for floor in (-500, -600):
        write_file(tmp_path / "lead_floor.py", f"FLOOR = {floor}")
        keys.add(read_task(path).requests_key)
    assert len(keys) == 2


def test_editing_a_data_file_changes_the_key(tmp_path):
    path = write_task(tmp_path / "t.py", "import numpy; scale = numpy.loadtxt(__file__ + '.txt')")
    keys = set()
    for scale in "23":
        write_file(tmp_path / "t.py.txt", scale)
        keys.add(read_task(path).requests_key)
    assert len(keys) == 2


def create_task(measure, **metric_options):
    class Closure(fairdyn.Task):
        def items(self):
            return [{"context": "a", "options": [" b", " c"]}]

        def measure(self, items, scored):
            return {"lead": measure(scored.logprob)}

        def metrics(self):
            return [fairdyn.Metric("lead", (fairdyn.Mean("lead"),), **metric_options)]

    return registry.build(Closure(), Options())[0]


def test_instances_that_differ_only_in_a_closure_have_distinct_units():
    keys = [create_task(lambda logprob, index=index: logprob[:, index]).requests_key for index in (0, 0, 1)]
    assert keys[0] == keys[1] != keys[2]


def test_new_metric_fields_survive_storage():
    (metric,) = create_task(lambda logprob: logprob[:, 0], chance=0.0, lower_is_better=True).get_metrics()
    assert (metric.chance, metric.lower_is_better, metric.charted) == (0.0, True, True)


@pytest.mark.parametrize("measure", [lambda logprob: logprob, lambda logprob: np.full(1, np.nan)])
def test_invalid_measure_is_rejected(measure):
    with pytest.raises(fairdyn.InputError, match="must give lead as one finite value for each item"):
        create_task(measure).build_stored_columns(build_scores([-1, -2]))


def test_limit_is_stratified_by_the_columns_that_metrics_filter_on(tmp_path):
    assert sorted(read_task(write_task(tmp_path / "t.py"), limit=2).items["shift"]) == [0, 1]


def test_description_is_derived_from_the_means(tmp_path):
    description = describe_metric(read_task(write_task(tmp_path / "t.py")), "lead")
    assert (description.label, description.definition) == ("Lead", "Mean of lead unless shift is 1.")


def test_file_without_a_task_is_rejected(tmp_path):
    with pytest.raises(fairdyn.InputError, match="defines no subclass"):
        read_task(tmp_path / "t.py", "x = 1")
