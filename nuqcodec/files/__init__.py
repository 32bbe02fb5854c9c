"""Reads and writes tensor containers: GGUF, safetensors and gemma.cpp's .sbs. Selects no types and encodes nothing.

Every reader memory-maps its file, validates the header as untrusted input, and returns a `TensorFile`. Every writer is
a `Writer`, which computes the layout from the tensors' types and shapes before it receives any data.

To add a container, write a reader and a `Writer` in one module, and register both in `containers.py`.
"""

import os
import warnings
from collections.abc import Mapping
from typing import Any

from nuqcodec.core.arrays import copy_to_host
from nuqcodec.core.tensors import QuantizedTensor, UnsupportedTensor
from nuqcodec.files.containers import GGUF, create_writer, get_output_container, read_file
from nuqcodec.files.file_access import expand_path
from nuqcodec.files.gguf.splits import is_shard, strip_split_keys
from nuqcodec.files.metadata import Metadata
from nuqcodec.files.model_directory import INDEX_SUFFIX, read_directory, read_indexed_shards
from nuqcodec.files.tensor_file import Tensor, TensorFile, TensorInfo
from nuqcodec.files.writer import WRITE_CHUNK_BYTES
from nuqcodec.ops import to_host

__all__ = ["Metadata", "TensorFile", "TensorInfo", "load", "save"]


def load(path: str | os.PathLike[str]) -> TensorFile:
    """Open a tensor file or a model directory. Tensor data is memory-mapped, not read.

    Args:
        path: A GGUF, safetensors or .sbs file, a `*.safetensors.index.json` file, or a model directory. Any shard of a
            split GGUF model opens the whole model. A file's container is detected from its first bytes.

    Returns:
        A read-only mapping from names to `QuantizedTensor`, `UnsupportedTensor` or NumPy array views of the file.

    Raises:
        FileFormatError: The file is corrupt, exceeds a header limit or is in another format, or a shard is missing.
        OSError: `path` does not exist or cannot be read.
    """
    path = expand_path(path)
    if path.is_dir():
        return read_directory(path)
    return read_indexed_shards(path) if path.name.endswith(INDEX_SUFFIX) else read_file(path)


def _get_host_tensor(tensor: Any, name: str) -> Tensor:
    if isinstance(tensor, QuantizedTensor):
        return to_host(tensor)
    return tensor if isinstance(tensor, UnsupportedTensor) else copy_to_host(tensor, f"tensor {name!r}")


def save(path: str | os.PathLike[str], tensors: Mapping[str, Any], metadata: Mapping[str, Any] | None = None) -> None:
    """Write tensors to a file atomically: on any error, an existing file at `path` is unchanged.

    Warns if a GGUF tensor's name or dimension count exceeds the limits of ggml's default build.

    Args:
        path: The output file. Its suffix selects the container: .gguf, .safetensors or .sbs.
        tensors: Arrays of any shape and strides, `QuantizedTensor`s and `UnsupportedTensor`s, by name, in host or
            device memory. May be a result of `load`, even of `path` itself.
        metadata: Values by string key. Defaults to `tensors.metadata` if `tensors` is a result of `load`.

    Raises:
        ValueError: The suffix is unknown, or the container cannot represent a tensor's type, name or size.
        TypeError: A name or key is not a string, or a dtype or metadata value cannot be stored.
        OSError: The file cannot be written.
    """
    path = expand_path(path)
    container, output_metadata = get_output_container(path), Metadata(metadata)
    if isinstance(tensors, TensorFile):
        infos = tensors.info
        if metadata is None:
            output_metadata = tensors.metadata.copy()
        output_metadata.types = tensors.lazy_metadata.types | output_metadata.types
    else:
        tensors = {name: _get_host_tensor(tensor, name) for name, tensor in tensors.items()}
        infos = {name: TensorInfo.from_tensor(tensor, name) for name, tensor in tensors.items()}
    if container == GGUF and is_shard(output_metadata):
        output_metadata = strip_split_keys(output_metadata)
    writer = create_writer(container, infos, output_metadata)
    for warning in writer.warnings:
        warnings.warn(warning, stacklevel=2)
    with writer.open_for_write(path):
        for name, info in infos.items():
            if isinstance(tensors, TensorFile):
                for start in range(0, info.nbytes, WRITE_CHUNK_BYTES):
                    stop = min(start + WRITE_CHUNK_BYTES, info.nbytes)
                    writer.write(name, tensors.read_bytes(name, start, stop), start)
                    tensors.release_pages(name, start, stop)
            else:
                tensor = tensors[name]
                writer.write(name, tensor.data if isinstance(tensor, QuantizedTensor | UnsupportedTensor) else tensor)
