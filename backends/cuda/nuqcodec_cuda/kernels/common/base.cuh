// Thread indices, unrolled loops, vectorized memory accesses and warp reductions.
//
// Every kernel is compiled by NVRTC for one set of macros, which its file header lists. All receive TARGET_ARCH, the
// architecture whose code paths they take (75 for sm_75). It is at most that of the device.
#pragma once

#include "nuqcodec/simd/cuda.h"

#define UNROLLED_FOR(i, count) _Pragma("unroll") for (int i = 0; i < (count); i++)

constexpr uint32_t FULL_WARP_MASK = 0xFFFFFFFF;
constexpr int TILE_K = 128; // columns per K tile, in the layouts of both weights and activations

NQ_INLINE int get_lane_index() { return threadIdx.x % 32; }
// Returns `value`, which all lanes must share. The shuffle lets the compiler keep it in a uniform register.
NQ_INLINE int mark_warp_uniform(int value) { return __shfl_sync(FULL_WARP_MASK, value, 0); }
NQ_INLINE int get_warp_index() { return mark_warp_uniform(threadIdx.x / 32); }
NQ_INLINE size_t get_global_thread_index() { return size_t(blockIdx.x) * blockDim.x + threadIdx.x; }

// Returns `base + index * stride` in one instruction. The compiler would otherwise hoist the widening of `stride`, and
// reassociate the additions.
template <typename Byte> NQ_INLINE Byte *offset_pointer(Byte *base, uint32_t index, uint32_t stride) {
    uint64_t offset;
    asm("mul.wide.u32 %0, %1, %2;" : "=l"(offset) : "r"(index), "r"(stride));
    asm("" : "+l"(base));
    return base + offset;
}

// A register array that load_vector and store_vector move in accesses of up to 16 bytes.
template <typename T, int COUNT> struct Vector {
    T data[COUNT];
};
template <int BYTES> struct WidestAccess {
    using Type = uint4;
};
template <> struct WidestAccess<8> {
    using Type = uint2;
};
template <> struct WidestAccess<4> {
    using Type = uint32_t;
};
template <> struct WidestAccess<2> {
    using Type = uint16_t;
};

template <int COUNT, typename T> NQ_INLINE Vector<T, COUNT> load_vector(const T *source) {
    using Chunk = typename WidestAccess<sizeof(T) * COUNT>::Type;
    Vector<T, COUNT> vector;
    UNROLLED_FOR(i, sizeof vector / sizeof(Chunk)) {
        const Chunk chunk = ((const Chunk *)source)[i];
        memcpy((Chunk *)&vector + i, &chunk, sizeof chunk);
    }
    return vector;
}

// IS_GLOBAL selects __stwb, because the compiler sometimes splits an ordinary vector store to global memory.
template <int COUNT, typename T, bool IS_GLOBAL = false>
NQ_INLINE void store_vector(T *destination, const Vector<T, COUNT> &vector) {
    using Chunk = typename WidestAccess<sizeof vector>::Type;
    UNROLLED_FOR(i, sizeof vector / sizeof(Chunk)) {
        Chunk chunk;
        memcpy(&chunk, (const Chunk *)&vector + i, sizeof chunk);
        if (IS_GLOBAL) __stwb((Chunk *)destination + i, chunk);
        else ((Chunk *)destination)[i] = chunk;
    }
}

// Callers pass the bit pattern of an absolute value. Compared as integers, NaN is the maximum and so propagates.
NQ_INLINE int reduce_warp_max(int bits) {
#if TARGET_ARCH >= 80
    return __reduce_max_sync(FULL_WARP_MASK, bits);
#else
    UNROLLED_FOR(step, 5) bits = max(bits, __shfl_xor_sync(FULL_WARP_MASK, bits, 1 << step));
    return bits;
#endif
}
