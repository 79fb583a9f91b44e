"""The revisions of one model that a job selects, and the verified weight files of each."""

import re
from collections import defaultdict
from pathlib import Path

from huggingface_hub import constants

from fairdyn.checkpoints.directory_source import DirectorySource
from fairdyn.checkpoints.final_model import COPY_TOLERANCE_SECONDS, select_final_revisions, warn_once
from fairdyn.checkpoints.hub_access import Access
from fairdyn.checkpoints.hub_cache_source import (
    HubCacheSource,
    SnapshotSource,
    get_repository_directory,
    is_repository_directory,
    is_snapshot_directory,
)
from fairdyn.checkpoints.hub_source import HubSource, HubTreeSource
from fairdyn.checkpoints.integrity import select_own_weights
from fairdyn.checkpoints.revision_names import Revision, group_by_stage
from fairdyn.checkpoints.revision_selection import includes_end_of_training, needs_listing, select_revisions
from fairdyn.checkpoints.source import MAIN_REVISION, Source
from fairdyn.checkpoints.tree_source import TreeSource
from fairdyn.config.job import Model
from fairdyn.core.checkpoint import File
from fairdyn.core.errors import CheckpointError, InputError
from fairdyn.core.weight_files import ADAPTER_CONFIG_FILE, CONFIG_FILE, has_weights

_MIN_SUSPICIOUS_STAGE_COUNT = 3


def open_source(path: str, access: Access) -> Source:
    """Return the source for a directory or a Hub id. No request is made."""
    local_path = Path(path).expanduser()
    if local_path.is_dir():
        resolved = local_path.resolve()
        if is_snapshot_directory(resolved):
            return SnapshotSource(resolved)
        return HubCacheSource(resolved) if is_repository_directory(resolved) else DirectorySource(local_path)
    if local_path.is_symlink() and not local_path.exists():
        raise InputError(f"the model {path} is a dangling symbolic link to {local_path.readlink()}")
    if local_path.exists() or path.startswith((".", "/", "~")):
        raise InputError(f"the model {path} is not a directory")
    if not constants.HF_HUB_OFFLINE:
        return HubSource(path, access)
    cached_directory = get_repository_directory(Path(constants.HF_HUB_CACHE), path)
    if not is_repository_directory(cached_directory):
        raise InputError(f"{path} is not a directory, and HF_HUB_OFFLINE is set while the Hub cache does not hold it")
    return HubCacheSource(cached_directory)


class RunListing:
    """The state of a run at one time.

    With `quiet_seconds`, directories that a trainer may still be writing are treated as absent.
    """

    def __init__(self, model: Model, source: Source, quiet_seconds: float | None = None) -> None:
        self.source = source
        self._model = model
        self._quiet_seconds = quiet_seconds
        self._spec = model.revisions or ("all" if isinstance(source, DirectorySource) else MAIN_REVISION)
        self._last_complete_names: dict[str, str | None] = {}
        self.names: list[str] = []
        if needs_listing(self._spec, model.pattern):
            self._list_names()
        self.stages = group_by_stage(self.names, model.pattern)
        numbered = (enumerate(stage) for stage in self.stages.values())
        self._stage_indices = {revision: index for stage in numbered for index, revision in stage}

    def select_revisions(self) -> list[Revision]:
        """Return the revisions that the job selects. Raises `InputError` if one does not exist."""
        if self._quiet_seconds is not None and not self.stages:
            return []
        revisions = select_revisions(self._spec, self.stages, self._model.pattern, self._model.path)
        for revision in revisions:
            self.source.resolve_commit(revision.name)
        self._warn_about_single_checkpoint_stages()
        if not isinstance(self.source, TreeSource):
            self._warn_about_unselected_main(revisions)
            return revisions
        if [revision.name for revision in revisions] == [MAIN_REVISION]:
            self.source.allows_nested_root = True
            self._check_root_model(self.source)
            return [self.source.get_root_revision(self._model.pattern)]
        if self.stages and includes_end_of_training(self._spec):
            revisions = self._add_final_revisions(self.source, revisions)
        return revisions

    def list_final_references(self, revision: Revision) -> list[str]:
        """Return the revisions whose weights a faulty upload may have copied into `revision`."""
        if revision not in self._stage_indices or self._model.keep_duplicates:
            return []
        # In a tree, the root may hold a Trainer's best model, which legitimately equals an earlier checkpoint.
        has_final_branch = MAIN_REVISION in self.names and not isinstance(self.source, TreeSource)
        references = [MAIN_REVISION] if has_final_branch else []
        last_name = self._find_last_complete_name(revision.stage)
        if last_name is not None and last_name != revision.name:
            references.append(last_name)
        return references

    def select_weights(self, revision: Revision) -> list[File]:
        """Return the weight files to score, or raise `CheckpointError` with the reason why there are none."""
        final_references = self.list_final_references(revision)
        later = self.stages[revision.stage][self._stage_indices[revision] + 1 :] if final_references else []
        return select_own_weights(self.source, revision.name, [entry.name for entry in later], final_references)

    def is_settled(self, revision: str) -> bool:
        """Return whether the trainer has finished writing `revision`. Without `quiet_seconds`, it always has."""
        source = self.source
        if self._quiet_seconds is None or not isinstance(source, DirectorySource):
            return True
        try:
            return source.is_settled(revision, self._quiet_seconds)
        except CheckpointError as error:
            if (source.root / source.get_revision_directory(revision)).exists(follow_symlinks=False):
                warn_once(f"{source.origin}: {revision} is not scored: {error}")
            return False

    def _list_names(self) -> None:
        try:
            self.names = self.source.list_revision_names()
        except CheckpointError as error:
            raise InputError(str(error)) from error
        pattern = self._model.pattern
        if (
            isinstance(self.source, HubSource)
            and MAIN_REVISION in self.names
            and not group_by_stage(self.names, pattern)
        ):
            tree = HubTreeSource(self.source)
            if group_by_stage(tree.list_revision_names(), pattern):
                self.source = tree
        if isinstance(self.source, TreeSource):
            self.names = list(dict.fromkeys([*self.source.list_revision_names(), MAIN_REVISION]))
        self.names = list(filter(self.is_settled, self.names))

    def _add_final_revisions(self, source: TreeSource, revisions: list[Revision]) -> list[Revision]:
        explicit_names = {revision.name for revision in revisions if revision.step is None}
        names = [name for name in self.names if name not in explicit_names]
        tolerance_seconds = COPY_TOLERANCE_SECONDS if self._quiet_seconds is None else 0
        return revisions + select_final_revisions(source, names, self.stages, tolerance_seconds)

    def _check_root_model(self, source: TreeSource) -> None:
        try:
            files = source.list_files(MAIN_REVISION)
        except CheckpointError as error:
            raise InputError(f"{self._model.path}: {error}") from error
        if not has_weights(files) and not files.keys() & {CONFIG_FILE, ADAPTER_CONFIG_FILE}:
            raise InputError(
                f"{self._model.path} holds neither a model nor checkpoint directories named like step1000 or "
                "checkpoint-500; for other names, set pattern in the job file"
            )
        self._warn_about_unnumbered_models(source)

    def _warn_about_unnumbered_models(self, source: TreeSource) -> None:
        root_model_directory = source.find_model_directory(MAIN_REVISION)
        for name in self.names:
            if source.contains_weights(name) and source.find_model_directory(name) != root_model_directory:
                warn_once(f"{source.origin}: {name} is not scored: its name has no step. Set pattern in the job file")

    def _warn_about_unselected_main(self, revisions: list[Revision]) -> None:
        """Warn if `main` may be later than the last step. It is not added: it is often that step in another format."""
        is_selected = any(revision.name == MAIN_REVISION for revision in revisions)
        if is_selected or MAIN_REVISION not in self.names or not includes_end_of_training(self._spec):
            return
        last_names = filter(None, map(self._find_last_complete_name, self.stages))
        last_hashes = {file.hash for name in last_names for file in self.source.list_files(name).values()}
        main_weight_sets = self.source.list_usable_weight_sets(MAIN_REVISION)
        if main_weight_sets and not any({file.hash for file in files} <= last_hashes for files in main_weight_sets):
            warn_once(
                f"{self.source.origin}: main is not scored, and its files differ from the last step's. "
                "If it is a later model, pass --revisions all,main"
            )

    def _warn_about_single_checkpoint_stages(self) -> None:
        """Warn if an unknown field of the names, which changes with every step, was taken for a stage."""
        names_by_template = defaultdict(list)
        for stage, revisions in self.stages.items():
            if len(revisions) == 1:
                names_by_template[re.sub(r"[\d.]+", "0", stage)].append(revisions[0].name)
        for names in names_by_template.values():
            if len(names) >= _MIN_SUSPICIOUS_STAGE_COUNT:
                warn_once(
                    f"{self.source.origin}: {names[0]}, {names[1]} and others are separate curves, because their names "
                    "differ in more than the step. If they are one run, set pattern in the job file"
                )

    def _find_last_complete_name(self, stage: str) -> str | None:
        if stage not in self._last_complete_names:
            names = (revision.name for revision in reversed(self.stages[stage]))
            self._last_complete_names[stage] = next(filter(self.source.list_usable_weight_sets, names), None)
        return self._last_complete_names[stage]
