/* Prefetches the next eight rows of W[N, K] while the current eight are dequantized. */
#ifndef NUQCODEC_CPU_DEQUANTIZED_PREFETCH_H
#define NUQCODEC_CPU_DEQUANTIZED_PREFETCH_H

#include "../matmul.h"

/* Call it for each row r < 8 of the tile at (n_start, k_start). Over all tiles along K, the calls cover the bytes of
 * rows [n_start + 8, n_start + 16) in address order, whether those are row-major or a panel. */
NQ_INLINE void nq_prefetch_next_rows(const nq_format *format, const nq_matmul_args *args, size_t n_start,
                                     size_t k_start, int r) {
    const size_t tile_offset = nq_get_packed_size(format, args->weight_offset + (n_start + 8) * args->k + 8 * k_start);
    const size_t row_bytes = nq_get_packed_size(format, NQ_MIN(args->k - k_start, NQ_DEQUANTIZED_K));
    for (size_t offset = 0; offset < row_bytes; offset += 64)
        nq_prefetch(args->weight_data, tile_offset + r * row_bytes + offset);
}

#endif
