# cython: show_performance_hints=False
"""Bindings of the C codec. Every size is validated here, so that no argument can cause an out-of-bounds access.

_native.pyi documents the functions.
"""

cimport numpy as cnp
from cpython.exc cimport PyErr_CheckSignals
from cpython.pycapsule cimport PyCapsule_New
from libc.stddef cimport ptrdiff_t
from libc.stdint cimport int64_t, uint8_t
from libc.string cimport memset

from ._arrays cimport check_packed, get_float_dtype, has_memory_overlap, is_contiguous_aligned, validate_out_dtype
from ._c_api cimport *
from ._formats cimport *

import numpy as np

from nuqcodec.errors import BackendError

cnp.import_array()

MAX_THREADS = NQ_MAX_THREADS

cdef dict EFFORTS = {"fast": NQ_FAST, "default": NQ_DEFAULT, "best": NQ_BEST}

nq_init_dispatch()
FORMAT_INDICES = {nq_get_active_kernels().codecs[index].name.decode(): index for index in range(NQ_FORMAT_COUNT)}
host = PyCapsule_New(<void *>&nq_host_functions, NQ_HOST_CAPSULE, NULL)


def get_supported_isas():
    names = []
    while nq_get_supported_kernels(len(names)):
        names.append(nq_get_supported_kernels(len(names)).isa.decode())
    return tuple(names)


def set_isa(name):
    nq_set_active_kernels(get_supported_isas().index(name))


def get_isa():
    return nq_get_active_kernels().isa.decode()


cdef const nq_codec *get_codec(format) except NULL:
    return nq_get_active_kernels().codecs + <int>FORMAT_INDICES[format]


def has_encoder(format):
    return get_codec(format).encode_tile != NULL


def has_gptq_kernel(format):
    return get_codec(format).apply_gptq != NULL


def set_num_threads(int count):
    nq_set_num_threads(max(1, min(count, NQ_MAX_THREADS)))


def get_num_threads():
    return nq_get_num_threads()


def disable_nested_parallelism():
    nq_disable_nested_parallelism()


def set_openmp_runtime(size_t gomp_parallel_address, int team_size):
    nq_set_openmp_runtime(<nq_gomp_parallel>gomp_parallel_address, max(1, team_size))


cdef int init_strided_array(nq_strided_array *target, cnp.ndarray array) except -1:
    target.data = cnp.PyArray_BYTES(array)
    target.dtype = <nq_dtype>get_float_dtype(array)
    target.is_big_endian = cnp.PyArray_ISBYTESWAPPED(array)
    target.is_contiguous_aligned = cnp.PyArray_ISCARRAY_RO(array)
    target.ndim = cnp.PyArray_NDIM(array)
    target.shape = <ptrdiff_t *>cnp.PyArray_DIMS(array)
    target.strides = <ptrdiff_t *>cnp.PyArray_STRIDES(array)
    return 0


cdef void init_job(nq_job *job, nq_operation operation, size_t element_count) noexcept:
    memset(job, 0, sizeof(nq_job))
    job.operation, job.kernels = operation, nq_get_active_kernels()
    job.element_count, job.element_cost = element_count, 1


cdef int set_packed_operand(nq_job *job, format, cnp.ndarray packed, size_t element_count, float scale) except -1:
    cdef const nq_codec *codec = job.kernels.codecs + <int>FORMAT_INDICES[format]
    check_packed(packed, codec.format, element_count)
    job.packed = nq_packed_tensor(codec, <uint8_t *>cnp.PyArray_DATA(packed), cnp.PyArray_SIZE(packed), scale)
    return 0


cdef int run_job(nq_job *job) except -1:
    """Run `job` without the GIL, and handle signals between its steps."""
    cdef bint has_more_steps = job.element_count > 0
    while has_more_steps:
        with nogil:
            has_more_steps = nq_run_job_step(job)
        PyErr_CheckSignals()
    if job.out_of_memory:
        raise MemoryError("cannot allocate a contiguous copy of a chunk of the input array")
    return 0


def encode_tiles(cnp.ndarray weights not None, format, cnp.ndarray importance, effort, float scale,
                 cnp.ndarray packed not None):
    cdef nq_job job
    init_job(&job, nq_encode_chunk, cnp.PyArray_SIZE(weights))
    init_strided_array(&job.source, weights)
    set_packed_operand(&job, format, packed, job.element_count, scale)
    if job.packed.codec.encode_tile == NULL:
        raise BackendError(f"the CPU codec has no encoder for {format}")
    if not cnp.PyArray_ISWRITEABLE(packed):
        raise ValueError("packed must be writable")
    job.effort = EFFORTS[effort]
    job.element_cost = nq_estimate_encode_cost(job.packed.codec.format, job.effort)
    if importance is not None and job.element_count:
        is_matrix = is_contiguous_aligned(importance, cnp.NPY_FLOAT32) and importance.ndim == 2 and importance.size
        if not is_matrix or job.element_count % importance.size:
            raise ValueError("importance must be contiguous float32, with one row for each matrix of weights")
        job.importance = <float *>cnp.PyArray_DATA(importance)
        job.column_count, job.matrix_size = importance.shape[1], job.element_count // importance.shape[0]
    run_job(&job)
    return job.unused_centroid_count, (job.invalid_tile_start if job.has_invalid_tile else None)


def apply_gptq(cnp.ndarray packed not None, format, size_t start, size_t row_stride, float[:, ::1] targets not None,
               const uint8_t[::1] order not None, const float[:, ::1] coefficients not None):
    cdef const nq_codec *codec = get_codec(format)
    cdef Py_ssize_t row_count = targets.shape[0], width = targets.shape[1]
    if codec.apply_gptq == NULL:
        raise BackendError(f"the CPU codec has no GPTQ kernel for {format}")
    if not (row_count and 0 < width <= 256):
        raise ValueError(f"targets must have at least 1 row and 1 to 256 columns, got shape {(row_count, width)}")
    if not coefficients.shape[0] == coefficients.shape[1] == order.shape[0] == width:
        raise ValueError(f"order must have shape {(width,)}, and coefficients shape {(width, width)}")
    if np.max(order) >= width:
        raise ValueError(f"order must contain column indices below {width}, got {np.max(order)}")
    if <size_t>width > row_stride:
        raise ValueError(f"row_stride ({row_stride}) must be at least the column count of targets ({width})")
    if not cnp.PyArray_ISWRITEABLE(packed):
        raise ValueError("packed must be writable")
    if not format.is_flat and (start | row_stride | width) % format.block_size:
        raise ValueError(
            f"start ({start}), row_stride ({row_stride}) and the column count of targets ({width}) must be "
            f"multiples of {format.block_size} for {format}"
        )
    # Python integers cannot overflow.
    check_packed(packed, codec.format, <object>start + <object>(row_count - 1) * row_stride + width)
    cdef nq_column_block block = nq_column_block(<uint8_t *>cnp.PyArray_DATA(packed), start, row_stride, row_count, width,
                                     &targets[0, 0], &order[0], &coefficients[0, 0])
    with nogil:
        nq_run_gptq_job(codec, &block)


def decode_into(cnp.ndarray packed not None, format, float scale, cnp.ndarray out not None, size_t start,
                cnp.ndarray row_indices):
    cdef nq_job job
    cdef size_t row_count, end
    init_job(&job, nq_decode_chunk, cnp.PyArray_SIZE(out))
    job.target, job.target_dtype, job.decode_start = cnp.PyArray_BYTES(out), <nq_dtype>validate_out_dtype(out), start
    if not job.element_count:
        return
    end = max(start, start + job.element_count)  # the sum may overflow
    if row_indices is not None:
        row_count = cnp.PyArray_SIZE(row_indices)
        if not is_contiguous_aligned(row_indices, cnp.NPY_INT64) or not row_count or job.element_count % row_count:
            raise ValueError("row_indices must be contiguous int64, with one entry for each row of out")
        job.row_indices, job.column_count = <int64_t *>cnp.PyArray_DATA(row_indices), job.element_count // row_count
        end = (<object>find_max_index(job.row_indices, row_count) + 1) * job.column_count
    set_packed_operand(&job, format, packed, end, scale)
    if has_memory_overlap(out, packed):
        raise ValueError("out overlaps the packed data")
    run_job(&job)


cdef size_t find_max_index(const int64_t *indices, size_t count) noexcept:
    """Compare as unsigned integers, so that a negative index fails the caller's bounds check."""
    cdef size_t max_index = 0, i
    for i in range(count):
        max_index = max(max_index, <size_t>indices[i])
    return max_index


def convert_floats(cnp.ndarray values not None, cnp.ndarray out not None):
    cdef nq_job job
    init_job(&job, nq_convert_chunk, cnp.PyArray_SIZE(values))
    init_strided_array(&job.source, values)
    job.target, job.target_dtype = cnp.PyArray_BYTES(out), <nq_dtype>validate_out_dtype(out)
    if values.size != out.size:
        raise ValueError(f"out.size ({out.size}) must equal values.size ({values.size})")
    run_job(&job)


def compute_absmax(cnp.ndarray values not None):
    cdef nq_job job
    init_job(&job, nq_compute_chunk_absmax, cnp.PyArray_SIZE(values))
    init_strided_array(&job.source, values)
    run_job(&job)
    return job.absmax


def compute_error_stats(cnp.ndarray original not None, cnp.ndarray approximation not None):
    cdef nq_job job
    init_job(&job, nq_compare_chunk, cnp.PyArray_SIZE(original))
    init_strided_array(&job.source, original)
    init_strided_array(&job.approximation, approximation)
    if original.size != approximation.size:
        raise ValueError(f"approximation.size ({approximation.size}) must equal original.size ({original.size})")
    run_job(&job)
    return job.error_stats.squared_error, job.error_stats.squared_original, job.error_stats.max_abs_error


cdef c_bool poll_signals(void *exceptions) noexcept with gil:
    """Run pending signal handlers. If one raises, append its exception to the list `exceptions` and return true."""
    try:
        PyErr_CheckSignals()
    except BaseException as error:
        (<list>exceptions).append(error)
    return len(<list>exceptions)


def find_cluster_starts(const double[::1] values not None, const double[::1] weights not None, size_t k):
    cdef size_t count = values.shape[0]
    if not 1 <= k <= count < 2**31:
        raise ValueError(f"k ({k}) must be from 1 to the number of distinct values ({count}), which must be below 2**31")
    if <size_t>weights.shape[0] != count:
        raise ValueError(f"weights.size ({weights.shape[0]}) must equal values.size ({count})")
    cdef cnp.ndarray starts = np.empty(k, np.intp)
    cdef ptrdiff_t *target = <ptrdiff_t *>cnp.PyArray_DATA(starts)
    cdef list exceptions = []
    cdef bint solved
    with nogil:
        solved = nq_solve_kmeans(&values[0], &weights[0], count, k, target, poll_signals, <void *>exceptions)
    if not solved:
        raise exceptions[0] if exceptions else MemoryError(f"cannot allocate the k-means tables for {count} values")
    return starts
