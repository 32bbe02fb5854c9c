/* The element-wise SIMD operations for targets where vf, vi and vd are scalars. portable.h and cuda.h add the
 * cross-lane and memory operations. */
#ifndef NUQCODEC_SIMD_SCALAR_H
#define NUQCODEC_SIMD_SCALAR_H

#include "../base.h"

typedef double vd;
typedef float vf;
typedef int32_t vi;
typedef struct {
    uint8_t at[32];
} vb;

NQ_INLINE vf vf_set(float value) { return value; }
NQ_INLINE vi vi_set(int32_t value) { return value; }
/* Bit casts. */
NQ_INLINE vi vf_to_bits(vf v) { return (vi)nq_get_u32(&v); }
NQ_INLINE vf vf_from_bits(vi v) { return nq_get_f32(&v); }
/* Numeric conversions. Rounding is to nearest with ties to even. */
NQ_INLINE vi vf_truncate(vf v) { return (vi)v; } /* v must be in int32's range */
NQ_INLINE vi vf_round_to_int(vf v) { return (vi)rintf(v); }
NQ_INLINE vf vf_from_int(vi v) { return (vf)v; }

/* Returns v, and forces the compiler to compute it at this point. When registers are scarce, GCC otherwise defers a
 * chain of additions and spills their terms. */
NQ_INLINE vf vf_compiler_barrier(vf v) { return v; }
NQ_INLINE vf vf_fma(vf a, vf b, vf c) { return fmaf(a, b, c); }
NQ_INLINE vf vf_round(vf v) { return rintf(v); }
NQ_INLINE vf vf_min(vf a, vf b) { return a < b ? a : b; }
NQ_INLINE vf vf_max(vf a, vf b) { return a > b ? a : b; }
NQ_INLINE vi vi_min(vi a, vi b) { return a < b ? a : b; }
NQ_INLINE vi vi_max(vi a, vi b) { return a > b ? a : b; }
NQ_INLINE vi vi_shift_left(vi v, int bits) { return (vi)((uint32_t)v << bits); } /* may set the sign bit */
NQ_INLINE vi vf_less(vf a, vf b) { return -(a < b); }
NQ_INLINE vi vf_less_equal(vf a, vf b) { return -(a <= b); }
NQ_INLINE vf vf_select(vi mask, vf if_true, vf if_false) { return mask ? if_true : if_false; }

/* The body of a function that returns a vb whose byte i is `expression`. */
#define NQ_RETURN_BYTEWISE(expression)                                                                                 \
    vb result;                                                                                                         \
    for (int i = 0; i < 32; i++) result.at[i] = (uint8_t)(expression);                                                 \
    return result

NQ_INLINE vb vb_set(int value) { NQ_RETURN_BYTEWISE(value); }
/* Sets both 128-bit halves to the bytes of `low`, then `high`. */
NQ_INLINE vb vb_set_128(uint64_t low, uint64_t high) { NQ_RETURN_BYTEWISE((i & 8 ? high : low) >> 8 * (i % 8)); }
NQ_INLINE vb vb_and(vb a, vb b) { NQ_RETURN_BYTEWISE(a.at[i] & b.at[i]); }
NQ_INLINE vb vb_or(vb a, vb b) { NQ_RETURN_BYTEWISE(a.at[i] | b.at[i]); }
NQ_INLINE vb vb_add(vb a, vb b) { NQ_RETURN_BYTEWISE(a.at[i] + b.at[i]); }
NQ_INLINE vb vb_min(vb a, vb b) { NQ_RETURN_BYTEWISE(NQ_MIN(a.at[i], b.at[i])); }
/* In each byte, moves the `bits` bits at position `from` to position `to`, and clears the others. */
NQ_INLINE vb vb_extract_field(vb v, int from, int bits, int to) {
    NQ_RETURN_BYTEWISE((v.at[i] >> from & ((1 << bits) - 1)) << to);
}
/* Returns table[index] for each byte, with indices 0 to 15. Both 128-bit halves of `table` must hold its 16 entries. */
NQ_INLINE vb vb_lookup(vb table, vb index) { NQ_RETURN_BYTEWISE(table.at[index.at[i]]); }

NQ_INLINE vb vb_broadcast_128(const uint8_t source[16]) { NQ_RETURN_BYTEWISE(source[i % 16]); }
/* Loads the 16 low nibbles, then the 16 high nibbles, one per byte. */
NQ_INLINE vb vb_load_split_nibbles(const uint8_t source[16]) {
    NQ_RETURN_BYTEWISE(source[i % 16] >> 4 * (i / 16) & 15);
}
/* Loads each byte's low nibble followed by its high nibble, one per byte. */
NQ_INLINE vb vb_load_interleaved_nibbles(const uint8_t source[16]) {
    NQ_RETURN_BYTEWISE(source[i / 2] >> 4 * (i % 2) & 15);
}
/* Expands 32 bits to bytes: 255 for a set bit and 0 for a clear one. */
NQ_INLINE vb vb_load_bits(const uint8_t source[4]) { NQ_RETURN_BYTEWISE(-(source[i / 8] >> i % 8 & 1)); }

/* Stores 32 16-bit values, given their upper and lower bytes. */
NQ_INLINE void vb_store_u16(uint16_t target[32], vb upper, vb lower, bool non_temporal) {
    for (int i = 0; i < 32; i++) target[i] = (uint16_t)(upper.at[i] << 8 | lower.at[i]);
}

/* Loads 32 int8 values into the highest byte of int32 lanes, which multiplies them by 2^24. Without `deinterleave` the
 * lanes are in memory order. With it, each pair of vectors holds the even and the odd elements of 2 * NQ_LANES
 * consecutive bytes, as vi_store_high_16 expects. In CUDA, this function and the next require NQ_LANES == 1. */
NQ_INLINE void vi_load_high_bytes(const uint8_t bytes[32], bool deinterleave, vi shifted[32]) {
    for (int i = 0; i < 32; i++) shifted[i] = vi_shift_left(bytes[i], 24);
}
/* Loads 32 bfloat16 values as float32, in the lane order of vi_load_high_bytes. */
NQ_INLINE void vf_load_bf16_run(const uint16_t source[32], bool deinterleave, vf values[32]) {
    for (int i = 0; i < 32; i++) values[i] = vf_from_bits(vi_shift_left(source[i], 16));
}

#endif
