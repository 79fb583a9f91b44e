"""Random histories of one training directory and one results directory."""

import itertools
import re
import shutil
import tempfile
from collections import defaultdict
from pathlib import Path

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from safetensors.numpy import load_file

from fairdyn.storage.catalog import Catalog
from fairdyn.storage.store import Store
from tests.support.training_runs import SimulatedTraining, read_weights_id, sweep, write_task

STEP_INCREMENTS = st.lists(st.sampled_from([2, 3, 5]), min_size=1, max_size=3)


class ResultsDirectoryMachine(RuleBasedStateMachine):
    """Runs without trainer_state.json delete leftovers first. tests/unit/storage/test_leftovers.py covers the rest."""

    @initialize(logging_steps=st.sampled_from([None, 1]))
    def start(self, logging_steps):
        self.root = Path(tempfile.mkdtemp()).resolve()
        self.out = self.root / "results"
        self.tasks = {name: write_task(self.root / f"{name}.csv", subject=name) for name in ("nurse", "cook")}
        self.training = SimulatedTraining(self.root / "parent-0/run", logging_steps)
        self.initial_weights = self.training.weights
        self.weights_by_id = {}
        self.rename_count = 0

    def teardown(self):
        if hasattr(self, "root"):
            shutil.rmtree(self.root)

    def list_steps_on_disk(self):
        return sorted(int(path.name.partition("-")[2]) for path in self.training.directory.glob("checkpoint-*"))

    def advance(self, increments, is_scored_live=False):
        steps = list(itertools.accumulate(increments, initial=self.training.weights.step))[1:]
        self.training.train(*steps, score_steps=steps if is_scored_live else ())
        weights = self.training.weights
        while weights:
            self.weights_by_id[weights.id] = weights
            weights = weights.parent

    @rule(increments=STEP_INCREMENTS, saves_step_0=st.booleans())
    def train(self, increments, saves_step_0):
        if saves_step_0 and self.training.weights.step == 0:
            self.training.train(0)
        self.advance(increments)

    @precondition(lambda self: self.training.logging_steps)
    @rule(increments=STEP_INCREMENTS, task=st.sampled_from(["nurse", "cook"]))
    def train_with_callback(self, increments, task):
        self.training.start_callback(self.tasks[task], self.out)
        self.advance(increments, is_scored_live=True)
        self.expect_scored({weights.id for weights in self.training.live_weights[-len(increments) - 1 :]}, task)

    @precondition(lambda self: self.training.logging_steps and len(self.training.saved) > 1)
    @rule(index=st.integers(0, 5), deletes_later=st.booleans(), increments=STEP_INCREMENTS, callback=st.booleans())
    def crash_and_resume(self, index, deletes_later, increments, callback):
        step = sorted(self.training.saved)[index % len(self.training.saved)]
        if deletes_later:
            self.training.delete(*(later for later in self.list_steps_on_disk() if later > step))
        self.training.resume(step)
        self.train_with_callback(increments, "nurse") if callback else self.advance(increments)

    @precondition(lambda self: self.training.logging_steps and len(self.training.saved) > 1)
    @rule(index=st.integers(0, 5), increment=st.integers(0, 8))
    def resume_with_callback_and_save_nothing(self, index, increment):
        self.training.resume(sorted(self.training.saved)[index % len(self.training.saved)])
        self.training.start_callback(self.tasks["nurse"], self.out)
        self.training.train(score_steps=[self.training.weights.step + increment] if increment else [])
        self.advance([])

    @precondition(lambda self: len(self.training.saved) > 1)
    @rule(keep_count=st.integers(1, 2))
    def rotate(self, keep_count):
        self.training.delete(*sorted(self.training.saved)[:-keep_count])

    @precondition(lambda self: self.training.directory.exists())
    @rule()
    def rename_parent(self):
        self.rename_count += 1
        parent = self.training.directory.parent.rename(self.root / f"parent-{self.rename_count}")
        self.training.directory = parent / "run"

    @rule(has_same_seed=st.booleans(), deletes=st.booleans())
    def retrain(self, has_same_seed, deletes):
        if deletes or not self.training.logging_steps:
            shutil.rmtree(self.training.directory, ignore_errors=True)
        else:  # step 0 has an empty log, which cannot show that it is a leftover
            shutil.rmtree(self.training.directory / "checkpoint-0", ignore_errors=True)
        initial_weights = self.initial_weights if has_same_seed else None
        self.training = SimulatedTraining(self.training.directory, self.training.logging_steps, initial_weights)

    @precondition(lambda self: self.training.saved)
    @rule(
        task=st.sampled_from(["nurse", "cook"]),
        options=st.sampled_from([{}, {}, {}, {"limit": 2}, {"precision": "nf4"}, {"revisions": "last"}]),
    )
    def run_sweep(self, task, options):
        sweep(self.training.directory, self.tasks[task], self.out, **options)
        if "revisions" not in options:
            paths = (self.training.directory / f"checkpoint-{step}/model.safetensors" for step in self.training.saved)
            self.expect_scored({load_file(path)["id"].item() for path in paths}, task)

    def expect_scored(self, weights_ids, task):
        store = Store(self.out)
        entries = [entry for entry in Catalog(store).entries if entry.is_scored and re.match(task, entry.task)]
        assert weights_ids <= {read_weights_id(store, entry) for entry in entries}

    @invariant()
    def check_catalog(self):
        if not self.out.exists():
            return
        store = Store(self.out)
        catalog = Catalog(store)
        assert catalog.list_missing() == []
        assert {entry.unit for entry in catalog.entries} == store.list_units(), "a scored unit is unreachable"
        names = [(curve.model, curve.task, curve.intervention) for curve in catalog.curves]
        assert len(set(names)) == len(names)

        weights_by_model = defaultdict(set)
        for curve in catalog.curves:
            assert len({entry.checkpoint.step for entry in curve.entries}) == len(curve.entries)
            weights_by_model[curve.model] |= {read_weights_id(store, entry) for entry in curve.entries}
        for model, weights_ids in weights_by_model.items():
            trajectory = sorted((self.weights_by_id[key] for key in weights_ids), key=lambda weights: weights.step)
            for earlier, later in itertools.pairwise(trajectory):
                assert later.descends_from(earlier), f"{model} mixes two runs at step {later.step}"


TestResultsDirectory = ResultsDirectoryMachine.TestCase
TestResultsDirectory.settings = settings(max_examples=60, stateful_step_count=20)
