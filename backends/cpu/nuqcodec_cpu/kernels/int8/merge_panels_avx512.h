/* Builds the AVX-512 kernel's weight operand: a panel block (panel.h) of 32 rows of W[N, K] by one quantized block
 * along K. The source is either four 8-row panel blocks, which are concatenated field by field, or 32 row-major rows,
 * which are transposed in registers. Prepared weights can thus have the same layout on every processor.
 *
 * For 256-weight blocks, merging is a large part of the run time. It therefore prefetches one 8-row panel block, so
 * that memory transfers overlap the merge. */
#ifndef NUQCODEC_CPU_INT8_MERGE_PANELS_AVX512_H
#define NUQCODEC_CPU_INT8_MERGE_PANELS_AVX512_H

#include "panel.h"

NQ_INLINE __m512i nq_concat_256(__m256i low, __m256i high) {
    return _mm512_inserti64x4(_mm512_castsi256_si512(low), high, 1);
}

/* Merges the heads of the panel blocks that start `block_start` bytes into each of `panels`. */
NQ_INLINE void nq_merge_heads(const nq_format *format, const uint8_t *const panels[4], size_t block_start,
                              uint8_t *merged) {
    NQ_UNROLL
    for (int offset = 0; offset < 8 * nq_get_head_bytes(format); offset += 16)
        for (int p = 0; p < 4; p += 2)
            _mm256_storeu_si256((void *)(merged + 4 * offset + 16 * p),
                                _mm256_loadu2_m128i((const void *)(panels[p + 1] + block_start + offset),
                                                    (const void *)(panels[p] + block_start + offset)));
}

/* Concatenates the eight rows' words at `offset` of each of `panels`. */
NQ_INLINE void nq_merge_words(const uint8_t *const panels[4], size_t offset, uint8_t *merged_words) {
    NQ_UNROLL
    for (int p = 0; p < 4; p += 2)
        _mm512_storeu_si512(merged_words + 32 * p,
                            nq_concat_256(_mm256_loadu_si256((const void *)(panels[p] + offset)),
                                          _mm256_loadu_si256((const void *)(panels[p + 1] + offset))));
}

NQ_INLINE void nq_merge_panels(const nq_format *format, const uint8_t *const panel_blocks[4],
                               const uint8_t *prefetch_address, uint8_t *merged) {
    const int head_bytes = 8 * nq_get_head_bytes(format);
    nq_merge_heads(format, panel_blocks, 0, merged);
    NQ_UNROLL
    for (int line_offset = head_bytes; line_offset < 8 * format->block_bytes; line_offset += 64) {
        NQ_UNROLL
        for (int offset = line_offset; offset < NQ_MIN(line_offset + 64, 8 * format->block_bytes); offset += 32)
            nq_merge_words(panel_blocks, offset, merged + 4 * offset);
        if (!nq_is_prefetched_by_merge(format)) continue;
        nq_prefetch(prefetch_address, line_offset - head_bytes);
        __asm__ volatile("" ::: "memory"); /* keeps the compiler from issuing all prefetches together */
    }
}

/* Merges only the fields that column `index` needs, for a format without sub-block scales. */
NQ_INLINE void nq_merge_panel_column(const nq_format *format, const uint8_t *const panels[4], size_t block_start,
                                     unsigned index, uint8_t *merged) {
    nq_merge_heads(format, panels, block_start, merged);
    const nq_plane planes[2] = {format->codes.low, format->codes.high};
    NQ_UNROLL
    for (int i = 0; i < 2; i++) {
        if (!planes[i].bits) continue;
        const unsigned offset =
            nq_get_panel_word_offset(format, nq_get_field_offset(nq_get_panel_plane(planes[i]), index & ~3u));
        nq_merge_words(panels, block_start + offset / 4, merged + offset);
    }
}

/* Loads eight 32-bit words from each of 16 rows, transposed: lane r of words[w] is word w of row r. `load_mask` has
 * one bit for each 16-bit element of a row; elements whose bit is clear are not read. */
NQ_INLINE void nq_load_transposed_16x8(const uint8_t *rows, size_t row_stride, __mmask16 load_mask, __m512i words[8]) {
    __m512i transposed_4x4[2][4];
    NQ_UNROLL
    for (int row_group = 0; row_group < 2; row_group++) {
        __m256i loaded[8];
        __m512i pairs[4];
        NQ_UNROLL
        for (int r = 0; r < 8; r++, rows = nq_get_prefetch_address(rows, r % 4 ? 0 : 4 * row_stride)) {
            /* Keeps the compiler from precomputing, and spilling, the address of every row. */
            if (r % 4 == 0) __asm__ volatile("" : "+r"(rows));
            const void *row = nq_get_prefetch_address(rows, r % 4 * row_stride);
            loaded[r] = load_mask == 0xFFFF ? _mm256_loadu_si256(row) : _mm256_maskz_loadu_epi16(load_mask, row);
        }
        NQ_UNROLL
        for (int r = 0; r < 4; r += 2) {
            const __m512i even = nq_concat_256(loaded[r], loaded[r + 4]),
                          odd = nq_concat_256(loaded[r + 1], loaded[r + 5]);
            pairs[r] = _mm512_unpacklo_epi32(even, odd), pairs[r + 1] = _mm512_unpackhi_epi32(even, odd);
        }
        NQ_UNROLL
        for (int w = 0; w < 2; w++) {
            transposed_4x4[row_group][2 * w] = _mm512_unpacklo_epi64(pairs[w], pairs[w + 2]);
            transposed_4x4[row_group][2 * w + 1] = _mm512_unpackhi_epi64(pairs[w], pairs[w + 2]);
        }
    }
    NQ_UNROLL
    for (int w = 0; w < 4; w++) {
        words[w] = _mm512_shuffle_i32x4(transposed_4x4[0][w], transposed_4x4[1][w], 0x88);
        words[w + 4] = _mm512_shuffle_i32x4(transposed_4x4[0][w], transposed_4x4[1][w], 0xDD);
    }
}

/* Stores the words at `block_offset` of the 16 rows of vector v in the body or the head of `merged`. A word that holds
 * a 2-byte head has its other two bytes outside the block. */
NQ_INLINE void nq_store_panel_words(const nq_format *format, int block_offset, int v, __m512i words, uint8_t *merged) {
    if (block_offset >= nq_get_body_offset(format) &&
        block_offset < nq_get_body_offset(format) + 4 * nq_count_body_words(format)) {
        const bool is_q5_high_bits =
            format->codes.high.interleave_stride == 1 && block_offset == format->codes.high.offset;
        _mm512_storeu_si512(merged + nq_get_panel_word_offset(format, block_offset) + v * sizeof words,
                            is_q5_high_bits ? (__m512i)nq_transpose_high_bits((vi)words, false) : words);
        return;
    }
    NQ_UNROLL
    for (int field_index = 0; 2 * field_index < nq_get_head_bytes(format); field_index++)
        _mm256_storeu_si256(
            (void *)nq_locate_panel_head(merged, field_index, v),
            _mm512_cvtepi32_epi16(nq_shift_i32(words, 8 * (block_offset - format->scale_offset) - 16 * field_index)));
}

NQ_INLINE void nq_merge_rows(const nq_format *format, const uint8_t *rows, size_t row_stride,
                             const uint8_t *prefetch_address, uint8_t *merged) {
    /* After a 2-byte head, the offset starts at -2 so that the loaded words line up with the body's. */
    NQ_UNROLL
    for (int offset = -(nq_get_body_offset(format) % 4); offset < format->block_bytes; offset += 32) {
        const __mmask16 load_mask = ((1 << NQ_MIN(format->block_bytes - offset, 32) / 2) - 1) & (offset < 0 ? ~1 : ~0);
        NQ_FOR_EACH_ROW_VECTOR(v) {
            __m512i words[8];
            nq_load_transposed_16x8(nq_get_prefetch_address(rows, v * NQ_LANES * row_stride + offset), row_stride,
                                    load_mask, words);
            NQ_UNROLL
            for (int w = 0; w < 8; w++)
                if (offset + 4 * w < format->block_bytes)
                    nq_store_panel_words(format, offset + 4 * w, v, words[w], merged);
            if (nq_is_prefetched_by_merge(format))
                nq_prefetch(prefetch_address, 0), nq_prefetch(prefetch_address, 64), prefetch_address += 128;
        }
    }
}

#endif
