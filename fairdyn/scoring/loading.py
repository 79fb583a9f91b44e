"""Loading a scorer's config and tokenizer."""

from pathlib import Path

from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase

from fairdyn.core.errors import InputError

# Settings that cannot change the logits of given tokens.
_BOOKKEEPING_SETTINGS = {
    "_name_or_path",
    "architectures",
    "bos_token_id",
    "dtype",
    "eos_token_id",
    "transformers_version",
    "use_cache",
}


def load_config(source: str | Path) -> PreTrainedConfig:
    return AutoConfig.from_pretrained(source, trust_remote_code=False)


def load_tokenizer(source: str | Path) -> PreTrainedTokenizerBase:
    tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    # For a directory without tokenizer files, transformers silently returns an empty tokenizer.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise InputError(f"{source} holds no tokenizer")
    return tokenizer


def find_changed_settings(first: PreTrainedConfig, second: PreTrainedConfig) -> list[str]:
    """Return the names of the settings that differ and that may change a score."""
    first_settings, second_settings = first.to_dict(), second.to_dict()
    names = (first_settings.keys() | second_settings.keys()) - _BOOKKEEPING_SETTINGS
    return sorted(name for name in names if first_settings.get(name) != second_settings.get(name))
