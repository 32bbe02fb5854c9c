/* Mixed-precision decomposition of x[tile_m, K], as in LLM.int8(). A block's absmax sets its int8 scale, so one outlier
 * reduces the precision of all other values. Outliers are therefore zeroed before quantization, and listed for
 * outlier_kernel.h, which multiplies them in float32.
 *
 * Rows are packed in parallel, so each first gets its own list. merge_outliers then builds one nq_outliers
 * (operands.h) for the M-tile, grouped by super-block of 256 columns. */
#ifndef NUQCODEC_CPU_INT8_OUTLIERS_H
#define NUQCODEC_CPU_INT8_OUTLIERS_H

#include "nuqcodec/formats/expand.h"
#include "../activations.h"

/* An entry of one row's list, which is sorted by column and ends with the column NQ_OUTLIER_SENTINEL. */
typedef struct {
    float value;
    uint32_t column;
} nq_row_outlier;
#define NQ_OUTLIER_SENTINEL UINT32_MAX

/* By Markov's inequality, fewer than K / factor magnitudes exceed factor times their mean. The factor is at least 6.
 * nq_extract_outliers requires NQ_RUN free entries. */
static inline size_t nq_get_outlier_list_capacity(size_t k) { return k / 6 + NQ_RUN + 2; }

/* Returns the bytes that each row of x adds to its M-tile, after the int8 runs. */
static inline size_t nq_get_outlier_row_bytes(size_t k) {
    return (nq_pad_k(k) / NQ_TILE + 1) * sizeof(nq_outlier_offsets) +
           nq_get_outlier_list_capacity(k) * (sizeof(nq_row_outlier) + sizeof(nq_outlier) + sizeof(uint8_t));
}

/* The order in memory is merged.offsets, merged.entries, row_lists, merged.columns. */
typedef struct {
    nq_outliers merged;
    nq_row_outlier *row_lists; /* [tile_m][list capacity] */
} nq_outlier_storage;

NQ_INLINE nq_outlier_storage nq_locate_outliers(const void *memory, size_t k, int tile_m) {
    const size_t entry_count = tile_m * nq_get_outlier_list_capacity(k);
    nq_outlier_offsets *offsets = (nq_outlier_offsets *)memory;
    nq_outlier *entries = (nq_outlier *)(offsets + nq_pad_k(k) / NQ_TILE + 1);
    nq_row_outlier *row_lists = (nq_row_outlier *)(entries + entry_count);
    return (nq_outlier_storage){{offsets, entries, (uint8_t *)(row_lists + entry_count)}, row_lists};
}

/* Returns the magnitude above which a value of x[x_row] is an outlier: a multiple of the row's mean nonzero magnitude.
 * 8-bit weights are as precise as the activations, so they need the lower factor; in language models it selects about
 * 1% of the values. */
static float compute_outlier_threshold(const nq_matmul_args *args, size_t x_row) {
    const double factor = nq_get_bit_width(args->format->codes) == 8 ? 6 : 14;
    if (args->k * NQ_MAX_TILE_M >= NQ_OUTLIER_SENTINEL) return INFINITY; /* indices have 32 bits */
    const char *source = nq_locate_activations(args, x_row, 0);
    vf sums[NQ_RUN_VECTORS] = {0};
    vi counts = vi_set(0);
    NQ_NO_UNROLL
    for (size_t run = 0; run < args->k / NQ_RUN; run++) {
        vf values[NQ_RUN_VECTORS];
        nq_upcast_run(source, args->x_dtype, run, values);
        NQ_FOR_EACH_RUN_VECTOR(v) {
            const vi magnitudes = vf_abs_bits(values[v]);
            sums[v] += vf_from_bits(magnitudes), counts += vi_min(magnitudes, vi_set(1));
        }
    }
    int32_t lane_counts[NQ_LANES], nonzero_count = 0;
    vi_store(lane_counts, counts);
    for (int lane = 0; lane < NQ_LANES; lane++) nonzero_count += lane_counts[lane];
    const double threshold = factor * vf_reduce_add(sums, NQ_RUN) / NQ_MAX(nonzero_count, 1);
    return threshold < 0x1p127 ? (float)threshold : INFINITY;
}

/* Lists the outliers of a run that starts at column `k_start`, from `next` on, and returns the next free entry.
 * `inliers` receives the run with zeros in their place. */
NQ_INLINE nq_row_outlier *nq_extract_outliers(const float values[NQ_RUN], size_t k_start, float threshold,
                                              nq_row_outlier *next, vf inliers[NQ_RUN_VECTORS]) {
    uint32_t mask = 0;
    NQ_FOR_EACH_RUN_VECTOR(v) {
        const vf loaded = vf_load(values + v * NQ_LANES);
        const vi is_outlier = vf_less(vf_set(threshold), vf_abs(loaded));
        mask |= vi_movemask(is_outlier) << v * NQ_LANES;
        inliers[v] = vf_select_or_zero(~is_outlier, loaded);
    }
    for (; mask; mask &= mask - 1)
        *next++ = (nq_row_outlier){values[__builtin_ctz(mask)], (uint32_t)k_start + __builtin_ctz(mask)};
    return next;
}

/* Builds `storage.merged` from the rows' lists. Rows mostly have their outliers in the same columns, so each column is
 * listed once, and its weights are dequantized once. In the kernel, the accumulators of a row of x take
 * `accumulator_bytes`. */
static void merge_outliers(nq_outlier_storage storage, size_t k, int tile_m, int accumulator_bytes) {
    const nq_outliers merged = storage.merged;
    const nq_row_outlier *cursors[NQ_MAX_TILE_M];
    /* A sparse set, which needs no clearing: column c is listed if columns[column_indices[c]] == c. */
    uint8_t column_indices[NQ_TILE] = {0};
    nq_outlier_offsets end = {0, 0};
    for (int mi = 0; mi < tile_m; mi++) cursors[mi] = storage.row_lists + mi * nq_get_outlier_list_capacity(k);
    merged.offsets[0] = end;
    for (size_t k_start = 0; k_start < k; k_start += NQ_TILE) {
        uint8_t *columns = merged.columns + end.column;
        int column_count = 0;
        /* Rows contribute in round-robin order: consecutive entries of one row would form a dependency chain. */
        const uint32_t k_end = (uint32_t)NQ_MIN(k_start + NQ_TILE, NQ_OUTLIER_SENTINEL);
        int pending_rows[NQ_MAX_TILE_M], pending_count = 0;
        for (int mi = 0; mi < tile_m; mi++)
            pending_rows[pending_count] = mi, pending_count += cursors[mi]->column < k_end;
        while (pending_count) {
            const int row_count = pending_count;
            pending_count = 0;
            for (int i = 0; i < row_count; i++) {
                const int mi = pending_rows[i];
                const nq_row_outlier outlier = *cursors[mi]++;
                const uint8_t column = (uint8_t)outlier.column;
                if (column_indices[column] >= column_count || columns[column_indices[column]] != column)
                    column_indices[column] = (uint8_t)column_count, columns[column_count++] = column;
                merged.entries[end.entry++] =
                    (nq_outlier){outlier.value, (uint16_t)(column_indices[column] * NQ_MAX_KERNEL_N * sizeof(float)),
                                 (uint16_t)(mi * accumulator_bytes)};
                pending_rows[pending_count] = mi, pending_count += cursors[mi]->column < k_end;
            }
        }
        end.column += column_count;
        merged.offsets[k_start / NQ_TILE + 1] = end;
    }
}

#endif
