"""The small files that a worker needs besides weights, stored under the digests that a `Checkpoint` holds."""

import hashlib
from collections.abc import Iterable
from typing import NamedTuple

from fairdyn.checkpoints.file_names import CHAT_TEMPLATE_FILE, TOKENIZER_CONFIG_FILE, TOKENIZER_FILES, VOCABULARY_FILES
from fairdyn.checkpoints.model_config import ModelConfig, parse_json_object
from fairdyn.checkpoints.source import Source
from fairdyn.core.errors import CheckpointError
from fairdyn.core.files import compute_digest
from fairdyn.core.weight_files import ADAPTER_CONFIG_FILE, CONFIG_FILE

# File contents by file name, by digest.
type Sidecars = dict[str, dict[str, bytes]]

_ADAPTER_KEYS_WITHOUT_EFFECT = {"base_model_name_or_path", "revision", "inference_mode", "peft_version", "auto_mapping"}
# peft holds these as sets, and saves them in an order that differs between processes.
_UNORDERED_ADAPTER_KEYS = ("target_modules", "exclude_modules")


class TokenizerKeys(NamedTuple):
    tokenizer: str
    chat_template: str | None


def compute_chat_template_key(template: str) -> str:
    """Return the digest of a chat template, which is the same whichever file held it."""
    return compute_digest({"chat_template": template})


class SidecarCollector:
    """Reads config and tokenizer files, adds them to `sidecars` and returns their digests."""

    def __init__(self, sidecars: Sidecars) -> None:
        self._sidecars = sidecars
        self._tokenizer_keys: dict[tuple[tuple[str, str], ...], TokenizerKeys] = {}

    def add_config(self, source: Source, revision: str) -> ModelConfig:
        """Add the config.json of `revision` under its `architecture` digest."""
        files = source.list_files(revision)
        if CONFIG_FILE not in files:
            raise CheckpointError(f"it has no {CONFIG_FILE}")
        content = source.read_file(revision, files[CONFIG_FILE])
        config = ModelConfig(content)
        self._sidecars.setdefault(config.architecture, {CONFIG_FILE: content})
        return config

    def get_config(self, architecture: str) -> ModelConfig:
        """Return a config that `add_config` added."""
        return ModelConfig(self._sidecars[architecture][CONFIG_FILE])

    def add_adapter_config(self, content: bytes) -> str:
        """Add an adapter_config.json under a digest of the settings that can change a score."""
        settings = parse_json_object(ADAPTER_CONFIG_FILE, content)
        effective = {key: value for key, value in settings.items() if key not in _ADAPTER_KEYS_WITHOUT_EFFECT}
        for key in _UNORDERED_ADAPTER_KEYS:
            if isinstance(effective.get(key), list):
                effective[key] = sorted(effective[key])
        digest = compute_digest({"adapter_config": effective})
        self._sidecars.setdefault(digest, {ADAPTER_CONFIG_FILE: content})
        return digest

    def add_first_tokenizer(self, source: Source, revisions: Iterable[str]) -> TokenizerKeys | None:
        """Add the tokenizer and chat template of the first of `revisions` that has a tokenizer."""
        for revision in revisions:
            try:
                files = source.list_files(revision)
            except CheckpointError:
                continue
            if VOCABULARY_FILES & files.keys():
                return self._add_tokenizer(source, revision)
        return None

    def _add_tokenizer(self, source: Source, revision: str) -> TokenizerKeys:
        files = source.list_files(revision)
        names = sorted(files.keys() & {*TOKENIZER_FILES, CHAT_TEMPLATE_FILE})
        listing = tuple((name, files[name].hash) for name in names)
        if listing not in self._tokenizer_keys:
            contents = {name: source.read_file(revision, files[name]) for name in names}
            template_key = self._add_chat_template(contents)
            contents.pop(CHAT_TEMPLATE_FILE, None)
            digest = compute_digest({name: hashlib.sha256(content).hexdigest() for name, content in contents.items()})
            self._sidecars[digest] = contents
            self._tokenizer_keys[listing] = TokenizerKeys(digest, template_key)
        return self._tokenizer_keys[listing]

    def _add_chat_template(self, contents: dict[str, bytes]) -> str | None:
        if not (template := _extract_chat_template(contents)):
            return None
        digest = compute_chat_template_key(template)
        self._sidecars[digest] = {CHAT_TEMPLATE_FILE: template.encode()}
        return digest


def _extract_chat_template(contents: dict[str, bytes]) -> str | None:
    """Return the default template. As in transformers, the template file overrides the tokenizer's config."""
    if CHAT_TEMPLATE_FILE in contents:
        try:
            return contents[CHAT_TEMPLATE_FILE].decode().replace("\r\n", "\n")
        except UnicodeDecodeError as error:
            raise CheckpointError(f"{CHAT_TEMPLATE_FILE} is not UTF-8 text") from error
    settings = parse_json_object(TOKENIZER_CONFIG_FILE, contents.get(TOKENIZER_CONFIG_FILE, b"{}"))
    template = settings.get("chat_template")
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}
    return template.get("default") if isinstance(template, dict) else template
