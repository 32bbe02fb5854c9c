/* Quantizes x[tile_m, K] to int8 for kernel.h, with symmetric absmax scales. An M-tile holds:
 *
 *   nq_int8_run[K / 32][tile_m * term_count]   runs of 32 codes, each with its scale and sub-block sums (operands.h)
 *   the outliers                               large values that are zero in the runs (outliers.h)
 *
 * As in ggml, 256 activations share a scale if the weights' blocks have that size, and otherwise 32 do. Unlike in ggml,
 * scales and sums stay in float32.
 *
 * `term_count` is 1, or 2 for precision "fine": the second term is the quantized residual of the first, and the kernel
 * multiplies it as another row. Together they keep about 16 bits. An x in Q8_1 or Q8_K is copied without rounding. */
#ifndef NUQCODEC_CPU_INT8_PACK_ACTIVATIONS_H
#define NUQCODEC_CPU_INT8_PACK_ACTIVATIONS_H

#include "nuqcodec/quantize/round_to_nearest.h"
#include "outliers.h"
#include "store_runs.h"

NQ_INLINE int nq_count_int8_terms(const nq_matmul_args *args) { return args->is_fine && !args->x_format ? 2 : 1; }

static size_t get_term_bytes(size_t k) { return k / NQ_RUN * sizeof(nq_int8_run); }
static size_t get_int8_row_bytes(size_t k) { return get_term_bytes(k) + nq_get_outlier_row_bytes(k); }
static size_t get_fine_row_bytes(size_t k) { return get_term_bytes(k) + get_int8_row_bytes(k); }

static nq_outlier_storage locate_tile_outliers(const nq_matmul_args *args, const char *x_tile, int tile_m) {
    const size_t run_bytes = tile_m * nq_count_int8_terms(args) * get_term_bytes(args->k);
    return nq_locate_outliers(x_tile + run_bytes, args->k, tile_m);
}

static nq_row_outlier *locate_row_outliers(const nq_matmul_args *args, const char *x_tile, int tile_row, int tile_m) {
    return locate_tile_outliers(args, x_tile, tile_m).row_lists + tile_row * nq_get_outlier_list_capacity(args->k);
}

static void finalize_int8_tile(const nq_matmul_args *args, int tile_m, char *x_tile) {
    const int accumulator_bytes = NQ_PANEL_ROWS * args->kernels->inner_loops->merged_panel_count * sizeof(float);
    merge_outliers(locate_tile_outliers(args, x_tile, tile_m), args->k, tile_m,
                   accumulator_bytes * nq_count_int8_terms(args));
}

static void copy_int8_row(const nq_matmul_args *args, const char *source, int tile_row, int tile_m, char *x_tile) {
    const size_t term_count = nq_count_int8_terms(args), run_count = args->k / NQ_RUN;
    for (size_t term = 0; term < term_count; term++)
        for (size_t r = 0; r < run_count; r++)
            ((nq_int8_run *)x_tile)[(r * tile_m + tile_row) * term_count + term] =
                ((const nq_int8_run *)source)[r * term_count + term];
    const nq_row_outlier *outlier = locate_row_outliers(args, source, 0, 1);
    nq_row_outlier *target = locate_row_outliers(args, x_tile, tile_row, tile_m);
    do *target++ = *outlier;
    while (outlier++->column != NQ_OUTLIER_SENTINEL);
}

/* Copies a row of Q8_1 or Q8_K to every `run_stride`-th run. Returns false if it has the code -128, which the dot
 * products do not support and no encoder writes. */
static bool copy_quantized_row(const nq_matmul_args *args, size_t x_row, nq_int8_run *x_runs, int run_stride) {
    const nq_format *format = args->x_format;
    const uint8_t *block = (const uint8_t *)args->x + nq_get_packed_size(format, x_row * args->k);
    nq_int8_super_block quantized = {0};
    bool has_int8_min = false;
    for (size_t k_start = 0; k_start < args->k; k_start += NQ_TILE) {
        for (size_t run = 0; run < NQ_MIN((args->k - k_start) / NQ_RUN, 8); block += format->block_bytes) {
            const float scale = format->scale_type == NQ_SCALE_F32 ? nq_get_f32(block)
                                                                   : vf_extract_first(vf_set_f16(nq_get_u16(block)));
            for (int start = 0; start < format->block_size; start += NQ_RUN, run++) {
                vb_store(quantized.codes[run], vb_load(block + format->codes.low.offset + start));
                quantized.scales[run] = scale;
            }
        }
        has_int8_min |= memchr(quantized.codes, INT8_MIN, sizeof quantized.codes) != NULL;
        store_runs(args, &quantized, k_start, x_runs + k_start / NQ_RUN * run_stride, run_stride);
    }
    return !has_int8_min;
}

/* 256 activations, with zeros past K. */
typedef struct {
    float values[8][NQ_RUN];
    nq_run_partials partial_absmax;
} nq_f32_super_block;

NQ_INLINE void nq_set_f32_run(nq_f32_super_block *block, int run, const vf values[NQ_RUN_VECTORS]) {
    NQ_FOR_EACH_RUN_VECTOR(v) vf_store(block->values[run] + v * NQ_LANES, values[v]);
    nq_store_partial_absmax(values, block->partial_absmax.values[run]);
}

/* Loads x[x_row, k_start : k_start + 256], and prefetches the same columns of the next row. */
static void load_super_block(const nq_matmul_args *args, size_t x_row, size_t k_start, nq_f32_super_block *block) {
    const char *source = nq_locate_activations(args, x_row, k_start);
    const nq_dtype dtype = args->x_dtype;
    const int run_count = (int)NQ_MIN((args->k - k_start) / NQ_RUN, 8);
    const uint8_t *next_row = nq_get_prefetch_address(source, args->k * nq_get_itemsize(dtype));
    NQ_NO_UNROLL
    for (int run = 0; run < run_count; run++) {
        vf values[NQ_RUN_VECTORS];
        nq_prefetch(next_row, run * NQ_RUN * nq_get_itemsize(dtype));
        nq_upcast_run(source, dtype, run, values);
        nq_set_f32_run(block, run, values);
    }
    NQ_NO_UNROLL
    for (int run = run_count; run < 8; run++) nq_set_f32_run(block, run, (const vf[NQ_RUN_VECTORS]){0});
}

/* Quantizes `block` for weights of `format`. If a value is not finite, the codes are zero and the scale is infinite,
 * so that the results are NaN. */
NQ_INLINE void nq_quantize_super_block(const nq_format *format, nq_f32_super_block *block,
                                       nq_int8_super_block *quantized) {
    float inverse_scales[8];
    vf run_absmax[NQ_ROW_VECTORS];
    nq_reduce_partial_absmax(&block->partial_absmax, run_absmax);
    const float super_block_absmax = vf_reduce_max(run_absmax, 8);
    if (super_block_absmax == INFINITY) memset(block->values, 0, sizeof block->values);
    NQ_FOR_EACH_ROW_VECTOR(v) {
        vf absmax = format->block_size == NQ_TILE ? vf_set(super_block_absmax) : run_absmax[v];
        vf_store(quantized->scales + v * NQ_LANES, absmax / 127.0f);
        vf_store(inverse_scales + v * NQ_LANES, vf_reciprocal_or_zero(absmax / 127.0f));
    }
    NQ_KEEP_IN_MEMORY(inverse_scales);
    NQ_UNROLL
    for (int run = 0; run < 8; run++)
        nq_quantize_run_to_int8(block->values[run], inverse_scales[run], false, (uint8_t *)quantized->codes[run]);
}

/* Replaces `block` with its rounding errors. */
static void subtract_quantized(nq_f32_super_block *block, const nq_int8_super_block *quantized) {
    for (int run = 0; run < 8; run++) {
        vf residuals[NQ_RUN_VECTORS];
        for (int i = 0; i < NQ_RUN; i++) block->values[run][i] -= quantized->scales[run] * quantized->codes[run][i];
        memcpy(residuals, block->values[run], sizeof residuals);
        nq_set_f32_run(block, run, residuals);
    }
}

/* Moves the outliers of x[x_row] to `outliers`, and quantizes the rest into `term_count` adjacent int8 rows. */
static void quantize_row(const nq_matmul_args *args, size_t x_row, int term_count, nq_int8_run *x_runs, int run_stride,
                         nq_row_outlier *outliers) {
    const float threshold = compute_outlier_threshold(args, x_row);
    const nq_row_outlier *last_entry = outliers + nq_get_outlier_list_capacity(args->k) - 1;
    for (size_t k_start = 0; k_start < args->k; k_start += NQ_TILE) {
        nq_f32_super_block block NQ_ALIGNED;
        nq_int8_super_block quantized NQ_ALIGNED;
        load_super_block(args, x_row, k_start, &block);
        /* Most runs have no outlier, which their absmax shows. */
        vf run_absmax[NQ_ROW_VECTORS];
        unsigned run_mask = 0;
        nq_reduce_partial_absmax(&block.partial_absmax, run_absmax);
        NQ_FOR_EACH_ROW_VECTOR(v) run_mask |= vi_movemask(vf_less(vf_set(threshold), run_absmax[v])) << v * NQ_LANES;
        for (; run_mask && last_entry - outliers >= NQ_RUN; run_mask &= run_mask - 1) {
            const int run = __builtin_ctz(run_mask);
            vf inliers[NQ_RUN_VECTORS];
            outliers = nq_extract_outliers(block.values[run], k_start + run * NQ_RUN, threshold, outliers, inliers);
            nq_set_f32_run(&block, run, inliers);
        }
        for (int term = 0; term < term_count; term++) {
            if (term) subtract_quantized(&block, &quantized);
            nq_quantize_super_block(args->format, &block, &quantized);
            store_runs(args, &quantized, k_start, x_runs + k_start / NQ_RUN * run_stride + term, run_stride);
        }
    }
    outliers->column = NQ_OUTLIER_SENTINEL;
}

static bool pack_int8_row(const nq_matmul_args *args, size_t x_row, int tile_row, int tile_m, char *x_tile) {
    const int term_count = nq_count_int8_terms(args), run_stride = tile_m * term_count;
    nq_int8_run *x_runs = (nq_int8_run *)x_tile + tile_row * term_count;
    nq_row_outlier *outliers = locate_row_outliers(args, x_tile, tile_row, tile_m);
    outliers->column = NQ_OUTLIER_SENTINEL;
    if (args->x_format) return copy_quantized_row(args, x_row, x_runs, run_stride);
    quantize_row(args, x_row, term_count, x_runs, run_stride, outliers);
    return true;
}

#endif
