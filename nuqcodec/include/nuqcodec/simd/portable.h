/* The SIMD layer in plain C, with one lane. This file and scalar.h specify the operations: every other implementation
 * must produce the same bits in each lane.
 *
 *   vf   NQ_LANES float32            supports + - * /, also with a scalar operand
 *   vi   NQ_LANES int32              supports + - & | ^ << >>; a mask is a vi whose lanes are 0 or -1
 *   vd   NQ_DOUBLE_LANES float64     supports + - *
 *   vb   32 uint8 on every ISA
 *
 * Pointers need only their element type's alignment. The exception is a store with `non_temporal`, which bypasses the
 * cache and needs 16-byte alignment. */
#ifndef NUQCODEC_SIMD_H
#define NUQCODEC_SIMD_H

#ifndef NQ_COMPACT
#define NQ_COMPACT
#endif
#include "scalar.h"

#define NQ_LANES 1
#define NQ_DOUBLE_LANES 1

/* Lane l of the result is lane l ^ distance of v. `distance` is a power of two below NQ_LANES. */
NQ_INLINE vf vf_shuffle_xor(vf v, int distance) { return v; }
NQ_INLINE bool vi_any(vi mask) { return mask; }

/* Returns table[index] in each lane, for indices 0 to 15. table[0] must be 0. */
NQ_INLINE vi vi_lookup(const uint8_t table[16], vi index) { return table[index]; }

NQ_INLINE vf vf_from_doubles(const vd v[NQ_LANES / NQ_DOUBLE_LANES]) { return (float)v[0]; }
/* Loads the first two doubles of record indices[l] into lane l of `first` and `second`. `size` is a record's size in
 * bytes. */
NQ_INLINE void vd_gather_pairs(const void *records, size_t size, const int32_t *indices, vd *first, vd *second) {
    const double *pair = (const double *)((const char *)records + indices[0] * size);
    *first = pair[0], *second = pair[1];
}

NQ_INLINE vf vf_load_bf16(const uint16_t *source) { return vf_from_bits((vi)((uint32_t)*source << 16)); }

/* Converts the float16 with the given bits, and broadcasts it. */
NQ_INLINE vf vf_set_f16(uint16_t bits) {
    int32_t abs_bits = bits & 0x7FFF;
    float magnitude = abs_bits < 0x400    ? (float)abs_bits * 0x1p-24f
                      : abs_bits < 0x7C00 ? vf_from_bits((abs_bits << 13) + (112 << 23))
                                          : vf_from_bits(abs_bits << 13 | 0x7F800000);
    return bits & 0x8000 ? -magnitude : magnitude;
}
NQ_INLINE vf vf_load_f16(const uint16_t *source) { return vf_set_f16(*source); }

/* Returns the bits of the nearest float16, ties to even. */
NQ_INLINE vi vf_to_f16_bits(vf v) {
    int32_t sign = vf_to_bits(v) >> 16 & 0x8000, abs_bits = vf_to_bits(v) & 0x7FFFFFFF;
    if (abs_bits > 0x7F800000) return sign | 0x7E00;
    if (fabsf(v) >= 65520.0f) return sign | 0x7C00;
    if (fabsf(v) < 0x1p-14f) return sign | (vi)rintf(fabsf(v) * 0x1p24f);
    return sign | (abs_bits - (112 << 23) + 0xFFF + (abs_bits >> 13 & 1)) >> 13;
}
NQ_INLINE vf vf_round_f16(vf v) { return vf_set_f16((uint16_t)vf_to_f16_bits(v)); }

NQ_INLINE void vf_store_f32(float *target, vf v, bool non_temporal) { *target = v; }
/* Stores the lanes of a, then those of b, as float16. */
NQ_INLINE void vf_store_f16(uint16_t *target, vf a, vf b, bool non_temporal) {
    target[0] = (uint16_t)vf_to_f16_bits(a);
    target[1] = (uint16_t)vf_to_f16_bits(b);
}
/* Stores the upper 16 bits of each lane, interleaving the two vectors: even[0], odd[0], even[1], and so on. */
NQ_INLINE void vi_store_high_16(uint16_t *target, vi even, vi odd, bool non_temporal) {
    target[0] = (uint16_t)(even >> 16);
    target[1] = (uint16_t)(odd >> 16);
}
/* Orders earlier non-temporal stores before later stores. */
NQ_INLINE void nq_fence_stores(void) {}

/* Transposing load and store: lane l of columns[c] is 32-bit word c of the 16 bytes at byte offset l * stride. */
NQ_INLINE void vi_load_columns(const uint8_t *source, size_t stride, vi columns[4]) { memcpy(columns, source, 16); }
NQ_INLINE void vi_store_columns(uint8_t *target, size_t stride, const vi columns[4]) { memcpy(target, columns, 16); }

/* Converts 32 integers in [-128, 127] to bytes. */
NQ_INLINE vb vb_from_ints(const vi v[32 / NQ_LANES]) { NQ_RETURN_BYTEWISE(v[i]); }

/* Splits 16 values into a table of upper bytes and a table of lower bytes, each in the layout of vb_lookup. */
NQ_INLINE void vb_split_u16(const uint16_t values[16], vb *upper, vb *lower) {
    for (int i = 0; i < 32; i++) upper->at[i] = (uint8_t)(values[i % 16] >> 8), lower->at[i] = (uint8_t)values[i % 16];
}

#include "derived.h"
#endif
