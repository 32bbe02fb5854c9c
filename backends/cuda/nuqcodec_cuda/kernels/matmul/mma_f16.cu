// Y[M, N] = X[M, K] @ W[N, K]^T for any M, with float16 mma.sync. W is dequantized in registers to the A operand, X is
// the B operand, and accumulators are float32.
//
// The previous kernel has converted X to float16 in B fragment order, so it is loaded from global memory straight into
// registers. Its scales, which may differ between K splits and so between warps, are undone just before the reduction.
//
// mainloop.cuh calls the methods below. A block computes a TILE_M x (16 * ROW_TILES) tile of Y, with split-K across its
// warps. W is quantized, and read in tiles of 16 rows by 128 columns (a row tile by a K tile), of which lane 4g + t
// holds a packed fragment: run t, 32 columns, of rows 2g and 2g + 1. params.cuh lists the shared macros.
#include "../activations/f16_layout.cuh"
#include "mma_f16_base.cuh"

// Loads B fragments, and the inverse scale of each row of the tile.
#if INDEXED
struct XReader {
    const char *x;
    const F16RowLayout layout;

    __device__ XReader(const MatmulParams &params, const BlockTile &)
        : x(params.x), layout{params.routing.x_row_count, count_k_tiles(params.layout)} {}

    __device__ void load_b_fragments(int k_tile, int group, uint32_t b_fragments[16]) const {
        const char *source = x + layout.get_tile_offset(get_x_row(8 * group + get_lane_index() / 4), k_tile);
        UNROLLED_FOR(quad, 4) {
            const auto words = load_vector<4>((const uint32_t *)source + 16 * quad + get_lane_index() % 4 * 4);
            UNROLLED_FOR(i, 4) b_fragments[4 * quad + i] = words.data[i];
        }
    }
    __device__ float load_inverse_scale(int m) const {
        return *(const float *)(x + layout.get_inverse_scale_offset(get_x_row(m)));
    }
};
#else
struct XReader {
    const uint32_t *x;           // this lane's first word
    const float *inverse_scales; // (TILE_M), of this warp's K split
    int64_t k_tile_stride;       // in words

    __device__ XReader(const MatmulParams &params, const BlockTile &tile) {
        const F16Layout layout = {params.x_matrix_count, count_k_tiles(params.layout), params.padded_m, WARP_COUNT};
        x = (const uint32_t *)(params.x + layout.get_tile_offset(tile.batch.x_matrix, 0, tile.first_m)) +
            get_lane_index();
        inverse_scales = (const float *)(params.x + layout.get_inverse_scale_offset(tile.batch.x_matrix,
                                                                                    get_warp_index(), tile.first_m));
        k_tile_stride = layout.get_tile_offset(0, 1, 0) / 4;
    }

    __device__ void load_b_fragments(int k_tile, int group, uint32_t b_fragments[16]) const {
        UNROLLED_FOR(p, 16) b_fragments[p] = x[k_tile * k_tile_stride + (16 * group + p) * 32];
    }
    __device__ float load_inverse_scale(int m) const { return inverse_scales[m]; }
};
#endif

struct MmaF16 : MmaF16Base {
    static constexpr bool IS_SINGLE_LAUNCH = false;
    struct SharedStorage {};

    const XReader x;
    const int valid_m;

    __device__ MmaF16(const MatmulParams &params, const BlockTile &tile, const RowTile *row_tiles)
        : MmaF16Base(params, row_tiles), x(params, tile), valid_m(tile.valid_m) {}

    // An expert's last tile is seldom full, so an indexed matmul skips the groups that have no rows.
    __device__ bool is_group_active(int group) const { return !INDEXED || !group || 8 * group < valid_m; }

    __device__ void prefetch_x(int) {}

    __device__ void stage_x(int k_tile, SharedStorage &) {
        UNROLLED_FOR(group, M_GROUPS)
            if (is_group_active(group)) x.load_b_fragments(k_tile, group, b_fragments[group]);
    }

    __device__ void multiply_tile(int row_tile, const PackedFragment &fragment, SharedStorage &) {
        const AFragments a_fragments = dequantize_to_f16(fragment, sqrt_row_scales[row_tile]);
        UNROLLED_FOR(group, M_GROUPS)
            if (is_group_active(group))
                multiply_f16_fragments(a_fragments, b_fragments[group], accumulators.data[row_tile][group]);
    }

    template <typename Visit> __device__ void visit_sums(int row_tile, Visit visit) const {
        MmaF16Base::visit_sums(row_tile, [&](int m, float even_sum, float odd_sum) {
            const float inverse_scale = x.load_inverse_scale(m);
            visit(m, even_sum * inverse_scale, odd_sum * inverse_scale);
        });
    }
};

DEFINE_MATMUL_KERNEL(mma_f16, MmaF16)
