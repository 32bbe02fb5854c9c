"""The matmul for large M: dequantizes the weights to scratch memory, and multiplies with cuBLAS."""

from ctypes import byref, c_float, c_void_p

from nuqcodec.backend import BFLOAT16, FLOAT32, DeviceArray
from nuqcodec_cuda import decoding
from nuqcodec_cuda.layout import WeightLayout
from nuqcodec_cuda.runtime import copies, cublas
from nuqcodec_cuda.runtime.extents import ceil_div
from nuqcodec_cuda.runtime.streams import StreamContext

_DEQUANTIZED_CHUNK_BYTES = 256 << 20


def run_cublas_matmul(
    ctx: StreamContext,
    x: DeviceArray,
    x_stride: int,
    weights_pointer: int,
    layout: WeightLayout,
    tensor_scale: float,
    bias: DeviceArray | None,
    out: DeviceArray,
    is_exact: bool,
) -> None:
    """Enqueue `out = x @ weights.T + bias`, dequantizing a chunk of the weights' rows at a time.

    Args:
        ctx: The entered stream context.
        x: Float activations of shape (M, K).
        x_stride: The distance between rows of `x`, in elements.
        weights_pointer: The address of one (N, K) matrix in the prepared layout.
        layout: The layout of that matrix.
        tensor_scale: The scale of NUQ or SFP weights, and otherwise 1.
        bias: Contiguous floats of shape (N,), or None.
        out: A contiguous (M, N) array: float32 or, unless `is_exact`, bfloat16.
        is_exact: Whether the operands are converted to float32, instead of bfloat16.
    """
    dtype = FLOAT32 if is_exact else BFLOAT16
    m, n, k = out.size // layout.n, layout.n, layout.k
    if x.dtype != dtype or x_stride != k or x.pointer % 16:
        original_x, x = x, copies.allocate_scratch(ctx, (m, k), dtype)
        copies.convert_rows(ctx, original_x, x_stride, x)
    if bias:
        copies.convert_rows(ctx, bias, 0, out)
    chunk_count = ceil_div(dtype.itemsize * n * k, _DEQUANTIZED_CHUNK_BYTES)
    rows_per_chunk = 256 * ceil_div(n, 256 * chunk_count)
    for first_row in range(0, n, rows_per_chunk):
        rows = range(first_row, min(first_row + rows_per_chunk, n))
        dequantized = copies.allocate_scratch(ctx, (len(rows), k), dtype)
        decoding.decode_prepared(ctx, weights_pointer, layout, n, tensor_scale, rows, dequantized)
        a, b = ((c_void_p(array.pointer), cublas.CUDA_DATA_TYPES[dtype], k) for array in (dequantized, x))
        c = (c_void_p(out.pointer + first_row * out.dtype.itemsize), cublas.CUDA_DATA_TYPES[out.dtype], n)
        alpha, beta = byref(c_float(1)), byref(c_float(bool(bias)))
        cublas.call_gemm_ex(ctx, cublas.OP_T, cublas.OP_N, len(rows), m, k, alpha, *a, *b, beta, *c, cublas.COMPUTE_32F)
        del dequantized  # so that the next chunk reuses its memory
