// The layout of activations X[M, K] as scaled float16, in the K order of the weights' fragments.
//
// A matrix is stored as f16x2 words indexed [K tile][m / 8][pair][m % 8][run], where pair p of a run of 32 columns is
// its columns p and p + 16. Each [m % 8][run] array is thus one register of an mma.sync B fragment for all 32 lanes,
// and also one 8 x 16-byte core matrix of a wgmma B operand.
//
// K tile t belongs to K split t % k_split_count: a warp or a block with accumulators of its own. So each split of each
// row can have its own scale. The float32 inverse scales follow all the matrices, indexed [matrix][split][m].
#pragma once

#include "../common/base.cuh"

constexpr int F16_ROW_BYTES = 2 * TILE_K; // of one row of X in one K tile

struct F16Layout {
    uint32_t matrix_count;
    int k_tile_count, padded_m, k_split_count;

    // Both return byte offsets. Here `m` must be a multiple of 8.
    __device__ int64_t get_tile_offset(int64_t matrix, int k_tile, int m) const {
        return ((matrix * k_tile_count + k_tile) * padded_m + m) * F16_ROW_BYTES;
    }
    __device__ int64_t get_inverse_scale_offset(int64_t matrix, int split, int m) const {
        return get_tile_offset(matrix_count, 0, 0) + ((matrix * k_split_count + split) * padded_m + m) * sizeof(float);
    }
};

// The layout for an indexed matmul, which gathers rows: [row][K tile], followed by one inverse scale for each row. The
// words of a K tile are indexed [pair][run] for wgmma, and [pair / 4][run][pair % 4] for mma.sync, so that both load 16
// bytes at a time.
struct F16RowLayout {
    uint32_t row_count;
    int k_tile_count;

    __device__ int64_t get_tile_offset(uint32_t row, int k_tile) const {
        return uint64_t(row) * uint32_t(k_tile_count * F16_ROW_BYTES) + k_tile * F16_ROW_BYTES;
    }
    __device__ int64_t get_inverse_scale_offset(uint32_t row) const {
        return get_tile_offset(row_count, 0) + row * sizeof(float);
    }
};

struct F16Scale {
    float factor, inverse;
};
// Returns the power of two that brings an absolute maximum, given as float32 bits, into [2^14, 2^15).
NQ_INLINE F16Scale compute_f16_scale(int absmax_bits) {
    const int exponent = max(absmax_bits & 0x7F800000, 15 << 23);
    return {__uint_as_float((268u << 23) - exponent), __int_as_float(exponent - (14 << 23))};
}
