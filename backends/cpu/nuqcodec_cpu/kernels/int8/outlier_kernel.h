/* The float32 part of the mixed-precision decomposition: accumulators[tile_m, N] += S * W^T, where
 * S[tile_m, 256] is sparse and holds the activations that outliers.h removed from one super-block of the int8 runs.
 *
 * W[N, 256] is one or eight consecutive blocks of each panel (panel.h), with one weight row in each lane. Each column
 * of W that has an outlier in any row of S is dequantized once. Each outlier then costs one FMA for each vector of
 * rows. */
#ifndef NUQCODEC_CPU_INT8_OUTLIER_KERNEL_H
#define NUQCODEC_CPU_INT8_OUTLIER_KERNEL_H

#include "panel.h"
#if NQ_MERGED_PANELS > 1
#include "merge_panels_avx512.h"
#endif

/* Loads each row's sub-block scale `index`. In affine formats, the minimums follow the scales. */
NQ_INLINE nq_i32_per_row nq_load_panel_sub_block_scale(const nq_format *format, const uint8_t *panel_block,
                                                       unsigned index) {
    return nq_extract_i8(nq_load_panel_sub_block_scales(format, panel_block, index & ~3u), index % 4);
}

/* Returns each row's weight in column `index` of a panel block. */
NQ_INLINE nq_f32_per_row nq_dequantize_panel_column(const nq_format *format, const uint8_t *panel_block,
                                                    unsigned index) {
    const nq_i32_per_row codes = nq_extract_i8(nq_load_panel_codes(format, panel_block, index & ~3u), index % 4);
    nq_f32_per_row values = nq_load_panel_f16(panel_block, 0),
                   offsets = nq_load_panel_f16(panel_block, format->has_min);
    if (nq_has_sub_block_scales(format)) {
        const nq_i32_per_row scales =
            nq_load_panel_sub_block_scale(format, panel_block, index / format->sub_block_size);
        NQ_FOR_EACH_ROW_VECTOR(v) values.vectors[v] *= vf_from_int(scales.vectors[v]);
    }
    if (nq_has_sub_block_scales(format) && format->has_min) {
        const nq_i32_per_row minimums =
            nq_load_panel_sub_block_scale(format, panel_block, (NQ_TILE + index) / format->sub_block_size);
        NQ_FOR_EACH_ROW_VECTOR(v) offsets.vectors[v] *= -vf_from_int(minimums.vectors[v]);
    }
    NQ_FOR_EACH_ROW_VECTOR(v) {
        values.vectors[v] *= vf_from_int(codes.vectors[v] - format->codes.zero_point);
        if (format->has_min) values.vectors[v] += offsets.vectors[v];
    }
    return values;
}

enum { NQ_MAX_GROUPS = NQ_MAX_CALL_PANELS / NQ_MERGED_PANELS }; /* of NQ_KERNEL_N weight rows, in one kernel call */

/* Multiplies `group_count` groups of weight rows, which share the cost of reading the lists. `super_block` is the index
 * along K of the 256 columns that `panel_blocks` holds. If tile_m is 1, the main loop merges prepared 32-column blocks
 * in registers. `panel_blocks` is then unset, and each column is merged again from its panels. */
NQ_INLINE void nq_multiply_outlier_groups(const nq_format *format, const uint8_t *panel_blocks,
                                          const nq_int8_args *args, size_t super_block, int group_count,
                                          nq_f32_per_row *accumulators) {
    const nq_outliers outliers = args->outliers;
    const nq_outlier_offsets start = outliers.offsets[super_block], end = outliers.offsets[super_block + 1];
    const size_t panel_stride = args->panel_stride, tile_m = args->tile_m;
    nq_f32_per_row weight_columns[NQ_TILE * NQ_MAX_GROUPS], *next = weight_columns;
    const uint8_t *column = outliers.columns + start.column, *columns_end = outliers.columns + end.column;
#if NQ_MERGED_PANELS > 1
    if (format->block_size < NQ_TILE && !args->row_stride && tile_m == 1) {
        const uint8_t *panels[NQ_MERGED_PANELS];
        for (int p = 0; p < NQ_MERGED_PANELS; p++)
            panels[p] = args->weight_data + NQ_MIN(p, args->panel_count - 1) * args->panel_stride +
                        super_block * nq_get_packed_size(format, NQ_PANEL_ROWS * NQ_TILE);
        NQ_NO_UNROLL
        for (; column < columns_end; column++) {
            uint8_t merged[NQ_KERNEL_N * NQ_MAX_TILE_BYTES * NQ_RUN / NQ_TILE] NQ_ALIGNED;
            const unsigned block = *column / format->block_size, index = *column % format->block_size;
            nq_merge_panel_column(format, panels, block * NQ_PANEL_ROWS * format->block_bytes, index, merged);
            *next++ = nq_dequantize_panel_column(format, merged, index);
        }
    }
#endif
    NQ_NO_UNROLL
    for (; column < columns_end; column++, next += NQ_MAX_GROUPS) {
        const unsigned block = *column / format->block_size, index = *column % format->block_size;
        NQ_UNROLL
        for (int group = 0; group < group_count; group++)
            next[group] = nq_dequantize_panel_column(
                format, panel_blocks + group * panel_stride + block * NQ_KERNEL_N * format->block_bytes, index);
    }
    NQ_NO_UNROLL
    for (const nq_outlier *entry = outliers.entries + start.entry; entry < outliers.entries + end.entry; entry++) {
        const nq_f32_per_row *weight_column =
            (const nq_f32_per_row *)((const char *)weight_columns + entry->column_offset);
        nq_f32_per_row *accumulator = (nq_f32_per_row *)((char *)accumulators + entry->accumulator_offset);
        const vf value = vf_set(entry->value);
        NQ_UNROLL
        for (int group = 0; group < group_count; group++, accumulator += tile_m)
            NQ_FOR_EACH_ROW_VECTOR(v)
                accumulator->vectors[v] = vf_fma(weight_column[group].vectors[v], value, accumulator->vectors[v]);
    }
}

/* Multiplies all panels of a kernel call. It makes `group_count` a compile-time constant. */
NQ_INLINE void nq_multiply_outliers(const nq_format *format, const uint8_t *panel_blocks, const nq_int8_args *args,
                                    size_t super_block, nq_f32_per_row *accumulators) {
    if (NQ_MAX_GROUPS == 1 || args->panel_count == NQ_MAX_CALL_PANELS) {
        nq_multiply_outlier_groups(format, panel_blocks, args, super_block, NQ_MAX_GROUPS, accumulators);
        return;
    }
    for (int p = 0; p < args->panel_count; p++)
        nq_multiply_outlier_groups(format, panel_blocks + p * args->panel_stride, args, super_block, 1,
                                   accumulators + p * args->tile_m);
}

/* nq_multiply_outliers, instantiated for one format. */
typedef void nq_outlier_kernel(const uint8_t *panel_blocks, const nq_int8_args *args, size_t super_block,
                               nq_f32_per_row *accumulators);

#endif
