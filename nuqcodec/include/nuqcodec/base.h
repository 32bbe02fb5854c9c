/* Compiler macros, constants and unaligned accessors that all kernel headers use.
 *
 * Compile with -ffp-contract=off, so that encoded bytes do not depend on the compiler. Under GCC, also pass
 * -fstack-reuse=none: GCC 12 assigns one stack slot to two live arrays of the inlined scale search. */
#ifndef NUQCODEC_BASE_H
#define NUQCODEC_BASE_H

#ifndef __CUDACC__ /* simd/cuda.h defines the CUDA versions of this section */
#include <math.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "nuqcodec requires a little-endian target"
#endif

/* Kernels take a constant format descriptor, which forced inlining and unrolling fold into straight-line code.
 * NQ_COMPACT leaves both decisions to the compiler, for builds where compile time matters more than speed. */
#ifdef NQ_COMPACT
#define NQ_INLINE static inline
#define NQ_UNROLL
#define NQ_NO_UNROLL
#else
#define NQ_NO_UNROLL _Pragma("GCC unroll 1")
#define NQ_INLINE static inline __attribute__((always_inline))
#ifdef __clang__
#define NQ_UNROLL _Pragma("unroll")
#else
#define NQ_UNROLL _Pragma("GCC unroll 32")
#endif
#endif
#define NQ_CONSTANT static const
#define NQ_LITERAL(type) (type) /* NQ_LITERAL(T){...} is a compound literal in C and a temporary in CUDA C++ */

/* For loops over a tile's weights. CUDA unrolls them, so that the weights stay in registers. */
#define NQ_NO_UNROLL_ON_CPU NQ_NO_UNROLL

/* In CUDA each lane is a thread, and every thread executes the scalar code between vector operations. The next four
 * macros annotate accesses to memory that the lanes share. On a CPU they expand to serial code. */

/* Executes the next statement in one lane, with a barrier before and after it. */
#define NQ_SINGLE_LANE
/* Distributes independent iterations over the lanes, with a barrier before and after the loop. */
#define NQ_FOR_LANE_STRIDED(i, count) for (int i = 0; i < (count); i++)
/* Stores a vi without a barrier. Until the next barrier, each lane may read back only its own element. */
#define NQ_STORE_PER_LANE(target, v) vi_store(target, v)
/* Declares `name` as a pointer to a small variable that the lanes share. */
#define NQ_SHARED(type, name) type name##_storage, *const name = &name##_storage

/* The number of elements that a serial loop loads before it stores any. It is above 1 in CUDA, where a load that
 * follows a store has a long latency. */
#define NQ_LOAD_BATCH 1

/* Forces `array` into memory. A broadcast from memory costs no more than a load, but compilers prefer to keep a small
 * array in registers and shuffle it. */
#define NQ_KEEP_IN_MEMORY(array) __asm__("" : "+m"(array))

/* Returns data + offset bytes. The result may be out of bounds, so it is valid only for prefetching. */
static inline const uint8_t *nq_get_prefetch_address(const void *data, size_t offset) {
    return (const uint8_t *)((uintptr_t)data + offset);
}
static inline void nq_prefetch(const void *data, size_t offset) {
    __builtin_prefetch(nq_get_prefetch_address(data, offset));
}
#endif

#define NQ_ALIGNED __attribute__((aligned(64)))

/* Compiles only the functions between the two macros for `isa`, so that the extension loads on any processor. */
#define NQ_PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define NQ_BEGIN_TARGET(isa) NQ_PRAGMA(clang attribute push(__attribute__((target(isa))), apply_to = function))
#define NQ_END_TARGET NQ_PRAGMA(clang attribute pop)
#else
#define NQ_BEGIN_TARGET(isa) NQ_PRAGMA(GCC target(isa))
#define NQ_END_TARGET
#endif

#define NQ_MIN(a, b) ((a) < (b) ? (a) : (b))
#define NQ_MAX(a, b) ((a) > (b) ? (a) : (b))
#define NQ_ARRAY_SIZE(array) ((int)(sizeof(array) / sizeof *(array)))

enum {
    /* A tile is ggml's super-block (QK_K): 256 consecutive weights that are encoded together. It holds one block of a
     * K-quant, IQ4_XS or NUQ, or eight blocks of a format with 32 weights per block. */
    NQ_TILE = 256,
    /* A run is 32 consecutive weights that are unpacked together. Their codes fill one byte vector (vb). */
    NQ_RUN = 32,
};

typedef enum { NQ_FLOAT32, NQ_FLOAT16, NQ_BFLOAT16, NQ_FLOAT64 } nq_dtype;
typedef enum { NQ_FAST, NQ_DEFAULT, NQ_BEST } nq_effort;

static inline int nq_get_itemsize(nq_dtype dtype) { return dtype == NQ_FLOAT64 ? 8 : dtype == NQ_FLOAT32 ? 4 : 2; }

/* Defines nq_get_<name> and nq_put_<name>. Blocks are packed without padding, so their fields are unaligned. */
#define NQ_DEFINE_UNALIGNED_ACCESS(name, type)                                                                         \
    static inline type nq_get_##name(const void *source) {                                                             \
        type value;                                                                                                    \
        memcpy(&value, source, sizeof value);                                                                          \
        return value;                                                                                                  \
    }                                                                                                                  \
    static inline void nq_put_##name(void *target, type value) { memcpy(target, &value, sizeof value); }
NQ_DEFINE_UNALIGNED_ACCESS(u16, uint16_t)
NQ_DEFINE_UNALIGNED_ACCESS(u32, uint32_t)
NQ_DEFINE_UNALIGNED_ACCESS(u64, uint64_t)
NQ_DEFINE_UNALIGNED_ACCESS(f32, float)

#endif
