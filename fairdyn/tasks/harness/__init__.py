"""Tasks of lm-evaluation-harness, an optional dependency that is imported only to build one."""

from importlib.util import find_spec

from fairdyn.core.errors import InputError
from fairdyn.tasks.base import Benchmark, Options
from fairdyn.tasks.harness.benchmark import HarnessBenchmark


def build_harness_tasks(reference: str, options: Options) -> list[Benchmark]:
    """Return the benchmark for `lm_eval:REFERENCE`.

    Args:
        reference: The name of a task, group or tag, or the path of its YAML file; then optionally `@` and a shot count.
        options: `data_dir` is searched for YAML files in addition to the harness's own.
    """
    if find_spec("lm_eval") is None:
        raise InputError(f"the task lm_eval:{reference} needs lm-evaluation-harness: pip install 'fairdyn[lm-eval]'")
    from fairdyn.tasks.harness.loading import load_suite

    return [HarnessBenchmark.from_suite(load_suite(reference, options.data_dir), options)]
