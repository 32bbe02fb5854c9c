/* One task of the int8 variant: output[tile_m, n_count] = x[tile_m, K] * W[n_start : n_start + n_count, K]^T.
 *
 * x is packed by pack_activations.h. kernel.h reads W in panels of eight interleaved rows (panel.h). This file divides
 * the task's rows into kernel calls, and sets the prefetch addresses, for three cases:
 *
 *   prepared            W is stored as panels. Each call takes up to four, which are far apart if M is small.
 *   row-major           Eight rows by 1024 columns at a time are repacked into a panel on the stack.
 *   row-major, AVX-512  The kernel transposes 32 consecutive rows itself.
 *
 * Reading several distant address ranges in turn gives one core more bandwidth than a single range does.
 * The last N % 8 rows of a prepared matrix are row-major. */
#ifndef NUQCODEC_CPU_INT8_DRIVER_H
#define NUQCODEC_CPU_INT8_DRIVER_H

#include "pack_activations.h"

enum {
    NQ_REPACK_SUPER_BLOCKS = 4, /* super-blocks per row that are repacked for one kernel call */
    NQ_MAX_STRIDED_TILE_M = 8,  /* up to this tile_m, memory bandwidth limits the speed */
};

typedef struct {
    float values[NQ_MAX_KERNEL_N * NQ_MAX_TILE_M] NQ_ALIGNED;
} nq_int8_accumulators;
_Static_assert(NQ_MAX_KERNEL_N == 8 * NQ_MAX_CALL_PANELS, "the accumulators must hold every panel of a kernel call");

/* For a small M, call i takes panels i, i + call_count, i + 2 * call_count and so on. Otherwise it takes consecutive
 * panels, so that its results fill whole cache lines, and prefetches those of the next call. */
static void multiply_prepared_panels(const nq_matmul_args *args, nq_int8_args kernel_args, const uint8_t *task_weights,
                                     int panel_count, nq_output_tile output) {
    const nq_format *format = args->format;
    const nq_inner_loops *loops = args->kernels->inner_loops;
    const size_t panel_bytes = 8 * kernel_args.block_count * format->block_bytes,
                 super_block_bytes = nq_get_packed_size(format, NQ_TILE);
    const int call_count = (panel_count + NQ_MAX_CALL_PANELS - 1) / NQ_MAX_CALL_PANELS,
              group_size = loops->merged_panel_count;
    const bool is_strided = kernel_args.tile_m <= NQ_MAX_STRIDED_TILE_M;
    const int panel_step = is_strided ? call_count : 1;
    kernel_args.panel_stride = kernel_args.prefetch_panel_stride = panel_step * panel_bytes;
    kernel_args.prefetch_super_block_stride = 8 * super_block_bytes,
    kernel_args.prefetch_run_stride = super_block_bytes;
    for (int call = 0; call < call_count; call++) {
        nq_int8_accumulators accumulators;
        const int first_panel = is_strided ? call : call * NQ_MAX_CALL_PANELS;
        kernel_args.weight_data = task_weights + first_panel * panel_bytes;
        kernel_args.prefetch_base = nq_get_prefetch_address(
            kernel_args.weight_data,
            is_strided ? loops->prefetch_super_blocks * 8 * super_block_bytes : NQ_MAX_CALL_PANELS * panel_bytes);
        kernel_args.panel_count = NQ_MIN((panel_count - first_panel + panel_step - 1) / panel_step, NQ_MAX_CALL_PANELS);
        memset(&accumulators, 0, NQ_MAX_KERNEL_N * kernel_args.tile_m * sizeof(float));
        loops->multiply_panels[args->format_index](&kernel_args, &accumulators);
        for (int p = 0; p < kernel_args.panel_count; p++) {
            const int index_in_group = p & (group_size - 1);
            const float *source =
                accumulators.values + 8 * ((p - index_in_group) * kernel_args.tile_m + index_in_group);
            for (int mi = 0; mi < kernel_args.tile_m; mi++)
                vb_store(output[mi] + 8 * (first_panel + p * panel_step), vb_load(source + 8 * group_size * mi));
        }
    }
}

/* Multiplies the task's rows first_row + r * row_step for r < row_count <= 8. A partial panel repeats its last row. */
static void multiply_row_major(const nq_matmul_args *args, nq_int8_args kernel_args, const uint8_t *task_weights,
                               int first_row, int row_count, int row_step, nq_output_tile output) {
    const nq_format *format = args->format;
    const nq_inner_loops *loops = args->kernels->inner_loops;
    const nq_repack_function rows_to_panel = args->kernels->formats[args->format_index].rows_to_panel;
    const size_t block_count = kernel_args.block_count, row_bytes = block_count * format->block_bytes,
                 super_block_bytes = nq_get_packed_size(format, NQ_TILE);
    const size_t blocks_per_call = NQ_REPACK_SUPER_BLOCKS * super_block_bytes / format->block_bytes,
                 row_stride = row_step * row_bytes;
    uint8_t panel[8 * NQ_REPACK_SUPER_BLOCKS * NQ_MAX_TILE_BYTES] NQ_ALIGNED,
        padded_rows[8][NQ_REPACK_SUPER_BLOCKS * NQ_MAX_TILE_BYTES];
    const int kernel_n = 8 * loops->merged_panel_count;
    nq_int8_accumulators accumulators;
    memset(&accumulators, 0, kernel_n * kernel_args.tile_m * sizeof(float));
    kernel_args.weight_data = panel, kernel_args.panel_count = 1;
    /* Run r prefetches the next call's part of row r. */
    kernel_args.prefetch_super_block_stride = super_block_bytes, kernel_args.prefetch_run_stride = row_stride;
    for (size_t b = 0; b < block_count;
         b += blocks_per_call, kernel_args.x_runs += NQ_REPACK_SUPER_BLOCKS * 8 * kernel_args.tile_m) {
        uint8_t *rows = (uint8_t *)task_weights + first_row * row_bytes + b * format->block_bytes;
        kernel_args.block_count = NQ_MIN(blocks_per_call, block_count - b);
        kernel_args.prefetch_base = nq_get_prefetch_address(rows, NQ_REPACK_SUPER_BLOCKS * super_block_bytes);
        for (int r = 0; row_count < 8 && r < 8; r++)
            memcpy(padded_rows[r], rows + NQ_MIN(r, row_count - 1) * row_stride,
                   kernel_args.block_count * format->block_bytes);
        rows_to_panel(row_count < 8 ? padded_rows[0] : rows, row_count < 8 ? sizeof padded_rows[0] : row_stride,
                      kernel_args.block_count, panel);
        loops->multiply_panels[args->format_index](&kernel_args, &accumulators);
        kernel_args.outliers.offsets += NQ_REPACK_SUPER_BLOCKS;
    }
    for (int mi = 0; mi < kernel_args.tile_m; mi++)
        for (int r = 0; r < row_count; r++)
            output[mi][first_row + r * row_step] = accumulators.values[mi * kernel_n + r];
}

/* Multiplies the task's 32 rows from `first_row` on, and prefetches the next 32 sequentially. */
static void multiply_without_repacking(const nq_matmul_args *args, nq_int8_args kernel_args,
                                       const uint8_t *task_weights, int first_row, nq_output_tile output) {
    const size_t super_block_bytes = nq_get_packed_size(args->format, NQ_TILE);
    nq_int8_accumulators accumulators;
    memset(&accumulators, 0, NQ_MAX_KERNEL_N * kernel_args.tile_m * sizeof(float));
    kernel_args.panel_count = NQ_MAX_CALL_PANELS,
    kernel_args.row_stride = kernel_args.block_count * args->format->block_bytes;
    kernel_args.weight_data = task_weights + first_row * kernel_args.row_stride;
    kernel_args.prefetch_base =
        nq_get_prefetch_address(kernel_args.weight_data, NQ_MAX_KERNEL_N * kernel_args.row_stride);
    kernel_args.prefetch_super_block_stride = NQ_MAX_KERNEL_N * super_block_bytes;
    kernel_args.prefetch_panel_stride = 8 * super_block_bytes;
    kernel_args.prefetch_run_stride = super_block_bytes;
    args->kernels->inner_loops->multiply_panels[args->format_index](&kernel_args, &accumulators);
    for (int mi = 0; mi < kernel_args.tile_m; mi++)
        memcpy(output[mi] + first_row, accumulators.values + NQ_MAX_KERNEL_N * mi, NQ_MAX_KERNEL_N * sizeof(float));
}

static void multiply_int8_tile(const nq_matmul_args *args, size_t n_start, int n_count, const char *x_tile, int tile_m,
                               nq_output_tile output) {
    const nq_format *format = args->format;
    const uint8_t *task_weights =
        args->weight_data + nq_get_packed_size(format, args->weight_offset + n_start * args->k);
    const nq_int8_args kernel_args = {.block_count = args->k / format->block_size,
                                      .x_runs = (const nq_int8_run *)x_tile,
                                      .outliers = locate_tile_outliers(args, x_tile, tile_m).merged,
                                      .tile_m = tile_m * nq_count_int8_terms(args),
                                      .has_scale_per_run = args->x_format && args->x_format->block_size < NQ_TILE};
    int tail_start = n_count / 8 * 8;
    if (args->is_prepared) {
        multiply_prepared_panels(args, kernel_args, task_weights, n_count / 8, output);
    } else if (args->kernels->inner_loops->reads_row_major && n_count >= NQ_MAX_KERNEL_N) {
        for (int ni = 0; ni < n_count; ni += NQ_MAX_KERNEL_N) /* the last call may overlap the previous one */
            multiply_without_repacking(args, kernel_args, task_weights, NQ_MIN(ni, n_count - NQ_MAX_KERNEL_N), output);
        tail_start = n_count;
    } else {
        /* With a large step, successive calls read eight long sequential ranges. An odd step avoids cache set
         * conflicts. */
        int row_step = n_count / 8;
        row_step -= row_step && row_step % 2 == 0;
        for (int ni = 0; ni < row_step; ni++)
            multiply_row_major(args, kernel_args, task_weights, ni, 8, row_step, output);
        tail_start = row_step * 8;
    }
    for (int ni = tail_start; ni < n_count; ni += 8)
        multiply_row_major(args, kernel_args, task_weights, ni, NQ_MIN(n_count - ni, 8), 1, output);
    if (kernel_args.tile_m > tile_m) /* precision "fine": adds the results of each row's two terms */
        for (int mi = 0; mi < tile_m; mi++)
            for (int ni = 0; ni < n_count; ni++) output[mi][ni] = output[2 * mi][ni] + output[2 * mi + 1][ni];
}

static const nq_kernel_variant int8_variant = {NQ_MAX_TILE_M,      get_int8_row_bytes, pack_int8_row,
                                               multiply_int8_tile, finalize_int8_tile, copy_int8_row};
/* It packs two int8 rows for each row of x, so its M-tiles hold half as many rows of x. */
static const nq_kernel_variant fine_variant = {NQ_MAX_TILE_M / 2,  get_fine_row_bytes, pack_int8_row,
                                               multiply_int8_tile, finalize_int8_tile, copy_int8_row};

#endif
