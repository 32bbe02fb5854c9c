"""Tests the GGUF reader and writer against the gguf package and against files built byte by byte."""

import os
import struct

import gguf
import numpy as np
import pytest

import nuqcodec as nq
from nuqcodec.testing.samples import sample_bytes, sample_normal
from reference_data import DATA_DIRECTORY
from stored_files import GGUF_METADATA, assert_tensors_equal, decode_tensors, make_gguf_tensors

GGML_TYPES = gguf.GGMLQuantizationType


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


def write_reference_file(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def pack_string(value):
    return struct.pack("<Q", len(value)) + value


def build_gguf(tensors=(), keys=(), data=b"", version=3):
    """Each tensor is (name, dimensions, type ID, offset), and each key is (name, value type ID, serialized value)."""
    header = b"GGUF" + struct.pack("<IQQ", version, len(tensors), len(keys))
    header += b"".join(pack_string(name) + struct.pack("<I", type_id) + value for name, type_id, value in keys)
    for name, dimensions, type_id, offset in tensors:
        header += pack_string(name) + struct.pack(
            f"<I{len(dimensions)}QIQ", len(dimensions), *dimensions, type_id, offset
        )
    return header + bytes(-len(header) % 32) + data


@pytest.mark.parametrize("alignment", [16, 32, 64])
def test_reference_package_file_round_trips_byte_for_byte(path, alignment):
    writer, blocks = gguf.GGUFWriter(path, "tiny"), sample_bytes("Q4_0", 96).reshape(3, 18)
    writer.add_custom_alignment(alignment)
    add_methods = {name: getattr(writer, f"add_{name}") for name in GGUF_METADATA if hasattr(writer, f"add_{name}")}
    for name, add in add_methods.items():
        add(name, np.asarray(GGUF_METADATA[name]).item())
    writer.add_array("words", GGUF_METADATA["words"])
    writer.add_array("nested", [[1, 2], [3]])
    writer.add_tensor("вес/重み", sample_normal(2, 3, 5))
    writer.add_tensor("packed", blocks, raw_dtype=GGML_TYPES.Q4_0)
    write_reference_file(writer)
    tensors = nq.load(path)
    assert len(add_methods) == 11 and all(tensors.metadata.types[name] == name for name in add_methods)
    assert all(tensors.metadata[name] == GGUF_METADATA[name] for name in [*add_methods, "words"])
    assert {type(tensors.metadata[name]) for name in add_methods} == {int, float, bool}
    assert [item.tolist() for item in tensors.metadata["nested"]] == [[1, 2], [3]]
    with np.errstate(invalid="ignore"):
        assert_tensors_equal(
            decode_tensors(tensors),
            {"вес/重み": sample_normal(2, 3, 5), "packed": gguf.dequantize(blocks, GGML_TYPES.Q4_0)},
        )
    for arguments in ([tensors], [dict(tensors), {} | tensors.metadata | {}], [tensors, {**tensors.metadata}]):
        nq.save(copy := path.with_name("copy.gguf"), *arguments)
        assert copy.read_bytes() == path.read_bytes()


def test_reference_package_reads_every_saved_format(path):
    tensors = {
        name: tensor for name, tensor in make_gguf_tensors().items() if name != "Q8_1"
    }  # the gguf package has the wrong block size for Q8_1
    nq.save(path, tensors)
    for expected, actual in zip(tensors.values(), gguf.GGUFReader(path).tensors, strict=True):
        is_quantized = isinstance(expected, nq.QuantizedTensor)
        assert actual.data.tobytes() == (expected.data if is_quantized else expected).tobytes()
        assert tuple(actual.shape[::-1]) == expected.shape and (
            not is_quantized or actual.tensor_type.name == expected.format
        )


@pytest.mark.parametrize(
    ("value", "expected_type"),
    [
        (5, "uint32"),
        (-5, "int32"),
        (2**40, "int64"),
        (2**63, "uint64"),
        (1e-5, "float32"),
        (1767225600.25, "float64"),
        (1e300, "float64"),
        ([1, 2], "array[int32]"),
        ([1, 0.5], "array[float32]"),
        ([], "array[string]"),
        (b"ab", "array[uint8]"),
        (np.array([1, 2], ">u2"), "array[uint16]"),
    ],
)
def test_save_infers_metadata_types_for_llama_cpp(path, value, expected_type):
    nq.save(path, {}, {"key": value})
    metadata = nq.load(path).metadata
    assert metadata.types == {"key": expected_type}
    assert np.asarray(metadata["key"]).tolist() == pytest.approx(
        list(value) if "array" in expected_type else value, rel=1e-7
    )


def test_save_keeps_metadata_type_if_new_value_is_representable(path):
    nq.save(path, {}, {"a": np.uint8(1), "b": np.uint8(1), "c": np.float64(1), "d": np.zeros(0, np.int64)})
    nq.save(path, {}, nq.load(path).metadata | {"a": 200, "b": 300, "c": 2, "d": [1]})
    assert nq.load(path).metadata.types == {"a": "uint8", "b": "uint32", "c": "float64", "d": "array[int64]"}


def test_safetensors_round_trip_preserves_types_and_invalid_utf8(path):
    keys = [
        (b"words", 9, struct.pack("<IQ", 8, 1) + pack_string(b"\xff\xc3")),
        (b"invalid", 8, pack_string(b"\x80")),
        (b"n", 3, b"\1\0"),
    ]
    keys.append((b"scores", 9, struct.pack("<IQ2d", 12, 2, 0.5, np.inf)))
    path.write_bytes(build_gguf([(b"t", [256], 17, 0)], keys, bytes(range(74)) + bytes(22)))
    nq.save(intermediate_path := path.with_suffix(".safetensors"), nq.load(path))
    nq.save(round_trip_path := path.with_name("round_trip.gguf"), nq.load(intermediate_path))
    before, after = nq.load(path), nq.load(round_trip_path)
    assert after.metadata.types == before.metadata.types and after.info == before.info
    assert all(
        pack_string(name) + struct.pack("<I", type_id) + value in round_trip_path.read_bytes()
        for name, type_id, value in keys
    )


def test_load_reads_version_2_with_offset_above_4_gib(path):
    header = build_gguf([(b"large", [2**30, 5], 24, 0), (b"last", [2], 0, 5 << 30)], version=2)
    with path.open("wb") as file:
        file.write(header)
        file.seek((5 << 30) - 1, os.SEEK_CUR)
        file.write(b"\7" + struct.pack("<2f", 1, 2))
    tensors = nq.load(path)
    assert tensors["last"].tolist() == [1, 2] and tensors["large"][4, -1] == 7


@pytest.mark.parametrize(("type_id", "name", "size"), [(16, "IQ2_XXS", 66), (39, "MXFP4", 136), (99, "GGML_99", 160)])
def test_unsupported_type_round_trips_and_fails_only_on_decode(path, type_id, name, size):
    content = bytes(range(size)).ljust(-(-size // 32) * 32, b"\0")
    path.write_bytes(
        build_gguf([(b"unsupported", [256], type_id, 0), (b"b", [8], 0, len(content))], data=content + bytes(32))
    )
    tensors = dict(nq.load(path))
    assert (tensors["unsupported"].format, tensors["unsupported"].shape, tensors["b"].tolist()) == (
        name,
        (256,),
        [0] * 8,
    )
    for function in (nq.decode, nq.prepare, np.asarray):
        with pytest.raises(nq.FileFormatError, match=f"'unsupported' has the unsupported type {name}"):
            function(tensors["unsupported"])
    nq.save(copy := path.with_name("copy.gguf"), tensors)
    assert copy.read_bytes() == path.read_bytes()


def make_array_key(*levels):
    return [(b"key", 9, b"".join(struct.pack("<IQ", *level) for level in levels))]


ONE_TENSOR = [(b"t", [8], 0, 0)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"GGUF" + struct.pack(">IQQ", 3, 0, 0), "big-endian"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"\xef\xbb\xbf\r\n<!DOCTYPE html>", "HTML page"),
        (b"Entry not found", "server's error page"),
        (b"tjgg\3\0\0\0", "before GGUF"),
        (b"GG", "truncated"),
        (bytes(64), "not a GGUF file"),
        (build_gguf(version=1), "version 1"),
        (build_gguf(ONE_TENSOR, data=bytes(31)), "truncated"),
        (build_gguf(ONE_TENSOR)[:40], "truncated"),
        (b"GGUF" + struct.pack("<IQQ", 3, 2**60, 0), r"tensor count .* exceeds the limit \(1,048,576\)"),
        (b"GGUF" + struct.pack("<IQQ", 3, 0, 2**60), r"key count .* exceeds the limit \(65,536\)"),
        (b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 2**40), "length of a metadata key .* exceeds the limit"),
        (build_gguf(keys=[(b"key", 8, b"\xff" * 8)]), "truncated or corrupt: the metadata 'key'"),
        (build_gguf(keys=make_array_key((6, 2**62))), "truncated"),
        (build_gguf(keys=make_array_key((8, 2**20))), "truncated"),
        (build_gguf(keys=make_array_key((8, 2**40))), "strings in arrays .* exceeds the limit"),
        (build_gguf(keys=make_array_key((9, 2**40))), "nested arrays .* exceeds the limit"),
        (build_gguf(keys=make_array_key(*[(9, 1)] * 5000)), r"nesting depth .* exceeds the limit \(8\)"),
        (build_gguf(keys=[(b"key", 13, b"")]), "unknown type 13"),
        (build_gguf(keys=[(b"key", 0, b"1")] * 2), "duplicate metadata key"),
        (build_gguf(keys=[(b"general.alignment", 4, bytes(4))]), "power of two"),
        (build_gguf(ONE_TENSOR * 2), "duplicate tensor name"),
        (build_gguf([*ONE_TENSOR, (b"u", [8], 0, 0)], data=bytes(32)), "overlap"),
        (build_gguf([(b"t", [1], 0, 4)], data=bytes(32)), "multiple of 32"),
        (build_gguf([(b"t", [1], 0, 2**63)]), "truncated"),
        (build_gguf([(b"t", [1] * 17, 0, 0)]), "dimension count"),
        (build_gguf([(b"t", [2**32, 2**32], 0, 0)]), "shape .* is too large"),
        (build_gguf([(b"t", [16, 2], 2, 0)], data=bytes(32)), "multiple of Q4_0's block size"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_load_rejects_invalid_gguf_file(path, content, message):
    path.write_bytes(content)
    with pytest.raises(nq.FileFormatError, match=message):
        nq.load(path)


def test_load_rejects_oversized_header(path):
    path.write_bytes(build_gguf(keys=[(b"key", 8, struct.pack("<Q", 2**30))]))
    os.truncate(path, 2**31)
    with pytest.raises(nq.FileFormatError, match=r"header size .* exceeds the limit \(268,435,456\)"):
        nq.load(path)


@pytest.mark.parametrize(
    ("tensors", "metadata", "error", "message"),
    [
        ({"a": nq.encode(sample_normal(4), "NUQ")}, {}, ValueError, "NUQ.*write .safetensors or .sbs"),
        ({"a": nq.encode(sample_normal(4), "SFP")}, {}, ValueError, "SFP.*write .safetensors or .sbs"),
        ({"a": np.ones(2, bool)}, {}, ValueError, "BOOL.*write .safetensors$"),
        ({}, {"key": None}, TypeError, "'key' cannot be stored"),
        ({}, {"key": [1, "a"]}, TypeError, "'key' cannot be stored"),
        ({}, {"key": 2**64}, TypeError, "over 64 bits"),
        ({}, {"k" * 70000: 1}, ValueError, r"exceeds the limit \(65,535\)"),
        ({}, {"general.alignment": 24}, ValueError, "power of two"),
    ],
)
def test_save_rejects_contents_unsupported_by_gguf(path, tensors, metadata, error, message):
    with pytest.raises(error, match=message):
        nq.save(path, tensors, metadata)
    assert not list(path.parent.iterdir())


@pytest.mark.parametrize(
    "tensors",
    [{"é" * 32 + "a": sample_normal(1), "é" * 32 + "b": sample_normal(2)}, {"t": sample_normal(2, 2, 2, 2, 2)}],
)
def test_save_warns_about_long_names_and_five_dimensions(path, tensors):
    with pytest.warns(UserWarning, match="ggml's default build will reject"):
        nq.save(path, tensors)
    assert_tensors_equal({tensor.name: tensor.data for tensor in gguf.GGUFReader(path).tensors}, tensors)


SPLIT_TENSORS = {f"t{number}": sample_normal(3, seed=number) for number in range(4)}


@pytest.fixture(params=[False, True], ids=["", "empty first shard"])
def shard_paths(path, request):
    writer = gguf.GGUFWriter(path, "tiny", split_max_tensors=2 if request.param else 1, small_first_shard=request.param)
    for name, array in SPLIT_TENSORS.items():
        writer.add_tensor(name, array)
    write_reference_file(writer)
    return sorted(path.parent.iterdir())


def test_load_opens_split_model_from_any_shard(shard_paths, path):
    for shard_path in shard_paths:
        tensors = nq.load(shard_path)
        assert_tensors_equal(tensors, SPLIT_TENSORS)
        assert tensors.metadata == {"general.architecture": "tiny"} and tensors.paths == shard_paths


def test_load_reports_missing_renamed_or_mismatched_shard(shard_paths, path):
    shard_paths[1].rename(path)
    with pytest.raises(nq.FileFormatError, match=f"shard 2 of {len(shard_paths)} is missing: .*{shard_paths[1].name}"):
        nq.load(shard_paths[0])
    with pytest.raises(nq.FileFormatError, match=f"is shard 2 of {len(shard_paths)}.*ends in -00002-of-"):
        nq.load(path)
    shard_paths[1].write_bytes(shard_paths[2].read_bytes())
    with pytest.raises(nq.FileFormatError, match="is not shard 2 of"):
        nq.load(shard_paths[0])


def test_load_reads_frozen_gguf_file():
    tensors = nq.load(DATA_DIRECTORY / "version1.gguf")
    assert_tensors_equal(decode_tensors(tensors), nq.load(DATA_DIRECTORY / "version1-gguf-values.safetensors"))
    np.testing.assert_equal(dict(tensors.metadata), GGUF_METADATA)
    assert tensors.metadata.types["numbers"] == "array[int16]" and tensors.metadata.types["int8"] == "int8"
