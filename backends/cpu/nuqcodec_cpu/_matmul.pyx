# cython: show_performance_hints=False
"""Binds the CPU matmul kernels to NumPy arrays. The stub file documents the functions.

Every size is validated here, so that no argument can make a kernel access memory out of bounds.
"""

cimport numpy as cnp
from cpython.exc cimport PyErr_CheckSignals
from cpython.pycapsule cimport PyCapsule_Import
from libc.stdint cimport int64_t, uint8_t
from libc.string cimport memcpy, memset

from nuqcodec.codec._arrays cimport check_packed, get_float_dtype, is_contiguous_aligned, validate_out_dtype, has_memory_overlap
from nuqcodec.codec._formats cimport *

import math

import numpy as np

from nuqcodec import BackendError
from nuqcodec.codec import FORMAT_INDICES

cdef extern from "matmul.h" nogil:
    const char *NQ_HOST_CAPSULE
    enum:
        NQ_PANEL_ROWS
    ctypedef struct nq_host:
        unsigned (*get_cpu_flags)() noexcept nogil
        const nq_format *(*format)(int format_index) noexcept nogil
    ctypedef struct nq_format_kernels:
        void *default_variant
        void *rows_to_panel
    ctypedef struct nq_matmul_kernels:
        const char *isa
        nq_format_kernels *formats
    ctypedef struct nq_matmul_args:
        const nq_host *host
        const nq_matmul_kernels *kernels
        int format_index
        const nq_format *format
        const uint8_t *weight_data
        size_t weight_bytes, weight_offset, n, k
        float tensor_scale
        bint is_prepared, is_fine, is_exact
        const char *x
        const nq_format *x_format
        nq_dtype x_dtype
        size_t m
        const int64_t *expert_indices
        size_t expert_count, x_repeat_count
        const float *bias
        char *out
        nq_dtype out_dtype
    ctypedef struct nq_matmul_job:
        nq_matmul_args args
        bint out_of_memory, is_x_unsupported

    const nq_matmul_kernels *nq_select_matmul_kernels(unsigned cpu_flags)
    bint nq_advance_matmul(nq_matmul_job *job)
    void nq_free_matmul_workspace(nq_matmul_job *job)
    void nq_repack_panels(const nq_host *host, const nq_matmul_kernels *kernels, int format_index, bint to_row_major,
                          const uint8_t *source, uint8_t *target, size_t panel_count, size_t row_bytes)

cnp.import_array()

cdef const nq_host *host = <const nq_host *>PyCapsule_Import(NQ_HOST_CAPSULE, 0)

PANEL_ROWS = NQ_PANEL_ROWS

cdef enum:
    # A job packs all rows of x that experts share before it multiplies any. This limit bounds that workspace.
    MAX_SHARED_X_ELEMENTS = 1 << 23
    ROW_PADDING_ELEMENTS = 1024  # covers the padding of a packed row in every kernel variant


def get_kernel_isa():
    return nq_select_matmul_kernels(host.get_cpu_flags()).isa.decode()


cdef const nq_format_kernels *get_format_kernels(format) except NULL:
    return nq_select_matmul_kernels(host.get_cpu_flags()).formats + <int>FORMAT_INDICES[format]


def has_matmul_kernel(format):
    return get_format_kernels(format).default_variant != NULL


def has_panel_layout(format):
    return get_format_kernels(format).rows_to_panel != NULL


cdef int validate_k(const nq_format *format, format_name, size_t k) except -1:
    if k % format.block_size and not format.is_flat:
        raise ValueError(f"K ({k}) must be a multiple of the block size of {format_name} ({format.block_size})")
    return 0


def repack_weights(cnp.ndarray source not None, cnp.ndarray target not None, format, tuple shape not None,
                   bint to_row_major):
    cdef const nq_matmul_kernels *kernels = nq_select_matmul_kernels(host.get_cpu_flags())
    cdef int format_index = FORMAT_INDICES[format]
    cdef size_t matrix_count = math.prod(shape[:-2]), n = shape[-2], k = shape[-1], matrix_index, offset
    validate_k(host.format(format_index), format, k)
    check_packed(source, host.format(format_index), math.prod(shape))
    check_packed(target, host.format(format_index), math.prod(shape))
    if not cnp.PyArray_ISWRITEABLE(target):
        raise ValueError("target must be writable, got a read-only array")
    if kernels.formats[format_index].rows_to_panel == NULL or not source.size:
        target[:] = source
        return target

    cdef const uint8_t *source_data = <uint8_t *>cnp.PyArray_DATA(source)
    cdef uint8_t *target_data = <uint8_t *>cnp.PyArray_DATA(target)
    cdef size_t row_bytes = nq_get_packed_size(host.format(format_index), k)
    cdef size_t panel_count = n // NQ_PANEL_ROWS, tail_rows = n % NQ_PANEL_ROWS  # the tail stays row-major
    for matrix_index in range(matrix_count):
        with nogil:
            offset = matrix_index * n * row_bytes
            nq_repack_panels(host, kernels, format_index, to_row_major, source_data + offset, target_data + offset,
                             panel_count, row_bytes)
            offset += (n - tail_rows) * row_bytes
            memcpy(target_data + offset, source_data + offset, tail_rows * row_bytes)
        PyErr_CheckSignals()
    return target


def gather_rows(cnp.ndarray source not None, format, size_t n, size_t k, const cnp.int64_t[::1] row_indices not None):
    cdef const nq_matmul_kernels *kernels = nq_select_matmul_kernels(host.get_cpu_flags())
    cdef int format_index = FORMAT_INDICES[format]
    validate_k(host.format(format_index), format, k)
    check_packed(source, host.format(format_index), <object>n * k)
    cdef size_t row_bytes = nq_get_packed_size(host.format(format_index), k), row, row_in_panel
    cdef cnp.ndarray target = np.empty(row_indices.shape[0] * <object>row_bytes, np.uint8)
    cdef cnp.ndarray workspace = np.empty(NQ_PANEL_ROWS * <object>row_bytes, np.uint8)
    cdef uint8_t *source_data = <uint8_t *>cnp.PyArray_DATA(source)
    cdef uint8_t *target_data = <uint8_t *>cnp.PyArray_DATA(target)
    cdef uint8_t *panel_rows = <uint8_t *>cnp.PyArray_DATA(workspace)
    cdef size_t tail_start = n - n % NQ_PANEL_ROWS if kernels.formats[format_index].rows_to_panel and k else 0
    cdef Py_ssize_t i
    with nogil:
        for i in range(row_indices.shape[0]):
            row = row_indices[i]
            if row >= n:
                raise IndexError(f"row {row} is out of range for {n} rows")
            if row >= tail_start:
                memcpy(target_data + i * row_bytes, source_data + row * row_bytes, row_bytes)
                continue
            row_in_panel = row % NQ_PANEL_ROWS
            nq_repack_panels(host, kernels, format_index, True, source_data + (row - row_in_panel) * row_bytes,
                             panel_rows, 1, row_bytes)
            memcpy(target_data + i * row_bytes, panel_rows + row_in_panel * row_bytes, row_bytes)
    return target


cdef int run_matmul_job(const nq_matmul_args *args) except -1:
    """Run one matmul, and check for signals between its steps. Return whether the kernel variant supported x."""
    cdef nq_matmul_job job
    cdef bint has_more_steps = True
    memset(&job, 0, sizeof(job))
    job.args = args[0]
    try:
        while has_more_steps:
            with nogil:
                has_more_steps = nq_advance_matmul(&job)
            PyErr_CheckSignals()
    finally:
        nq_free_matmul_workspace(&job)
    if job.out_of_memory:
        raise MemoryError(f"cannot allocate the workspace for packed activations (M = {args.m}, K = {args.k})")
    return not job.is_x_unsupported


cdef int run_batched_matmul(nq_matmul_args args, size_t x_row_bytes, size_t x_row_count, size_t out_itemsize,
                            size_t matrix_count, const cnp.intp_t[::1] x_indices,
                            const cnp.intp_t[::1] weight_indices) except -1:
    """Run a matmul for each batch entry, merging along M those with the same weights and adjacent matrices of x."""
    cdef const char *x = args.x
    cdef size_t batch_size = x_indices.shape[0], m = args.m // batch_size, start = 0, end
    while start < batch_size:
        end = start + 1
        while (end < batch_size and weight_indices[end] == weight_indices[start]
               and x_indices[end] == x_indices[end - 1] + 1):
            end += 1
        if (x_indices[start] < 0 or <size_t>x_indices[end - 1] >= x_row_count // m
                or <size_t>weight_indices[start] >= matrix_count):
            raise ValueError(f"batch_indices has an index outside x or weights in entries {start} to {end - 1}")
        args.x, args.m = x + x_indices[start] * m * x_row_bytes, (end - start) * m
        args.weight_offset = weight_indices[start] * args.n * args.k
        if not run_matmul_job(&args):
            return False
        args.out += args.m * args.n * out_itemsize
        start = end
    return True


cdef int init_matmul_args(nq_matmul_args *args, weights, bint is_prepared, matrix_count, cnp.ndarray bias,
                          bias_row_count, str precision, cnp.ndarray out) except -1:
    """Validate every operand except x, and set its fields of `args`. `args.m` is 0 if `out` is empty."""
    cdef cnp.ndarray packed = weights.data
    cdef tuple shape = weights.shape
    memset(args, 0, sizeof(nq_matmul_args))
    args.host, args.kernels = host, nq_select_matmul_kernels(host.get_cpu_flags())
    args.is_fine, args.is_exact = precision == "fine", precision == "exact"
    args.format_index, args.tensor_scale, args.is_prepared = FORMAT_INDICES[weights.format], weights.scale, is_prepared
    args.format, args.n, args.k = host.format(args.format_index), shape[-2], shape[-1]
    if args.kernels.formats[args.format_index].default_variant == NULL:
        raise BackendError(f"the backend 'cpu' has no matmul kernel for {weights.format}")
    validate_k(args.format, weights.format, args.k)
    check_packed(packed, args.format, shape[-2] * shape[-1] * matrix_count)
    args.weight_data, args.weight_bytes = <uint8_t *>cnp.PyArray_DATA(packed), cnp.PyArray_SIZE(packed)

    args.out, args.out_dtype = cnp.PyArray_BYTES(out), <nq_dtype>validate_out_dtype(out)
    args.m = <size_t>cnp.PyArray_SIZE(out) // args.n if args.n else 0
    if bias is not None:
        bias_size = bias_row_count * shape[-2]
        if not is_contiguous_aligned(bias, cnp.NPY_FLOAT32) or cnp.PyArray_SIZE(bias) != bias_size:
            raise ValueError(f"bias must be a contiguous float32 array of size {bias_size}")
        args.bias = <float *>cnp.PyArray_DATA(bias)
    return 0


cdef cnp.ndarray make_contiguous(cnp.ndarray x):
    return x if cnp.PyArray_ISCARRAY_RO(x) else x.astype(x.dtype.type, order="C")


cdef int check_no_overlap(cnp.ndarray out, cnp.ndarray x, cnp.ndarray packed, cnp.ndarray bias) except -1:
    if has_memory_overlap(out, x) or has_memory_overlap(out, packed) or bias is not None and has_memory_overlap(out, bias):
        raise ValueError("out overlaps x, the weights or the bias")
    return 0


def run_matmul(cnp.ndarray x not None, x_format, weights, bint is_prepared, cnp.ndarray bias, str precision,
               cnp.ndarray out not None, tuple batch_indices):
    cdef nq_matmul_args args
    cdef size_t x_row_bytes, x_row_count, matrix_count = 1 if batch_indices is None else math.prod(weights.shape[:-2])
    init_matmul_args(&args, weights, is_prepared, matrix_count, bias, 1, precision, out)
    if not args.m:
        return True

    x = make_contiguous(x)
    if x_format is None:
        args.x_dtype, x_row_bytes = <nq_dtype>get_float_dtype(x), args.k * cnp.PyArray_ITEMSIZE(x)
    elif args.kernels.formats[args.format_index].rows_to_panel != NULL and (x_format == "Q8_1" or x_format == "Q8_K"):
        # Only the formats that have panels have int8 kernels.
        args.x_format = host.format(FORMAT_INDICES[x_format])
        validate_k(args.x_format, x_format, args.k)
        x_row_bytes = nq_get_packed_size(args.x_format, args.k)
    else:
        return False
    args.x = cnp.PyArray_BYTES(x)
    x_row_count = <size_t>cnp.PyArray_NBYTES(x) // x_row_bytes if x_row_bytes else <size_t>-1
    check_no_overlap(out, x, weights.data, bias)

    if batch_indices is not None:
        return run_batched_matmul(args, x_row_bytes, x_row_count, cnp.PyArray_ITEMSIZE(out), matrix_count,
                                  batch_indices[0], batch_indices[1])
    if x_row_count < args.m:
        raise ValueError(f"x has fewer rows ({x_row_count}) than out ({args.m})")
    return run_matmul_job(&args)


def run_indexed_matmul(cnp.ndarray x not None, weights, bint is_prepared, cnp.ndarray indices not None,
                       cnp.ndarray bias, str precision, cnp.ndarray out not None):
    cdef nq_matmul_args args
    expert_count, _, _ = weights.shape
    init_matmul_args(&args, weights, is_prepared, expert_count, bias, expert_count, precision, out)
    if not args.m:
        return

    cdef size_t row, x_row_count = args.m
    if not is_contiguous_aligned(indices, cnp.NPY_INT64) or <size_t>cnp.PyArray_SIZE(indices) != args.m:
        raise ValueError(f"indices must be a contiguous int64 array of size {args.m}")
    args.expert_indices, args.expert_count = <int64_t *>cnp.PyArray_DATA(indices), expert_count
    for row in range(args.m):
        if <size_t>args.expert_indices[row] >= args.expert_count:
            raise ValueError(f"indices has the value {args.expert_indices[row]}, out of range for {expert_count} experts")

    x = make_contiguous(x)
    args.x, args.x_dtype = cnp.PyArray_BYTES(x), <nq_dtype>get_float_dtype(x)
    if args.k:
        x_row_count = <size_t>cnp.PyArray_SIZE(x) // args.k
    if not x_row_count or args.m % x_row_count:
        raise ValueError(f"the row count of x ({x_row_count}) must divide that of out ({args.m})")
    args.x_repeat_count = args.m // x_row_count
    check_no_overlap(out, x, weights.data, bias)
    if has_memory_overlap(out, indices):
        raise ValueError("out overlaps indices")

    # Rows are divided evenly, since each job reads the weights again.
    cdef size_t job_count = 1, job_row_count
    if args.x_repeat_count > 1:
        job_count = min(x_row_count * (args.k + ROW_PADDING_ELEMENTS) // MAX_SHARED_X_ELEMENTS + 1, x_row_count)
    while job_count:
        job_row_count = x_row_count // job_count
        args.m = job_row_count * args.x_repeat_count
        run_matmul_job(&args)
        args.x += job_row_count * args.k * cnp.PyArray_ITEMSIZE(x)
        args.out += args.m * args.n * cnp.PyArray_ITEMSIZE(out)
        args.expert_indices += args.m
        x_row_count -= job_row_count
        job_count -= 1
