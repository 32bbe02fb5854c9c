/* The NUQ encoder: selects up to 16 SFP centroids for a group of 256 weights, and codes each weight as the index of
 * its nearest centroid. It minimizes the squared error, weighted by the importance if there is one.
 *
 * gemma.cpp clusters with unconstrained centroids and rounds them to SFP afterwards. Restricting them to SFP values
 * from the start gives a lower error, and is faster because there are few such values. The steps are:
 *
 *   1. If the weights round to at most 16 distinct SFP values, use those.
 *   2. Otherwise list candidate centroids, and build prefix sums that give any interval's error (prefix_sums.h).
 *   3. Select the best 16 candidates by dynamic programming (shortest_path.h). Steps 2 and 3 depend on an estimate of
 *      the final error, and are repeated unless the result is 1/3 to 5/4 of that estimate.
 *   4. Refine the centroids with one iteration of Lloyd's algorithm. */
#ifndef NUQCODEC_QUANTIZE_NUQ_ENCODER_H
#define NUQCODEC_QUANTIZE_NUQ_ENCODER_H

#include "../../formats/fields.h"
#include "shortest_path.h"

/* Indexed by nq_effort. */
static const struct {
    float max_spacing;   /* of the candidates near zero, as a multiple of the estimated RMS error */
    float max_edge_cost; /* as a fraction of the estimated total error; a typical edge costs 1/16 */
} nq_nuq_configs[] = {{1.5f, 0.2f}, {0.5f, 0.4f}, {1 / 32.0f, 1.25f}};

/* Scratch memory, which the caller provides because it is too large for a GPU thread's stack. */
typedef struct {
    nq_nuq_group group;
    nq_centroid_candidates candidates;
    nq_moments bins[2 * NQ_ZERO_BOUNDARY];
    nq_path_tables tables;
} nq_nuq_workspace;

/* Sets group->w to importance[NQ_TILE] divided by its maximum, plus a small floor. Zero importance means that
 * calibration never activated the column, so it is replaced by a quarter of the mean over the `count` valid weights. */
NQ_INLINE void nq_normalize_group_importance(const float *importance, int count, nq_nuq_group *group) {
    vf maxima[NQ_RUN_VECTORS] = {0}, sums[NQ_RUN_VECTORS] = {0};
    for (int v = 0; v < NQ_TILE_VECTORS; v++)
        maxima[v % NQ_RUN_VECTORS] = vf_max(vf_load(importance + v * NQ_LANES), maxima[v % NQ_RUN_VECTORS]);
    const vf inverse_max = vf_reciprocal_or_zero(vf_set(vf_reduce_max(maxima, NQ_RUN)));
    for (int v = 0; v < NQ_TILE_VECTORS; v++)
        sums[v % NQ_RUN_VECTORS] += vf_load(importance + v * NQ_LANES) * inverse_max;
    const vf fallback = vf_set(vf_reduce_add(sums, NQ_RUN) / (4.0f * (float)count));
    for (int i = 0; i < NQ_TILE; i += NQ_LANES) {
        vf value = vf_load(importance + i);
        vf_store(group->w + i, vf_select(vf_less(vf_set(0), value), value * inverse_max, fallback) + 1e-6f);
    }
}

/* Fills `group` with weights * inverse_scale and their error weights. Returns false if a scaled weight is outside
 * SFP's range. `weights` and `importance` may alias group->x and group->w. */
NQ_INLINE bool nq_load_nuq_group(const float *weights, const float *importance, int count, float inverse_scale,
                                 nq_nuq_group *group) {
    vi absmax_bits = vi_set(0);
    for (int i = 0; i < NQ_TILE; i += NQ_LANES) {
        vf x = vf_load(weights + i) * inverse_scale + 0.0f; /* adding zero converts -0 to +0 */
        absmax_bits = vi_max(absmax_bits, vf_abs_bits(x));
        vf_store(group->x + i, x);
        if (!importance) vf_store(group->w + i, vf_set(1));
    }
    if (!nq_is_in_sfp_range(absmax_bits)) return false;
    if (importance) nq_normalize_group_importance(importance, count, group);
    NQ_FOR_LANE_STRIDED(i, NQ_TILE - count) group->x[count + i] = group->x[0], group->w[count + i] = 0;
    vf low = vf_set(INFINITY), high = -low;
    for (int i = 0; i < NQ_TILE; i += NQ_LANES) {
        vf x = vf_load(group->x + i);
        low = vf_min(low, x), high = vf_max(high, x);
    }
    group->min = vf_reduce_min(&low, NQ_LANES), group->max = vf_reduce_max(&high, NQ_LANES);
    return true;
}

/* Step 1. If the weights round to at most 16 distinct SFP values, those are the optimal centroids: writes them in
 * ascending order and returns their number. Otherwise returns 0. */
NQ_INLINE int nq_find_distinct_values(const nq_nuq_group *group, float centroids[NQ_CENTROID_COUNT]) {
    uint32_t seen[16] = {0}; /* a bit set, keyed by the sign, five exponent bits and three mantissa bits */
    float distinct[NQ_CENTROID_COUNT + 1];
    int count = 0;
    for (int first = 0; first < NQ_TILE; first += NQ_LANES) {
        float nearest[NQ_LANES];
        vf_store(nearest, nq_round_to_sfp(vf_load(group->x + first)) + 0.0f);
        NQ_UNROLL
        for (int i = 0; i < NQ_LANES; i++) {
            const uint32_t bits = nq_get_u32(nearest + i), key = (bits >> 31) << 8 | (bits >> 20 & 255);
            distinct[count] = nearest[i];
            count += ~seen[key / 32] >> key % 32 & 1;
            seen[key / 32] |= 1u << key % 32;
            if (count > NQ_CENTROID_COUNT) return 0;
        }
    }
    for (int k = 0; k < count; k++) {
        int rank = 0;
        for (int other = 0; other < count; other++) rank += distinct[other] < distinct[k];
        centroids[rank] = distinct[k];
    }
    return count;
}

/* Returns sum(w (x - mean)^2), with a floor of 1e-4 * sum(w x x) against cancellation, and sets `sum_w`. */
NQ_INLINE float nq_sum_squared_deviations(const nq_nuq_group *group, float *sum_w) {
    vf partial_w[NQ_RUN_VECTORS] = {0}, partial_wx[NQ_RUN_VECTORS] = {0}, partial_wxx[NQ_RUN_VECTORS] = {0};
    for (int i = 0; i < NQ_TILE; i += NQ_RUN) {
        NQ_UNROLL
        for (int v = 0; v < NQ_RUN_VECTORS; v++) {
            vf w = vf_load(group->w + i + v * NQ_LANES), x = vf_load(group->x + i + v * NQ_LANES);
            partial_w[v] += w, partial_wx[v] += w * x, partial_wxx[v] = vf_fma(w * x, x, partial_wxx[v]);
        }
    }
    *sum_w = vf_reduce_add(partial_w, NQ_RUN);
    float sum_wx = vf_reduce_add(partial_wx, NQ_RUN), sum_wxx = vf_reduce_add(partial_wxx, NQ_RUN);
    return NQ_MAX(sum_wxx - sum_wx * sum_wx / *sum_w, 1e-4f * sum_wxx);
}

/* Rounds `max_spacing` down to a power of two such that an SFP value, rounded to a multiple of it, is an SFP value. */
NQ_INLINE float nq_round_spacing(double max_spacing) {
    float spacing = (float)NQ_MIN(max_spacing, 0.125);
    nq_put_u32(&spacing, nq_get_u32(&spacing) & 0x7F800000);
    return spacing < 0x1p-22f ? NQ_MIN_SPACING : spacing;
}

/* Step 4. Moves each of the `count` centroids to the SFP value nearest to its cluster's weighted mean, which recovers
 * most of the error caused by subsampling the candidates. Removes empty clusters, and returns the number left. */
NQ_INLINE int nq_refine_centroids(const nq_prefix_sums *sums, int count, float centroids[NQ_CENTROID_COUNT]) {
    float padded[NQ_CENTROID_COUNT + 1], means[NQ_CENTROID_COUNT] = {0};
    int32_t boundaries[NQ_CENTROID_COUNT];
    for (int k = 0; k <= NQ_CENTROID_COUNT; k++) padded[k] = centroids[NQ_MIN(k, count - 1)];
    for (int k = 0; k < NQ_CENTROID_COUNT; k += NQ_LANES)
        vi_store(boundaries + k, nq_find_boundary(sums, (vf_load(padded + k) + vf_load(padded + k + 1)) * 0.5f));
    nq_moments lower = {0};
    int nonempty_count = 0;
    for (int k = 0; k < count; k++) {
        nq_moments upper = k + 1 < count ? sums->prefix[boundaries[k]] : sums->total;
        double sum_w = upper.sum_w - lower.sum_w;
        if (sum_w > 1e-7) means[nonempty_count++] = (float)((upper.sum_wx - lower.sum_wx) / sum_w);
        lower = upper;
    }
    for (int k = 0; k < NQ_CENTROID_COUNT; k += NQ_LANES)
        vf_store(centroids + k, nq_round_to_sfp(vf_load(means + k)) + 0.0f);
    return nonempty_count;
}

/* Runs steps 1 to 4 on workspace->group. Writes the centroids in ascending order, and returns their number.
 *
 * The candidate spacing, the edge cost limit and the fixed-point unit of costs all derive from the final error. It is
 * estimated first, and the search is repeated until its result is between 1/3 and 5/4 of the estimate. The estimate
 * is decreased at most four times, so that the loop terminates. */
NQ_INLINE int nq_select_centroids(nq_nuq_workspace *workspace, nq_effort effort, float centroids[NQ_CENTROID_COUNT]) {
    const nq_nuq_group *group = &workspace->group;
    int count = nq_find_distinct_values(group, centroids);
    if (count) return count;
    nq_centroid_candidates *candidates = &workspace->candidates;
    NQ_SHARED(nq_prefix_sums, sums);
    NQ_SINGLE_LANE
    sums->prefix = workspace->bins;
    float sum_w, spacing = 0;
    /* Slightly above the error for Gaussian weights. */
    double estimate = 0.008 * nq_sum_squared_deviations(group, &sum_w) + 1e-20;
    for (int decrease_count = 0;;) {
        float new_spacing = nq_round_spacing(nq_nuq_configs[effort].max_spacing * sqrt(estimate / sum_w));
        if (new_spacing != spacing) nq_prepare_candidates(group, spacing = new_spacing, candidates, sums);
        double error = nq_find_shortest_path(sums, candidates, estimate, nq_nuq_configs[effort].max_edge_cost,
                                             &workspace->tables, centroids, &count);
        if (error > 1.25 * estimate) estimate = NQ_MIN(1.1 * error, 8 * estimate);
        else if (error < estimate / 3 && decrease_count++ < 4) estimate = NQ_MAX(1.1 * error, estimate / 4096) + 1e-20;
        else break;
    }
    return nq_refine_centroids(sums, count, centroids);
}

/* Encodes one group; the arguments are those of nq_encode_tile. Returns the number of unused centroids, or -1 if a
 * scaled weight is outside SFP's range. As in gemma.cpp, unused centroids come first in the table and are zero. */
NQ_INLINE int nq_encode_nuq_group(const float *weights, const float *importance, int count, nq_effort effort,
                                  float inverse_scale, nq_nuq_workspace *workspace, uint8_t *block) {
    if (!nq_load_nuq_group(weights, importance, count, inverse_scale, &workspace->group)) return -1;
    float centroids[NQ_CENTROID_COUNT], table[NQ_RUN] = {0}, thresholds[NQ_CENTROID_COUNT - 1];
    const int used_count = nq_select_centroids(workspace, effort, centroids);
    const int unused_count = NQ_CENTROID_COUNT - used_count;
    memcpy(table + unused_count, centroids, used_count * sizeof *centroids);
    for (int k = 0; k < NQ_CENTROID_COUNT - 1; k++)
        thresholds[k] = k < unused_count ? -INFINITY : (table[k] + table[k + 1]) * 0.5f;

    uint8_t bytes[NQ_RUN];
    vi codes[NQ_RUN_VECTORS];
    NQ_UNROLL
    for (int v = 0; v < NQ_RUN_VECTORS; v++) codes[v] = nq_encode_sfp(vf_load(table + v * NQ_LANES));
    vb_store(bytes, vb_from_ints(codes));
    memcpy(block, bytes, NQ_CENTROID_COUNT);

    /* A weight's code is the number of thresholds below it. Padding gets the code 0. */
    NQ_NO_UNROLL_ON_CPU
    for (int i = 0; i < NQ_TILE; i += NQ_RUN) {
        NQ_UNROLL
        for (int v = 0; v < NQ_RUN_VECTORS; v++) {
            vf x = vf_load(workspace->group.x + i + v * NQ_LANES);
            codes[v] = vi_set(0);
            NQ_UNROLL
            for (int k = 0; k < NQ_CENTROID_COUNT - 1; k++) codes[v] -= vf_less(vf_set(thresholds[k]), x);
            codes[v] &= (vi_iota() + (i + v * NQ_LANES - count)) >> 31;
        }
        vb_store(bytes, vb_from_ints(codes));
        for (int j = 0; j < NQ_RUN / 2; j++)
            block[nq_NUQ.codes.low.offset + i / 2 + j] = (uint8_t)(bytes[2 * j] | bytes[2 * j + 1] << 4);
    }
    return unused_count;
}

#endif
