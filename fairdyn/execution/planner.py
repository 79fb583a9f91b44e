"""Everything that can be known, and every input error that can be found, before a sweep loads a model."""

import logging
from collections.abc import Container, Sequence

from fairdyn.checkpoints.hub_access import Access
from fairdyn.checkpoints.sidecars import Sidecars
from fairdyn.config.job import Job
from fairdyn.core.checkpoint import Checkpoint
from fairdyn.core.errors import InputError
from fairdyn.core.precision import resolve_precision
from fairdyn.core.work import Unit
from fairdyn.execution.model_listing import ModelLister, list_path_suffixes
from fairdyn.execution.task_plan import TaskPlan
from fairdyn.execution.units import find_missing_units, list_units
from fairdyn.storage.continuation import Listing
from fairdyn.storage.history import replay_runs
from fairdyn.storage.store import Store

logger = logging.getLogger(__name__)


class Plan(TaskPlan):
    """The tasks and checkpoints of `job`, set against what its results directory holds. It writes nothing.

    Attributes:
        store: The results directory, which may not exist yet. None if the job has no `out`.
        earlier_runs: The invocations that it holds.
        listers: One for each model of the job.
        training_runs: The stored training runs, and those that `assign_checkpoints` has added.
    """

    def __init__(self, job: Job) -> None:
        self.store = Store(job.out) if job.out else None
        self.earlier_runs = self.store.read_runs() if self.store and self.store.exists() else []
        super().__init__(job)
        self.access = Access()
        self.sidecars: Sidecars = {}
        self._checked_tokenizers: set[str] = set()
        self.listers = [ModelLister(model, self.access, self.sidecars) for model in job.models]
        _choose_default_names(self.listers)
        stored_units = self.store.list_units() if self.store and self.earlier_runs else set()
        self.training_runs = replay_runs(self.earlier_runs, stored_units).training_runs

    def list_checkpoints(self) -> list[Checkpoint]:
        """Return the job's checkpoints as they are now, each assigned to a training run."""
        listings = [listing for lister in self.listers for listing in lister.build_listings(lister.discover())]
        return self.assign_checkpoints(listings)

    def assign_checkpoints(self, listings: Sequence[Listing]) -> list[Checkpoint]:
        """Return the checkpoints of `listings` with their training runs, having checked that they can take the job."""
        message_count = len(self.training_runs.messages)
        distinct: dict[tuple[str, str, str], Checkpoint] = {}
        for listing in listings:
            for checkpoint in self.training_runs.assign_saved(listing):
                distinct[checkpoint.model, checkpoint.revision, checkpoint.key] = checkpoint
        usable = [checkpoint for checkpoint in distinct.values() if not checkpoint.excluded]
        self.check_model_kinds({checkpoint.model: checkpoint.kind for checkpoint in usable})
        for checkpoint in usable:
            self.check_chat_template(f"{checkpoint.model} {checkpoint.revision}", checkpoint.chat_template is not None)
        for tokenizer in {checkpoint.tokenizer for checkpoint in usable} - self._checked_tokenizers:
            self._interventions.check_tokenizer(self.sidecars[tokenizer])
            self._checked_tokenizers.add(tokenizer)
        for message in self.training_runs.messages[message_count:]:
            logger.warning(message)
        return list(distinct.values())

    def get_known_precision(self) -> str | None:
        """Return the precision, or None if it depends on the hardware. A resumed sweep keeps the one it began with."""
        requested = self.job.precision
        if resolve_precision(requested, gpu=True) == resolve_precision(requested, gpu=False):
            return resolve_precision(requested, gpu=False)
        for run in reversed(self.earlier_runs):
            if run.job["precision"] == requested:
                return run.precision
        device = self.job.cluster.device
        return None if device == "auto" else resolve_precision(requested, gpu=device == "cuda")

    def find_missing_units(
        self, checkpoints: Sequence[Checkpoint], precision: str, skipped: Container[str] = ()
    ) -> list[tuple[Checkpoint, list[Unit]]]:
        """Return each checkpoint with its units that are absent or damaged, and whose key is not in `skipped`."""
        specs = self.build_specs(precision)
        keys = {unit.key for checkpoint in checkpoints for unit in list_units(checkpoint, self.tasks, specs)}
        satisfied = {key for key in keys if key in skipped}
        if self.store:
            satisfied |= self.store.filter_intact_units(keys, verify_checksums=True)
        return find_missing_units(checkpoints, self.tasks, specs, satisfied)

    def get_payload(self, key: str) -> object:
        """Return the requests, sidecar files or fit data of a key from `list_payload_keys`."""
        return self.sidecars[key] if key in self.sidecars else super().get_payload(key)

    def list_payload_keys(self, checkpoint: Checkpoint, units: Sequence[Unit]) -> list[str]:
        """Return the keys of all payloads that an evaluator may ask for while it scores `units`."""
        keys: list[str | None] = [unit.requests_key for unit in units]
        keys += [unit.spec.intervention.fit_key for unit in units if unit.spec.intervention]
        for part in filter(None, (checkpoint, checkpoint.base)):
            keys += [part.architecture, part.tokenizer, part.chat_template, part.adapter_config]
        return list(dict.fromkeys(filter(None, keys)))


def _choose_default_names(listers: Sequence[ModelLister]) -> None:
    """Name a directory by its last parts, omitting any name that another model of the job has a claim to."""
    origins_by_name: dict[str, str] = {}
    for lister in listers:
        name = lister.model.name
        if name and origins_by_name.setdefault(name, lister.origin) != lister.origin:
            raise InputError(f"{origins_by_name[name]} and {lister.origin} have the same name, {name!r}")
    suffixes = {lister.origin: list_path_suffixes(lister.origin) for lister in listers if lister.is_directory}
    for lister in (lister for lister in listers if lister.is_directory):
        claimed = {name for origin, names in suffixes.items() if origin != lister.origin for name in names}
        claimed |= origins_by_name.keys()
        lister.default_names = [name for name in suffixes[lister.origin] if name not in claimed] or [lister.origin]
