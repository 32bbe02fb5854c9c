/* The input of the scale search: a tile's weights and error weights, transposed so that each lane holds one sub-block.
 * Sums over a sub-block then need no cross-lane operation, and run in the same order at every vector width.
 *
 * A batch is the NQ_LANES consecutive sub-blocks that share a vector. With AVX2, a tile has one batch of sub-blocks of
 * 32 weights, or two batches of sub-blocks of 16.
 *
 * With 16 lanes, the eight sub-blocks of 32 fill only half a vector, so the search runs on two consecutive tiles at
 * once, one in each half. A quantity that belongs to a whole tile is therefore a vf too, equal in all of that tile's
 * lanes. No tile's result depends on the other's, so the bytes are the same at every vector width. */
#ifndef NUQCODEC_QUANTIZE_BLOCK_TRANSPOSED_TILE_H
#define NUQCODEC_QUANTIZE_BLOCK_TRANSPOSED_TILE_H

#include "../levels.h"
#include "../objective.h"

#ifndef NQ_MAX_BATCHES
#define NQ_MAX_BATCHES (16 / NQ_LANES)
#endif
#define NQ_MAX_VECTOR_TILES NQ_MAX(NQ_LANES / 8, 1) /* the maximum of nq_count_vector_tiles */
#define NQ_FOR_EACH_BATCH(format, batch)                                                                               \
    NQ_NO_UNROLL_ON_CPU                                                                                                \
    for (int batch = 0; batch < nq_count_batches(format); batch++)
#define NQ_FOR_EACH_BATCH_UNROLLED(format, batch)                                                                      \
    NQ_UNROLL                                                                                                          \
    for (int batch = 0; batch < nq_count_batches(format); batch++)
/* Iterates `j` over a sub-block. `parity` is j % 2: sums alternate between two accumulators to halve their latency.
 * Also declares `first`, which is j rounded down to a multiple of 4. */
#define NQ_FOR_EACH_SUB_BLOCK_ELEMENT(format, j, parity)                                                               \
    NQ_NO_UNROLL_ON_CPU                                                                                                \
    for (int first = 0; first < format->sub_block_size; first += 4) NQ_UNROLL                                          \
    for (int step = 0, j = first, parity = 0; step < 4; step++, j++, parity ^= 1)

/* Lane l of x[batch * sub_block_size + j] is element j of sub-block batch * NQ_LANES + l, and likewise for w. The other
 * arrays have one vector per batch. */
typedef struct {
    vf x[NQ_MAX_VECTOR_TILES * NQ_TILE_VECTORS]; /* the weights, minus `mean` */
    vf w[NQ_MAX_VECTOR_TILES * NQ_TILE_VECTORS]; /* the error weights of objective.h, normalized per sub-block */
    vf min[NQ_MAX_BATCHES], max[NQ_MAX_BATCHES]; /* of the original weights */
    vf mean[NQ_MAX_BATCHES];                     /* weighted by w in affine formats; zero in the others */
    vf sum_w[NQ_MAX_BATCHES];                    /* sum(w) */
    vf sum_wxx[NQ_MAX_BATCHES];                  /* sum(w x x) */
    vf importance[NQ_MAX_BATCHES];               /* the factor on a sub-block's error in the tile's error, at most 1 */
} nq_transposed_tile;

/* Returns the number of sub-blocks in a tile. */
NQ_INLINE int nq_count_sub_blocks(const nq_format *format) { return NQ_TILE / format->sub_block_size; }

/* Returns the number of tiles that share a vector, and so are encoded together. */
NQ_INLINE int nq_count_vector_tiles(const nq_format *format) {
    return nq_count_sub_blocks(format) < NQ_LANES ? NQ_MAX_VECTOR_TILES : 1;
}

NQ_INLINE int nq_count_batches(const nq_format *format) {
    return nq_count_vector_tiles(format) * nq_count_sub_blocks(format) / NQ_LANES;
}

/* Defines a function that reduces `values`, one vector per batch, over each tile's sub-blocks, and returns the result
 * in all of that tile's lanes. */
#define NQ_DEFINE_TILE_REDUCTION(name, reduce_segments)                                                                \
    NQ_INLINE vf name(const nq_format *format, const vf *values) {                                                     \
        const int sub_block_count = nq_count_sub_blocks(format);                                                       \
        return vf_broadcast_in_segments(reduce_segments(values, sub_block_count), sub_block_count);                    \
    }
NQ_DEFINE_TILE_REDUCTION(nq_reduce_tile_add, vf_reduce_add_segments)
NQ_DEFINE_TILE_REDUCTION(nq_reduce_tile_min, vf_reduce_min_segments)
NQ_DEFINE_TILE_REDUCTION(nq_reduce_tile_max, vf_reduce_max_segments)

/* Loads elements [first, first + 4) of each sub-block in `batch` from `source`, one sub-block per lane. */
NQ_INLINE void nq_load_batch_columns(const nq_format *format, const float *source, int batch, int first,
                                     vf columns[4]) {
    vf_load_columns(source + batch * NQ_LANES * format->sub_block_size + first, format->sub_block_size, columns);
}

/* Sets the tile's x, min and max. Returns each tile's sum of squares, which is not finite if any weight is not. */
NQ_INLINE vf nq_transpose_weights(const nq_format *format, const float *weights, nq_transposed_tile *tile) {
    vf squares[NQ_MAX_BATCHES];
    NQ_FOR_EACH_BATCH(format, batch) {
        vf low = vf_set(INFINITY), high = -low, sum = vf_set(0);
        NQ_NO_UNROLL_ON_CPU
        for (int j = 0; j < format->sub_block_size; j += 4) {
            vf x[4];
            nq_load_batch_columns(format, weights, batch, j, x);
            NQ_UNROLL
            for (int c = 0; c < 4; c++) tile->x[batch * format->sub_block_size + j + c] = x[c];
            low = vf_min(low, vf_min(vf_min(x[0], x[1]), vf_min(x[2], x[3])));
            high = vf_max(high, vf_max(vf_max(x[0], x[1]), vf_max(x[2], x[3])));
            sum = sum + vf_fma(x[0], x[0], vf_fma(x[1], x[1], vf_fma(x[2], x[2], x[3] * x[3])));
        }
        tile->min[batch] = low, tile->max[batch] = high, squares[batch] = sum;
    }
    return nq_reduce_tile_add(format, squares);
}

/* Returns the mask of the tiles whose weights are all within the range that the format's float16 scales allow. */
NQ_INLINE vi nq_is_tile_in_range(const nq_format *format, const nq_transposed_tile *tile) {
    const vf low = nq_reduce_tile_min(format, tile->min), high = nq_reduce_tile_max(format, tile->max);
    const vf max_scale = vf_set(nq_get_max_scale(format));
    if (!format->has_min) return vf_less_equal(vf_max(high, -low), max_scale * nq_get_zero_level(format));
    return vf_less_equal(-low, max_scale) &
           vf_less_equal(high - vf_min(low, vf_set(0)), max_scale * nq_get_max_level(format));
}

/* The importance of element j of a sub-block enters w as importance * inverse_max + floor[j / 16].
 *
 * The floor keeps the least-squares problems nonsingular. It is higher where 16 consecutive importances are all zero.
 * That means calibration never activated those columns, and a low floor would let the search clip them. */
typedef struct {
    vf inverse_max, floor[2];
} nq_importance_normalizer;

/* Copies `importance` into tile->w unnormalized, and sets tile->importance and normalizers[batch]. */
NQ_INLINE void nq_transpose_importance(const nq_format *format, const float *importance, nq_transposed_tile *tile,
                                       nq_importance_normalizer *normalizers) {
    vf maxima[NQ_MAX_BATCHES];
    NQ_FOR_EACH_BATCH(format, batch) {
        maxima[batch] = vf_set(0);
        NQ_UNROLL
        for (int first = 0; first < format->sub_block_size; first += 16) {
            vi max_bits = vi_set(0);
            NQ_NO_UNROLL_ON_CPU
            for (int j = first; j < first + 16; j += 4) {
                vf columns[4];
                nq_load_batch_columns(format, importance, batch, j, columns);
                NQ_UNROLL
                for (int c = 0; c < 4; c++) {
                    tile->w[batch * format->sub_block_size + j + c] = columns[c];
                    max_bits = vi_max(max_bits, vf_to_bits(columns[c]));
                }
            }
            normalizers[batch].floor[first / 16] = vf_select(-max_bits >> 31, vf_set(1e-6f), vf_set(0.1f));
            maxima[batch] = vf_max(maxima[batch], vf_from_bits(max_bits));
        }
        normalizers[batch].inverse_max = vf_reciprocal_or_zero(maxima[batch]);
    }
    vf inverse_tile_max = vf_reciprocal_or_zero(nq_reduce_tile_max(format, maxima));
    NQ_FOR_EACH_BATCH(format, batch) tile->importance[batch] = vf_max(maxima[batch] * inverse_tile_max, vf_set(1e-4f));
}

/* Completes a tile after nq_transpose_weights: computes w and the sums and, in affine formats, subtracts the mean
 * from x. `mean_square` is that of the tile's valid weights. `importance` may be NULL. */
NQ_INLINE void nq_compute_error_weights(const nq_format *format, vf mean_square, const float *importance,
                                        nq_transposed_tile *tile) {
    const vf weight_normalizer = nq_compute_weight_normalizer(mean_square);
    nq_importance_normalizer normalizers[NQ_MAX_BATCHES];
    if (importance) nq_transpose_importance(format, importance, tile, normalizers);
    NQ_FOR_EACH_BATCH(format, batch) {
        vf *x = tile->x + batch * format->sub_block_size, *w = tile->w + batch * format->sub_block_size;
        const vf zero = vf_set(0), low = tile->min[batch];
        vf sum_w[2] = {zero, zero}, sum_wx[2] = {zero, zero}, sum_wxx[2] = {zero, zero}, mean = zero;
        NQ_FOR_EACH_SUB_BLOCK_ELEMENT(format, j, parity) {
            vf square = x[j] * x[j], magnitude_weight = nq_compute_magnitude_weight(square, weight_normalizer);
            w[j] = importance ? magnitude_weight *
                                    vf_fma(w[j], normalizers[batch].inverse_max, normalizers[batch].floor[first / 16])
                              : magnitude_weight;
            sum_w[parity] = vf_compiler_barrier(sum_w[parity] + w[j]);
            /* sum_wx is taken relative to the minimum, so that the mean of a constant sub-block is exact. */
            if (!format->has_min) sum_wxx[parity] = vf_compiler_barrier(vf_fma(w[j], square, sum_wxx[parity]));
            else sum_wx[parity] = vf_compiler_barrier(vf_fma(w[j], x[j] - low, sum_wx[parity]));
        }
        if (format->has_min) {
            mean = low + (sum_wx[0] + sum_wx[1]) / (sum_w[0] + sum_w[1]);
            NQ_FOR_EACH_SUB_BLOCK_ELEMENT(format, j, parity) {
                x[j] = x[j] - mean;
                sum_wxx[parity] = vf_compiler_barrier(vf_fma(w[j] * x[j], x[j], sum_wxx[parity]));
            }
        }
        tile->sum_w[batch] = sum_w[0] + sum_w[1];
        tile->mean[batch] = mean;
        tile->sum_wxx[batch] = sum_wxx[0] + sum_wxx[1];
        if (!importance) tile->importance[batch] = vf_set(1);
    }
}

#endif
