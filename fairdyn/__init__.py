"""Sweep every checkpoint of a training run and see when a bias appeared."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fairdyn.core.errors import InputError
    from fairdyn.core.metric import Mean, Metric
    from fairdyn.core.requests import MaskedRequest
    from fairdyn.core.scoring_spec import PromptFormat
    from fairdyn.debiasing.augmentation import augment
    from fairdyn.debiasing.swapping import WordSwapper
    from fairdyn.debiasing.trainer import AdversarialTrainer
    from fairdyn.execution.audit import audit_corpus
    from fairdyn.execution.callback import FairdynCallback, StopRule
    from fairdyn.execution.driver import sweep
    from fairdyn.execution.mitigate import mitigate
    from fairdyn.postprocessing.rules import load_rule
    from fairdyn.report.results import Results, compare, load, select
    from fairdyn.scoring.factory import Scorer
    from fairdyn.tasks.custom.python_task import Task

__version__ = "0.2.2"

__all__ = [
    "AdversarialTrainer",
    "FairdynCallback",
    "InputError",
    "MaskedRequest",
    "Mean",
    "Metric",
    "PromptFormat",
    "Results",
    "Scorer",
    "StopRule",
    "Task",
    "WordSwapper",
    "audit_corpus",
    "augment",
    "compare",
    "load",
    "load_rule",
    "mitigate",
    "select",
    "sweep",
]

# Imported on first use, so that `import fairdyn` loads neither torch nor Ray nor Polars.
_MODULE_BY_NAME = {
    "InputError": "core.errors",
    "Mean": "core.metric",
    "Metric": "core.metric",
    "MaskedRequest": "core.requests",
    "PromptFormat": "core.scoring_spec",
    "augment": "debiasing.augmentation",
    "WordSwapper": "debiasing.swapping",
    "AdversarialTrainer": "debiasing.trainer",
    "audit_corpus": "execution.audit",
    "FairdynCallback": "execution.callback",
    "StopRule": "execution.callback",
    "sweep": "execution.driver",
    "mitigate": "execution.mitigate",
    "load_rule": "postprocessing.rules",
    "Results": "report.results",
    "compare": "report.results",
    "load": "report.results",
    "select": "report.results",
    "Scorer": "scoring.factory",
    "Task": "tasks.custom.python_task",
}


def __getattr__(name: str) -> object:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'fairdyn' has no attribute {name!r}")
    return getattr(importlib.import_module(f"fairdyn.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
