/* Packs and unpacks the bit fields that a format descriptor defines: codes and sub-block scales. Fields are handled
 * as stored, with the zero point added. Include one ISA header from simd/ first. */
#ifndef NUQCODEC_FORMATS_FIELDS_H
#define NUQCODEC_FORMATS_FIELDS_H

#include "format.h"

/* The lowest bit of each byte. Scalar code processes eight fields at once, one per byte of a uint64 (SWAR). */
#define NQ_BYTE_LSBS 0x0101010101010101u

/* Returns a mask of the low `bits` bits of each byte. */
NQ_INLINE uint64_t nq_make_byte_mask(int bits) { return NQ_BYTE_LSBS * ((1u << bits) - 1); }

/* Returns fields [first, first + 8) of `plane`, one per byte. `first` is a multiple of 8. */
NQ_INLINE uint64_t nq_get_8_fields(const uint8_t *block, nq_plane plane, int first) {
    const int contiguous_count = NQ_MIN(plane.interleave_stride, 8);
    uint64_t fields = 0;
    NQ_UNROLL
    for (int i = 0; i < 8; i += contiguous_count) {
        uint64_t bytes = 0;
        memcpy(&bytes, block + nq_get_field_offset(plane, first + i), contiguous_count);
        fields |= (bytes >> nq_get_field_shift(plane, first + i) & nq_make_byte_mask(plane.bits)) << 8 * i;
    }
    return fields;
}

/* The inverse of nq_get_8_fields. Write fields in ascending order: the first field of each byte clears that byte. */
NQ_INLINE void nq_put_8_fields(uint8_t *block, nq_plane plane, int first, uint64_t fields) {
    const int contiguous_count = NQ_MIN(plane.interleave_stride, 8);
    fields &= nq_make_byte_mask(plane.bits);
    if (plane.interleave_stride == 1 && plane.bits == 1) { /* the multiplication moves bit 8i to bit 56 + i */
        block[nq_get_field_offset(plane, first)] = (uint8_t)(fields * 0x0102040810204080u >> 56);
        return;
    }
    NQ_UNROLL
    for (int i = 0; i < 8; i += contiguous_count) {
        uint8_t *target = block + nq_get_field_offset(plane, first + i);
        int shift = nq_get_field_shift(plane, first + i);
        uint64_t bytes = 0;
        if (shift) memcpy(&bytes, target, contiguous_count);
        bytes |= fields >> 8 * i << shift;
        memcpy(target, &bytes, contiguous_count);
    }
}

/* Packs stored[count] into both planes of `layout`. The zero point must be added already. */
NQ_INLINE void nq_put_integers(uint8_t *block, nq_integer_layout layout, const uint8_t *stored, int count) {
    if (layout.low.bits == 8) {
        memcpy(block + layout.low.offset, stored, count);
        return;
    }
    NQ_UNROLL
    for (int i = 0; i < count; i += 8) {
        uint64_t fields = nq_get_u64(stored + i);
        nq_put_8_fields(block, layout.low, i, fields);
        if (layout.high.bits) nq_put_8_fields(block, layout.high, i, fields >> layout.low.bits);
    }
}

/* Returns fields [first, first + 32) of `plane`, one per byte, shifted left by `shift`. A nonzero `shift` requires a
 * one-bit plane or an interleave stride of at least 32, as the high planes of all codes have. */
NQ_INLINE vb nq_get_32_fields(const uint8_t *block, nq_plane plane, int first, int shift) {
    const uint8_t *source = block + nq_get_field_offset(plane, first);
    if (plane.bits == 8) return vb_load(source);
    if (plane.interleave_stride >= 32)
        return vb_extract_field(vb_load(source), nq_get_field_shift(plane, first), plane.bits, shift);
    if (plane.bits == 1) return vb_and(vb_load_bits(source), vb_set(1 << shift));
    return plane.interleave_stride == 16 ? vb_load_split_nibbles(source) : vb_load_interleaved_nibbles(source);
}

/* Returns codes [first, first + 32) of `block`, one per byte. */
NQ_INLINE vb nq_get_codes(const nq_format *format, const uint8_t *block, int first) {
    vb low = nq_get_32_fields(block, format->codes.low, first, 0);
    if (!format->codes.high.bits) return low;
    return vb_or(low, nq_get_32_fields(block, format->codes.high, first, format->codes.low.bits));
}

/* Returns the number of scale codes in a block, including an affine format's mins. */
NQ_INLINE int nq_count_sub_block_scales(const nq_format *format) {
    return format->block_size / format->sub_block_size * (format->has_min ? 2 : 1);
}

/* Q4_K and Q5_K pack eight 6-bit scales and eight 6-bit mins into three 32-bit words (ggml's get_scale_min_k4):
 *
 *   word 0, byte i   bits 0-5: scale i                   bits 6-7: top two bits of scale 4 + i
 *   word 1, byte i   bits 0-5: min i                     bits 6-7: top two bits of min 4 + i
 *   word 2, byte i   bits 0-3: low bits of scale 4 + i   bits 4-7: low bits of min 4 + i
 *
 * Returns the eight scales if `kind` is 0 and the eight mins if it is 1, one per byte. */
NQ_INLINE uint64_t nq_get_six_bit_fields(const uint8_t words[12], int kind) {
    uint32_t word = nq_get_u32(words + 4 * kind), nibbles = nq_get_u32(words + 8);
    return (word & 0x3F3F3F3F) | (uint64_t)((nibbles >> 4 * kind & 0x0F0F0F0F) | (word >> 2 & 0x30303030)) << 32;
}

/* The inverse of nq_get_six_bit_fields. `stored` holds the eight scales, then the eight mins. */
NQ_INLINE void nq_put_six_bit_fields(uint8_t words[12], const uint8_t stored[16]) {
    uint32_t nibbles = 0;
    NQ_UNROLL
    for (int kind = 0; kind < 2; kind++) {
        uint32_t last_four = nq_get_u32(stored + 8 * kind + 4);
        nq_put_u32(words + 4 * kind, nq_get_u32(stored + 8 * kind) | (last_four & 0x30303030) << 2);
        nibbles |= (last_four & 0x0F0F0F0F) << 4 * kind;
    }
    nq_put_u32(words + 8, nibbles);
}

/* Returns all scale codes of `block`, followed in an affine format by its mins, one per byte. */
NQ_INLINE vb nq_get_sub_block_scales(const nq_format *format, const uint8_t *block) {
    const nq_plane low = format->sub_block_scales.low, high = format->sub_block_scales.high;
    if (low.bits == 8) return vb_broadcast_128(block + low.offset);
    if (low.interleave_stride == 16) return nq_get_32_fields(block, low, 0, 0);
    uint64_t fields[2] = {0};
    NQ_UNROLL
    for (int i = 0; i < nq_count_sub_block_scales(format) / 8; i++) {
        fields[i] = low.bits == 6 ? nq_get_six_bit_fields(block + low.offset, i) : nq_get_8_fields(block, low, 8 * i);
        if (high.bits) fields[i] |= nq_get_8_fields(block, high, 8 * i) << low.bits;
    }
    return vb_set_128(fields[0], fields[1]);
}

/* The inverse of nq_get_sub_block_scales. */
NQ_INLINE void nq_put_sub_block_scales(const nq_format *format, uint8_t *block, const uint8_t *stored) {
    if (format->sub_block_scales.low.bits == 6)
        nq_put_six_bit_fields(block + format->sub_block_scales.low.offset, stored);
    else nq_put_integers(block, format->sub_block_scales, stored, nq_count_sub_block_scales(format));
}

#endif
