// Y[M, N] = X[M, K] @ W[N, K]^T with int8 X and dp4a, without tensor cores: for M <= 4, and for any M before sm_75.
//
// X comes from quantize_q8_1.cu, in the MMQ layout, and each warp stages its K tile in shared memory. A lane unpacks
// its weights to int8, computes an int32 dot product per sub-block and row of X, and scales it into float32.
//
// mainloop.cuh calls the methods below. A block computes a TILE_M x (16 * ROW_TILES) tile of Y, with split-K across its
// warps. W is quantized, and read in tiles of 16 rows by 128 columns (a row tile by a K tile), of which lane 4g + t
// holds a packed fragment: run t, 32 columns, of rows 2g and 2g + 1. params.cuh lists the shared macros.
#include "int8_base.cuh"

struct Dp4a : Int8Base {
    using SharedStorage = Int8XTile;
    SimtAccumulators accumulators;

    __device__ Dp4a(const MatmulParams &params, const BlockTile &tile, const RowTile *) : Int8Base(params, tile) {}

    __device__ void multiply_tile(int row_tile, const PackedFragment &fragment, SharedStorage &shared) {
        const int run_index = get_lane_index() % 4;
        UNROLLED_FOR(m, TILE_M) {
            const auto x_codes = load_vector<8>(shared.blocks[m].codes + 8 * run_index);
            UNROLLED_FOR(row, 2)
                UNROLLED_FOR(sub_block, SUB_BLOCKS_PER_RUN) {
                    int dot = 0;
                    UNROLLED_FOR(i, SUB_BLOCK_WORDS)
                        dot = __dp4a(int(unpack_int8_levels(fragment, row, 4 * sub_block + i)),
                                     int(x_codes.data[4 * sub_block + i]), dot);
                    accumulate_sub_block(accumulators.data[row_tile][m][row], dot,
                                         get_scale_offset(fragment, row, sub_block), shared.get_scale(m, run_index),
                                         shared.sums[m][run_index * SUB_BLOCKS_PER_RUN + sub_block]);
                }
        }
    }

    template <typename Visit> __device__ void visit_sums(int row_tile, Visit visit) const {
        accumulators.visit_sums(row_tile, visit);
    }
};

DEFINE_MATMUL_KERNEL(dp4a, Dp4a)
