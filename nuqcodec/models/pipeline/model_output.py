"""Resolves the output path of a converted model, and protects existing files there from being overwritten."""

import contextlib
import hashlib
import json
import os
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from nuqcodec.errors import FileFormatError
from nuqcodec.files import load
from nuqcodec.files.atomic import open_for_atomic_write, stage_files
from nuqcodec.files.containers import GGUF, SAFETENSORS, WRITERS, get_output_container
from nuqcodec.files.file_access import expand_path
from nuqcodec.files.gguf import splits
from nuqcodec.files.model_directory import CONFIG_NAME, WEIGHTS_NAME, read_json_object
from nuqcodec.models.configs import remove_quantization_config, replace_dtype
from nuqcodec.models.formatting import abbreviate_names
from nuqcodec.models.pipeline.auxiliary_files import is_visible_relative_path
from nuqcodec.models.pipeline.model_source import ModelSource
from nuqcodec.models.pipeline.sharding import Sharding

AUXILIARY_NAMES_KEY = "nuqcodec.companions"
"""The metadata key that lists the auxiliary files written with the weights."""
AUXILIARY_DIGESTS_KEY = "nuqcodec.companions_sha256"
"""The metadata key for their SHA-256 digests, in the same order. Version 0.1.0 did not write it."""

_Digests = dict[str, str | None]
"""The recorded digest of each auxiliary file by name, or None where none was recorded."""


def _get_file_id(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino


def check_no_input_overwritten(outputs: Iterable[Path], inputs: Iterable[Path]) -> None:
    """Raise `ValueError` if one of `outputs` is the same file as one of `inputs`, directly or through a link."""
    input_ids = set(map(_get_file_id, inputs))
    for output in outputs:
        if output.exists() and _get_file_id(output) in input_ids:
            raise ValueError(f"the output {output} is the input; choose another path")


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _serialize_config(config: Mapping[str, Any]) -> bytes:
    return (json.dumps(config, indent=2) + "\n").encode()


def _read_normalized_config(path: Path) -> dict[str, Any]:
    """Read a config, without the values that a conversion rewrites."""
    remove_quantization_config(config := read_json_object(path))
    return replace_dtype(config, "")


class AuxiliaryFiles:
    """The files that are written beside the weights in an output directory.

    config.json is generated from the `config` that the methods take. All other files are copied.

    Args:
        source_directory: The source model's directory.
        names: The files' paths relative to it.
    """

    def __init__(self, source_directory: Path, names: Collection[str]) -> None:
        self._source_directory, self.names = source_directory, list(names)
        self._digests = {name: _hash_file(source_directory / name) for name in names}

    def count_bytes(self, config: Mapping[str, Any]) -> int:
        """Return the total size of the files that `write_files` writes."""
        sizes = {name: (self._source_directory / name).stat().st_size for name in self.names}
        return sum(len(_serialize_config(config)) if name == CONFIG_NAME else size for name, size in sizes.items())

    def make_metadata(self, config: Mapping[str, Any]) -> dict[str, list[str]]:
        """Create the metadata entries with the files' names and digests, by which a later run detects edits."""
        digests = self._digests | {CONFIG_NAME: hashlib.sha256(_serialize_config(config)).hexdigest()}
        return {AUXILIARY_NAMES_KEY: self.names, AUXILIARY_DIGESTS_KEY: [digests[name] for name in self.names]}

    def matches_source(self, name: str, path: Path, digest: str) -> bool:
        """Return whether the file at `path`, whose SHA-256 is `digest`, equals the source's file `name`.

        For config.json, the values that a conversion rewrites are ignored.
        """
        if name == CONFIG_NAME and name in self.names:
            with contextlib.suppress(FileFormatError):
                return _read_normalized_config(path) == _read_normalized_config(self._source_directory / name)
        return digest == self._digests.get(name)

    def write_files(self, directory: Path, config: Mapping[str, Any]) -> None:
        """Write the files into `directory`, creating subdirectories as needed."""
        for name in self.names:
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            with (
                open_for_atomic_write(directory / name) as target,
                (self._source_directory / name).open("rb") as source,
            ):
                if name == CONFIG_NAME:
                    target.write(_serialize_config(config))
                else:
                    shutil.copyfileobj(source, target)


def _read_recorded_digests(directory: Path) -> _Digests | None:
    """Read the digests that a previous conversion recorded. Return None if nuqcodec wrote no weights there."""
    try:
        metadata = load(directory / WEIGHTS_NAME).metadata
    except (FileNotFoundError, FileFormatError):
        return None
    names, digests = metadata.get(AUXILIARY_NAMES_KEY), metadata.get(AUXILIARY_DIGESTS_KEY)
    if not isinstance(names, list):
        return None
    names = list(map(str, names))
    recorded = dict(zip(names, digests, strict=False)) if isinstance(digests, list) else {}
    return {name: recorded.get(name) for name in names if is_visible_relative_path(name)}


def _check_directory(directory: Path, auxiliary_files: AuxiliaryFiles, known_digests: _Digests) -> _Digests:
    """Raise `ValueError` if writing to `directory` would overwrite or remove a file that the user created or edited.

    `known_digests` is the result of an earlier check. Its files are checked even if the weights that listed them have
    been deleted since. Returns the digests of the previous output's auxiliary files.
    """
    if directory.exists() and not directory.is_dir():
        raise ValueError(f"the output {directory} is an existing file, expected a directory")
    recorded_digests = _read_recorded_digests(directory)
    for path in directory.glob("[!.]*.safetensors"):
        if recorded_digests is None or path.name != WEIGHTS_NAME:
            raise ValueError(f"the output {directory} already contains {path.name}, which nuqcodec did not write")
    digests = known_digests | (recorded_digests or {})
    for name in sorted({*digests, *auxiliary_files.names}):
        path = directory / name
        if not os.path.lexists(path):
            continue
        digest = _hash_file(path) if path.is_file() else None
        if not (digest and (digest == digests.get(name) or auxiliary_files.matches_source(name, path, digest))):
            cause = "may have been edited since nuqcodec wrote it" if name in digests else "nuqcodec did not write"
            raise ValueError(
                f"the output {directory} already contains {name}, which {cause}; move it or choose another output"
            )
    return digests


class ModelOutput:
    """The destination of a conversion: one file, the shards of a split GGUF model, or a model directory.

    Args:
        output: The path that the user gave. Without its .gguf suffix, it is the prefix of the shards' names.
        source: The source, which determines the kind of output if `output` lacks a container's suffix.
        sharding: How the output is split.

    Attributes:
        is_directory: Whether the output is a model directory.
        container: The output's container, named by its suffix.

    Raises:
        ValueError: The container cannot be determined, or `sharding` does not support it or the source.
    """

    def __init__(self, output: str | os.PathLike[str], source: ModelSource, sharding: Sharding) -> None:
        self._path, self._keeps_split = expand_path(output), sharding.keeps_split
        self._previous_digests: _Digests = {}
        if self._keeps_split and not source.is_gguf():
            raise ValueError(f"--keep-split supports only GGUF input; to split {source.name}, use --split-max-size")
        suffix = self._path.suffix.lower()
        self._shard_prefix = self._path.with_suffix("") if suffix == GGUF else self._path
        self.is_directory = suffix not in WRITERS and source.path.is_dir()
        if suffix not in WRITERS and (self._keeps_split or (source.is_gguf() and not os.fspath(output).endswith("/"))):
            self.container = GGUF
        else:
            self.container = SAFETENSORS if self.is_directory else get_output_container(self._path)
        sharding.check_container(self.container)

    def list_paths(self, shard_count: int) -> list[Path]:
        """List the final paths: one for each shard, or else the single file or directory."""
        if self._keeps_split or shard_count > 1:
            return splits.make_shard_paths(self._shard_prefix, shard_count)
        return [self._path]

    def describe_stale_files(self, paths: Collection[Path], inputs: Collection[Path]) -> list[str]:
        """Return a note if the output exists with another shard count than that of `paths`, and is not in `inputs`.

        Those files are not removed, since the user did not name them and they form a complete model.
        """
        if self.container != GGUF:
            return []
        input_ids = set(map(_get_file_id, inputs))
        names = [
            path.name
            for path in (self._path, *splits.find_shard_paths(self._shard_prefix))
            if path.is_file() and path not in paths and _get_file_id(path) not in input_ids
        ]
        return [f"Not replaced: {abbreviate_names(names)}, from an earlier output with other shards"] if names else []

    def check_writable(self, shard_count: int, auxiliary_files: AuxiliaryFiles, inputs: Collection[Path]) -> None:
        """Raise `ValueError` if the output would overwrite one of `inputs`, or a file that a user created or edited."""
        check_no_input_overwritten(self.list_paths(shard_count), inputs)
        if self.is_directory:
            self._previous_digests = _check_directory(self._path, auxiliary_files, {})

    @contextlib.contextmanager
    def stage_output(
        self, shard_count: int, auxiliary_files: AuxiliaryFiles, config: Mapping[str, Any]
    ) -> Iterator[list[Path]]:
        """Write the auxiliary files, and yield the paths to which the caller must write the weights.

        Call `check_writable` first. An output of several files is written to a staging directory, and moved to its
        final paths only if the `with` block succeeds.

        Args:
            shard_count: The number of weight files.
            auxiliary_files: The files to write beside the weights, if the output is a directory.
            config: The contents of the output's config.json.

        Yields:
            One path for each weight file.

        Raises:
            ValueError: The user has created or edited a file in the output directory since `check_writable`.
        """
        paths = self.list_paths(shard_count)
        self._path.parent.mkdir(parents=True, exist_ok=True)
        if self.is_directory:
            # All files of the previous output are removed, since a stale tokenizer would be loaded without warning.
            with stage_files(self._path, WEIGHTS_NAME, list(self._previous_digests)) as staging:
                auxiliary_files.write_files(staging, config)
                yield [staging / WEIGHTS_NAME]
                _check_directory(self._path, auxiliary_files, self._previous_digests)
        elif shard_count > 1:
            with stage_files(self._path.parent, paths[0].name) as staging:
                yield [staging / path.name for path in paths]
        else:
            yield paths
