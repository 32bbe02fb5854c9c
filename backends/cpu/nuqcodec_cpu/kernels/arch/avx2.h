/* The matmul's SIMD operations for AVX2. portable.h defines their semantics.
 *
 * VPMADDUBSW multiplies unsigned weight codes by signed activations, and adds pairs of products in int16. Widening to
 * int32 costs as much as multiplying, so sums stay in int16 for as long as their true value fits. Intermediate sums
 * may wrap around, since the zero-point correction is added modulo 2^16 too. */
#ifndef NUQCODEC_CPU_ARCH_H
#define NUQCODEC_CPU_ARCH_H

#include "nuqcodec/simd/avx2.h"
#include "common.h"

/* Signed 8-bit codes are multiplied as magnitudes, after their signs are applied to the activations. */
typedef struct {
    vb magnitudes, signs;
} nq_dot_codes;
NQ_INLINE nq_dot_codes nq_prepare_dot_codes(vb codes, nq_code_type code_type) {
    return (nq_dot_codes){code_type.bit_width == 8 ? _mm256_abs_epi8(codes) : codes, codes};
}

typedef vb nq_dot_scale; /* int16, twice for each row, as the operand of VPMADDWD */
NQ_INLINE nq_dot_scale nq_prepare_dot_scale(vb source, int index) {
    const vi row_offsets = {0, 4, 8, 12, 0, 4, 8, 12};
    return _mm256_srai_epi16(vb_lookup(source, (vb)((row_offsets + index) * 0x01010101)), 8);
}

NQ_INLINE vb vb_compiler_barrier(vb v) { return (vb)vf_compiler_barrier((vf)v); }

/* The barrier keeps the compiler from reassociating the sums. */
NQ_INLINE vb nq_add_i16_in_order(vb a, vb b) { return vb_compiler_barrier(_mm256_add_epi16(a, b)); }

/* Multiplies four columns of each row, and returns two int16 sums for each row. */
NQ_INLINE vb nq_multiply_step(const nq_dot_codes *codes, nq_code_type code_type, const nq_int8_run *x_run, int step) {
    vb x_broadcast = _mm256_set1_epi32((int32_t)nq_get_u32(x_run->codes + 4 * step));
    return _mm256_maddubs_epi16(codes[step].magnitudes, code_type.bit_width == 8
                                                            ? _mm256_sign_epi8(x_broadcast, codes[step].signs)
                                                            : x_broadcast);
}

NQ_INLINE void nq_dot_i8(const nq_dot_codes *codes, nq_code_type code_type, int step_count, const nq_int8_run *x_run,
                         int sub_block, const nq_dot_scale *scale, nq_i32_per_row *sums) {
    const int max_code = code_type.bit_width == 8 ? 128
                         : code_type.zero_point   ? code_type.zero_point
                                                  : (1 << code_type.bit_width) - 1;
    /* The number of steps whose sum fits in int16. */
    const int chain_length = NQ_MIN(step_count, INT16_MAX / (2 * 127 * max_code));
    vi sum = vi_set(0);
    NQ_UNROLL
    for (int start = sub_block * step_count; start < (sub_block + 1) * step_count; start += chain_length) {
        vb sum_i16 = nq_multiply_step(codes, code_type, x_run, start);
        if (code_type.zero_point)
            sum_i16 =
                nq_add_i16_in_order(sum_i16, _mm256_set1_epi32(x_run->sub_blocks[sub_block].zero_point_correction));
        if (chain_length > 1)
            sum_i16 = nq_add_i16_in_order(sum_i16, nq_multiply_step(codes, code_type, x_run, start + 1));
        NQ_UNROLL
        for (int step = start + 2; step < start + chain_length; step += 2) { /* pairs shorten the dependency chain */
            vb pair = nq_add_i16_in_order(nq_multiply_step(codes, code_type, x_run, step),
                                          nq_multiply_step(codes, code_type, x_run, step + 1));
            sum_i16 = nq_add_i16_in_order(sum_i16, pair);
        }
        vi sum_i32 = (vi)_mm256_madd_epi16(sum_i16, scale ? *scale : _mm256_set1_epi16(1));
        sum = start == sub_block * step_count ? sum_i32 : (vi)vb_compiler_barrier((vb)(sum + sum_i32));
    }
    sums->vectors[0] = scale ? (vi)vb_compiler_barrier((vb)(sums->vectors[0] + sum)) : sum;
}

#define NQ_CAN_PERMUTE_X true
NQ_INLINE vb vb_permute_for_interleave(vb v) { return _mm256_permute4x64_epi64(v, 0xD8); }

NQ_INLINE void vb_interleave(vb low_bytes, vb high_bytes, vb values[2]) {
    values[0] = _mm256_unpacklo_epi8(low_bytes, high_bytes), values[1] = _mm256_unpackhi_epi8(low_bytes, high_bytes);
}

NQ_INLINE void vb_deinterleave(const vb values[2], vb *low_bytes, vb *high_bytes) {
    const vb order = _mm256_setr_epi64x(0x0E0C0A0806040200, 0x0F0D0B0907050301, 0x0E0C0A0806040200, 0x0F0D0B0907050301);
    const vb first = vb_lookup(values[0], order), second = vb_lookup(values[1], order);
    *low_bytes = _mm256_unpacklo_epi64(first, second), *high_bytes = _mm256_unpackhi_epi64(first, second);
}

NQ_INLINE vb vb_load_strided(const uint8_t *source, size_t stride, size_t last_index) {
    return _mm256_set_m128i(nq_load_128(source + NQ_MIN(last_index, 1) * stride), nq_load_128(source));
}
NQ_INLINE vb vb_max(vb a, vb b) { return _mm256_max_epu8(a, b); }
NQ_INLINE vb vb_subtract(vb a, vb b) { return _mm256_sub_epi8(a, b); }
NQ_INLINE vb vb_apply_sign(vb v, vb signs) { return _mm256_sign_epi8(v, signs); }
NQ_INLINE vb vb_multiply_q15(vb values, vb fractions) { return _mm256_mulhrs_epi16(values, fractions); }
NQ_INLINE int vb_reduce_max_16(vb v) {
    const __m128i complement = ~_mm256_castsi256_si128(v);
    return (uint8_t)~_mm_cvtsi128_si32(_mm_minpos_epu16(_mm_min_epu8(complement, _mm_srli_epi16(complement, 8))));
}

NQ_INLINE unsigned vi_movemask(vi mask) { return (unsigned)_mm256_movemask_ps((vf)mask); }

NQ_INLINE vb vb_narrow_to_i16(const vi v[2]) {
    return _mm256_permute4x64_epi64(_mm256_packs_epi32((vb)v[0], (vb)v[1]), 0xD8);
}

NQ_INLINE void nq_dot_i16(vb a, vb b, nq_i32_per_row *sums) {
    sums->vectors[0] = (vi)vb_compiler_barrier((vb)(sums->vectors[0] + (vi)_mm256_madd_epi16(a, b)));
}

#endif
