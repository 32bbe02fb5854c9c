# Cython declarations of the format descriptions, for the codec and for compiled backends.

cdef extern from "nuqcodec/formats/format.h" nogil:
    ctypedef enum nq_dtype:
        NQ_FLOAT32, NQ_FLOAT16, NQ_BFLOAT16, NQ_FLOAT64
    ctypedef enum nq_effort:
        NQ_FAST, NQ_DEFAULT, NQ_BEST
    enum:
        NQ_FORMAT_COUNT
    ctypedef struct nq_format:
        int block_size
        int block_bytes
        bint is_flat

    size_t nq_get_packed_size(const nq_format *format, size_t count)
