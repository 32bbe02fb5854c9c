/* The SIMD layer for AVX-512 F, BW, DQ and VL. portable.h and scalar.h specify the operations. This file defines those
 * that derived.h and the scale search (quantize/block/) use; the other codec kernels run with avx2.h. */
#ifndef NUQCODEC_SIMD_H
#define NUQCODEC_SIMD_H

#include "x86_bytes.h"

#define NQ_LANES 16
#define NQ_DOUBLE_LANES 8
typedef __m512d vd;
typedef float vf __attribute__((vector_size(64)));
typedef int32_t vi __attribute__((vector_size(64)));

NQ_INLINE vf vf_set(float value) { return _mm512_set1_ps(value); }
NQ_INLINE vi vi_set(int32_t value) { return (vi)_mm512_set1_epi32(value); }
NQ_INLINE vi vf_to_bits(vf v) { return (vi)v; }
NQ_INLINE vf vf_from_bits(vi v) { return (vf)v; }
NQ_INLINE vi vf_truncate(vf v) { return (vi)_mm512_cvttps_epi32(v); }
NQ_INLINE vi vf_round_to_int(vf v) { return (vi)_mm512_cvtps_epi32(v); }
NQ_INLINE vf vf_from_int(vi v) { return _mm512_cvtepi32_ps((__m512i)v); }

NQ_INLINE vf vf_compiler_barrier(vf v) {
    __asm__ volatile("" : "+v"(v));
    return v;
}
NQ_INLINE vf vf_fma(vf a, vf b, vf c) { return _mm512_fmadd_ps(a, b, c); }
NQ_INLINE vf vf_round(vf v) { return _mm512_roundscale_ps(v, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC); }
NQ_INLINE vf vf_min(vf a, vf b) { return _mm512_min_ps(a, b); }
NQ_INLINE vf vf_max(vf a, vf b) { return _mm512_max_ps(a, b); }
NQ_INLINE vi vi_min(vi a, vi b) { return (vi)_mm512_min_epi32((__m512i)a, (__m512i)b); }
NQ_INLINE vi vi_max(vi a, vi b) { return (vi)_mm512_max_epi32((__m512i)a, (__m512i)b); }
NQ_INLINE vi vi_shift_left(vi v, int bits) { return (vi)_mm512_slli_epi32((__m512i)v, bits); }

/* Written with the compilers' vector operators rather than intrinsics, so that a mask can stay in a mask register
 * between a comparison and a selection. */
NQ_INLINE vi vf_less(vf a, vf b) { return a < b; }
NQ_INLINE vi vf_less_equal(vf a, vf b) { return a <= b; }
NQ_INLINE vf vf_select(vi mask, vf if_true, vf if_false) { return (vf)((mask & (vi)if_true) | (~mask & (vi)if_false)); }
NQ_INLINE bool vi_any(vi mask) { return _mm512_movepi32_mask((__m512i)mask); }

NQ_INLINE vf vf_shuffle_xor(vf v, int distance) {
    return distance == 8   ? _mm512_shuffle_f32x4(v, v, 0x4E)
           : distance == 4 ? _mm512_shuffle_f32x4(v, v, 0xB1)
           : distance == 2 ? _mm512_permute_ps(v, 0x4E)
                           : _mm512_permute_ps(v, 0xB1);
}
/* Lane l of the result is lane indices[l] of v. Only ISAs with more than 8 lanes need this operation. */
NQ_INLINE vf vf_permute(vf v, vi indices) { return _mm512_permutexvar_ps((__m512i)indices, v); }
NQ_INLINE vi vi_lookup(const uint8_t table[16], vi index) {
    return (vi)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(nq_load_128(table)), (__m512i)index);
}

NQ_INLINE vf vf_from_doubles(const vd v[2]) {
    return _mm512_insertf32x8(_mm512_castps256_ps512(_mm512_cvtpd_ps(v[0])), _mm512_cvtpd_ps(v[1]), 1);
}
NQ_INLINE vf vf_load_bf16(const uint16_t *source) {
    return (vf)_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i *)source)), 16);
}
NQ_INLINE vf vf_load_f16(const uint16_t *source) {
    return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)source));
}

NQ_INLINE __m256i nq_convert_to_f16(vf v) { return _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT); }
NQ_INLINE vi vf_to_f16_bits(vf v) { return (vi)_mm512_cvtepu16_epi32(nq_convert_to_f16(v)); }
NQ_INLINE vf vf_round_f16(vf v) { return _mm512_cvtph_ps(nq_convert_to_f16(v)); }

/* Transposes the 4 x 4 matrix of 32-bit words in each 128-bit quarter. */
NQ_INLINE void nq_transpose_4x4(const __m512i in[4], __m512i out[4]) {
    __m512i low01 = _mm512_unpacklo_epi32(in[0], in[1]), high01 = _mm512_unpackhi_epi32(in[0], in[1]);
    __m512i low23 = _mm512_unpacklo_epi32(in[2], in[3]), high23 = _mm512_unpackhi_epi32(in[2], in[3]);
    out[0] = _mm512_unpacklo_epi64(low01, low23);
    out[1] = _mm512_unpackhi_epi64(low01, low23);
    out[2] = _mm512_unpacklo_epi64(high01, high23);
    out[3] = _mm512_unpackhi_epi64(high01, high23);
}
NQ_INLINE void vi_load_columns(const uint8_t *source, size_t stride, vi columns[4]) {
    __m512i rows[4], transposed[4];
    NQ_UNROLL
    for (int r = 0; r < 4; r++) {
        rows[r] = _mm512_castsi128_si512(nq_load_128(source + r * stride));
        rows[r] = _mm512_inserti32x4(rows[r], nq_load_128(source + (r + 4) * stride), 1);
        rows[r] = _mm512_inserti32x4(rows[r], nq_load_128(source + (r + 8) * stride), 2);
        rows[r] = _mm512_inserti32x4(rows[r], nq_load_128(source + (r + 12) * stride), 3);
    }
    nq_transpose_4x4(rows, transposed);
    NQ_UNROLL
    for (int c = 0; c < 4; c++) columns[c] = (vi)transposed[c];
}
NQ_INLINE void vi_store_columns(uint8_t *target, size_t stride, const vi columns[4]) {
    __m512i words[4] = {(__m512i)columns[0], (__m512i)columns[1], (__m512i)columns[2], (__m512i)columns[3]}, rows[4];
    nq_transpose_4x4(words, rows);
    NQ_UNROLL
    for (int r = 0; r < 4; r++) {
        _mm_storeu_si128((__m128i *)(target + r * stride), _mm512_castsi512_si128(rows[r]));
        _mm_storeu_si128((__m128i *)(target + (r + 4) * stride), _mm512_extracti32x4_epi32(rows[r], 1));
        _mm_storeu_si128((__m128i *)(target + (r + 8) * stride), _mm512_extracti32x4_epi32(rows[r], 2));
        _mm_storeu_si128((__m128i *)(target + (r + 12) * stride), _mm512_extracti32x4_epi32(rows[r], 3));
    }
}

NQ_INLINE vb vb_from_ints(const vi v[2]) {
    return _mm256_set_m128i(_mm512_cvtepi32_epi8((__m512i)v[1]), _mm512_cvtepi32_epi8((__m512i)v[0]));
}

#include "derived.h"
#endif
