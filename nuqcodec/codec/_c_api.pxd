# Cython declarations of the codec's C functions and structures. The headers in src/ document them.

from libc.stddef cimport ptrdiff_t
from libc.stdint cimport int64_t, uint8_t

from ._formats cimport nq_dtype, nq_effort, nq_format

cdef extern from "<stdbool.h>":
    ctypedef bint c_bool "bool"

cdef extern from "kernels.h" nogil:
    ctypedef struct nq_codec:
        const char *name
        const nq_format *format
        void *encode_tile
        void *apply_gptq
    ctypedef struct nq_kernels:
        const char *isa
        nq_codec *codecs
    ctypedef struct nq_column_block:
        uint8_t *packed
        size_t first_index, row_stride, row_count
        int column_count
        float *values
        const uint8_t *column_order
        const float *error_coefficients
    ctypedef struct nq_error_stats:
        double squared_error, squared_original, max_abs_error

    void nq_init_dispatch()
    const nq_kernels *nq_get_supported_kernels(int index)
    void nq_set_active_kernels(int index)
    const nq_kernels *nq_get_active_kernels()

cdef extern from "jobs.h" nogil:
    ctypedef struct nq_strided_array:
        const char *data
        nq_dtype dtype
        bint is_big_endian, is_contiguous_aligned
        int ndim
        const ptrdiff_t *shape
        const ptrdiff_t *strides
    ctypedef struct nq_packed_tensor:
        const nq_codec *codec
        uint8_t *data
        size_t nbytes
        float scale
    ctypedef struct nq_job
    ctypedef void (*nq_operation)(nq_job *job, size_t start, size_t count) noexcept nogil
    ctypedef struct nq_job:
        nq_operation operation
        const nq_kernels *kernels
        size_t element_count, element_cost
        nq_strided_array source, approximation
        nq_packed_tensor packed
        char *target
        nq_dtype target_dtype
        size_t column_count
        nq_effort effort
        const float *importance
        size_t matrix_size
        const int64_t *row_indices
        size_t decode_start
        size_t unused_centroid_count
        bint has_invalid_tile, out_of_memory
        size_t invalid_tile_start
        float absmax
        nq_error_stats error_stats

    void nq_encode_chunk(nq_job *job, size_t start, size_t count) noexcept
    void nq_decode_chunk(nq_job *job, size_t start, size_t count) noexcept
    void nq_convert_chunk(nq_job *job, size_t start, size_t count) noexcept
    void nq_compute_chunk_absmax(nq_job *job, size_t start, size_t count) noexcept
    void nq_compare_chunk(nq_job *job, size_t start, size_t count) noexcept
    size_t nq_estimate_encode_cost(const nq_format *format, nq_effort effort)
    bint nq_run_job_step(nq_job *job)
    void nq_run_gptq_job(const nq_codec *codec, const nq_column_block *block)

    ctypedef struct nq_host:
        pass
    const nq_host nq_host_functions
    const char *NQ_HOST_CAPSULE

cdef extern from "thread_pool.h" nogil:
    enum:
        NQ_MAX_THREADS
    void nq_set_num_threads(int thread_count)
    int nq_get_num_threads()
    void nq_disable_nested_parallelism()
    ctypedef void *nq_gomp_parallel
    void nq_set_openmp_runtime(nq_gomp_parallel gomp_parallel, int team_size)

cdef extern from "kmeans.h" nogil:
    bint nq_solve_kmeans(const double *values, const double *weights, size_t count, size_t k, ptrdiff_t *starts,
                         c_bool (*is_interrupted)(void *context) noexcept nogil, void *context)
