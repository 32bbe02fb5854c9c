// The staging of int8 activations and the sub-block scaling that dp4a.cu and mmq.cu share. X is in the layout of
// q8_1_layout.cuh, with float32 scales.
#pragma once

#include "../activations/q8_1_layout.cuh"
#include "../weights/unpack.cuh"
#include "mainloop.cuh"

constexpr int SUB_BLOCKS_PER_TILE = 4 * SUB_BLOCKS_PER_RUN; // in one row of a K tile
constexpr int SUB_BLOCK_WORDS = 8 / SUB_BLOCKS_PER_RUN;     // of four int8 each

// One K tile of X, in a warp's shared memory.
struct Int8XTile {
    MmqBlock blocks[TILE_M];
    float sums[TILE_M][SUB_BLOCKS_PER_TILE]; // affine formats only: of dequantized X, to multiply the weights' offsets

    __device__ float get_scale(int m, int run_index) const { return __uint_as_float(blocks[m].scales[run_index]); }
};

struct Int8Base {
    static constexpr bool IS_SINGLE_LAUNCH = false;

    const MmqBlock *x;
    int k_tile_stride; // in blocks
    int valid_m;

    __device__ Int8Base(const MatmulParams &params, const BlockTile &tile)
        : x((const MmqBlock *)params.x + int64_t(tile.batch.x_matrix) * count_k_tiles(params.layout) * params.m +
            tile.first_m),
          k_tile_stride(params.m), valid_m(min(TILE_M, tile.valid_m)) {}

    __device__ void prefetch_x(int) {}

    __device__ void stage_x(int k_tile, Int8XTile &shared) {
        constexpr int CHUNKS_PER_BLOCK = sizeof(MmqBlock) / sizeof(uint4);
        const uint4 *source = (const uint4 *)(x + int64_t(k_tile) * k_tile_stride);
        UNROLLED_FOR(step, (TILE_M * CHUNKS_PER_BLOCK + 31) / 32) {
            const int i = 32 * step + get_lane_index();
            if (i < TILE_M * CHUNKS_PER_BLOCK)
                ((uint4 *)shared.blocks)[i] = i < valid_m * CHUNKS_PER_BLOCK ? source[i] : uint4{};
        }
        __syncwarp();
        if (!HAS_MIN) return;
        for (int i = get_lane_index(); i < TILE_M * SUB_BLOCKS_PER_TILE; i += 32) {
            const int m = i / SUB_BLOCKS_PER_TILE, sub_block = i % SUB_BLOCKS_PER_TILE;
            const auto codes = load_vector<SUB_BLOCK_WORDS>(shared.blocks[m].codes + sub_block * SUB_BLOCK_WORDS);
            int sum = 0;
            UNROLLED_FOR(word, SUB_BLOCK_WORDS) sum = __dp4a(int(codes.data[word]), int(BROADCAST_8), sum);
            shared.sums[m][sub_block] = float(sum) * shared.get_scale(m, sub_block / SUB_BLOCKS_PER_RUN);
        }
        __syncwarp();
    }
};

// Adds one sub-block's dot product to `total`. `dot` is the integer dot product of the weights' levels and X's codes.
NQ_INLINE void accumulate_sub_block(float &total, int dot, ScaleOffset scales, float x_scale, const float &x_sum) {
    total = fmaf(float(dot) * x_scale, scales.scale, total);
    if (HAS_MIN) total = fmaf(x_sum, scales.offset, total);
}
