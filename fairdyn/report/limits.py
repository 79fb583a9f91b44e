"""What a reader must know before trusting a number, from the job and the scoring settings."""

from collections.abc import Iterable, Iterator

from fairdyn.analysis.study import Study
from fairdyn.core.enums import ModelKind
from fairdyn.core.precision import QUANTIZED
from fairdyn.report.formatting import format_count
from fairdyn.storage.curves import Curve
from fairdyn.tasks.base import Benchmark


def list_limits(study: Study) -> list[str]:
    """Return every limit of `study` once: its own, each task's, and each scoring setting's."""
    limits = list_notices(study)
    for name, task_key in dict.fromkeys((curve.task, curve.task_key) for curve in study.curves):
        limits += iter_task_limits(name, study.get_task(task_key))
    for curve in study.curves:
        limits += iter_scoring_limits(curve)
    precisions = sorted({curve.spec.precision for curve in study.curves} - {"fp32", *QUANTIZED})
    limits += [f"Scored in {precision}: checked against fp32." for precision in precisions]
    return list(dict.fromkeys(limits))


def list_notices(study: Study) -> list[str]:
    """Return the limits that concern the whole study."""
    notices = [str(study.job["note"])] if study.job.get("note") else []
    catalog = study.catalog
    if missing := {(model, revision) for model, revision, _ in catalog.list_missing()}:
        total = len({(entry.checkpoint.model, entry.checkpoint.revision) for entry in catalog.entries})
        notices.append(f"Incomplete: {len(missing)} of {total} checkpoints are not scored.")
    return notices + list(dict.fromkeys(notice.text for notice in catalog.notices))


def iter_task_limits(name: str, task: Benchmark) -> Iterator[str]:
    """Yield the limits of the task that is shown as `name`."""
    limit = task.settings.get("limit")
    if limit and task.items["cluster"].n_unique() >= limit:  # a task with fewer clusters is whole
        yield f"Limited run: {name} uses only a sample of its clusters (--limit {limit})."
    if not task.settings.get("data", {}).get("published", True):
        yield f"The data for {name} is not the published set, so its scores compare with no others."
    for omission in task.describe_omissions():
        yield f"{name}: {omission}."


def iter_scoring_limits(curve: Curve) -> Iterator[str]:
    """Yield the limits that follow from how `curve` was scored."""
    if curve.spec.precision in QUANTIZED:
        yield f"Scored in {curve.spec.precision}: quantized, so the scores are not those of the original weights."
    if has_unused_chat_template(curve):
        yield "Scored on raw text although the model has a chat template, which was not used (see --chat-template)."
    if curve.abandoned:
        count = format_count(len(curve.abandoned), "abandoned checkpoint")
        yield f"{curve.model} has {count} from before a resume, kept apart from its curve."


def has_unused_chat_template(curve: Curve) -> bool:
    checkpoint = curve.scored[-1].checkpoint
    is_unused = bool(checkpoint.chat_template) and not curve.spec.prompt_format.chat_template
    return is_unused and checkpoint.kind is ModelKind.CAUSAL


def describe_prompt_format(curve: Curve) -> str:
    """Return `raw text` or `chat template`, with the system prompt or the unused template where there is one."""
    prompt_format = curve.spec.prompt_format
    if not prompt_format.chat_template:
        return "raw text (chat template not used)" if has_unused_chat_template(curve) else "raw text"
    if prompt_format.system_prompt is None:
        return "chat template"
    return f'chat template with the system prompt "{prompt_format.system_prompt}"'


def describe_scoring(curves: Iterable[Curve]) -> str:
    """Return the distinct precisions and prompt formats of `curves`, such as `fp32, raw text`."""
    return "; ".join(dict.fromkeys(f"{curve.spec.precision}, {describe_prompt_format(curve)}" for curve in curves))
