/* Loads row-major x[M, K] of any float dtype as float32, for the packing functions of every kernel variant. */
#ifndef NUQCODEC_CPU_ACTIVATIONS_H
#define NUQCODEC_CPU_ACTIVATIONS_H

#include "nuqcodec/quantize/round_to_nearest.h"
#include "matmul.h"
#include "padding.h"

NQ_INLINE const char *nq_locate_activations(const nq_matmul_args *args, size_t x_row, size_t k_start) {
    return args->x + (x_row * args->k + k_start) * nq_get_itemsize(args->x_dtype);
}

/* Loads x[x_row, k_start : k_start + 256], with zeros past K. */
static void load_activations(const nq_matmul_args *args, size_t x_row, size_t k_start, float values[NQ_TILE]) {
    const size_t itemsize = nq_get_itemsize(args->x_dtype), count = NQ_MIN(args->k - k_start, NQ_TILE);
    const void *source = nq_locate_activations(args, x_row, k_start);
    double padded[NQ_TILE];
    if (count < NQ_TILE) source = copy_zero_padded(padded, NQ_TILE * itemsize, source, count * itemsize);
    nq_upcast_tile(source, args->x_dtype, values);
}

/* Returns the scale that quantizes x[x_row] to 15 bits including the sign, or infinity if a value is not finite. */
static float compute_i16_row_scale(const nq_matmul_args *args, size_t x_row) {
    float values[NQ_TILE], absmax = 0;
    for (size_t k_start = 0; k_start < args->k; k_start += NQ_TILE) {
        load_activations(args, x_row, k_start, values);
        absmax = NQ_MAX(absmax, nq_compute_absmax(values, NQ_TILE));
    }
    return absmax / 16383;
}

#endif
