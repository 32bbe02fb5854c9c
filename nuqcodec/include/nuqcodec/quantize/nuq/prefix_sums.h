/* Prefix sums over a histogram of a NUQ group. They give the moments of the weights below any threshold, and so the
 * error of any cluster, in constant time and without sorting.
 *
 * The bins are spaced like a floating-point format, as SFP is: on each side of zero, 64 bins of half the candidate
 * spacing, then 64 bins per power of two. The midpoint of two nearby candidate centroids then falls exactly on a bin
 * boundary, whatever the group's range. The midpoint of two distant ones is rounded to a boundary, which overestimates
 * their cost very slightly. */
#ifndef NUQCODEC_QUANTIZE_NUQ_PREFIX_SUMS_H
#define NUQCODEC_QUANTIZE_NUQ_PREFIX_SUMS_H

#include "../../formats/sfp.h"

#define NQ_MIN_SPACING 0x1p-25f /* every SFP value is a multiple of it */
/* The index of the boundary at zero. It leaves enough bins on each side to reach 2 at NQ_MIN_SPACING. */
#define NQ_ZERO_BOUNDARY (64 * 22 + 2)

/* The weights of one NUQ block. A partial group is padded with copies of x[0] whose w is zero. */
typedef struct {
    float x[NQ_TILE]; /* the weights, divided by the tensor scale */
    float w[NQ_TILE]; /* the factor on each weight's squared error */
    float min, max;   /* of x */
} nq_nuq_group;

/* Sums over a set of weights. vd_gather_pairs requires sum_w and sum_wx to come first. */
typedef struct {
    double sum_w, sum_wx;
    /* sum(w x x) minus the error of rounding each weight to SFP. No choice of centroids avoids that error, and omitting
     * it keeps costs small in a group with an outlier. */
    double reduced_sum_wxx;
} nq_moments;

typedef struct {
    float inverse_bin_width; /* in the linear region */
    float linear_limit;      /* the magnitude at which the linear region ends */
    nq_moments total;        /* of the whole group */
    nq_moments *prefix;      /* [2 * NQ_ZERO_BOUNDARY]: the moments of the weights below each boundary */
    /* Scratch for nq_add_run_to_histogram. For each weight: the boundary above it, the bits of its nearest SFP value,
     * and its moments. */
    int32_t run_boundaries[NQ_RUN], run_nearest_bits[NQ_RUN];
    nq_moments run_moments[NQ_RUN];
} nq_prefix_sums;

/* Returns the index of the boundary at x, rounding toward zero. Beyond the linear region, the exponent and the top six
 * mantissa bits of x count the bins. */
NQ_INLINE vi nq_find_boundary(const nq_prefix_sums *sums, vf x) {
    vi magnitude = vf_abs_bits(x), limit = vf_to_bits(vf_set(sums->linear_limit)), is_negative = vf_to_bits(x) >> 31;
    vi linear = vf_truncate(vf_from_bits(vi_min(magnitude, limit)) * sums->inverse_bin_width);
    return NQ_ZERO_BOUNDARY + ((linear + (vi_max(magnitude - limit, vi_set(0)) >> 17)) ^ is_negative) - is_negative;
}

/* Returns the index of the upper boundary of the bin that contains x. */
NQ_INLINE vi nq_find_upper_boundary(const nq_prefix_sums *sums, vf x) {
    return nq_find_boundary(sums, x) + 1 + (vf_to_bits(x) >> 31);
}

/* A slice is the part of an nq_moments that one thread accumulates: all three sums on a CPU, and one sum in each of
 * three threads in CUDA. There, atomicAdd lets a thread continue without waiting for the result. Each sum has a single
 * writer, so the order of additions is still deterministic. */
#ifdef NQ_LANES_ARE_THREADS
typedef double nq_moment_slice;
NQ_INLINE nq_moment_slice nq_add_slices(nq_moment_slice a, nq_moment_slice b) { return a + b; }
NQ_INLINE void nq_add_to_bin(nq_moment_slice *bin, nq_moment_slice term) {
    __builtin_assume(__isGlobal(bin));
    atomicAdd(bin, term);
}
#else
typedef nq_moments nq_moment_slice;
NQ_INLINE nq_moment_slice nq_add_slices(nq_moment_slice a, nq_moment_slice b) {
    return (nq_moment_slice){a.sum_w + b.sum_w, a.sum_wx + b.sum_wx, a.reduced_sum_wxx + b.reduced_sum_wxx};
}
NQ_INLINE void nq_add_to_bin(nq_moment_slice *bin, nq_moment_slice term) { *bin = nq_add_slices(*bin, term); }
#endif
enum { NQ_SLICE_COUNT = sizeof(nq_moments) / sizeof(nq_moment_slice) };
NQ_INLINE nq_moment_slice *nq_get_slice(nq_moments *moments, int slice) { return (nq_moment_slice *)moments + slice; }

/* Adds the moments of 32 weights to the histogram. sums->prefix holds it until the scan, with each bin at the index of
 * its upper boundary. */
NQ_INLINE void nq_add_run_to_histogram(const float *x, const float *w, nq_prefix_sums *sums) {
    nq_moments *const histogram = sums->prefix;
    vf values[NQ_RUN_VECTORS];
    NQ_UNROLL
    for (int v = 0; v < NQ_RUN_VECTORS; v++) values[v] = vf_load(x + v * NQ_LANES);
    NQ_UNROLL
    for (int v = 0; v < NQ_RUN_VECTORS; v++) {
        NQ_STORE_PER_LANE(sums->run_boundaries + v * NQ_LANES, nq_find_upper_boundary(sums, values[v]));
        NQ_STORE_PER_LANE(sums->run_nearest_bits + v * NQ_LANES, vf_to_bits(nq_round_to_sfp(values[v]) + 0.0f));
    }
    NQ_FOR_LANE_STRIDED(i, NQ_RUN) {
        const double wx = (double)w[i] * x[i], nearest = nq_get_f32(sums->run_nearest_bits + i);
        /* The last term is w x^2 - w (x - nearest)^2. */
        sums->run_moments[i] = NQ_LITERAL(nq_moments){w[i], wx, nearest * (wx + wx - w[i] * nearest)};
    }
    NQ_FOR_LANE_STRIDED(slice, NQ_SLICE_COUNT)
        for (int i = 0; i < NQ_RUN; i += 8) {
            /* The addresses are computed first, since a load can stall until those of all earlier stores are known. */
            nq_moment_slice *bins[8];
            NQ_UNROLL
            for (int j = 0; j < 8; j++) bins[j] = nq_get_slice(histogram + sums->run_boundaries[i + j], slice);
            NQ_UNROLL
            for (int j = 0; j < 8; j++) nq_add_to_bin(bins[j], *nq_get_slice(sums->run_moments + i + j, slice));
        }
}

/* Replaces bins `first` to `last` of one slice with their inclusive prefix sums, and sets that slice of sums->total. */
NQ_INLINE void nq_scan_histogram(nq_prefix_sums *sums, int slice, int first, int last) {
    enum { BINS_PER_ITERATION = NQ_LOAD_BATCH > 1 ? 3 * NQ_LOAD_BATCH : 1 };
    nq_moments *const prefix = sums->prefix;
    nq_moment_slice running_sum = {0};
    for (int i = first; i <= last; i += BINS_PER_ITERATION) {
        nq_moment_slice bins[BINS_PER_ITERATION];
        NQ_UNROLL
        for (int j = 0; j < BINS_PER_ITERATION; j++) bins[j] = *nq_get_slice(prefix + NQ_MIN(i + j, last), slice);
        NQ_UNROLL
        for (int j = 0; j < BINS_PER_ITERATION; j++)
            if (i + j <= last) *nq_get_slice(prefix + i + j, slice) = running_sum = nq_add_slices(running_sum, bins[j]);
    }
    *nq_get_slice(&sums->total, slice) = running_sum;
}

/* Builds `sums` for candidates that are multiples of `spacing`. Only thresholds in [low, high] may be queried, and
 * that interval must contain all weights. sums->prefix must point to its storage already. */
NQ_INLINE void nq_build_prefix_sums(const nq_nuq_group *group, float spacing, float low, float high,
                                    nq_prefix_sums *sums) {
    NQ_SINGLE_LANE
    sums->inverse_bin_width = 2 / spacing, sums->linear_limit = 32 * spacing;
    const int first = vi_extract_first(nq_find_upper_boundary(sums, vf_set(low))) - 1;
    const int last = vi_extract_first(nq_find_upper_boundary(sums, vf_set(high)));
    nq_moment_slice *const bins = nq_get_slice(sums->prefix + first, 0);
    NQ_FOR_LANE_STRIDED(i, NQ_SLICE_COUNT * (last - first + 1)) bins[i] = NQ_LITERAL(nq_moment_slice){0};
    for (int i = 0; i < NQ_TILE; i += NQ_RUN) nq_add_run_to_histogram(group->x + i, group->w + i, sums);
    NQ_FOR_LANE_STRIDED(slice, NQ_SLICE_COUNT) nq_scan_histogram(sums, slice, first, last);
}

/* Returns sum(w (x - centroid)^2) over the weights that `moments` covers, minus their unavoidable SFP rounding error.
 */
NQ_INLINE double nq_compute_cluster_cost(nq_moments moments, double centroid) {
    return moments.reduced_sum_wxx + centroid * (centroid * moments.sum_w - 2 * moments.sum_wx);
}

#endif
