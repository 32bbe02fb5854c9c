/* The inner loop of GPTQ: requantizes one column block of an (N, K) weight matrix a column at a time, so that each
 * column compensates for the errors of those before it. The operands are described in gptq_column_block.h.
 *
 * GPTQ minimizes e H e^T for each row's error e, where H = X^T X is the (K, K) Hessian of the layer's inputs X. With
 * the columns in quantization order, factor H = R R^T with R upper triangular. For step j = 0, 1, ...:
 *
 *   quantized[j] = nearest(target[j] + sum over i < j of coefficient[j][i] * error[i])
 *   error[j]     = target[j] - quantized[j]
 *
 * where coefficient[j][i] = R[i][j] / R[j][j]. This is the LDL form of the update. It measures errors against the
 * unmodified targets and needs no inverse of H, and is equivalent to the GPTQ paper's form.
 *
 * The caller factors H, adds the compensation for earlier column blocks to the targets with one matrix multiplication,
 * and encodes the block with encode.h. This kernel keeps the scales, offsets and centroids of that encoding, and
 * replaces only the codes.
 *
 * Rows are independent, so each lane holds one row. The CUDA backend has a loop of its own, and shares
 * nq_read_row_quantizer, nq_quantize_column and nq_replace_codes. */
#ifndef NUQCODEC_QUANTIZE_GPTQ_H
#define NUQCODEC_QUANTIZE_GPTQ_H

#include "../formats/expand.h"
#include "gptq_column_block.h"
#include "levels.h"

static_assert(NQ_LANES <= 8, "GPTQ requires NQ_LANES <= 8: nq_read_scales stores eight scales as whole vectors");

/* The quantization parameters of up to NQ_RUN rows within one column block, transposed so that rows are contiguous. */
typedef struct {
    /* [parameter][row]. In ggml's formats the parameters are the scales of all sub-blocks, then their offsets. In NUQ
     * they are the 16 centroids of each of the two groups that the row can overlap. SFP has none. */
    float parameters[NQ_RUN][NQ_RUN];
    float second_group_start[NQ_RUN]; /* NUQ: each row's first column in its second group */
} nq_row_quantizers;

/* Reads the parameters for weights [first_index, first_index + column_count) of `packed` into entry `row` of
 * `quantizers`. */
NQ_INLINE void nq_read_row_quantizer(const nq_format *format, const uint8_t *packed, size_t first_index,
                                     int column_count, int row, nq_row_quantizers *quantizers) {
    if (format->code_kind == NQ_CODE_SFP) return;
    if (format->code_kind == NQ_CODE_CENTROID) {
        for (int i = 0; i < NQ_RUN; i++) {
            const uint8_t byte =
                packed[(i < 16 ? first_index : first_index + column_count - 1) / NQ_TILE * format->block_bytes +
                       i % 16];
            const float magnitude = vf_extract_first(nq_decode_sfp_magnitude(vi_set(byte & 127)));
            quantizers->parameters[i][row] = byte & 128 ? -magnitude : magnitude;
        }
        quantizers->second_group_start[row] = (float)(NQ_TILE - first_index % NQ_TILE);
        return;
    }
    uint8_t blocks[NQ_MAX_TILE_BYTES] = {0}; /* padded to a whole tile */
    nq_unpacked_tile tile;
    nq_tile_scales scales = {0};
    memcpy(blocks, packed + nq_get_packed_size(format, first_index), nq_get_packed_size(format, column_count));
    nq_unpack_tile(format, blocks, &tile);
    nq_read_scales(format, blocks, &tile, 1, &scales);
    /* nq_read_scales divides scales, but not offsets, by 2^24. */
    for (int i = 0; i < NQ_RUN; i++)
        quantizers->parameters[i][row] = scales.values[i] * (i < NQ_TILE / format->sub_block_size ? 0x1p24f : 1);
}

/* Rounds `value` to the nearest value that `column` can represent, with row first_row + l in lane l. Returns the
 * dequantized value, and sets `code` to its code as stored. */
NQ_INLINE vf nq_quantize_column(const nq_format *format, const nq_row_quantizers *quantizers, int column, int first_row,
                                vf value, vi *code) {
    if (format->code_kind == NQ_CODE_SFP) {
        *code = nq_encode_sfp(value);
        return nq_round_to_sfp(value);
    }
    if (format->code_kind == NQ_CODE_CENTROID) {
        const vi in_first_group = vf_less(vf_set((float)column), vf_load(quantizers->second_group_start + first_row));
        vf nearest = vf_set(INFINITY), nearest_index = vf_set(0);
        /* Descending, so that the unused centroids, which have the lowest indices, are not selected in a tie. */
        NQ_NO_UNROLL
        for (int k = 15; k >= 0; k--) {
            const vf centroid = vf_select(in_first_group, vf_load(quantizers->parameters[k] + first_row),
                                          vf_load(quantizers->parameters[16 + k] + first_row));
            const vi is_nearer = vf_less(vf_abs(centroid - value), vf_abs(nearest - value));
            nearest = vf_select(is_nearer, centroid, nearest);
            nearest_index = vf_select(is_nearer, vf_set((float)k), nearest_index);
        }
        *code = vf_truncate(nearest_index);
        return nearest;
    }
    const int sub_block = column / format->sub_block_size;
    const vf scale = vf_load(quantizers->parameters[sub_block] + first_row);
    const vf zero_level = vf_set(nq_get_zero_level(format));
    const vf offset = format->has_min
                          ? vf_load(quantizers->parameters[NQ_TILE / format->sub_block_size + sub_block] + first_row)
                          : vf_set(0);
    const vf level = nq_round_to_level(format, vf_fma(value - offset, vf_reciprocal_or_zero(scale), zero_level), code);
    if (nq_get_bit_width(format->codes) == 8) *code = *code - 127;
    return vf_fma(scale, level - zero_level, offset);
}

/* Overwrites the codes of weights [first_index, first_index + count) of `packed` with codes[count]. In NUQ this reads
 * and rewrites whole bytes, so ranges that share a byte must not be written concurrently. */
NQ_INLINE void nq_replace_codes(const nq_format *format, const uint8_t *codes, size_t first_index, int count,
                                uint8_t *packed) {
    if (format->code_kind == NQ_CODE_SFP) {
        memcpy(packed + first_index, codes, count);
    } else if (format->code_kind == NQ_CODE_CENTROID) {
        for (size_t i = first_index; i < first_index + count; i++) {
            uint8_t *byte = packed + i / NQ_TILE * format->block_bytes + format->codes.low.offset + i % NQ_TILE / 2;
            *byte =
                (uint8_t)(i % 2 ? (*byte & 15) | codes[i - first_index] << 4 : (*byte & 240) | codes[i - first_index]);
        }
    } else {
        NQ_NO_UNROLL
        for (int i = 0; i < count; i += format->block_size)
            nq_put_integers(packed + nq_get_packed_size(format, first_index + i), format->codes, codes + i,
                            format->block_size);
    }
}

/* Runs GPTQ on up to NQ_RUN rows of `block`, starting at `first_row`. Updates block->packed and block->values. */
NQ_INLINE void nq_run_gptq(const nq_format *format, const nq_column_block *block, size_t first_row) {
    const int row_count = (int)NQ_MIN(block->row_count - first_row, NQ_RUN), column_count = block->column_count;
    float *values = block->values + first_row * column_count;
    float errors[NQ_TILE][NQ_RUN] NQ_ALIGNED; /* [step][row]; holds the target until that step has run */
    uint8_t codes[NQ_TILE][NQ_RUN];           /* [step][row] */

    /* Load the quantizers, and transpose the targets into step order. */
    nq_row_quantizers quantizers = {0};
    NQ_NO_UNROLL
    for (int row = 0; row < row_count; row++)
        nq_read_row_quantizer(format, block->packed, block->first_index + (first_row + row) * block->row_stride,
                              column_count, row, &quantizers);
    for (int step = 0; step < column_count; step++)
        for (int row = 0; row < NQ_RUN; row++)
            errors[step][row] = row < row_count ? values[row * column_count + block->column_order[step]] : 0;

    NQ_NO_UNROLL
    for (int step = 0; step < column_count; step++) {
        const float *coefficients = block->error_coefficients + step * column_count;
        vf compensation[NQ_RUN_VECTORS] = {0};
        vi column_codes[NQ_RUN_VECTORS];
        for (int earlier = 0; earlier < step; earlier++) {
            const vf coefficient = vf_set(coefficients[earlier]);
            NQ_FOR_EACH_RUN_VECTOR(v)
                compensation[v] = vf_fma(coefficient, vf_load(errors[earlier] + v * NQ_LANES), compensation[v]);
        }
        for (int v = 0; v < NQ_RUN_VECTORS; v++) {
            const vf target = vf_load(errors[step] + v * NQ_LANES);
            const vf quantized = nq_quantize_column(format, &quantizers, block->column_order[step], v * NQ_LANES,
                                                    target + compensation[v], column_codes + v);
            vf_store(errors[step] + v * NQ_LANES, target - quantized);
        }
        vb_store(codes[step], vb_from_ints(column_codes));
    }

    /* Transpose the codes and errors back into column order. */
    NQ_NO_UNROLL
    for (int row = 0; row < row_count; row++) {
        uint8_t row_codes[NQ_TILE] = {0};
        for (int step = 0; step < column_count; step++) {
            row_codes[block->column_order[step]] = codes[step][row];
            values[row * column_count + block->column_order[step]] = errors[step][row];
        }
        nq_replace_codes(format, row_codes, block->first_index + (first_row + row) * block->row_stride, column_count,
                         block->packed);
    }
}

#endif
