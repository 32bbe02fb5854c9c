"""Selects the files that a model needs besides its weights: configs, tokenizers, code and further modules.

Files are selected by an allowlist and by references from selected files, since a working directory may also hold other
weights, logs and secrets.
"""

import fnmatch
import os
import posixpath
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from nuqcodec.files.model_directory import WEIGHTS_NAME, read_json
from nuqcodec.models.pipeline.model_source import ModelSource, open_source

MODULES_NAME = "modules.json"
"""sentence-transformers' list of the modules that follow the transformer."""

# fmt: off
_ALLOWED_FILES = (
    "config.json", "generation_config.json", "params.json", "*processor_config.json", "audio_tokenizer_config.json",
    "tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "tekken.json", "chat_template.*",
    "*vocab*.json", "*vocab*.txt", "merges.txt", "*.model", "tokenizer.model.v*", "*.spm", "*.tiktoken", "*.tokenizer",
    "bpe.codes", "dict.txt", "normalizer.json", "byte_maps.json", "emoji.json", "word_pronunciation.json",
    "word_shape.json", "alphabet.json", "speaker_embeddings_path.json", "spk_dict.pt",
    MODULES_NAME, "sentence_*_config.json", "config_sentence_transformers.json", "colbert_linear.pt",
    "sparse_linear.pt",
    "configuration_*.py", "modeling_*.py", "tokenization_*.py", "*processing_*.py",
    "LICENSE*", "NOTICE*", "USE_POLICY*",
)
# fmt: on
_ALLOWED_DIRECTORIES = {
    "additional_chat_templates": ("*.jinja",),
    "*tokenizer": _ALLOWED_FILES,
    "custom_generate": ("generate.py", "requirements.txt"),
    "language_model": ("attrs.json", "unigrams.txt", "*.arpa", "*gram*.bin"),
    "speaker_embeddings": ("*.npy",),
}
_MODULE_FILES = (*_ALLOWED_FILES, "*_config.json", WEIGHTS_NAME, "pytorch_model.bin")
_MAX_DEPTH = 4
"""The maximum recursion depth below a selected directory, which bounds cycles of symbolic links."""
_UNREPORTED_ENTRIES = (".git/", ".gitattributes", ".cache/")

_RELATIVE_IMPORT = re.compile(r"^[ \t]*from[ \t]+(\.+)([\w.]*)[ \t]+import[ \t]*(\([^)]*|.*)", re.MULTILINE)
_VOCABULARY_FILES = re.compile(r"vocab_files_names\b[^=\n]*=\s*\{([^}]*)", re.IGNORECASE)


def _matches_any(name: str, patterns: Iterable[str]) -> bool:
    base_name = posixpath.basename(name.removesuffix("/"))
    return not base_name.startswith(".") and any(fnmatch.fnmatchcase(base_name, pattern) for pattern in patterns)


def _find_files(source: ModelSource, directory: str, patterns: Collection[str], depth: int) -> Iterator[str]:
    for name in source.list_entries(directory):
        if not name.endswith("/") and _matches_any(name, patterns):
            yield name
        elif name.endswith("/") and depth and _matches_any(name, ["*"]):
            yield from _find_files(source, name, patterns, depth - 1)


def _list_module_files(module: str) -> list[str]:
    """List the files that importing a module may run. `module` is its path, without a suffix."""
    packages = [module[: slash.start()] for slash in re.finditer("/", module)]
    return [f"{module}.py", *(f"{package}/__init__.py" for package in [*packages, module])]


def _list_class_files(references: Any) -> Iterator[str]:
    """List the files for each string like `module.Class` or `owner/model--module.Class` in a JSON value."""
    if isinstance(references, str):
        yield from _list_module_files(references.rpartition("--")[2].rpartition(".")[0].replace(".", "/"))
    elif isinstance(references, dict | list):
        for reference in references.values() if isinstance(references, dict) else references:
            yield from _list_class_files(reference)


def _list_config_references(config: Any) -> Iterator[str]:
    for key, value in config.items() if isinstance(config, dict) else ():
        yield from (_list_class_files if key in ("auto_map", "custom_pipelines") else _list_config_references)(value)


def _list_code_references(name: str, code: str) -> Iterator[str]:
    for dots, module, imported in _RELATIVE_IMPORT.findall(code):
        package = posixpath.join(posixpath.dirname(name), *[".."] * (len(dots) - 1), *module.split("."))
        for member in ("", *re.findall(r"\w+", imported)):
            yield from _list_module_files(posixpath.normpath(posixpath.join(package, member)))
    for table in _VOCABULARY_FILES.findall(code):
        yield from re.findall(r""":\s*["']([^"']+)["']""", table)


def _list_references(source: ModelSource, name: str) -> Iterator[str]:
    """List the files that one file may refer to. Some of them do not exist."""
    if name.endswith(".py"):
        yield from _list_code_references(name, source.fetch_file(name).read_text("utf-8-sig", "replace"))
    elif name.endswith("config.json"):
        yield from _list_config_references(read_json(source.fetch_file(name)))
    elif name == MODULES_NAME:
        modules = read_json(source.fetch_file(name))
        for module in modules if isinstance(modules, list) else ():
            if isinstance(module, dict):
                yield from _list_class_files(module.get("type"))
                if is_visible_relative_path(directory := posixpath.normpath(str(module.get("path") or ""))):
                    yield from _find_files(source, f"{directory}/", _MODULE_FILES, _MAX_DEPTH)


def is_visible_relative_path(name: str) -> bool:
    """Return whether `name` is a relative POSIX path with no hidden, empty, `.` or `..` component."""
    return all(component and not component.startswith(".") for component in name.split("/"))


def _select_and_fetch_files(source: ModelSource) -> list[str]:
    pending = list(_find_files(source, "", _ALLOWED_FILES, depth=0))
    for name in source.list_entries():
        for pattern, allowed in _ALLOWED_DIRECTORIES.items():
            if name.endswith("/") and _matches_any(name, [pattern]):
                pending += _find_files(source, name, allowed, _MAX_DEPTH)
    selected = set[str]()
    while pending:
        source.fetch_files(pending)
        selected.update(pending)
        references = {reference for name in pending for reference in _list_references(source, name)}
        pending = [name for name in references - selected if is_visible_relative_path(name) and source.has_file(name)]
    return sorted(selected)


def fetch_auxiliary_files(source: ModelSource) -> list[str]:
    """Fetch the files that the model needs besides its weights. The result is cached in `source`.

    Args:
        source: The model.

    Returns:
        The files' sorted names, relative to `source.path`; empty if the model is a single file.

    Raises:
        OSError: A file cannot be downloaded or read.
    """
    if source.auxiliary_names is None:
        source.auxiliary_names = _select_and_fetch_files(source)
    return source.auxiliary_names


def list_omitted_entries(source: ModelSource, used_names: Collection[str]) -> list[str]:
    """List the files that are not in `used_names`. A directory with no used file is listed as one entry."""
    used_directories = {name[: slash.end()] for name in used_names for slash in re.finditer("/", name)}
    entries = {name for directory in ("", *used_directories) for name in source.list_entries(directory)}
    return sorted(entries.difference(used_names, used_directories, _UNREPORTED_ENTRIES))


def locate(source: str | os.PathLike[str], *, revision: str | None = None) -> Path:
    """Return the local path of a model, downloading its weights and auxiliary files if it is on the hub.

    Args:
        source: A model file, a model directory, or a hub name like `owner/model` or `owner/model:Q4_K_M`.
        revision: The branch, tag or commit of a `source` on the hub.

    Returns:
        The path of `source` if it is local, and otherwise its directory or file in the hub's cache.

    Raises:
        OSError: The model cannot be found or downloaded.
        ValueError: `source` does not select one of several GGUF files, or is local although `revision` is given.
    """
    model_source = open_source(source, revision)
    model_source.fetch_weights()
    fetch_auxiliary_files(model_source)
    return model_source.path
