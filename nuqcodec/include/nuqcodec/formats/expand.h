/* Dequantizes one tile to float32 vectors. The values are bit-identical to ggml's and gemma.cpp's: every product is
 * exact in float32, so only the final addition rounds.
 *
 * The dependency chain from packed bits to a result is too long for out-of-order execution to overlap well, so it is
 * split into three stages that communicate through memory:
 *
 *   1. nq_unpack_tile   extracts the tile's bit fields into bytes;
 *   2. nq_read_scales   computes each sub-block's float32 scale and offset;
 *   3. nq_expand_run    dequantizes 32 weights, issuing each operation for all vectors before the next operation.
 *
 * In all three, `blocks` points to the packed bytes of a whole tile. */
#ifndef NUQCODEC_FORMATS_EXPAND_H
#define NUQCODEC_FORMATS_EXPAND_H

#include "fields.h"
#include "sfp.h"

#define NQ_FOR_EACH_RUN_VECTOR(v)                                                                                      \
    NQ_UNROLL                                                                                                          \
    for (int v = 0; v < NQ_RUN_VECTORS; v++)

typedef struct {
    union {
        uint8_t levels[NQ_TILE];       /* int8 values that the scales multiply; unused if the codes are 8-bit already */
        uint16_t bf16_values[NQ_TILE]; /* NUQ and SFP */
    } NQ_ALIGNED;
    union {
        uint8_t scale_codes[NQ_RUN]; /* formats with sub-block scales: int8 scales, then mins */
        uint16_t f16_scales[16];     /* formats with 32 weights per block: eight scales, then eight offsets */
    };
} nq_unpacked_tile;

/* The scales of all sub-blocks, then their offsets. Unless the format has a float32 scale, each scale is divided by
 * 2^24, which cancels the factor of 2^24 from vi_load_high_bytes. */
typedef struct {
    float values[NQ_RUN];
} nq_tile_scales;

/* Returns the block that holds weight `weight_index`. */
NQ_INLINE const uint8_t *nq_locate_block(const nq_format *format, const uint8_t *blocks, int weight_index) {
    return blocks + weight_index / format->block_size * format->block_bytes;
}

/* Stage 1: fills `tile` from `blocks`. */
NQ_INLINE void nq_unpack_tile(const nq_format *format, const uint8_t *blocks, nq_unpacked_tile *tile) {
    vb upper = vb_broadcast_128((const uint8_t *)format->codebook), lower = upper;
    if (format->code_kind == NQ_CODE_CENTROID) nq_convert_sfp_to_bf16(vb_broadcast_128(blocks), &upper, &lower);
    NQ_UNROLL
    for (int first = 0; first < NQ_TILE; first += NQ_RUN) {
        const uint8_t *block = nq_locate_block(format, blocks, first);
        const vb codes = nq_get_codes(format, block, first % format->block_size);
        if (format->code_kind == NQ_CODE_SFP) {
            nq_convert_sfp_to_bf16(codes, &upper, &lower);
            vb_store_u16(tile->bf16_values + first, upper, lower, false);
        } else if (format->code_kind == NQ_CODE_CENTROID) {
            vb_store_u16(tile->bf16_values + first, vb_lookup(upper, codes), vb_lookup(lower, codes), false);
        } else if (format->code_kind == NQ_CODE_CODEBOOK) {
            vb_store(tile->levels + first, vb_lookup(upper, codes));
        } else if (nq_get_bit_width(format->codes) < 8) {
            vb_store(tile->levels + first, vb_add(codes, vb_set(-format->codes.zero_point)));
        }
        if (format->block_size == NQ_RUN && format->scale_type == NQ_SCALE_F16) {
            /* volatile forces scalar stores, which are faster than inserting the values into a vector. */
            volatile uint16_t *f16_scales = tile->f16_scales + first / NQ_RUN;
            f16_scales[0] = nq_get_u16(block + format->scale_offset);
            if (format->has_min) f16_scales[8] = nq_get_u16(block + format->min_offset);
        }
    }
    if (nq_has_sub_block_scales(format))
        vb_store(tile->scale_codes,
                 vb_add(nq_get_sub_block_scales(format, blocks), vb_set(-format->sub_block_scales.zero_point)));
    NQ_KEEP_IN_MEMORY(*tile);
}

/* Stage 2: fills `scales`, multiplied by `prescale`, a power of two. Returns whether all of them are finite.
 * A float32 scale is copied unchanged and unchecked. NUQ and SFP have no scales. */
NQ_INLINE bool nq_read_scales(const nq_format *format, const uint8_t *blocks, const nq_unpacked_tile *tile,
                              float prescale, nq_tile_scales *scales) {
    if (format->scale_type == NQ_SCALE_F32) scales->values[0] = nq_get_f32(blocks + format->scale_offset);
    if (format->scale_type != NQ_SCALE_F16) return true;
    const int scale_count = NQ_TILE / format->sub_block_size;
    const int value_count = format->has_min ? 2 * scale_count : scale_count;
    vi shifted_codes[NQ_RUN_VECTORS], absmax_bits = vi_set(0);
    if (nq_has_sub_block_scales(format)) vi_load_high_bytes(tile->scale_codes, false, shifted_codes);
    NQ_UNROLL
    for (int i = 0; i < value_count; i += NQ_LANES) {
        const uint8_t *super_scale = blocks + (i < scale_count ? format->scale_offset : format->min_offset);
        const vf v = nq_has_sub_block_scales(format)
                         ? vf_set_f16(nq_get_u16(super_scale)) * (prescale * (i < scale_count ? 0x1p-48f : -0x1p-24f)) *
                               vf_from_int(shifted_codes[i / NQ_LANES])
                         : vf_load_f16(tile->f16_scales + i) * (prescale * (i < scale_count ? 0x1p-24f : 1));
        vf_store(scales->values + i, v);
        absmax_bits = vi_max(absmax_bits, vf_abs_bits(v));
    }
    NQ_KEEP_IN_MEMORY(*scales);
    return !vi_any((0x7F7FFFFF - absmax_bits) >> 31);
}

/* Stage 3: dequantizes weights [first, first + 32) of the tile into `values`. `first` is a multiple of NQ_RUN.
 * `tensor_scale` applies to NUQ and SFP only. `deinterleave` selects the lane order, as in vi_load_high_bytes. */
NQ_INLINE void nq_expand_run(const nq_format *format, const uint8_t *blocks, const nq_unpacked_tile *tile,
                             const nq_tile_scales *scales, float tensor_scale, int first, bool deinterleave,
                             vf values[NQ_RUN_VECTORS]) {
    if (nq_has_sfp_values(format)) {
        vf_load_bf16_run(tile->bf16_values + first, deinterleave, values);
        NQ_FOR_EACH_RUN_VECTOR(v) values[v] = vf_compiler_barrier(values[v] * tensor_scale);
        return;
    }
    const uint8_t *int8_codes =
        nq_locate_block(format, blocks, first) + format->codes.low.offset + first % format->block_size;
    vi shifted[NQ_RUN_VECTORS];
    vi_load_high_bytes(nq_get_bit_width(format->codes) == 8 ? int8_codes : tile->levels + first, deinterleave, shifted);
    NQ_FOR_EACH_RUN_VECTOR(v)
        values[v] =
            vf_compiler_barrier(vf_from_bits(format->scale_type == NQ_SCALE_F32 ? shifted[v] >> 24 : shifted[v]));
    NQ_FOR_EACH_RUN_VECTOR(v) values[v] = vf_compiler_barrier(vf_from_int(vf_to_bits(values[v])));
    NQ_FOR_EACH_RUN_VECTOR(v) {
        const float *scale = scales->values + (first + v * NQ_LANES) / format->sub_block_size;
        values[v] = vf_compiler_barrier(
            format->has_min ? vf_fma(vf_set(*scale), values[v], vf_set(scale[NQ_TILE / format->sub_block_size]))
                            : *scale * values[v]);
    }
}

#endif
