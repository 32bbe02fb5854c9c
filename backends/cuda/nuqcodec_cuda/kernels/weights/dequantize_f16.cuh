// Dequantizes a packed fragment (see layout.cuh) to float16 A fragments for mma.sync and wgmma, in two instructions
// for most pairs of weights.
//
// The bits of an integer below 2048, read as float16, equal that integer times 2^-24. So a masked pair of codes needs
// no conversion, only an fma by a scale near float16's maximum. Multiplying a row's scales twice by its sqrt_row_scale
// scales them to that range; the square may overflow float16. The fragments thus hold
// weight * sqrt_row_scale^2 * 2^-24, and the epilogue multiplies by get_row_output_scale to undo that.
#pragma once

#include "unpack.cuh"

#define DEFINE_F16X2_OPERATION(name, instruction)                                                                      \
    NQ_INLINE uint32_t name(uint32_t a, uint32_t b) {                                                                  \
        asm(instruction " %0, %0, %1;" : "+r"(a) : "r"(b));                                                            \
        return a;                                                                                                      \
    }
DEFINE_F16X2_OPERATION(mul_f16x2, "mul.rn.f16x2")
DEFINE_F16X2_OPERATION(sub_f16x2, "sub.rn.f16x2")

NQ_INLINE uint32_t fma_f16x2(uint32_t a, uint32_t b, uint32_t c) {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
}

// Copies one element of an f16x2 to both. In this form it folds into an operand swizzle of the next instruction.
NQ_INLINE uint32_t broadcast_f16(uint32_t pair, int element_index) {
    if (element_index) asm("{.reg .f16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {high, high};}" : "+r"(pair));
    else asm("{.reg .f16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {low, low};}" : "+r"(pair));
    return pair;
}

constexpr uint32_t make_f16_power_of_two(int exponent) { return (15 + exponent) << 10; }
// An integer n below 1024, ORed into F16_1024, gives the float16 value 1024 + n.
constexpr uint32_t F16_1024 = make_f16_power_of_two(10), F16_SIGN = 0x8000;

// The f16x2 operands of the fma that dequantizes a pair of levels.
struct F16ScaleOffset {
    uint32_t scale, offset;
};
// An offset needs the factor 2^-24 that the levels have. It comes from reading the zero point or the sub-block minimum
// as float16 bits too or, in Q4_1 and Q5_1, from multiplying twice by 2^-12.
NQ_INLINE F16ScaleOffset get_f16_scale_offset(const PackedFragment &fragment, int row, uint32_t sqrt_row_scales) {
    const uint32_t scale_word = fragment.get_scale_word(row), sqrt_row_scale = broadcast_f16(sqrt_row_scales, row);
    if constexpr (!HAS_MIN) {
        uint32_t scale =
            broadcast_f16(mul_f16x2(mul_f16x2(HAS_SUB_SCALES ? fragment.get_header()[0] : scale_word, sqrt_row_scales),
                                    sqrt_row_scales),
                          row);
        if (HAS_SUB_SCALES) {
            const uint32_t biased =
                permute_bytes(scale_word, F16_1024, (SUB_BLOCKS_PER_RUN == 2 ? 0x5250 : 0x5050) + 0x0101 * row);
            scale = mul_f16x2(scale, sub_f16x2(biased, (F16_1024 + SUB_SCALE_ZERO) * BROADCAST_16));
        }
        return {scale, mul_f16x2(scale, (F16_SIGN | CODE_ZERO) * BROADCAST_16)};
    } else if constexpr (!HAS_SUB_SCALES) {
        const uint32_t factors = mul_f16x2(sqrt_row_scale, make_f16_power_of_two(0) | make_f16_power_of_two(-12) << 16);
        const uint32_t scale_and_offset = mul_f16x2(mul_f16x2(scale_word, factors), factors);
        return {broadcast_f16(scale_and_offset, 0), broadcast_f16(scale_and_offset, 1)};
    } else {
        const uint32_t super_scales =
            mul_f16x2(mul_f16x2(fragment.get_header()[row], sqrt_row_scale), sqrt_row_scale); // d, dmin
        if (SUB_BLOCKS_PER_RUN == 1) {
            const uint32_t biased = permute_bytes(scale_word, F16_1024 | F16_SIGN << 16, 0x7250 + 0x0101 * row);
            const uint32_t scale_and_offset = mul_f16x2(super_scales, sub_f16x2(biased, F16_1024));
            return {broadcast_f16(scale_and_offset, 0), broadcast_f16(scale_and_offset, 1)};
        }
        const uint32_t scales = scale_word >> 8 * row & 15 * BROADCAST_16 | F16_1024 * BROADCAST_16;
        const uint32_t minimums = scale_word >> (8 * row + 4) & 15 * BROADCAST_16 | F16_SIGN * BROADCAST_16;
        return {mul_f16x2(broadcast_f16(super_scales, 0), sub_f16x2(scales, F16_1024 * BROADCAST_16)),
                mul_f16x2(broadcast_f16(super_scales, 1), minimums)};
    }
}

// One lane's A operands for the eight k16 MMA steps of a K tile. Step j covers pairs 2j and 2j + 1 of every run.
struct AFragments {
    uint32_t registers[8][4];
};
NQ_INLINE AFragments dequantize_to_f16(const PackedFragment &fragment, uint32_t sqrt_row_scales) {
    AFragments a;
    UNROLLED_FOR(row, 2)
        UNROLLED_FOR(p, 16) {
            uint32_t &result = a.registers[p / 2][p % 2 * 2 + row];
            if constexpr (HAS_SFP_VALUES) {
                result = dequantize_sfp_pair(fragment, row, p);
            } else {
                const F16ScaleOffset scales = get_f16_scale_offset(fragment, row, sqrt_row_scales);
                const IntegerPair pair = get_level_pair(fragment.get_codes(row), p);
                const uint32_t scale = pair.shift
                                           ? mul_f16x2(scales.scale, make_f16_power_of_two(-pair.shift) * BROADCAST_16)
                                           : scales.scale;
                result = fma_f16x2(pair.word, scale, scales.offset);
            }
        }
    return a;
}

// Returns the factor that undoes the scaling of a row's float16 weights.
NQ_INLINE float get_row_output_scale(uint32_t sqrt_row_scales, int row) {
    if (HAS_SFP_VALUES) return 1 / SFP_F16_SCALE;
    const int exponent = int(sqrt_row_scales >> (16 * row + 10) & 31) - 15;
    return __int_as_float((127 + 24 - 2 * exponent) << 23);
}
