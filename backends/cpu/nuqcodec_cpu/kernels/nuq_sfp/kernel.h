/* The kernel for NUQ and SFP: output[tile_m, n_count] = x[tile_m, K] * W[n_start : n_start + n_count, K]^T, with tile_m
 * up to 8 for NUQ and 4 for SFP. Weights are decoded in registers, straight from their stored bytes.
 *
 *   W  A flat array of groups of 256 weights, which ignores row boundaries, so a row may start anywhere in a group.
 *      A NUQ group is a table of 16 centroids and 256 4-bit indices. SFP has one 8-bit float for each weight.
 *   x  For each row, a plane of its even columns and one of its odd columns, between zero margins (operands.h).
 *
 * Every NUQ group has its own table, so vectors run along K within one weight row, and lanes are reduced at the end.
 * NUQ's indices look up int16 entries (nuq_tables.h), for int16 dot products. SFP is converted to float32, for FMAs.
 * A step is one vector of weight bytes. Steps are aligned to the flat array: where one extends past the row, the extra
 * weights are multiplied by the zeros around x.
 *
 * The loop order is: block of 32 weight rows, segment of K, weight row, group, step, row of x. Segments keep their part
 * of x in L1. Accumulators use the type nq_f32_per_row, but here all of their lanes belong to one result. */
#ifndef NUQCODEC_CPU_NUQ_SFP_KERNEL_H
#define NUQCODEC_CPU_NUQ_SFP_KERNEL_H

#include "../matmul.h"
#include "nuq_tables.h"
#include "operands.h"

enum {
    NQ_X_STEP_BYTES = 2 * sizeof(vb),       /* bytes that one step reads from each plane of x */
    NQ_X_L1_BYTES = 1 << 14,                /* bytes of x in one segment, over all rows of the M-tile */
    NQ_ROW_BLOCK_N = 32,                    /* weight rows that reuse a segment of x */
    NQ_PREFETCH_WEIGHTS = 128 * sizeof(vb), /* the minimum prefetch distance, in weights multiplied */
};

/* Loads one vector of weight bytes, in the order that makes vb_interleave's result match x. */
NQ_INLINE vb nq_load_step_codes(const uint8_t *codes, int step, bool is_x_permuted) {
    const vb loaded = vb_load(codes + step * sizeof(vb));
    return NQ_CAN_PERMUTE_X && is_x_permuted ? loaded : vb_permute_for_interleave(loaded);
}

/* Multiplies `step_count` vectors of one NUQ group's indices by each row of x. x_planes[0] points to the first row's
 * activations for the low nibbles, and x_planes[1] to those for the high nibbles. Rows are `x_stride` bytes apart. */
NQ_INLINE void nq_multiply_nuq_steps(const uint8_t *codes, int step_count, const nq_i16_tables *tables, size_t group,
                                     const char *const x_planes[2], size_t x_stride, bool is_x_permuted, int tile_m,
                                     nq_f32_per_row *accumulators) {
    nq_i32_per_row sums[NQ_NUQ_MAX_TILE_M];
    NQ_UNROLL
    for (int mi = 0; mi < tile_m; mi++) sums[mi] = (nq_i32_per_row){0};
    for (int step = 0; step < step_count; step++) {
        NQ_UNROLL
        for (int nibble = 0; nibble < 2; nibble++) {
            vb weights_i16[2];
#if NQ_HAS_LOOKUP_I16
            for (int i = 0; i < 2; i++)
                weights_i16[i] = vb_lookup_i16(tables->entries[group], codes + step * sizeof(vb) + 64 * i, nibble);
#else
            const vb indices = vb_extract_field(nq_load_step_codes(codes, step, is_x_permuted), 4 * nibble, 4, 0);
            vb_interleave(vb_lookup(vb_broadcast_128(tables->low_bytes[group]), indices),
                          vb_lookup(vb_broadcast_128(tables->high_bytes[group]), indices), weights_i16);
#endif
            NQ_UNROLL
            for (int mi = 0; mi < tile_m; mi++) {
                const char *x = x_planes[nibble] + mi * x_stride + step * NQ_X_STEP_BYTES;
                /* A small tile_m is bound by latency, so it sums each pair first to shorten the dependency chain. */
                nq_i32_per_row pair_sum = {0}, *sum = tile_m > 2 ? sums + mi : &pair_sum;
                nq_dot_i16(weights_i16[0], vb_load(x), sum);
                nq_dot_i16(weights_i16[1], vb_load(x + sizeof(vb)), sum);
                if (tile_m <= 2)
                    NQ_FOR_EACH_I16_SUM_VECTOR(v)
                        sums[mi].vectors[v] =
                            vf_to_bits(vf_compiler_barrier(vf_from_bits(sums[mi].vectors[v] + pair_sum.vectors[v])));
            }
        }
    }
    NQ_UNROLL
    for (int mi = 0; mi < tile_m; mi++)
        NQ_FOR_EACH_I16_SUM_VECTOR(v)
            accumulators[mi].vectors[v] =
                vf_fma(vf_from_int(sums[mi].vectors[v]), vf_set(tables->scale), accumulators[mi].vectors[v]);
}

/* Upcasts the even or the odd bfloat16 elements of vector v of `values` to float32. */
NQ_INLINE vf nq_upcast_alternate_bf16(vb values, int v, bool is_odd) {
    const vi pairs = nq_cast_to_i32(values).vectors[v];
    return vf_from_bits(is_odd ? pairs & ~0xFFFF : vi_shift_left(pairs, 16));
}

/* Multiplies `step_count` vectors of SFP bytes by each row of x. x_planes[0] points to the first row's activations for
 * the even bytes, and x_planes[1] to those for the odd bytes. */
NQ_INLINE void nq_multiply_sfp_steps(const uint8_t *codes, int step_count, const char *const x_planes[2],
                                     size_t x_stride, bool is_x_permuted, int tile_m, nq_f32_per_row *accumulators) {
    const int chain_count = tile_m == 1 ? 4 : 2; /* independent sums for each row of x, to hide the FMA latency */
    nq_f32_per_row sums[NQ_SFP_MAX_TILE_M][4];
    NQ_UNROLL
    for (int mi = 0; mi < tile_m; mi++) {
        NQ_UNROLL
        for (int c = 0; c < chain_count; c++) sums[mi][c] = (nq_f32_per_row){0};
    }
    NQ_NO_UNROLL
    for (int step = 0; step < step_count; step++) {
        vb high_bytes, low_bytes, weights_bf16[2];
        nq_convert_sfp_to_bf16(nq_load_step_codes(codes, step, is_x_permuted), &high_bytes, &low_bytes);
        vb_interleave(low_bytes, high_bytes, weights_bf16);
        NQ_UNROLL
        for (int i = 0; i < 4; i++)
            NQ_FOR_EACH_ROW_VECTOR(v) {
                const vf weights_f32 = nq_upcast_alternate_bf16(weights_bf16[i / 2], v, i % 2);
                const char *x = x_planes[i % 2] + step * NQ_X_STEP_BYTES + i / 2 * sizeof(vb) + v * sizeof(vf);
                NQ_UNROLL
                for (int mi = 0; mi < tile_m; mi++)
                    sums[mi][i % chain_count].vectors[v] =
                        vf_fma(weights_f32, vf_load(x + mi * x_stride), sums[mi][i % chain_count].vectors[v]);
            }
    }
    NQ_UNROLL
    for (int mi = 0; mi < tile_m; mi++) {
        NQ_UNROLL
        for (int c = 0; c < chain_count; c++)
            NQ_FOR_EACH_ROW_VECTOR(v) accumulators[mi].vectors[v % NQ_I16_SUM_VECTORS] += sums[mi][c].vectors[v];
    }
}

/* Multiplies `step_count` steps of one group, prefetches another group, and advances `x_planes` past those steps. */
NQ_INLINE void nq_multiply_group(const nq_format *format, const uint8_t *group_data, int step_count,
                                 const uint8_t *prefetch_address, const nq_i16_tables *tables, size_t group,
                                 const char *x_planes[2], size_t x_stride, bool is_x_permuted, int tile_m,
                                 nq_f32_per_row *accumulators) {
    NQ_UNROLL
    for (size_t offset = 0; offset < nq_get_packed_size(format, NQ_TILE); offset += 64)
        nq_prefetch(prefetch_address, offset);
    if (format->code_kind == NQ_CODE_SFP)
        nq_multiply_sfp_steps(group_data, step_count, x_planes, x_stride, is_x_permuted, tile_m, accumulators);
    else
        nq_multiply_nuq_steps(group_data + format->codes.low.offset, step_count, tables, group, x_planes, x_stride,
                              is_x_permuted, tile_m, accumulators);
    x_planes[0] += step_count * NQ_X_STEP_BYTES, x_planes[1] += step_count * NQ_X_STEP_BYTES;
}

/* The weights [start, end) of a row that begins at `row_start`; all three are indices into the flat array. */
typedef struct {
    size_t row_start, start, end;
    nq_i16_tables tables; /* of the segment's groups, for NUQ */
} nq_row_segment;

/* `offset` counts from the start of the row's first group, so segments meet at group boundaries and no step is in two
 * of them. The segment may be empty. */
NQ_INLINE void nq_init_row_segment(const nq_format *format, const nq_matmul_args *args, size_t row, size_t offset,
                                   size_t segment_k, nq_row_segment *segment) {
    const size_t row_start = args->weight_offset + row * args->k,
                 aligned_start = row_start - row_start % NQ_TILE + offset;
    const size_t start = NQ_MAX(aligned_start, row_start), end = NQ_MIN(aligned_start + segment_k, row_start + args->k);
    segment->row_start = row_start, segment->start = start, segment->end = end;
    if (format->code_kind == NQ_CODE_CENTROID && start < end)
        nq_convert_nuq_tables(args->weight_data + aligned_start / NQ_TILE * format->block_bytes,
                              (end - aligned_start + NQ_TILE - 1) / NQ_TILE, &segment->tables);
}

/* Multiplies a segment, extended at both ends to whole steps, by each row of x. `prefetch_distance` is in bytes. */
NQ_INLINE void nq_multiply_row_segment(const nq_format *format, const nq_matmul_args *args,
                                       const nq_row_segment *segment, size_t prefetch_distance, const char *x_tile,
                                       int tile_m, nq_f32_per_row *accumulators) {
    size_t start = segment->start;
    const size_t row_start = segment->row_start, end = segment->end;
    const nq_i16_tables *tables = &segment->tables;
    if (start >= end) return;
    const size_t itemsize = nq_get_x_itemsize(format), step_k = 2 * NQ_X_STEP_BYTES / itemsize,
                 group_bytes = nq_get_packed_size(format, NQ_TILE);
    const size_t plane_bytes = nq_get_x_plane_bytes(format, args->k), byte_offset = start / NQ_TILE * group_bytes;
    /* The tensor's last group may be truncated. Only the first `complete_group_count` can be read in place. */
    const size_t group_count = (end - 1) / NQ_TILE - start / NQ_TILE + 1,
                 complete_group_count = (args->weight_bytes - byte_offset) / group_bytes;
    const uint8_t *group_data = args->weight_data + byte_offset;
    const char *x_planes[2];
    start -= start % step_k;
    /* If the row starts at an odd index, the even weights of a step belong to the odd columns of x. */
    NQ_UNROLL
    for (size_t parity = 0; parity < 2; parity++) {
        const size_t padded_column = start + parity + 2 * NQ_X_MARGIN_BYTES / itemsize - row_start;
        x_planes[parity] = x_tile + padded_column % 2 * plane_bytes + padded_column / 2 * itemsize;
    }
    const bool is_x_permuted = NQ_CAN_PERMUTE_X && nq_has_vector_aligned_rows(format, args->k);
    const int steps_per_group = (int)(NQ_TILE / step_k);
    int skipped_steps = start % NQ_TILE / step_k, remaining_steps = (int)((end - start + step_k - 1) / step_k);
    nq_f32_per_row sums[NQ_NUQ_MAX_TILE_M];
    NQ_UNROLL
    for (int mi = 0; mi < tile_m; mi++) sums[mi] = accumulators[mi];
    for (size_t group = 0; group < group_count;) {
        if ((NQ_CAN_PERMUTE_X && !is_x_permuted) || skipped_steps || remaining_steps < steps_per_group ||
            group >= complete_group_count) {
            const int step_count = NQ_MIN(steps_per_group - skipped_steps, remaining_steps);
            uint8_t padded[NQ_TILE];
            const uint8_t *source = group_data;
            if (group >= complete_group_count)
                source = copy_zero_padded(padded, sizeof padded, group_data,
                                          args->weight_data + args->weight_bytes - group_data);
            nq_multiply_group(format, source + skipped_steps * sizeof(vb), step_count,
                              nq_get_prefetch_address(group_data, prefetch_distance), tables, group, x_planes,
                              2 * plane_bytes, is_x_permuted, tile_m, sums);
            group++, group_data += group_bytes, remaining_steps -= step_count, skipped_steps = 0;
            continue;
        }
        /* The fast path: whole groups, with a constant step count and no branch on `is_x_permuted`. */
        const size_t group_end = NQ_MIN(group + remaining_steps / steps_per_group, complete_group_count);
        remaining_steps -= (int)(group_end - group) * steps_per_group;
        NQ_NO_UNROLL
        for (; group < group_end; group++, group_data += group_bytes)
            nq_multiply_group(format, group_data, steps_per_group,
                              nq_get_prefetch_address(group_data, prefetch_distance), tables, group, x_planes,
                              2 * plane_bytes, true, tile_m, sums);
    }
    NQ_UNROLL
    for (int mi = 0; mi < tile_m; mi++) accumulators[mi] = sums[mi];
}

/* The main loop. `accumulators` is a workspace of shape [NQ_ROW_BLOCK_N][tile_m]. */
NQ_INLINE void nq_multiply_nuq_sfp(const nq_format *format, const nq_matmul_args *args, size_t n_start, int n_count,
                                   const char *x_tile, int tile_m, nq_f32_per_row *accumulators,
                                   nq_output_tile output) {
    const size_t segment_k =
        NQ_MIN(NQ_X_L1_BYTES / nq_get_x_itemsize(format) / NQ_TILE / tile_m, NQ_MAX_SEGMENT_GROUPS) * NQ_TILE;
    /* prefetch_distance is a whole number of rows, so the prefetch targets the same segment of a later row. */
    const size_t prefetch_distance =
        nq_get_packed_size(format, (NQ_PREFETCH_WEIGHTS / NQ_MIN(segment_k, args->k + 1) + 2) * args->k);
    for (int block_start = 0; block_start < n_count; block_start += NQ_ROW_BLOCK_N) {
        const int row_count = NQ_MIN(n_count - block_start, NQ_ROW_BLOCK_N);
        memset(accumulators, 0, row_count * tile_m * sizeof *accumulators);
        /* A row that starts within a group can extend into one more group. */
        for (size_t offset = 0; offset < args->k + (args->k % NQ_TILE ? NQ_TILE : 0); offset += segment_k) {
            /* Converting the tables has a long latency, so it is software-pipelined one row ahead. */
            nq_row_segment segments[2];
            for (int row = -1; row < row_count; row++) {
                if (row + 1 < row_count)
                    nq_init_row_segment(format, args, n_start + block_start + row + 1, offset, segment_k,
                                        segments + ((row + 1) & 1));
                if (row >= 0)
                    nq_multiply_row_segment(format, args, segments + (row & 1), prefetch_distance, x_tile, tile_m,
                                            accumulators + row * tile_m);
            }
        }
        for (int mi = 0; mi < tile_m; mi++) {
            const float x_scale =
                nq_get_f32(x_tile + (mi + 1) * 2 * nq_get_x_plane_bytes(format, args->k) - sizeof x_scale);
            for (int row = 0; row < row_count; row++)
                output[mi][block_start + row] =
                    vf_reduce_add(accumulators[row * tile_m + mi].vectors, NQ_I16_SUM_VECTORS * NQ_LANES) *
                    args->tensor_scale * x_scale;
        }
    }
}

/* Makes the format and tile_m compile-time constants, so that the sums stay in registers. */
#define NQ_DISPATCH_TILE_M(name, constant_tile_m)                                                                      \
    if (args->format_index == NQ_FORMAT_INDEX_##name && tile_m == constant_tile_m)                                     \
    nq_multiply_nuq_sfp(&nq_##name, &local_args, n_start, n_count, x_tile, constant_tile_m, accumulators, output)
static void dispatch_nuq_sfp_kernel(const nq_matmul_args *args, size_t n_start, int n_count, const char *x_tile,
                                    int tile_m, nq_output_tile output) {
    const nq_matmul_args local_args = *args; /* a copy that no store can alias */
    nq_f32_per_row accumulators[NQ_ROW_BLOCK_N * NQ_NUQ_MAX_TILE_M];
    NQ_DISPATCH_TILE_M(NUQ, 1);
    NQ_DISPATCH_TILE_M(NUQ, 2);
    NQ_DISPATCH_TILE_M(NUQ, 3);
    NQ_DISPATCH_TILE_M(NUQ, 4);
    NQ_DISPATCH_TILE_M(NUQ, 5);
    NQ_DISPATCH_TILE_M(NUQ, 6);
    NQ_DISPATCH_TILE_M(NUQ, 7);
    NQ_DISPATCH_TILE_M(NUQ, 8);
    NQ_DISPATCH_TILE_M(SFP, 1);
    NQ_DISPATCH_TILE_M(SFP, 2);
    NQ_DISPATCH_TILE_M(SFP, 3);
    NQ_DISPATCH_TILE_M(SFP, 4);
}

#endif
