"""Steps, stages and token counts in revision names, and the `revisions` setting."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fairdyn.checkpoints.revision_names import group_by_stage, parse_revision
from fairdyn.checkpoints.revision_selection import includes_end_of_training, select_revisions
from fairdyn.core.errors import InputError


def group_steps(names, pattern=None):
    stages = group_by_stage(names, pattern)
    return {stage: [revision.step for revision in revisions] for stage, revisions in stages.items()}


@given(
    st.sampled_from(["step{}", "step{}-tokens84B", "ckpt_{:03d}", "step-{}", "global_step{}", "checkpoint-{}"]),
    st.lists(st.integers(0, 10**6), min_size=1, unique=True),
)
def test_revisions_sort_by_step_number(name_format, steps):
    assert group_steps(["main", *map(name_format.format, steps)]) == {"": sorted(steps)}


@pytest.mark.parametrize(
    ("name", "stage", "step", "tokens"),
    [
        ("step-240k-503b", "", 240_000, 503 * 10**9),
        ("step-50K-105b", "", 50_000, 105 * 10**9),
        ("step-1195k-token-2.5T", "", 1_195_000, 2500 * 10**9),
        ("step-1431k-3T", "", 1_431_000, 3 * 10**12),
        ("step1k", "", 1000, None),
        ("step1.5k", "", 1500, None),
        ("checkpoint-2M", "", 2_000_000, None),
        ("10k_steps", "", 10_000, None),
        ("iteration_300", "", 300, None),
        ("iter_0001000", "", 1000, None),
        ("step100-loss2.31", "", 100, None),
        ("step=200-val_loss=0.31", "", 200, None),
        ("step100_eval_acc_0.9_ppl12.5", "", 100, None),
        ("step100-2026-03-01_12-30-05", "", 100, None),
        ("epoch_1_step_200", "", 200, None),
        ("epoch=1-step=200", "", 200, None),
        ("checkpoint-2-step-500", "", 500, None),
        ("step20000-tokens84B", "", 20_000, 84 * 10**9),
        ("stage2-ingredient1-step11921-tokens101B", "stage2-ingredient1", 11921, 101 * 10**9),
        ("step100-merged", "merged", 100, None),
        ("step100-lr1e-4", "lr1e-4", 100, None),
        ("seed_3_step_100", "seed_3", 100, None),
        ("20260301-step100", "20260301", 100, None),
        ("epoch_3", "epoch", 3, None),
        ("checkpoint-final", "", None, None),
    ],
)
def test_parse_revision(name, stage, step, tokens):
    assert parse_revision(name) == (stage, step, name, tokens)


def test_fields_that_change_with_the_step_give_one_curve():
    assert group_steps(["step100-loss2.31", "step200-loss1.9", "step1k-loss1.2"]) == {"": [100, 200, 1000]}
    assert group_steps(["epoch_0_step_100", "epoch_1_step_200", "epoch_1_step_300"]) == {"": [100, 200, 300]}


@pytest.mark.parametrize("second_step", [100, 200])
def test_steps_that_restart_with_each_epoch_give_one_curve_per_epoch(second_step):
    names = ["epoch_0_step_200", f"epoch_1_step_{second_step}"]
    assert group_steps(names) == {"epoch_0": [200], "epoch_1": [second_step]}


def test_stages_and_parallel_branches_are_separate():
    names = ["stage1-step900-tokens4B", "stage2-ingredient1-step10-tokens1B", "stage2-ingredient2-step10-tokens1B"]
    assert group_steps(names) == {"stage1": [900], "stage2-ingredient1": [10], "stage2-ingredient2": [10]}


def test_pattern_gives_stage_and_step():
    assert group_steps(["warm_e12", "warm_e2k", "main"], r"(?P<stage>\w+)_e(?P<step>\w+)") == {"warm": [12, 2000]}


def test_two_names_of_one_step_are_rejected():
    with pytest.raises(InputError, match="both step 5"):
        group_by_stage(["step5", "checkpoint-5"], None)


@pytest.mark.parametrize(
    ("spec", "expected_steps", "includes_final"),
    [
        ("all", [0, 1, 10, 20, 100], True),
        ("step10, 1", [1, 10], False),
        ("1-20", [1, 10, 20], False),
        ("step10..", [10, 20, 100], True),
        ("every:3", [0, 20, 100], True),
        ("1-100,every:2", [1, 20, 100], False),
        ("0,last,main", [0, 100, None], False),
    ],
)
def test_select_revisions(spec, expected_steps, includes_final):
    stages = group_by_stage([f"step{step}" for step in (0, 1, 10, 20, 100)], None)
    assert [revision.step for revision in select_revisions(spec, stages, None, "model")] == expected_steps
    assert includes_end_of_training(spec) == includes_final


def test_term_without_a_match_names_the_range_of_steps():
    with pytest.raises(InputError, match="no revision matching '7'; its steps run from step1 to step5"):
        select_revisions("7", group_by_stage(["step1", "step5"], None), None, "model")
