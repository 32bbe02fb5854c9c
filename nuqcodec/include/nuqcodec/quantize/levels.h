/* The quantization levels of ggml's formats, and the range and rounding of their float16 scales.
 *
 * A level is a value that a code represents, in units of the scale and shifted so that the lowest level is 0:
 *
 *   dequantized = scale * (level - zero_level) + offset
 *
 * Levels are the integers from 0 to max_level, except in IQ4, where they are the codebook + 127. A position is a
 * real number on the same axis: position = (weight - offset) / scale + zero_level. */
#ifndef NUQCODEC_QUANTIZE_LEVELS_H
#define NUQCODEC_QUANTIZE_LEVELS_H

#include "../formats/format.h"

/* Returns the position of zero. 8-bit formats omit the code -128, since some of ggml's kernels cannot negate it. */
NQ_INLINE float nq_get_zero_level(const nq_format *format) {
    return format->code_kind == NQ_CODE_CODEBOOK || nq_get_bit_width(format->codes) == 8
               ? 127
               : (float)format->codes.zero_point;
}

/* Returns the highest level of a format whose levels are uniform. */
NQ_INLINE float nq_get_max_level(const nq_format *format) {
    return (float)NQ_MIN((1 << nq_get_bit_width(format->codes)) - 1, 254);
}

/* Returns the level nearest to `position`, and sets `code` to its index. That index is the stored code, except in
 * 8-bit formats, which store index - 127. */
NQ_INLINE vf nq_round_to_level(const nq_format *format, vf position, vi *code) {
    if (format->code_kind != NQ_CODE_CODEBOOK) {
        vf clamped = vf_clamp_from_zero(position, nq_get_max_level(format));
        *code = vf_round_to_int(clamped);
        return vf_round(clamped);
    }
    /* The codebook must be IQ4's. Bucket i is [17 + 14 i, 31 + 14 i). It contains the midpoint of levels i and i + 1
     * and no other midpoint, so one comparison selects between those two. */
    static const uint8_t levels[16] = NQ_IQ4_LEVELS(127);
    vi bucket = vf_truncate(vf_clamp_from_zero(vf_fma(position, vf_set(1 / 14.0f), vf_set(-17 / 14.0f)), 14));
    *code =
        bucket - vf_less(vf_from_int(vi_lookup(levels, bucket) + vi_lookup(levels, bucket + 1)), position + position);
    return vf_from_int(vi_lookup(levels, *code));
}

/* Rounds to the nearest float16, saturating, but away from zero below 2^-16, where subnormals are coarse. So rounding
 * never reduces a magnitude by more than 1 part in 512. */
NQ_INLINE vf nq_round_scale(vf v) {
    vf magnitude = vf_min(vf_abs(v), vf_set(NQ_F16_MAX));
    vi is_coarse = vf_less(magnitude, vf_set(0x1p-16f));
    return vf_round_f16(vf_copy_sign(magnitude + vf_select_or_zero(is_coarse, vf_set(0x1.FFp-26f)), v));
}

/* Returns the largest magnitude that a sub-block's scale or offset can have. */
NQ_INLINE float nq_get_max_scale(const nq_format *format) {
    if (!nq_has_sub_block_scales(format)) return NQ_F16_MAX;
    return NQ_F16_MAX *
           (float)NQ_MAX(nq_get_max_value(format->sub_block_scales), -nq_get_min_value(format->sub_block_scales));
}

#endif
