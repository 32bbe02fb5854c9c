"""GGUF models that are split into shards, as by llama-gguf-split: the shards' file names and `split.*` keys."""

import glob
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from nuqcodec.errors import FileFormatError
from nuqcodec.files.gguf.constants import ALIGNMENT_KEY, GGUF_SUFFIX
from nuqcodec.files.metadata import Metadata
from nuqcodec.files.tensor_file import TensorFile

_SHARD_INDEX_KEY = "split.no"  # counts from 0, while file names count from 1
_SHARD_COUNT_KEY = "split.count"
_TENSOR_COUNT_KEY = "split.tensors.count"


def make_shard_paths(prefix: Path, shard_count: int) -> list[Path]:
    """Return the paths of all shards, from `PREFIX-00001-of-0000N.gguf` on."""
    return [
        prefix.with_name(f"{prefix.name}-{number:05}-of-{shard_count:05}{GGUF_SUFFIX}")
        for number in range(1, shard_count + 1)
    ]


def list_sibling_shards(path: Path) -> list[Path]:
    """Return the paths of all shards that the name of `path` implies, or an empty list if it is not a shard's name."""
    match = re.fullmatch(rf"(.+)-[0-9]{{5}}-of-([0-9]{{5}})\{GGUF_SUFFIX}", path.name, re.DOTALL)
    paths = make_shard_paths(path.parent / match[1], int(match[2])) if match else []
    return paths if path in paths else []


def find_shard_paths(prefix: Path) -> list[Path]:
    """Return the existing paths that `make_shard_paths` gives for `prefix` and any shard count."""
    number = "[0-9]" * 5
    return sorted(prefix.parent.glob(f"{glob.escape(prefix.name)}-{number}-of-{number}{GGUF_SUFFIX}"))


def strip_split_keys(metadata: Metadata) -> Metadata:
    """Return a copy of `metadata` without the `split.*` keys."""
    result = metadata.copy()
    for key in (_SHARD_INDEX_KEY, _SHARD_COUNT_KEY, _TENSOR_COUNT_KEY):
        result.pop(key, None)
        result.types.pop(key, None)
    return result


def make_shard_metadata(metadata: Metadata, shard_index: int, shard_count: int, tensor_count: int) -> Metadata:
    """Create one shard's metadata.

    Args:
        metadata: The whole model's metadata. The first shard gets all of it, and the others only the alignment.
        shard_index: The shard's index, from 0.
        shard_count: The number of shards.
        tensor_count: The number of tensors in all shards together.

    Raises:
        ValueError: `shard_count` does not fit in the 16 bits of `split.count`.
    """
    if shard_count > (max_count := np.iinfo(np.uint16).max):
        raise ValueError(f"the output would have {shard_count:,} shards, but GGUF allows at most {max_count:,}")
    if shard_index:
        metadata = Metadata({key: metadata[key] for key in [ALIGNMENT_KEY] if key in metadata})
    return metadata | {
        _SHARD_INDEX_KEY: np.uint16(shard_index),
        _SHARD_COUNT_KEY: np.uint16(shard_count),
        _TENSOR_COUNT_KEY: np.int32(tensor_count),
    }


def _get_integer(metadata: Mapping[str, Any], key: str) -> int:
    """Return 0 if the value is absent or not an integer."""
    return int(value) if isinstance(value := metadata.get(key), int | np.integer) else 0


def is_shard(metadata: Mapping[str, Any]) -> bool:
    """Return whether `metadata` belongs to one of several shards."""
    return _get_integer(metadata, _SHARD_COUNT_KEY) > 1  # llama-gguf-split writes a count of 0 into a merged file


def read_split_model(given_shard: TensorFile, read_shard: Callable[[Path], TensorFile]) -> TensorFile:
    """Open all shards of a model.

    Args:
        given_shard: Any one shard. The others' paths are derived from its file name.
        read_shard: Opens one file.

    Returns:
        The tensors of all shards, with the first shard's metadata less the `split.*` keys.

    Raises:
        FileFormatError: A shard is missing or misnamed, or the tensor count differs from `split.tensors.count`.
    """
    (given_path,), shard_count = given_shard.paths, _get_integer(given_shard.lazy_metadata, _SHARD_COUNT_KEY)
    if len(paths := list_sibling_shards(given_path)) != shard_count:
        number = _get_integer(given_shard.lazy_metadata, _SHARD_INDEX_KEY) + 1
        raise FileFormatError(
            f"{given_path} is shard {number} of {shard_count}, and the other shards cannot be found "
            f"unless its name ends in -{number:05}-of-{shard_count:05}{GGUF_SUFFIX}"
        )
    model, tensor_count = TensorFile(GGUF_SUFFIX, {}, {}, Metadata(), []), 0
    for index, path in enumerate(paths):
        if not path.exists():
            raise FileFormatError(f"shard {index + 1} of {shard_count} is missing: {path}")
        shard = given_shard if path == given_path else read_shard(path)
        metadata = shard.lazy_metadata
        if (_get_integer(metadata, _SHARD_INDEX_KEY), _get_integer(metadata, _SHARD_COUNT_KEY)) != (index, shard_count):
            raise FileFormatError(f"{path} is not shard {index + 1} of {shard_count}: its split.* keys differ")
        if index == 0:
            model.lazy_metadata, tensor_count = strip_split_keys(metadata), _get_integer(metadata, _TENSOR_COUNT_KEY)
        model.add_shard(shard)
    if len(model) != tensor_count:
        raise FileFormatError(
            f"the shards of {paths[0]} contain {len(model)} tensors, but {_TENSOR_COUNT_KEY} is {tensor_count}"
        )
    return model
