"""The `device` argument, and the devices that tensors report."""

from types import SimpleNamespace

import numpy as np
import pytest

import nuqcodec as nq
from nuqcodec.backend import get_array_view, get_torch_stream, load_backend
from nuqcodec.testing.matmul_reference import compute_relative_error, get_test_weights
from nuqcodec.testing.samples import sample_normal

TENSOR, VALUES = get_test_weights("Q4_K", 512, 512)


def skip_without_gpu_index(index):
    if index >= load_backend("cuda").count_devices():
        pytest.skip(f"needs {index + 1} GPUs")


@pytest.fixture(params=[0, 1])
def device_index(request):
    skip_without_gpu_index(request.param)
    return request.param


def test_prepare_copies_weights_to_selected_gpu(device_index):
    from nuqcodec_cuda.runtime import driver

    prepared, x = nq.prepare(TENSOR, backend="cuda", device=device_index), sample_normal(2, 512)
    assert prepared.device == nq.Device("cuda", device_index)
    assert driver.get_pointer_owner(prepared.data.pointer)[1] == device_index
    assert nq.prepare(prepared, device=device_index) is prepared
    assert compute_relative_error(nq.linear(x, prepared), x @ VALUES.T) < 1e-2
    np.testing.assert_array_equal(nq.unprepare(prepared).data, TENSOR.data)


def test_encode_on_selected_gpu_matches_cpu(device_index):
    weights = nq.decode(TENSOR)
    expected = nq.encode(weights, "Q5_0")
    np.testing.assert_array_equal(nq.encode(weights, "Q5_0", backend="cuda", device=device_index).data, expected.data)
    tensor = nq.encode(nq.decode(nq.prepare(TENSOR, "cuda", device=device_index)), "Q5_0", device=device_index)
    assert tensor.device == nq.Device("cuda", device_index)
    np.testing.assert_array_equal(nq.to_host(tensor).data, expected.data)


def test_torch_tensors_report_their_gpu(torch, device_index):
    data = torch.tensor(TENSOR.data, device=f"cuda:{device_index}")
    tensor = nq.QuantizedTensor(data, TENSOR.format, TENSOR.shape)
    assert tensor.device == nq.prepare(tensor).device == nq.Device("cuda", device_index)
    assert torch.from_dlpack(nq.decode(tensor)).device == data.device


def test_result_view_matches_its_cuda_array_interface():
    result = nq.decode(nq.prepare(TENSOR, "cuda"))
    for array in (result, result[1:, ::2], result.reshape(-1)):
        interface_only = SimpleNamespace(__cuda_array_interface__=array.__cuda_array_interface__)
        view, expected = get_array_view(array, "array"), get_array_view(interface_only, "array")
        for name in ("pointer", "shape", "dtype", "strides", "stream", "declares_stream", "writable"):
            assert getattr(view, name) == getattr(expected, name), name


def test_index_beyond_last_gpu_is_rejected():
    count = load_backend("cuda").count_devices()
    with pytest.raises(ValueError, match=rf"device must be in range\({count}\) for the backend 'cuda', got {count}"):
        nq.prepare(TENSOR, "cuda", device=count)


def test_data_on_another_gpu_is_rejected():
    skip_without_gpu_index(1)
    first, second = (nq.prepare(TENSOR, "cuda", device=index) for index in (0, 1))
    values = nq.decode(first)
    interface_only = SimpleNamespace(__cuda_array_interface__=values.__cuda_array_interface__)
    for call, message in [
        (lambda: nq.prepare(first, device=1), "device is 1, but an argument is on cuda:0"),
        (lambda: nq.encode(values, "Q4_K", device=1), "device is 1, but an argument is on cuda:0"),
        (lambda: nq.encode(interface_only, "Q4_K", device=1), "one device, got cuda:1 and cuda:0"),
        (lambda: nq.linear(values, second), "one device, got cuda:1 and cuda:0"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_get_torch_stream_matches_public_api(torch):
    stream = torch.cuda.Stream(0)
    assert get_torch_stream(torch, 0) == torch.cuda.current_stream(0).cuda_stream != stream.cuda_stream
    with torch.cuda.stream(stream):
        assert get_torch_stream(torch, 0) == stream.cuda_stream
