// Loads and stores of float32, float16, bfloat16 and (loads only) float64 arrays, as float32 registers.
#pragma once

#include "base.cuh"

NQ_INLINE uint32_t pack_f16x2(float low, float high) {
#if __CUDA_ARCH__ >= 800
    uint32_t pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
#else
    return vf_to_f16_bits(low) | uint32_t(vf_to_f16_bits(high)) << 16;
#endif
}

NQ_INLINE uint32_t pack_bf16x2(float low, float high) {
#if TARGET_ARCH >= 80
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
#else
    auto round_to_even = [](float v) {
        return v != v ? 0x7FFF0000 : vf_to_bits(v) + 0x7FFFu + (vf_to_bits(v) >> 16 & 1);
    };
    return __byte_perm(round_to_even(low), round_to_even(high), 0x7632);
#endif
}

NQ_INLINE uint32_t pack_16bit_pair(nq_dtype dtype, float low, float high) {
    return dtype == NQ_FLOAT16 ? pack_f16x2(low, high) : pack_bf16x2(low, high);
}

NQ_INLINE float upcast_16bit(uint16_t bits, nq_dtype dtype) {
    return dtype == NQ_FLOAT16 ? vf_set_f16(bits) : __uint_as_float(uint32_t(bits) << 16);
}

// Here and in store_floats, element `index` must be aligned to COUNT elements or to 16 bytes, whichever is less.
template <int COUNT> NQ_INLINE void load_floats(const void *array, nq_dtype dtype, int64_t index, float *values) {
    if (dtype == NQ_FLOAT32) {
        const auto stored = load_vector<COUNT>((const float *)array + index);
        UNROLLED_FOR(i, COUNT) values[i] = stored.data[i];
    } else if (dtype == NQ_FLOAT64) {
        UNROLLED_FOR(i, COUNT) values[i] = float(((const double *)array)[index + i]);
    } else {
        const auto stored = load_vector<COUNT>((const uint16_t *)array + index);
        UNROLLED_FOR(i, COUNT) values[i] = upcast_16bit(stored.data[i], dtype);
    }
}

template <int COUNT> NQ_INLINE void store_floats(void *array, nq_dtype dtype, int64_t index, const float *values) {
    if (dtype == NQ_FLOAT32) {
        Vector<float, COUNT> stored;
        UNROLLED_FOR(i, COUNT) stored.data[i] = values[i];
        store_vector<COUNT, float, true>((float *)array + index, stored);
        return;
    }
    Vector<uint32_t, (COUNT + 1) / 2> stored;
    UNROLLED_FOR(i, (COUNT + 1) / 2)
        stored.data[i] = pack_16bit_pair(dtype, values[2 * i], values[min(2 * i + 1, COUNT - 1)]);
    if constexpr (COUNT == 1) ((uint16_t *)array)[index] = uint16_t(stored.data[0]);
    else store_vector<COUNT / 2, uint32_t, true>((uint32_t *)((uint16_t *)array + index), stored);
}

NQ_INLINE float load_float(const void *array, nq_dtype dtype, int64_t index) {
    float value;
    load_floats<1>(array, dtype, index, &value);
    return value;
}
