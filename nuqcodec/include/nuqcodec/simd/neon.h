/* The SIMD layer for AArch64 NEON. portable.h and scalar.h specify the operations. */
#ifndef NUQCODEC_SIMD_H
#define NUQCODEC_SIMD_H

#include <arm_neon.h>

#include "../base.h"

#define NQ_LANES 4
#define NQ_DOUBLE_LANES 2
typedef float64x2_t vd;
typedef float32x4_t vf;
typedef int32x4_t vi;
typedef struct {
    uint8x16_t first, second;
} vb;

NQ_INLINE vf vf_set(float value) { return vdupq_n_f32(value); }
NQ_INLINE vi vi_set(int32_t value) { return vdupq_n_s32(value); }
NQ_INLINE vi vf_to_bits(vf v) { return (vi)v; }
NQ_INLINE vf vf_from_bits(vi v) { return (vf)v; }
NQ_INLINE vi vf_truncate(vf v) { return vcvtq_s32_f32(v); }
NQ_INLINE vi vf_round_to_int(vf v) { return vcvtnq_s32_f32(v); }
NQ_INLINE vf vf_from_int(vi v) { return vcvtq_f32_s32(v); }

NQ_INLINE vf vf_compiler_barrier(vf v) { return v; }
NQ_INLINE vf vf_fma(vf a, vf b, vf c) { return vfmaq_f32(c, a, b); }
NQ_INLINE vf vf_round(vf v) { return vrndnq_f32(v); }
NQ_INLINE vi vi_min(vi a, vi b) { return vminq_s32(a, b); }
NQ_INLINE vi vi_max(vi a, vi b) { return vmaxq_s32(a, b); }
NQ_INLINE vi vi_shift_left(vi v, int bits) { return vshlq_s32(v, vi_set(bits)); }
NQ_INLINE vi vf_less(vf a, vf b) { return (vi)vcltq_f32(a, b); }
NQ_INLINE vi vf_less_equal(vf a, vf b) { return (vi)vcleq_f32(a, b); }
NQ_INLINE vf vf_shuffle_xor(vf v, int distance) { return distance == 2 ? vextq_f32(v, v, 2) : vrev64q_f32(v); }
NQ_INLINE bool vi_any(vi mask) { return vmaxvq_u32((uint32x4_t)mask); }
NQ_INLINE vf vf_select(vi mask, vf if_true, vf if_false) { return vbslq_f32((uint32x4_t)mask, if_true, if_false); }
/* FMIN and FMAX are not used, since they treat signed zeros and NaN differently from the other ISAs. */
NQ_INLINE vf vf_min(vf a, vf b) { return vf_select(vf_less(a, b), a, b); }
NQ_INLINE vf vf_max(vf a, vf b) { return vf_select(vf_less(b, a), a, b); }

NQ_INLINE vi vi_lookup(const uint8_t table[16], vi index) { return (vi)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)index); }

NQ_INLINE vf vf_from_doubles(const vd v[2]) { return vcvt_high_f32_f64(vcvt_f32_f64(v[0]), v[1]); }
NQ_INLINE void vd_gather_pairs(const void *records, size_t size, const int32_t *indices, vd *first, vd *second) {
    vd even = vld1q_f64((const double *)((const char *)records + indices[0] * size));
    vd odd = vld1q_f64((const double *)((const char *)records + indices[1] * size));
    *first = vzip1q_f64(even, odd), *second = vzip2q_f64(even, odd);
}

NQ_INLINE vf vf_load_bf16(const uint16_t *source) { return (vf)vshll_n_u16(vld1_u16(source), 16); }
NQ_INLINE vf vf_load_f16(const uint16_t *source) { return vcvt_f32_f16((float16x4_t)vld1_u16(source)); }
NQ_INLINE vf vf_set_f16(uint16_t bits) { return vcvt_f32_f16((float16x4_t)vdup_n_u16(bits)); }
NQ_INLINE vi vf_to_f16_bits(vf v) { return (vi)vmovl_u16((uint16x4_t)vcvt_f16_f32(v)); }
NQ_INLINE vf vf_round_f16(vf v) { return vcvt_f32_f16(vcvt_f16_f32(v)); }

/* `non_temporal` is ignored: Arm cores detect long sequences of stores and bypass the cache automatically. */
NQ_INLINE void vf_store_f32(float *target, vf v, bool non_temporal) { vst1q_f32(target, v); }
NQ_INLINE void vf_store_f16(uint16_t *target, vf a, vf b, bool non_temporal) {
    vst1q_u16(target, (uint16x8_t)vcvt_high_f16_f32(vcvt_f16_f32(a), b));
}
NQ_INLINE void vi_store_high_16(uint16_t *target, vi even, vi odd, bool non_temporal) {
    vst1q_u16(target, vtrn2q_u16((uint16x8_t)even, (uint16x8_t)odd));
}
NQ_INLINE void nq_fence_stores(void) {}

NQ_INLINE void nq_transpose_4x4(const vi in[4], vi out[4]) {
    vi low02 = vzip1q_s32(in[0], in[2]), high02 = vzip2q_s32(in[0], in[2]);
    vi low13 = vzip1q_s32(in[1], in[3]), high13 = vzip2q_s32(in[1], in[3]);
    out[0] = vzip1q_s32(low02, low13);
    out[1] = vzip2q_s32(low02, low13);
    out[2] = vzip1q_s32(high02, high13);
    out[3] = vzip2q_s32(high02, high13);
}
NQ_INLINE void vi_load_columns(const uint8_t *source, size_t stride, vi columns[4]) {
    vi rows[4];
    NQ_UNROLL
    for (int r = 0; r < 4; r++) rows[r] = (vi)vld1q_u8(source + r * stride);
    nq_transpose_4x4(rows, columns);
}
NQ_INLINE void vi_store_columns(uint8_t *target, size_t stride, const vi columns[4]) {
    vi rows[4];
    nq_transpose_4x4(columns, rows);
    NQ_UNROLL
    for (int r = 0; r < 4; r++) vst1q_u8(target + r * stride, (uint8x16_t)rows[r]);
}

/* Applies a binary intrinsic to both registers of a vb. */
#define NQ_MAP_REGISTER_PAIR(operation, a, b) ((vb){operation((a).first, (b).first), operation((a).second, (b).second)})

NQ_INLINE vb vb_set(int value) { return (vb){vdupq_n_u8((uint8_t)value), vdupq_n_u8((uint8_t)value)}; }
NQ_INLINE vb vb_set_128(uint64_t low, uint64_t high) {
    uint8x16_t bytes = vcombine_u8(vcreate_u8(low), vcreate_u8(high));
    return (vb){bytes, bytes};
}
NQ_INLINE vb vb_and(vb a, vb b) { return NQ_MAP_REGISTER_PAIR(vandq_u8, a, b); }
NQ_INLINE vb vb_or(vb a, vb b) { return NQ_MAP_REGISTER_PAIR(vorrq_u8, a, b); }
NQ_INLINE vb vb_add(vb a, vb b) { return NQ_MAP_REGISTER_PAIR(vaddq_u8, a, b); }
NQ_INLINE vb vb_min(vb a, vb b) { return NQ_MAP_REGISTER_PAIR(vminq_u8, a, b); }
NQ_INLINE vb vb_lookup(vb table, vb index) { return NQ_MAP_REGISTER_PAIR(vqtbl1q_u8, table, index); }
NQ_INLINE vb vb_extract_field(vb v, int from, int bits, int to) {
    int8x16_t left_shift = vdupq_n_s8((int8_t)(to - from));
    if (from != to) v = (vb){vshlq_u8(v.first, left_shift), vshlq_u8(v.second, left_shift)};
    return vb_and(v, vb_set(((1 << bits) - 1) << to));
}

NQ_INLINE vb vb_broadcast_128(const uint8_t source[16]) { return (vb){vld1q_u8(source), vld1q_u8(source)}; }
NQ_INLINE vb vb_load_split_nibbles(const uint8_t source[16]) {
    uint8x16_t bytes = vld1q_u8(source);
    return (vb){vandq_u8(bytes, vdupq_n_u8(15)), vshrq_n_u8(bytes, 4)};
}
NQ_INLINE vb vb_load_interleaved_nibbles(const uint8_t source[16]) {
    vb split = vb_load_split_nibbles(source);
    return (vb){vzip1q_u8(split.first, split.second), vzip2q_u8(split.first, split.second)};
}
NQ_INLINE vb vb_load_bits(const uint8_t source[4]) {
    uint8x16_t bit = (uint8x16_t)vdupq_n_u64(0x8040201008040201);
    return (vb){vtstq_u8(vcombine_u8(vdup_n_u8(source[0]), vdup_n_u8(source[1])), bit),
                vtstq_u8(vcombine_u8(vdup_n_u8(source[2]), vdup_n_u8(source[3])), bit)};
}

NQ_INLINE uint8x16_t nq_pack_low_bytes(const vi v[4]) {
    return vuzp1q_u8((uint8x16_t)vuzp1q_u16((uint16x8_t)v[0], (uint16x8_t)v[1]),
                     (uint8x16_t)vuzp1q_u16((uint16x8_t)v[2], (uint16x8_t)v[3]));
}
NQ_INLINE vb vb_from_ints(const vi v[8]) { return (vb){nq_pack_low_bytes(v), nq_pack_low_bytes(v + 4)}; }

NQ_INLINE void vb_split_u16(const uint16_t values[16], vb *upper, vb *lower) {
    const uint8x16x2_t bytes = vld2q_u8((const uint8_t *)values);
    *lower = (vb){bytes.val[0], bytes.val[0]}, *upper = (vb){bytes.val[1], bytes.val[1]};
}
NQ_INLINE void vb_store_u16(uint16_t target[32], vb upper, vb lower, bool non_temporal) {
    const uint8x16x2_t first = {{lower.first, upper.first}}, second = {{lower.second, upper.second}};
    vst2q_u8((uint8_t *)target, first);
    vst2q_u8((uint8_t *)(target + 16), second);
}
NQ_INLINE void vi_load_high_bytes(const uint8_t bytes[32], bool deinterleave, vi shifted[8]) {
    const vi lanes = {0, 1, 2, 3};
    NQ_UNROLL
    for (int i = 0; i < 8; i++) {
        vi byte = deinterleave ? lanes + lanes + vi_set(i % 2 + 4 * (i & 2)) : lanes + vi_set(4 * (i % 4));
        shifted[i] = (vi)vqtbl1q_u8(vld1q_u8(bytes + i / 4 * 16), (uint8x16_t)(byte << 24 | 0x808080));
    }
}
NQ_INLINE void vf_load_bf16_run(const uint16_t source[32], bool deinterleave, vf values[8]) {
    const uint16x8_t zero = vdupq_n_u16(0);
    NQ_UNROLL
    for (int i = 0; i < 4; i++) {
        uint16x8_t words = vld1q_u16(source + 8 * i);
        values[2 * i] = (vf)(deinterleave ? vtrn1q_u16(zero, words) : vzip1q_u16(zero, words));
        values[2 * i + 1] = (vf)(deinterleave ? vtrn2q_u16(zero, words) : vzip2q_u16(zero, words));
    }
}

#include "derived.h"
#endif
