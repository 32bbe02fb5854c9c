/* Whole-tensor operations, split into tasks for the thread pool. Task boundaries are multiples of NQ_TILE, so encoded
 * bytes do not depend on the thread count.
 *
 * To run a job, zero an nq_job, set the inputs that its operation reads, and call nq_run_job_step until it returns
 * false. Each step takes tens of milliseconds, so that the caller can check for signals between steps. */
#ifndef NUQCODEC_JOBS_H
#define NUQCODEC_JOBS_H

#include "nuqcodec/host.h"
#include "strided_array.h"

typedef struct {
    const nq_codec *codec;
    uint8_t *data;
    size_t nbytes;
    float scale; /* the tensor scale of NUQ and SFP; 1 for other formats */
} nq_packed_tensor;

/* Decodes elements [start, start + count) into `target`, on the calling thread. With `non_temporal`, long ranges are
 * written with stores that bypass the cache. */
void nq_decode_range(const nq_packed_tensor *packed, size_t start, size_t count, nq_dtype dtype, char *target,
                     bool non_temporal);

typedef struct nq_job nq_job;

/* Processes elements [start, start + count) of a job. Tasks of one job run concurrently. */
typedef void (*nq_operation)(nq_job *job, size_t start, size_t count);

struct nq_job {
    /* Inputs of every operation */
    nq_operation operation;
    const nq_kernels *kernels;
    size_t element_count;
    size_t element_cost; /* approximate time per element, where decoding one costs 1 */

    /* Operands */
    nq_strided_array source, approximation;
    nq_packed_tensor packed;
    char *target;
    nq_dtype target_dtype;
    size_t column_count; /* the row length, for `importance` and `row_indices` */

    /* Inputs of encoding */
    nq_effort effort;
    const float *importance; /* null, or `column_count` values for each matrix */
    size_t matrix_size;      /* in elements */

    /* Inputs of decoding */
    const int64_t *row_indices; /* the rows to decode, or null for a contiguous range */
    size_t decode_start;        /* the first element of that range */

    /* Results */
    size_t unused_centroid_count;
    bool has_invalid_tile, out_of_memory;
    size_t invalid_tile_start; /* the first element of the first tile that the format cannot represent */
    float absmax;
    nq_error_stats error_stats;

    /* Private state */
    size_t step_start, step_end, task_size;
    bool results_locked;
};

/* The operations, with the fields that each one reads and writes. */
void nq_encode_chunk(nq_job *job, size_t start, size_t count);         /* source -> packed */
void nq_decode_chunk(nq_job *job, size_t start, size_t count);         /* packed -> target */
void nq_convert_chunk(nq_job *job, size_t start, size_t count);        /* source -> target */
void nq_compute_chunk_absmax(nq_job *job, size_t start, size_t count); /* source -> absmax */
void nq_compare_chunk(nq_job *job, size_t start, size_t count);        /* source, approximation -> error_stats */

/* Returns the `element_cost` of nq_encode_chunk. */
size_t nq_estimate_encode_cost(const nq_format *format, nq_effort effort);

/* Runs the next step of `job` on the thread pool. Returns false if the job has finished or failed. */
bool nq_run_job_step(nq_job *job);

/* Runs GPTQ on all rows of a column block, on the thread pool. It is one step, with no check for signals. */
void nq_run_gptq_job(const nq_codec *codec, const nq_column_block *block);

extern const nq_host nq_host_functions;

#endif
