// Y[M, N] = X[M, K] @ W[N, K]^T with float32 FMAs, without tensor cores. Neither operand is rounded below float32.
//
// X is row-major, of type X_TYPE. Each warp prefetches its K tile of X into registers and stages it in shared memory.
// A lane dequantizes its weights to float32, and multiplies each by up to TILE_M <= 8 rows of X.
//
// mainloop.cuh calls the methods below. A block computes a TILE_M x (16 * ROW_TILES) tile of Y, with split-K across its
// warps. W is quantized, and read in tiles of 16 rows by 128 columns (a row tile by a K tile), of which lane 4g + t
// holds a packed fragment: run t, 32 columns, of rows 2g and 2g + 1. params.cuh lists the shared macros.
#include "../weights/unpack.cuh"
#include "mainloop.cuh"

struct Exact {
    static constexpr bool IS_SINGLE_LAUNCH = false;
    struct SharedStorage {
        alignas(16) float x[TILE_M][4][36]; // [m][run][column], padded so that runs start in different banks
    };

    const MatmulParams &params;
    const int64_t x_offset; // of the block's first row, in elements
    const int valid_m;
    float prefetched[TILE_M][4];
    SimtAccumulators accumulators;

    __device__ Exact(const MatmulParams &params, const BlockTile &tile, const RowTile *)
        : params(params), x_offset(tile.first_x_row * params.x_stride), valid_m(tile.valid_m) {}

    __device__ void prefetch_x(int k_tile) {
        UNROLLED_FOR(m, TILE_M)
            UNROLLED_FOR(run_index, 4) {
                const int column = TILE_K * k_tile + 32 * run_index + get_lane_index();
                const bool is_in_bounds = column < params.layout.k && m < valid_m;
                prefetched[m][run_index] =
                    is_in_bounds ? load_float(params.x, X_TYPE, x_offset + get_x_row(m) * params.x_stride + column) : 0;
            }
    }

    __device__ void stage_x(int, SharedStorage &shared) {
        UNROLLED_FOR(m, TILE_M)
            UNROLLED_FOR(run_index, 4) shared.x[m][run_index][get_lane_index()] = prefetched[m][run_index];
        __syncwarp();
    }

    // Each run is summed separately before it is accumulated, which limits the rounding error for large K.
    __device__ void multiply_tile(int row_tile, const PackedFragment &fragment, SharedStorage &shared) {
        float run_sums[TILE_M][2] = {};
        UNROLLED_FOR(step, 8) {
            const int column = step / 2 * 4 + step % 2 * 16; // columns p and p + 16 are unpacked together
            UNROLLED_FOR(m, TILE_M) {
                const auto x = load_vector<4>(shared.x[m][get_lane_index() % 4] + column);
                UNROLLED_FOR(row, 2)
                    UNROLLED_FOR(i, 4)
                        run_sums[m][row] =
                            fmaf(dequantize_weight(fragment, row, column + i), x.data[i], run_sums[m][row]);
            }
        }
        UNROLLED_FOR(m, TILE_M)
            UNROLLED_FOR(row, 2) accumulators.data[row_tile][m][row] += run_sums[m][row];
    }

    template <typename Visit> __device__ void visit_sums(int row_tile, Visit visit) const {
        accumulators.visit_sums(row_tile, visit);
    }
};

DEFINE_MATMUL_KERNEL(exact, Exact)
