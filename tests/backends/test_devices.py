"""Tests device selection, with a mock backend for a device type that is not built in."""

from types import SimpleNamespace

import numpy as np
import pytest

import nuqcodec as nq
from nuqcodec.backend import Blank, DeviceArray, export_dlpack, load_backend
from nuqcodec.testing.samples import sample_normal

WEIGHTS, X, BIAS = sample_normal(4, 64), sample_normal(3, 64), sample_normal(4)
TENSOR = nq.encode(WEIGHTS, "Q8_0")


class MockArray:
    """The mock backend's array class. It has neither a CUDA nor a NumPy interface."""

    def __init__(self, values, device_index):
        self.values, self.device_index, self.nbytes = values.copy(), device_index, values.nbytes

    def __nuqcodec_array__(self):
        return DeviceArray(self, 0, self.values.shape, self.values.dtype, device=self.device_index, device_type="mock")


class MockStream:
    def __init__(self, device_index):
        self.__nuqcodec_device__ = nq.Device("mock", device_index)


def get_values(array):
    return array.owner.values if isinstance(array, DeviceArray) else getattr(array, "values", array)


def write_output(out, values, device_index):
    if isinstance(out, Blank):
        return MockArray(values.astype(out.dtype), device_index)
    get_values(out)[...] = values
    return None


class MockBackend:
    """Has two devices, computes with the "cpu" backend, and logs (method, selected device, stream) in `calls`."""

    protocol_version, memory = 1, "mock"

    def __init__(self, device_index=None, calls=None):
        self.device_index, self.calls = device_index, [] if calls is None else calls

    def describe(self):
        return "two mock devices"

    def supports(self, operation, format):
        return operation in ("encode", "feedback", "decode", "linear") and format in ("Q8_0", "Q8_1")

    def count_devices(self):
        return 2

    def select_device(self, index):
        return MockBackend(index, self.calls)

    def download(self, array, stream):
        self.calls.append(("download", self.device_index, stream))
        return array.owner.values.copy()

    def encode(self, weights, format, importance, effort, scale, stream):
        self.calls.append(("encode", self.device_index, stream))
        tensor = nq.encode(get_values(weights), format, importance, effort)
        if isinstance(weights, DeviceArray):
            return nq.QuantizedTensor(MockArray(tensor.data, weights.device), format, weights.shape)
        return tensor

    def encode_with_feedback(self, weights, format, hessians, effort, scale, stream):
        self.calls.append(("encode_with_feedback", self.device_index, stream))
        return nq.encode(get_values(weights), format, effort=effort, hessian=hessians[0])

    def prepare(self, tensor, stream):
        self.calls.append(("prepare", self.device_index, stream))
        return MockArray(get_values(tensor.data), self.device_index or tensor.device.index)

    def unprepare(self, prepared):
        return prepared.data.values

    def decode(self, tensor, rows, out, stream):
        self.calls.append(("decode", self.device_index, stream))
        values = nq.decode(nq.QuantizedTensor(get_values(tensor.data), tensor.format, tensor.shape))
        return write_output(out, values if rows is None else values[get_values(rows)], tensor.device.index)

    def linear(self, x, weights, bias, precision, out, stream):
        self.calls.append(("linear", self.device_index, stream))
        values = nq.decode(nq.QuantizedTensor(get_values(weights.data), weights.format, weights.shape))
        result = get_values(x) @ values.T + (0 if bias is None else get_values(bias))
        return write_output(out, result, weights.device.index)


class Protocol1CudaBackend:
    """A plugin for CUDA memory with only the members of release 0.1.0. It returns the arguments that it receives."""

    protocol_version, memory = 1, "cuda"

    def supports(self, operation, format):
        return operation == "linear"

    def prepare(self, tensor, stream):
        return SimpleNamespace(nbytes=tensor.nbytes, was_on_device=tensor.on_device, stream=stream)

    def unprepare(self, prepared):
        return TENSOR.data

    def linear(self, x, weights, bias, precision, out, stream):
        return x, out, stream


def make_cuda_array(shape, typestr="<f4"):
    """Return an object that describes CUDA memory, which no test reads."""
    interface = {"shape": shape, "typestr": typestr, "data": (4096, False), "version": 3}
    return SimpleNamespace(__cuda_array_interface__=interface)


@pytest.fixture(autouse=True)
def calls(install_entry_points):
    """Install the backends "mock" and "legacy", and return the log of "mock"."""
    install_entry_points(__name__, "mocks", mock="MockBackend", legacy="Protocol1CudaBackend")
    return load_backend("mock").calls


def test_host_tensors_are_on_cpu_device():
    prepared = nq.prepare(TENSOR, device=0)
    assert TENSOR.device == prepared.device == nq.Device("cpu", 0)
    assert nq.prepare(prepared, device=0) is prepared
    np.testing.assert_array_equal(nq.encode(WEIGHTS, "Q8_0", device=0).data, TENSOR.data)


@pytest.mark.parametrize("index", [0, 1, np.int64(1)], ids=repr)
def test_device_index_reaches_encoder_and_gptq(calls, index):
    np.testing.assert_array_equal(nq.encode(WEIGHTS, "Q8_0", backend="mock", device=index).data, TENSOR.data)
    nq.encode(WEIGHTS, "Q8_0", backend="mock", hessian=np.eye(64), device=index)
    nq.encode(WEIGHTS, "Q8_0", backend="mock")
    assert calls == [("encode", index, None), ("encode_with_feedback", index, None), ("encode", None, None)]


def test_prepare_copies_weights_to_selected_device():
    prepared = nq.prepare(TENSOR, backend="mock", device=1)
    assert prepared.device == nq.Device("mock", 1) and str(prepared.device) == "mock:1"
    assert nq.prepare(prepared, device=1) is nq.prepare(prepared, "mock") is prepared
    assert nq.prepare(nq.prepare(TENSOR), "mock", device=1).device == prepared.device
    np.testing.assert_array_equal(nq.unprepare(prepared).data, TENSOR.data)


def test_device_arrays_select_their_backend_and_results_stay_on_their_device():
    tensor, values = nq.encode(MockArray(WEIGHTS, 1), "Q8_0"), nq.decode(TENSOR)
    assert tensor.on_device and tensor.device == nq.prepare(tensor).device == nq.Device("mock", 1)
    for weights in (tensor, nq.prepare(tensor)):
        result = nq.linear(MockArray(X, 1), weights, MockArray(BIAS, 1))
        assert result.device_index == 1
        np.testing.assert_allclose(result.values, X @ values.T + BIAS, atol=1e-5)
        np.testing.assert_allclose(nq.linear(X, weights), X @ values.T, atol=1e-5)
        np.testing.assert_array_equal(nq.decode(weights, rows=MockArray(np.array([3, 0]), 1)).values, values[[3, 0]])
    out = MockArray(np.zeros_like(values), 0)
    assert nq.decode(TENSOR, out=out) is out
    np.testing.assert_array_equal(out.values, values)


def test_copies_to_host_use_backend_of_array(tmp_path):
    tensor, moments = nq.encode(MockArray(WEIGHTS, 1), "Q8_0"), np.diag(np.arange(1, 65, dtype=np.float32))
    nq.save(tmp_path / "a.safetensors", {"tensor": tensor, "x": MockArray(X, 0)})
    saved = nq.load(tmp_path / "a.safetensors")
    np.testing.assert_array_equal(saved["x"], X)
    for host_copy in (nq.to_host(tensor), saved["tensor"], nq.unprepare(nq.prepare(tensor, "cpu", device=0))):
        np.testing.assert_array_equal(host_copy.data, TENSOR.data)
    assert not nq.prepare(tensor, "legacy").data.was_on_device
    np.testing.assert_array_equal(nq.Hessian(MockArray(moments, 1)).importance, moments.diagonal() / 64)


def test_stream_selects_its_backend_which_receives_it_unchanged(calls):
    stream = MockStream(1)
    nq.encode(WEIGHTS, "Q8_0", MockArray(np.ones(64), 1), stream=stream)
    nq.decode(TENSOR, stream=stream)
    nq.linear(X, nq.prepare(TENSOR, stream=stream), stream=stream)
    assert calls == [(method, None, stream) for method in ("download", "encode", "decode", "prepare", "linear")]


def test_download_receives_no_stream_of_another_device_type(calls):
    with pytest.raises(nq.BackendError, match="accepts no array or stream on cuda"):
        nq.encode(WEIGHTS, "Q8_0", MockArray(np.ones(64), 1), backend="mock", stream=7)
    assert calls == [("download", None, None)]


@pytest.mark.parametrize(
    ("backend", "device", "error", "message"),
    [
        ("mock", 2, ValueError, r"device must be in range\(2\) for the backend 'mock', got 2"),
        ("mock", -1, ValueError, r"range\(2\) for the backend 'mock', got -1"),
        (None, 1, ValueError, r"range\(1\) for the backend 'cpu', got 1"),
        ("mock", "mock:1", TypeError, "device must be an integer index.*got 'mock:1'"),
        ("mock", 1.0, TypeError, "device must be an integer index"),
        ("mock", True, TypeError, "device must be an integer index"),
    ],
)
def test_invalid_device_index_is_rejected(backend, device, error, message):
    for weights in (TENSOR, nq.prepare(TENSOR, backend)):
        with pytest.raises(error, match=message):
            nq.prepare(weights, backend, device=device)
    with pytest.raises(error, match=message):
        nq.encode(WEIGHTS, "Q8_0", backend=backend, device=device)


def test_device_index_that_differs_from_that_of_data_is_rejected():
    tensor = nq.encode(MockArray(WEIGHTS, 0), "Q8_0")
    for call in [
        lambda: nq.encode(MockArray(WEIGHTS, 0), "Q8_0", device=1),
        lambda: nq.encode(WEIGHTS, "Q8_0", device=1, stream=MockStream(0)),
        lambda: nq.prepare(tensor, device=1),
        lambda: nq.prepare(nq.prepare(tensor), device=1),
    ]:
        with pytest.raises(ValueError, match="device is 1, but an argument is on mock:0"):
            call()


def test_arguments_on_different_devices_are_rejected():
    tensor, x = nq.encode(MockArray(WEIGHTS, 0), "Q8_0"), MockArray(X, 1)
    for call in [
        lambda: nq.linear(x, tensor),
        lambda: nq.linear(nq.encode(x, "Q8_1"), tensor),
        lambda: nq.linear(x, TENSOR, MockArray(BIAS, 0)),
        lambda: nq.linear(x, TENSOR, out=MockArray(np.zeros((3, 4), np.float32), 0)),
        lambda: nq.linear(x, TENSOR, stream=MockStream(0)),
        lambda: nq.decode(tensor, rows=MockArray(np.array([0]), 1)),
        lambda: nq.decode(nq.prepare(tensor), out=MockArray(WEIGHTS, 1)),
    ]:
        with pytest.raises(ValueError, match="must be on one device, got mock:0 and mock:1"):
            call()


def test_backend_rejects_other_device_types():
    prepared = nq.prepare(TENSOR, "mock")
    for call, message in [
        (lambda: nq.linear(make_cuda_array((64,)), prepared), "'mock' works in mock memory.* on cuda"),
        (lambda: nq.linear(X, prepared, stream=7), "'mock' works in mock memory.* on cuda"),
        (lambda: nq.linear(MockArray(X, 1), nq.prepare(TENSOR)), "'cpu' works in host memory.* on mock:1"),
        (lambda: nq.linear(MockArray(X, 1), TENSOR, backend="legacy"), "'legacy' works in cuda memory.* on mock:1"),
        (lambda: nq.prepare(TENSOR, "legacy", stream=MockStream(0)), "'legacy' works in cuda memory.* on mock:0"),
    ]:
        with pytest.raises(nq.BackendError, match=message):
            call()
    with pytest.raises(TypeError, match="values must be in host memory"):
        nq.nuq.cluster(MockArray(X, 0))


def test_protocol_1_cuda_plugin_receives_device_arrays_and_stream_handles():
    tensor = nq.QuantizedTensor(make_cuda_array((TENSOR.nbytes,), "|u1"), "Q8_0", TENSOR.shape)
    prepared = nq.prepare(tensor, "legacy", stream=SimpleNamespace(cuda_stream=7))
    assert prepared.data.was_on_device and prepared.data.stream == 7
    assert tensor.device == prepared.device == nq.Device("cuda", None)
    x, out, stream = nq.linear(make_cuda_array((3, 64)), prepared, stream=9)
    assert type(x) is DeviceArray and (x.pointer, x.device, x.stream, x.is_plain) == (4096, None, 0, True)
    assert (out, stream) == (Blank((3, 4), np.dtype(np.float32)), 9)
    with pytest.raises(nq.BackendError, match="'legacy' cannot select a device, so device must be None, got 0"):
        nq.prepare(TENSOR, "legacy", device=0)


@pytest.mark.parametrize("dtype", ["float32", "float16", "uint8"])
def test_export_dlpack_describes_memory_of_given_device_type(dtype):
    values, dlpack_cpu_device = np.arange(6, dtype=dtype).reshape(2, 3), (1, 0)
    view = DeviceArray(values, values.ctypes.data, values.shape, values.dtype)
    imported = np.from_dlpack(SimpleNamespace(__dlpack__=lambda **_: export_dlpack(view, dlpack_cpu_device)))
    np.testing.assert_array_equal(imported, values, strict=True)
    assert np.shares_memory(imported, values)
