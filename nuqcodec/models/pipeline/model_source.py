"""Lists and fetches a model's files, on disk or on the Hugging Face hub."""

import os
import posixpath
import re
from collections.abc import Collection
from pathlib import Path

from nuqcodec.files import TensorFile, load
from nuqcodec.files.containers import GGUF, SAFETENSORS, is_gguf_file
from nuqcodec.files.file_access import expand_path
from nuqcodec.files.model_directory import CONFIG_NAME, INDEX_SUFFIX, read_config, read_weight_map, select_weight_files
from nuqcodec.models.pipeline.hub_client import download_files, list_repository
from nuqcodec.models.pipeline.hub_file_selection import describe_choices, list_shard_names, select_file

_WEIGHT_SUFFIXES = (".safetensors", ".gguf", ".sbs", ".json", ".bin", ".pt", ".pth")


class ModelSource:
    """A local model file or directory. File names are POSIX paths relative to `path`.

    Attributes:
        name: The path or hub name that the user gave, for messages.
        path: The local file or directory.
        config: The contents of config.json; empty for a single file.
        auxiliary_names: The cached result of `fetch_auxiliary_files`, or None before its first call.
    """

    def __init__(self, name: str, path: Path) -> None:
        self.name, self.path = name, path
        self.config = read_config(path)
        self.auxiliary_names: list[str] | None = None

    def __fspath__(self) -> str:
        return os.fspath(self.path)

    def find_repository(self) -> str | None:
        """Return the name of the hub repository if the model is in the hub's cache, even if it was given as a path."""
        directory = (self.path if self.path.is_dir() else self.path.parent).resolve()
        match = re.search(r"/models--([^/]+)/(snapshots|blobs)(/|$)", directory.as_posix())
        return match[1].replace("--", "/") if match else None

    def is_gguf(self) -> bool:
        """Return whether the model is a GGUF file, whether or not it has been fetched."""
        return is_gguf_file(self.path)

    def list_entries(self, directory: str = "") -> list[str]:
        """List the names in `directory`, which is empty or ends in a slash. Subdirectories end in a slash too."""
        path = self.path / directory
        entries = path.iterdir() if path.is_dir() else ()
        return sorted(directory + entry.name + "/" * entry.is_dir() for entry in entries)

    def has_file(self, name: str) -> bool:
        """Return whether the model has the file `name`, whether or not it has been fetched."""
        return (self.path / name).is_file()

    def fetch_files(self, names: Collection[str]) -> None:
        """Make the files `names` readable under `path`. Raise `OSError` if a download fails."""

    def fetch_file(self, name: str) -> Path:
        """Fetch the file `name`, and return its local path."""
        self.fetch_files([name])
        return self.path / name

    def fetch_weights(self) -> list[str]:
        """Fetch the weight files that transformers would load.

        Returns:
            Their names, preceded by the index file's if they are sharded. The list is empty if `path` is a file.
        """
        if not self.path.is_dir():
            return []
        names = select_weight_files(self.list_entries(), self.config, self.name)
        if (index := names[0]).endswith(INDEX_SUFFIX):
            shards = set(read_weight_map(self.fetch_file(index)).values())
            names += sorted(posixpath.join(posixpath.dirname(index), shard) for shard in shards)
        self.fetch_files(names)
        return names

    def load_tensors(self) -> TensorFile:
        """Fetch the weight files, and open them with `nuqcodec.load`."""
        self.fetch_weights()
        return load(self.path)


class _HubDirectory(ModelSource):
    """A hub repository at one commit. `path` is its snapshot in the hub's cache, with the files fetched so far."""

    def __init__(self, repository: str, snapshot: Path, file_names: Collection[str]) -> None:
        self.name, self.path, self._file_names = repository, snapshot, set(file_names)
        self.fetch_files([CONFIG_NAME])
        super().__init__(repository, snapshot)

    def list_entries(self, directory: str = "") -> list[str]:
        names = (name.removeprefix(directory) for name in self._file_names if name.startswith(directory))
        return sorted({directory + entry + slash for entry, slash, _ in (name.partition("/") for name in names)})

    def has_file(self, name: str) -> bool:
        return name in self._file_names

    def fetch_files(self, names: Collection[str]) -> None:
        download_files(self.name, self.path, self._file_names.intersection(names))


class _HubFile(ModelSource):
    """One model file of a hub repository, with its other shards. `path` exists only after `fetch_weights`."""

    def __init__(self, name: str, repository: str, snapshot: Path, file_name: str) -> None:
        super().__init__(name, snapshot / file_name)
        self._repository, self._snapshot, self._file_name = repository, snapshot, file_name

    def is_gguf(self) -> bool:
        return self.path.suffix.lower() == GGUF

    def fetch_weights(self) -> list[str]:
        download_files(self._repository, self._snapshot, list_shard_names(self._file_name))
        return []


def _parse_hub_name(source: str | os.PathLike[str]) -> tuple[str, str | None] | None:
    """Return the repository and the text after its colon, or None if `source` is a path or is already open."""
    if isinstance(source, ModelSource) or expand_path(source).exists():
        return None
    match = re.fullmatch(r"(\w[\w.-]*/\w[\w.-]*)(?::(.+))?", os.fspath(source))
    return (match[1], match[2]) if match and (match[2] or not match[1].endswith(_WEIGHT_SUFFIXES)) else None


def _open_hub_source(repository: str, selector: str | None, revision: str | None) -> ModelSource:
    snapshot, file_names = list_repository(repository, revision)
    if selector:
        return _HubFile(f"{repository}:{selector}", repository, snapshot, select_file(repository, file_names, selector))
    gguf_names = [name for name in file_names if name.endswith(GGUF)]
    if gguf_names and not any(name.endswith(SAFETENSORS) for name in file_names):
        raise ValueError(f"{repository} has GGUF files and no safetensors: {describe_choices(repository, gguf_names)}")
    return _HubDirectory(repository, snapshot, file_names)


def open_source(source: str | os.PathLike[str], revision: str | None = None) -> ModelSource:
    """Open a local model or one on the hub. Nothing is downloaded but the config.json of a whole repository.

    Args:
        source: An existing path, or else a hub name: `owner/model`, `owner/model:FILE.gguf` or `owner/model:Q4_K_M`.
            A `ModelSource` is returned unchanged.
        revision: The branch, tag or commit of a hub name. The default is the main branch.

    Returns:
        The model's files.

    Raises:
        FileNotFoundError: `source` neither exists nor has the form of a hub name, or selects no file.
        OSError: The repository or the revision does not exist, or is neither accessible nor cached.
        ValueError: `source` does not select one of several GGUF files, or is local although `revision` is given.
    """
    if isinstance(source, ModelSource):
        return source
    if hub_name := _parse_hub_name(source):
        return _open_hub_source(*hub_name, revision)
    name, path = os.fspath(source), expand_path(source)
    if not (name and path.exists()):
        raise FileNotFoundError(f"{name!r} is neither a file, a directory, nor a hub name of the form owner/model")
    if revision is not None:
        raise ValueError(f"revision {revision!r} requires a hub name, but {name} is a local path")
    return ModelSource(name, path)


def open_source_pair(
    original: str | os.PathLike[str],
    quantized: str | os.PathLike[str],
    revision: str | None,
    quantized_revision: str | None,
) -> tuple[ModelSource, ModelSource]:
    """Open the two models of a comparison with `open_source`.

    Args:
        original: The reference model.
        quantized: The model to measure.
        revision: The revision of each model that is on the hub. It is an error if it applies to neither.
        quantized_revision: The revision of `quantized`, in place of `revision`.
    """
    if quantized_revision is None and _parse_hub_name(quantized):
        revision, quantized_revision = revision if _parse_hub_name(original) else None, revision
    return open_source(original, revision), open_source(quantized, quantized_revision)
