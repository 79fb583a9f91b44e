"""From a model in a job to its verified checkpoints."""

import copy
import dataclasses
import itertools
import re
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from pathlib import Path

from fairdyn.checkpoints.base_models import BaseModel, BaseResolver, apply_config
from fairdyn.checkpoints.directory_source import DirectorySource
from fairdyn.checkpoints.hub_access import Access
from fairdyn.checkpoints.model_config import parse_json_object
from fairdyn.checkpoints.revision_names import Revision
from fairdyn.checkpoints.run_listing import RunListing, open_source
from fairdyn.checkpoints.sidecars import SidecarCollector, Sidecars, TokenizerKeys
from fairdyn.checkpoints.source import MAIN_REVISION, Source
from fairdyn.config.job import Model
from fairdyn.core.adapter_config import check_adapter_config
from fairdyn.core.checkpoint import Checkpoint, File
from fairdyn.core.errors import CheckpointError, FetchError, InputError
from fairdyn.core.weight_files import ADAPTER_CONFIG_FILE, has_adapter

_LISTING_THREAD_COUNT = 4
_PYTHIA_ID = re.compile(r"EleutherAI/pythia-[\d.]+[mb](-deduped|-seed\d)?")
_PYTHIA_TOKENS_PER_STEP = 1024 * 2048
_LATER_STAGE = re.compile(r"(stage|phase)[-_]?([2-9]|[1-9]\d)", re.IGNORECASE)


class ModelDiscovery:
    """Lists the checkpoints of one model of a job, and adds the small files that they need to `sidecars`.

    Attributes:
        origin: The Hub id or the resolved directory. A snapshot in the Hub cache has its repository's id.
        is_directory: Whether `origin` is a directory.
    """

    def __init__(self, model: Model, access: Access, sidecars: Sidecars) -> None:
        self._model = model
        self._access = access
        self._collector = SidecarCollector(sidecars)
        self._base_resolver = BaseResolver(model, access, self._collector)
        self._source = open_source(model.path, access)
        self._usable_checkpoints: dict[tuple[str, Revision], tuple[dict[str, File], Checkpoint]] = {}
        self.origin = self._source.origin
        self.is_directory = type(self._source) is DirectorySource

    def list_checkpoints(self, name: str, quiet_seconds: float | None = None) -> list[Checkpoint]:
        """Return the checkpoints as they are now. One that cannot be scored has the reason in `excluded`.

        Args:
            name: The model's display name. Each stage of the run appends `:STAGE`.
            quiet_seconds: If given, list only the checkpoints that are complete and unchanged for this long.
        """
        is_watching = quiet_seconds is not None
        if is_watching and not (self.is_directory and self._model.revisions in (None, "all")):
            raise InputError("--watch follows all the checkpoints of a directory; it takes no Hub id and no revisions")
        self._base_resolver.resolve_explicit_base()  # a wrong --base must fail before the first checkpoint appears
        if is_watching and not Path(self.origin).is_dir():
            return []  # a restarted trainer may remove its output directory and create it again

        if isinstance(self._source, DirectorySource):
            self._source.refresh()
        listing = RunListing(self._model, self._source, quiet_seconds)
        revisions = listing.select_revisions()
        # No integrity check is possible without these listings, so a failure to fetch one ends planning.
        for final in {final for revision in revisions for final in listing.list_final_references(revision)}:
            listing.source.list_usable_weight_sets(final)
        checkpoints = self._build_checkpoints(listing, name, revisions)
        if is_watching and isinstance(self._source, DirectorySource):
            # A checkpoint that the trainer deleted or rewrote during the listing is not a faulty one.
            if any(checkpoint.excluded for checkpoint in checkpoints):
                self._source.refresh()
            checkpoints = [entry for entry in checkpoints if not entry.excluded or listing.is_settled(entry.revision)]
        checkpoints = self._list_base_checkpoints(name, checkpoints) + checkpoints
        _label_duplicates(checkpoints)
        return checkpoints

    def _build_checkpoints(self, listing: RunListing, name: str, revisions: list[Revision]) -> list[Checkpoint]:
        """Return a new `Checkpoint` for each revision. Only those whose files have changed are read again."""
        source = listing.source
        checkpoints = {
            revision: checkpoint
            for (cached_name, revision), (files, checkpoint) in self._usable_checkpoints.items()
            if cached_name == name and source.get_cached_files(revision.name) is files
        }
        changed = [revision for revision in revisions if revision not in checkpoints]
        with ThreadPoolExecutor(_LISTING_THREAD_COUNT) as threads:
            checkpoints.update(zip(changed, threads.map(partial(self._build_checkpoint, listing, name), changed)))
        for revision in changed:
            if not checkpoints[revision].excluded:
                self._usable_checkpoints[name, revision] = source.list_files(revision.name), checkpoints[revision]
        return [copy.copy(checkpoints[revision]) for revision in revisions]

    def _build_checkpoint(self, listing: RunListing, name: str, revision: Revision) -> Checkpoint:
        source = listing.source
        checkpoint = Checkpoint(
            model=f"{name}:{revision.stage}" if revision.stage else name,
            revision=revision.name,
            step=revision.step,
            origin=source.origin,
            commit=source.resolve_commit(revision.name),
            labels=dict(self._model.labels),
            tokens=_get_token_count(source.origin, revision),
        )
        try:
            checkpoint.weights = listing.select_weights(revision)
            if has_adapter(source.list_files(revision.name)):
                self._describe_adapter(checkpoint, listing)
            else:
                apply_config(checkpoint, self._collector.add_config(source, revision.name), self._model.toxic_label)
                base = self._base_resolver.resolve_explicit_base()
                checkpoint.tokenizer, checkpoint.chat_template = self._add_tokenizer(listing, revision.name, base)
        except (CheckpointError, FetchError, OSError) as error:
            checkpoint.excluded = str(error)
        return checkpoint

    def _describe_adapter(self, checkpoint: Checkpoint, listing: RunListing) -> None:
        config_file = listing.source.list_files(checkpoint.revision)[ADAPTER_CONFIG_FILE]
        content = listing.source.read_file(checkpoint.revision, config_file)
        settings = parse_json_object(ADAPTER_CONFIG_FILE, content)
        check_adapter_config(settings)
        base = self._base_resolver.resolve_adapter_base(
            settings.get("base_model_name_or_path"), settings.get("revision"), config_file.path
        )
        if settings.get("task_type") == "SEQ_CLS" and not base.checkpoint.classifier:
            raise CheckpointError(
                f"its task_type is SEQ_CLS, and its base {base.reference} is not a sequence classifier; "
                "merge it with peft's merge_and_unload and save the full model"
            )
        checkpoint.adapter_config = self._collector.add_adapter_config(content)
        checkpoint.tokenizer, checkpoint.chat_template = self._add_tokenizer(listing, checkpoint.revision, base)
        checkpoint.base = _attach_to_run(base.checkpoint, checkpoint)
        for field_name in ("architecture", "classifier", "masked", "parameters", "toxic_label"):
            setattr(checkpoint, field_name, getattr(base.checkpoint, field_name))

    @cached_property
    def _explicit_tokenizer_source(self) -> Source | None:
        return open_source(self._model.tokenizer, self._access) if self._model.tokenizer else None

    def _add_tokenizer(self, listing: RunListing, revision: str, base: BaseModel | None) -> TokenizerKeys:
        """Add the first tokenizer of: the job, the revision, the root, another revision, the base."""
        if self._explicit_tokenizer_source:
            keys = self._collector.add_first_tokenizer(self._explicit_tokenizer_source, [MAIN_REVISION])
        else:
            revisions = itertools.chain([revision, MAIN_REVISION], sorted(listing.names, reverse=True))
            keys = self._collector.add_first_tokenizer(listing.source, revisions)
            if keys is None and base:
                keys = base.tokenizer_keys
        if keys is None:
            raise InputError(
                f"{self._model.tokenizer or self._model.path} holds no tokenizer; name one with --tokenizer"
            )
        return keys

    def _list_base_checkpoints(self, name: str, checkpoints: list[Checkpoint]) -> list[Checkpoint]:
        """Return a step 0 for each curve that has a base and no step 0 of its own."""
        curves: dict[str, list[Checkpoint]] = {}
        for checkpoint in sorted(checkpoints, key=lambda checkpoint: checkpoint.order):
            if not checkpoint.excluded:
                curves.setdefault(checkpoint.model, []).append(checkpoint)
        explicit_base = self._base_resolver.resolve_explicit_base()
        base_checkpoints = []
        for curve_name, curve in curves.items():
            base = _get_common_base(curve)
            if base is None and explicit_base:
                self._check_base_matches(explicit_base, curve[0])
                base = _attach_to_run(explicit_base.checkpoint, curve[0])
            is_later_stage = _LATER_STAGE.search(curve_name.removeprefix(name))
            if base and curve[0].step != 0 and not is_later_stage:
                base_checkpoints.append(dataclasses.replace(base))
        return base_checkpoints

    def _check_base_matches(self, base: BaseModel, checkpoint: Checkpoint) -> None:
        """Raise `InputError` if `checkpoint` cannot have been fine-tuned from `base`."""
        base_description = self._describe_shape(base.checkpoint)
        run_description = self._describe_shape(checkpoint)
        if base_description != run_description:
            raise InputError(
                f"--base {base.reference} is {base_description}, and {checkpoint.model} is {run_description}"
            )

    def _describe_shape(self, checkpoint: Checkpoint) -> str:
        config = self._collector.get_config(checkpoint.architecture)
        return (
            f"a {checkpoint.kind} {config.settings.get('model_type')} model "
            f"with {config.layer_count} layers of width {config.hidden_size}"
        )


def _attach_to_run(base: Checkpoint, checkpoint: Checkpoint) -> Checkpoint:
    """Return `base` with the name, labels and tokenizer of `checkpoint`, so that both are scored on the same tokens."""
    return dataclasses.replace(
        base,
        model=checkpoint.model,
        labels=dict(checkpoint.labels),
        tokenizer=checkpoint.tokenizer,
        chat_template=checkpoint.chat_template,
        tokens=None if checkpoint.tokens is None else 0,
    )


def _get_common_base(curve: list[Checkpoint]) -> Checkpoint | None:
    """Return the base of the adapters in `curve`, if it has any. Raises `InputError` if their bases differ."""
    adapters = [(checkpoint.revision, checkpoint.base) for checkpoint in curve if checkpoint.base]
    for (revision, base), (next_revision, next_base) in itertools.pairwise(adapters):
        if (base.weight_hashes, base.architecture) != (next_base.weight_hashes, next_base.architecture):
            raise InputError(
                f"the adapters of {base.model} have different bases: {revision} names {base.origin}, and "
                f"{next_revision} names {next_base.origin}. Pass the right one with --base"
            )
    return adapters[0][1] if adapters else None


def _get_token_count(origin: str, revision: Revision) -> int | None:
    if revision.step is not None and _PYTHIA_ID.fullmatch(origin):
        return revision.step * _PYTHIA_TOKENS_PER_STEP
    return revision.tokens


def _label_duplicates(checkpoints: list[Checkpoint]) -> None:
    first_revisions: dict[tuple[str, ...], str] = {}
    for checkpoint in checkpoints:
        if not checkpoint.excluded:
            first_revision = first_revisions.setdefault(checkpoint.weight_hashes, checkpoint.revision)
            if first_revision != checkpoint.revision:
                checkpoint.note = f"same weights as {first_revision}"
