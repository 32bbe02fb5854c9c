/* The repacked layout of W[N, K] in ggml's formats, and the loads that read it.
 *
 * A panel is eight rows by all of K, stored as a sequence of panel blocks. A panel block interleaves one quantized
 * block from each row, like ggml's block_q4_0x8, and has the size of those eight blocks:
 *
 *   head   uint16[1 or 2][8]       each row's float16 scale, then its second 16-bit field if it has one
 *   body   uint32[word_count][8]   the other bytes of each row's block, in their order, one 4-byte word at a time
 *
 * A vector load from the body therefore puts one row in each 32-bit lane. A word of a bit plane holds four consecutive
 * codes, so the vector is multiplied by four activations broadcast to all lanes, and needs no horizontal reduction.
 *
 * AVX-512 merges four panel blocks into one with the same layout and 32 rows in place of 8. The functions here serve
 * both: a panel block has NQ_KERNEL_N rows. `block_offset` is a byte offset within one row's original block. */
#ifndef NUQCODEC_CPU_INT8_PANEL_H
#define NUQCODEC_CPU_INT8_PANEL_H

#include "nuqcodec/formats/constraints.h"
#include "../matmul.h"

/* The head takes two or four bytes of a block, so that the body is whole words. It is at the block's start or end. */
NQ_INLINE int nq_get_head_bytes(const nq_format *format) { return format->block_bytes % 4 ? 2 : 4; }
NQ_INLINE int nq_get_body_offset(const nq_format *format) {
    return format->scale_offset ? 0 : nq_get_head_bytes(format);
}
NQ_INLINE int nq_count_body_words(const nq_format *format) {
    return (format->block_bytes - nq_get_head_bytes(format)) / 4;
}

/* Fails the build unless the panel layout and the int8 kernel cover every byte of `format`. It generates no code. */
NQ_INLINE void nq_check_panel_format(const nq_format *format) {
    const int head_bytes = nq_get_head_bytes(format);
    NQ_BUILD_ASSERT(head_bytes + 4 * nq_count_body_words(format) == format->block_bytes,
                    "the panel layout requires an even block_bytes");
    NQ_BUILD_ASSERT(nq_count_body_words(format) >= 4, "nq_repack_blocks requires a body of at least 16 bytes");
    NQ_BUILD_ASSERT(format->scale_type == NQ_SCALE_F16, "the panel layout requires NQ_SCALE_F16");
    NQ_BUILD_ASSERT(!format->scale_offset || format->scale_offset + head_bytes == format->block_bytes,
                    "the panel layout requires the scale at the start or the end of the block");
    NQ_BUILD_ASSERT(!format->has_min || (head_bytes == 4 && format->min_offset == format->scale_offset + 2),
                    "the panel layout requires the min to follow the scale in a 4-byte head");
    NQ_BUILD_ASSERT((format->codes.low.offset - nq_get_body_offset(format)) % 4 == 0 &&
                        format->codes.low.interleave_stride % 4 == 0,
                    "the int8 kernel requires four consecutive codes in each word of the body");
}

/* Returns the byte offset in a panel block of the rows' words at `block_offset`. */
NQ_INLINE int nq_get_panel_word_offset(const nq_format *format, int block_offset) {
    return NQ_KERNEL_N * (nq_get_head_bytes(format) + block_offset - nq_get_body_offset(format));
}

/* Whether merge_panels_avx512.h, instead of the kernel, prefetches for the first of the merged panels. */
NQ_INLINE bool nq_is_prefetched_by_merge(const nq_format *format) {
    return NQ_MERGED_PANELS > 1 && format->block_size > NQ_RUN;
}

/* Q5_0 and Q5_1 store the high bit of code 4i + j at bit 4i + j of a word. A panel stores it at bit 8j + i, in the
 * same byte position as the code's low bits. Each step is a delta swap that exchanges two bits of the bit index. */
NQ_INLINE vi nq_transpose_high_bits(vi word, bool inverse) {
    static const struct {
        int shift, mask;
    } swaps[4] = {{7, 0x00AA00AA}, {14, 0x0000CCCC}, {3, 0x0A0A0A0A}, {2, 0x0C0C0C0C}};
    NQ_UNROLL
    for (int i = 0; i < 4; i++) {
        int shift = swaps[inverse ? 3 - i : i].shift;
        vi delta = (word >> shift ^ word) & swaps[inverse ? 3 - i : i].mask;
        word ^= delta | vi_shift_left(delta, shift);
    }
    return word;
}

/* Returns the layout of a bit plane in a panel, which differs only where nq_transpose_high_bits applies. */
NQ_INLINE nq_plane nq_get_panel_plane(nq_plane plane) {
    plane.interleave_stride = NQ_MAX(plane.interleave_stride, 4);
    return plane;
}

/* Returns the address of head field `field_index` (0 or 1) for the NQ_LANES rows of vector v. */
NQ_INLINE const uint16_t *nq_locate_panel_head(const uint8_t *panel_block, int field_index, int v) {
    return (const uint16_t *)panel_block + field_index * NQ_KERNEL_N + v * NQ_LANES;
}

/* Loads each row's fields [start, start + 4) of a bit plane, one per byte, shifted left by `target_bit`. */
NQ_INLINE vb nq_load_panel_fields(const nq_format *format, const uint8_t *panel_block, nq_plane plane, int start,
                                  int target_bit) {
    plane = nq_get_panel_plane(plane);
    vb word = vb_load(panel_block + nq_get_panel_word_offset(format, nq_get_field_offset(plane, start)));
    return plane.bits == 8 ? word : vb_extract_field(word, nq_get_field_shift(plane, start), plane.bits, target_bit);
}

/* Loads each row's integers [start, start + 4), one per byte, from their low and high bit planes. */
NQ_INLINE vb nq_load_panel_integers(const nq_format *format, const uint8_t *panel_block, nq_integer_layout integers,
                                    int start) {
    vb low = nq_load_panel_fields(format, panel_block, integers.low, start, 0);
    return integers.high.bits
               ? vb_or(low, nq_load_panel_fields(format, panel_block, integers.high, start, integers.low.bits))
               : low;
}

/* Loads each row's codes [start, start + 4), one per byte. Codebook indices are replaced by their levels. */
NQ_INLINE vb nq_load_panel_codes(const nq_format *format, const uint8_t *panel_block, int start) {
    const vb codes = nq_load_panel_integers(format, panel_block, format->codes, start);
    return format->code_kind == NQ_CODE_CODEBOOK ? vb_lookup(vb_broadcast_128((const uint8_t *)format->codebook), codes)
                                                 : codes;
}

/* IQ4_XS packs consecutive sub-block scales into the same byte, and has their high bits in the second head field. */
NQ_INLINE vb nq_load_panel_iq4_xs_scales(const nq_format *format, const uint8_t *panel_block, int start) {
    nq_i32_per_row low = nq_cast_to_i32(
                       vb_load(panel_block + nq_get_panel_word_offset(format, format->sub_block_scales.low.offset))),
                   scales;
    NQ_FOR_EACH_ROW_VECTOR(v) {
        vi high = vf_to_bits(vf_load_bf16(nq_locate_panel_head(panel_block, 1, v))) >> (16 + 2 * start);
        vi nibbles = low.vectors[v] >> 4 * start;
        nibbles = (nibbles & 0xFF) | (nibbles & 0xFF00) << 8, high = (high & 0x0F) | (high & 0xF0) << 12;
        scales.vectors[v] = ((nibbles | nibbles << 4) & 0x0F0F0F0F) | ((high | high << 6) & 0x03030303) << 4;
    }
    return vb_load(&scales);
}

/* Loads each row's sub-block scales [start, start + 4) as signed bytes. In affine formats, the indices of the
 * sub-block minimums follow those of the scales. */
NQ_INLINE vb nq_load_panel_sub_block_scales(const nq_format *format, const uint8_t *panel_block, int start) {
    const nq_integer_layout layout = format->sub_block_scales;
    if (layout.low.bits == 6) { /* Q4_K and Q5_K: the packing that nq_get_six_bit_fields reads */
        vb six_bit_word = vb_load(panel_block + nq_get_panel_word_offset(format, layout.low.offset + start / 8 * 4));
        vb nibble_word = vb_load(panel_block + nq_get_panel_word_offset(format, layout.low.offset + 8));
        return start % 8
                   ? vb_or(vb_extract_field(nibble_word, start / 8 * 4, 4, 0), vb_extract_field(six_bit_word, 6, 2, 4))
                   : vb_extract_field(six_bit_word, 0, 6, 0);
    }
    vb stored = layout.low.interleave_stride == 1 ? nq_load_panel_iq4_xs_scales(format, panel_block, start)
                                                  : nq_load_panel_integers(format, panel_block, layout, start);
    return vb_add(stored, vb_set(-layout.zero_point));
}

/* Loads each row's float16 scale (ggml's d) if `field_index` is 0, or its offset (m or dmin) if it is 1. */
NQ_INLINE nq_f32_per_row nq_load_panel_f16(const uint8_t *panel_block, int field_index) {
    nq_f32_per_row values;
    NQ_FOR_EACH_ROW_VECTOR(v) values.vectors[v] = vf_load_f16(nq_locate_panel_head(panel_block, field_index, v));
    return values;
}

#endif
