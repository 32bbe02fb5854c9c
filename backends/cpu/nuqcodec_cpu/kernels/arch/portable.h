/* The matmul's SIMD operations in portable C. This file defines their semantics; every ISA gives the same results.
 *
 * In the int8 dot product, a vb holds four consecutive weight codes from each of a panel's eight rows: one step along
 * K. Activation codes are in [-127, 127]. */
#ifndef NUQCODEC_CPU_ARCH_H
#define NUQCODEC_CPU_ARCH_H

#include "nuqcodec/simd/portable.h"
#include "common.h"

/* One step of weight codes, in the form that the ISA's dot product takes. It is reused for every row of x. */
typedef vb nq_dot_codes;
NQ_INLINE nq_dot_codes nq_prepare_dot_codes(vb codes, nq_code_type code_type) {
    return vb_add(codes, vb_set(-code_type.zero_point));
}

/* An integer sub-block scale for each weight row: signed byte `index` of the row's four in `source`. */
typedef nq_i32_per_row nq_dot_scale;
NQ_INLINE nq_dot_scale nq_prepare_dot_scale(vb source, int index) { return nq_extract_i8(source, index); }

/* Computes each weight row's dot product with sub-block `sub_block` of `x_run`, which is 4 * step_count columns long.
 * `codes` holds the eight steps of the run, and the zero point is subtracted from them. If `scale` is null, sets
 * sums = dot; otherwise sums += scale * dot. */
NQ_INLINE void nq_dot_i8(const nq_dot_codes *codes, nq_code_type code_type, int step_count, const nq_int8_run *x_run,
                         int sub_block, const nq_dot_scale *scale, nq_i32_per_row *sums) {
    for (int row = 0; row < 8; row++) {
        int32_t sum = 0;
        for (int i = 4 * step_count * sub_block; i < 4 * step_count * (sub_block + 1); i++)
            sum += (int8_t)codes[i / 4].at[4 * row + i % 4] * x_run->codes[i];
        sums->vectors[row] = scale ? sums->vectors[row] + sum * scale->vectors[row] : sum;
    }
}

/* vb_interleave may permute its result, as x86's in-lane unpack instructions do. Applying vb_permute_for_interleave to
 * its inputs compensates for that. If NQ_CAN_PERMUTE_X, the activations may be stored in the permuted order instead. */
#define NQ_CAN_PERMUTE_X false
NQ_INLINE vb vb_permute_for_interleave(vb v) { return v; }

/* Combines 32 low bytes and 32 high bytes into 32 int16 values. */
NQ_INLINE void vb_interleave(vb low_bytes, vb high_bytes, vb values[2]) {
    for (int i = 0; i < 32; i++)
        values[i / 16].at[i % 16 * 2] = low_bytes.at[i], values[i / 16].at[i % 16 * 2 + 1] = high_bytes.at[i];
}

/* The inverse of vb_interleave. */
NQ_INLINE void vb_deinterleave(const vb values[2], vb *low_bytes, vb *high_bytes) {
    for (int i = 0; i < 32; i++)
        low_bytes->at[i] = values[i / 16].at[i % 16 * 2], high_bytes->at[i] = values[i / 16].at[i % 16 * 2 + 1];
}

/* Loads 16-byte chunks that are `stride` bytes apart. Chunk indices are clamped to `last_index`. */
NQ_INLINE vb vb_load_strided(const uint8_t *source, size_t stride, size_t last_index) {
    NQ_RETURN_BYTEWISE(source[NQ_MIN(last_index, (size_t)i / 16) * stride + i % 16]);
}
NQ_INLINE vb vb_max(vb a, vb b) { NQ_RETURN_BYTEWISE(NQ_MAX(a.at[i], b.at[i])); }
NQ_INLINE vb vb_subtract(vb a, vb b) { NQ_RETURN_BYTEWISE(a.at[i] - b.at[i]); }
/* Multiplies each byte of v by the sign (-1, 0 or 1) of the corresponding int8 in `signs`. */
NQ_INLINE vb vb_apply_sign(vb v, vb signs) {
    NQ_RETURN_BYTEWISE(signs.at[i] & 128 ? -v.at[i] : signs.at[i] ? v.at[i] : 0);
}
/* Multiplies int16 values by Q15 fixed-point fractions, with rounding, as PMULHRSW does. */
NQ_INLINE vb vb_multiply_q15(vb values, vb fractions) {
    for (int i = 0; i < 32; i += 2)
        nq_put_u16(
            values.at + i,
            (uint16_t)(((int16_t)nq_get_u16(values.at + i) * (int16_t)nq_get_u16(fractions.at + i) + 0x4000) >> 15));
    return values;
}
/* Returns the maximum of the first 16 unsigned bytes. */
NQ_INLINE int vb_reduce_max_16(vb v) {
    int max_value = 0;
    for (int i = 0; i < 16; i++) max_value = NQ_MAX(max_value, v.at[i]);
    return max_value;
}

/* Returns an integer whose bit i is set if lane i of a comparison's result is true. */
NQ_INLINE unsigned vi_movemask(vi mask) { return mask & 1; }

/* Narrows 16 int32 values to int16. */
NQ_INLINE vb vb_narrow_to_i16(const vi v[16 / NQ_LANES]) {
    vb values;
    for (int i = 0; i < 16; i++) nq_put_u16(values.at + 2 * i, (uint16_t)v[i]);
    return values;
}

/* Multiplies 16 pairs of int16, and adds two products to each of the eight sums, as PMADDWD does. */
NQ_INLINE void nq_dot_i16(vb a, vb b, nq_i32_per_row *sums) {
    for (int i = 0; i < 16; i++)
        sums->vectors[i / 2] += (int16_t)nq_get_u16(a.at + 2 * i) * (int16_t)nq_get_u16(b.at + 2 * i);
}

#endif
