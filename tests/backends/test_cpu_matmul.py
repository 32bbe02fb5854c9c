"""Tests the CPU matmul kernels of every ISA: partial tiles, out-of-bounds reads, outlier activations and experts."""

import ctypes
import mmap

import numpy as np
import pytest

import nuqcodec as nq
from nuqcodec.testing.matmul_reference import compute_relative_error, decode_to_float64, get_test_weights
from nuqcodec.testing.samples import FORMATS, GGML_WEIGHT_FORMATS, make_rng, sample_normal
from nuqcodec_cpu import _matmul

pytestmark = [
    pytest.mark.parametrize("isa", nq.codec.get_supported_isas(), indirect=True),
    pytest.mark.usefixtures("isa"),
]

PROT_NONE = 0


def copy_between_guard_pages(tensor, align_to_end):
    """Return a copy of `tensor` whose data starts right after an inaccessible page, or ends right before one."""
    page_size, size = mmap.PAGESIZE, tensor.nbytes
    padded_size = size + -size % page_size
    memory = np.frombuffer(mmap.mmap(-1, padded_size + 2 * page_size), np.uint8)
    for offset in (0, page_size + padded_size):
        address = ctypes.c_void_p(memory.ctypes.data + offset)
        assert not ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page_size), PROT_NONE)
    data = memory[page_size + (padded_size - size) * align_to_end :][:size]
    data[:] = tensor.data
    return nq.QuantizedTensor(data, tensor.format, tensor.shape, tensor.scale)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("align_to_end", [False, True])
def test_linear_reads_weights_within_bounds(format, align_to_end):
    k = {"NUQ": 2307, "SFP": 333}.get(format, 9 * nq.Format(format).block_size)
    for n, m in [(32, 1), (45, 2), (7, 1), (37, 14)]:
        tensor, x = nq.encode(sample_normal(n, k), format, effort="fast"), sample_normal(m, k, seed=1)
        assert (
            compute_relative_error(
                nq.linear(x, copy_between_guard_pages(tensor, align_to_end)), x @ decode_to_float64(tensor).T
            )
            < 2e-2
        )


@pytest.mark.parametrize("format", GGML_WEIGHT_FORMATS)
def test_linear_is_bitwise_independent_of_n_and_layout(format):
    k = 3 * nq.Format(format).block_size
    full_tensor = nq.encode(sample_normal(557, k), format, effort="fast")
    packed_rows = full_tensor.data.reshape(557, -1)
    for x in (sample_normal(1, k, seed=1), sample_normal(3, k, seed=1)):
        expected = np.hstack([nq.linear(x, nq.QuantizedTensor(row, format, (1, k))) for row in packed_rows])
        assert compute_relative_error(expected, x @ decode_to_float64(full_tensor).T) < 1e-2
        for n in (31, 32, 33, 72, 557):
            tensor = nq.QuantizedTensor(packed_rows[:n].reshape(-1), format, (n, k))
            for weights in (tensor, nq.prepare(tensor)):
                np.testing.assert_array_equal(nq.linear(x, weights), expected[:, :n])


def add_outliers(x, columns):
    """Set `x[i, columns[i]]` to a large value, in place. Return `x`, and a copy with zeros at those positions."""
    rows, columns = np.arange(len(x)), np.resize(columns, len(x))
    inliers = x.copy()
    inliers[rows, columns] = 0
    x[rows, columns] = 1000 * np.abs(x).max() * (-1) ** rows
    return x, inliers


@pytest.mark.parametrize("format", GGML_WEIGHT_FORMATS)
@pytest.mark.parametrize(("precision", "bound"), [("fast", 1e-2), ("fine", 1e-3)])
def test_outliers_do_not_reduce_precision_of_other_activations(format, precision, bound):
    k = 1280 + 32 * (nq.Format(format).block_size == 32)
    tensor = nq.encode(sample_normal(45, k), format, effort="fast")
    columns = [*range(256), *range(256, k, 37), k - 1, 7, 7]
    x, inliers = add_outliers(sample_normal(len(columns), k, seed=1), columns)
    expected, tolerance = (
        x @ decode_to_float64(tensor).T,
        bound * np.linalg.norm(inliers @ decode_to_float64(tensor).T, axis=1),
    )
    actual = nq.linear(x, nq.prepare(tensor), precision=precision)
    assert (np.linalg.norm(actual - expected, axis=1) < 1.5 * tolerance).all()
    np.testing.assert_array_equal(nq.linear(x, tensor, precision=precision), actual)
    np.testing.assert_array_equal(nq.linear(x[-2], tensor, precision=precision), actual[-2])


def test_linear_handles_outliers_in_every_column_of_a_super_block():
    tensor, x = nq.encode(sample_normal(40, 256), "Q8_0"), sample_normal(48, 256, seed=1)
    is_outlier = (np.arange(256) + np.arange(48)[:, None]) % 7 == 0  # close to a row's maximum of K / 6
    x[is_outlier] = 1e3
    inlier_output = np.where(is_outlier, 0, x) @ decode_to_float64(tensor).T
    assert np.linalg.norm(nq.linear(x, tensor) - x @ decode_to_float64(tensor).T) < 2e-2 * np.linalg.norm(inlier_output)


@pytest.mark.parametrize(
    ("format", "precision"), [("Q8_0", "fast"), ("Q4_K", "fine"), ("Q6_K", "exact"), ("NUQ", "fast"), ("SFP", "fast")]
)
def test_indexed_linear_is_bitwise_independent_of_thread_count_and_shared_rows(format, precision):
    tensor, _ = get_test_weights(format, 3, 72, 512)
    x, _ = add_outliers(sample_normal(40, 512), [3, 300, 511])
    indices = make_rng().choice(3, (40, 2), p=[0.75, 0.2, 0.05])
    nq.set_num_threads(1)
    expected = nq.indexed_linear(np.stack([x, x], axis=1), tensor, indices, precision=precision)
    for thread_count in (1, 2, 5):
        nq.set_num_threads(thread_count)
        np.testing.assert_array_equal(nq.indexed_linear(x, tensor, indices, precision=precision), expected)
    if format in GGML_WEIGHT_FORMATS:  # the kernel variant of the other formats depends on M
        dense = nq.linear(x, tensor, precision=precision)
        np.testing.assert_array_equal(dense[indices, np.arange(40)[:, None]], expected)


@pytest.mark.parametrize("operand", ["x", "weights", "bias"])
def test_indexed_linear_rejects_out_that_overlaps_an_input(operand):
    arrays = {name: np.zeros((2, 32), np.float32) for name in ("x", "weights", "bias")}
    tensor = nq.QuantizedTensor(arrays["weights"].view(np.uint8).ravel(), "SFP", (2, 4, 32))
    bias, out = arrays["bias"][0, :8].reshape(2, 4), arrays[operand][0, 4:12].reshape(2, 1, 4)
    with pytest.raises(ValueError, match="out overlaps"):
        nq.indexed_linear(arrays["x"], tensor, np.array([[0], [1]]), bias, out=out)


@pytest.mark.parametrize(
    ("x_row_count", "indices", "message"),
    [(2, [0, 2], "value 2"), (2, [-1, 0], "value -1"), (2, [0], "size 2"), (3, [0, 1], "row count of x")],
)
def test_indexed_matmul_binding_rejects_unvalidated_arguments(x_row_count, indices, message):
    tensor, out = get_test_weights("Q8_0", 2, 4, 32)[0], np.empty((2, 1, 4), np.float32)
    with pytest.raises(ValueError, match=message):
        _matmul.run_indexed_matmul(np.ones((x_row_count, 32)), tensor, False, np.array(indices), None, "fast", out)


@pytest.mark.large
@pytest.mark.parametrize("format", ["Q8_0", "Q4_K", "NUQ", "SFP"])
def test_indexed_linear_handles_weight_count_above_int32_max(format):
    last_expert, x = nq.encode(sample_normal(1024, 1024), format, effort="fast"), sample_normal(20, 1024, seed=1)
    data = np.zeros((2050, last_expert.nbytes), np.uint8)
    data[-1] = last_expert.data
    tensor = nq.QuantizedTensor(data.ravel(), format, (2050, 1024, 1024), last_expert.scale)
    for weights in (tensor, nq.prepare(tensor)):
        for precision, token_count in [("fast", 1), ("fast", 20), ("exact", 2)]:
            indices = np.tile([2049, 2048], (token_count, 1))
            result = nq.indexed_linear(x[:token_count], weights, indices, precision=precision)
            assert compute_relative_error(result[:, 0], x[:token_count] @ decode_to_float64(last_expert).T) < 2e-2
            assert not result[:, 1].any()
