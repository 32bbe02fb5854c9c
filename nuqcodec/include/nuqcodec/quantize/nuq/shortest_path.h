/* The dynamic program that selects up to 16 NUQ centroids from an ascending list of candidate SFP values.
 *
 * Each weight is assigned to its nearest centroid. So the error of the weights between adjacent centroids a < b depends
 * on a and b alone, and is the cost of an edge (a, b) in a graph of the candidates. The optimal centroids are then the
 * shortest path with at most 16 vertices. With cost[b][k] for the best path of at most k vertices that ends at b:
 *
 *   cost[b][0] = infinity
 *   cost[b][k] = min(start(b), min over a < b of cost[a][k - 1] + edge(a, b))
 *   result     = min over b of cost[b][16] + end(b)
 *
 * start(b) is the error of assigning all weights below b to b, and end(b) that for the weights above b. prefix_sums.h
 * gives each term in constant time. Edge costs are vectorized over b, and the recurrence over k.
 *
 * A packed cost is an int32 with a fixed-point cost in its upper 24 bits and a candidate index in its low byte. One
 * integer minimum then yields both the lowest cost and the predecessor for backtracking. */
#ifndef NUQCODEC_QUANTIZE_NUQ_SHORTEST_PATH_H
#define NUQCODEC_QUANTIZE_NUQ_SHORTEST_PATH_H

#include "prefix_sums.h"

enum {
    NQ_CENTROID_COUNT = 16,
    NQ_MAX_CENTROID_CANDIDATES = 256,
    /* The number of end vertices b whose edges are computed together. Edges are pruned per batch, so this affects the
     * result and must be the same on every ISA. */
    NQ_VERTEX_BATCH = 8,
    NQ_NO_PREDECESSOR = 255,         /* the index byte of a path's first vertex */
    NQ_UNITS_PER_ESTIMATE = 1 << 18, /* the fixed-point cost that equals the estimated total error */
    NQ_INFINITE_COST = 0x3F000000,   /* a packed cost; the sum of two does not overflow */
};
static_assert(NQ_LANES <= NQ_VERTEX_BATCH,
              "the NUQ encoder requires NQ_LANES <= 8: a lane holds one vertex of a batch");

/* The graph's vertices. Each array is padded with a batch at both ends, so candidate i is at NQ_VERTEX_BATCH + i. */
typedef struct {
    float values[NQ_MAX_CENTROID_CANDIDATES + 3 * NQ_VERTEX_BATCH];
    double values_f64[NQ_MAX_CENTROID_CANDIDATES + 3 * NQ_VERTEX_BATCH];
    double start_costs[NQ_MAX_CENTROID_CANDIDATES + 3 * NQ_VERTEX_BATCH];
    int count;
} nq_centroid_candidates;

typedef struct {
    /* [b][k - 1]: cost[b][k], packed with the predecessor of b. */
    int32_t paths[NQ_MAX_CENTROID_CANDIDATES][NQ_CENTROID_COUNT] NQ_ALIGNED;
    /* [NQ_VERTEX_BATCH + b][k]: cost[b][k], packed with an index byte of zero. */
    int32_t costs[NQ_VERTEX_BATCH + NQ_MAX_CENTROID_CANDIDATES][NQ_CENTROID_COUNT + 1];
    /* [b - a][b % NQ_VERTEX_BATCH]: edge(a, b) for the current batch, packed with a. */
    int32_t edges[NQ_MAX_CENTROID_CANDIDATES + 1][NQ_VERTEX_BATCH];
} nq_path_tables;

/* Returns the magnitude code of the SFP value nearest to x, negated if x is negative. It is monotonic in x. */
NQ_INLINE int nq_get_sfp_ordinal(float x) {
    int magnitude_code = vi_extract_first(nq_encode_sfp_magnitude(vf_set(x)));
    return x < 0 ? -magnitude_code : magnitude_code;
}

/* Removes adjacent duplicates from values[count] in place, and returns the new count. */
NQ_INLINE int nq_remove_duplicates(float *values, int count) {
    int unique_count = 1;
    float previous = values[0];
    for (int i = 1; i < count; i += NQ_LOAD_BATCH) {
        float next[NQ_LOAD_BATCH];
        NQ_UNROLL
        for (int j = 0; j < NQ_LOAD_BATCH; j++) next[j] = values[NQ_MIN(i + j, count - 1)];
        NQ_UNROLL
        for (int j = 0; j < NQ_LOAD_BATCH; j++) {
            const float value = values[unique_count] = next[j];
            unique_count += nq_get_u32(&value) != nq_get_u32(&previous);
            previous = value;
        }
    }
    return unique_count;
}

/* Sets candidates->values and candidates->count to the SFP values in the group's range. Near zero, SFP values are far
 * denser than centroids need to be, so they are subsampled to multiples of `spacing`. */
NQ_INLINE void nq_list_candidates(const nq_nuq_group *group, float spacing, nq_centroid_candidates *candidates) {
    const int first = nq_get_sfp_ordinal(group->min), count = nq_get_sfp_ordinal(group->max) - first + 1;
    float *values = candidates->values + NQ_VERTEX_BATCH;
    for (int i = 0; i < count; i += NQ_LANES) {
        vi ordinal = vi_iota() + (first + i);
        vf value = vf_copy_sign(nq_decode_sfp_magnitude(vi_max(ordinal, -ordinal)), vf_from_bits(ordinal));
        vf_store(values + i, vf_round(value * (1 / spacing)) * spacing + 0.0f);
    }
    NQ_SINGLE_LANE
    candidates->count = nq_remove_duplicates(values, count);
    const int unique_count = candidates->count;
    const float min_value = values[0], max_value = values[unique_count - 1];
    NQ_FOR_LANE_STRIDED(i, NQ_VERTEX_BATCH) values[-1 - i] = min_value, values[unique_count + i] = max_value;
}

/* Fills `candidates` and `sums` for the given candidate spacing. */
NQ_INLINE void nq_prepare_candidates(const nq_nuq_group *group, float spacing, nq_centroid_candidates *candidates,
                                     nq_prefix_sums *sums) {
    nq_list_candidates(group, spacing, candidates);
    const float *values = candidates->values;
    nq_build_prefix_sums(group, spacing, NQ_MIN(group->min, values[0]),
                         NQ_MAX(group->max, values[NQ_VERTEX_BATCH + candidates->count]), sums);
    for (int first = 0; first < NQ_VERTEX_BATCH + candidates->count; first += NQ_VERTEX_BATCH) {
        int32_t boundaries[NQ_VERTEX_BATCH];
        for (int i = 0; i < NQ_VERTEX_BATCH; i += NQ_LANES)
            NQ_STORE_PER_LANE(boundaries + i, nq_find_boundary(sums, vf_load(values + first + i)));
        NQ_FOR_LANE_STRIDED(i, NQ_VERTEX_BATCH) {
            candidates->values_f64[first + i] = values[first + i];
            candidates->start_costs[first + i] =
                nq_compute_cluster_cost(sums->prefix[boundaries[i]], values[first + i]);
        }
    }
}

/* Packs `cost`, in fixed-point units, with a candidate index. Saturates at NQ_INFINITE_COST. */
NQ_INLINE vi nq_pack_cost(vf cost, vi index) {
    return vi_shift_left(vf_truncate(vf_clamp_from_zero(cost, NQ_INFINITE_COST >> 8)), 8) | index;
}

/* Sets edges[i] to the packed edge(a + i, b + i), which is infinite if either vertex is padding. `cost_scale` converts
 * errors to fixed-point units. Returns whether any of these edges costs less than `max_cost` units.
 *
 * With W = sum(w) and S = sum(w x) over the weights below the midpoint of two candidate values low < high:
 *
 *   edge(low, high) = start(high) - start(low) + (high - low) * (2 S - (low + high) * W) */
NQ_INLINE bool nq_compute_edge_batch(const nq_prefix_sums *sums, const nq_centroid_candidates *candidates, int a, int b,
                                     float cost_scale, float max_cost, int32_t edges[NQ_VERTEX_BATCH]) {
    const float *values = candidates->values + NQ_VERTEX_BATCH;
    const double *values_f64 = candidates->values_f64 + NQ_VERTEX_BATCH;
    const double *start_costs = candidates->start_costs + NQ_VERTEX_BATCH;
    vi is_below_max = vi_set(0);
    NQ_UNROLL
    for (int i = 0; i < NQ_VERTEX_BATCH; i += NQ_LANES) {
        int32_t boundaries[NQ_LANES];
        NQ_STORE_PER_LANE(boundaries,
                          nq_find_boundary(sums, (vf_load(values + a + i) + vf_load(values + b + i)) * 0.5f));
        NQ_KEEP_IN_MEMORY(boundaries);
        vd errors[NQ_DOUBLE_VECTORS];
        NQ_UNROLL
        for (int v = 0, j = i; v < NQ_DOUBLE_VECTORS; v++, j += NQ_DOUBLE_LANES) {
            vd low = vd_load(values_f64 + a + j), high = vd_load(values_f64 + b + j), sum_w, sum_wx;
            vd_gather_pairs(sums->prefix, sizeof(nq_moments), boundaries + j - i, &sum_w, &sum_wx);
            errors[v] = vd_load(start_costs + b + j) - vd_load(start_costs + a + j) +
                        (high - low) * (sum_wx + sum_wx - (low + high) * sum_w);
        }
        vi predecessor = vi_iota() + (a + i);
        vi is_padding = (predecessor | (candidates->count - 1 - (b - a) - predecessor)) >> 31;
        vf cost = vf_select(is_padding, vf_set(INFINITY), vf_from_doubles(errors) * cost_scale);
        vi_store(edges + i, nq_pack_cost(cost, predecessor & 255));
        is_below_max = is_below_max | vf_less(cost, vf_set(max_cost));
    }
    return vi_any(is_below_max);
}

/* Runs the dynamic program. Writes the path's values to `centroids` in ascending order, sets `centroid_count`, and
 * returns the path's cost. If the cost overflows the fixed-point range, about 16 times `estimated_error`, returns
 * infinity and writes neither.
 *
 * An edge's cost increases with b - a. So each batch considers increasing distances only until all of its edges cost
 * at least max_edge_cost * estimated_error. */
NQ_INLINE double nq_find_shortest_path(const nq_prefix_sums *sums, const nq_centroid_candidates *candidates,
                                       double estimated_error, float max_edge_cost, nq_path_tables *tables,
                                       float centroids[NQ_CENTROID_COUNT], int *centroid_count) {
    const int count = candidates->count;
    const float cost_scale = (float)(NQ_UNITS_PER_ESTIMATE / estimated_error);
    const double *values = candidates->values_f64 + NQ_VERTEX_BATCH;
    const double *start_costs = candidates->start_costs + NQ_VERTEX_BATCH;
    int32_t (*paths)[NQ_CENTROID_COUNT] = tables->paths, (*edges)[NQ_VERTEX_BATCH] = tables->edges;
    int32_t (*costs)[NQ_CENTROID_COUNT + 1] = tables->costs + NQ_VERTEX_BATCH;
    NQ_FOR_LANE_STRIDED(b, NQ_VERTEX_BATCH) { /* the padding rows, whose edges are infinite */
        for (int k = 0; k <= NQ_CENTROID_COUNT; k++) tables->costs[b][k] = 0;
    }
    int32_t best = NQ_INFINITE_COST; /* the result so far, packed with the path's last vertex */

    for (int first = 0; first < count; first += NQ_VERTEX_BATCH) {
        /* Compute edge(a, b), start(b) and end(b) for the batch. */
        int32_t starts[NQ_VERTEX_BATCH], ends[NQ_VERTEX_BATCH];
        int max_distance = 1;
        while (nq_compute_edge_batch(sums, candidates, first - max_distance, first, cost_scale,
                                     max_edge_cost * NQ_UNITS_PER_ESTIMATE, edges[max_distance]))
            max_distance++;
        float start_errors[NQ_VERTEX_BATCH], end_errors[NQ_VERTEX_BATCH];
        NQ_FOR_LANE_STRIDED(i, NQ_VERTEX_BATCH) {
            start_errors[i] = (float)start_costs[first + i];
            end_errors[i] = (float)(nq_compute_cluster_cost(sums->total, values[first + i]) - start_costs[first + i]);
        }
        for (int i = 0; i < NQ_VERTEX_BATCH; i += NQ_LANES) {
            vi_store(starts + i, nq_pack_cost(vf_load(start_errors + i) * cost_scale, vi_set(NQ_NO_PREDECESSOR)));
            vi_store(ends + i, nq_pack_cost(vf_load(end_errors + i) * cost_scale, vi_iota() + (first + i)));
        }

        /* Apply the recurrence to each vertex b, with k across the lanes. */
        for (int i = 0, b = first; i < NQ_VERTEX_BATCH && b < count; i++, b++) {
            vi path[NQ_CENTROID_COUNT / NQ_LANES];
            NQ_UNROLL
            for (int v = 0; v < NQ_CENTROID_COUNT / NQ_LANES; v++) path[v] = vi_set(starts[i]);
            for (int remaining = max_distance; remaining > 0; remaining -= NQ_LOAD_BATCH) {
                NQ_UNROLL
                for (int j = 0; j < NQ_LOAD_BATCH; j++) {
                    const int distance = NQ_MAX(remaining - j, 1);
                    NQ_UNROLL
                    for (int v = 0; v < NQ_CENTROID_COUNT / NQ_LANES; v++)
                        path[v] = vi_min(path[v], vi_load(costs[b - distance] + v * NQ_LANES) + edges[distance][i]);
                }
            }
            costs[b][0] = NQ_INFINITE_COST;
            NQ_UNROLL
            for (int v = 0; v < NQ_CENTROID_COUNT / NQ_LANES; v++) {
                vi_store(paths[b] + v * NQ_LANES, path[v]);
                vi_store(costs[b] + 1 + v * NQ_LANES, path[v] & ~255);
            }
            best = NQ_MIN(best, costs[b][NQ_CENTROID_COUNT] + ends[i]);
        }
    }
    if (best >= NQ_INFINITE_COST) return INFINITY;

    /* Backtrack from the last vertex. */
    float reversed[NQ_CENTROID_COUNT];
    int length = 0;
    for (int b = best & 255; b != NQ_NO_PREDECESSOR; length++) {
        reversed[length] = candidates->values[NQ_VERTEX_BATCH + b];
        b = paths[b][NQ_CENTROID_COUNT - 1 - length] & 255;
    }
    for (int k = 0; k < length; k++) centroids[k] = reversed[length - 1 - k];
    *centroid_count = length;
    return (best >> 8) / cost_scale;
}

#endif
