"""Selects the file that a hub name like `owner/model:Q4_K_M` or `owner/model:FILE.gguf` refers to."""

import posixpath
import re
from collections.abc import Collection
from pathlib import Path

from nuqcodec.files.containers import GGUF, WRITERS
from nuqcodec.files.gguf.splits import list_sibling_shards
from nuqcodec.models.formatting import abbreviate_names

_NON_MODEL_MARKERS = ("mmproj", "imatrix", "mtp-", "eagle3-", "dflash-", "dspark-")
"""In the names of the projectors, importance matrices and draft models that llama.cpp's `-hf` skips."""


def list_shard_names(name: str) -> list[str]:
    """List the files of the model that has the file `name`: all shards if it is named like one, and else itself."""
    return [path.as_posix() for path in list_sibling_shards(Path(name))] or [name]


def _list_first_shards(names: Collection[str]) -> list[str]:
    return sorted({list_shard_names(name)[0] for name in names})


def _has_tag(name: str, tag: str) -> bool:
    """Return whether `name` is a GGUF model with `tag` between separators, so that F16 does not match BF16."""
    is_model = name.endswith(GGUF) and not any(marker in posixpath.basename(name) for marker in _NON_MODEL_MARKERS)
    return is_model and bool(re.search(rf"(^|[-._/]){re.escape(tag)}[-./]", name, re.IGNORECASE))


def describe_choices(repository: str, names: Collection[str]) -> str:
    """Return the advice to select one of the files `names`, for an error message."""
    return f"give {repository}:FILE with one of {abbreviate_names(_list_first_shards(names))}"


def select_file(repository: str, file_names: Collection[str], selector: str) -> str:
    """Select one model file of a repository.

    Args:
        repository: The repository's name, for error messages.
        file_names: The POSIX paths of all its files.
        selector: The path of a GGUF, safetensors or .sbs file, or its name alone, or a tag in the path of a GGUF file,
            such as "Q4_K_M". Case matters only if a path matches exactly.

    Returns:
        The file's path; for a split model, that of its first shard.

    Raises:
        FileNotFoundError: No file matches.
        ValueError: Several models match.
    """
    names = [name for name in file_names if name.lower().endswith(tuple(WRITERS))]
    if selector in names:
        matches = [selector]
    else:
        suffix = f"/{selector}".lower()
        matches = [name for name in names if f"/{name}".lower().endswith(suffix) or _has_tag(name, selector)]
    match _list_first_shards(matches):
        case [name]:
            return name
        case []:
            choices = [name for name in names if name.endswith(GGUF)]
            advice = describe_choices(repository, choices) if choices else f"it has no GGUF file, so omit :{selector}"
            raise FileNotFoundError(f"no file of {repository} matches {selector!r}: {advice}")
    raise ValueError(f"several files of {repository} match {selector!r}: {describe_choices(repository, matches)}")
