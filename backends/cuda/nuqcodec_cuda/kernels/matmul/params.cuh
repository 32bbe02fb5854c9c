// The parameters, block-to-tile mapping and epilogue of all matmul kernels. For each matrix of a batch they compute
//
//   Y[M, N] = tensor_scale * X[M, K] @ W[N, K]^T + bias[N]
//
// W is quantized, in the layout of weights/layout.cuh. Y is row-major. Lower-case m and n index the rows of X and of W.
// In an indexed matmul, each row of Y selects its own matrix of W instead; see routing.cuh.
//
// Macros, besides those of layout.cuh (matmul/kernel_selection.py selects them):
//   TILE_M             rows of X per block
//   ROW_TILES          row tiles, of 16 rows of W, per block
//   WARP_COUNT         warps per block
//   MIN_BLOCKS_PER_SM  the second argument of __launch_bounds__, which limits the registers per thread
//   BATCHED            whether W has several matrices
//   INDEXED            whether the matmul is indexed; dp4a and mmq do not support that
//   OUT_TYPE           the float type of Y
//   OUT_PAIR_ALIGNED   whether Y can be stored two elements at a time
#pragma once

#include "../common/float_io.cuh"
#include "../common/pdl.cuh"
#include "../weights/layout.cuh"
#if INDEXED
#include "routing.cuh"
#endif

// Whether indexed_prologue.cu has grouped the rows by expert.
constexpr bool PREGROUPED = INDEXED && TILE_M > 1;

// The host computes its size, as KernelConfig.shared_memory_bytes. wgmma's swizzle needs the larger alignment.
extern __shared__ __align__(INDEXED ? 1024 : 128) char dynamic_smem[];

// The lengths of one batch dimension in Y, X and W. The last two divide the first, and are broadcast by repetition.
struct BatchDimension {
    uint32_t out_length, x_length, weight_length;
};

// matmul/plan.py and matmul/indexed_plan.py pack this struct.
struct MatmulParams {
    const char *x; // floats, or in a layout of activations/, as the kernel requires
    const char *prepared_weights;
    const char *bias; // may be null
    char *out;
    float tensor_scale;
    nq_dtype bias_type;
    int64_t x_stride; // between rows of float X, in elements
    WeightLayout layout;
#if INDEXED
    Routing routing;
#else
    int m, padded_m; // M of one matrix, and M rounded up to a multiple of TILE_M
    uint32_t x_matrix_count;
    BatchDimension batch_dimensions[4]; // innermost first
#endif
};

// The flat indices of a matrix of Y and of its two operands.
struct BatchIndices {
    uint32_t out_matrix, x_matrix, weight_matrix;
};

// The tile of Y that one block computes.
struct BlockTile {
    BatchIndices batch;
    int first_m, first_row_tile;
    int valid_m;         // its rows that are in bounds; may exceed TILE_M
    int64_t first_x_row; // counted over all matrices; get_x_row is relative to this
    int bias_offset;
    uint32_t expert; // of an indexed matmul, from Routing::get_expert
    float scale;     // of the results: the tensor's scale, or NaN if the expert is out of range
};

#if INDEXED

__shared__ TileRows tile_rows;

// Bypasses L1, so that a second call sees what the previous kernel has written since the first.
NQ_INLINE uint32_t load_expert(const MatmulParams &params, uint32_t out_row) {
    return params.routing.get_expert(__ldcg(params.routing.indices + out_row));
}

// Starts loading ROW_TILES row tiles into L2, to use the memory bandwidth that the prologue leaves idle.
NQ_INLINE void prefetch_weights(const MatmulParams &params, uint32_t expert, int first_row_tile) {
#if TARGET_ARCH >= 90
    const int index = first_row_tile + threadIdx.x;
    if (threadIdx.x >= ROW_TILES || index >= params.layout.row_tile_count || expert >= params.routing.expert_count)
        return;
    const char *data = get_row_tile(params.prepared_weights, params.layout, expert, index).data;
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(data), "r"(params.layout.row_tile_bytes));
#endif
}

// `valid_m` is 0 if the tile is empty. If PREGROUPED, this waits for the previous kernel. Otherwise it does not, so the
// expert is speculative: that kernel may still be writing the indices.
//
// The M-tiles are divided into bands. In `tile_index`, M within a band varies fastest, then N, then the band. Blocks
// that run at the same time then share rows of X, and the weights of an expert with several tiles, in L2.
NQ_INLINE BlockTile get_block_tile(const MatmulParams &params, uint32_t tile_index, int row_tiles_per_block, bool) {
    const Routing &routing = params.routing;
    const uint32_t band_and_n_tile = routing.m_tiles_per_band.divide(tile_index),
                   band = routing.blocks_per_m_tile.divide(band_and_n_tile),
                   n_tile = band_and_n_tile - band * routing.blocks_per_m_tile.value,
                   m_tile = tile_index - (band_and_n_tile - band) * routing.m_tiles_per_band.value;
    if (m_tile >= routing.m_tile_count) return {}; // the last band is padded
    const uint32_t first_m = PREGROUPED ? 0 : m_tile, first_x_row = routing.rows_per_x_row.divide(first_m);
    // M-tile i has expert i if every expert has one tile. Otherwise that expert is read at a similar time, if at all.
    if (PREGROUPED && tile_index < routing.prefetch_block_count)
        prefetch_weights(params, m_tile, n_tile * row_tiles_per_block);
    const TileHeader header =
        PREGROUPED ? load_grouped_tile(routing, m_tile, tile_rows) : TileHeader{load_expert(params, m_tile), 1};
    const uint32_t expert = min(header.expert, routing.expert_count - 1);
    return {.batch = {.weight_matrix = expert},
            .first_m = int(first_m),
            .first_row_tile = int(n_tile * row_tiles_per_block),
            .valid_m = header.row_count,
            .first_x_row = first_x_row,
            .bias_offset = int(expert * params.layout.n),
            .expert = header.expert,
            .scale = header.expert == expert ? params.tensor_scale : __uint_as_float(0x7FC00000)};
}

// These map row `m` of a tile to a row of X and to a row of Y.
NQ_INLINE uint32_t get_x_row(int m) { return PREGROUPED ? tile_rows.x_rows[m] : 0; }
NQ_INLINE uint32_t get_out_row(const MatmulParams &, const BlockTile &tile, int m) {
    return PREGROUPED ? tile_rows.out_rows[m] : tile.first_m;
}

#else

NQ_INLINE BatchIndices get_batch_indices(const MatmulParams &params, uint32_t out_matrix) {
    BatchIndices indices = {out_matrix};
    if (!BATCHED) return indices;
    uint32_t x_step = 1, weight_step = 1;
    UNROLLED_FOR(d, 4) {
        const BatchDimension dimension = params.batch_dimensions[d];
        const uint32_t index = out_matrix % dimension.out_length;
        indices.x_matrix += index / (dimension.out_length / dimension.x_length) * x_step;
        indices.weight_matrix += index / (dimension.out_length / dimension.weight_length) * weight_step;
        out_matrix /= dimension.out_length, x_step *= dimension.x_length, weight_step *= dimension.weight_length;
    }
    return indices;
}

// In `tile_index`, M varies fastest, then N, then the batch.
NQ_INLINE BlockTile get_block_tile(const MatmulParams &params, uint32_t tile_index, int row_tiles_per_block,
                                   bool has_single_m_tile) {
    const uint32_t m_tile_count = has_single_m_tile ? 1 : uint32_t(params.padded_m) / TILE_M;
    const uint32_t n_tile_count = (params.layout.row_tile_count + row_tiles_per_block - 1u) / row_tiles_per_block,
                   n_tile = tile_index / m_tile_count;
    const BatchIndices batch = get_batch_indices(params, BATCHED ? n_tile / n_tile_count : 0);
    const int first_m = tile_index % m_tile_count * TILE_M;
    return {.batch = batch,
            .first_m = first_m,
            .first_row_tile = int((BATCHED ? n_tile % n_tile_count : n_tile) * row_tiles_per_block),
            .valid_m = params.m - first_m,
            .first_x_row = int64_t(batch.x_matrix) * params.m + first_m,
            .scale = params.tensor_scale};
}

NQ_INLINE uint32_t load_expert(const MatmulParams &, uint32_t) { return 0; }
NQ_INLINE int get_x_row(int m) { return m; }
NQ_INLINE uint32_t get_out_row(const MatmulParams &params, const BlockTile &tile, int m) {
    return tile.batch.out_matrix * params.m + tile.first_m + m;
}

#endif

// Returns the block's row tile number `index`. Row tiles beyond N repeat the last one.
NQ_INLINE RowTile get_row_tile(const MatmulParams &params, const BlockTile &tile, int index) {
    return get_row_tile(params.prepared_weights, params.layout, tile.batch.weight_matrix,
                        min(tile.first_row_tile + index, params.layout.row_tile_count - 1));
}

// The values for an even n and for n + 1.
using OutputPair = Vector<float, 2>;

NQ_INLINE OutputPair load_bias(const MatmulParams &params, const BlockTile &tile, int n) {
    OutputPair bias = {};
    UNROLLED_FOR(r, 2)
        if (params.bias && n + r < params.layout.n)
            bias.data[r] = load_float(params.bias, params.bias_type, tile.bias_offset + n + r);
    return bias;
}

// The epilogue: applies `scale` and `bias`, and stores the pair at column `n`, which is in bounds, of a row of Y.
NQ_INLINE void store_pair(const MatmulParams &params, uint32_t out_row, int n, OutputPair sums, float scale,
                          OutputPair bias) {
    UNROLLED_FOR(r, 2) sums.data[r] = fmaf(sums.data[r], scale, bias.data[r]);
    const int itemsize = nq_get_itemsize(OUT_TYPE);
    char *address = offset_pointer(params.out + int64_t(n) * itemsize, out_row * itemsize, params.layout.n);
    if (OUT_PAIR_ALIGNED) return store_floats<2>(address, OUT_TYPE, 0, sums.data);
    store_floats<1>(address, OUT_TYPE, 0, sums.data);
    if (n + 1 < params.layout.n) store_floats<1>(address, OUT_TYPE, 1, sums.data + 1);
}

// As store_pair, for row `m` of the tile, and with a bounds check.
NQ_INLINE void store_output(const MatmulParams &params, const BlockTile &tile, int m, int n, OutputPair sums,
                            OutputPair bias) {
    if (m < tile.valid_m && n < params.layout.n)
        store_pair(params, get_out_row(params, tile, m), n, sums, tile.scale, bias);
}
