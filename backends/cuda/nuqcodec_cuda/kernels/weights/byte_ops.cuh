// SIMD within a 32-bit register: 16-entry table lookups with prmt, and conversion of SFP bytes to float16.
#pragma once

#include "../common/base.cuh"
#include "nuqcodec/formats/format.h"

// Multiplying by these broadcasts a value to four bytes or to two 16-bit elements.
constexpr uint32_t BROADCAST_8 = 0x01010101, BROADCAST_16 = 0x00010001;

// prmt. Unlike with __byte_perm, a selector whose top bit is set replicates the selected byte's sign bit.
NQ_INLINE uint32_t permute_bytes(uint32_t a, uint32_t b, uint32_t selectors) {
    uint32_t result;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(selectors));
    return result;
}
NQ_INLINE uint32_t replicate_sign_bits(uint32_t word) { return permute_bytes(word, 0, 0xBA98); }

// Four table entries, split by the half of the table that they come from. The other word has 0 in that byte.
struct SplitLookup {
    uint32_t from_low_half, from_high_half;
};
// Looks up the four nibbles in 16-bit element `element_index` of `nibbles` in a table of 16 bytes. Entries must be
// below 128: an index into the other half makes prmt replicate a sign bit, which must give 0.
NQ_INLINE SplitLookup look_up_nibbles(const uint32_t table[4], uint32_t nibbles, int element_index) {
    uint32_t flipped;
    asm("xor.b32 %0, %1, 0x88888888;" : "=r"(flipped) : "r"(nibbles));
    return {permute_bytes(table[0], table[1], nibbles >> 16 * element_index),
            permute_bytes(table[2], table[3], flipped >> 16 * element_index)};
}

// Whether look_up_codebook can recover the signs of the levels from the half of the table that they are in.
constexpr bool is_codebook_split_by_sign(const nq_format &format) {
    for (int i = 0; i < 16; i++)
        if (i < 8 ? format.codebook[i] > 0 || format.codebook[i] == -128 : format.codebook[i] < 0) return false;
    return true;
}

// Returns four levels from the codebook of CODE_FORMAT, plus 128.
template <const nq_format &CODE_FORMAT> NQ_INLINE uint32_t look_up_codebook(uint32_t nibbles, int element_index) {
    static_assert(is_codebook_split_by_sign(CODE_FORMAT),
                  "codebook levels 0 to 7 must be in [-127, 0], and levels 8 to 15 in [0, 127]");
    constexpr nq_format format = CODE_FORMAT;
    uint32_t magnitudes[4] = {};
    UNROLLED_FOR(i, 16) magnitudes[i / 4] |= abs(format.codebook[i]) << i % 4 * 8;
    const SplitLookup entries = look_up_nibbles(magnitudes, nibbles, element_index);
    return 128 * BROADCAST_8 - entries.from_low_half + entries.from_high_half;
}

// Every SFP value times this factor is exactly representable in float16.
constexpr float SFP_F16_SCALE = 512;

// Four float16 values, as their four high bytes and their four low bytes.
struct F16Bytes {
    uint32_t high_bytes, low_bytes;
};
// Converts four SFP bytes to float16, times SFP_F16_SCALE. SFP magnitudes below 64 have two mantissa bits, and the
// others three. `e5m3` is the float16 exponent and top three mantissa bits; its bias of 8 is not added to zero.
NQ_INLINE F16Bytes convert_sfp_to_f16(uint32_t sfp_bytes) {
    const uint32_t magnitudes = sfp_bytes & 0x7F * BROADCAST_8, is_large = replicate_sign_bits(sfp_bytes << 1);
    const uint32_t exponent_bias = replicate_sign_bits(magnitudes + 0x7F * BROADCAST_8) & 8 * BROADCAST_8;
    const uint32_t e5m3 = magnitudes + (magnitudes & ~is_large | 64 * BROADCAST_8 & is_large) + exponent_bias;
    return {e5m3 >> 1 & 0x7F * BROADCAST_8 | sfp_bytes & 0x80 * BROADCAST_8, e5m3 << 7 & 0x80 * BROADCAST_8};
}
// The inverse, for one value.
NQ_INLINE int convert_f16_to_sfp(int f16_bits) {
    const int e5m3 = max((f16_bits >> 7 & 255) - 8, 0);
    return f16_bits >> 8 & 0x80 | max(e5m3 / 2, e5m3 - 64);
}

// Returns values 2 * pair_index and 2 * pair_index + 1 as f16x2.
NQ_INLINE uint32_t get_f16x2(F16Bytes values, int pair_index) {
    return permute_bytes(values.low_bytes, values.high_bytes, pair_index ? 0x7362 : 0x5140);
}

// Returns value - zero_point, for a value below 2^23. An OR and an add have more throughput than a cvt instruction.
NQ_INLINE float convert_to_float(uint32_t value, int zero_point) {
    return __uint_as_float(value | 0x4B000000) - (0x1p23f + zero_point);
}
