/* Quantizes sub-block scales and offsets to the values that a format can store, and selects a block's super-scale. */
#ifndef NUQCODEC_QUANTIZE_BLOCK_SCALE_QUANTIZER_H
#define NUQCODEC_QUANTIZE_BLOCK_SCALE_QUANTIZER_H

#include "transposed_tile.h"

/* In a format with sub-block scales, the representable values are scale_code * super_scale. A block has one quantizer
 * for its scales, whose super-scale is ggml's d, and one for its offsets, whose super-scale is -dmin. Other formats
 * store any float16, and ignore the quantizer. */
typedef struct {
    vf super_scale, inverse_super_scale; /* equal in all lanes of a tile */
} nq_scale_quantizer;

/* Returns the quantizer for `super_scale` rounded to float16. */
NQ_INLINE nq_scale_quantizer nq_make_scale_quantizer(vf super_scale) {
    vf rounded = nq_round_scale(super_scale);
    return NQ_LITERAL(nq_scale_quantizer){rounded, vf_reciprocal_or_zero(rounded)};
}

/* Returns the scale code nearest to `value`, as a float and without the zero point. */
NQ_INLINE vf nq_compute_scale_code(const nq_format *format, nq_scale_quantizer quantizer, vf value) {
    return vf_round(vf_clamp(value * quantizer.inverse_super_scale, (float)nq_get_min_value(format->sub_block_scales),
                             (float)nq_get_max_value(format->sub_block_scales)));
}

/* Returns the representable scale or offset nearest to `value`. */
NQ_INLINE vf nq_quantize_scale(const nq_format *format, nq_scale_quantizer quantizer, vf value) {
    if (nq_has_sub_block_scales(format)) return nq_compute_scale_code(format, quantizer, value) * quantizer.super_scale;
    return vf_round_f16(vf_clamp(value, -NQ_F16_MAX, NQ_F16_MAX));
}

/* Returns whether all offsets in a block have one sign. K-quants store them as unsigned multiples of one super-scale,
 * which is negative for weights on both sides of zero. */
NQ_INLINE bool nq_has_unsigned_offset_codes(const nq_format *format) {
    return format->has_min && nq_has_sub_block_scales(format);
}

/* Returns the scale code of largest magnitude. It is negative where scale codes are signed. */
NQ_INLINE float nq_get_extreme_scale_code(const nq_format *format) {
    return (float)(format->has_min ? nq_get_max_value(format->sub_block_scales)
                                   : nq_get_min_value(format->sub_block_scales));
}

/* Selects the super-scale that minimizes sum(curvature * (quantized value - value)^2) over a block's sub-blocks.
 *
 * `values` (the ideal scales or offsets) and `curvature` have one vector per batch. `extreme_value` is the value of
 * largest magnitude. The `candidate_count` candidates map it to the extreme scale code and to evenly spaced smaller
 * codes. If there are several, the best is then refitted by least squares, with its scale codes fixed. */
NQ_INLINE nq_scale_quantizer nq_select_super_scale(const nq_format *format, int candidate_count, const vf *values,
                                                   const vf *curvature, vf extreme_value) {
    const float extreme_code = nq_get_extreme_scale_code(format);
    const float code_step = extreme_code / (fabsf(extreme_code) > 32 ? 64 : 32);
    if (candidate_count == 1) return nq_make_scale_quantizer(extreme_value / extreme_code);
    vf best_super_scale = vf_set(0), terms[NQ_MAX_BATCHES], denominators[NQ_MAX_BATCHES];
    vf min_error = vf_set(INFINITY);
    NQ_NO_UNROLL
    for (int i = 0; i < candidate_count; i++) {
        nq_scale_quantizer candidate = nq_make_scale_quantizer(extreme_value / (extreme_code - code_step * (float)i));
        NQ_FOR_EACH_BATCH_UNROLLED(format, batch) {
            vf rounding_error = nq_quantize_scale(format, candidate, values[batch]) - values[batch];
            terms[batch] = curvature[batch] * rounding_error * rounding_error;
        }
        vf error = nq_reduce_tile_add(format, terms);
        best_super_scale = vf_select(vf_less(error, min_error), candidate.super_scale, best_super_scale);
        min_error = vf_min(error, min_error);
    }
    const nq_scale_quantizer best = {best_super_scale, vf_reciprocal_or_zero(best_super_scale)};
    NQ_FOR_EACH_BATCH_UNROLLED(format, batch) {
        vf code = nq_compute_scale_code(format, best, values[batch]);
        terms[batch] = curvature[batch] * code * (values[batch] - code * best_super_scale);
        denominators[batch] = curvature[batch] * code * code;
    }
    vf refitted =
        best_super_scale + nq_reduce_tile_add(format, terms) / (nq_reduce_tile_add(format, denominators) + NQ_EPSILON);
    refitted = vf_round_f16(vf_clamp(refitted, -NQ_F16_MAX, NQ_F16_MAX));
    return NQ_LITERAL(nq_scale_quantizer){refitted, vf_reciprocal_or_zero(refitted)};
}

#endif
