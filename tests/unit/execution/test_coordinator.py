"""What the coordinator derives from a plan."""

from fairdyn.execution.coordinator import find_succeeded_models
from tests.support.scheduling import build_items


def test_model_has_succeeded_only_if_each_missing_task_is_stored_somewhere():
    items = {name: build_items(count=3, tasks=("old", "new"), model=name) for name in ("fresh", "resumed", "new task")}
    checkpoints = [item.checkpoint for model_items in items.values() for item in model_items]
    missing = [(item.checkpoint, item.units) for item in (*items["fresh"], *items["resumed"][1:])]
    missing += [(item.checkpoint, item.units[1:]) for item in items["new task"]]
    assert find_succeeded_models(checkpoints, missing) == {"resumed"}
