// Scales a row of activations and converts it to float16, for the layouts of f16_layout.cuh.
//
// A group of whole warps takes one K split of one row. It reduces the absmax, and then writes the values times the
// power of two that fits them into float16's range. Eight threads cover one K tile. Columns beyond K become zeros.
//
// Macros: X_TYPE; X_ALIGNED, whether X can be loaded eight elements at a time.
#pragma once

#include "../common/float_io.cuh"
#include "f16_layout.cuh"

// One thread's part of a K tile: eight consecutive pairs of one run.
struct TileSlice {
    float data[2][8]; // [element of the pair][pair]
};
NQ_INLINE int get_slice_run() { return threadIdx.x % 4; }
NQ_INLINE int get_slice_first_pair() { return threadIdx.x % 8 / 4 * 8; }

NQ_INLINE TileSlice load_slice(const void *x, int64_t row_start, int k, int k_tile) {
    TileSlice slice = {};
    UNROLLED_FOR(element_index, 2) {
        const int column = TILE_K * k_tile + 32 * get_slice_run() + 16 * element_index + get_slice_first_pair();
        if (X_ALIGNED) {
            // Converting inside the condition would make each load wait for the previous one.
            constexpr int VECTOR_COUNT = X_TYPE == NQ_FLOAT64 ? 4 : X_TYPE == NQ_FLOAT32 ? 2 : 1;
            Vector<uint4, VECTOR_COUNT> stored = {};
            if (column < k)
                stored = load_vector<VECTOR_COUNT>((const uint4 *)x + ((row_start + column) >> 3) * VECTOR_COUNT);
            load_floats<8>(&stored, X_TYPE, 0, slice.data[element_index]);
        } else {
            UNROLLED_FOR(i, 8)
                if (column + i < k) slice.data[element_index][i] = load_float(x, X_TYPE, row_start + column + i);
        }
    }
    return slice;
}

// Four f16x2 words: consecutive pairs of one run or, after transpose_quad, one pair of each of the four runs.
using PackedQuad = Vector<uint32_t, 4>;

// Transposes the 4 x 4 words of each group of four lanes.
NQ_INLINE PackedQuad transpose_quad(PackedQuad quad) {
    UNROLLED_FOR(step, 2) {
        const int distance = 1 << step;
        const bool is_upper = threadIdx.x & distance;
        UNROLLED_FOR(i, 4) {
            if (i & distance) continue;
            uint32_t &low = quad.data[i], &high = quad.data[i + distance];
            const uint32_t received = __shfl_xor_sync(FULL_WARP_MASK, is_upper ? low : high, distance);
            low = is_upper ? received : low, high = is_upper ? high : received;
        }
    }
    return quad;
}

// Calls store(k_tile, first_pair, PackedQuad) twice for each of this thread's K tiles, and returns the inverse scale.
// With TRANSPOSE, the quad is pair `first_pair + get_slice_run()` of all runs. `row_start` is in elements.
// Every thread of the block must call it, and `group_warp_count` consecutive warps must pass the same row.
template <int CACHED_SLICES, bool TRANSPOSE, typename Store>
NQ_INLINE float pack_row(const void *x, int64_t row_start, int k, int first_k_tile, int k_tile_step,
                         int group_warp_count, Store store) {
    __shared__ int warp_absmax[32];
    // A thread's first slices, which are usually all, stay in registers for both passes.
    TileSlice cached_slices[CACHED_SLICES];
    UNROLLED_FOR(i, CACHED_SLICES) cached_slices[i] = load_slice(x, row_start, k, first_k_tile + i * k_tile_step);
    auto visit_slices = [&](auto visit) {
        int k_tile = first_k_tile;
        UNROLLED_FOR(i, CACHED_SLICES) visit(k_tile, cached_slices[i]), k_tile += k_tile_step;
        NQ_NO_UNROLL
        for (; __any_sync(FULL_WARP_MASK, TILE_K * k_tile < k); k_tile += k_tile_step)
            visit(k_tile, load_slice(x, row_start, k, k_tile));
    };

    int absmax_bits = 0;
    visit_slices([&](int, const TileSlice &slice) {
        UNROLLED_FOR(i, 16) absmax_bits = max(absmax_bits, vf_abs_bits(slice.data[i / 8][i % 8]));
    });
    absmax_bits = reduce_warp_max(absmax_bits);
    if (group_warp_count > 1) {
        const uint32_t warp = threadIdx.x / 32, first_warp = warp - warp % group_warp_count;
        if (!get_lane_index()) warp_absmax[warp] = absmax_bits;
        __syncthreads();
        absmax_bits =
            reduce_warp_max(get_lane_index() < group_warp_count ? warp_absmax[first_warp + get_lane_index()] : 0);
    }
    const F16Scale scale = compute_f16_scale(absmax_bits);

    visit_slices([&](int k_tile, const TileSlice &slice) {
        UNROLLED_FOR(half, 2) {
            PackedQuad quad;
            UNROLLED_FOR(i, 4)
                quad.data[i] =
                    pack_f16x2(slice.data[0][4 * half + i] * scale.factor, slice.data[1][4 * half + i] * scale.factor);
            if (TRANSPOSE) quad = transpose_quad(quad);
            if (TILE_K * k_tile < k) store(k_tile, get_slice_first_pair() + 4 * half, quad);
        }
    });
    return scale.inverse;
}
