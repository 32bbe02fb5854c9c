/* Implements the whole-tensor operations of jobs.h, and splits them into steps and tasks. */
#include "jobs.h"

#include "thread_pool.h"

enum { TILE_PAIR = 2 * NQ_TILE }; /* tasks consist of whole pairs, for nq_codec.encode_tile_pair */

/* Costs are in the units of nq_job.element_cost. */
enum {
    MIN_TASK_COST = 1 << 15,          /* several microseconds, which amortizes waking a thread */
    MAX_TASK_ELEMENTS = 1 << 17,      /* a contiguous copy of one task's elements fits in the cache */
    STEP_COST_PER_THREAD = 1 << 27,   /* tens of milliseconds */
    MIN_NON_TEMPORAL_BYTES = 1 << 24, /* outputs of this size exceed the cache, so their stores bypass it */
};

/* A spinlock suffices: each task merges its results once, so contention is negligible. */
static void lock_results(nq_job *job) {
    while (__atomic_test_and_set(&job->results_locked, __ATOMIC_ACQUIRE)) {}
}
static void unlock_results(nq_job *job) { __atomic_clear(&job->results_locked, __ATOMIC_RELEASE); }

/* Calls nq_open_chunk, and records a failed allocation in `job`. */
static bool open_job_chunk(nq_job *job, const nq_strided_array *array, size_t start, size_t count,
                           nq_contiguous_chunk *chunk) {
    if (nq_open_chunk(array, start, count, chunk)) return true;
    __atomic_store_n(&job->out_of_memory, true, __ATOMIC_RELAXED);
    return false;
}

/* Returns the importance of elements [start, start + count), padded with zeros to `buffer_size`, or null if the job has
 * none. A range that needs padding, or that crosses rows or matrices, is assembled in `buffer`. */
static const float *gather_importance(const nq_job *job, size_t start, size_t count, float *buffer,
                                      size_t buffer_size) {
    if (!job->importance) return NULL;
    for (size_t offset = 0; offset < count;) {
        const size_t column = (start + offset) % job->column_count;
        const size_t length = NQ_MIN(job->column_count - column, count - offset);
        const float *source = job->importance + (start + offset) / job->matrix_size * job->column_count + column;
        if (length == buffer_size) return source;
        memcpy(buffer + offset, source, length * sizeof *buffer);
        offset += length;
    }
    memset(buffer + count, 0, (buffer_size - count) * sizeof *buffer);
    return buffer;
}

size_t nq_estimate_encode_cost(const nq_format *format, nq_effort effort) {
    const size_t base_cost = format->code_kind == NQ_CODE_CENTROID ? 96 : nq_get_bit_width(format->codes) == 8 ? 4 : 24;
    return effort == NQ_BEST ? 6 * base_cost : base_cost;
}

/* Encodes the chunk's leading pairs of whole tiles, if the codec has a kernel for pairs. Stops before a pair with an
 * invalid weight, so that encode_tile finds the tile. Returns the number of elements encoded. */
static size_t encode_tile_pairs(const nq_job *job, nq_contiguous_chunk *chunk, size_t start) {
    const nq_codec *codec = job->packed.codec;
    if (!codec->encode_tile_pair) return 0;
    const size_t tile_bytes = nq_get_packed_size(codec->format, NQ_TILE);
    size_t offset;
    for (offset = 0; offset + TILE_PAIR <= chunk->element_count; offset += TILE_PAIR) {
        float buffer[TILE_PAIR];
        const float *importance = gather_importance(job, start + offset, TILE_PAIR, buffer, TILE_PAIR);
        uint8_t *target = job->packed.data + (start + offset) / NQ_TILE * tile_bytes;
        if (!codec->encode_tile_pair(nq_read_tile_pair(job->kernels, chunk, offset), importance, job->effort, target))
            break;
    }
    return offset;
}

void nq_encode_chunk(nq_job *job, size_t start, size_t count) {
    nq_contiguous_chunk chunk;
    if (!open_job_chunk(job, &job->source, start, count, &chunk)) return;
    const nq_format *format = job->packed.codec->format;
    const size_t tile_bytes = nq_get_packed_size(format, NQ_TILE);
    const float inverse_scale = 1 / job->packed.scale;
    size_t offset = encode_tile_pairs(job, &chunk, start), unused_centroid_count = 0;
    uint8_t *target = job->packed.data + (start + offset) / NQ_TILE * tile_bytes;
    for (; offset < count; offset += NQ_TILE, target += tile_bytes) {
        float importance[NQ_TILE];
        uint8_t partial_tile[NQ_MAX_TILE_BYTES];
        const size_t length = NQ_MIN(count - offset, NQ_TILE);
        int result = job->packed.codec->encode_tile(nq_read_tile(job->kernels, &chunk, offset),
                                                    gather_importance(job, start + offset, length, importance, NQ_TILE),
                                                    (int)length, job->effort, inverse_scale,
                                                    length == NQ_TILE ? target : partial_tile);
        if (result < 0) break;
        unused_centroid_count += result;
        if (length < NQ_TILE) memcpy(target, partial_tile, nq_get_packed_size(format, length));
    }
    nq_close_chunk(&chunk);
    lock_results(job);
    job->unused_centroid_count += unused_centroid_count;
    if (offset < count && (!job->has_invalid_tile || start + offset < job->invalid_tile_start))
        job->has_invalid_tile = true, job->invalid_tile_start = start + offset;
    unlock_results(job);
}

/* Decodes the tile that begins with the block containing element `start`, and copies `count` elements of it to
 * `target`. That tile may extend past the end of the data. */
static void decode_partial_tile(const nq_packed_tensor *packed, size_t start, size_t count, nq_dtype dtype,
                                char *target) {
    const nq_format *format = packed->codec->format;
    const size_t byte_offset = start / format->block_size * format->block_bytes, itemsize = nq_get_itemsize(dtype);
    const uint8_t *blocks = packed->data + byte_offset;
    uint8_t padded[NQ_MAX_TILE_BYTES];
    float values[NQ_TILE];
    if (packed->nbytes - byte_offset < nq_get_packed_size(format, NQ_TILE))
        blocks = memcpy(memset(padded, 0, sizeof padded), blocks, packed->nbytes - byte_offset);
    packed->codec->decode_tiles(blocks, 1, packed->scale, dtype, values, false);
    memcpy(target, (char *)values + start % format->block_size * itemsize, count * itemsize);
}

void nq_decode_range(const nq_packed_tensor *packed, size_t start, size_t count, nq_dtype dtype, char *target,
                     bool non_temporal) {
    const nq_format *format = packed->codec->format;
    const size_t itemsize = nq_get_itemsize(dtype), offset_in_block = start % format->block_size;
    const size_t head_count = offset_in_block ? NQ_MIN(NQ_TILE - offset_in_block, count) : 0;
    const size_t tile_count = (count - head_count) / NQ_TILE, tail_offset = head_count + tile_count * NQ_TILE;
    if (head_count) decode_partial_tile(packed, start, head_count, dtype, target);
    if (tile_count) {
        char *tile_target = target + head_count * itemsize;
        non_temporal &= tile_count >= 8 && (uintptr_t)tile_target % 16 == 0;
        packed->codec->decode_tiles(packed->data + (start + head_count) / format->block_size * format->block_bytes,
                                    tile_count, packed->scale, dtype, tile_target, non_temporal);
    }
    if (tail_offset < count)
        decode_partial_tile(packed, start + tail_offset, count - tail_offset, dtype, target + tail_offset * itemsize);
}

void nq_decode_chunk(nq_job *job, size_t start, size_t count) {
    const nq_dtype dtype = job->target_dtype;
    const size_t itemsize = nq_get_itemsize(dtype), end = start + count;
    const bool non_temporal = job->element_count * itemsize >= MIN_NON_TEMPORAL_BYTES;
    if (!job->row_indices) {
        nq_decode_range(&job->packed, job->decode_start + start, count, dtype, job->target + start * itemsize,
                        non_temporal);
        return;
    }
    size_t row = start / job->column_count, column = start % job->column_count;
    for (size_t offset = start; offset < end; row++, column = 0) {
        const size_t length = NQ_MIN(job->column_count - column, end - offset);
        const size_t source_start = (size_t)job->row_indices[row] * job->column_count + column;
        nq_decode_range(&job->packed, source_start, length, dtype, job->target + offset * itemsize, non_temporal);
        offset += length;
    }
}

void nq_convert_chunk(nq_job *job, size_t start, size_t count) {
    nq_contiguous_chunk chunk;
    if (!open_job_chunk(job, &job->source, start, count, &chunk)) return;
    const size_t itemsize = nq_get_itemsize(job->target_dtype);
    for (size_t offset = 0; offset < count; offset += NQ_TILE) {
        float partial_tile[NQ_TILE];
        void *target = job->target + (start + offset) * itemsize;
        const bool is_full_tile = count - offset >= NQ_TILE;
        job->kernels->convert_from_f32(nq_read_tile(job->kernels, &chunk, offset), job->target_dtype,
                                       is_full_tile ? target : partial_tile);
        if (!is_full_tile) memcpy(target, partial_tile, (count - offset) * itemsize);
    }
    nq_close_chunk(&chunk);
}

void nq_compute_chunk_absmax(nq_job *job, size_t start, size_t count) {
    nq_contiguous_chunk chunk;
    if (!open_job_chunk(job, &job->source, start, count, &chunk)) return;
    float absmax = 0;
    for (size_t offset = 0; offset < count; offset += NQ_TILE) {
        float tile_absmax = job->kernels->compute_absmax(nq_read_tile(job->kernels, &chunk, offset), NQ_TILE);
        absmax = NQ_MAX(absmax, tile_absmax);
    }
    nq_close_chunk(&chunk);
    lock_results(job);
    job->absmax = NQ_MAX(job->absmax, absmax);
    unlock_results(job);
}

void nq_compare_chunk(nq_job *job, size_t start, size_t count) {
    nq_contiguous_chunk original, approximation;
    if (!open_job_chunk(job, &job->source, start, count, &original)) return;
    nq_error_stats stats = {0};
    if (open_job_chunk(job, &job->approximation, start, count, &approximation)) {
        for (size_t offset = 0; offset < count; offset += NQ_TILE)
            job->kernels->accumulate_error_stats(nq_read_tile(job->kernels, &original, offset),
                                                 nq_read_tile(job->kernels, &approximation, offset), &stats);
        nq_close_chunk(&approximation);
    }
    nq_close_chunk(&original);
    lock_results(job);
    job->error_stats.squared_error += stats.squared_error;
    job->error_stats.squared_original += stats.squared_original;
    job->error_stats.max_abs_error = NQ_MAX(job->error_stats.max_abs_error, stats.max_abs_error);
    unlock_results(job);
}

static void run_job_task(void *context, size_t task_index) {
    nq_job *job = context;
    size_t start = job->step_start + task_index * job->task_size;
    job->operation(job, start, NQ_MIN(job->task_size, job->step_end - start));
}

bool nq_run_job_step(nq_job *job) {
    const size_t thread_count = nq_get_num_threads();
    const size_t max_step_size = STEP_COST_PER_THREAD / job->element_cost / NQ_TILE * NQ_TILE * thread_count;
    const size_t step_size = NQ_MIN(job->element_count - job->step_start, max_step_size);
    /* Small tasks balance the load better, but a transposed source is gathered faster in large ones. */
    const size_t tasks_per_thread = job->source.is_contiguous_aligned ? 128 : 16;
    const size_t balanced_size = thread_count > 1 ? step_size / (tasks_per_thread * thread_count) : step_size;
    const size_t clamped_size = NQ_MIN(NQ_MAX(balanced_size, MIN_TASK_COST / job->element_cost), MAX_TASK_ELEMENTS);
    job->task_size = (clamped_size + TILE_PAIR - 1) / TILE_PAIR * TILE_PAIR;
    job->step_end = job->step_start + step_size;
    nq_parallel_for(run_job_task, job, (step_size + job->task_size - 1) / job->task_size);
    job->step_start = job->step_end;
    return job->step_start < job->element_count && !job->has_invalid_tile && !job->out_of_memory;
}

typedef struct {
    const nq_codec *codec;
    const nq_column_block *block;
} gptq_job;

static void run_gptq_task(void *context, size_t task_index) {
    const gptq_job *job = context;
    job->codec->apply_gptq(job->block, task_index * NQ_RUN);
}

void nq_run_gptq_job(const nq_codec *codec, const nq_column_block *block) {
    gptq_job job = {codec, block};
    const size_t task_count = (block->row_count + NQ_RUN - 1) / NQ_RUN;
    /* NUQ stores two codes per byte. If the block starts at an odd element, two tasks may write the same byte. */
    if (block->first_index % 2)
        for (size_t task_index = 0; task_index < task_count; task_index++) run_gptq_task(&job, task_index);
    else nq_parallel_for(run_gptq_task, &job, task_count);
}
