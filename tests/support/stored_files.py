"""The tensors and metadata of the frozen files in data/, which also seed the fuzzer."""

import ml_dtypes
import numpy as np

import nuqcodec as nq
from nuqcodec.testing.samples import GGML_FORMATS, sample_normal

GGUF_METADATA = {
    **{
        name: np.dtype(name).type(3)
        for name in ("uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64")
    },
    "float32": np.float32(0.1),
    "float64": np.float64(0.1),
    "bool": True,
    "text": "вес 重み",
    "words": ["a", "", "Ġb"],
    "numbers": np.array([1, -2], np.int16),
    "flags": [True, False],
    "nested": [np.array([1.5], np.float32), ["x"], [np.array([7], np.uint8)]],
}
SBS_METADATA = {"tokenizer": b"unavailable", "layers": 2}


def make_gguf_tensors():
    quantized = {format: nq.encode(sample_normal(1, 256), format) for format in GGML_FORMATS}
    return quantized | {
        "вес": sample_normal(2, 3).astype(ml_dtypes.bfloat16),
        "ids": np.arange(3),
        "empty": sample_normal(0, 4),
    }


def make_sbs_tensors():
    return {
        "nuq": nq.encode(sample_normal(2, 3, 51), "NUQ"),
        "sfp": nq.encode(sample_normal(3, 5), "SFP"),
        "bias": sample_normal(5),
    }


def decode_tensors(tensors):
    return {
        name: nq.decode(tensor) if isinstance(tensor, nq.QuantizedTensor) else tensor
        for name, tensor in tensors.items()
    }


def assert_tensors_equal(actual, expected):
    assert set(actual) == set(expected)
    for name, array in expected.items():
        np.testing.assert_array_equal(actual[name], array, strict=True)
