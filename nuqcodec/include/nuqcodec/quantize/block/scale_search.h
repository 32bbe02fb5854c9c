/* Searches for the scale and offset of each sub-block in a tile that minimize the error of objective.h. It replaces
 * ggml's make_qx_quants and make_qkx2_quants. An affine format is one with has_min; the others have no offsets.
 *
 * One pass (nq_run_search_pass) has four steps, whose candidate counts search_config.h sets:
 *
 *   1. Evaluate range candidates: tuned mappings of a sub-block's range onto the levels (range_candidates.h). Each
 *      rounds the weights once, and yields a least-squares scale and offset (candidate_stats.h).
 *   2. If the format has sub-block scales, select the super-scales d and dmin from the best candidate of each
 *      sub-block (scale_quantizer.h).
 *   3. Quantize every candidate's scale and offset, and keep the pair with the lowest error. This uses the statistics
 *      of step 1, and does not read the weights again.
 *   4. In the extended search only, round the weights again with that pair and with its neighboring scale codes.
 *
 * nq_search_scales, the entry point, runs one to three passes (at NQ_BEST, at least two). Each lane holds one
 * sub-block, and array arguments have one vector per batch (transposed_tile.h). */
#ifndef NUQCODEC_QUANTIZE_BLOCK_SCALE_SEARCH_H
#define NUQCODEC_QUANTIZE_BLOCK_SCALE_SEARCH_H

#include "scale_quantizer.h"
#include "search_config.h"
#include "candidate_stats.h"

typedef struct {
    nq_scale_quantizer scale_quantizer, offset_quantizer; /* formats with sub-block scales only */
    vf scale[NQ_MAX_BATCHES], offset[NQ_MAX_BATCHES];     /* representable in the format */
    vf error[NQ_MAX_BATCHES];
    vf ideal_error[NQ_MAX_BATCHES]; /* the error after step 1, with unquantized scales and offsets */
} nq_scale_solution;

/* Returns each tile's sum of its sub-blocks' `errors`, weighted by their importance. */
NQ_INLINE vf nq_sum_tile_error(const nq_format *format, const nq_transposed_tile *tile, const vf *errors) {
    vf weighted[NQ_MAX_BATCHES];
    NQ_FOR_EACH_BATCH_UNROLLED(format, batch) weighted[batch] = errors[batch] * tile->importance[batch];
    return nq_reduce_tile_add(format, weighted);
}

/* Pairs the representable `scale` with the best representable offset for the candidate's levels, and stores the pair
 * in the lanes of `solution` where it lowers the error. */
NQ_INLINE void nq_update_solution(const nq_format *format, const nq_transposed_tile *tile, int batch,
                                  const nq_candidate_stats *stats, vf scale, nq_scale_solution *solution) {
    vf error = nq_compute_scale_error(tile, batch, stats, scale), offset = vf_set(0);
    if (format->has_min) {
        vf ideal_offset = nq_solve_offset(tile, batch, stats, scale);
        offset = nq_quantize_scale(format, solution->offset_quantizer, ideal_offset);
        error = error + nq_compute_offset_error(tile, batch, offset - ideal_offset);
    }
    vi is_better = vf_less(error, solution->error[batch]);
    solution->error[batch] = vf_select(is_better, error, solution->error[batch]);
    solution->scale[batch] = vf_select(is_better, scale, solution->scale[batch]);
    solution->offset[batch] = vf_select(is_better, offset, solution->offset[batch]);
}

/* Step 1, for one batch. Fills candidates[range_count + sweep_count]. Returns the candidate with the lowest error
 * under its unquantized scale, and stores that error in `ideal_error`.
 *
 * The range is [range_min, max] in affine formats, and otherwise from zero to the weight of largest magnitude. With
 * `nonpositive_offsets`, a candidate's error includes the cost of clamping a positive offset to zero. */
NQ_INLINE nq_candidate_stats nq_evaluate_range_candidates(const nq_format *format, nq_search_config config,
                                                          const nq_transposed_tile *tile, int batch, vf range_min,
                                                          bool nonpositive_offsets, nq_candidate_stats *candidates,
                                                          vf *ideal_error) {
    const vf range_max = tile->max[batch];
    vf range =
        format->has_min ? range_max - range_min : vf_select(vf_less(-range_min, range_max), range_max, range_min);
    range = vf_select(vf_less(vf_abs(range), vf_set(NQ_EPSILON)), vf_set(NQ_EPSILON), range);
    const vf inverse_range = 1.0f / range, mean_above_min = tile->mean[batch] - range_min;
    NQ_NO_UNROLL
    for (int i = 0; i < config.range_count + config.sweep_count; i++) {
        nq_range_candidate mapping = nq_get_range_candidate(format, config, i);
        vf inverse_scale = inverse_range * mapping.length, bias = vf_set(nq_get_zero_level(format));
        if (format->has_min) bias = vf_fma(mean_above_min, inverse_scale, vf_set(mapping.start));
        candidates[i] = nq_evaluate_candidate(format, tile, batch, range * (1 / mapping.length), inverse_scale, bias);
    }
    NQ_NO_UNROLL
    for (int i = 0; i < config.range_count + config.sweep_count; i++) nq_solve_scale(tile, batch, candidates + i);
    nq_candidate_stats best = {0};
    vf min_error = vf_set(INFINITY);
    vf tolerance = tile->sum_wxx[batch] * 1e-12f; /* smaller error reductions keep the earlier candidate */
    NQ_NO_UNROLL
    for (int i = 0; i < config.range_count + config.sweep_count; i++) {
        vf error = nq_compute_scale_error(tile, batch, candidates + i, candidates[i].scale);
        if (nonpositive_offsets)
            error = error + nq_compute_offset_error(
                                tile, batch,
                                vf_max(nq_solve_offset(tile, batch, candidates + i, candidates[i].scale), vf_set(0)));
        vi is_better = vf_less(error + tolerance, min_error);
        min_error = vf_select(is_better, error, min_error);
#define NQ_UPDATE_BEST(field) best.field = vf_select(is_better, candidates[i].field, best.field)
        NQ_UPDATE_BEST(inverse_scale), NQ_UPDATE_BEST(sum_wrr), NQ_UPDATE_BEST(sum_wrx);
        NQ_UPDATE_BEST(mean_level), NQ_UPDATE_BEST(scale);
    }
    *ideal_error = min_error;
    return best;
}

/* Step 2. Sets solution->scale_quantizer from the `best` candidates. In affine formats, unless
 * `keep_offset_quantizer`, then sets solution->offset_quantizer from the optimal offsets for the quantized scales. */
NQ_INLINE void nq_select_scale_quantizers(const nq_format *format, nq_search_config config,
                                          const nq_transposed_tile *tile, const nq_candidate_stats *best,
                                          bool keep_offset_quantizer, nq_scale_solution *solution) {
    vf values[NQ_MAX_BATCHES], curvature[NQ_MAX_BATCHES];
    NQ_FOR_EACH_BATCH_UNROLLED(format, batch) {
        values[batch] = best[batch].scale;
        curvature[batch] =
            vf_max(nq_compute_scale_curvature(tile, batch, best + batch), vf_set(0)) * tile->importance[batch];
    }
    vf max_value = nq_reduce_tile_max(format, values);
    vf min_value = format->has_min ? vf_set(0) : nq_reduce_tile_min(format, values);
    solution->scale_quantizer = nq_select_super_scale(format, config.super_scale_count, values, curvature,
                                                      vf_select(vf_less(max_value, -min_value), min_value, max_value));
    if (!format->has_min || keep_offset_quantizer) return;
    NQ_FOR_EACH_BATCH_UNROLLED(format, batch) {
        values[batch] = nq_solve_offset(tile, batch, best + batch,
                                        nq_quantize_scale(format, solution->scale_quantizer, best[batch].scale));
        curvature[batch] = tile->sum_w[batch] * tile->importance[batch];
    }
    min_value = nq_reduce_tile_min(format, values);
    solution->offset_quantizer =
        nq_select_super_scale(format, config.super_scale_count, values, curvature, vf_min(min_value, vf_set(0)));
}

/* Returns the `bias` of nq_evaluate_candidate for a given scale and offset. */
NQ_INLINE vf nq_compute_bias(const nq_format *format, const nq_transposed_tile *tile, int batch, vf inverse_scale,
                             vf offset) {
    return format->has_min ? (tile->mean[batch] - offset) * inverse_scale : vf_set(nq_get_zero_level(format));
}

/* Step 4, for one batch. Each neighbor is tested with its own scale, and with the quantized optimum for its levels. */
NQ_INLINE void nq_search_neighbors(const nq_format *format, nq_search_config config, const nq_transposed_tile *tile,
                                   int batch, nq_scale_solution *solution) {
    const vf initial_scale = solution->scale[batch], initial_offset = solution->offset[batch];
    NQ_NO_UNROLL
    for (int i = 0; i < config.neighbor_count; i++) {
        vf scale = initial_scale, offset = initial_offset;
        if (nq_has_sub_block_scales(format)) {
            scale = nq_quantize_scale(format, solution->scale_quantizer,
                                      scale + solution->scale_quantizer.super_scale * nq_neighbor_steps[i].scale);
            if (format->has_min) {
                /* This offset keeps the middle of the dequantized range fixed as the scale changes. */
                vf centered = offset + (initial_scale - scale) * (nq_get_max_level(format) / 2);
                offset =
                    nq_quantize_scale(format, solution->offset_quantizer,
                                      centered + solution->offset_quantizer.super_scale * nq_neighbor_steps[i].offset);
            }
        }
        vf inverse_scale = vf_reciprocal_or_zero(scale);
        nq_candidate_stats stats = nq_evaluate_candidate(format, tile, batch, scale, inverse_scale,
                                                         nq_compute_bias(format, tile, batch, inverse_scale, offset));
        nq_solve_scale(tile, batch, &stats);
        nq_update_solution(format, tile, batch, &stats, scale, solution);
        nq_update_solution(format, tile, batch, &stats,
                           nq_quantize_scale(format, solution->scale_quantizer, stats.scale), solution);
    }
}

/* Runs steps 1 to 4 and overwrites `solution`. `range_min` is the lower end of each sub-block's range. With
 * `keep_offset_quantizer`, solution->offset_quantizer is an input. */
NQ_INLINE void nq_run_search_pass(const nq_format *format, nq_search_config config, const nq_transposed_tile *tile,
                                  const vf *range_min, bool keep_offset_quantizer, nq_scale_solution *solution) {
    nq_candidate_stats candidates[NQ_MAX_BATCHES][NQ_MAX_RANGE_CANDIDATES + NQ_SWEEP_COUNT], best[NQ_MAX_BATCHES];
    NQ_FOR_EACH_BATCH(format, batch)
        best[batch] = nq_evaluate_range_candidates(format, config, tile, batch, range_min[batch],
                                                   nq_has_unsigned_offset_codes(format) && !keep_offset_quantizer,
                                                   candidates[batch], solution->ideal_error + batch);
    if (nq_has_sub_block_scales(format))
        nq_select_scale_quantizers(format, config, tile, best, keep_offset_quantizer, solution);
    /* Step 3, starting from the solution that dequantizes every weight to zero. */
    NQ_FOR_EACH_BATCH(format, batch) {
        solution->scale[batch] = solution->offset[batch] = vf_set(0);
        solution->error[batch] = tile->sum_wxx[batch] + nq_compute_offset_error(tile, batch, tile->mean[batch]);
        NQ_NO_UNROLL
        for (int i = 0; i < config.range_count + config.sweep_count; i++)
            nq_update_solution(format, tile, batch, &candidates[batch][i],
                               nq_quantize_scale(format, solution->scale_quantizer, candidates[batch][i].scale),
                               solution);
    }
    if (!config.neighbor_count) return;
    NQ_FOR_EACH_BATCH(format, batch) nq_search_neighbors(format, config, tile, batch, solution);
}

/* Sets each `range_min` to the representable offset at or just below the sub-block's minimum. Quantizing the offset
 * then adds no error, and the scale covers the remaining range. For K-quants, also sets `offset_quantizer`; its
 * super-scale is positive if all weights are. */
NQ_INLINE void nq_align_ranges_to_offsets(const nq_format *format, const nq_transposed_tile *tile, vf *range_min,
                                          nq_scale_quantizer *offset_quantizer) {
    if (nq_has_sub_block_scales(format)) {
        vf tile_min = nq_reduce_tile_min(format, tile->min);
        /* Lowered by float16's relative rounding error, so that the rounded offset is at most its `tile->min`. */
        vf extreme_offset =
            vf_select(vf_less(vf_set(0), tile_min), nq_reduce_tile_max(format, tile->min) * (1 - 0x1p-11f),
                      tile_min * (1 + 0x1p-11f));
        *offset_quantizer = nq_make_scale_quantizer(extreme_offset / nq_get_extreme_scale_code(format));
    }
    NQ_FOR_EACH_BATCH(format, batch) {
        vf nearest = nq_quantize_scale(format, *offset_quantizer, tile->min[batch]);
        /* About the distance to the next lower representable offset. */
        vf spacing = nq_has_sub_block_scales(format) ? vf_abs(offset_quantizer->super_scale)
                                                     : vf_fma(vf_abs(nearest), vf_set(0x1.8p-11f), vf_set(0x1p-24f));
        range_min[batch] = nq_quantize_scale(format, *offset_quantizer,
                                             nearest - vf_select_or_zero(vf_less(tile->min[batch], nearest), spacing));
    }
}

/* In the lanes of `tile_mask`, copies `other` into `solution` where its error is lower: for the whole tile if the
 * sub-blocks share a super-scale, and otherwise for each block of 32 separately. */
NQ_INLINE void nq_merge_solutions(const nq_format *format, const nq_transposed_tile *tile, vi tile_mask,
                                  const nq_scale_solution *other, nq_scale_solution *solution) {
    vi is_better;
#define NQ_MERGE(field) solution->field = vf_select(is_better, other->field, solution->field)
    if (nq_has_sub_block_scales(format)) {
        is_better = tile_mask & vf_less(nq_sum_tile_error(format, tile, other->error),
                                        nq_sum_tile_error(format, tile, solution->error));
        NQ_MERGE(scale_quantizer.super_scale), NQ_MERGE(scale_quantizer.inverse_super_scale);
        if (format->has_min) NQ_MERGE(offset_quantizer.super_scale), NQ_MERGE(offset_quantizer.inverse_super_scale);
    }
    NQ_FOR_EACH_BATCH(format, batch) {
        if (!nq_has_sub_block_scales(format))
            is_better = tile_mask & vf_less(other->error[batch], solution->error[batch]);
        NQ_MERGE(error[batch]), NQ_MERGE(scale[batch]), NQ_MERGE(offset[batch]);
    }
}

/* Returns a mask with a lane set in each tile that violates the assumptions behind the tuned range candidates: that
 * every sub-block's range includes zero, and that quantizing the scales and offsets adds at most 50% to the error. */
NQ_INLINE vi nq_needs_extended_search(const nq_format *format, const nq_transposed_tile *tile,
                                      const nq_scale_solution *solution) {
    vi mask = ~vf_less_equal(nq_sum_tile_error(format, tile, solution->error),
                             1.5f * nq_sum_tile_error(format, tile, solution->ideal_error));
    NQ_FOR_EACH_BATCH(format, batch)
        mask |= vf_less(vf_set(0), tile->min[batch]) | vf_less(tile->max[batch], vf_set(0));
    return mask;
}

/* Computes the `solution` for `tile`: the best of up to three passes.
 *
 *   pass 0   with `config`; sufficient for typical weights
 *   pass 1   with the extended configuration, for the tiles of nq_needs_extended_search, or all with always_extend
 *   pass 2   affine formats only: as pass 1, with the offsets quantized before the scales are searched
 *
 * Tiles that share a vector run the same passes, and a tile for which pass 0 is sufficient discards the others'
 * results. The passes form a loop so that nq_run_search_pass is inlined once. */
NQ_INLINE void nq_search_scales(const nq_format *format, nq_search_config config, const nq_transposed_tile *tile,
                                nq_scale_solution *solution) {
    vf range_min[NQ_MAX_BATCHES];
    NQ_FOR_EACH_BATCH(format, batch)
        range_min[batch] =
            nq_has_unsigned_offset_codes(format) ? vf_min(tile->min[batch], vf_set(0)) : tile->min[batch];
    nq_scale_solution other;
    vi is_extended = vi_set(-1); /* the mask of the tiles that use passes 1 and 2 */
    const int pass_count = format->has_min ? 3 : 2;
    NQ_NO_UNROLL
    for (int pass = 0; pass < pass_count; pass++) {
        if (pass == 2) nq_align_ranges_to_offsets(format, tile, range_min, &other.offset_quantizer);
        nq_run_search_pass(format, config, tile, range_min, pass == 2, pass ? &other : solution);
        if (pass) {
            nq_merge_solutions(format, tile, is_extended, &other, solution);
            continue;
        }
        if (!config.always_extend) {
            const vi mask = nq_needs_extended_search(format, tile, solution);
            if (!vi_any(mask)) return;
            if (nq_count_vector_tiles(format) > 1) {
                const vf minus_ones = vf_from_int(mask);
                is_extended = vf_less(nq_reduce_tile_min(format, &minus_ones), vf_set(0));
            }
        }
        config = nq_extend_search_config(format, config);
    }
}

#endif
