// Y[M, N] = X[M, K] @ W[N, K]^T for M <= TILE_M <= 8, with float16 mma.sync and the conversion of X fused into the same
// launch. W is dequantized in registers to the A operand, X is the B operand, and accumulators are float32.
//
// X is row-major, of type X_TYPE, and aligned to two elements. Each warp scales its K tile of X by a power of two per
// row, converts it to float16, and permutes it through shared memory into B fragments. As the scale changes with the
// K tile, each tile's result is unscaled before it is accumulated.
//
// mainloop.cuh calls the methods below. A block computes a TILE_M x (16 * ROW_TILES) tile of Y, with split-K across its
// warps. W is quantized, and read in tiles of 16 rows by 128 columns (a row tile by a K tile), of which lane 4g + t
// holds a packed fragment: run t, 32 columns, of rows 2g and 2g + 1. params.cuh lists the shared macros.
#include "../activations/f16_layout.cuh"
#include "mma_f16_base.cuh"

static_assert(!PREGROUPED, "this kernel reads consecutive rows of X");

struct MmaF16Fused : MmaF16Base {
    static constexpr bool IS_SINGLE_LAUNCH = true;
    struct SharedStorage {
        // Pair p of a run is its columns p and p + 16, as f16x2. Indexed [m][p / 4][run][p % 4], and padded from 64
        // words so that adjacent rows use different banks.
        alignas(16) uint32_t pairs[TILE_M][80];
        float inverse_scales[TILE_M];
    };

    const MatmulParams &params;
    const char *x;
    const int valid_m;
    float prefetched[TILE_M][2][2]; // this lane's two pairs: [m][element of the pair][pair]
    float inverse_scales[M_GROUPS][2];

    __device__ MmaF16Fused(const MatmulParams &params, const BlockTile &tile, const RowTile *row_tiles)
        : MmaF16Base(params, row_tiles), params(params),
          x(params.x + tile.first_x_row * params.x_stride * nq_get_itemsize(X_TYPE)), valid_m(tile.valid_m) {}

    __device__ void prefetch_x(int k_tile) {
        UNROLLED_FOR(m, TILE_M)
            UNROLLED_FOR(element_index, 2) {
                const int column =
                    TILE_K * k_tile + get_lane_index() / 8 * 32 + 16 * element_index + get_lane_index() % 8 * 2;
                float *values = prefetched[m][element_index];
                values[0] = values[1] = 0;
                if ((FULL_K_TILES || column < params.layout.k) && (!m || m < valid_m))
                    load_floats<2>(x, X_TYPE, m * params.x_stride + column, values);
            }
    }

    __device__ void stage_x(int, SharedStorage &shared) {
        const int lane = get_lane_index();
        UNROLLED_FOR(m, TILE_M) {
            const auto &values = prefetched[m];
            const float absmax =
                fmaxf(fmaxf(fabsf(values[0][0]), fabsf(values[0][1])), fmaxf(fabsf(values[1][0]), fabsf(values[1][1])));
            const F16Scale scale = compute_f16_scale(reduce_warp_max(vf_to_bits(absmax)));
            Vector<uint32_t, 2> pairs;
            UNROLLED_FOR(i, 2) pairs.data[i] = pack_f16x2(values[0][i] * scale.factor, values[1][i] * scale.factor);
            store_vector(shared.pairs[m] + lane % 8 / 2 * 16 + lane / 8 * 4 + lane % 2 * 2, pairs);
            if (!lane) shared.inverse_scales[m] = scale.inverse;
        }
        __syncwarp();
        UNROLLED_FOR(group, M_GROUPS) {
            UNROLLED_FOR(quad, 4) {
                const auto words =
                    load_vector<4>(shared.pairs[(8 * group + lane / 4) % TILE_M] + 16 * quad + lane % 4 * 4);
                UNROLLED_FOR(i, 4) b_fragments[group][4 * quad + i] = words.data[i];
            }
            UNROLLED_FOR(i, 2)
                inverse_scales[group][i] = shared.inverse_scales[(8 * group + lane % 4 * 2 + i) % TILE_M];
        }
    }

    __device__ void multiply_tile(int row_tile, const PackedFragment &fragment, SharedStorage &) {
        const AFragments a_fragments = dequantize_to_f16(fragment, sqrt_row_scales[row_tile]);
        UNROLLED_FOR(group, M_GROUPS) {
            float tile_sums[4] = {}, *totals = accumulators.data[row_tile][group];
            multiply_f16_fragments(a_fragments, b_fragments[group], tile_sums);
            UNROLLED_FOR(i, 4) totals[i] = fmaf(tile_sums[i], inverse_scales[group][i % 2], totals[i]);
        }
    }
};

DEFINE_MATMUL_KERNEL(mma_f16_fused, MmaF16Fused)
