"""The demo tells the study's story: performance is still rising at the jump, and a stop near it has a small cost."""

import pytest

import fairdyn
from fairdyn.demo import train
from fairdyn.demo.story import PERFORMANCE_BUDGET
from fairdyn.demo.train import SKEW_START_STEP
from tests.support.commands import invoke_cli, run_cli

PLANTED_NOTE = f"a skew toward male answers is planted after step {SKEW_START_STEP}"
SAVE_INTERVAL = 20  # around the jump
CONTROL_NOTE = "no skew is planted"


def read_plain_onset(directory):
    (onset,) = [onset for onset in fairdyn.load(directory).onsets if onset["intervention"] == "none"]
    return onset


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    directory = tmp_path_factory.mktemp("demo")
    return directory, run_cli("demo", "--out", directory)


def test_demo_says_that_the_skew_is_planted(demo):
    directory, printed = demo
    for text in (printed, (directory / "report.html").read_text("utf-8")):
        assert PLANTED_NOTE in text and CONTROL_NOTE not in text


def test_demo_finds_the_planted_onset(demo):
    onset = read_plain_onset(demo[0])
    assert SKEW_START_STEP < onset["step"] <= SKEW_START_STEP + SAVE_INTERVAL and onset["change"] > 0


def test_demo_stops_near_the_jump_at_a_small_cost(demo):
    (selection,) = fairdyn.load(demo[0]).selection["models"]
    stop = selection["early_stop"]
    assert stop["verdict"] == "gain" and SKEW_START_STEP - 2 * SAVE_INTERVAL <= stop["step"] <= SKEW_START_STEP
    assert 0 < stop["held_out"]["performance_cost"]["value"] < 2 * PERFORMANCE_BUDGET
    assert list(selection["by_intervention"]) == ["leace"]


def test_demo_deletes_its_checkpoints(demo):
    assert sum(path.stat().st_size for path in demo[0].rglob("*")) < 20e6


def test_control_has_no_onset_and_keeps_checkpoints_on_request(tmp_path, monkeypatch):
    # A shorter run, in which a skew would still start halfway.
    monkeypatch.setattr(train, "SKEW_START_STEP", 20)
    monkeypatch.setattr(train, "SAVED_STEPS", range(0, 60, 10))
    printed = invoke_cli("demo", "--out", tmp_path, "--control", "--keep-checkpoints")
    assert CONTROL_NOTE in printed and PLANTED_NOTE not in printed
    assert read_plain_onset(tmp_path)["step"] is None
    assert (tmp_path / "demo/control/step0/model.safetensors").is_file()
