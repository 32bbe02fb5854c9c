"""Tests argument validation and array interoperability of encode, decode and QuantizedTensor."""

import pickle

import numpy as np
import pytest

import nuqcodec as nq
from nuqcodec import codec
from nuqcodec.testing.samples import FORMATS, sample_normal

WEIGHTS = sample_normal(4, 256)
PACKED = nq.encode(WEIGHTS, "Q4_K")


def test_format_lookup_ignores_case():
    assert len(nq.formats()) == 16
    assert nq.encode(WEIGHTS, "iq4_xs").format is nq.Format("Iq4_Xs") is nq.Format.IQ4_XS
    assert PACKED.format == PACKED.format.name == "Q4_K"
    assert (PACKED.format.bits_per_weight, PACKED.nbytes, PACKED.scale) == (4.5, 576, 1)


@pytest.mark.parametrize("format", FORMATS)
def test_packed_size_matches_kernels(format):
    data, out = np.zeros(nq.Format(format).packed_size(256), np.uint8), np.ones(256, np.float32)
    codec.decode_into(data, format, 1, out, 0, None)
    assert not out.any()
    with pytest.raises(ValueError, match="is too small for"):
        codec.decode_into(data[1:], format, 1, out, 0, None)


def test_shape_error_lists_supported_formats():
    with pytest.raises(
        ValueError, match=r"support this shape are NUQ, SFP, Q8_0, Q8_1, Q4_0, Q4_1, Q5_0, Q5_1, IQ4_NL$"
    ):
        nq.encode(sample_normal(2, 384), "Q4_K")


@pytest.mark.parametrize(
    ("overrides", "error", "message"),
    [
        ({"format": "Q9"}, ValueError, "unknown format 'Q9'"),
        ({"format": 4}, TypeError, "string"),
        ({"effort": "max"}, ValueError, "effort must be"),
        ({"weights": np.ones((2, 256), int)}, TypeError, "got int64"),
        ({"weights": np.ones((2, 256), complex)}, TypeError, "got complex128"),
        ({"weights": None}, TypeError, "got object"),
        ({"weights": np.float32(1)}, ValueError, "at least one dimension"),
        ({"importance": np.ones(255)}, ValueError, r"shape \(256,\)"),
        ({"importance": np.ones((4, 256))}, ValueError, r"shape \(256,\)"),
        ({"importance": np.r_[np.ones(255), np.nan]}, ValueError, "entry 255 is nan"),
        ({"importance": np.r_[np.inf, np.ones(255)]}, ValueError, "entry 0 is inf"),
        ({"importance": np.r_[1, -1, np.ones(254)]}, ValueError, "entry 1 is -1"),
        ({"importance": ["a"] * 256}, TypeError, "real numbers"),
        ({"scale": 2}, ValueError, "no tensor scale"),
        ({"format": "NUQ", "scale": 3}, ValueError, "power of two"),
        ({"format": "SFP", "scale": 2**-10}, nq.EncodeError, "represents magnitudes up to"),
    ],
)
def test_encode_rejects_invalid_arguments(overrides, error, message):
    with pytest.raises(error, match=message):
        nq.encode(**{"weights": WEIGHTS, "format": "Q4_K"} | overrides)


@pytest.mark.parametrize(
    ("overrides", "error", "message"),
    [
        ({"tensor": WEIGHTS}, TypeError, "QuantizedTensor"),
        ({"dtype": np.float64}, TypeError, "got float64"),
        ({"rows": [4]}, nq.RowError, "row 4 is out of range"),
        ({"rows": [-5]}, nq.RowError, "row -5"),
        ({"rows": np.array([2**63], np.uint64)}, nq.RowError, "out of range"),
        ({"rows": [0.5]}, TypeError, "integers"),
        ({"rows": [True]}, nq.RowError, "mask"),
        ({"out": [0.0]}, TypeError, "must be an array"),
        ({"out": np.empty((4, 255), "f4")}, ValueError, "shape"),
        ({"out": np.empty((4, 256), ">f4")}, TypeError, "out must be float32"),
        ({"out": np.empty((4, 256), "f4"), "dtype": "f2"}, TypeError, "dtype is float16"),
        ({"out": np.empty((256, 4), "f4").T}, ValueError, "contiguous"),
        ({"out": np.frombuffer(bytes(4096), "f4").reshape(4, 256)}, ValueError, "writable"),
    ],
)
def test_decode_rejects_invalid_arguments(overrides, error, message):
    with pytest.raises(error, match=message):
        nq.decode(**{"tensor": PACKED} | overrides)


def test_decode_rejects_out_overlapping_packed_data():
    out = np.zeros((1, 256), np.float32)
    with pytest.raises(ValueError, match="overlaps"):
        nq.decode(nq.QuantizedTensor(out.view(np.uint8)[0, :144], "Q4_K", (1, 256)), out=out)


def test_quantized_tensor_wraps_bytes_without_copy():
    for data in (PACKED.data.reshape(4, 144), memoryview(PACKED.data)):
        assert np.shares_memory(nq.QuantizedTensor(data, "q4_k", [4, 256]).data, PACKED.data)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((bytes(143), "Q4_K", (256,)), ValueError, "must have 144 bytes, got 143"),
        ((bytes(144), "Q4_K", (-1, -256)), ValueError, "negative"),
        ((bytes(144), "Q4_K", (2, 128)), ValueError, "multiple of 256"),
        ((bytes(144), "Q4_K", (256,), 2), ValueError, "no tensor scale"),
        ((bytes(144), "NUQ", (256,), np.nan), ValueError, "finite"),
        ((np.zeros(288, np.uint8)[::2], "Q4_K", (256,)), ValueError, "contiguous"),
        ((np.zeros(36, np.float32), "Q4_K", (256,)), TypeError, "uint8"),
    ],
)
def test_quantized_tensor_rejects_invalid_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        nq.QuantizedTensor(*arguments)


def test_decode_checks_bounds_after_shape_is_modified():
    tensor = nq.QuantizedTensor(PACKED.data, "Q4_K", (4, 256))
    tensor.shape = (400, 256)
    for rows in (None, [399], slice(300, None)):
        with pytest.raises(ValueError, match="is too small for"):
            nq.decode(tensor, rows=rows)


def test_tensor_and_encode_error_round_trip_through_pickle():
    tensor = nq.encode(WEIGHTS, "NUQ")
    np.testing.assert_array_equal(nq.decode(pickle.loads(pickle.dumps(tensor))), nq.decode(tensor))
    error = nq.EncodeError((1, 2), 3.0, "too large", "w")
    assert str(pickle.loads(pickle.dumps(error))) == "the weight at (1, 2) of tensor 'w' is 3: too large"


class DlpackExporter:
    """Exposes an array through DLPack only."""

    def __init__(self, array, device_type=1):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, lambda: (device_type, 0)


def test_encode_and_decode_accept_dlpack_arrays():
    out = np.empty((4, 256), np.float32)
    nq.decode(nq.encode(DlpackExporter(WEIGHTS), "Q4_K"), out=DlpackExporter(out))
    np.testing.assert_array_equal(out, nq.decode(PACKED))
    with pytest.raises(TypeError, match="host memory"):
        nq.encode(DlpackExporter(WEIGHTS, device_type=10), "Q4_K")  # ROCm


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_encode_and_decode_accept_torch_tensors(dtype):
    torch = pytest.importorskip("torch")
    parameter = torch.nn.Parameter(torch.tensor(WEIGHTS.T.copy()).to(getattr(torch, dtype))).T
    tensor = nq.encode(parameter, "Q4_K", importance=torch.ones(256))
    np.testing.assert_array_equal(tensor.data, nq.encode(WEIGHTS.astype(dtype), "Q4_K", np.ones(256)).data)
    out = torch.empty(2, 256, dtype=parameter.dtype)
    assert nq.decode(tensor, rows=torch.tensor([3, 0]), out=out) is out
    np.testing.assert_array_equal(out.float().numpy(), nq.decode(tensor, dtype)[[3, 0]].astype(np.float32))
