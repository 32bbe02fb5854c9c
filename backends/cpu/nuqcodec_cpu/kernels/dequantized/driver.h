/* The two variants that multiply x[tile_m, K] by dequantized weights W[N, K]. This file packs x into padded row-major
 * rows, and calls the codec to decode W in tiles of 8 rows by 512 columns (operands.h). kernel.h multiplies them.
 *
 *   float32  Rounds neither operand. For precision "exact", and for weights in Q8_1 or Q8_K.
 *   int16    Faster. For SFP at large M, and for NUQ too with AVX-512. Each row of x has one scale, and so does each
 *            row of a tile. int8 would not suffice for SFP: next to an outlier weight, its error is several percent. */
#ifndef NUQCODEC_CPU_DEQUANTIZED_DRIVER_H
#define NUQCODEC_CPU_DEQUANTIZED_DRIVER_H

#include "../activations.h"
#include "prefetch.h"

enum { NQ_MAX_I16_WEIGHT = 2047 }; /* so that the 64 products that a lane sums over a tile fit in int32 */

static bool pack_f32_row(const nq_matmul_args *args, size_t x_row, int tile_row, int tile_m, char *x_tile) {
    float *values = (float *)(x_tile + tile_row * get_f32_row_bytes(args->k));
    for (size_t k_start = 0; k_start < args->k; k_start += NQ_TILE)
        load_activations(args, x_row, k_start, values + k_start);
    return true;
}

/* `count` is a multiple of 16. An infinite scale marks values that are not finite: the codes are then zero, so that the
 * results are NaN. */
NQ_INLINE void nq_quantize_to_i16(const float *values, size_t count, float scale, int16_t *codes) {
    const vf inverse_scale = vf_reciprocal_or_zero(vf_set(scale));
    if (scale == INFINITY) memset(codes, 0, count * sizeof *codes);
    for (size_t i = 0; i < count && scale < INFINITY; i += 16) {
        vi rounded[16 / NQ_LANES];
        NQ_UNROLL
        for (int v = 0; v < 16 / NQ_LANES; v++)
            rounded[v] = vf_round_to_int(vf_load(values + i + v * NQ_LANES) * inverse_scale);
        vb_store(codes + i, vb_narrow_to_i16(rounded));
    }
}

static bool pack_i16_row(const nq_matmul_args *args, size_t x_row, int tile_row, int tile_m, char *x_tile) {
    int16_t *codes = (int16_t *)(x_tile + tile_row * get_i16_row_bytes(args->k));
    const float scale = compute_i16_row_scale(args, x_row);
    for (size_t k_start = 0; k_start < args->k; k_start += NQ_TILE) {
        float values[NQ_TILE];
        load_activations(args, x_row, k_start, values);
        nq_quantize_to_i16(values, NQ_TILE, scale, codes + k_start);
    }
    nq_put_f32(codes + nq_pad_k(args->k), scale);
    return true;
}

/* Implements nq_matmul_kernels.dequantize_tile. The codec decodes only row-major blocks, so a panel of prepared weights
 * is converted back first. */
static void dequantize_weight_tile(const nq_matmul_args *args, size_t n_start, int n_count, size_t k_start,
                                   bool use_i16, nq_dequantized_tile *tile) {
    const nq_format *format = args->format;
    const nq_repack_function panel_to_rows = args->kernels->formats[args->format_index].panel_to_rows;
    const size_t row_start = args->weight_offset + n_start * args->k,
                 k_count = NQ_MIN(args->k - k_start, NQ_DEQUANTIZED_K);
    const bool is_panel = args->is_prepared && panel_to_rows && n_count == 8;
    uint8_t rows[8][2 * NQ_MAX_TILE_BYTES];
    if (is_panel)
        panel_to_rows(rows[0], sizeof rows[0], k_count / format->block_size,
                      (uint8_t *)args->weight_data + nq_get_packed_size(format, row_start + 8 * k_start));
    for (int r = 0; r < 8; r++) {
        float buffer[NQ_DEQUANTIZED_K] NQ_ALIGNED, *values = use_i16 ? buffer : tile->f32[r];
        const size_t valid_count = r < n_count ? k_count : 0;
        nq_prefetch_next_rows(format, args, n_start, k_start, r);
        if (is_panel) args->host->decode(args->format_index, rows[r], sizeof rows[r], 1, 0, k_count, values);
        else if (valid_count)
            args->host->decode(args->format_index, args->weight_data, args->weight_bytes, args->tensor_scale,
                               row_start + r * args->k + k_start, k_count, values);
        if (valid_count < tile->padded_k)
            memset(values + valid_count, 0, (tile->padded_k - valid_count) * sizeof(float));
        if (!use_i16) continue;
        tile->scales[r] = nq_compute_absmax(values, tile->padded_k) / NQ_MAX_I16_WEIGHT;
        nq_quantize_to_i16(values, tile->padded_k, tile->scales[r], tile->i16[r]);
    }
}

static void multiply_f32_tile(const nq_matmul_args *args, size_t n_start, int n_count, const char *x_tile, int tile_m,
                              nq_output_tile output) {
    args->kernels->inner_loops->multiply_dequantized(args, n_start, n_count, x_tile, tile_m, output, false);
}
static void multiply_i16_tile(const nq_matmul_args *args, size_t n_start, int n_count, const char *x_tile, int tile_m,
                              nq_output_tile output) {
    args->kernels->inner_loops->multiply_dequantized(args, n_start, n_count, x_tile, tile_m, output, true);
}

static const nq_kernel_variant f32_variant = {NQ_MAX_TILE_M, get_f32_row_bytes, pack_f32_row, multiply_f32_tile};
static const nq_kernel_variant i16_variant = {NQ_MAX_TILE_M, get_i16_row_bytes, pack_i16_row, multiply_i16_tile};

#endif
