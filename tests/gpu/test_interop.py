"""Interoperation with the arrays, streams and graphs of torch, CuPy and PyCUDA, and with threads."""

import dataclasses
import gc
import itertools
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import nuqcodec as nq
import nuqcodec_cuda
from nuqcodec.testing.matmul_reference import compute_relative_error, get_test_weights
from nuqcodec.testing.samples import make_rng, sample_normal
from processes import run_python

TENSOR, VALUES = get_test_weights("Q4_K", 512, 512)
DELAY_CYCLES = 200_000_000  # about 0.1 s


@pytest.fixture
def prepared():
    return nq.prepare(TENSOR, "cuda")


def copy_to_host_f64(torch, array):
    return torch.from_dlpack(array).double().cpu().numpy()


class DlpackOnlyArray:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("m", [3, 40])
def test_linear_exchanges_torch_tensors_without_copies(torch, prepared, dtype, m):
    x, bias = (torch.tensor(a).to("cuda", getattr(torch, dtype)) for a in (sample_normal(m, 512), sample_normal(512)))
    expected = copy_to_host_f64(torch, x) @ VALUES.T + copy_to_host_f64(torch, bias)
    for x_variant in (x, torch.nn.Parameter(x), DlpackOnlyArray(x)):
        result = nq.linear(x_variant, prepared, bias)
        imported = torch.from_dlpack(result)
        assert imported.dtype == x.dtype and imported.data_ptr() == result.ptr
        assert (
            compute_relative_error(copy_to_host_f64(torch, imported), expected) < 1e-2
            and compute_relative_error(result.get(), expected) < 1e-2
        )
    out = torch.empty_like(imported)
    assert nq.linear(x, prepared, bias, out=out) is out and torch.equal(out, imported)


@pytest.mark.parametrize("m", [3, 40])
@pytest.mark.parametrize("precision", ["fast", "exact"])
def test_linear_accepts_strided_and_unaligned_tensors(torch, prepared, m, precision):
    storage = torch.tensor(sample_normal(2, 2 * m, 1027)).cuda()
    guarded = torch.full((2 * m * 512 + 2,), torch.nan, device="cuda")
    views = [
        storage[0, :m, 1:513],
        storage[:, ::2, 2:514],
        storage[1, :m, :1024:2],
        storage[0, 0, :512].expand(m, -1),
    ]
    for x in [*views, views[0].T.contiguous().T, storage[0, ::2, :512]]:
        out = guarded[1 : 1 + x.numel()].view(x.shape)
        nq.linear(x, prepared, storage[0, 0, :1024:2], precision, out)
        assert (
            compute_relative_error(
                copy_to_host_f64(torch, out),
                copy_to_host_f64(torch, x) @ VALUES.T + copy_to_host_f64(torch, storage)[0, 0, :1024:2],
            )
            < 1e-3
        )
        assert guarded[[0, -1]].isnan().all()


@pytest.mark.parametrize("format", ["Q4_K", "Q5_0", "NUQ"])
def test_encode_keeps_device_input_on_device(torch, tmp_path, format):
    weights, importance = sample_normal(256, 512), np.arange(512.0)
    expected = nq.encode(weights, format, importance)
    packed = nq.encode(torch.tensor(weights.T.copy()).cuda().T, format, torch.tensor(importance).cuda())
    assert packed.on_device and packed.scale == expected.scale
    np.testing.assert_array_equal(nq.to_host(packed).data, expected.data)
    unaligned = torch.tensor(np.append(np.uint8(0), expected.data)).cuda()[1:]
    x = torch.tensor(sample_normal(2, 512)).cuda()
    for tensor in (packed, nq.QuantizedTensor(unaligned, format, packed.shape, packed.scale)):
        np.testing.assert_array_equal(nq.decode(tensor).get(), nq.decode(expected))
        np.testing.assert_array_equal(nq.linear(x, tensor).get(), nq.linear(x, nq.prepare(tensor)).get())
        np.testing.assert_array_equal(nq.unprepare(nq.prepare(tensor, "cpu")).data, expected.data)
    nq.save(tmp_path / "a.safetensors", {"packed": packed, "x": x})
    np.testing.assert_array_equal(nq.load(tmp_path / "a.safetensors")["packed"].data, expected.data)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_decode_returns_nan_for_out_of_range_device_indices(torch, prepared, dtype):
    rows = torch.tensor([[3, -1], [512, -513]], dtype=getattr(torch, dtype)).cuda()
    for tensor in (prepared, TENSOR):
        selected_rows = nq.decode(tensor, rows=rows).get()
        np.testing.assert_array_equal(selected_rows[0], VALUES[[3, -1]])
        assert np.isnan(selected_rows[1]).all()


def test_invalid_device_arguments_are_rejected(torch, prepared):
    x = torch.ones(2, 512, device="cuda")
    for call, error_type, message in [
        (lambda: nq.linear(x, prepared, out=x), ValueError, "overlaps x"),
        (lambda: nq.linear(x + 1, prepared, x[1], out=x), ValueError, "overlaps the bias"),
        (lambda: nq.linear(x, prepared, out=x.T.contiguous().T), ValueError, "C-contiguous"),
        (lambda: nq.linear(x.int(), prepared), TypeError, "x must be float"),
        (lambda: nq.linear(x, prepared, stream="main"), TypeError, "stream must be"),
        (lambda: nq.linear(x, nq.prepare(TENSOR)), nq.BackendError, "host memory"),
        (lambda: nq.encode(x, "Q4_K", backend="cpu"), nq.BackendError, "host memory"),
        (lambda: nq.encode(x / 0, "Q4_K"), nq.EncodeError, r"\(0, 0\) is inf"),
        (lambda: nq.nuq.cluster(x), TypeError, "host memory"),
    ]:
        with pytest.raises(error_type, match=message):
            call()


@pytest.mark.parametrize("m", [2, 40])
def test_launch_cache_detects_changed_arguments(torch, prepared, m):
    storage, bias = torch.tensor(sample_normal(4, m, 1024)).cuda(), torch.tensor(sample_normal(513)).cuda()
    x, out = storage[0, :, :512], torch.empty(m, 512, device="cuda")
    other = get_test_weights("NUQ", 512, 512)
    doubled = dataclasses.replace(nq.prepare(other[0], "cuda"), scale=2 * other[0].scale)
    for weights, values in [(prepared, VALUES), (nq.prepare(other[0], "cuda"), other[1]), (doubled, 2 * other[1])]:
        for x_variant in (x, storage[1, :, :512], storage[1, :, 1:513], storage[2, :, ::2], x.contiguous(), x.half()):
            for bias_variant, target in itertools.product((None, bias[1:], bias[:-1].half()), (None, out, out.half())):
                expected = copy_to_host_f64(torch, x_variant) @ values.T + (
                    0 if bias_variant is None else copy_to_host_f64(torch, bias_variant)
                )
                for _ in range(2):
                    assert (
                        compute_relative_error(
                            copy_to_host_f64(torch, nq.linear(x_variant, weights, bias_variant, out=target)), expected
                        )
                        < 2e-3
                    )
    nq.linear(x.contiguous(), prepared, out=out)
    with pytest.raises(ValueError, match="overlaps x"):
        nq.linear(out, prepared, out=out)
    with pytest.raises(ValueError, match="was prepared as"):
        nq.linear(x, dataclasses.replace(prepared, shape=(1024, 512)))


def run_linear_after_delay(torch, prepared, m, stream, is_explicit=False):
    """Call linear on activations that `stream` writes after a long delay.

    Returns the relative error, and whether the stream was still busy when the call returned.
    """
    with torch.cuda.stream(stream):
        x, values = torch.zeros(m, 512, device="cuda"), torch.tensor(sample_normal(m, 512)).cuda()
        out = torch.empty_like(x)
        nq.linear(x, prepared, out=out)
        x.copy_(out * 0)  # loads torch's kernels, which may synchronize the device
        torch.cuda._sleep(DELAY_CYCLES)
        x.copy_(values)
        if not is_explicit:
            nq.linear(x, prepared, out=out)
    if is_explicit:
        nq.linear(x, prepared, out=out, stream=stream)
    was_busy = not stream.query()
    with torch.cuda.stream(stream):
        return compute_relative_error(copy_to_host_f64(torch, out * 1), sample_normal(m, 512) @ VALUES.T), was_busy


@pytest.mark.parametrize("m", [1, 40])
def test_linear_preserves_stream_order_without_blocking(torch, prepared, m):
    side_stream = torch.cuda.Stream()
    for stream, is_explicit in [(torch.cuda.default_stream(), False), (side_stream, False), (side_stream, True)]:
        relative_error, was_busy = run_linear_after_delay(torch, prepared, m, stream, is_explicit)
        assert relative_error < 1e-2 and was_busy


@pytest.mark.parametrize("is_current", [False, True])
def test_consumer_stream_waits_for_result(torch, prepared, is_current):
    x, first, second = torch.tensor(sample_normal(2, 512)).cuda(), torch.cuda.Stream(), torch.cuda.Stream()
    expected = nq.linear(nq.linear(x * 2, prepared), prepared).get()
    with torch.cuda.stream(first):
        torch.cuda._sleep(DELAY_CYCLES)
        delayed_result = nq.linear(x * 2, prepared)
    with torch.cuda.stream(second if is_current else None):
        np.testing.assert_array_equal(nq.linear(delayed_result, prepared).get(), expected)


@pytest.mark.parametrize("is_explicit", [False, True])
def test_linear_waits_for_stream_declared_by_array(torch, prepared, is_explicit):
    producer, consumer = torch.cuda.Stream(), torch.cuda.Stream()
    values, x = torch.tensor(sample_normal(2, 512)).cuda(), torch.zeros(2, 512, device="cuda")
    array = SimpleNamespace(__cuda_array_interface__=x.__cuda_array_interface__ | {"version": 3})
    array.__cuda_array_interface__["stream"] = producer.cuda_stream
    for is_delayed in (False, True):  # the first call compiles kernels, which takes longer than the delay
        x.zero_()
        torch.cuda.synchronize()
        with torch.cuda.stream(producer):
            torch.cuda._sleep(DELAY_CYCLES * is_delayed)
            x.copy_(values)
        with torch.cuda.stream(None if is_explicit else consumer):
            result = nq.linear(array, prepared, stream=consumer if is_explicit else None)
    assert not producer.query()
    assert compute_relative_error(result.get(), sample_normal(2, 512) @ VALUES.T) < 1e-2


def test_explicit_stream_waits_for_current_cupy_stream(torch, cupy, prepared):
    values, x = cupy.asarray(sample_normal(2, 512)), cupy.zeros((2, 512), np.float32)
    consumer = cupy.cuda.Stream(non_blocking=True)
    with cupy.cuda.Stream(non_blocking=True) as producer:
        for is_delayed in (False, True):
            x.fill(0)
            cupy.cuda.Device().synchronize()
            with torch.cuda.stream(torch.cuda.ExternalStream(producer.ptr)):
                torch.cuda._sleep(DELAY_CYCLES * is_delayed)
            cupy.copyto(x, values)
            result = nq.linear(x, prepared, stream=consumer)
    assert compute_relative_error(result.get(), sample_normal(2, 512) @ VALUES.T) < 1e-2


def test_worker_threads_use_own_streams_and_free_memory(torch):
    def run_worker(m):
        return run_linear_after_delay(torch, nq.prepare(TENSOR, "cuda"), m, torch.cuda.Stream())[0]

    with ThreadPoolExecutor(4) as pool:
        assert max(pool.map(run_worker, [1, 40, 9, 40, 130, 2])) < 1e-2


@pytest.mark.parametrize("m", [1, 40, 4096])
def test_captured_calls_use_graph_private_memory(torch, prepared, m):
    x, rows = torch.zeros(m, 512, device="cuda"), torch.zeros(2, dtype=torch.int64, device="cuda")

    def run_step():
        chained = nq.linear(nq.linear(x, prepared), prepared)
        return torch.from_dlpack(chained) * 1, nq.decode(prepared, rows=rows), nuqcodec_cuda.quantize_q8_1(x)

    run_step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        chained, selected_rows, quantized_x = run_step()
    nuqcodec_cuda.release_memory()
    for seed in (1, 2):
        x.copy_(torch.tensor(values := sample_normal(m, 512, seed=seed)))
        rows.fill_(seed)
        eager_result = nq.linear(x * 0, prepared)
        graph.replay()
        torch.cuda.synchronize()
        assert (
            compute_relative_error(copy_to_host_f64(torch, chained), values @ VALUES.T @ VALUES.T) < 1e-2
            and not eager_result.get().any()
        )
        np.testing.assert_array_equal(selected_rows.get(), VALUES[[seed, seed]])
        np.testing.assert_array_equal(quantized_x.get(), nuqcodec_cuda.quantize_q8_1(x).get())


@pytest.mark.parametrize("m", [1, 12, 40])
def test_captured_matmul_chain_preserves_order_with_pdl(torch, m):
    from cuda.bindings import driver

    shift = nq.prepare(nq.encode(np.roll(np.eye(2048), 1, 0), "Q4_0", effort="fast"), "cuda")
    start = torch.tensor(make_rng().randint(-99, 99, (m, 2048))).float().cuda()
    buffers = [start.clone(), start.clone()]
    nq.linear(start, shift)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for step in range(100):
            nq.linear(buffers[step % 2], shift, out=buffers[1 - step % 2])
            if step % 10 == 0:
                buffers[1 - step % 2].neg_()
        captured = driver.cuStreamGetCaptureInfo(torch.cuda.current_stream().cuda_stream)[3]
        assert driver.cuGraphGetEdges(captured, 0)[-1] == driver.cuGraphGetNodes(captured, 0)[-1] - 1
    for _ in range(20):
        graph.replay()
    assert torch.equal(buffers[0], start.roll(2000, 1))


def test_graph_pool_is_freed_with_graph(torch, prepared):
    from nuqcodec_cuda.runtime import streams

    x = torch.zeros(40, 512, device="cuda")
    nq.linear(x, prepared)
    for _ in range(20):
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            nq.linear(x, prepared)
        graph.replay()
        torch.cuda.synchronize()
    del graph
    gc.collect()
    nuqcodec_cuda.release_memory()
    assert len(streams.get_device_state()._graph_pools) < 5


def test_graph_capture_rejects_host_arrays(torch, prepared):
    x = torch.zeros(1, 512, device="cuda")
    nq.linear(x, prepared)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        nq.linear(x, prepared)
        with pytest.raises(ValueError, match="host memory cannot be captured"):
            nq.linear(x, prepared, np.ones(512))


def test_operations_accept_cupy_arrays_and_streams(cupy, prepared):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x = cupy.asarray(sample_normal(40, 512))[::-1]
        result = nq.linear(x, prepared)
        assert result.stream_context.caller_handle == stream.ptr == nq.decode(prepared).stream_context.caller_handle
        for imported in (cupy.asarray(result), cupy.from_dlpack(result)):
            assert imported.data.ptr == result.ptr
            assert compute_relative_error(imported.get(), sample_normal(40, 512)[::-1] @ VALUES.T) < 1e-2
        out = cupy.empty((512, 512), np.float16)
        np.testing.assert_array_equal(nq.decode(prepared, out=out).get(), VALUES.astype(np.float16))


PYCUDA_PROGRAM = """
import numpy as np, nuqcodec as nq, pycuda.{context}
from pycuda import driver, gpuarray
prepared, x = nq.prepare(nq.encode(np.ones((64, 256)), "Q8_0"), "cuda"), gpuarray.to_gpu(np.ones((2, 256), "f4"))
try:
    results = nq.linear(x, prepared), nq.linear(x, prepared, stream=driver.Stream())
    print(isinstance(results[0], gpuarray.GPUArray), *(round(y.get().mean()) for y in results), results[0][1].shape)
except ValueError as error:
    print(error)
"""


def test_pycuda_arrays_require_primary_context():
    assert run_python(PYCUDA_PROGRAM.format(context="autoprimaryctx")).strip() == "True 256 256 (64,)"
    assert "autoprimaryctx" in run_python(PYCUDA_PROGRAM.format(context="autoinit"))


def test_process_exits_cleanly_after_first_use_in_thread():
    program = """
import sys, os, threading, numpy as np, nuqcodec as nq
os.dup2(1, 2)
results = []
def run_worker():
    results.append(nq.prepare(nq.encode(np.ones((64, 256)), "Q8_0", backend="cuda"), "cuda"))
    results.append(nq.decode(results[0]))
(thread := threading.Thread(target=run_worker)).start()
thread.join()
print(round(results[1].get().mean()))
"""
    assert run_python(program).strip() == "1"


def test_backend_status_reports_no_visible_gpu():
    output = run_python("import nuqcodec; print(nuqcodec.backends()['cuda'].detail)", CUDA_VISIBLE_DEVICES="")
    assert "no GPU" in output
