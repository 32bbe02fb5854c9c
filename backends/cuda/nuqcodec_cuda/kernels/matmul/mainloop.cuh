// The main loop of all matmul kernels except wgmma_f16: Y[M, N] = X[M, K] @ W[N, K]^T, with split-K across warps.
//
// A block computes a TILE_M x (16 * ROW_TILES) tile of Y. Warp w takes K tiles w, w + WARP_COUNT, ... of 128 columns,
// and loads their packed fragments from global memory straight into registers, one iteration ahead. At the end the
// warps' accumulators are reduced through shared memory in a fixed order, so results are deterministic. With PDL, the
// first fragments are loaded while the previous kernel is still running. That kernel may write the indices of an
// indexed matvec, so the expert is speculative: each warp reads it again after the wait, and restarts if it differs.
//
// A kernel supplies a WarpMma class, which multiplies one K tile:
//
//   WarpMma(params, block_tile, row_tiles)
//   IS_SINGLE_LAUNCH                  true if no kernel has preprocessed X and, unless indexed, M <= TILE_M
//   SharedStorage                     the shared memory of one warp
//   prefetch_x(k_tile)                starts loading X into registers, one iteration ahead
//   stage_x(k_tile, shared)           makes X ready for multiply_tile
//   multiply_tile(r, fragment, shared)  accumulates the current K tile of the block's row tile r
//   visit_sums(r, visit)              calls visit(m, even_sum, odd_sum) for each m < TILE_M, in one lane of each group
//                                     4g to 4g + 3, with the warp's sums for rows 2g and 2g + 1 of row tile r
#pragma once

#include "params.cuh"

// An indexed matvec keeps more loads in flight if it has 128 registers, and they can hold one more fragment.
constexpr bool LOADS_BEFORE_MULTIPLYING = INDEXED && !PREGROUPED && WARP_COUNT * MIN_BLOCKS_PER_SM <= 16 &&
                                          (ROW_TILES + 1) * (FRAGMENT_WORDS + HEADER_WORDS) <= 48;

template <typename WarpMma, bool IS_SPECULATIVE = INDEXED && !PREGROUPED>
NQ_INLINE void run_mainloop(const MatmulParams &params, typename WarpMma::SharedStorage *shared) {
    const WeightLayout &layout = params.layout;
    const int warp = get_warp_index(), k_tile_count = count_k_tiles(layout);
    const BlockTile tile = get_block_tile(params, blockIdx.x, ROW_TILES, WarpMma::IS_SINGLE_LAUNCH);
    if (INDEXED && !tile.valid_m) return;
    RowTile row_tiles[ROW_TILES];
    UNROLLED_FOR(r, ROW_TILES) row_tiles[r] = get_row_tile(params, tile, r);

    if (WarpMma::IS_SINGLE_LAUNCH) launch_dependent_kernels();
    PackedFragment fragments[ROW_TILES];
    if (warp < k_tile_count)
        UNROLLED_FOR(r, ROW_TILES)
            fragments[r] = load_fragment(row_tiles[r], layout, get_fragment_coord(layout, warp, get_lane_index()));
    UNROLLED_FOR(r, ROW_TILES) prefetch_headers(row_tiles[r], layout, threadIdx.x);
    WarpMma mma(params, tile, row_tiles);
    wait_for_previous_kernel();
    const uint32_t expert = IS_SPECULATIVE ? load_expert(params, tile.first_m) : 0;
    if (warp < k_tile_count) mma.prefetch_x(warp);
    if constexpr (IS_SPECULATIVE)
        if (expert != tile.expert) return run_mainloop<WarpMma, false>(params, shared);
    NQ_NO_UNROLL
    for (int k_tile = warp; k_tile < k_tile_count; k_tile += WARP_COUNT) {
        const int next_k_tile = k_tile + WARP_COUNT;
        __syncwarp();
        mma.stage_x(k_tile, shared[warp]);
        if (next_k_tile < k_tile_count) mma.prefetch_x(next_k_tile);
        UNROLLED_FOR(r, ROW_TILES) {
            const PackedFragment fragment = fragments[r];
            if (!LOADS_BEFORE_MULTIPLYING) mma.multiply_tile(r, fragment, shared[warp]);
            if (next_k_tile < k_tile_count)
                fragments[r] =
                    load_fragment(row_tiles[r], layout, get_fragment_coord(layout, next_k_tile, get_lane_index()));
            if (LOADS_BEFORE_MULTIPLYING) mma.multiply_tile(r, fragment, shared[warp]);
        }
    }
    launch_dependent_kernels();

    // The split-K reduction. Indexed [warp][m][n], and padded so that rows start in different banks.
    auto partial_sums = (float (*)[TILE_M][ROW_TILE_N * ROW_TILES + 8]) dynamic_smem;
    UNROLLED_FOR(r, ROW_TILES)
        mma.visit_sums(r, [&](int m, float even_sum, float odd_sum) {
            store_vector(&partial_sums[warp][m][ROW_TILE_N * r + get_lane_index() / 4 * 2],
                         OutputPair{even_sum, odd_sum});
        });
    __syncthreads();
    constexpr int PAIRS_ALONG_N = ROW_TILE_N / 2 * ROW_TILES;
    NQ_NO_UNROLL
    for (int i = threadIdx.x; i < PAIRS_ALONG_N * (INDEXED ? tile.valid_m : TILE_M); i += 32 * WARP_COUNT) {
        const int m = i / PAIRS_ALONG_N, n_in_tile = i % PAIRS_ALONG_N * 2,
                  n = ROW_TILE_N * tile.first_row_tile + n_in_tile;
        const OutputPair bias = load_bias(params, tile, n);
        OutputPair total = {};
        UNROLLED_FOR(w, WARP_COUNT)
            UNROLLED_FOR(j, 2) total.data[j] += load_vector<2>(&partial_sums[w][m][n_in_tile]).data[j];
        store_output(params, tile, m, n, total, bias);
    }
}

#define DEFINE_MATMUL_KERNEL(name, WarpMma)                                                                            \
    extern "C" __global__ void __launch_bounds__(32 * WARP_COUNT, MIN_BLOCKS_PER_SM) name(const MatmulParams params) { \
        __shared__ WarpMma::SharedStorage shared[WARP_COUNT];                                                          \
        run_mainloop<WarpMma>(params, shared);                                                                         \
    }

// An m16n8 MMA has W as its A operand and X as its B operand, so it covers one row tile and a group of 8 rows of X.
constexpr int M_GROUPS = (TILE_M + 7) / 8;

// C fragments. Lane 4g + t holds rows 2t and 2t + 1 of each group of X, for rows 2g and 2g + 1 of the row tile.
struct MmaAccumulators {
    float data[ROW_TILES][M_GROUPS][4] = {};

    template <typename Visit> __device__ void visit_sums(int row_tile, Visit visit) const {
        UNROLLED_FOR(group, M_GROUPS)
            UNROLLED_FOR(i, 2) {
                const int m = 8 * group + get_lane_index() % 4 * 2 + i;
                if (m < TILE_M) visit(m, data[row_tile][group][i], data[row_tile][group][2 + i]);
            }
    }
};

// Without tensor cores, each lane accumulates its own runs, and the four lanes of a row pair are reduced at the end.
struct SimtAccumulators {
    float data[ROW_TILES][TILE_M][2] = {};

    template <typename Visit> __device__ void visit_sums(int row_tile, Visit visit) const {
        UNROLLED_FOR(m, TILE_M) {
            float sums[2] = {data[row_tile][m][0], data[row_tile][m][1]};
            UNROLLED_FOR(row, 2)
                UNROLLED_FOR(step, 2) sums[row] += __shfl_xor_sync(FULL_WARP_MASK, sums[row], 1 << step);
            if (get_lane_index() % 4 == m % 4) visit(m, sums[0], sums[1]);
        }
    }
};
