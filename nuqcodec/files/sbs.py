"""Reads and writes gemma.cpp's .sbs files. The reader validates the file as untrusted input.

A file is a set of blobs, each with a key of up to 16 bytes. All fields are little-endian.

    header:     magic "SBS\\n" | blob count: uint32 | file size: uint64
    directory:  all keys, 16 bytes each | for each blob, offset: uint64 and length: uint64
    version 1:  header | directory | blobs
    version 2:  header with a blob count of 0 | blobs | directory | header

The blob `toc` (table of contents) has one record for each tensor, whose data is the blob of the same name. All other
blobs are metadata. Every tensor is a matrix, so the manifest blob records any other shape.
"""

import math
import mmap
import re
import struct
from collections.abc import Collection, Iterator
from pathlib import Path

from nuqcodec.files.binary_reader import BinaryReader, check_limit, make_truncation_error
from nuqcodec.files.gemma_config import CONFIG_KEY, replace_weight_type
from nuqcodec.files.manifest import MANIFEST_KEY, parse_manifest, parse_sizes, serialize_manifest
from nuqcodec.files.metadata import Metadata, make_array_type
from nuqcodec.files.tensor_file import TensorFile, TensorInfo, TensorLocation, check_no_overlap
from nuqcodec.files.type_ids import TypeIdTable
from nuqcodec.files.writer import Writer, align_up

SBS_SUFFIX = ".sbs"
SBS_MAGIC = b"SBS\n"
_HEADER_BYTES = _KEY_BYTES = 16
_DIRECTORY_ENTRY_BYTES = 32  # a key, an offset and a length
_MAX_BLOBS = 16383  # gemma.cpp's limit
_MAX_METADATA_BYTES = 1 << 28
_BLOB_ALIGNMENT = 256
_FILE_ALIGNMENT = 1 << 16  # gemma.cpp maps only whole pages
_TOC_KEY = "toc"
_VALID_KEY_PATTERN = re.compile(rf"(?!({_TOC_KEY}|{MANIFEST_KEY})\Z)[\x01-\x7f]{{1,{_KEY_BYTES}}}")

_GEMMA_I8 = "GEMMA_I8"
"""Groups of 128 codes with a scale and a zero point. It can be copied but not decoded."""
_GEMMA_TYPE_IDS = TypeIdTable(
    "GEMMA", {1: "F32", 2: "BF16", 3: "SFP", 4: "NUQ", 5: "F64", 6: "U32", 7: "U64", 8: _GEMMA_I8}
)


def _get_matrix_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    """Return the (rows, columns) in which a tensor of any shape is stored."""
    return math.prod(shape[:-1]), math.prod(shape[-1:])


def _read_blob_directory(memory: mmap.mmap) -> dict[str, tuple[int, int]]:
    """Return each blob's start and end offsets, by key."""
    reader = BinaryReader(memory)
    magic, blob_count, file_size = reader.read_struct("4sIQ", "the header")
    if not blob_count:  # version 2
        reader.position = len(memory) - _HEADER_BYTES
        magic, blob_count, file_size = reader.read_struct("4sIQ", "the header")
        reader.position -= _HEADER_BYTES + _DIRECTORY_ENTRY_BYTES * blob_count
        if magic != SBS_MAGIC or not blob_count or reader.position < _HEADER_BYTES:
            raise ValueError("the file is truncated or corrupt: it does not end in a blob directory")
    if file_size != len(memory):
        raise ValueError(f"the file is truncated or corrupt: expected {file_size:,} bytes, got {len(memory):,}")
    check_limit(blob_count, _MAX_BLOBS, "the blob count")
    keys = [reader.read_text(_KEY_BYTES, "the blob directory").rstrip("\0") for _ in range(blob_count)]
    blob_ranges = {}
    for key in keys:
        start, length = reader.read_struct("QQ", "the blob directory")
        if key in blob_ranges:
            raise ValueError(f"duplicate blob {key!r}")
        if start + length > file_size:
            raise make_truncation_error(f"the blob {key!r}", start + length, file_size)
        blob_ranges[key] = start, start + length
    check_no_overlap((*blob_range, key) for key, blob_range in blob_ranges.items())
    return blob_ranges


def _parse_toc(toc: bytes) -> Iterator[tuple[str, int, tuple[int, int], float]]:
    """Yield each tensor's name, type ID, shape and scale. `_serialize_toc_record` lists a record's fields."""
    reader, field = BinaryReader(toc), "a record"
    while reader.position < len(toc):
        try:
            (word_count,) = reader.read_struct("I", field)
            record = BinaryReader(bytes(reader.read_bytes(4 * word_count, field)))
            (name_word_count,) = record.read_struct("I", field)
            name = record.read_text(4 * name_word_count, field).rstrip("\0")
            type_id, _, _, row_count, column_count = record.read_struct("5I", field)
        except ValueError:
            raise ValueError("the table of contents is corrupt") from None
        try:
            (scale,) = record.read_struct("f", field)
        except ValueError:
            scale = 1.0  # a record may omit trailing fields, which then have their defaults
        yield name, type_id, (row_count, column_count), scale


def _make_tensor_info(name: str, type_id: int, shape: tuple[int, int], scale: float, nbytes: int) -> TensorInfo:
    type_name = _GEMMA_TYPE_IDS.get_name(type_id)
    if type_id not in _GEMMA_TYPE_IDS.known_names or type_name == _GEMMA_I8:
        info = TensorInfo(type_name, shape, nbytes, packed=True)
    elif (info := TensorInfo.from_type(type_name, shape)).nbytes != nbytes:
        raise ValueError(f"tensor {name!r} has {nbytes} bytes, which does not match {type_name} of shape {shape}")
    if not math.isfinite(scale):
        raise ValueError(f"the scale of tensor {name!r} must be finite, got {scale}")
    return info._replace(scale=scale)


def read_sbs(path: Path, memory: mmap.mmap) -> TensorFile:
    """Parse a .sbs file of version 1 or 2, mapped at `memory`. Unquantized tensors with a scale read as float32.

    Raises:
        ValueError: The file is corrupt, exceeds a limit or has no table of contents.
    """
    blob_ranges = _read_blob_directory(memory)
    if _TOC_KEY not in blob_ranges:
        raise ValueError(
            "the file has no table of contents, like those from before 2025; "
            "convert it with gemma.cpp's migrate_weights"
        )
    start, end = blob_ranges.pop(_TOC_KEY)
    check_limit(end - start, _MAX_METADATA_BYTES, "the size of the table of contents in bytes")
    infos, locations = {}, {}
    for name, type_id, matrix_shape, scale in _parse_toc(memory[start:end]):
        if name not in blob_ranges:
            raise ValueError(f"tensor {name!r} has no blob, or is listed twice")
        start, end = blob_ranges.pop(name)
        stored_info = _make_tensor_info(name, type_id, matrix_shape, scale, end - start)
        if scale != 1 and not stored_info.packed:
            infos[name] = TensorInfo.from_type("F32", matrix_shape)
            locations[name] = TensorLocation(path, memory, start, stored_info)
        else:
            infos[name], locations[name] = stored_info, TensorLocation(path, memory, start)
    metadata_size = sum(end - start for start, end in blob_ranges.values())
    check_limit(metadata_size, _MAX_METADATA_BYTES, "the metadata size in bytes")
    metadata = Metadata({key: memory[start:end] for key, (start, end) in blob_ranges.items()})
    if MANIFEST_KEY in metadata:
        for name, entry in parse_manifest(metadata.pop(MANIFEST_KEY), metadata).items():
            shape, info = parse_sizes(entry, "shape", name), infos.get(name)
            if info is None or _get_matrix_shape(shape) != info.shape or (info.packed and not shape):
                raise ValueError(
                    f"the manifest gives tensor {name!r} the shape {shape}, which matches no stored matrix"
                )
            infos[name] = info._replace(shape=shape)
    return TensorFile(SBS_SUFFIX, infos, locations, metadata, [path])


def _serialize_toc_record(name: str, info: TensorInfo) -> bytes:
    """Serialize, as 32-bit words: the count of all later words, the name's length in words, the name, `fields`."""
    row_count, column_count = _get_matrix_shape(info.shape)
    elements_are_bytes = info.type in ("NUQ", _GEMMA_I8) or info.nbytes % info.size
    element_count = info.nbytes if elements_are_bytes else info.size
    if max(element_count, row_count, column_count) >= 2**32:
        raise ValueError(f"tensor {name!r} is too large for .sbs, which stores element counts in 32 bits")
    type_id, element_bytes, row_stride = _GEMMA_TYPE_IDS.get_id(info.type), info.nbytes // element_count, column_count
    fields = (type_id, element_bytes, element_count, row_count, column_count, info.scale, row_stride)
    name_word_count = align_up(len(name), 4) // 4
    word_count = 1 + name_word_count + len(fields)
    return struct.pack(f"<2I{4 * name_word_count}s5IfI", word_count, name_word_count, name.encode(), *fields)


def _get_narrowest_type_id(infos: Collection[TensorInfo]) -> int:
    """Return the type ID of the first tensor with the minimum number of bits per element."""
    narrowest = min(infos, key=lambda info: 4 if info.type == "NUQ" else 8 * info.nbytes // info.size)
    type_id = _GEMMA_TYPE_IDS.get_id(narrowest.type)
    assert type_id is not None
    return type_id


class SbsWriter(Writer):
    """Writes one .sbs file of version 2, with the same bytes as gemma.cpp's writer."""

    @staticmethod
    def supports_type(type_name: str) -> bool:
        return _GEMMA_TYPE_IDS.get_id(type_name) is not None

    def _compute_layout(self) -> None:
        if not self.infos:
            raise ValueError("a .sbs file needs at least one tensor")
        for name, info in self.infos.items():
            if not _VALID_KEY_PATTERN.fullmatch(name):
                raise ValueError(
                    f"invalid tensor name {name!r} for .sbs: it must have 1 to {_KEY_BYTES} ASCII characters, "
                    f"and be neither {_TOC_KEY!r} nor {MANIFEST_KEY!r}"
                )
            if not (info.size and info.nbytes):
                raise ValueError(f"tensor {name!r} is empty, which .sbs does not allow")
        self._metadata_blobs = self._serialize_metadata()
        check_limit(sum(map(len, self._metadata_blobs.values())), _MAX_METADATA_BYTES, "the metadata size in bytes")
        self._blob_lengths = {name: info.nbytes for name, info in self.infos.items()}
        self._blob_lengths |= {key: len(blob) for key, blob in self._metadata_blobs.items()}
        self._blob_lengths[_TOC_KEY] = len(self._serialize_toc())
        blob_count = check_limit(len(self._blob_lengths), _MAX_BLOBS, "the number of tensors and other blobs")
        self.offsets, end = {}, _BLOB_ALIGNMENT
        for key, length in self._blob_lengths.items():
            self.offsets[key], end = end, align_up(end + length, _BLOB_ALIGNMENT)
        self.size = align_up(end + _HEADER_BYTES + _DIRECTORY_ENTRY_BYTES * blob_count, _FILE_ALIGNMENT)

    def _serialize_metadata(self) -> dict[str, bytes]:
        """Make a blob of each byte string, such as the config and the tokenizer, and a manifest of everything else."""
        blobs, metadata = {}, self.metadata
        for key, value in metadata.items():
            may_be_bytes = isinstance(value, bytes | bytearray) or hasattr(value, "dtype") or key in metadata.types
            if may_be_bytes and _VALID_KEY_PATTERN.fullmatch(key) and key not in self.infos:
                value_type, content = metadata.get_typed_value(key)
                if value_type == make_array_type("uint8") and content.size:
                    blobs[key] = content.tobytes()
        if CONFIG_KEY in blobs:
            # gemma.cpp aborts unless the config's weight type is the narrowest type in the file.
            blobs[CONFIG_KEY] = replace_weight_type(blobs[CONFIG_KEY], _get_narrowest_type_id(self.infos.values()))
        manifest_entries = {name: {"shape": info.shape} for name, info in self.infos.items() if len(info.shape) != 2}
        other_keys = [key for key in metadata if key not in blobs]
        if manifest_entries or other_keys:
            blobs[MANIFEST_KEY] = serialize_manifest(manifest_entries, metadata, other_keys).encode()
        return blobs

    def _serialize_toc(self) -> bytes:
        return b"".join(_serialize_toc_record(name, info) for name, info in self.infos.items())

    def _serialize_sections(self) -> dict[int, bytes]:
        keys = b"".join(key.encode().ljust(_KEY_BYTES, b"\0") for key in self._blob_lengths)
        ranges = b"".join(struct.pack("<QQ", self.offsets[key], length) for key, length in self._blob_lengths.items())
        header = SBS_MAGIC + struct.pack("<IQ", 0, _FILE_ALIGNMENT)
        trailer = keys + ranges + SBS_MAGIC + struct.pack("<IQ", len(self._blob_lengths), self.size)
        blobs = self._metadata_blobs | {_TOC_KEY: self._serialize_toc()}
        return {0: header, self.size - len(trailer): trailer} | {self.offsets[key]: blob for key, blob in blobs.items()}
