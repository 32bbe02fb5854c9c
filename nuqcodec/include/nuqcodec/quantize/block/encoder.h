/* The encoder of ggml's weight formats: transposes a tile (transposed_tile.h), searches for its scales and offsets
 * (scale_search.h), rounds the weights to codes, and packs the blocks. */
#ifndef NUQCODEC_QUANTIZE_BLOCK_ENCODER_H
#define NUQCODEC_QUANTIZE_BLOCK_ENCODER_H

#include "../../formats/fields.h"
#include "scale_search.h"
#ifndef __CUDACC__
#include "../../formats/constraints.h"
#endif

/* Fails the build for a format that the scale search cannot encode. The CPU build checks the formats that CUDA uses. */
NQ_INLINE void nq_check_scale_search_format(const nq_format *format) {
#ifndef __CUDACC__
    static const int8_t iq4_codebook[16] = NQ_IQ4_LEVELS(0);
    NQ_BUILD_ASSERT(format->sub_block_size == 16 || format->sub_block_size == 32,
                    "the scale search requires a sub_block_size of 16 or 32");
    NQ_BUILD_ASSERT(format->scale_type == NQ_SCALE_F16, "the scale search requires NQ_SCALE_F16");
    NQ_UNROLL
    for (int i = 0; i < 16; i++)
        NQ_BUILD_ASSERT(format->code_kind != NQ_CODE_CODEBOOK || format->codebook[i] == iq4_codebook[i],
                        "nq_round_to_level supports only IQ4's codebook");
#endif
}

/* Rounds each weight to its nearest level under `solution`. Writes the codes as stored, in the weights' original order.
 */
NQ_INLINE void nq_compute_codes(const nq_format *format, const nq_transposed_tile *tile,
                                const nq_scale_solution *solution, uint8_t *codes) {
    NQ_FOR_EACH_BATCH(format, batch) {
        const vf inverse_scale = vf_reciprocal_or_zero(solution->scale[batch]);
        const vf bias = nq_compute_bias(format, tile, batch, inverse_scale, solution->offset[batch]);
        NQ_UNROLL
        for (int first = 0; first < format->sub_block_size; first += 16) {
            vi words[4]; /* four codes per lane each */
            NQ_UNROLL
            for (int j = 0; j < 16; j++) {
                vi code;
                nq_round_to_level(
                    format, vf_fma(tile->x[batch * format->sub_block_size + first + j], inverse_scale, bias), &code);
                words[j / 4] = j % 4 ? words[j / 4] | vi_shift_left(code, 8 * (j % 4)) : code;
            }
            vi_store_columns(codes + batch * NQ_LANES * format->sub_block_size + first, format->sub_block_size, words);
        }
    }
    if (nq_get_bit_width(format->codes) == 8) /* from level indices to two's complement */
        for (int i = 0; i < nq_count_vector_tiles(format) * NQ_TILE; i += NQ_RUN)
            vb_store(codes + i, vb_add(vb_load(codes + i), vb_set(-127)));
}

/* Packs a format with sub-block scales: one block for each tile. */
NQ_INLINE void nq_pack_super_blocks(const nq_format *format, const nq_scale_solution *solution, const uint8_t *codes,
                                    uint8_t *block) {
    vi scale_codes[NQ_RUN_VECTORS];
    NQ_UNROLL
    for (int v = 0; v < NQ_RUN_VECTORS; v++) scale_codes[v] = vi_set(0);
    NQ_FOR_EACH_BATCH(format, batch) {
        scale_codes[batch] =
            vf_truncate(nq_compute_scale_code(format, solution->scale_quantizer, solution->scale[batch])) +
            format->sub_block_scales.zero_point;
        if (format->has_min)
            scale_codes[nq_count_batches(format) + batch] =
                vf_truncate(nq_compute_scale_code(format, solution->offset_quantizer, solution->offset[batch]));
    }
    uint8_t stored[NQ_RUN];
    vb_store(stored, vb_from_ints(scale_codes));
    const int tile_count = nq_count_vector_tiles(format), sub_block_count = nq_count_sub_blocks(format);
    vf scale = solution->scale_quantizer.super_scale;
    vf min = format->has_min ? -solution->offset_quantizer.super_scale : vf_set(0);
    for (int t = 0; t < tile_count; t++, block += format->block_bytes) {
        /* `stored` has the scale codes of all tiles, then their offset codes. Gather those of tile t. */
        uint8_t tile_stored[NQ_RUN];
        NQ_UNROLL
        for (int i = 0; i < nq_count_sub_block_scales(format); i += sub_block_count)
            memcpy(tile_stored + i, stored + i * tile_count + t * sub_block_count, sub_block_count);
        /* nq_put_f16 stores lane 0, so swap the halves of the vector for the second tile. */
        if (t) scale = vf_shuffle_xor(scale, sub_block_count), min = vf_shuffle_xor(min, sub_block_count);
        nq_put_sub_block_scales(format, block, tile_stored);
        nq_put_f16(block + format->scale_offset, scale);
        if (format->has_min) nq_put_f16(block + format->min_offset, min);
        nq_put_integers(block, format->codes, codes + t * NQ_TILE, NQ_TILE);
    }
}

/* Packs a format with 32 weights per block: eight blocks for each tile. */
NQ_INLINE void nq_pack_small_blocks(const nq_format *format, const nq_scale_solution *solution, const uint8_t *codes,
                                    uint8_t *block) {
    int32_t scales[8 * NQ_MAX_VECTOR_TILES], offsets[8 * NQ_MAX_VECTOR_TILES];
    NQ_FOR_EACH_BATCH(format, batch) {
        vi_store(scales + batch * NQ_LANES, vf_to_f16_bits(solution->scale[batch]));
        vi_store(offsets + batch * NQ_LANES, vf_to_f16_bits(solution->offset[batch]));
    }
    for (int b = 0; b < 8 * nq_count_vector_tiles(format); b++, block += format->block_bytes) {
        nq_put_u16(block + format->scale_offset, (uint16_t)scales[b]);
        if (format->has_min) nq_put_u16(block + format->min_offset, (uint16_t)offsets[b]);
        nq_put_integers(block, format->codes, codes + b * NQ_RUN, NQ_RUN);
    }
}

/* Encodes nq_count_vector_tiles(format) consecutive tiles, each with `count` valid weights. The other arguments are
 * those of nq_encode_tile. Returns false if any weight is not finite or is out of the format's range. */
NQ_INLINE bool nq_encode_with_scale_search(const nq_format *format, const float *weights, const float *importance,
                                           int count, nq_effort effort, uint8_t *target) {
    nq_check_scale_search_format(format);
    const nq_search_config config = nq_get_search_config(format, effort, importance != NULL);
    nq_transposed_tile tile;
    const vf sum_of_squares = nq_transpose_weights(format, weights, &tile);
    if (vi_any(~(vf_less(sum_of_squares, vf_set(INFINITY)) & nq_is_tile_in_range(format, &tile)))) return false;
    /* Two calls, so that each inlined copy is specialized for whether `importance` is NULL. */
    if (importance) nq_compute_error_weights(format, sum_of_squares / (float)count, importance, &tile);
    else nq_compute_error_weights(format, sum_of_squares / (float)count, NULL, &tile);

    nq_scale_solution solution;
    uint8_t codes[NQ_MAX_VECTOR_TILES * NQ_TILE];
    nq_search_scales(format, config, &tile, &solution);
    nq_compute_codes(format, &tile, &solution, codes);
    if (nq_has_sub_block_scales(format)) nq_pack_super_blocks(format, &solution, codes, target);
    else nq_pack_small_blocks(format, &solution, codes, target);
    return true;
}

#endif
