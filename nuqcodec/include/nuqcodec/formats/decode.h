/* Decodes whole tiles to a float32, float16 or bfloat16 array, rounding to nearest with ties to even. expand.h
 * dequantizes; this file converts to the output type and stores. The entry point is nq_decode_tiles. */
#ifndef NUQCODEC_FORMATS_DECODE_H
#define NUQCODEC_FORMATS_DECODE_H

#include "expand.h"

/* Returns whether a tile with finite scales may take the fast path of nq_round_run_to_bf16. Its values must be zero
 * or far from underflow and overflow. In NUQ and SFP they must be exact in bfloat16, so `tensor_scale` must be a power
 * of two. */
NQ_INLINE bool nq_allows_fast_rounding(const nq_format *format, const nq_tile_scales *scales, float tensor_scale) {
    if (nq_has_sfp_values(format)) return !(nq_get_u32(&tensor_scale) & 0x7FFFFF) && tensor_scale >= 0x1p-100f;
    return format->scale_type != NQ_SCALE_F32 ||
           (fabsf(scales->values[0]) >= 0x1p-100f && fabsf(scales->values[0]) <= 0x1p100f);
}

/* Rounds any float32 to bfloat16. The result is in the upper 16 bits of each lane; the lower 16 are unspecified. */
NQ_INLINE vi nq_round_any_to_bf16(vf v) {
    /* NaNs are canonicalized first, since rounding could carry out of a payload. */
    vi bits = vf_to_bits(vf_select(vf_less_equal(v, v), v, vf_set(NAN)));
    return bits + 0x7FFF + (bits >> 16 & 1);
}

/* Returns the factor to fold into the scales. It saves nq_round_run_to_bf16 a multiplication by 2^16 per vector. */
NQ_INLINE float nq_get_prescale(const nq_format *format, nq_dtype dtype) {
    return dtype == NQ_BFLOAT16 && format->scale_type == NQ_SCALE_F16 ? 0x1p16f : 1;
}

/* Removes the prescale from `values` and rounds them to bfloat16, in the upper 16 bits of each lane.
 *
 * The fast path is a Veltkamp split: with y = 2^16 x, computing y - (y - x) rounds x to eight significant bits. In a
 * tie the last bit of y is 0, so the result is even. */
NQ_INLINE void nq_round_run_to_bf16(const nq_format *format, vf values[NQ_RUN_VECTORS], bool fast_rounding) {
    const float prescale = nq_get_prescale(format, NQ_BFLOAT16);
    if (!fast_rounding) {
        NQ_FOR_EACH_RUN_VECTOR(v) values[v] = vf_from_bits(nq_round_any_to_bf16(values[v] * (1 / prescale)));
    } else if (!nq_has_sfp_values(format)) {
        vf differences[NQ_RUN_VECTORS];
        NQ_FOR_EACH_RUN_VECTOR(v) values[v] = values[v] * (0x1p16f / prescale);
        NQ_FOR_EACH_RUN_VECTOR(v) differences[v] = vf_compiler_barrier(vf_fma(values[v], vf_set(-0x1p-16f), values[v]));
        NQ_FOR_EACH_RUN_VECTOR(v) values[v] = vf_compiler_barrier(values[v] - differences[v]);
    }
}

/* Stores 32 values as `dtype`. For bfloat16, `values` must be prescaled and deinterleaved. */
NQ_INLINE void nq_store_run(const nq_format *format, vf values[NQ_RUN_VECTORS], nq_dtype dtype, bool fast_rounding,
                            void *target, bool non_temporal) {
    if (dtype == NQ_BFLOAT16) nq_round_run_to_bf16(format, values, fast_rounding);
    NQ_UNROLL
    for (int v = 0; v < NQ_RUN_VECTORS; v += 2) {
        void *address = (char *)target + v * NQ_LANES * nq_get_itemsize(dtype);
        vf a = values[v], b = values[v + 1];
        if (dtype == NQ_FLOAT32)
            vf_store_f32(address, a, non_temporal), vf_store_f32((float *)address + NQ_LANES, b, non_temporal);
        else if (dtype == NQ_FLOAT16) vf_store_f16(address, a, b, non_temporal);
        else vi_store_high_16(address, vf_to_bits(a), vf_to_bits(b), non_temporal);
    }
}

/* Decodes one NUQ block to a 16-bit `dtype`. Only the 16 centroids are scaled and rounded; weights are looked up. */
NQ_INLINE void nq_decode_nuq_by_lookup(const uint8_t *block, float tensor_scale, nq_dtype dtype, uint16_t *target,
                                       bool non_temporal) {
    vb upper, lower;
    vf centroids[NQ_RUN_VECTORS];
    uint16_t table[NQ_RUN];
    nq_convert_sfp_to_bf16(vb_broadcast_128(block), &upper, &lower);
    vb_store_u16(table, upper, lower, false);
    vf_load_bf16_run(table, dtype == NQ_BFLOAT16, centroids);
    NQ_FOR_EACH_RUN_VECTOR(v) centroids[v] = centroids[v] * tensor_scale;
    nq_store_run(&nq_NUQ, centroids, dtype, nq_allows_fast_rounding(&nq_NUQ, NULL, tensor_scale), table, false);
    vb_split_u16(table, &upper, &lower);
    NQ_UNROLL
    for (int first = 0; first < NQ_TILE; first += NQ_RUN) {
        const vb codes = nq_get_codes(&nq_NUQ, block, first);
        vb_store_u16(target + first, vb_lookup(upper, codes), vb_lookup(lower, codes), non_temporal);
    }
}

/* Dequantizes and stores the eight runs of an unpacked tile. */
NQ_INLINE void nq_decode_runs(const nq_format *format, const uint8_t *blocks, const nq_unpacked_tile *tile,
                              const nq_tile_scales *scales, float tensor_scale, nq_dtype dtype, bool fast_rounding,
                              char *target, bool non_temporal) {
    NQ_UNROLL
    for (int first = 0; first < NQ_TILE; first += NQ_RUN) {
        vf values[NQ_RUN_VECTORS];
        nq_expand_run(format, blocks, tile, scales, tensor_scale, first, dtype == NQ_BFLOAT16, values);
        nq_store_run(format, values, dtype, fast_rounding, target + first * nq_get_itemsize(dtype), non_temporal);
    }
}

/* Decodes `tile_count` (at least 1) tiles from `blocks` into tile_count * NQ_TILE elements of `dtype` at `target`.
 * `tensor_scale` applies to NUQ and SFP only. With `non_temporal`, `target` must be aligned to 16 bytes.
 *
 * The loop is software-pipelined with two buffers: each iteration unpacks the next tile and stores the current one. */
NQ_INLINE void nq_decode_tiles(const nq_format *format, const uint8_t *blocks, size_t tile_count, float tensor_scale,
                               nq_dtype dtype, char *target, bool non_temporal) {
    const int tile_bytes = NQ_TILE / format->block_size * format->block_bytes;
    const bool uses_lookup = format->code_kind == NQ_CODE_CENTROID && dtype != NQ_FLOAT32;
    nq_unpacked_tile tiles[2];
    if (!uses_lookup) nq_unpack_tile(format, blocks, tiles + tile_count % 2);
    for (; tile_count; tile_count--, blocks += tile_bytes, target += NQ_TILE * nq_get_itemsize(dtype)) {
        NQ_UNROLL
        for (int offset = 0; offset < tile_bytes; offset += 64) nq_prefetch(blocks, 1024 + offset);
        if (uses_lookup) {
            if (non_temporal) nq_decode_nuq_by_lookup(blocks, tensor_scale, dtype, (uint16_t *)target, true);
            else nq_decode_nuq_by_lookup(blocks, tensor_scale, dtype, (uint16_t *)target, false);
            continue;
        }
        const nq_unpacked_tile *tile = tiles + tile_count % 2;
        nq_tile_scales scales;
        const bool is_finite = nq_read_scales(format, blocks, tile, nq_get_prescale(format, dtype), &scales);
        if (tile_count > 1) nq_unpack_tile(format, blocks + tile_bytes, tiles + (tile_count - 1) % 2);
        if (dtype == NQ_BFLOAT16 &&
            __builtin_expect(!is_finite || !nq_allows_fast_rounding(format, &scales, tensor_scale), 0))
            nq_decode_runs(format, blocks, tile, &scales, tensor_scale, dtype, false, target, false);
        else if (non_temporal) nq_decode_runs(format, blocks, tile, &scales, tensor_scale, dtype, true, target, true);
        else nq_decode_runs(format, blocks, tile, &scales, tensor_scale, dtype, true, target, false);
    }
    if (non_temporal) nq_fence_stores();
}

#endif
