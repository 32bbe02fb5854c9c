// Reads packed blocks as ggml and gemma.cpp store them, through the format descriptor (nq_format).
//
// Macros: STORED_FORMAT.
#pragma once

#include "../common/base.cuh"
#include "nuqcodec/formats/fields.h"
#include "nuqcodec/formats/sfp.h"

constexpr nq_format STORED = STORED_FORMAT;

// Returns the block that contains a weight. The host aligns `packed` to 16 bytes.
NQ_INLINE const uint8_t *get_block(const uint8_t *packed, size_t weight_index) {
    constexpr int ALIGNMENT = NQ_MIN(STORED.block_bytes & -STORED.block_bytes, 16);
    return (const uint8_t *)__builtin_assume_aligned(packed + weight_index / STORED.block_size * STORED.block_bytes,
                                                     ALIGNMENT);
}

NQ_INLINE int get_field(const uint8_t *block, nq_plane plane, unsigned index) {
    return block[nq_get_field_offset(plane, index)] >> nq_get_field_shift(plane, index) & ((1 << plane.bits) - 1);
}

NQ_INLINE int get_integer(const uint8_t *block, nq_integer_layout integers, unsigned index) {
    const int low_bits = get_field(block, integers.low, index);
    return integers.high.bits ? low_bits | get_field(block, integers.high, index) << integers.low.bits : low_bits;
}

// Returns a sub-block's scale or, if `is_min` is 1, its minimum, as stored: plus its zero point, or in
// two's complement.
NQ_INLINE int get_stored_sub_scale(const uint8_t *block, unsigned sub_block, int is_min) {
    if (STORED.sub_block_scales.low.bits == 6)
        return nq_get_six_bit_fields(block + STORED.sub_block_scales.low.offset, is_min) >> sub_block % 8 * 8 & 63;
    return get_integer(block, STORED.sub_block_scales, is_min * STORED.block_size / STORED.sub_block_size + sub_block);
}

// Returns codes 8 * octet to 8 * octet + 7 of a block, one per byte.
NQ_INLINE uint64_t get_8_codes(const uint8_t *block, unsigned octet) {
    auto load_fields = [&](nq_plane plane) {
        if (plane.interleave_stride < 8) return nq_get_8_fields(block, plane, 8 * octet);
        // The compiler cannot infer the alignment of this offset, and would load single bytes.
        constexpr int OFFSET_BITS = STORED.block_bytes | STORED.codes.low.offset | STORED.codes.high.offset | 8;
        const void *source =
            __builtin_assume_aligned(block + nq_get_field_offset(plane, 8 * octet), OFFSET_BITS & -OFFSET_BITS);
        return nq_get_u64(source) >> nq_get_field_shift(plane, 8 * octet) & nq_make_byte_mask(plane.bits);
    };
    const uint64_t low_bits = load_fields(STORED.codes.low);
    return STORED.codes.high.bits ? low_bits | load_fields(STORED.codes.high) << STORED.codes.low.bits : low_bits;
}

// Maps a NUQ or SFP code to its SFP byte.
NQ_INLINE int get_sfp_byte(const uint8_t *block, int code) {
    return STORED.code_kind == NQ_CODE_CENTROID ? block[code] : code;
}
