/* A GEMM on dequantized weights: output[tile_m, n_count] = x[tile_m, K] * W[n_start : n_start + n_count, K]^T.
 *
 *   x  row-major float32, or int16 with one scale per row (operands.h)
 *   W  any format, dequantized to the same type in row-major tiles of 8 rows by 512 columns, which stay in L1
 *
 * The loop order is: 8 weight rows, 512 columns, micro-tile, K. A micro-tile is NQ_F32_MICRO_M or NQ_I16_MICRO_M rows
 * of x by NQ_MICRO_N weight rows, with its sums in registers. Vectors run along K, so each result has one vector of
 * partial sums, which is reduced after the last tile. */
#ifndef NUQCODEC_CPU_DEQUANTIZED_KERNEL_H
#define NUQCODEC_CPU_DEQUANTIZED_KERNEL_H

#include "../matmul.h"
#if NQ_HAS_LOOKUP_I16
#include "nuq_avx512.h"
#endif

enum { NQ_MICRO_N = 4 };

/* Multiplies the tile's four rows from `first_row` on by `micro_m` rows of x, which are `x_stride` bytes apart. */
NQ_INLINE void nq_multiply_f32_micro_tile(const nq_dequantized_tile *tile, int first_row, const char *x,
                                          size_t x_stride, int micro_m, vf accumulators[][8]) {
    vf sums[NQ_F32_MICRO_M][NQ_MICRO_N] = {0};
    NQ_NO_UNROLL
    for (size_t ki = 0; ki < tile->padded_k; ki += NQ_LANES) {
        vf x_vectors[NQ_F32_MICRO_M];
        NQ_UNROLL
        for (int mi = 0; mi < micro_m; mi++)
            x_vectors[mi] = vf_compiler_barrier(vf_load((const float *)(x + mi * x_stride) + ki));
        NQ_UNROLL
        for (int ni = 0; ni < NQ_MICRO_N; ni++) {
            const vf weight_vector = vf_compiler_barrier(vf_load(tile->f32[first_row + ni] + ki));
            NQ_UNROLL
            for (int mi = 0; mi < micro_m; mi++) sums[mi][ni] = vf_fma(weight_vector, x_vectors[mi], sums[mi][ni]);
        }
    }
    NQ_UNROLL
    for (int mi = 0; mi < micro_m; mi++) {
        NQ_UNROLL
        for (int ni = 0; ni < NQ_MICRO_N; ni++) accumulators[mi][first_row + ni] += sums[mi][ni];
    }
}

/* As nq_multiply_f32_micro_tile, with int32 sums that are multiplied by the weight rows' scales at the end. */
NQ_INLINE void nq_multiply_i16_micro_tile(const nq_dequantized_tile *tile, int first_row, const char *x,
                                          size_t x_stride, int micro_m, vf accumulators[][8]) {
    nq_i32_per_row sums[NQ_I16_MICRO_M][NQ_MICRO_N] = {0};
    NQ_NO_UNROLL
    for (size_t ki = 0; ki < tile->padded_k; ki += sizeof(vb) / sizeof(int16_t)) {
        vb x_vectors[NQ_I16_MICRO_M];
        NQ_UNROLL
        for (int mi = 0; mi < micro_m; mi++) x_vectors[mi] = vb_load((const int16_t *)(x + mi * x_stride) + ki);
        NQ_UNROLL
        for (int ni = 0; ni < NQ_MICRO_N; ni++) {
            const vb weight_vector = vb_load(tile->i16[first_row + ni] + ki);
            NQ_UNROLL
            for (int mi = 0; mi < micro_m; mi++) nq_dot_i16(weight_vector, x_vectors[mi], &sums[mi][ni]);
        }
    }
    NQ_UNROLL
    for (int mi = 0; mi < micro_m; mi++) {
        NQ_UNROLL
        for (int ni = 0; ni < NQ_MICRO_N; ni++) {
            NQ_FOR_EACH_I16_SUM_VECTOR(v)
                accumulators[mi][first_row + ni] =
                    vf_fma(vf_from_int(sums[mi][ni].vectors[v]), vf_set(tile->scales[first_row + ni]),
                           accumulators[mi][first_row + ni]);
        }
    }
}

NQ_INLINE void nq_fill_dequantized_tile(const nq_matmul_args *args, size_t n_start, int n_count, size_t k_start,
                                        bool use_i16, nq_dequantized_tile *tile) {
    const size_t k_count = NQ_MIN(args->k - k_start, NQ_DEQUANTIZED_K);
    tile->padded_k =
        (k_count + NQ_DEQUANTIZED_K_ALIGNMENT - 1) / NQ_DEQUANTIZED_K_ALIGNMENT * NQ_DEQUANTIZED_K_ALIGNMENT;
#if NQ_HAS_LOOKUP_I16
    if (use_i16 && args->format->code_kind == NQ_CODE_CENTROID && !(args->k % NQ_RUN)) {
        nq_dequantize_nuq_to_i16(args, n_start, n_count, k_start, tile);
        return;
    }
#endif
    args->kernels->dequantize_tile(args, n_start, n_count, k_start, use_i16, tile);
}

NQ_INLINE void nq_multiply_dequantized(const nq_matmul_args *args, size_t n_start, int n_count, const char *x_tile,
                                       int tile_m, nq_output_tile output, bool use_i16) {
    const size_t x_stride = (use_i16 ? get_i16_row_bytes : get_f32_row_bytes)(args->k);
    const int max_micro_m = use_i16 ? NQ_I16_MICRO_M : NQ_F32_MICRO_M;
    for (int ni = 0; ni < n_count; ni += 8) {
        vf accumulators[NQ_MAX_TILE_M][8];
        memset(accumulators, 0, tile_m * sizeof *accumulators);
        for (size_t k_start = 0; k_start < args->k; k_start += NQ_DEQUANTIZED_K) {
            nq_dequantized_tile tile NQ_ALIGNED;
            nq_fill_dequantized_tile(args, n_start + ni, NQ_MIN(n_count - ni, 8), k_start, use_i16, &tile);
            for (int mi = 0; mi < tile_m; mi += max_micro_m) {
                const char *x = x_tile + mi * x_stride + k_start * (use_i16 ? sizeof(int16_t) : sizeof(float));
                NQ_NO_UNROLL
                for (int first_row = 0; first_row < 8; first_row += NQ_MICRO_N) {
                    /* Unrolling makes micro_m a compile-time constant. One iteration runs. */
                    NQ_UNROLL
                    for (int micro_m = 1; micro_m <= max_micro_m; micro_m++) {
                        if (micro_m != NQ_MIN(tile_m - mi, max_micro_m)) continue;
                        if (use_i16)
                            nq_multiply_i16_micro_tile(&tile, first_row, x, x_stride, micro_m, accumulators + mi);
                        else nq_multiply_f32_micro_tile(&tile, first_row, x, x_stride, micro_m, accumulators + mi);
                    }
                }
            }
        }
        for (int mi = 0; mi < tile_m; mi++) {
            const float x_scale = use_i16 ? nq_get_f32(x_tile + (mi + 1) * x_stride - 64) : 1;
            NQ_UNROLL
            for (int r = 0; r < 8; r++) output[mi][ni + r] = vf_reduce_add(accumulators[mi] + r, NQ_LANES) * x_scale;
        }
    }
}

#endif
