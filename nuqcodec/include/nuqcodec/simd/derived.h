/* SIMD operations that are built from the ISA-specific ones. Each ISA header includes this file at its end. */
#ifndef NUQCODEC_SIMD_DERIVED_H
#define NUQCODEC_SIMD_DERIVED_H

#ifndef __CUDACC__
#include <assert.h> /* static_assert */
#endif

static_assert(NQ_LANES <= 16, "vi_iota and the scale search support at most 16 lanes");

/* The number of vf in a run and in a tile, and the number of vd with as many lanes as one vf. */
#define NQ_RUN_VECTORS (NQ_RUN / NQ_LANES)
#define NQ_TILE_VECTORS (NQ_TILE / NQ_LANES)
#define NQ_DOUBLE_VECTORS (NQ_LANES / NQ_DOUBLE_LANES)
#define NQ_F16_MAX 65504.0f

/* Defines <type>_load and <type>_store, for unaligned addresses. */
#define NQ_DEFINE_LOAD_STORE(type)                                                                                     \
    NQ_INLINE type type##_load(const void *source) {                                                                   \
        type v;                                                                                                        \
        memcpy(&v, source, sizeof v);                                                                                  \
        return v;                                                                                                      \
    }                                                                                                                  \
    NQ_INLINE void type##_store(void *target, type v) { memcpy(target, &v, sizeof v); }
NQ_DEFINE_LOAD_STORE(vb)
#ifndef NQ_LANES_ARE_THREADS
NQ_DEFINE_LOAD_STORE(vf)
NQ_DEFINE_LOAD_STORE(vi)
NQ_DEFINE_LOAD_STORE(vd)
NQ_INLINE int32_t vi_extract_first(vi v) { return (int32_t)nq_get_u32(&v); }
NQ_INLINE float vf_extract_first(vf v) { return nq_get_f32(&v); }
/* Returns each lane's index. */
NQ_INLINE vi vi_iota(void) { return vi_load((const int32_t[]){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}); }
#endif

NQ_INLINE vi vf_abs_bits(vf v) { return vf_to_bits(v) & 0x7FFFFFFF; }
NQ_INLINE vf vf_abs(vf v) { return vf_from_bits(vf_abs_bits(v)); }
/* The sign bit of `magnitude` must be clear. */
NQ_INLINE vf vf_copy_sign(vf magnitude, vf sign) {
    return vf_from_bits(vf_to_bits(magnitude) | (vf_to_bits(sign) & INT32_MIN));
}
NQ_INLINE vf vf_select_or_zero(vi mask, vf v) { return vf_from_bits(mask & vf_to_bits(v)); }
NQ_INLINE vf vf_clamp(vf v, float low, float high) { return vf_min(vf_max(v, vf_set(low)), vf_set(high)); }

/* Clamps to [0, high] with integer comparisons, which use execution units that the floating-point code leaves idle. */
NQ_INLINE vf vf_clamp_from_zero(vf v, float high) {
    return vf_from_bits(vi_min(vi_max(vf_to_bits(v), vi_set(0)), vf_to_bits(vf_set(high))));
}

/* Returns 1 / v, or 0 where |v| is so small that the reciprocal could overflow. */
NQ_INLINE vf vf_reciprocal_or_zero(vf v) { return vf_select_or_zero(vf_less(vf_set(1e-37f), vf_abs(v)), 1.0f / v); }

/* Copies the first lane of each segment of `segment_size` lanes to the rest of that segment. `segment_size` is a power
 * of two, at least 8; a vector with fewer lanes is one segment. */
NQ_INLINE vf vf_broadcast_in_segments(vf v, int segment_size) {
#if NQ_LANES > 8
    if (segment_size < NQ_LANES) return vf_permute(v, vi_iota() & -segment_size);
#endif
    return vf_set(vf_extract_first(v));
}

/* Defines `name`, which reduces the first `count` floats of `vectors` to one. `count` is a power of two up to 32. The
 * reduction tree depends only on `count`, so sums round identically on every ISA.
 *
 * A vector with more than `count` lanes holds several segments of `count` floats. <name>_segments reduces each one, and
 * leaves the result in the segment's first lane. */
#define NQ_DEFINE_REDUCTION(name, combine)                                                                             \
    NQ_INLINE vf name##_segments(const vf *vectors, int count) {                                                       \
        vf partials[NQ_RUN_VECTORS];                                                                                   \
        partials[0] = vectors[0];                                                                                      \
        NQ_UNROLL                                                                                                      \
        for (int v = 1; v < count / NQ_LANES; v++) partials[v] = vectors[v];                                           \
        NQ_UNROLL                                                                                                      \
        for (int step = 1; step <= 5; step++) {                                                                        \
            const int distance = count >> step;                                                                        \
            NQ_UNROLL                                                                                                  \
            for (int v = 0; v < distance / NQ_LANES; v++)                                                              \
                partials[v] = combine(partials[v], partials[v + distance / NQ_LANES]);                                 \
            if (distance && distance < NQ_LANES)                                                                       \
                partials[0] = combine(partials[0], vf_shuffle_xor(partials[0], distance));                             \
        }                                                                                                              \
        return partials[0];                                                                                            \
    }                                                                                                                  \
    NQ_INLINE float name(const vf *vectors, int count) { return vf_extract_first(name##_segments(vectors, count)); }
#define NQ_ADD(a, b) ((a) + (b))
NQ_DEFINE_REDUCTION(vf_reduce_add, NQ_ADD)
NQ_DEFINE_REDUCTION(vf_reduce_min, vf_min)
NQ_DEFINE_REDUCTION(vf_reduce_max, vf_max)

/* Stores lane 0 of v as a float16, at an unaligned address. */
NQ_INLINE void nq_put_f16(uint8_t *target, vf v) { nq_put_u16(target, (uint16_t)vi_extract_first(vf_to_f16_bits(v))); }

NQ_INLINE vf vf_load_f64(const double *source) {
    vd parts[NQ_DOUBLE_VECTORS];
    NQ_UNROLL
    for (int v = 0; v < NQ_DOUBLE_VECTORS; v++) parts[v] = vd_load(source + v * NQ_DOUBLE_LANES);
    return vf_from_doubles(parts);
}

/* Converts run `run_index` of an array of `dtype` to float32. float64 elements are rounded. */
NQ_INLINE void nq_upcast_run(const void *source, nq_dtype dtype, size_t run_index, vf values[NQ_RUN_VECTORS]) {
#define NQ_UPCAST(load, type)                                                                                          \
    NQ_UNROLL                                                                                                          \
    for (int v = 0; v < NQ_RUN_VECTORS; v++) values[v] = load((const type *)source + run_index * NQ_RUN + v * NQ_LANES)
    if (dtype == NQ_FLOAT16) {
        NQ_UPCAST(vf_load_f16, uint16_t);
    } else if (dtype == NQ_BFLOAT16) {
        NQ_UPCAST(vf_load_bf16, uint16_t);
    } else if (dtype == NQ_FLOAT64) {
        NQ_UPCAST(vf_load_f64, double);
    } else {
        NQ_UPCAST(vf_load, float);
    }
}

/* Converts NQ_TILE elements of `dtype` to float32. */
static inline void nq_upcast_tile(const void *source, nq_dtype dtype, float *target) {
    for (int run = 0; run < NQ_TILE / NQ_RUN; run++) {
        vf values[NQ_RUN_VECTORS];
        nq_upcast_run(source, dtype, run, values);
        NQ_UNROLL
        for (int v = 0; v < NQ_RUN_VECTORS; v++) vf_store(target + run * NQ_RUN + v * NQ_LANES, values[v]);
    }
}

/* Transposing load: lane l of columns[c] is source[l * stride + c]. */
NQ_INLINE void vf_load_columns(const float *source, int stride, vf columns[4]) {
    vi words[4];
    vi_load_columns((const uint8_t *)source, stride * sizeof *source, words);
    NQ_UNROLL
    for (int c = 0; c < 4; c++) columns[c] = vf_from_bits(words[c]);
}

#endif
