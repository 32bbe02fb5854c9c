/* Dequantizes a tile of 8 rows by up to 512 columns of a NUQ matrix W[N, K] directly to int16, with AVX-512's VPERMW.
 *
 * NUQ is a flat array of groups, each a table of 16 centroids and 256 4-bit indices, so a tile's row spans up to three
 * groups. Their tables are converted to int16 with one scale (nuq_tables.h), and the indices look up the entries.
 *
 * The entries have 12-bit magnitudes, one bit more than driver.h uses. That fits in int32 sums only with AVX-512, where
 * a lane adds 32 products for each tile instead of 64. */
#ifndef NUQCODEC_CPU_DEQUANTIZED_NUQ_AVX512_H
#define NUQCODEC_CPU_DEQUANTIZED_NUQ_AVX512_H

#include "../nuq_sfp/nuq_tables.h"
#include "prefetch.h"

/* Returns the 32 entries that the nibbles of 16 bytes index, in order. */
NQ_INLINE __m512i nq_lookup_nuq_run(const int16_t table[16], const uint8_t *codes) {
    const __m512i index_pairs = _mm512_cvtepu8_epi32(_mm_loadu_si128((const void *)codes));
    return _mm512_permutexvar_epi16(index_pairs | _mm512_slli_epi32(index_pairs, 12), nq_broadcast_i16_table(table));
}

/* K must be a multiple of 32, so that no run of 32 weights crosses a group boundary. */
NQ_INLINE void nq_dequantize_nuq_to_i16(const nq_matmul_args *args, size_t n_start, int n_count, size_t k_start,
                                        nq_dequantized_tile *tile) {
    const size_t k_count = NQ_MIN(args->k - k_start, NQ_DEQUANTIZED_K);
    const size_t tile_start = args->weight_offset + n_start * args->k + k_start;
    nq_i16_tables tables[8]; /* all are converted first, to overlap their long latencies */
    for (int r = 0; r < n_count; r++) {
        const size_t row_start = tile_start + r * args->k;
        nq_convert_nuq_tables(args->weight_data + row_start / NQ_TILE * nq_NUQ.block_bytes,
                              (row_start % NQ_TILE + k_count + NQ_TILE - 1) / NQ_TILE, tables + r);
    }
    for (int r = 0; r < 8; r++) {
        const size_t row_start = tile_start + r * args->k, valid_count = r < n_count ? k_count : 0;
        nq_prefetch_next_rows(&nq_NUQ, args, n_start, k_start, r);
        /* `source_index` counts from the start of the row's first group. */
        for (size_t i = 0, source_index = row_start % NQ_TILE; i < valid_count;) {
            const size_t group = source_index / NQ_TILE;
            const uint8_t *codes =
                args->weight_data + (row_start / NQ_TILE + group) * nq_NUQ.block_bytes + nq_NUQ.codes.low.offset;
            if (source_index % NQ_TILE == 0 && i + NQ_TILE <= valid_count) {
                NQ_UNROLL
                for (int run_start = 0; run_start < NQ_TILE; run_start += NQ_RUN)
                    _mm512_storeu_si512(tile->i16[r] + i + run_start,
                                        nq_lookup_nuq_run(tables[r].entries[group], codes + run_start / 2));
                i += NQ_TILE, source_index += NQ_TILE;
            } else {
                _mm512_storeu_si512(tile->i16[r] + i,
                                    nq_lookup_nuq_run(tables[r].entries[group], codes + source_index % NQ_TILE / 2));
                i += NQ_RUN, source_index += NQ_RUN;
            }
        }
        tile->scales[r] = valid_count ? tables[r].scale * args->tensor_scale : 0;
        if (valid_count < tile->padded_k)
            memset(tile->i16[r] + valid_count, 0, (tile->padded_k - valid_count) * sizeof(int16_t));
    }
}

#endif
