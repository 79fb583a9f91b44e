"""What a job asks of every checkpoint: tasks, prompt format and interventions. Shared by sweeps and the callback."""

from collections.abc import Mapping

from fairdyn.analysis.selection_rule import check_rule
from fairdyn.config.job import Job
from fairdyn.core.enums import ModelKind
from fairdyn.core.errors import InputError
from fairdyn.core.scoring_spec import ScoringSpec
from fairdyn.core.work import Unit
from fairdyn.debiasing.planning import check_model_kind, get_required_tasks, plan_interventions
from fairdyn.execution.task_building import build_tasks
from fairdyn.execution.units import find_task, format_requests_key
from fairdyn.tasks.base import Benchmark
from fairdyn.tasks.compatibility import check_model_kinds


class TaskPlan:
    """The tasks and interventions of `job`, validated without any model.

    Attributes:
        tasks: The job's tasks, followed by those that its interventions require.
    """

    def __init__(self, job: Job) -> None:
        self.job = job
        self._requested_tasks = build_tasks(job)
        self.tasks = [*self._requested_tasks, *self._build_required_tasks()]
        check_rule(job.select, self.tasks)
        self._interventions = plan_interventions(job, self.tasks)
        self._requests = {
            format_requests_key(task.key, kind): (task, kind) for task in self.tasks for kind in task.supported_kinds
        }

    def build_specs(self, precision: str) -> list[ScoringSpec]:
        """Return the spec without an intervention, and then one for each intervention."""
        interventions = (None, *self._interventions.specs)
        return [ScoringSpec(precision, self.job.prompt_format, intervention) for intervention in interventions]

    def get_task(self, unit: Unit) -> Benchmark:
        return find_task(unit, self.tasks)

    def get_payload(self, key: str) -> object:
        """Return the requests of a `Unit.requests_key`, or the fit data of an `InterventionSpec.fit_key`."""
        if key in self._requests:
            task, kind = self._requests[key]
            return task.build_requests(kind)
        return self._interventions.fit_data[key]

    def check_model_kinds(self, kinds_by_model: Mapping[str, ModelKind]) -> None:
        """Raise `InputError` if a model cannot take the job's tasks, prompt format or interventions."""
        if not kinds_by_model:
            return
        check_model_kinds(kinds_by_model, self._requested_tasks)
        for model, kind in kinds_by_model.items():
            if self.job.prompt_format.chat_template and kind is not ModelKind.CAUSAL:
                raise InputError(f"a chat template needs a causal language model, and {model} is a {kind} model")
            for intervention in self._interventions.specs:
                check_model_kind(intervention, kind, model)

    def check_chat_template(self, description: str, has_template: bool) -> None:
        """Raise `InputError` if the job asks for a chat template that the model in `description` lacks."""
        if self.job.prompt_format.chat_template and not has_template:
            raise InputError(
                f"the tokenizer of {description} has no chat template; name one that has with --tokenizer, "
                "or drop --chat-template and --system-prompt"
            )

    def _build_required_tasks(self) -> list[Benchmark]:
        requested_names = {task.name for task in self._requested_tasks}
        names = [name for name in get_required_tasks(self.job) if name not in requested_names]
        if not names:
            return []
        return build_tasks(self.job.model_copy(update={"tasks": names, "probes": [], "templates": [], "columns": {}}))
