"""Bindings of the kernels in scaled_codes/. Every size is validated here, so that no access can be out of bounds.

_scaled_codes.pyi documents the functions.
"""

cimport numpy as cnp
from cpython.pycapsule cimport PyCapsule_Import
from libc.stdint cimport int32_t, uint8_t

from ._arrays cimport is_contiguous_aligned

cdef extern from "kernels.h" nogil:
    const char *NQ_HOST_CAPSULE
    enum:
        NQ_RUN, NQ_AWQ_ROWS_PER_WORD, NQ_MIN_BLOCK_WIDTH
    ctypedef enum nq_code_type:
        NQ_CODE_E4M3, NQ_CODE_E5M2, NQ_CODE_INT8, NQ_CODE_UINT8, NQ_CODE_E2M1, NQ_CODE_UINT4, NQ_CODE_AWQ_UINT4
    ctypedef struct nq_host:
        unsigned (*get_cpu_flags)() noexcept nogil
    ctypedef struct nq_scaled_codes:
        nq_code_type type
        const uint8_t *codes
        const float *scales
        const float *zero_points
        const int32_t *group_indices
        size_t code_stride, column_count, group_count, block_height, block_width
    ctypedef struct nq_scaled_code_kernels:
        void (*decode_row)(const nq_scaled_codes *, size_t, float *) noexcept nogil
        void (*transpose_words)(const uint8_t *, size_t, size_t, size_t, uint8_t *, size_t) noexcept nogil
        void (*split_nibbles)(const uint8_t *, size_t, uint8_t *, size_t) noexcept nogil
    bint nq_is_integer_code(nq_code_type type)
    size_t nq_count_code_bytes(nq_code_type type, size_t column_count)
    const nq_scaled_code_kernels *nq_select_code_kernels(unsigned cpu_flags)

cnp.import_array()

cdef const nq_host *host = <const nq_host *>PyCapsule_Import(NQ_HOST_CAPSULE, 0)
cdef dict CODE_TYPES = {
    "E4M3": NQ_CODE_E4M3, "E5M2": NQ_CODE_E5M2, "INT8": NQ_CODE_INT8, "UINT8": NQ_CODE_UINT8, "E2M1": NQ_CODE_E2M1,
    "UINT4": NQ_CODE_UINT4, "AWQ_UINT4": NQ_CODE_AWQ_UINT4,
}


cdef struct Matrix:
    uint8_t *data
    size_t row_count, column_count, row_stride


cdef Matrix view_matrix(cnp.ndarray array, str name, int itemsize, bint is_output=False) except *:
    """View a 2-D array whose rows are each contiguous. `row_stride` is in bytes."""
    if array.ndim != 2 or cnp.PyArray_ITEMSIZE(array) != itemsize or array.dtype.hasobject:
        raise ValueError(f"{name} must be a matrix of {itemsize}-byte elements, got {array.ndim}-D {array.dtype}")
    if array.size and (array.strides[0] < 0 or (array.shape[1] > 1 and array.strides[1] != itemsize)):
        raise ValueError(f"{name} must have contiguous rows in ascending order, got strides {(<object>array).strides}")
    if is_output and not cnp.PyArray_ISWRITEABLE(array):
        raise ValueError(f"{name} must be writable")
    return Matrix(<uint8_t *>cnp.PyArray_DATA(array), array.shape[0], array.shape[1], array.strides[0])


cdef Matrix view_float_matrix(cnp.ndarray array, str name, bint is_output=False) except *:
    if not is_contiguous_aligned(array, cnp.NPY_FLOAT32):
        raise ValueError(f"{name} must be contiguous, aligned float32")
    return view_matrix(array, name, sizeof(float), is_output)


def decode_rows(code_type, cnp.ndarray codes not None, cnp.ndarray scales not None, cnp.ndarray zero_points,
                block_shape, cnp.ndarray group_indices, size_t first_row, cnp.ndarray out not None):
    cdef Matrix source = view_matrix(codes, "codes", 1), grid = view_float_matrix(scales, "scales")
    cdef Matrix target = view_float_matrix(out, "out", True)
    if min(block_shape) < 1:
        raise ValueError(f"block_shape must be positive, got {block_shape}")
    if not out.size:
        return
    cdef nq_scaled_codes matrix
    matrix.type, matrix.column_count = CODE_TYPES[code_type], target.column_count
    matrix.codes, matrix.code_stride = source.data, source.row_stride
    matrix.scales, matrix.zero_points, matrix.group_count = <float *>grid.data, NULL, grid.column_count
    matrix.block_height, matrix.block_width = block_shape
    matrix.group_indices = NULL

    last_row = <object>first_row + target.row_count - 1  # Python integers cannot overflow
    rows_per_word = NQ_AWQ_ROWS_PER_WORD if matrix.type == NQ_CODE_AWQ_UINT4 else 1
    row_bytes = nq_count_code_bytes(matrix.type, matrix.column_count)
    if last_row // rows_per_word >= source.row_count or row_bytes > source.column_count:
        raise ValueError(f"codes of shape {(<object>codes).shape} lack row {last_row} of {matrix.column_count} columns")
    if (zero_points is not None) != nq_is_integer_code(matrix.type):
        raise ValueError(f"zero_points must be given for integer codes, and only for those; code_type is {code_type}")
    if zero_points is not None:
        matrix.zero_points = <float *>view_float_matrix(zero_points, "zero_points").data
        if (<object>zero_points).shape != (<object>scales).shape:
            raise ValueError(f"zero_points must have shape {(<object>scales).shape}, got {(<object>zero_points).shape}")

    if group_indices is None and matrix.block_width >= matrix.column_count:
        matrix.block_width = NQ_RUN * matrix.column_count
    elif group_indices is None and matrix.block_width % NQ_RUN and matrix.block_width != NQ_MIN_BLOCK_WIDTH:
        group_indices = cnp.PyArray_Arange(0, matrix.column_count, 1, cnp.NPY_INT32) // matrix.block_width
    if group_indices is None:
        last_group = (matrix.column_count - 1) // matrix.block_width
    elif is_contiguous_aligned(group_indices, cnp.NPY_INT32) and <size_t>group_indices.size == matrix.column_count:
        matrix.group_indices = <int32_t *>cnp.PyArray_DATA(group_indices)
        last_group = int(group_indices.view("uint32").max())  # a negative index becomes too large
    else:
        raise ValueError(f"group_indices must be contiguous int32 of size {matrix.column_count}")
    if last_row // matrix.block_height >= grid.row_count or last_group >= grid.column_count:
        raise ValueError(f"scales of shape {(<object>scales).shape} lack row {last_row} or group {last_group}")

    cdef const nq_scaled_code_kernels *kernels = nq_select_code_kernels(host.get_cpu_flags())
    cdef size_t row
    with nogil:
        for row in range(target.row_count):
            kernels.decode_row(&matrix, first_row + row, <float *>target.data + row * target.column_count)


def transpose_words(cnp.ndarray words not None, cnp.ndarray out not None):
    cdef Matrix source = view_matrix(words, "words", 4), target = view_matrix(out, "out", 4, True)
    if (<object>out).shape != words.T.shape:
        raise ValueError(f"out must have shape {words.T.shape}, got {(<object>out).shape}")
    with nogil:
        nq_select_code_kernels(host.get_cpu_flags()).transpose_words(
            source.data, source.row_stride, source.row_count, source.column_count, target.data, target.row_stride)


def split_nibbles(cnp.ndarray blocks not None, cnp.ndarray out not None):
    cdef Matrix source = view_matrix(blocks, "blocks", 1), target = view_matrix(out, "out", 1, True)
    if not cnp.PyArray_IS_C_CONTIGUOUS(blocks) or source.column_count != 16:
        raise ValueError(f"blocks must be contiguous, with 16 columns, got shape {(<object>blocks).shape}")
    if (<object>out).shape != (<object>blocks).shape:
        raise ValueError(f"out must have shape {(<object>blocks).shape}, got {(<object>out).shape}")
    with nogil:
        nq_select_code_kernels(host.get_cpu_flags()).split_nibbles(
            source.data, source.row_count, target.data, target.row_stride)
