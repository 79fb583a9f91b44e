import re

import pytest

from fairdyn import InputError
from fairdyn.config.job import load_job


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('models = ["m"]\ntasks = ["lambada"]\nlimt = 3', "unknown key limt. Did you mean limit?"),
        ('models = ["m"]\ntasks = ["lambada"]\n[select]\nbudjet = 1', "unknown key select.budjet"),
        ('models = ["m"]\ntasks = ["lambada"]\n[select]\nlimit = 1', "belongs in another table"),
        ('models = ["m"]\ntasks = ["lambada"]\nseeds = 0', "seeds"),
        ('models = ["m"]\ntasks = ["lambada"]\nout = ', "not valid TOML"),
        ('tasks = ["lambada"]', "models is missing"),
        ('models = ["m"]', "no task"),
        ('models = ["a", "b"]\ntasks = ["lambada"]\nname = "run"', "names one model, and the job has 2"),
        ('tasks = ["x"]\n[[models]]\npath = "m"\npattern = "it(\\\\d+)"', "needs a group called step"),
    ],
)
def test_invalid_job_file_names_the_key(tmp_path, content, message):
    (tmp_path / "job.toml").write_text(content)
    with pytest.raises(InputError, match=re.escape(message)):
        load_job(tmp_path / "job.toml")


def test_flags_override_the_file_and_its_paths_resolve_beside_it(tmp_path):
    for name in ("run", "base", "probe.csv", "corpus.txt"):
        (tmp_path / name).touch()
    (tmp_path / "job.toml").write_text(
        '\ufeffmodels = ["run"]\ntasks = ["probe.csv", "lambada"]\nlimit = 5\nbase = "base"\n'
        'fit_corpus = "corpus.txt"\n'
        "revisions = [1, 2]\n[select]\nbudget = 0.1",
        newline="\r\n",
    )
    job = load_job(tmp_path / "job.toml", limit=7, select={"rule": "earliest"}, seeds=None)
    assert (job.limit, job.seeds, job.select.budget, job.select.rule) == (7, 5, 0.1, "earliest")
    paths = [job.models[0].path, job.models[0].base, job.tasks[0], job.fit_corpus]
    assert paths == [str(tmp_path / name) for name in ("run", "base", "probe.csv", "corpus.txt")]
    assert (job.tasks[1], job.models[0].revisions) == ("lambada", "1,2")
    (model,) = load_job(tmp_path / "job.toml", models=["run"], base="base", revisions="last").models
    assert (model.path, model.base, model.revisions) == ("run", "base", "last")
