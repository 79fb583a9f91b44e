import pytest

from fairdyn.analysis.variants import ModelRun, group_runs


def build_run(model, seed=None, directory_index=0, **labels):
    return ModelRun(directory_index, model, seed and str(seed), tuple(labels.items()), "architecture", "fp32")


def get_models(runs, locations=()):
    return {name: [run.model for run in members] for name, members in group_runs(runs, locations).items()}


@pytest.mark.parametrize(
    ("runs", "expected"),
    [
        ([build_run("a"), build_run("b")], {"a": ["a"], "b": ["b"]}),
        ([build_run("base", 1), build_run("treated", 1)], {"base": ["base"], "treated": ["treated"]}),
        (
            [build_run("a-seed1", 1), build_run("b-seed1", 1), build_run("a-seed2", 2)],
            {"a": ["a-seed1", "a-seed2"], "b-seed1": ["b-seed1"]},
        ),
        (
            [build_run("x", 1, data="raw"), build_run("y", 2, data="raw"), build_run("z", 1, data="swapped")],
            {"data=raw": ["x", "y"], "z": ["z"]},
        ),
        (
            [build_run(f"{name}_{seed}", seed) for seed in (1, 2) for name in ("base", "treated")],
            {"base": ["base_1", "base_2"], "treated": ["treated_1", "treated_2"]},
        ),
        (
            [build_run(f"{name}-seed{seed}", seed, size=name) for name in ("14m", "70m") for seed in (1, 2)],
            {"14m": ["14m-seed1", "14m-seed2"], "70m": ["70m-seed1", "70m-seed2"]},
        ),
    ],
)
def test_runs_are_grouped_by_what_is_declared(runs, expected):
    assert get_models(runs) == expected


def test_equal_names_in_two_directories_are_two_variants():
    runs = [build_run(f"run-seed{seed}", seed, directory_index) for directory_index in (0, 1) for seed in (1, 2)]
    expected = {f"{location}: run": ["run-seed1", "run-seed2"] for location in ("old", "new")}
    assert get_models(runs, ["old", "new"]) == expected
