/* The SIMD layer for AVX2 with FMA and F16C. portable.h and scalar.h specify the operations. */
#ifndef NUQCODEC_SIMD_H
#define NUQCODEC_SIMD_H

#include "x86_bytes.h"

#define NQ_LANES 8
#define NQ_DOUBLE_LANES 4
typedef __m256d vd;
typedef float vf __attribute__((vector_size(32)));
typedef int32_t vi __attribute__((vector_size(32)));

NQ_INLINE vf vf_set(float value) { return _mm256_set1_ps(value); }
NQ_INLINE vi vi_set(int32_t value) { return (vi)_mm256_set1_epi32(value); }
NQ_INLINE vi vf_to_bits(vf v) { return (vi)v; }
NQ_INLINE vf vf_from_bits(vi v) { return (vf)v; }
NQ_INLINE vi vf_truncate(vf v) { return (vi)_mm256_cvttps_epi32(v); }
NQ_INLINE vi vf_round_to_int(vf v) { return (vi)_mm256_cvtps_epi32(v); }
NQ_INLINE vf vf_from_int(vi v) { return _mm256_cvtepi32_ps((vb)v); }

NQ_INLINE vf vf_compiler_barrier(vf v) {
    __asm__ volatile("" : "+x"(v));
    return v;
}
NQ_INLINE vf vf_fma(vf a, vf b, vf c) { return _mm256_fmadd_ps(a, b, c); }
NQ_INLINE vf vf_round(vf v) { return _mm256_round_ps(v, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC); }
NQ_INLINE vf vf_min(vf a, vf b) { return _mm256_min_ps(a, b); }
NQ_INLINE vf vf_max(vf a, vf b) { return _mm256_max_ps(a, b); }
NQ_INLINE vi vi_min(vi a, vi b) { return (vi)_mm256_min_epi32((vb)a, (vb)b); }
NQ_INLINE vi vi_max(vi a, vi b) { return (vi)_mm256_max_epi32((vb)a, (vb)b); }
NQ_INLINE vi vi_shift_left(vi v, int bits) { return (vi)_mm256_slli_epi32((vb)v, bits); }
NQ_INLINE vi vf_less(vf a, vf b) { return (vi)_mm256_cmp_ps(a, b, _CMP_LT_OQ); }
NQ_INLINE vi vf_less_equal(vf a, vf b) { return (vi)_mm256_cmp_ps(a, b, _CMP_LE_OQ); }
NQ_INLINE vf vf_shuffle_xor(vf v, int distance) {
    return distance == 4   ? _mm256_permute2f128_ps(v, v, 1)
           : distance == 2 ? _mm256_permute_ps(v, 0x4E)
                           : _mm256_permute_ps(v, 0xB1);
}
NQ_INLINE bool vi_any(vi mask) { return _mm256_movemask_ps((vf)mask); }
NQ_INLINE vf vf_select(vi mask, vf if_true, vf if_false) { return _mm256_blendv_ps(if_false, if_true, (vf)mask); }

NQ_INLINE vi vi_lookup(const uint8_t table[16], vi index) { return (vi)vb_lookup(vb_broadcast_128(table), (vb)index); }

NQ_INLINE vf vf_from_doubles(const vd v[2]) { return _mm256_set_m128(_mm256_cvtpd_ps(v[1]), _mm256_cvtpd_ps(v[0])); }
NQ_INLINE void vd_gather_pairs(const void *records, size_t size, const int32_t *indices, vd *first, vd *second) {
    __m128i pairs[4];
    NQ_UNROLL
    for (int l = 0; l < 4; l++) pairs[l] = nq_load_128((const char *)records + indices[l] * size);
    vd even = (vd)_mm256_set_m128i(pairs[2], pairs[0]), odd = (vd)_mm256_set_m128i(pairs[3], pairs[1]);
    *first = _mm256_unpacklo_pd(even, odd), *second = _mm256_unpackhi_pd(even, odd);
}

NQ_INLINE vf vf_load_bf16(const uint16_t *source) {
    return (vf)_mm256_slli_epi32(_mm256_cvtepu16_epi32(nq_load_128(source)), 16);
}
NQ_INLINE vf vf_load_f16(const uint16_t *source) { return _mm256_cvtph_ps(nq_load_128(source)); }
NQ_INLINE vf vf_set_f16(uint16_t bits) { return _mm256_cvtph_ps(_mm_set1_epi16((short)bits)); }

NQ_INLINE __m128i nq_convert_to_f16(vf v) { return _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT); }
NQ_INLINE vi vf_to_f16_bits(vf v) { return (vi)_mm256_cvtepu16_epi32(nq_convert_to_f16(v)); }
NQ_INLINE vf vf_round_f16(vf v) { return _mm256_cvtph_ps(nq_convert_to_f16(v)); }

NQ_INLINE void nq_store_128(void *target, __m128i v, bool non_temporal) {
    if (non_temporal) _mm_stream_si128((__m128i *)target, v);
    else _mm_storeu_si128((__m128i *)target, v);
}
NQ_INLINE void nq_store_256(void *target, vb v, bool non_temporal) {
    if (non_temporal && (uintptr_t)target % 32 == 0) {
        _mm256_stream_si256((vb *)target, v);
    } else if (non_temporal) { /* NumPy aligns arrays to 16 bytes only */
        nq_store_128(target, _mm256_castsi256_si128(v), true);
        nq_store_128((char *)target + 16, _mm256_extracti128_si256(v, 1), true);
    } else {
        _mm256_storeu_si256((vb *)target, v);
    }
}
NQ_INLINE void vf_store_f32(float *target, vf v, bool non_temporal) { nq_store_256(target, (vb)v, non_temporal); }
NQ_INLINE void vf_store_f16(uint16_t *target, vf a, vf b, bool non_temporal) {
    nq_store_128(target, nq_convert_to_f16(a), non_temporal);
    nq_store_128(target + 8, nq_convert_to_f16(b), non_temporal);
}
NQ_INLINE void vi_store_high_16(uint16_t *target, vi even, vi odd, bool non_temporal) {
    nq_store_256(target, _mm256_blend_epi16(_mm256_srli_epi32((vb)even, 16), (vb)odd, 0xAA), non_temporal);
}
NQ_INLINE void nq_fence_stores(void) { _mm_sfence(); }

/* Transposes the 4 x 4 matrix of 32-bit words in each 128-bit half. */
NQ_INLINE void nq_transpose_4x4(const vb in[4], vb out[4]) {
    vb low01 = _mm256_unpacklo_epi32(in[0], in[1]), high01 = _mm256_unpackhi_epi32(in[0], in[1]);
    vb low23 = _mm256_unpacklo_epi32(in[2], in[3]), high23 = _mm256_unpackhi_epi32(in[2], in[3]);
    out[0] = _mm256_unpacklo_epi64(low01, low23);
    out[1] = _mm256_unpackhi_epi64(low01, low23);
    out[2] = _mm256_unpacklo_epi64(high01, high23);
    out[3] = _mm256_unpackhi_epi64(high01, high23);
}
NQ_INLINE void vi_load_columns(const uint8_t *source, size_t stride, vi columns[4]) {
    vb rows[4], transposed[4];
    NQ_UNROLL
    for (int r = 0; r < 4; r++)
        rows[r] = _mm256_set_m128i(nq_load_128(source + (r + 4) * stride), nq_load_128(source + r * stride));
    nq_transpose_4x4(rows, transposed);
    NQ_UNROLL
    for (int c = 0; c < 4; c++) columns[c] = (vi)transposed[c];
}
NQ_INLINE void vi_store_columns(uint8_t *target, size_t stride, const vi columns[4]) {
    vb words[4] = {(vb)columns[0], (vb)columns[1], (vb)columns[2], (vb)columns[3]}, rows[4];
    nq_transpose_4x4(words, rows);
    NQ_UNROLL
    for (int r = 0; r < 4; r++) {
        nq_store_128(target + r * stride, _mm256_castsi256_si128(rows[r]), false);
        nq_store_128(target + (r + 4) * stride, _mm256_extracti128_si256(rows[r], 1), false);
    }
}

NQ_INLINE vb vb_from_ints(const vi v[4]) {
    vb bytes = _mm256_packs_epi16(_mm256_packs_epi32((vb)v[0], (vb)v[1]), _mm256_packs_epi32((vb)v[2], (vb)v[3]));
    return _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
}
NQ_INLINE void vb_split_u16(const uint16_t values[16], vb *upper, vb *lower) {
    const vb split_indices =
        _mm256_setr_epi64x(0x0E0C0A0806040200, 0x0F0D0B0907050301, 0x0E0C0A0806040200, 0x0F0D0B0907050301);
    const vb first = vb_lookup(vb_broadcast_128((const uint8_t *)values), split_indices),
             last = vb_lookup(vb_broadcast_128((const uint8_t *)(values + 8)), split_indices);
    *lower = _mm256_unpacklo_epi64(first, last), *upper = _mm256_unpackhi_epi64(first, last);
}
NQ_INLINE void vb_store_u16(uint16_t target[32], vb upper, vb lower, bool non_temporal) {
    const vb low = _mm256_unpacklo_epi8(lower, upper), high = _mm256_unpackhi_epi8(lower, upper);
    nq_store_128(target, _mm256_castsi256_si128(low), non_temporal);
    nq_store_128(target + 8, _mm256_castsi256_si128(high), non_temporal);
    nq_store_128(target + 16, _mm256_extracti128_si256(low, 1), non_temporal);
    nq_store_128(target + 24, _mm256_extracti128_si256(high, 1), non_temporal);
}
NQ_INLINE void vi_load_high_bytes(const uint8_t bytes[32], bool deinterleave, vi shifted[4]) {
    const vb halves[2] = {vb_broadcast_128(bytes), vb_broadcast_128(bytes + 16)};
    const vi lanes = {0, 1, 2, 3, 4, 5, 6, 7};
    NQ_UNROLL
    for (int i = 0; i < 4; i++) {
        vi byte = deinterleave ? 2 * lanes + i % 2 : lanes + 8 * (i % 2);
        shifted[i] = (vi)vb_lookup(halves[i / 2], (vb)(byte << 24 | 0x808080));
    }
}
NQ_INLINE void vf_load_bf16_run(const uint16_t source[32], bool deinterleave, vf values[4]) {
    const vi lanes = {0, 1, 2, 3, 4, 5, 6, 7};
    NQ_UNROLL
    for (int i = 0; i < 4; i++) {
        const vi pairs = (vi)_mm256_loadu_si256((const vb *)source + i / 2);
        values[i] = (vf)(!deinterleave ? (vi)vb_lookup(vb_broadcast_128((const uint8_t *)(source + 8 * i)),
                                                       (vb)(lanes * 0x2020000 + 0x1008080))
                         : i % 2       ? pairs & -65536
                                       : vi_shift_left(pairs, 16));
    }
}

#include "derived.h"
#endif
