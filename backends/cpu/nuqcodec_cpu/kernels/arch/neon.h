/* The matmul's SIMD operations for NEON. portable.h defines their semantics. The int8 dot product uses SDOT if
 * NQ_HAS_SDOT is defined, and otherwise widening multiply-adds into int16. */
#ifndef NUQCODEC_CPU_ARCH_H
#define NUQCODEC_CPU_ARCH_H

#include "nuqcodec/simd/neon.h"
#include "common.h"

typedef struct {
    int8x16_t vectors[2];
} nq_dot_codes;
NQ_INLINE nq_dot_codes nq_prepare_dot_codes(vb codes, nq_code_type code_type) {
    codes = vb_add(codes, vb_set(-code_type.zero_point));
    return (nq_dot_codes){{(int8x16_t)codes.first, (int8x16_t)codes.second}};
}

typedef nq_i32_per_row nq_dot_scale;
NQ_INLINE nq_dot_scale nq_prepare_dot_scale(vb source, int index) { return nq_extract_i8(source, index); }

/* Returns the dot products of weight rows [4 * v, 4 * v + 4). */
NQ_INLINE vi nq_dot_four_rows(const nq_dot_codes *codes, nq_code_type code_type, int step_count, const int8_t *x_codes,
                              int v) {
#ifdef NQ_HAS_SDOT
    vi sum = vi_set(0);
    NQ_UNROLL
    for (int step = 0; step < step_count; step += 4) {
        int8x16_t x_vector = vld1q_s8(x_codes + 4 * step);
        sum = vdotq_laneq_s32(sum, codes[step].vectors[v], x_vector, 0);
        sum = vdotq_laneq_s32(sum, codes[step + 1].vectors[v], x_vector, 1);
        sum = vdotq_laneq_s32(sum, codes[step + 2].vectors[v], x_vector, 2);
        sum = vdotq_laneq_s32(sum, codes[step + 3].vectors[v], x_vector, 3);
    }
    return sum;
#else
    const int chain_length = code_type.bit_width == 8 ? 2 : step_count; /* products that an int16 can sum */
    vi low = vi_set(0), high = low;
    NQ_UNROLL
    for (int start = 0; start < step_count; start += chain_length) {
        int16x8_t low_i16 = vdupq_n_s16(0), high_i16 = low_i16;
        NQ_UNROLL
        for (int step = start; step < start + chain_length; step++) {
            int8x16_t x_broadcast = (int8x16_t)vdupq_n_u32(nq_get_u32(x_codes + 4 * step));
            low_i16 = vmlal_s8(low_i16, vget_low_s8(codes[step].vectors[v]), vget_low_s8(x_broadcast));
            high_i16 = vmlal_high_s8(high_i16, codes[step].vectors[v], x_broadcast);
        }
        low = vpadalq_s16(low, low_i16), high = vpadalq_s16(high, high_i16);
    }
    return vpaddq_s32(low, high);
#endif
}

NQ_INLINE void nq_dot_i8(const nq_dot_codes *codes, nq_code_type code_type, int step_count, const nq_int8_run *x_run,
                         int sub_block, const nq_dot_scale *scale, nq_i32_per_row *sums) {
    NQ_FOR_EACH_ROW_VECTOR(v) {
        vi sum = nq_dot_four_rows(codes + sub_block * step_count, code_type, step_count,
                                  x_run->codes + 4 * sub_block * step_count, v);
        sums->vectors[v] = scale ? sums->vectors[v] + sum * scale->vectors[v] : sum;
    }
}

#define NQ_CAN_PERMUTE_X false
NQ_INLINE vb vb_permute_for_interleave(vb v) { return v; }

NQ_INLINE void vb_interleave(vb low_bytes, vb high_bytes, vb values[2]) {
    values[0] = (vb){vzip1q_u8(low_bytes.first, high_bytes.first), vzip2q_u8(low_bytes.first, high_bytes.first)};
    values[1] = (vb){vzip1q_u8(low_bytes.second, high_bytes.second), vzip2q_u8(low_bytes.second, high_bytes.second)};
}

NQ_INLINE void vb_deinterleave(const vb values[2], vb *low_bytes, vb *high_bytes) {
    *low_bytes = (vb){vuzp1q_u8(values[0].first, values[0].second), vuzp1q_u8(values[1].first, values[1].second)};
    *high_bytes = (vb){vuzp2q_u8(values[0].first, values[0].second), vuzp2q_u8(values[1].first, values[1].second)};
}

NQ_INLINE vb vb_load_strided(const uint8_t *source, size_t stride, size_t last_index) {
    return (vb){vld1q_u8(source), vld1q_u8(source + NQ_MIN(last_index, 1) * stride)};
}
NQ_INLINE vb vb_max(vb a, vb b) { return NQ_MAP_REGISTER_PAIR(vmaxq_u8, a, b); }
NQ_INLINE vb vb_subtract(vb a, vb b) { return NQ_MAP_REGISTER_PAIR(vsubq_u8, a, b); }
NQ_INLINE uint8x16_t nq_apply_sign(uint8x16_t v, uint8x16_t signs) {
    return vmulq_u8(v, vsubq_u8(vcltzq_s8((int8x16_t)signs), vcgtzq_s8((int8x16_t)signs)));
}
NQ_INLINE vb vb_apply_sign(vb v, vb signs) { return NQ_MAP_REGISTER_PAIR(nq_apply_sign, v, signs); }
NQ_INLINE uint8x16_t nq_multiply_q15(uint8x16_t a, uint8x16_t b) {
    return (uint8x16_t)vqrdmulhq_s16((int16x8_t)a, (int16x8_t)b);
}
NQ_INLINE vb vb_multiply_q15(vb values, vb fractions) {
    return NQ_MAP_REGISTER_PAIR(nq_multiply_q15, values, fractions);
}
NQ_INLINE int vb_reduce_max_16(vb v) { return vmaxvq_u8(v.first); }

NQ_INLINE unsigned vi_movemask(vi mask) { return (unsigned)vaddvq_s32(mask & (vi){1, 2, 4, 8}); }

NQ_INLINE vb vb_narrow_to_i16(const vi v[4]) {
    return (vb){(uint8x16_t)vuzp1q_s16((int16x8_t)v[0], (int16x8_t)v[1]),
                (uint8x16_t)vuzp1q_s16((int16x8_t)v[2], (int16x8_t)v[3])};
}

NQ_INLINE void nq_dot_i16(vb a, vb b, nq_i32_per_row *sums) {
    NQ_FOR_EACH_ROW_VECTOR(v) {
        int16x8_t first = (int16x8_t)(v ? a.second : a.first), second = (int16x8_t)(v ? b.second : b.first);
        sums->vectors[v] =
            vmlal_high_s16(vmlal_s16(sums->vectors[v], vget_low_s16(first), vget_low_s16(second)), first, second);
    }
}

#endif
