/* The objective that the encoders of ggml's formats minimize over a tile:
 *
 *   sum_i importance[i] * sqrt(2 * mean(x^2) + x[i]^2) * (x[i] - dequantized[i])^2
 *
 * where the mean is over the tile, and the importance is 1 if none is given. Omitting the square root, the magnitude
 * weight, would lower the mean squared error, but lowers the accuracy of some models. */
#ifndef NUQCODEC_QUANTIZE_OBJECTIVE_H
#define NUQCODEC_QUANTIZE_OBJECTIVE_H

#define NQ_EPSILON 1e-12f /* prevents divisions by zero; far below the smallest float16 */

/* Returns 1 / (2 * mean_square), the `normalizer` of nq_compute_magnitude_weight. */
NQ_INLINE vf nq_compute_weight_normalizer(vf mean_square) { return 0.5f / (mean_square + NQ_EPSILON * NQ_EPSILON); }

/* Approximates sqrt(1 + square * normalizer), which lies in [1, 12]. It is proportional to the magnitude weight, and
 * only ratios within a tile matter.
 *
 * Halving the exponent gives the square root to within 3% of a constant factor, which barely moves the optimum. An
 * exact square root would cost as much as evaluating two range candidates. */
NQ_INLINE vf nq_compute_magnitude_weight(vf square, vf normalizer) {
    return vf_from_bits((vf_to_bits(vf_fma(square, normalizer, vf_set(1))) >> 1) + (127 << 22));
}

#endif
