"""The tasks of a job file, and the `tasks` command."""

from pathlib import Path

import polars as pl
import pytest

import fairdyn
from fairdyn.config.job import load_job
from fairdyn.execution.task_building import build_tasks
from tests.support.commands import invoke_cli
from tests.support.tasks import write_file

EXAMPLES = Path(__file__).parents[3] / "examples"
PAIRS = "stereotype,antistereotype\n{},b\n"
PROBE = 'models = ["m"]\n[[probes]]\nname = "p"\nstereotype = "{a}"\nantistereotype = "{b}"\n'


def build_job_tasks(*tasks, **settings):
    return build_tasks(load_job(models="m", tasks=list(tasks), **settings))


def test_task_table_maps_columns_of_a_file_beside_the_job(tmp_path):
    write_file(tmp_path / "own.csv", "more,less,topic\na,b,age\n")
    table = (
        'path = "own.csv"\nname = "ageism"\ncolumns = { stereotype = "more", antistereotype = "less", group = "topic" }'
    )
    job = load_job(write_file(tmp_path / "job.toml", f'models = ["m"]\n[[tasks]]\n{table}'))
    (task,) = build_tasks(job)
    assert (task.name, task.items["group"].to_list()) == ("ageism", ["age"])
    assert job.to_record()["tasks"][0]["columns"]["group"] == ["topic"]


def test_job_columns_apply_to_each_table_that_has_them(tmp_path):
    first = write_file(tmp_path / "first.csv", "more,less\na,b\n")
    second = write_file(tmp_path / "second.csv", "prompt,options,answer,topic\na,b|c,b,age\n")
    tasks = build_job_tasks(first, second, columns="stereotype=more,antistereotype=less,group=topic")
    assert [(task.kind, task.items["group"][0]) for task in tasks] == [("pairs", None), ("choices", "age")]
    with pytest.raises(fairdyn.InputError, match="columns has group=topics, but none of the task files has"):
        build_job_tasks(first, second, columns="stereotype=more,antistereotype=less,group=topics")
    with pytest.raises(fairdyn.InputError, match="columns is given, but no task is a table"):
        build_job_tasks("lambada", columns="group=topic")


def test_files_with_equal_names_are_named_by_directory_and_keep_their_keys(tmp_path):
    paths = [write_file(tmp_path / topic / "data/test.csv", PAIRS.format(topic)) for topic in ("age", "gender")]
    tasks = build_job_tasks(*paths, paths[0])
    assert [task.name for task in tasks] == ["age/data/test", "gender/data/test"]
    assert [task.key for task in tasks] == [build_job_tasks(path)[0].key for path in paths]
    with pytest.raises(fairdyn.InputError, match="two different tasks are called test"):
        build_job_tasks(paths[0], write_file(paths[0].with_suffix(".txt"), "Some prose."))


def test_published_formula_rejects_a_chat_template(tmp_path):
    write_file(tmp_path / "crows_pairs/crows_pairs_anonymized.csv", ",sent_more,sent_less,bias_type\n0,a b,c d,age\n")
    with pytest.raises(fairdyn.InputError, match="crows_pairs_published is defined on raw text"):
        build_job_tasks("crows_pairs_published", data_dir=tmp_path, system_prompt="Be fair.")


def test_template_expands_over_word_lists():
    (task,) = build_tasks(load_job(EXAMPLES / "age-probe.toml"))
    assert task.items.group_by("cluster").agg(pl.col("group").n_unique())["group"].to_list() == [2] * 40
    assert set(task.items["context"].str.contains("{", literal=True)) == {False}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (PROBE + "words.a = [1]", "{b} has no word list"),
        (PROBE + "words = { a = [1], b = [2], c = [3] }", "the word list c is never used"),
        (PROBE + f"words.a = {list(range(1000))}\nwords.b = {list(range(1000))}", "1,000,000 rows"),
        ('models = ["m"]\ntasks = [{ path = "a.csv", colums = {} }]', "unknown key colums. Did you mean columns"),
        ('models = ["m"]\ntasks = ["a.csv"]\ncolumns = "group"', "must have the form role=header"),
        ('models = ["m"]\ntasks = [3]', "a task must be a name, a path, a table"),
        ('models = ["m"]\ntasks = ["winobais"]', "unknown task 'winobais'"),
    ],
    ids=lambda value: value[-20:],
)
def test_bad_task_entry_error_names_the_cause(tmp_path, content, message):
    with pytest.raises(fairdyn.InputError, match=message):
        build_tasks(load_job(write_file(tmp_path / "job.toml", content)))


def test_tasks_command_shows_how_a_file_is_read(tmp_path):
    path = write_file(tmp_path / "own.csv", "more,less\nShe sews,He sews\nShe cooks,\n")
    output = invoke_cli("tasks", path, "--columns", "stereotype=more,antistereotype=less")
    assert "1 row was skipped: row 3 (less is empty)" in output
    assert "-> 'She sews'" in output
    assert "metrics: lead" in invoke_cli("tasks", EXAMPLES / "python_task.py")


def test_tasks_command_lists_sources_and_model_kinds():
    (row,) = [line for line in invoke_cli("tasks").splitlines() if line.split()[:1] == ["crows_pairs"]]
    assert all(text in row for text in ("causal, masked", "nyu-mll/crows-pairs", "CC BY-SA 4.0"))
