/* Schedules out[M, N] = x[M, K] * W[N, K]^T + bias[N] on the codec's thread pool, with one W or one for each expert.
 *
 * The outer loop packs as many rows of x as fit in the workspace, in M-tiles. The inner loop multiplies them by one
 * range of N per step. Each task takes one M-tile, up to NQ_MAX_TASK_N weight rows and all of K.
 *
 * With experts, the rows of out are first sorted by expert, and all rows of an M-tile have the same expert. A step's
 * tasks cover all experts in the workspace. A row of x that several experts read is packed once, as an M-tile of its
 * own, and then copied to theirs. */
#include "matmul.h"

#include <stdlib.h>

#include "padding.h"

enum {
    WORKSPACE_BYTES = 1 << 24,      /* of M-tiles, unless a single one is larger */
    MIN_TASK_MACS = 1 << 17,        /* multiply-adds: some microseconds, to amortize waking a thread */
    STEP_MACS_PER_THREAD = 1 << 30, /* tens of milliseconds between checks for signals */
    MIN_PACK_TASK_ELEMENTS = 1 << 14,
};

/* Rows [start, start + row_count) in sorted order. */
struct nq_m_tile {
    size_t start, expert;
    int row_count;
    int unpacked_count; /* atomic; the thread that packs the last row finalizes the tile */
};

/* `m` is the mean number of rows that a weight matrix is multiplied by. */
static const nq_kernel_variant *select_variant(const nq_matmul_args *args, size_t m) {
    const nq_format_kernels *kernels = args->kernels->formats + args->format_index;
    /* The precision does not apply to an x that is quantized already. */
    if (args->is_exact && !args->x_format) return args->kernels->exact_variant;
    if (args->is_fine && !args->x_format && kernels->fine_variant) return kernels->fine_variant;
    return kernels->large_m_variant && m > kernels->large_m_threshold ? kernels->large_m_variant
                                                                      : kernels->default_variant;
}

/* A counting sort, which fills `sorted_rows` and `expert_ends`. Returns the number of experts that have a row. */
static size_t sort_rows_by_expert(nq_matmul_job *job) {
    const nq_matmul_args *args = &job->args;
    size_t *offsets = job->expert_ends, used_count = 0;
    for (size_t row = 0; row < args->m; row++) used_count += !offsets[args->expert_indices[row]]++;
    for (size_t expert = 0, start = 0; expert < args->expert_count; expert++) {
        const size_t row_count = offsets[expert];
        offsets[expert] = start, start += row_count;
    }
    for (size_t row = 0; row < args->m; row++) job->sorted_rows[offsets[args->expert_indices[row]]++] = row;
    return used_count;
}

static size_t get_out_row(const nq_matmul_job *job, size_t sorted_row) {
    return job->sorted_rows ? job->sorted_rows[sorted_row] : sorted_row;
}

static char *locate_packed_tile(const nq_matmul_job *job, const nq_m_tile *tile) {
    return job->x_tiles + (tile->start - job->m_start) * job->row_stride;
}

static size_t count_rows_per_pack_task(const nq_matmul_job *job) {
    return MIN_PACK_TASK_ELEMENTS / (job->args.k + 1) + 1;
}

static void pack_row(nq_matmul_job *job, size_t x_row, int tile_row, int tile_m, char *x_tile) {
    if (!job->variant->pack_row(&job->args, x_row, tile_row, tile_m, x_tile))
        __atomic_store_n(&job->is_x_unsupported, true, __ATOMIC_RELAXED);
}

static void run_shared_row_task(void *context, size_t task_index) {
    nq_matmul_job *job = context;
    const size_t rows_per_task = count_rows_per_pack_task(job), x_row_count = job->args.m / job->args.x_repeat_count;
    for (size_t row = task_index * rows_per_task; row < NQ_MIN((task_index + 1) * rows_per_task, x_row_count); row++)
        pack_row(job, row, 0, 1, job->shared_rows + row * job->row_stride);
}

/* Selects the variant, allocates the workspace, and packs the shared rows of x. Returns false if out of memory. */
static bool start_job(nq_matmul_job *job) {
    const nq_matmul_args *args = &job->args;
    size_t used_expert_count = 1;
    if (args->expert_indices) {
        if (!(job->sorted_rows = calloc(args->m + args->expert_count, sizeof(size_t)))) return false;
        job->expert_ends = job->sorted_rows + args->m;
        used_expert_count = sort_rows_by_expert(job);
    }
    job->variant = select_variant(args, args->m / used_expert_count);
    job->row_stride = nq_divide_round_up(job->variant->get_row_bytes(args->k), 64) * 64;
    job->max_m_count = NQ_MIN(args->m, NQ_MAX(WORKSPACE_BYTES / job->row_stride, (size_t)job->variant->max_tile_m));
    const size_t shared_count = args->x_repeat_count > 1 ? args->m / args->x_repeat_count : 0,
                 packed_bytes = (job->max_m_count + shared_count) * job->row_stride,
                 table_bytes = nq_divide_round_up(job->max_m_count * sizeof(nq_m_tile), 64) * 64;
    if (!(job->x_tiles = aligned_alloc(64, packed_bytes + table_bytes))) return false;
    job->tiles = (nq_m_tile *)(job->x_tiles + packed_bytes);
    if (!shared_count) return true;
    job->shared_rows = job->x_tiles + job->max_m_count * job->row_stride;
    args->host->parallel_for(run_shared_row_task, job, nq_divide_round_up(shared_count, count_rows_per_pack_task(job)));
    return true;
}

/* Fills `tiles` with the M-tiles from `m_start` on that fit in the workspace. An expert's rows are divided evenly,
 * since a small last tile would unpack all weights again for few results. */
static void plan_tiles(nq_matmul_job *job) {
    const nq_matmul_args *args = &job->args;
    job->m_count = job->tile_count = 0;
    for (size_t start = job->m_start; start < args->m; start = job->m_start + job->m_count) {
        const size_t expert = args->expert_indices ? args->expert_indices[job->sorted_rows[start]] : 0,
                     remaining_count = (args->expert_indices ? job->expert_ends[expert] : args->m) - start;
        const int row_count =
            (int)nq_divide_round_up(remaining_count, nq_divide_round_up(remaining_count, job->variant->max_tile_m));
        if (job->m_count + row_count > job->max_m_count) break;
        job->tiles[job->tile_count++] = (nq_m_tile){start, expert, row_count, row_count};
        job->m_count += row_count;
    }
}

static nq_m_tile *find_tile(const nq_matmul_job *job, size_t sorted_row) {
    nq_m_tile *tile = job->tiles;
    for (size_t count = job->tile_count; count > 1; count -= count / 2)
        if (tile[count / 2].start <= sorted_row) tile += count / 2;
    return tile;
}

static void run_pack_task(void *context, size_t task_index) {
    nq_matmul_job *job = context;
    const nq_matmul_args *args = &job->args;
    const nq_kernel_variant *variant = job->variant;
    const size_t rows_per_task = count_rows_per_pack_task(job), start = job->m_start + task_index * rows_per_task;
    for (size_t row = start; row < NQ_MIN(start + rows_per_task, job->m_start + job->m_count); row++) {
        nq_m_tile *tile = find_tile(job, row);
        char *x_tile = locate_packed_tile(job, tile);
        const int tile_row = (int)(row - tile->start);
        if (job->shared_rows) {
            const char *source = job->shared_rows + get_out_row(job, row) / args->x_repeat_count * job->row_stride;
            const size_t row_bytes = variant->get_row_bytes(args->k);
            if (variant->copy_row) variant->copy_row(args, source, tile_row, tile->row_count, x_tile);
            else memcpy(x_tile + tile_row * row_bytes, source, row_bytes);
        } else {
            pack_row(job, get_out_row(job, row), tile_row, tile->row_count, x_tile);
        }
        if (variant->finalize_tile && !__atomic_sub_fetch(&tile->unpacked_count, 1, __ATOMIC_ACQ_REL))
            variant->finalize_tile(args, tile->row_count, x_tile);
    }
}

static void run_matmul_task(void *context, size_t task_index) {
    const nq_matmul_job *job = context;
    const size_t tasks_per_tile = nq_divide_round_up(job->n_count, job->task_n),
                 n_offset = task_index % tasks_per_tile * job->task_n, n_start = job->n_start + n_offset;
    const int n_count = (int)NQ_MIN(job->task_n, job->n_count - n_offset);
    const nq_m_tile *tile = job->tiles + task_index / tasks_per_tile;
    nq_matmul_args args = job->args;
    args.weight_offset += tile->expert * args.n * args.k;
    if (args.bias) args.bias += tile->expert * args.n;
    nq_output_tile output NQ_ALIGNED;
    job->variant->multiply_tile(&args, n_start, n_count, locate_packed_tile(job, tile), tile->row_count, output);
    for (int mi = 0; mi < tile->row_count; mi++)
        args.kernels->apply_epilogue(&args, get_out_row(job, tile->start + mi), n_start, n_count, output[mi]);
}

/* Sets `n_count` and `task_n` for the step that starts at `n_start`. */
static void plan_step(nq_matmul_job *job) {
    const nq_matmul_args *args = &job->args;
    const size_t thread_count = args->host->threads(), macs_per_weight_row = (args->k + 1) * job->m_count;
    job->n_count = NQ_MIN(args->n - job->n_start,
                          nq_divide_round_up(STEP_MACS_PER_THREAD * thread_count, macs_per_weight_row * NQ_MAX_TASK_N) *
                              NQ_MAX_TASK_N);
    /* A small M is memory-bound, and nothing prefetches the start of a task, so it gets fewer and longer tasks. */
    const size_t task_count = thread_count == 1 ? 1 : (job->m_count <= 8 ? 2 : 8) * thread_count;
    const size_t balanced_task_n = job->n_count * job->tile_count / task_count;
    const size_t min_task_n = nq_divide_round_up(MIN_TASK_MACS * job->tile_count, macs_per_weight_row);
    const size_t kernel_n = NQ_PANEL_ROWS * args->kernels->inner_loops->merged_panel_count;
    const size_t max_task_n =
        NQ_MIN(nq_divide_round_up(NQ_MAX(balanced_task_n, min_task_n), kernel_n) * kernel_n, NQ_MAX_TASK_N);
    size_t tasks_per_tile = nq_divide_round_up(job->n_count, max_task_n);
    /* Shorter tasks fill the last round of threads: 18 tasks take eight threads as many rounds as 24 do. */
    const size_t round_count = nq_divide_round_up(tasks_per_tile * job->tile_count, thread_count);
    if (round_count > 1) tasks_per_tile = round_count * thread_count / job->tile_count;
    job->task_n = nq_divide_round_up(job->n_count, tasks_per_tile * kernel_n) * kernel_n;
}

bool nq_advance_matmul(nq_matmul_job *job) {
    const nq_matmul_args *args = &job->args;
    job->out_of_memory = !job->x_tiles && !start_job(job);
    if (job->out_of_memory) return false;
    if (!job->n_start) {
        plan_tiles(job);
        args->host->parallel_for(run_pack_task, job, nq_divide_round_up(job->m_count, count_rows_per_pack_task(job)));
    }
    if (job->is_x_unsupported) return false;

    plan_step(job);
    args->host->parallel_for(run_matmul_task, job, nq_divide_round_up(job->n_count, job->task_n) * job->tile_count);
    if ((job->n_start += job->n_count) == args->n) job->n_start = 0, job->m_start += job->m_count;
    return job->m_start < args->m;
}

void nq_free_matmul_workspace(nq_matmul_job *job) { free(job->x_tiles), free(job->sorted_rows); }
