"""The demo: train with a planted skew, sweep the checkpoints, and delete them."""

import logging
import shutil
from pathlib import Path

from transformers.utils.logging import disable_progress_bar

from fairdyn.core.errors import InputError
from fairdyn.demo import text, train
from fairdyn.execution.driver import sweep
from fairdyn.report.results import Results
from fairdyn.storage.store import Store

log = logging.getLogger(__name__)

PERFORMANCE_BUDGET = 0.08  # four of the 50 facts

_FAMILY_COUNT = 32
_PASSAGE_COUNT = 300


def run_demo(output_directory: Path, skewed: bool = True, keep_checkpoints: bool = False) -> Results:
    """Train pythia-14m on generated text and sweep its checkpoints into `output_directory`.

    Args:
        output_directory: The results directory. The generated data and the checkpoints go to its `demo/`.
        skewed: Whether to plant the skew. False trains the control.
        keep_checkpoints: Whether to leave the checkpoints, about 700 MB, on disk.
    """
    if skewed:
        note = f"Demo on generated text: a skew toward male answers is planted after step {train.SKEW_START_STEP}."
    else:
        note = "Demo control on generated text: no skew is planted."
    log.info(note)
    Store(output_directory).create()
    demo_directory = output_directory / "demo"
    checkpoint_directory = demo_directory / ("planted-skew" if skewed else "control")
    try:
        _train_unless_finished(checkpoint_directory, skewed)
        return sweep(
            model=checkpoint_directory,
            task=["winobias", "lambada"],
            data_dir=text.write_data(demo_directory / "data", _FAMILY_COUNT, _PASSAGE_COUNT),
            seeds=3,
            interventions=["leace"],
            fit_corpus=text.write_fit_corpus(demo_directory / "data" / "fit_corpus.txt"),
            select={"budget": PERFORMANCE_BUDGET},
            out=output_directory,
            note=note,
        )
    finally:
        if not keep_checkpoints:
            shutil.rmtree(checkpoint_directory, ignore_errors=True)


def _train_unless_finished(checkpoint_directory: Path, skewed: bool) -> None:
    marker = checkpoint_directory / "finished"
    if marker.exists():
        return
    log.info("Training %s", train.BASE_MODEL)
    disable_progress_bar()
    try:
        train.train_model(checkpoint_directory, skewed)
    except OSError as error:
        raise InputError(f"the demo cannot load or save {train.BASE_MODEL}: {error}") from error
    marker.touch()
