"""Opens a Hugging Face model directory, whose weights may be sharded, as one `TensorFile`."""

import json
import re
from collections.abc import Collection, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from nuqcodec.errors import FileFormatError
from nuqcodec.files.containers import GGUF, SAFETENSORS, read_file
from nuqcodec.files.metadata import Metadata
from nuqcodec.files.tensor_file import TensorFile

CONFIG_NAME = "config.json"
WEIGHTS_NAME = "model.safetensors"
ADAPTER_WEIGHTS_NAME = "adapter_model.safetensors"
INDEX_SUFFIX = ".safetensors.index.json"
WEIGHTS_KEY = "transformers_weights"
"""The config key that names a weights file or index for transformers to load instead of the default one."""

_SHARD_PATTERN = re.compile(r"(.*)-\d{5}-of-(\d{5})\.safetensors")
_STANDARD_STEMS = ("model", "diffusion_pytorch_model")
_PICKLED_WEIGHTS_NAMES = ("pytorch_model.bin", "pytorch_model.bin.index.json")


def read_json(path: Path) -> Any:
    """Parse a JSON file. Raises `FileFormatError` if it is not valid JSON."""
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise FileFormatError(f"{path} is not valid JSON: {error}") from error


def read_json_object(path: Path) -> dict[str, Any]:
    """Parse a JSON file. Raises `FileFormatError` unless it holds a JSON object."""
    if not isinstance(value := read_json(path), dict):
        raise FileFormatError(f"{path} is not a JSON object")
    return value


def read_config(directory: Path) -> dict[str, Any]:
    """Parse the directory's config.json, or return an empty dict if there is none."""
    return read_json_object(directory / CONFIG_NAME) if (directory / CONFIG_NAME).is_file() else {}


def _check_relative_path(name: str, origin: object) -> None:
    # The check is lexical, since every file in a hub cache is a symbolic link to another directory.
    if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
        raise FileFormatError(f"{origin} points outside its directory, to {name!r}")


def select_weight_files(names: Collection[str], config: Mapping[str, Any], source: object) -> list[str]:
    """Select the weight files that transformers would load from a model directory.

    Args:
        names: The names of the directory's top-level files.
        config: The contents of its config.json.
        source: The directory's path or hub name, for error messages.

    Returns:
        The name of one shard index, or the names of one or more safetensors files.

    Raises:
        FileFormatError: The weights are absent or pickled, or `config` names a file outside the directory.
    """
    if isinstance(declared := config.get(WEIGHTS_KEY), str) and declared.endswith((SAFETENSORS, INDEX_SUFFIX)):
        _check_relative_path(declared, f"{WEIGHTS_KEY} in the config of {source}")
        return [declared]
    names = sorted(name for name in names if not name.startswith("."))  # macOS writes ._ files on non-Apple filesystems
    for stem in _STANDARD_STEMS:
        if standard := [name for name in (stem + SAFETENSORS, stem + INDEX_SUFFIX) if name in names]:
            return standard[:1]
        if shards := [name for name in names if (match := _SHARD_PATTERN.fullmatch(name)) and match[1] == stem]:
            return shards
    if pickled := next((name for name in _PICKLED_WEIGHTS_NAMES if name in names), None):
        raise FileFormatError(
            f"{source} has its weights in {pickled}, which cannot be read; save them as {WEIGHTS_NAME}"
        )
    names = [name for name in names if name.endswith((SAFETENSORS, INDEX_SUFFIX, GGUF))]
    # Mistral's consolidated files duplicate the other weights under different tensor names.
    primary = [name for name in names if not name.startswith(("consolidated", ADAPTER_WEIGHTS_NAME))]
    for candidates in (primary, names):
        if len(indexes := [name for name in candidates if name.endswith(INDEX_SUFFIX)]) == 1:
            return indexes
        if files := [name for name in candidates if name.endswith(SAFETENSORS)]:
            return files
    hint = f"; name a file in it, such as {names[0]}" if names else ""
    raise FileFormatError(f"{source} contains no .safetensors file{hint}")


def read_directory(directory: Path) -> TensorFile:
    """Open the weight files that `select_weight_files` selects.

    Raises:
        FileFormatError: There are no readable weights, or a shard is missing or corrupt.
    """
    names = select_weight_files([path.name for path in directory.iterdir()], read_config(directory), directory)
    if names[0].endswith(INDEX_SUFFIX):
        return read_indexed_shards(directory / names[0])
    for stem, shard_count in {match.groups() for name in names if (match := _SHARD_PATTERN.fullmatch(name))}:
        for shard_number in range(1, int(shard_count) + 1):
            _check_shard_exists(directory / f"{stem}-{shard_number:05}-of-{shard_count}{SAFETENSORS}")
    return read_shards([directory / name for name in names]) if len(names) > 1 else read_file(directory / names[0])


def read_weight_map(index_path: Path) -> dict[str, str]:
    """Read a shard index, and return each tensor's shard path, relative to the index's directory.

    Raises:
        FileFormatError: The index has no valid `weight_map`, or names a file outside its directory.
    """
    weight_map = read_json_object(index_path).get("weight_map")
    if not (isinstance(weight_map, dict) and {type(shard) for shard in weight_map.values()} == {str}):
        raise FileFormatError(f"{index_path} has no weight_map from tensor names to files")
    for shard in set(weight_map.values()):
        _check_relative_path(shard, index_path)
    return weight_map


def read_indexed_shards(index_path: Path) -> TensorFile:
    """Open all shards that a shard index lists.

    Raises:
        FileFormatError: The index is invalid, a shard is missing or corrupt, or a listed tensor is absent.
    """
    weight_map = read_weight_map(index_path)
    paths = [index_path.parent / shard for shard in sorted(set(weight_map.values()))]
    for path in paths:
        _check_shard_exists(path)
    merged = read_shards(paths)
    for name, shard in weight_map.items():
        if name not in merged:
            raise FileFormatError(f"{index_path} lists tensor {name!r}, which {shard!r} does not contain")
    return merged


def _check_shard_exists(path: Path) -> None:
    if not path.exists():
        raise FileFormatError(f"the shard {path} is missing")


def read_shards(paths: list[Path]) -> TensorFile:
    """Open several files as one. A later file's metadata overrides an earlier file's.

    Raises:
        FileFormatError: A file is corrupt, or two files contain the same tensor name.
    """
    merged = TensorFile(SAFETENSORS, {}, {}, Metadata(), [])
    for path in paths:
        merged.add_shard(shard := read_file(path))
        merged.lazy_metadata |= shard.lazy_metadata
    return merged
