"""Writes a GGUF file of version 3."""

import struct
from typing import Any

import numpy as np

from nuqcodec.files._strings import pack_strings
from nuqcodec.files.binary_reader import check_limit
from nuqcodec.files.gguf.constants import (
    ALIGNMENT_KEY,
    GGML_TYPE_IDS,
    GGUF_MAGIC,
    MAX_ARRAY_DEPTH,
    VALUE_TYPES,
    get_alignment,
    make_tensor_info,
)
from nuqcodec.files.gguf.reader import GgufHeader
from nuqcodec.files.metadata import ARRAY, STRING, get_item_type, infer_typed_value
from nuqcodec.files.writer import Writer, align_up

_VERSION = 3
_GGML_MAX_NAME_BYTES = 63  # GGML_MAX_NAME, less the terminating zero
_GGML_MAX_DIMS = 4


def _serialize_array(array_type: str, items: Any, depth: int) -> bytes:
    check_limit(depth, MAX_ARRAY_DEPTH, "the array nesting depth")
    item_type = get_item_type(array_type)
    prefix = struct.pack("<IQ", VALUE_TYPES.index(item_type), len(items))
    if item_type == ARRAY:
        return prefix + b"".join(_serialize_array(*infer_typed_value(item), depth + 1) for item in items)
    return prefix + (pack_strings(items) if item_type == STRING else items.tobytes())


def _serialize_value(value_type: str, value: Any) -> bytes:
    if get_item_type(value_type):
        return struct.pack("<I", VALUE_TYPES.index(ARRAY)) + _serialize_array(value_type, value, depth=1)
    prefix = struct.pack("<I", VALUE_TYPES.index(value_type))
    return prefix + (pack_strings([value]) if value_type == STRING else value.tobytes())


class GgufWriter(Writer):
    """Writes one GGUF file, with the tensors in the order of `infos`."""

    @staticmethod
    def supports_type(type_name: str) -> bool:
        return GGML_TYPE_IDS.get_id(type_name) is not None

    def _compute_layout(self) -> None:
        alignment = get_alignment(self.metadata)
        header = bytearray(GGUF_MAGIC + struct.pack("<IQQ", _VERSION, len(self.infos), len(self.metadata)))
        for key in self.metadata:
            if key == ALIGNMENT_KEY:
                value_type, value = infer_typed_value(np.uint32(alignment))
            else:
                value_type, value = self.metadata.get_typed_value(key)
            header += pack_strings([key]) + _serialize_value(value_type, value)
        data_offsets, data_size = {}, 0
        for name, info in self.infos.items():
            type_id, dimension_count = GGML_TYPE_IDS.get_id(info.type), len(info.shape)
            assert type_id is not None
            if (expected := make_tensor_info(name, type_id, info.shape) or info).nbytes != info.nbytes:
                raise ValueError(f"tensor {name!r} has {info.nbytes} bytes, but {info.type} needs {expected.nbytes}")
            header += pack_strings([name])
            header += struct.pack(f"<I{dimension_count}QIQ", dimension_count, *info.shape[::-1], type_id, data_size)
            data_offsets[name], data_size = data_size, align_up(data_size + info.nbytes, alignment)
        self._header = bytes(header)
        try:
            GgufHeader(self._header)  # enforces the reader's limits
        except ValueError as error:
            raise ValueError(f"the GGUF file would be unreadable: {error}") from None
        data_start = align_up(len(header), alignment)
        self.offsets = {name: data_start + offset for name, offset in data_offsets.items()}
        self.size = data_start + data_size
        self._add_ggml_limit_warnings()

    def _add_ggml_limit_warnings(self) -> None:
        """Warn about names and ranks above ggml's default limits. Some programs build ggml with higher limits."""
        long_names = [name for name in self.infos if len(name.encode(errors="surrogateescape")) > _GGML_MAX_NAME_BYTES]
        high_rank_names = [name for name, info in self.infos.items() if len(info.shape) > _GGML_MAX_DIMS]
        for names, limit in (
            (long_names, f"{_GGML_MAX_NAME_BYTES} bytes in a name"),
            (high_rank_names, f"{_GGML_MAX_DIMS} dimensions"),
        ):
            if names:
                others = f" and {len(names) - 1} more" if len(names) > 1 else ""
                self.warnings.append(
                    f"ggml's default build will reject this file: its limit of {limit} is exceeded by "
                    f"{names[0]!r}{others}"
                )

    def _serialize_sections(self) -> dict[int, bytes]:
        return {0: self._header}
