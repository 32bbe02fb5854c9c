/* Format descriptors: the byte layout of each format's block, as constant data. Kernels are written once against
 * nq_format, and the compiler specializes them for each descriptor.
 *
 *   block      the unit of storage: 32 or 256 weights
 *   sub-block  the weights that share one scale and, in an affine format (`has_min`), one offset
 *   code       the integer that is stored for one weight
 *   level      the int8 value that a code represents: weight = scale * level + offset
 *
 * NUQ and SFP have no levels or scales: a weight is an SFP value times the tensor scale.
 *
 * In most formats with 256 weights per block, a sub-block's scale is a small integer (its scale code) times the
 * block's float16 super-scale, ggml's d. Its offset is a second integer (ggml's min) times -dmin.
 *
 * Kernels test single traits, never a format's name. constraints.h asserts which combinations they support. */
#ifndef NUQCODEC_FORMATS_FORMAT_H
#define NUQCODEC_FORMATS_FORMAT_H

#include "../base.h"

/* What a code represents. */
typedef enum {
    NQ_CODE_INTEGER,  /* an integer level */
    NQ_CODE_CODEBOOK, /* an index into the format's `codebook` of int8 levels */
    NQ_CODE_SFP,      /* an 8-bit float; see sfp_bytes.h */
    NQ_CODE_CENTROID, /* an index into the 16 SFP centroids at the start of the block, as in NUQ */
} nq_code_kind;

/* The type of a block's scale and min. */
typedef enum { NQ_SCALE_F16, NQ_SCALE_F32, NQ_SCALE_NONE } nq_scale_type;

/* A bit plane: an array of bit fields within a block. The first `interleave_stride` fields occupy the lowest bits of
 * as many consecutive bytes, the next `interleave_stride` fields the bits above them, and so on until those bytes are
 * full. The pattern then repeats. For example, Q4_0's {2, 4, 16} puts fields 0 to 15 in the low nibbles of bytes 2 to
 * 17, and fields 16 to 31 in their high nibbles. */
typedef struct {
    int offset; /* of the plane's first byte within the block */
    int bits;   /* per field; 0 if the plane is absent */
    int interleave_stride;
} nq_plane;

/* An array of integers whose low and high bits are stored in separate planes. The stored field is the integer plus
 * `zero_point`, except that 8-bit integers are two's complement. */
typedef struct {
    nq_plane low, high;
    int zero_point;
} nq_integer_layout;

/* A trait that an initializer omits is zero, which means integer codes, a float16 scale, no min and whole blocks. */
typedef struct {
    int block_size;     /* weights per block */
    int block_bytes;    /* bytes per block */
    int sub_block_size; /* weights per sub-block */
    bool is_flat;       /* whether blocks cross rows, and the tensor's last block is truncated after its last code */

    nq_scale_type scale_type;
    int scale_offset; /* byte offset of the block's scale, ggml's d */
    bool has_min;     /* whether the format is affine */
    int min_offset;   /* byte offset of ggml's m, which is added, or dmin, which is subtracted */

    nq_code_kind code_kind;
    int8_t codebook[16]; /* the level of each code, if code_kind is NQ_CODE_CODEBOOK */
    nq_integer_layout codes;
    nq_integer_layout sub_block_scales; /* each sub-block's multiple of d; then, with has_min, of dmin */
    int sum_offset;                     /* byte offset of the code sums that Q8_1 and Q8_K cache; 0 in other formats */
} nq_format;

/* The initializer for ggml's kvalues_iq4nl, with `bias` added to each level. */
#define NQ_IQ4_LEVELS(bias)                                                                                        \
    {bias - 127, bias - 104, bias - 83, bias - 65, bias - 49, bias - 35, bias - 22, bias - 10,                     \
     bias + 1,   bias + 13,  bias + 25, bias + 38, bias + 53, bias + 69, bias + 89, bias + 113}

/* Designates the first three fields, since C++ does not allow mixing designated and positional initializers. */
#define NQ_BLOCK(weights, bytes, sub_block_weights)                                                                    \
    .block_size = weights, .block_bytes = bytes, .sub_block_size = sub_block_weights

NQ_CONSTANT nq_format
    nq_Q4_0 = {NQ_BLOCK(32, 18, 32), .scale_offset = 0, .codes = {{2, 4, 16}, {0}, 8}},
    nq_Q5_0 = {NQ_BLOCK(32, 22, 32), .scale_offset = 0, .codes = {{6, 4, 16}, {2, 1, 1}, 16}},
    nq_Q4_1 = {NQ_BLOCK(32, 20, 32), .scale_offset = 0, .has_min = true, .min_offset = 2, .codes = {{4, 4, 16}}},
    nq_Q5_1 = {NQ_BLOCK(32, 24, 32), .scale_offset = 0, .has_min = true, .min_offset = 2,
               .codes = {{8, 4, 16}, {4, 1, 1}}},
    nq_Q8_0 = {NQ_BLOCK(32, 34, 32), .scale_offset = 0, .codes = {{2, 8, 32}}},
    nq_Q8_1 = {NQ_BLOCK(32, 36, 32), .scale_offset = 0, .codes = {{4, 8, 32}}, .sum_offset = 2},
    nq_IQ4_NL = {NQ_BLOCK(32, 18, 32), .scale_offset = 0, .code_kind = NQ_CODE_CODEBOOK, .codebook = NQ_IQ4_LEVELS(0),
                 .codes = {{2, 4, 16}}},

    nq_Q2_K = {NQ_BLOCK(256, 84, 16), .scale_offset = 80, .has_min = true, .min_offset = 82,
               .codes = {{16, 2, 32}}, .sub_block_scales = {{0, 4, 16}}},
    nq_Q3_K = {NQ_BLOCK(256, 110, 16), .scale_offset = 108,
               .codes = {{32, 2, 32}, {0, 1, 32}, 4}, .sub_block_scales = {{96, 4, 8}, {104, 2, 4}, 32}},
    /* Six-bit sub-block scales are not laid out as a plane; see nq_get_six_bit_fields in fields.h. */
    nq_Q4_K = {NQ_BLOCK(256, 144, 32), .scale_offset = 0, .has_min = true, .min_offset = 2,
               .codes = {{16, 4, 32}}, .sub_block_scales = {{4, 6}}},
    nq_Q5_K = {NQ_BLOCK(256, 176, 32), .scale_offset = 0, .has_min = true, .min_offset = 2,
               .codes = {{48, 4, 32}, {16, 1, 32}}, .sub_block_scales = {{4, 6}}},
    nq_Q6_K = {NQ_BLOCK(256, 210, 16), .scale_offset = 208,
               .codes = {{0, 4, 64}, {128, 2, 32}, 32}, .sub_block_scales = {{192, 8, 16}}},
    nq_Q8_K = {NQ_BLOCK(256, 292, 256), .scale_type = NQ_SCALE_F32, .scale_offset = 0,
               .codes = {{4, 8, 32}}, .sum_offset = 260},
    nq_IQ4_XS = {NQ_BLOCK(256, 136, 32), .scale_offset = 0, .code_kind = NQ_CODE_CODEBOOK, .codebook = NQ_IQ4_LEVELS(0),
                 .codes = {{8, 4, 16}}, .sub_block_scales = {{4, 4, 1}, {2, 2, 1}, 32}},

    nq_SFP = {NQ_BLOCK(32, 32, 32), .is_flat = true, .scale_type = NQ_SCALE_NONE, .code_kind = NQ_CODE_SFP,
              .codes = {{0, 8, 32}}},
    nq_NUQ = {NQ_BLOCK(256, 144, 256), .is_flat = true, .scale_type = NQ_SCALE_NONE, .code_kind = NQ_CODE_CENTROID,
              .codes = {{16, 4, 1}}};

/* X macros that apply X to each format's name. A format in the first list has an encoder, a GPTQ kernel and an int8
 * matmul kernel. A format that is only in the second has a decoder, and the kernels whose tables name it. */
#define NQ_FOR_EACH_GGML_WEIGHT_FORMAT(X)                                                                              \
    X(Q2_K) X(Q3_K) X(Q4_K) X(Q5_K) X(Q6_K) X(Q8_0) X(Q4_0) X(Q4_1) X(Q5_0) X(Q5_1) X(IQ4_NL) X(IQ4_XS)
#define NQ_FOR_EACH_FORMAT(X) X(NUQ) X(SFP) X(Q8_1) X(Q8_K) NQ_FOR_EACH_GGML_WEIGHT_FORMAT(X)

/* Each format's index in the kernel tables. */
#define NQ_DECLARE_FORMAT_INDEX(name) NQ_FORMAT_INDEX_##name,
enum { NQ_FOR_EACH_FORMAT(NQ_DECLARE_FORMAT_INDEX) NQ_FORMAT_COUNT };
enum { NQ_MAX_TILE_BYTES = 292 }; /* the size of a Q8_K block */

/* Returns the offset, within the block, of the byte that holds field `index`. */
NQ_INLINE int nq_get_field_offset(nq_plane plane, int index) {
    const int stride = plane.interleave_stride;
    return plane.offset + index / (stride * 8 / plane.bits) * stride + index % stride;
}

/* Returns the position of the lowest bit of field `index` within its byte. */
NQ_INLINE int nq_get_field_shift(nq_plane plane, int index) {
    return index / plane.interleave_stride % (8 / plane.bits) * plane.bits;
}

NQ_INLINE int nq_get_bit_width(nq_integer_layout layout) { return layout.low.bits + layout.high.bits; }
NQ_INLINE int nq_get_min_value(nq_integer_layout layout) {
    return nq_get_bit_width(layout) == 8 ? -128 : -layout.zero_point;
}
NQ_INLINE int nq_get_max_value(nq_integer_layout layout) {
    return nq_get_min_value(layout) + (1 << nq_get_bit_width(layout)) - 1;
}

NQ_INLINE bool nq_has_sub_block_scales(const nq_format *format) { return format->sub_block_scales.low.bits != 0; }
/* Returns whether each weight is an SFP value times the tensor scale, as opposed to an int8 level times a scale. */
NQ_INLINE bool nq_has_sfp_values(const nq_format *format) {
    return format->code_kind == NQ_CODE_SFP || format->code_kind == NQ_CODE_CENTROID;
}
/* Returns whether the format is meant for activations: it caches sums of codes, so it is only rounded to nearest. */
NQ_INLINE bool nq_is_activation_format(const nq_format *format) { return format->sum_offset != 0; }

/* Returns the number of bytes that hold the first `count` weights of a tensor. */
NQ_INLINE size_t nq_get_packed_size(const nq_format *format, size_t count) {
    size_t full_block_bytes = count / format->block_size * format->block_bytes, remainder = count % format->block_size;
    if (!remainder) return full_block_bytes;
    if (!format->is_flat) return full_block_bytes + format->block_bytes;
    return full_block_bytes + format->codes.low.offset + (remainder * format->codes.low.bits + 7) / 8;
}

#endif
