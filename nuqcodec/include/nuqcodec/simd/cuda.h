/* The SIMD layer for CUDA, compiled by NVRTC. portable.h and scalar.h specify the operations, and base.h the macros.
 *
 * A vector is a group of NQ_LANES adjacent threads of a warp, with one lane in each thread. Every thread has its own
 * copy of scalars, vb values and local arrays, so storing a vector to a local array copies all lanes into each
 * thread's array. Define NQ_LANES (default 1) before including this file; NQ_SHARED also needs THREADS, the thread
 * block size. Compile with --fmad=false and --device-as-default-execution-space. */
#ifndef NUQCODEC_SIMD_H
#define NUQCODEC_SIMD_H

/* NVRTC has no standard headers. */
typedef signed char int8_t;
typedef unsigned char uint8_t;
typedef unsigned short uint16_t;
typedef int int32_t;
typedef unsigned uint32_t;
typedef long long int64_t;
typedef unsigned long long uint64_t;
#define INT32_MIN (-0x7FFFFFFF - 1)
#define INFINITY __int_as_float(0x7F800000)
#define NAN __int_as_float(0x7FC00000)

#define NQ_INLINE static __forceinline__ __device__
#define NQ_CONSTANT constexpr
#define NQ_LITERAL(type) type
#ifndef NULL
#define NULL nullptr
#endif
#define NQ_UNROLL _Pragma("unroll")
#define NQ_NO_UNROLL _Pragma("unroll 1")
#define NQ_NO_UNROLL_ON_CPU NQ_UNROLL
#define NQ_LOAD_BATCH 8
#define NQ_KEEP_IN_MEMORY(array)
/* Executes the next statement between two barriers over the lanes. */
#define NQ_SYNCHRONIZED for (bool pending = (nq_sync_lanes(), true); pending; pending = false, nq_sync_lanes())
#define NQ_SINGLE_LANE                                                                                                 \
    NQ_SYNCHRONIZED                                                                                                    \
    if (!nq_get_lane_index())
#define NQ_FOR_LANE_STRIDED(i, count)                                                                                  \
    NQ_SYNCHRONIZED                                                                                                    \
    for (int i = nq_get_lane_index(); i < (count); i += NQ_LANES)
#define NQ_STORE_PER_LANE(target, v) ((target)[nq_get_lane_index()] = (v))
#define NQ_SHARED(type, name)                                                                                          \
    __shared__ type name##_per_vector[THREADS / NQ_LANES];                                                             \
    type *const name = name##_per_vector + threadIdx.x / NQ_LANES

#include "scalar.h"

#ifndef NQ_LANES
#define NQ_LANES 1
#endif
#define NQ_DOUBLE_LANES NQ_LANES
#define NQ_LANES_ARE_THREADS

NQ_INLINE int nq_get_lane_index(void) { return threadIdx.x % NQ_LANES; }
NQ_INLINE uint32_t nq_get_lane_mask(void) { return ((1 << NQ_LANES) - 1) << (threadIdx.x % 32 - nq_get_lane_index()); }
NQ_INLINE void nq_sync_lanes(void) { __syncwarp(nq_get_lane_mask()); }
/* Returns the value that v has in `lane`. */
template <typename T> NQ_INLINE T nq_read_lane(T v, int lane) {
    return NQ_LANES > 1 ? __shfl_sync(nq_get_lane_mask(), v, lane, NQ_LANES) : v;
}

/* Defines <type>_load and <type>_store. A store to shared or global memory includes barriers. */
#define NQ_DEFINE_PER_LANE_LOAD_STORE(type)                                                                            \
    NQ_INLINE type type##_load(const void *source) { return ((const type *)source)[nq_get_lane_index()]; }             \
    NQ_INLINE void type##_store(void *target, type v) {                                                                \
        if (__isLocal(target)) {                                                                                       \
            NQ_UNROLL                                                                                                  \
            for (int lane = 0; lane < NQ_LANES; lane++) ((type *)target)[lane] = nq_read_lane(v, lane);                \
        } else {                                                                                                       \
            type *const elements = (type *)target;                                                                     \
            NQ_SYNCHRONIZED                                                                                            \
            elements[nq_get_lane_index()] = v;                                                                         \
        }                                                                                                              \
    }
NQ_DEFINE_PER_LANE_LOAD_STORE(vf)
NQ_DEFINE_PER_LANE_LOAD_STORE(vi)
NQ_DEFINE_PER_LANE_LOAD_STORE(vd)

NQ_INLINE int32_t vi_extract_first(vi v) { return nq_read_lane(v, 0); }
NQ_INLINE float vf_extract_first(vf v) { return nq_read_lane(v, 0); }
NQ_INLINE vi vi_iota(void) { return nq_get_lane_index(); }
NQ_INLINE vf vf_shuffle_xor(vf v, int distance) { return __shfl_xor_sync(nq_get_lane_mask(), v, distance); }
NQ_INLINE bool vi_any(vi mask) { return __any_sync(nq_get_lane_mask(), mask); }

NQ_INLINE vi vi_lookup(const uint8_t table[16], vi index) {
    auto load_word = [&](int i) {
        return table[i] | table[i + 1] << 8 | table[i + 2] << 16 | uint32_t(table[i + 3]) << 24;
    };
    return (index < 8 ? __byte_perm(load_word(0), load_word(4), index)
                      : __byte_perm(load_word(8), load_word(12), index)) &
           255;
}

NQ_INLINE vf vf_from_doubles(const vd v[1]) { return (float)v[0]; }
NQ_INLINE void vd_gather_pairs(const void *records, size_t size, const int32_t *indices, vd *first, vd *second) {
    const double *pair = (const double *)((const char *)records + vi_load(indices) * size);
    *first = pair[0], *second = pair[1];
}

NQ_INLINE vf vf_set_f16(uint16_t bits) {
    float v;
    asm("cvt.f32.f16 %0, %1;" : "=f"(v) : "h"(bits));
    return v;
}
NQ_INLINE vi vf_to_f16_bits(vf v) {
    uint16_t bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(v));
    return bits;
}
NQ_INLINE vf vf_round_f16(vf v) { return vf_set_f16((uint16_t)vf_to_f16_bits(v)); }
NQ_INLINE vf vf_load_f16(const uint16_t *source) { return vf_set_f16(source[nq_get_lane_index()]); }
NQ_INLINE vf vf_load_bf16(const uint16_t *source) {
    return __uint_as_float((uint32_t)source[nq_get_lane_index()] << 16);
}

NQ_INLINE void vi_load_columns(const uint8_t *source, size_t stride, vi columns[4]) {
    NQ_UNROLL
    for (int c = 0; c < 4; c++) columns[c] = ((const vi *)(source + nq_get_lane_index() * stride))[c];
}
NQ_INLINE void vi_store_columns(uint8_t *target, size_t stride, const vi columns[4]) {
    NQ_UNROLL
    for (int i = 0; i < 4 * NQ_LANES; i++)
        nq_put_u32(target + i / 4 * stride + i % 4 * 4, nq_read_lane(columns[i % 4], i / 4));
}

NQ_INLINE vb vb_from_ints(const vi v[32 / NQ_LANES]) {
    vb bytes;
    NQ_UNROLL
    for (int i = 0; i < 32; i++) bytes.at[i] = (uint8_t)nq_read_lane(v[i / NQ_LANES], i % NQ_LANES);
    return bytes;
}

#include "derived.h"
#endif
