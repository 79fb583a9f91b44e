"""Building a harness task's prompts with lm-evaluation-harness's own code."""

import io
import random
import re
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from difflib import get_close_matches
from functools import partial
from importlib.metadata import version
from itertools import groupby
from operator import attrgetter
from pathlib import Path

import datasets.config
import numpy as np
from lm_eval.api import metrics
from lm_eval.api.task import Task
from lm_eval.tasks import TaskManager

from fairdyn.core.errors import InputError
from fairdyn.core.files import compute_digest
from fairdyn.tasks.harness.aggregations import AGGREGATIONS, BINARY_AGGREGATIONS
from fairdyn.tasks.harness.documents import Document, Response, Suite

# The harness's default seeds, so that few-shot examples and shuffled options are the same as in `lm_eval`.
_PYTHON_SEED = 0
_NUMPY_SEED = _FEWSHOT_SEED = 1234

_REFERENCE = re.compile(r"(?P<source>.*?)(?:@(?P<shots>\d+))?", re.DOTALL)
_ROLLING = "loglikelihood_rolling"
_GENERATION = "generate_until"

# With a document, these determine its values. `dump_config` gives the source of those that are functions.
_SCORING_SETTINGS = ("process_results", "doc_to_text", "doc_to_target", "doc_to_choice")


def load_suite(reference: str, data_dir: Path | None) -> Suite:
    """Return the documents of `SOURCE[@SHOTS]`, where the source is a name or a YAML file."""
    match = _REFERENCE.fullmatch(reference)
    assert match is not None  # the pattern matches any string
    source, shots = match["source"], None if match["shots"] is None else int(match["shots"])
    try:
        # The harness writes one progress bar for each subtask to stderr.
        with _use_harness_seeds(), _disable_download_counts(), redirect_stderr(io.StringIO()):
            name, tasks = _load_tasks(source, data_dir)
            documents = [document for task in tasks for document in _build_documents(task, shots)]
            is_rolling = _check_rolling(name, tasks)
            aggregations, omitted_metrics = _select_aggregations(name, tasks, documents, is_rolling)
    except InputError:
        raise
    except Exception as error:  # a task runs its own templates and Python code
        raise InputError(f"the task lm_eval:{reference} cannot be built: {type(error).__name__}: {error}") from error
    scoring_settings = [str(task.dump_config().get(key)) for task in tasks for key in _SCORING_SETTINGS]
    code_digest = compute_digest(version("lm_eval"), scoring_settings)
    suffix = "" if shots is None else f"@{shots}"
    return Suite(f"lm_eval:{name}{suffix}", documents, is_rolling, aggregations, omitted_metrics, code_digest)


@contextmanager
def _use_harness_seeds() -> Iterator[None]:
    """Seed the global generators, and restore them afterwards: a callback shares them with its Trainer."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    random.seed(_PYTHON_SEED)
    np.random.seed(_NUMPY_SEED)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def _disable_download_counts() -> Iterator[None]:
    """Stop `datasets` from reporting each load to its server, which it does for local files too."""
    was_enabled, datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = datasets.config.HF_UPDATE_DOWNLOAD_COUNTS, False
    try:
        yield
    finally:
        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = was_enabled


def _load_tasks(source: str, data_dir: Path | None) -> tuple[str, list[Task]]:
    """Return the name of the task, group or tag, and its tasks."""
    path = Path(source).expanduser().resolve() if source.endswith(".yaml") else None
    if path and not path.is_file():
        raise InputError(f"the task file {source} does not exist")
    include_path = path.parent if path else data_dir
    # Indexing the harness's own thousands of files takes seconds, so they are read only if a name is not local.
    for include_defaults in (False, True):
        manager = TaskManager(include_path=include_path, include_defaults=include_defaults)
        names = [name for name, entry in manager.task_index.items() if path and entry.yaml_path == path]
        name = names[0] if names else source
        members = list(_expand_name(manager, name))
        if all(member in manager.task_index for member in members):
            break
    if name not in manager.task_index and not path:
        similar_names = get_close_matches(name, manager.all_tasks, n=3)
        hint = f"did you mean {', '.join(similar_names)}?" if similar_names else "`lm_eval ls tasks` lists them"
        raise InputError(f"lm-evaluation-harness has no task {name!r}; {hint}")
    for member in members:  # before any data set is downloaded
        if entry := manager.task_index.get(member):
            _check_output_type(member, (entry.cfg or {}).get("output_type"))
    loaded = manager.load([name if name in manager.task_index else str(path)])
    return name if names or not path else path.stem, list(loaded["tasks"].values())


def _expand_name(manager: TaskManager, name: str) -> Iterator[str]:
    """Yield `name`, and recursively the names that it includes if it is a group or a tag."""
    yield name
    entry = manager.task_index.get(name)
    if entry is None:
        return
    members = sorted(entry.tags) if name in manager.all_tags else (entry.cfg or {}).get("task")
    for member in members if isinstance(members, list) else ():
        member_name = member.get("group", member.get("task")) if isinstance(member, dict) else member
        if isinstance(member_name, str) and member_name != name:
            yield from _expand_name(manager, member_name)


def _check_output_type(name: str, output_type: str | None) -> None:
    if output_type == _GENERATION:
        raise InputError(
            f"lm_eval:{name} is a generation task (output_type {_GENERATION}); fairdyn scores log-likelihood tasks only"
        )


def _check_rolling(name: str, tasks: list[Task]) -> bool:
    """Return whether the tasks score whole documents. Either all or none must."""
    rolling_count = sum(task.OUTPUT_TYPE == _ROLLING for task in tasks)
    if 0 < rolling_count < len(tasks):
        raise InputError(f"lm_eval:{name} mixes {_ROLLING} with other output types; name its tasks one by one")
    return rolling_count > 0


def _build_documents(task: Task, shots: int | None) -> Iterator[Document]:
    name = task.task_name
    _check_output_type(name, task.OUTPUT_TYPE)
    configured_shots = task.get_config("num_fewshot")
    if shots and configured_shots == 0:
        raise InputError(f"lm_eval:{name} fixes num_fewshot at 0, so @{shots} cannot be applied")
    task.set_config(key="num_fewshot", value=(configured_shots or 0) if shots is None else shots)
    task.set_fewshot_seed(seed=_FEWSHOT_SEED)
    task.build_all_requests()
    for _, group in groupby(task.instances, attrgetter("doc_id")):
        instances = list(group)
        contexts, continuations = [], []
        for instance in instances:
            _check_output_type(name, instance.request_type)
            arguments = ("", *instance.args) if instance.request_type == _ROLLING else instance.args
            if len(arguments) != 2:
                raise InputError(f"lm_eval:{name} has images or audio; fairdyn scores text only")
            # The harness scores all of a context's trailing whitespace; fairdyn's encoder would move only spaces.
            context = arguments[0].rstrip()
            contexts.append(context)
            continuations.append(arguments[0].removeprefix(context) + arguments[1])
        content = instances[0].doc
        process_results = partial(task.process_results, content)
        yield Document(name, compute_digest(repr(content))[:16], contexts, continuations, process_results)


def _build_probe_responses(document: Document, is_rolling: bool) -> list[Response]:
    logprobs = [-1.0 - index for index in range(len(document.contexts))]
    return [logprob if is_rolling else (logprob, False) for logprob in logprobs]


def _select_aggregations(
    name: str, tasks: list[Task], documents: list[Document], is_rolling: bool
) -> tuple[dict[str, str], list[str]]:
    """Return the aggregation of each metric that can be resampled, and the names of the other metrics."""
    is_binary = all(len(document.contexts) == 2 for document in documents)
    known = {getattr(metrics, key): key for key in AGGREGATIONS if is_binary or key not in BINARY_AGGREGATIONS}
    samples = {document.subtask: document for document in documents}
    by_task = []
    for task in tasks:
        sample = samples[task.task_name]
        values = sample.process_results(_build_probe_responses(sample, is_rolling))
        by_task.append(
            {metric: known.get(function) for metric, function in task.aggregation().items() if metric in values}
        )
    shared = {
        metric: key for metric, key in by_task[0].items() if key and all(other.get(metric) == key for other in by_task)
    }
    omitted = sorted(set().union(*by_task) - shared.keys())
    if not shared:
        raise InputError(
            f"lm_eval:{name} has no metric that all its tasks aggregate by one of {', '.join(AGGREGATIONS)}; "
            f"its metrics are {', '.join(omitted)}"
        )
    return shared, omitted
