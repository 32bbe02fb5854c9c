/* Converts eight row-major rows of W[N, K] to one panel (panel.h), and back. For each block, that is a transpose of
 * 8 rows by 16-bit fields for the head, and of 8 rows by 32-bit words for the body. */
#ifndef NUQCODEC_CPU_INT8_REPACK_H
#define NUQCODEC_CPU_INT8_REPACK_H

#include "panel.h"

/* Copies `block_count` blocks of each row to `panel` or, with `to_row_major`, from `panel` to the rows. */
NQ_INLINE void nq_repack_blocks(const nq_format *format, bool to_row_major, uint8_t *rows, size_t row_stride,
                                size_t block_count, uint8_t *panel) {
    const bool has_q5_high_bits = format->codes.high.interleave_stride == 1;
    for (; block_count; block_count--, rows += format->block_bytes, panel += 8 * format->block_bytes) {
        NQ_UNROLL
        for (int head_offset = 0; head_offset < nq_get_head_bytes(format); head_offset += 2) {
            NQ_UNROLL
            for (int row = 0; row < 8; row++) {
                uint8_t *in_row = rows + row * row_stride + format->scale_offset + head_offset,
                        *in_panel = panel + 8 * head_offset + 2 * row;
                memcpy(to_row_major ? in_row : in_panel, to_row_major ? in_panel : in_row, 2);
            }
        }
        NQ_UNROLL
        for (int word = 0; word < nq_count_body_words(format); word += 4) {
            /* The last four words may overlap the previous four. */
            const int block_offset = nq_get_body_offset(format) + 4 * NQ_MIN(word, nq_count_body_words(format) - 4);
            NQ_FOR_EACH_ROW_VECTOR(v) {
                uint8_t *in_rows = rows + v * NQ_LANES * row_stride + block_offset,
                        *in_panel = panel + nq_get_panel_word_offset(format, block_offset) + v * sizeof(vi);
                vi words[4];
                if (!to_row_major) vi_load_columns(in_rows, row_stride, words);
                NQ_UNROLL
                for (int w = 0; w < 4; w++) {
                    if (to_row_major) words[w] = vi_load(in_panel + 32 * w);
                    else vi_store(in_panel + 32 * w, words[w]);
                }
                if (to_row_major) vi_store_columns(in_rows, row_stride, words);
            }
        }
        if (!has_q5_high_bits) continue;
        uint8_t *high_bits = panel + nq_get_panel_word_offset(format, format->codes.high.offset), row_major_bits[32];
        NQ_FOR_EACH_ROW_VECTOR(v)
            vi_store((to_row_major ? row_major_bits : high_bits) + v * sizeof(vi),
                     nq_transpose_high_bits(vi_load(high_bits + v * sizeof(vi)), to_row_major));
        for (int row = 0; to_row_major && row < 8; row++)
            memcpy(rows + row * row_stride + format->codes.high.offset, row_major_bits + 4 * row, 4);
    }
}

#endif
