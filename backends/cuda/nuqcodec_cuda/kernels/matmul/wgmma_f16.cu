// Y[M, N] = X[M, K] @ W[N, K]^T on sm_90a, with float16 wgmma and float32 accumulators.
//
// A block computes a TILE_M x (16 * WARP_COUNT) tile of Y, one K tile of 128 columns per step.
//
// - W is quantized, and is the A operand, from registers. Each warp loads the packed fragments of its own row tile
//   (16 rows) one step ahead and dequantizes them. Only other warpgroups' wgmma overlaps the dequantization.
// - X is the B operand, shared by all warps, so wgmma's n dimension is M of Y. The previous kernel has converted
//   it to scaled float16, and wgmma_pipeline.cuh copies it into shared memory.
// - Split-K: block s of a cluster of K_SPLIT_COUNT blocks takes K tiles s, s + K_SPLIT_COUNT, ... The partial sums are
//   reduced through distributed shared memory in a fixed order, so results are deterministic.
// - An indexed matmul has no split-K. A block may instead compute several consecutive N tiles without draining its
//   pipeline, which amortizes its startup when K is small.
// - PDL: the first weights are loaded while the previous kernel is still running; in an indexed matmul, only into L2.
//
// Macros: those of params.cuh, with ROW_TILES equal to WARP_COUNT; STAGE_COUNT, at least 2; K_SPLIT_COUNT;
// N_TILES_PER_BLOCK.
#include "../weights/dequantize_f16.cuh"
#include "wgmma_pipeline.cuh"

constexpr int TILE_N = ROW_TILE_N * WARP_COUNT;

using PartialSums = float[TILE_M][TILE_N + 8]; // padded so that rows start in different banks

// The split-K reduction and epilogue. Each block takes every K_SPLIT_COUNT-th m, and each thread four consecutive n.
NQ_INLINE void reduce_across_cluster(const MatmulParams &params, const BlockTile &tile,
                                     const PartialSums &partial_sums) {
    constexpr int THREADS_ALONG_N = TILE_N / 4, THREADS_ALONG_M = 32 * WARP_COUNT / THREADS_ALONG_N;
    const int n_in_tile = threadIdx.x % THREADS_ALONG_N * 4, n = ROW_TILE_N * tile.first_row_tile + n_in_tile;
    const OutputPair bias[2] = {load_bias(params, tile, n), load_bias(params, tile, n + 2)};
    sync_cluster();
    const int first_m = threadIdx.x / THREADS_ALONG_N * K_SPLIT_COUNT + blockIdx.x % K_SPLIT_COUNT;
#pragma unroll 2
    for (int m = first_m; m < TILE_M; m += THREADS_ALONG_M * K_SPLIT_COUNT) {
        OutputPair low_pair = {}, high_pair = {};
        UNROLLED_FOR(block_rank, K_SPLIT_COUNT) {
            const float4 sums = load_from_cluster_block(partial_sums[m] + n_in_tile, block_rank);
            low_pair.data[0] += sums.x, low_pair.data[1] += sums.y, high_pair.data[0] += sums.z,
                high_pair.data[1] += sums.w;
        }
        store_output(params, tile, m, n, low_pair, bias[0]);
        store_output(params, tile, m, n + 2, high_pair, bias[1]);
    }
    sync_cluster(); // other blocks may still be reading this block's shared memory
}

// A warp's row tile of W, with the packed fragment of its next step.
struct WarpWeights {
    RowTile row_tile;
    PackedFragment fragment;
    uint32_t sqrt_row_scales;
};
NQ_INLINE WarpWeights load_first_weights(const MatmulParams &params, const BlockTile &tile, int index, int k_tile) {
    const RowTile row_tile = get_row_tile(params, tile, index);
    return {row_tile,
            load_fragment(row_tile, params.layout, get_fragment_coord(params.layout, k_tile, get_lane_index())),
            load_sqrt_row_scales(row_tile, params.layout, get_lane_index() / 4)};
}

// The epilogue undoes the float16 scaling of both operands. With split-K, the partial sums overwrite the ring buffer.
template <int ACTIVE_M>
NQ_INLINE void store_accumulators(const MatmulParams &params, const BlockTile &tile, int n_tile, int warp,
                                  const float (*accumulators)[4], uint32_t sqrt_row_scales,
                                  const float *inverse_scales) {
    const int lane = get_lane_index(), n_in_tile = ROW_TILE_N * warp + lane / 4 * 2,
              n = ROW_TILE_N * tile.first_row_tile + TILE_N * n_tile + n_in_tile;
    if (K_SPLIT_COUNT > 1) __syncthreads();
    else if (n >= params.layout.n) return;
    const OutputPair bias = K_SPLIT_COUNT > 1 ? OutputPair{} : load_bias(params, tile, n);
    // Rows are processed in batches, whose loads from shared memory are all issued before the first store.
    constexpr int BATCH_M = 16, BATCH_SIZE = BATCH_M / 4;
    UNROLLED_FOR(batch, ACTIVE_M / BATCH_M) {
        const int first_m = batch * BATCH_M + lane % 4 * 2;
        uint32_t out_rows[BATCH_SIZE];
        float scales[BATCH_SIZE];
        UNROLLED_FOR(i, BATCH_SIZE) {
            const int m = first_m + i / 2 * 8 + i % 2;
            out_rows[i] = get_out_row(params, tile, m), scales[i] = inverse_scales[m];
        }
        const bool is_always_valid = INDEXED && (batch + 1) * BATCH_M <= ACTIVE_M - ACTIVE_M_STEP;
        UNROLLED_FOR(i, BATCH_SIZE) {
            const int m = first_m + i / 2 * 8 + i % 2;
            OutputPair sums;
            UNROLLED_FOR(r, 2)
                sums.data[r] = accumulators[(batch * BATCH_SIZE + i) / 2][2 * r + i % 2] *
                               get_row_output_scale(sqrt_row_scales, r) * (K_SPLIT_COUNT > 1 ? scales[i] : 1);
            if (K_SPLIT_COUNT > 1) store_vector((*(PartialSums *)dynamic_smem)[m] + n_in_tile, sums);
            else if (is_always_valid || m < tile.valid_m)
                store_pair(params, out_rows[i], n, sums, scales[i] * tile.scale, bias);
        }
    }
}

// Runs the main loop and the epilogue of `n_tile_count` consecutive N tiles, for the first ACTIVE_M rows of the M-tile.
template <int ACTIVE_M>
NQ_INLINE void multiply_rows(const MatmulParams &params, const BlockTile &tile, XPipeline &pipeline, int warp,
                             WarpWeights weights, int steps_per_tile, int n_tile_count) {
    // An expert's last tile is seldom full, so an indexed matmul selects a loop for its number of rows.
    if constexpr (INDEXED && ACTIVE_M > ACTIVE_M_STEP)
        if (tile.valid_m <= ACTIVE_M - ACTIVE_M_STEP)
            return multiply_rows<ACTIVE_M - ACTIVE_M_STEP>(params, tile, pipeline, warp, weights, steps_per_tile,
                                                           n_tile_count);
    constexpr int M_GROUPS = ACTIVE_M / 8;
    // The shuffle keeps the compiler from reading a special register again in each step.
    const int lane = __shfl_xor_sync(FULL_WARP_MASK, get_lane_index(), 0);
    __builtin_assume(unsigned(lane) < 32);
    pipeline.fill<ACTIVE_M>(warp);

    NQ_NO_UNROLL
    for (int n_tile = 0; n_tile < n_tile_count; n_tile++) {
        // Lane 4g + t accumulates rows 2t and 2t + 1 of each group of 8 rows of X, for rows 2g and 2g + 1 of W.
        float accumulators[M_GROUPS][4] = {};
        const uint32_t sqrt_row_scales = weights.sqrt_row_scales;
        NQ_NO_UNROLL
        for (int next_step = 1; next_step <= steps_per_tile; next_step++) {
            if (INDEXED) pipeline.wait_for_stage(); // its fence would wait for the loads below
            AFragments a_fragments = dequantize_to_f16(weights.fragment, sqrt_row_scales);
            UNROLLED_FOR(i, 32) fence_operand(a_fragments.registers[i / 4][i % 4]);
            if (next_step < steps_per_tile) {
                const int k_tile = pipeline.split + next_step * K_SPLIT_COUNT;
                weights.fragment =
                    load_fragment(weights.row_tile, params.layout, get_fragment_coord(params.layout, k_tile, lane));
            } else if (n_tile + 1 < n_tile_count) {
                weights = load_first_weights(params, tile, (n_tile + 1) * WARP_COUNT + warp, 0);
            }

            const uint64_t b_descriptor = pipeline.get_descriptor();
            if (!INDEXED) pipeline.wait_for_stage();
            fence_wgmma();
            UNROLLED_FOR(k_step, 8)
                issue_wgmma<ACTIVE_M>(a_fragments.registers[k_step],
                                      b_descriptor + XPipeline::get_descriptor_offset(k_step), accumulators);
            commit_wgmma();
            pipeline.refill<ACTIVE_M>(warp);
            wait_for_wgmma();
            UNROLLED_FOR(i, 4 * M_GROUPS) fence_operand(accumulators[i / 4][i % 4]);
            pipeline.release_stage();
        }

        pipeline.wait_for_scales();
        store_accumulators<ACTIVE_M>(params, tile, n_tile, warp, accumulators, sqrt_row_scales,
                                     pipeline.shared.inverse_scales);
    }
}

extern "C" __global__ void __launch_bounds__(32 * WARP_COUNT, MIN_BLOCKS_PER_SM)
#if K_SPLIT_COUNT > 1
    __cluster_dims__(K_SPLIT_COUNT)
#endif
        wgmma_f16(const MatmulParams params) {
    __shared__ PipelineStorage shared;
    const int warp = get_warp_index(), split = blockIdx.x % K_SPLIT_COUNT;
    const int steps_per_tile = (count_k_tiles(params.layout) - split + K_SPLIT_COUNT - 1) / K_SPLIT_COUNT;
    if (INDEXED) shared.init_barriers(); // get_block_tile then waits for the previous kernel and synchronizes
    const BlockTile tile = get_block_tile(params, blockIdx.x / K_SPLIT_COUNT, WARP_COUNT * N_TILES_PER_BLOCK, false);
    if (INDEXED && !tile.valid_m) return;
    const int n_tile_count =
        1 + min((params.layout.row_tile_count - tile.first_row_tile - 1u) / WARP_COUNT, N_TILES_PER_BLOCK - 1u);

    const WarpWeights weights = load_first_weights(params, tile, warp, split);
    XPipeline pipeline = {{params, tile, shared, split, steps_per_tile * n_tile_count}};
    if (!INDEXED) {
        shared.init_barriers(); // its branch keeps the compiler from moving the loads above past the wait
        __syncthreads();
        wait_for_previous_kernel();
    }
    launch_dependent_kernels();
    multiply_rows<TILE_M>(params, tile, pipeline, warp, weights, steps_per_tile, n_tile_count);
    if (K_SPLIT_COUNT > 1) reduce_across_cluster(params, tile, *(PartialSums *)dynamic_smem);
}
