/* Packs x[tile_m, K] for the NUQ and SFP kernel: deinterleaves each row into planes of its even and its odd columns, as
 * operands.h describes. For NUQ, values are quantized to int16 with one scale per row. For SFP, they stay float32. */
#ifndef NUQCODEC_CPU_NUQ_SFP_PACK_ACTIVATIONS_H
#define NUQCODEC_CPU_NUQ_SFP_PACK_ACTIVATIONS_H

#include "../activations.h"
#include "operands.h"

/* Reorders the 16-byte quarters of every 64 bytes to 0, 2, 1, 3: the order of AVX2's in-lane vb_interleave. */
NQ_INLINE void nq_permute_x_plane(char *values, size_t byte_count) {
    for (char *chunk = values, saved[16]; chunk < values + byte_count; chunk += 64)
        memcpy(saved, chunk + 16, 16), memcpy(chunk + 16, chunk + 32, 16), memcpy(chunk + 32, saved, 16);
}

/* Implements nq_kernel_variant.pack_row. For NUQ, a row with a value that is not finite becomes zeros with an infinite
 * scale, so that its results are NaN. */
NQ_INLINE bool nq_deinterleave_row(const nq_format *format, const nq_matmul_args *args, size_t x_row, int tile_row,
                                   char *x_tile) {
    const size_t itemsize = nq_get_x_itemsize(format), plane_bytes = nq_get_x_plane_bytes(format, args->k);
    const float scale = format->code_kind == NQ_CODE_CENTROID ? compute_i16_row_scale(args, x_row) : 1;
    char *planes = x_tile + tile_row * 2 * plane_bytes;
    for (int parity = 0; parity < 2; parity++) {
        memset(planes + parity * plane_bytes, 0, NQ_X_MARGIN_BYTES);
        memset(planes + parity * plane_bytes + NQ_X_MARGIN_BYTES + nq_pad_k(args->k) / 2 * itemsize, 0,
               NQ_X_MARGIN_BYTES);
    }
    nq_put_f32(planes + 2 * plane_bytes - sizeof scale, scale);
    const float inverse_scale = vf_extract_first(vf_reciprocal_or_zero(vf_set(scale)));
    for (size_t k_start = 0; k_start < args->k; k_start += NQ_TILE) {
        float values[NQ_TILE];
        void *restrict even = planes + NQ_X_MARGIN_BYTES + k_start / 2 * itemsize, *restrict odd =
                                                                                       (char *)even + plane_bytes;
        load_activations(args, x_row, k_start, values);
        if (format->code_kind == NQ_CODE_SFP) {
            for (int i = 0; i < NQ_TILE / 2; i++)
                ((float *)even)[i] = values[2 * i], ((float *)odd)[i] = values[2 * i + 1];
            continue;
        }
        int32_t codes[NQ_TILE];
        for (int i = 0; i < NQ_TILE; i += NQ_LANES)
            vi_store(codes + i, scale < INFINITY ? vf_round_to_int(vf_load(values + i) * inverse_scale) : vi_set(0));
        for (int i = 0; i < NQ_TILE / 2; i++)
            ((int16_t *)even)[i] = (int16_t)codes[2 * i], ((int16_t *)odd)[i] = (int16_t)codes[2 * i + 1];
    }
    const bool can_permute = args->kernels->inner_loops->reads_permuted_x;
    for (int parity = 0; parity < 2 && can_permute && nq_has_vector_aligned_rows(format, args->k); parity++)
        nq_permute_x_plane(planes + parity * plane_bytes + NQ_X_MARGIN_BYTES, args->k / 2 * itemsize);
    return true;
}

#endif
