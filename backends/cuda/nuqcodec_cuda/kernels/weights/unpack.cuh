// Unpacks one row of a packed fragment (see layout.cuh) to codes, float32 weights or int8 levels, without rounding.
//
// A weight is scale * level + offset. Its level is its code minus CODE_ZERO or the code's entry in the codebook.
// Pair p is weights p and p + 16 of the fragment's run.
#pragma once

#include "layout.cuh"

// Two unsigned integers, one in each 16-bit element of `word`, both shifted left by `shift`.
struct IntegerPair {
    uint32_t word;
    int shift;
};

// Returns the codes of pair p, still shifted left within 11 bits, so that adjacent pairs share one shift instruction.
NQ_INLINE IntegerPair get_code_pair(const uint32_t *words, int p) {
    constexpr uint32_t CODE_MASK = (1 << CODE_BITS) - 1;
    if (CODE_BITS == 8) return {permute_bytes(words[p / 2], 0, p % 2 ? 0x4342 : 0x4140)};
    if (HAS_SEQUENTIAL_PAIRS) {
        const uint32_t byte = words[p / 4] >> p % 4 * 8;
        return {byte & 15 | (byte & 0xF0) << 12};
    }
    const int index = p * CODE_BITS / 16, bit = p * CODE_BITS % 16;
    if (bit + CODE_BITS > 16) { // the pair continues in the next word
        const uint32_t low_mask = (1 << (16 - bit)) - 1;
        return {words[index] >> bit & low_mask * BROADCAST_16 |
                words[index + 1] << (16 - bit) & (CODE_MASK - low_mask) * BROADCAST_16};
    }
    constexpr int PAIRS_PER_SHIFT = CODE_BITS == 2 ? 4 : 11 / CODE_BITS;
    const int shift = bit / CODE_BITS % PAIRS_PER_SHIFT * CODE_BITS;
    return {words[index] >> (bit - shift) & (CODE_MASK << shift) * BROADCAST_16, shift};
}

// The inverse of get_code_pair. `words` must start zeroed.
NQ_INLINE void set_code_pair(uint32_t *words, int p, uint32_t low_code, uint32_t high_code) {
    if (HAS_SEQUENTIAL_PAIRS) {
        words[p * CODE_BITS / 16] |= (low_code | high_code << CODE_BITS) << p * CODE_BITS % 16 * 2;
        return;
    }
    const int index = p * CODE_BITS / 16, bit = p * CODE_BITS % 16;
    words[index] |= permute_bytes(low_code << bit, high_code << bit, 0x5410);
    if (bit + CODE_BITS > 16) words[index + 1] |= permute_bytes(low_code << bit, high_code << bit, 0x7632);
}

// Returns the levels of pair p, plus CODE_ZERO.
NQ_INLINE IntegerPair get_level_pair(const uint32_t *words, int p) {
    if (!HAS_CODEBOOK) return get_code_pair(words, p);
    return {permute_bytes(look_up_codebook<FORMAT>(words[p / 4], p / 2 % 2), 0, p % 2 ? 0x4342 : 0x4140)};
}

// Returns pair p of NUQ or SFP weights as f16x2, times SFP_F16_SCALE.
NQ_INLINE uint32_t dequantize_sfp_pair(const PackedFragment &fragment, int row, int p) {
    if constexpr (HAS_CENTROIDS) {
        // look_up_nibbles needs entries below 128, so the values are looked up shifted right by one bit.
        const uint32_t *high_table = fragment.get_header() + 5 * row, nibbles = fragment.get_codes(row)[p / 4];
        uint32_t low_table[4];
        UNROLLED_FOR(i, 4)
            low_table[i] = (i < 3 ? high_table[4] << (5 - 2 * i) : high_table[4] >> 1) & 0x60 * BROADCAST_8;
        const SplitLookup high_bits = look_up_nibbles(high_table, nibbles, p / 2 % 2),
                          low_bits = look_up_nibbles(low_table, nibbles, p / 2 % 2);
        return 2 * get_f16x2({high_bits.from_low_half + high_bits.from_high_half,
                              2 * (low_bits.from_low_half + low_bits.from_high_half)},
                             p % 2);
    } else {
        return get_f16x2(convert_sfp_to_f16(fragment.get_codes(row)[p / 2]), p % 2);
    }
}

// Returns the block's float16 scale (d) in the low 16 bits and, in affine formats, its offset or dmin in the high 16.
// Q8_K's float32 scale fills the word.
NQ_INLINE uint32_t get_block_scales(const PackedFragment &fragment, int row) {
    const uint32_t word = HAS_SUB_SCALES ? fragment.get_header()[HAS_MIN * row] : fragment.get_scale_word(row);
    return HAS_MIN || HAS_F32_SCALE ? word : word >> 16 * row;
}

// `sub_block` counts within the run. `is_min` is 0 for its scale, and 1 for its minimum.
NQ_INLINE int get_sub_scale_shift(int row, int sub_block, int is_min) {
    return 8 * row + (SUB_BLOCKS_PER_RUN == 2 ? 16 * sub_block + 4 * is_min : 16 * is_min);
}
NQ_INLINE uint32_t get_sub_scale(const PackedFragment &fragment, int row, int sub_block, int is_min) {
    return fragment.get_scale_word(row) >> get_sub_scale_shift(row, sub_block, is_min) &
           (SUB_BLOCKS_PER_RUN == 2 && HAS_MIN ? 15 : 255);
}

struct ScaleOffset {
    float scale, offset;
};
// `sub_block` is ignored where a run has only one.
NQ_INLINE ScaleOffset get_scale_offset(const PackedFragment &fragment, int row, int sub_block) {
    const uint32_t word = get_block_scales(fragment, row);
    const float scale = HAS_F32_SCALE ? __uint_as_float(word) : vf_set_f16(word);
    const float offset = HAS_MIN ? vf_set_f16(word >> 16) : 0;
    if (!HAS_SUB_SCALES) return {scale, offset};
    return {scale * convert_to_float(get_sub_scale(fragment, row, sub_block, 0), SUB_SCALE_ZERO),
            HAS_MIN ? -offset * convert_to_float(get_sub_scale(fragment, row, sub_block, 1), 0) : 0};
}

// Returns weight i of the run, bit for bit as the CPU decodes it. For NUQ and SFP, the tensor's scale is not applied.
NQ_INLINE float dequantize_weight(const PackedFragment &fragment, int row, int i) {
    const int element_index = i / 16;
    if (HAS_SFP_VALUES)
        return vf_set_f16(dequantize_sfp_pair(fragment, row, i % 16) >> 16 * element_index) * (1 / SFP_F16_SCALE);
    const IntegerPair pair = get_level_pair(fragment.get_codes(row), i % 16);
    const ScaleOffset scales = get_scale_offset(fragment, row, element_index);
    // As in convert_to_float, with an exponent that also undoes the pair's shift.
    const float biased =
        __uint_as_float(permute_bytes(pair.word, 0x4B000000 - (pair.shift << 23), element_index ? 0x7632 : 0x7610));
    const float level = biased - (0x1p23f / (1 << pair.shift) + CODE_ZERO);
    return HAS_MIN ? fmaf(scales.scale, level, scales.offset) : scales.scale * level;
}

// Returns levels 4 * quad to 4 * quad + 3 of the run, as four int8.
NQ_INLINE uint32_t unpack_int8_levels(const PackedFragment &fragment, int row, int quad) {
    uint32_t merged_pairs[2] = {};
    UNROLLED_FOR(i, 4) {
        const IntegerPair pair = get_level_pair(fragment.get_codes(row), quad % 4 * 4 + i);
        merged_pairs[i / 2] += pair.word >> pair.shift << i % 2 * 8;
    }
    const uint32_t levels = permute_bytes(merged_pairs[0], merged_pairs[1], quad < 4 ? 0x5410 : 0x7632);
    return CODE_ZERO ? levels + (128 - CODE_ZERO) * BROADCAST_8 ^ 0x80 * BROADCAST_8 : levels;
}
