/* The epilogue of every kernel variant: adds bias[N] to float32 results, and stores them in row-major out[M, N] as
 * float32, float16 or bfloat16. */
#ifndef NUQCODEC_CPU_EPILOGUE_H
#define NUQCODEC_CPU_EPILOGUE_H

#include "nuqcodec/formats/decode.h"
#include "matmul.h"

/* Converts 16 values to `dtype`, which is float16 or bfloat16. */
NQ_INLINE void nq_narrow_16_values(const float *values, nq_dtype dtype, uint16_t *target) {
    if (dtype == NQ_FLOAT16) {
        NQ_UNROLL
        for (int i = 0; i < 16; i += 2 * NQ_LANES)
            vf_store_f16(target + i, vf_load(values + i), vf_load(values + i + NQ_LANES), false);
        return;
    }
    vi rounded[16 / NQ_LANES];
    NQ_UNROLL
    for (int v = 0; v < 16 / NQ_LANES; v++) rounded[v] = nq_round_any_to_bf16(vf_load(values + v * NQ_LANES)) >> 16;
    vb_store(target, vb_narrow_to_i16(rounded));
}

/* Writes out[out_row, n_start : n_start + n_count]. `values` is a row of an nq_output_tile, and is overwritten. */
static void apply_epilogue(const nq_matmul_args *args, size_t out_row, size_t n_start, int n_count, float *values) {
    const nq_dtype dtype = args->out_dtype;
    const size_t out_index = out_row * args->n + n_start;
    if (args->bias)
        for (int ni = 0; ni < n_count; ni++) values[ni] += args->bias[n_start + ni];
    if (dtype == NQ_FLOAT32) {
        memcpy((float *)args->out + out_index, values, n_count * sizeof *values);
        return;
    }
    uint16_t *target = (uint16_t *)args->out + out_index, narrowed[16];
    const int tail_count = n_count % 16, tail_start = n_count - tail_count;
    for (int ni = 0; ni < tail_start; ni += 16) nq_narrow_16_values(values + ni, dtype, target + ni);
    if (!tail_count) return;
    memset(values + n_count, 0, (16 - tail_count) * sizeof *values);
    nq_narrow_16_values(values + tail_start, dtype, narrowed);
    memcpy(target + tail_start, narrowed, tail_count * sizeof *target);
}

#endif
