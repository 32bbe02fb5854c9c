/* The operations on byte vectors that avx2.h and avx512.h share. A vb is 32 bytes on every ISA, so both use AVX2. */
#ifndef NUQCODEC_SIMD_X86_BYTES_H
#define NUQCODEC_SIMD_X86_BYTES_H

#include <immintrin.h>

#include "../base.h"

typedef __m256i vb;

NQ_INLINE __m128i nq_load_128(const void *source) { return _mm_loadu_si128((const __m128i *)source); }

NQ_INLINE vb vb_broadcast_128(const uint8_t source[16]) { return _mm256_broadcastsi128_si256(nq_load_128(source)); }
NQ_INLINE vb vb_lookup(vb table, vb index) { return _mm256_shuffle_epi8(table, index); }
NQ_INLINE vb vb_set(int value) { return _mm256_set1_epi8((char)value); }
NQ_INLINE vb vb_set_128(uint64_t low, uint64_t high) { return _mm256_set_epi64x(high, low, high, low); }
NQ_INLINE vb vb_and(vb a, vb b) { return _mm256_and_si256(a, b); }
NQ_INLINE vb vb_or(vb a, vb b) { return _mm256_or_si256(a, b); }
NQ_INLINE vb vb_add(vb a, vb b) { return _mm256_add_epi8(a, b); }
NQ_INLINE vb vb_min(vb a, vb b) { return _mm256_min_epu8(a, b); }
NQ_INLINE vb vb_extract_field(vb v, int from, int bits, int to) {
    if (from != to) v = from > to ? _mm256_srli_epi16(v, from - to) : _mm256_slli_epi16(v, to - from);
    return vb_and(v, vb_set(((1 << bits) - 1) << to));
}

NQ_INLINE vb vb_load_split_nibbles(const uint8_t source[16]) {
    return vb_and(_mm256_srlv_epi64(vb_broadcast_128(source), _mm256_set_epi64x(4, 4, 0, 0)), vb_set(15));
}
NQ_INLINE vb vb_load_interleaved_nibbles(const uint8_t source[16]) {
    vb words = _mm256_cvtepu8_epi16(nq_load_128(source));
    return vb_and(vb_or(words, _mm256_slli_epi16(words, 4)), vb_set(15));
}
NQ_INLINE vb vb_load_bits(const uint8_t source[4]) {
    const int64_t byte_lsbs = 0x0101010101010101;
    vb replicated = vb_lookup(_mm256_set1_epi32((int)nq_get_u32(source)),
                              _mm256_set_epi64x(3 * byte_lsbs, 2 * byte_lsbs, byte_lsbs, 0));
    vb bit = _mm256_set1_epi64x((int64_t)0x8040201008040201);
    return _mm256_cmpeq_epi8(vb_and(replicated, bit), bit);
}

#endif
