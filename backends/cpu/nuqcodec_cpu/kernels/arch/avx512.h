/* The vector layer and the matmul's SIMD operations for AVX-512 with VNNI. Only the inner loops use them, so this file
 * defines only what those need. portable.h, here and in the codec's simd/, defines the semantics.
 *
 * A vb is two registers. In the int8 kernel it holds four codes from each of 32 weight rows, so that each broadcast of
 * four activations serves two VPDPBUSD instructions. */
#ifndef NUQCODEC_CPU_ARCH_H
#define NUQCODEC_CPU_ARCH_H

#include <immintrin.h>

#include "nuqcodec/base.h"

#define NQ_LANES 16
#define NQ_MERGED_PANELS 4
#define NQ_I16_SUM_VECTORS 1
#define NQ_F32_MICRO_M 6
#define NQ_I16_MICRO_M 4
#define NQ_PREFETCH_SUPER_BLOCKS 2
#define NQ_HAS_INT32_CORRECTION 1
#define NQ_HAS_LOOKUP_I16 1

typedef float vf __attribute__((vector_size(64)));
typedef int32_t vi __attribute__((vector_size(64)));
typedef struct {
    __m512i first, second;
} vb;

NQ_INLINE vf vf_set(float value) { return _mm512_set1_ps(value); }
NQ_INLINE vf vf_load(const void *source) { return _mm512_loadu_ps(source); }
NQ_INLINE vf vf_load_f16(const uint16_t *source) { return _mm512_cvtph_ps(_mm256_loadu_si256((const void *)source)); }
NQ_INLINE vf vf_load_bf16(const uint16_t *source) {
    return (vf)_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)source)), 16);
}
NQ_INLINE vf vf_from_bits(vi v) { return (vf)v; }
NQ_INLINE vi vf_to_bits(vf v) { return (vi)v; }
NQ_INLINE vf vf_from_int(vi v) { return _mm512_cvtepi32_ps((__m512i)v); }
NQ_INLINE vf vf_fma(vf a, vf b, vf c) { return _mm512_fmadd_ps(a, b, c); }
NQ_INLINE float vf_reduce_add(const vf *v, int count) { return _mm512_reduce_add_ps(*v); } /* count must be NQ_LANES */
NQ_INLINE vi vi_shift_left(vi v, int bits) { return (vi)_mm512_slli_epi32((__m512i)v, bits); }
NQ_INLINE vf vf_compiler_barrier(vf v) {
    __asm__("" : "+v"(v));
    return v;
}

#define NQ_MAP_REGISTER_PAIR(operation, a, b) ((vb){operation(a.first, b.first), operation(a.second, b.second)})
NQ_INLINE vb vb_duplicate_512(__m512i v) { return (vb){v, v}; }
NQ_INLINE vb vb_set(int value) { return vb_duplicate_512(_mm512_set1_epi8((char)value)); }
NQ_INLINE vb vb_load(const void *source) {
    return (vb){_mm512_loadu_si512(source), _mm512_loadu_si512((const char *)source + 64)};
}
NQ_INLINE vb vb_broadcast_128(const uint8_t source[16]) {
    return vb_duplicate_512(_mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i *)source)));
}
NQ_INLINE void vb_store(void *target, vb v) { memcpy(target, &v, sizeof v); }
NQ_INLINE vb vb_and(vb a, vb b) { return NQ_MAP_REGISTER_PAIR(_mm512_and_si512, a, b); }
NQ_INLINE vb vb_min(vb a, vb b) { return NQ_MAP_REGISTER_PAIR(_mm512_min_epu8, a, b); }
NQ_INLINE vb vb_or(vb a, vb b) { return NQ_MAP_REGISTER_PAIR(_mm512_or_si512, a, b); }
NQ_INLINE vb vb_add(vb a, vb b) { return NQ_MAP_REGISTER_PAIR(_mm512_add_epi8, a, b); }
NQ_INLINE vb vb_lookup(vb table, vb index) { return NQ_MAP_REGISTER_PAIR(_mm512_shuffle_epi8, table, index); }
/* A negative `left_shift` is a logical shift to the right. */
NQ_INLINE __m512i nq_shift_i32(__m512i v, int left_shift) {
    return left_shift > 0 ? _mm512_slli_epi32(v, left_shift) : left_shift < 0 ? _mm512_srli_epi32(v, -left_shift) : v;
}
NQ_INLINE vb vb_extract_field(vb v, int source_bit, int bits, int target_bit) {
    const vb shifted = {nq_shift_i32(v.first, target_bit - source_bit),
                        nq_shift_i32(v.second, target_bit - source_bit)};
    return NQ_MAP_REGISTER_PAIR(_mm512_and_si512, shifted, vb_set(((1 << bits) - 1) << target_bit));
}

#include "common.h"

/* Forces v to be computed at this point. Otherwise GCC defers the arithmetic of whole runs to the end of a block, and
 * spills their operands. */
#define NQ_SCHEDULING_BARRIER(v) __asm__ volatile("" : "+v"(v))

/* VPDPBUSD takes unsigned codes, so signed ones get a zero point of 128. */
typedef vb nq_dot_codes;
NQ_INLINE nq_dot_codes nq_prepare_dot_codes(vb codes, nq_code_type code_type) {
    NQ_SCHEDULING_BARRIER(codes.first);
    NQ_SCHEDULING_BARRIER(codes.second);
    return code_type.bit_width == 8 ? vb_add(codes, vb_set(128)) : codes;
}

typedef nq_i32_per_row nq_dot_scale;
NQ_INLINE nq_dot_scale nq_prepare_dot_scale(vb source, int index) { return nq_extract_i8(source, index); }

NQ_INLINE void nq_dot_i8(const nq_dot_codes *codes, nq_code_type code_type, int step_count, const nq_int8_run *x_run,
                         int sub_block, const nq_dot_scale *scale, nq_i32_per_row *sums) {
    const int chain_count = step_count / 4; /* longer dependency chains would stall on the latency */
    vb dots[2] = {vb_duplicate_512(_mm512_set1_epi32(code_type.zero_point || code_type.bit_width == 8
                                                         ? x_run->sub_blocks[sub_block].zero_point_correction
                                                         : 0)),
                  vb_set(0)};
    NQ_UNROLL
    for (int step = sub_block * step_count; step < (sub_block + 1) * step_count; step++) {
        const __m512i x_broadcast = _mm512_set1_epi32((int32_t)nq_get_u32(x_run->codes + 4 * step));
        vb *chain = dots + step % chain_count;
        chain->first = _mm512_dpbusd_epi32(chain->first, codes[step].first, x_broadcast);
        chain->second = _mm512_dpbusd_epi32(chain->second, codes[step].second, x_broadcast);
        NQ_SCHEDULING_BARRIER(chain->first);
        NQ_SCHEDULING_BARRIER(chain->second);
    }
    /* If a chain's 16 products sum to an int16, one VPDPWSSD scales and adds it. VPMULLD alone costs twice as much. */
    const bool is_i16 = scale && code_type.bit_width <= 4 && (chain_count == 1 || !code_type.zero_point);
    NQ_FOR_EACH_ROW_VECTOR(v) {
        if (is_i16) {
            NQ_UNROLL
            for (int chain = 0; chain < chain_count; chain++)
                sums->vectors[v] =
                    (vi)_mm512_dpwssd_epi32((__m512i)sums->vectors[v], v ? dots[chain].second : dots[chain].first,
                                            (__m512i)(scale->vectors[v] & 0xFFFF));
            NQ_SCHEDULING_BARRIER(sums->vectors[v]);
            continue;
        }
        const vi dot = v ? (vi)dots[0].second + (vi)dots[1].second : (vi)dots[0].first + (vi)dots[1].first;
        sums->vectors[v] = scale ? sums->vectors[v] + dot * scale->vectors[v] : dot;
        NQ_SCHEDULING_BARRIER(sums->vectors[v]);
    }
}

#define NQ_CAN_PERMUTE_X false
NQ_INLINE vb vb_permute_for_interleave(vb v) {
    const vb order = vb_duplicate_512(_mm512_setr_epi64(0, 4, 1, 5, 2, 6, 3, 7));
    return NQ_MAP_REGISTER_PAIR(_mm512_permutexvar_epi64, order, v);
}

NQ_INLINE void vb_interleave(vb low_bytes, vb high_bytes, vb values[2]) {
    values[0] = (vb){_mm512_unpacklo_epi8(low_bytes.first, high_bytes.first),
                     _mm512_unpackhi_epi8(low_bytes.first, high_bytes.first)};
    values[1] = (vb){_mm512_unpacklo_epi8(low_bytes.second, high_bytes.second),
                     _mm512_unpackhi_epi8(low_bytes.second, high_bytes.second)};
}

/* Repeats the table in both halves of a register, so that VPERMW ignores bit 4 of an index. */
NQ_INLINE __m512i nq_broadcast_i16_table(const int16_t table[16]) {
    return _mm512_broadcast_i64x4(_mm256_loadu_si256((const void *)table));
}

/* Returns the 64 entries that the low nibbles (`nibble` = 0) or the high nibbles (1) of 64 bytes index. */
NQ_INLINE vb vb_lookup_i16(const int16_t table[16], const uint8_t *codes, int nibble) {
    const vb entries = vb_duplicate_512(nq_broadcast_i16_table(table));
    const vb widened = {_mm512_cvtepu8_epi16(_mm256_loadu_si256((const void *)codes)),
                        _mm512_cvtepu8_epi16(_mm256_loadu_si256((const void *)(codes + 32)))};
    const vb indices = {nq_shift_i32(widened.first, -4 * nibble), nq_shift_i32(widened.second, -4 * nibble)};
    return NQ_MAP_REGISTER_PAIR(_mm512_permutexvar_epi16, indices, entries);
}

NQ_INLINE vb vb_load_strided(const uint8_t *source, size_t stride, size_t last_index) {
    __m512i registers[2];
    NQ_UNROLL
    for (size_t i = 0; i < 8; i++) {
        const __m128i chunk = _mm_loadu_si128((const void *)(source + NQ_MIN(last_index, i) * stride));
        registers[i / 4] = i % 4 ? _mm512_mask_broadcast_i32x4(registers[i / 4], 15 << i % 4 * 4, chunk)
                                 : _mm512_castsi128_si512(chunk);
    }
    return (vb){registers[0], registers[1]};
}
NQ_INLINE vb vb_max(vb a, vb b) { return NQ_MAP_REGISTER_PAIR(_mm512_max_epu8, a, b); }
NQ_INLINE vb vb_subtract(vb a, vb b) { return NQ_MAP_REGISTER_PAIR(_mm512_sub_epi8, a, b); }
NQ_INLINE __m512i nq_apply_sign(__m512i v, __m512i signs) {
    const __m512i zeroed = _mm512_maskz_mov_epi8(_mm512_test_epi8_mask(signs, signs), v);
    return _mm512_mask_sub_epi8(zeroed, _mm512_movepi8_mask(signs), _mm512_setzero_si512(), v);
}
NQ_INLINE vb vb_apply_sign(vb v, vb signs) { return NQ_MAP_REGISTER_PAIR(nq_apply_sign, v, signs); }
NQ_INLINE vb vb_multiply_q15(vb values, vb fractions) {
    return NQ_MAP_REGISTER_PAIR(_mm512_mulhrs_epi16, values, fractions);
}
NQ_INLINE int vb_reduce_max_16(vb v) {
    const __m128i complement = ~_mm512_castsi512_si128(v.first);
    return (uint8_t)~_mm_cvtsi128_si32(_mm_minpos_epu16(_mm_min_epu8(complement, _mm_srli_epi16(complement, 8))));
}

NQ_INLINE void nq_dot_i16(vb a, vb b, nq_i32_per_row *sums) {
    const __m512i partial_sum = _mm512_dpwssd_epi32((__m512i)sums->vectors[0], a.first, b.first);
    sums->vectors[0] = (vi)vf_compiler_barrier((vf)_mm512_dpwssd_epi32(partial_sum, a.second, b.second));
}

#endif
