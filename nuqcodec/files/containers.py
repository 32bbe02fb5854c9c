"""Selects the container: by magic number to read a file, and by suffix to write one."""

import mmap
from collections.abc import Mapping
from pathlib import Path

from nuqcodec.files.file_access import parse_file
from nuqcodec.files.gguf.constants import GGUF_MAGIC, GGUF_SUFFIX
from nuqcodec.files.gguf.reader import read_gguf
from nuqcodec.files.gguf.splits import is_shard, read_split_model
from nuqcodec.files.gguf.writer import GgufWriter
from nuqcodec.files.metadata import Metadata
from nuqcodec.files.safetensors import SAFETENSORS_SUFFIX, SafetensorsWriter, read_safetensors
from nuqcodec.files.sbs import SBS_MAGIC, SBS_SUFFIX, SbsWriter, read_sbs
from nuqcodec.files.tensor_file import TensorFile, TensorInfo
from nuqcodec.files.writer import Writer

# A container is identified by its file suffix.
GGUF, SAFETENSORS, SBS = GGUF_SUFFIX, SAFETENSORS_SUFFIX, SBS_SUFFIX
WRITERS: dict[str, type[Writer]] = {GGUF: GgufWriter, SAFETENSORS: SafetensorsWriter, SBS: SbsWriter}
# safetensors has no magic number, so it is the fallback.
_READERS_BY_MAGIC = {GGUF_MAGIC: read_gguf, SBS_MAGIC: read_sbs}


def _parse_container(path: Path, memory: mmap.mmap) -> TensorFile:
    magic, suffix = memory[:4], path.suffix.lower()
    if magic not in _READERS_BY_MAGIC and suffix in (GGUF, SBS):
        cause = "it is truncated" if len(magic) < 4 else f"its magic number is {magic!r}"
        raise ValueError(f"not a {'GGUF' if suffix == GGUF else SBS} file: {cause}")
    return _READERS_BY_MAGIC.get(magic, read_safetensors)(path, memory)


def read_file(path: Path) -> TensorFile:
    """Open one file of any container. Any shard of a split GGUF model opens the whole model.

    Raises:
        FileFormatError: The file is corrupt or in another format, or a shard is missing.
    """
    tensors = parse_file(path, _parse_container)
    if tensors.container == GGUF and is_shard(tensors.lazy_metadata):
        return read_split_model(tensors, lambda shard_path: parse_file(shard_path, _parse_container))
    return tensors


def is_gguf_file(path: Path) -> bool:
    """Return whether `path` is a regular file that starts with GGUF's magic number, whatever its suffix."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(GGUF_MAGIC)) == GGUF_MAGIC


def get_output_container(path: Path) -> str:
    """Return the container that the suffix of an output path selects: `GGUF`, `SAFETENSORS` or `SBS`.

    Raises:
        ValueError: The suffix is none of those.
    """
    if (suffix := path.suffix.lower()) not in WRITERS:
        raise ValueError(
            f"cannot write {path}: the suffix names the container, and must be .safetensors, .gguf or .sbs"
        )
    return suffix


def create_writer(container: str, infos: Mapping[str, TensorInfo], metadata: Metadata) -> Writer:
    """Create a writer, which computes the file's layout and does no I/O until `open_for_write`.

    Args:
        container: `GGUF`, `SAFETENSORS` or `SBS`.
        infos: The type and shape of each tensor, by name.
        metadata: The file's metadata.

    Raises:
        ValueError: The container cannot represent a tensor's type, name or size, or a header limit is exceeded.
        TypeError: A name or key is not a string, or a metadata value cannot be stored.
    """
    for name, info in infos.items():
        if not WRITERS[container].supports_type(info.type):
            alternatives = " or ".join(suffix for suffix, writer in WRITERS.items() if writer.supports_type(info.type))
            raise ValueError(
                f"{container} has no type for {info.type}, the type of tensor {name!r}; write {alternatives}"
            )
    return WRITERS[container](infos, metadata)
