/* Evaluates one candidate scale and offset per sub-block. A single pass rounds the weights to levels and accumulates
 * sufficient statistics. From those, the error of the same levels under any other scale and offset has a closed form.
 *
 * With x and w from transposed_tile.h, each weight has
 *
 *   position = x * inverse_scale + bias
 *   r        = position - level          the rounding residual; in affine formats, minus its weighted mean
 *   q        = x * inverse_scale - r     the level relative to the zero level or, in affine formats, the mean level
 *
 * The usual statistics are sums over q. Sums over r cost one more operation per weight, but avoid computing the error
 * as a small difference of large sums, where one outlier causes catastrophic cancellation. */
#ifndef NUQCODEC_QUANTIZE_BLOCK_CANDIDATE_STATS_H
#define NUQCODEC_QUANTIZE_BLOCK_CANDIDATE_STATS_H

#include "transposed_tile.h"

/* One sub-block per lane. */
typedef struct {
    vf inverse_scale;    /* with which the weights were rounded */
    vf sum_wrr, sum_wrx; /* sum(w r r) and sum(w r x) */
    vf mean_level;       /* weighted by w; affine formats only */
    vf scale;            /* 1 / inverse_scale at first; the optimum for these levels after nq_solve_scale */
} nq_candidate_stats;

/* Returns sum(w q q), the coefficient of scale^2 in the error. */
NQ_INLINE vf nq_compute_scale_curvature(const nq_transposed_tile *tile, int batch, const nq_candidate_stats *stats) {
    return vf_fma(stats->inverse_scale,
                  vf_fma(stats->inverse_scale, tile->sum_wxx[batch], -stats->sum_wrx) - stats->sum_wrx, stats->sum_wrr);
}

/* Sets stats->scale to the least-squares solution sum(w q x) / sum(w q q). A small regularization toward the previous
 * value leaves it unchanged where every q is zero. */
NQ_INLINE void nq_solve_scale(const nq_transposed_tile *tile, int batch, nq_candidate_stats *stats) {
    vf regularization = tile->sum_w[batch] * 1e-5f;
    vf sum_wqx = vf_fma(stats->inverse_scale, tile->sum_wxx[batch], -stats->sum_wrx);
    stats->scale = vf_fma(regularization, stats->scale, sum_wqx) /
                   (nq_compute_scale_curvature(tile, batch, stats) + regularization);
}

/* Rounds the sub-blocks of `batch` and returns their statistics. `inverse_scale` is 1 / scale, and `bias` is the
 * position of x = 0: the zero level or, in affine formats, the position of the sub-block's mean. */
NQ_INLINE nq_candidate_stats nq_evaluate_candidate(const nq_format *format, const nq_transposed_tile *tile, int batch,
                                                   vf scale, vf inverse_scale, vf bias) {
    const vf *x = tile->x + batch * format->sub_block_size, *w = tile->w + batch * format->sub_block_size,
             zero = vf_set(0);
    vf sum_wrr[2] = {zero, zero}, sum_wrx[2] = {zero, zero}, sum_wr[2] = {zero, zero};
    NQ_NO_UNROLL_ON_CPU
    for (int j = 0; j < format->sub_block_size; j += 4) {
        vf r[4];
        NQ_UNROLL
        for (int c = 0; c < 4; c++) r[c] = vf_compiler_barrier(vf_fma(x[j + c], inverse_scale, bias));
        NQ_UNROLL
        for (int c = 0; c < 4; c++) {
            vi code;
            r[c] = vf_compiler_barrier(r[c] - nq_round_to_level(format, r[c], &code));
        }
        NQ_UNROLL
        for (int c = 0; c < 4; c++) {
            vf wr = w[j + c] * r[c];
            sum_wrr[c % 2] = vf_compiler_barrier(vf_fma(wr, r[c], sum_wrr[c % 2]));
            sum_wrx[c % 2] = vf_compiler_barrier(vf_fma(wr, x[j + c], sum_wrx[c % 2]));
            if (format->has_min) sum_wr[c % 2] = vf_compiler_barrier(sum_wr[c % 2] + wr);
        }
    }
    /* sum_wrr is increased by more than its floating-point error. Otherwise a candidate that clips heavily, and so has
     * large residuals, could be selected because of that error. */
    nq_candidate_stats stats = {inverse_scale, (sum_wrr[0] + sum_wrr[1]) * (1 + 0x1p-20f), sum_wrx[0] + sum_wrx[1],
                                bias, scale};
    if (format->has_min) {
        vf mean_residual = (sum_wr[0] + sum_wr[1]) * (1.0f / tile->sum_w[batch]);
        stats.sum_wrr = stats.sum_wrr - mean_residual * (sum_wr[0] + sum_wr[1]);
        stats.mean_level = bias - mean_residual;
    }
    return stats;
}

/* Returns the offset that minimizes the error of the candidate's levels under `scale`. Affine formats only. */
NQ_INLINE vf nq_solve_offset(const nq_transposed_tile *tile, int batch, const nq_candidate_stats *stats, vf scale) {
    return vf_fma(-scale, stats->mean_level, tile->mean[batch]);
}

/* Returns the error of the candidate's levels under `scale` and the optimal offset for it. This expands
 * sum(w (x - scale * q)^2), using x - scale * q = scale * r + (1 - scale * inverse_scale) * x. */
NQ_INLINE vf nq_compute_scale_error(const nq_transposed_tile *tile, int batch, const nq_candidate_stats *stats,
                                    vf scale) {
    vf relative_scale_error = vf_fma(-scale, stats->inverse_scale, vf_set(1));
    return vf_fma(scale, vf_fma(scale, stats->sum_wrr, (relative_scale_error + relative_scale_error) * stats->sum_wrx),
                  relative_scale_error * relative_scale_error * tile->sum_wxx[batch]);
}

/* Returns the additional error when the offset differs from the optimal one by `deviation`. */
NQ_INLINE vf nq_compute_offset_error(const nq_transposed_tile *tile, int batch, vf deviation) {
    return deviation * deviation * tile->sum_w[batch];
}

#endif
