"""Prepared weights and device memory: round trips, pickling, pooling and running out of memory."""

import copy
import gc
import pickle

import ml_dtypes
import numpy as np
import pytest

import nuqcodec as nq
from nuqcodec.testing.matmul_reference import get_test_weights
from nuqcodec.testing.samples import FORMATS, sample_bytes, sample_normal


def have_same_bits(actual, expected):
    is_nan = np.isnan(expected.astype(np.float32))
    bits_dtype = f"u{expected.itemsize}"
    return (np.isnan(actual.astype(np.float32)) == is_nan).all() and (
        actual.view(bits_dtype) == expected.view(bits_dtype)
    )[~is_nan].all()


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("batch_shape", [(), (3,)], ids=str)
def test_repacked_weights_round_trip_and_decode_bit_exactly(format, batch_shape):
    shape = (*batch_shape, 509, 768 if nq.Format(format).block_size == 256 and format != "NUQ" else 2208)
    scale = 0.37 if nq.Format(format).has_tensor_scale else 1
    tensor = nq.QuantizedTensor(sample_bytes(format, int(np.prod(shape))), format, shape, scale)
    prepared = nq.prepare(tensor, "cuda")
    assert prepared.data.is_repacked != tensor.format.for_activations
    np.testing.assert_array_equal(nq.unprepare(prepared).data, tensor.data)
    for dtype, rows in [(np.float32, None), (np.float16, [2, 0, -1]), (ml_dtypes.bfloat16, slice(1, 3))]:
        assert have_same_bits(nq.decode(prepared, dtype, rows).get(), nq.decode(tensor, dtype, rows))


@pytest.mark.parametrize("format", ["Q4_K", "NUQ"])
def test_prepared_weights_support_copy_pickle_and_transfer_to_cpu(format):
    tensor, x = get_test_weights(format, 256, 512)[0], sample_normal(2, 512)
    prepared = nq.prepare(tensor, "cuda")
    for duplicate in (copy.deepcopy(prepared), pickle.loads(pickle.dumps(prepared))):
        assert duplicate.data.pointer != prepared.data.pointer
        np.testing.assert_array_equal(nq.linear(x, duplicate), nq.linear(x, prepared))
    np.testing.assert_array_equal(nq.linear(x, nq.prepare(prepared, "cpu")), nq.linear(x, tensor))
    np.testing.assert_array_equal(nq.decode(prepared, backend="cpu"), nq.decode(tensor))


def test_device_tensors_support_copy_and_pickle():
    packed = nq.encode(nq.decode(nq.prepare(get_test_weights("Q8_0", 256, 512)[0], "cuda")), "Q4_K")
    for duplicate in (copy.deepcopy(packed), pickle.loads(pickle.dumps(packed))):
        assert duplicate.on_device and duplicate.data.ptr != packed.data.ptr
        np.testing.assert_array_equal(nq.to_host(duplicate).data, packed.data.get())


def test_pool_reuses_buffer_freed_by_garbage_collector():
    tensor = get_test_weights("Q4_K", 2048, 512)[0]
    prepared = nq.prepare(tensor, "cuda")
    cycle = [nq.decode(prepared)]
    cycle.append(cycle)
    del cycle
    gc.collect()
    np.testing.assert_array_equal(nq.decode(prepared).get(), nq.decode(tensor))


def test_out_of_memory_raises_memory_error_and_backend_recovers():
    tensor = get_test_weights("Q4_K", 256, 512)[0]
    prepared = nq.prepare(tensor, "cuda")
    large_weights = nq.prepare(nq.QuantizedTensor(np.tile(tensor.data, 512), "Q4_K", (1, 256 * 512, 512)), "cuda")
    with pytest.raises(MemoryError, match=r"out of memory: [\d,]+ MB are needed"):
        nq.decode(large_weights, rows=np.zeros(1 << 14, int))
    np.testing.assert_array_equal(nq.decode(prepared).get(), nq.decode(tensor))
