# Validation of NumPy arrays before their pointers are passed to C, for the codec and for compiled backends.

cimport numpy as cnp

from ._formats cimport *


cdef inline int get_float_dtype(cnp.ndarray array) except -1:
    """Return the nq_dtype of `array`, or raise TypeError."""
    cdef int type_number = cnp.PyArray_TYPE(array)
    if type_number == cnp.NPY_FLOAT32:
        return NQ_FLOAT32
    if type_number == cnp.NPY_FLOAT16:
        return NQ_FLOAT16
    if type_number == cnp.NPY_FLOAT64:
        return NQ_FLOAT64
    if array.dtype.type.__name__ == "bfloat16" and cnp.PyArray_ITEMSIZE(array) == 2:
        return NQ_BFLOAT16
    raise TypeError(f"array dtype must be float16, bfloat16, float32 or float64, got {array.dtype}")


cdef inline int validate_out_dtype(cnp.ndarray out) except -1:
    """Return the nq_dtype of `out`, or raise if a kernel cannot write to it."""
    cdef int dtype = get_float_dtype(out)
    if dtype == NQ_FLOAT64 or not cnp.PyArray_ISCARRAY(out):
        raise ValueError("out must be a writable, aligned, C-contiguous array of float32, float16 or bfloat16")
    return dtype


cdef inline bint is_contiguous_aligned(cnp.ndarray array, int type_number) noexcept:
    """Return whether `array` is C-contiguous, aligned, in native byte order and of the given NumPy type."""
    return cnp.PyArray_ISCARRAY_RO(array) and cnp.PyArray_TYPE(array) == type_number


cdef inline int check_packed(cnp.ndarray packed, const nq_format *format, size_t element_count) except -1:
    """Raise ValueError unless `packed` is contiguous uint8 with enough bytes for `element_count` elements."""
    cdef size_t nbytes = cnp.PyArray_SIZE(packed)
    if not is_contiguous_aligned(packed, cnp.NPY_UINT8):
        raise ValueError("packed data must be contiguous uint8")
    # The first comparison prevents an overflow in the second.
    if element_count > 4 * nbytes or nq_get_packed_size(format, element_count) > nbytes:
        raise ValueError(f"packed data ({nbytes} bytes) is too small for {element_count} elements")
    return 0


cdef inline bint has_memory_overlap(cnp.ndarray left, cnp.ndarray right) noexcept:
    """Return whether two contiguous arrays share any byte."""
    cdef char *left_start = cnp.PyArray_BYTES(left)
    cdef char *right_start = cnp.PyArray_BYTES(right)
    return left_start < right_start + cnp.PyArray_NBYTES(right) and right_start < left_start + cnp.PyArray_NBYTES(left)
