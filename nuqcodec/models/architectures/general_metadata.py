"""Reads the `general.*` metadata of a GGUF export: the model's name, license, origin and sampling settings."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from nuqcodec.files import Metadata
from nuqcodec.files.model_directory import read_json_object
from nuqcodec.models.architectures.model_card import read_model_card
from nuqcodec.models.architectures.tokenizer.tokenizer_files import GENERATION_NAME, TokenizerFiles
from nuqcodec.models.pipeline.model_source import ModelSource

_HUB_URL = "https://huggingface.co"
_HUB_NAME = re.compile(r"(\w[\w.-]*)/(\w[\w.-]*)")
_LOCAL_PATH = re.compile(r"[/~.\\]|[A-Za-z]:[/\\]|file:")
_CARD_KEYS = ("license", "license_name", "license_link", "base_model", "datasets", "tags", "pipeline_tag", "language")

_SAMPLING_SETTINGS: dict[str, tuple[str, type[np.int32 | np.float32]]] = {
    "top_k": ("top_k", np.int32),
    "top_p": ("top_p", np.float32),
    "min_p": ("min_p", np.float32),
    "temperature": ("temp", np.float32),
    "repetition_penalty": ("penalty_repeat", np.float32),
    "penalty_repeat": ("penalty_repeat", np.float32),
    "penalty_last_n": ("penalty_last_n", np.int32),
    "xtc_probability": ("xtc_probability", np.float32),
    "xtc_threshold": ("xtc_threshold", np.float32),
    "mirostat": ("mirostat", np.int32),
    "mirostat_tau": ("mirostat_tau", np.float32),
    "mirostat_eta": ("mirostat_eta", np.float32),
}
"""Maps a key of generation_config.json to its key under `general.sampling` and its type."""


def _read_sampling_settings(source: ModelSource) -> dict[str, Any]:
    config = read_json_object(source.fetch_file(GENERATION_NAME)) if source.has_file(GENERATION_NAME) else {}
    settings: dict[str, Any] = {"sequence": value} if isinstance(value := config.get("sequence"), str) else {}
    for config_key, (key, dtype) in _SAMPLING_SETTINGS.items():
        if isinstance(value := config.get(config_key), int | float) and abs(value) <= np.iinfo(np.int32).max:
            settings[key] = dtype(value)
    return {f"general.sampling.{key}": value for key, value in settings.items()}


def _format_title(name: str) -> str:
    """Convert "granite-3.1-1b-instruct" to "Granite 3.1 1b Instruct", as is usual in GGUF files."""
    words = name.encode(errors="replace").decode().replace("-", " ").split()
    return " ".join(word.title() if word.islower() and not re.match(r"v?\d", word) else word for word in words)


def _strips_after_special_tokens(source: ModelSource) -> bool:
    """Return whether the tokenizer is Phi-3's, which drops the whitespace after `</s>` and its chat tokens."""
    return source.config.get("model_type") == "phi3" and any(
        token.content == "</s>" and token.rstrip for token in TokenizerFiles(source).added_tokens.values()
    )


def _make_model_name(source: ModelSource, repository: str | None) -> str:
    name = _format_title(Path(repository or os.path.normpath(source.path.absolute())).name)
    # llama.cpp strips whitespace after special tokens if, and only if, the name contains "phi3" or "phi-3".
    if not _strips_after_special_tokens(source):
        return re.sub(r"(?i)(phi)3", r"\1 3", name)
    name, match_count = re.subn(r"(?i)(phi) ?3", r"\1-3", name)
    return name if match_count else f"{name} (Phi-3)"


def _describe_repositories(prefix: str, names: Iterable[str], url: str) -> dict[str, Any]:
    """Create the indexed entries under `prefix` for those of `names` that are hub names, with their URLs in `url`."""
    matches = list(filter(None, map(_HUB_NAME.fullmatch, names)))
    entries: dict[str, Any] = {f"{prefix}.count": np.uint32(len(matches))} if matches else {}
    for index, match in enumerate(matches):
        entries[f"{prefix}.{index}.name"] = _format_title(match[2])
        entries[f"{prefix}.{index}.organization"] = _format_title(match[1])
        entries[f"{prefix}.{index}.repo_url"] = f"{url}/{match[0]}"
    return entries


def read_general_metadata(source: ModelSource) -> Metadata:
    """Read a checkpoint's `general.*` metadata from its name, its model card and its generation_config.json.

    Values that are malformed or are local paths are omitted.

    Raises:
        FileFormatError: A config file is not valid JSON.
        OSError: A config file cannot be downloaded or read.
    """
    repository = source.find_repository()
    card = {
        key: [value for value in values if not _LOCAL_PATH.match(value)]
        for key, values in read_model_card(source, _CARD_KEYS).items()
    }
    entries = {
        "general.name": _make_model_name(source, repository),
        "general.source.repo_url": repository and f"{_HUB_URL}/{repository}",
        "general.license": ",".join(card["license"]),
        "general.license.name": ",".join(card["license_name"]),
        "general.license.link": ",".join(card["license_link"]),
        "general.tags": list(dict.fromkeys(card["tags"] + card["pipeline_tag"])),
        "general.languages": card["language"],
    }
    return (
        Metadata({key: value for key, value in entries.items() if value})
        | _describe_repositories("general.base_model", card["base_model"], _HUB_URL)
        | _describe_repositories("general.dataset", card["datasets"], f"{_HUB_URL}/datasets")
        | _read_sampling_settings(source)
    )
