"""Which files of a model directory hold its weights."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Collection

from fairdyn.core.errors import CheckpointError

CONFIG_FILE = "config.json"
ADAPTER_CONFIG_FILE = "adapter_config.json"
PREFERRED_WEIGHT_FILE = "model.safetensors"
ADAPTER_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")

# By suffix, in order of preference.
_SINGLE_FILES = {".safetensors": PREFERRED_WEIGHT_FILE, ".bin": "pytorch_model.bin"}
_INDEX_FILES = {suffix: f"{name}.index.json" for suffix, name in _SINGLE_FILES.items()}
INDEX_FILES = tuple(_INDEX_FILES.values())

_SHARD_NAME = re.compile(r"(?P<prefix>(?:pytorch_)?model\S*?)[-_]\d+-of-(?P<count>\d+)\.(?:safetensors|bin)")


def is_weight_file(name: str) -> bool:
    """Return whether `name` is a standard name of a weight file or shard. An index may list other names."""
    return name in _SINGLE_FILES.values() or name in ADAPTER_WEIGHT_FILES or bool(_SHARD_NAME.fullmatch(name))


def has_weights(file_names: Collection[str]) -> bool:
    """Return whether `file_names` include weights or a shard index, complete or not."""
    return any(is_weight_file(name) or name in INDEX_FILES for name in file_names)


def has_adapter(file_names: Collection[str]) -> bool:
    """Return whether `file_names` include the config and the weights of a PEFT adapter."""
    return ADAPTER_CONFIG_FILE in file_names and any(name in file_names for name in ADAPTER_WEIGHT_FILES)


def parse_shard_index(index_name: str, content: bytes) -> list[str]:
    """Return the sorted names of the shards that an index file lists."""
    try:
        shard_names = sorted({str(name) for name in json.loads(content)["weight_map"].values()})
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise CheckpointError(f"{index_name} is not a JSON object with a weight_map") from error
    if not shard_names:
        raise CheckpointError(f"the weight_map of {index_name} is empty")
    return shard_names


def find_adapter_weight_sets(file_names: Collection[str]) -> list[list[str]]:
    """Return each adapter weight file among `file_names` as a set of one, safetensors first."""
    weight_sets = [[name] for name in ADAPTER_WEIGHT_FILES if name in file_names]
    if not weight_sets:
        raise CheckpointError(f"it holds no adapter weights ({' or '.join(ADAPTER_WEIGHT_FILES)})")
    return weight_sets


def find_weight_sets(
    file_names: Collection[str],
    read_file: Callable[[str], bytes],
    get_modified_ns: Callable[[str], int] = lambda name: 0,
) -> list[list[str]]:
    """Return every complete set of a full model's weight files, in order of preference.

    Safetensors precede `.bin`. Within a format, a single file precedes shards, as in transformers, unless the shards
    are newer: saving shards into a directory leaves the single file of an earlier save in place.

    Args:
        file_names: The names of the files in one directory.
        read_file: Returns the content of a file. It is called only for index files.
        get_modified_ns: Returns the modification time of a file, where that is the time at which it was saved.

    Raises:
        CheckpointError: No set is complete.
    """
    weight_sets: list[list[str]] = []
    errors = []
    for suffix, single_file in _SINGLE_FILES.items():
        format_sets = [[single_file]] if single_file in file_names else []
        try:
            if shard_names := _find_shards(suffix, file_names, read_file):
                format_sets.append(shard_names)
        except CheckpointError as error:
            errors.append(error)
        weight_sets += sorted(format_sets, key=lambda names: -min(map(get_modified_ns, names)))
    if weight_sets:
        return weight_sets
    raise errors[0] if errors else CheckpointError("it holds no weights")


def _find_shards(suffix: str, file_names: Collection[str], read_file: Callable[[str], bytes]) -> list[str]:
    """Return the shards that the index of one format lists or, without an index, its only complete set of shards."""
    index_name = _INDEX_FILES[suffix]
    if index_name in file_names:
        shard_names = parse_shard_index(index_name, read_file(index_name))
        if missing := [name for name in shard_names if name not in file_names]:
            raise CheckpointError(f"some of its shards are missing: {index_name} lists {missing[0]}")
        return shard_names

    groups: dict[tuple[str, int], list[str]] = defaultdict(list)
    for name in sorted(file_names):
        if name.endswith(suffix) and (match := _SHARD_NAME.fullmatch(name)):
            groups[match["prefix"], int(match["count"])].append(name)
    complete = [names for (_, shard_count), names in groups.items() if len(names) == shard_count]
    if len(complete) > 1:
        raise CheckpointError(
            f"{complete[0][0]} and {complete[1][0]} are of different saves, and {index_name} is missing"
        )
    if groups and not complete:
        raise CheckpointError("some of its shards are missing")
    return complete[0] if complete else []
