/* The register blocking and the vector types that the matmul operations of every ISA share. Include the ISA's vector
 * layer first: vf is NQ_LANES floats, vi is NQ_LANES int32 values, and vb is 4 * NQ_KERNEL_N bytes. */
#ifndef NUQCODEC_CPU_ARCH_COMMON_H
#define NUQCODEC_CPU_ARCH_COMMON_H

#include "../int8/operands.h"

/* The defaults, which avx512.h overrides. */
#ifndef NQ_MERGED_PANELS
#define NQ_MERGED_PANELS 1                /* panels of eight weight rows that the int8 kernel multiplies at once */
#define NQ_I16_SUM_VECTORS NQ_ROW_VECTORS /* vectors of sums that nq_dot_i16 adds to */
#define NQ_F32_MICRO_M 3                  /* rows of x in a float32 micro-tile: 3 by 4 sums fill AVX2's registers */
#define NQ_I16_MICRO_M 2                  /* rows of x in an int16 micro-tile */
#define NQ_PREFETCH_SUPER_BLOCKS 1        /* the prefetch distance along a prepared panel */
#define NQ_HAS_INT32_CORRECTION 0         /* see nq_compute_zero_point_correction */
#define NQ_HAS_LOOKUP_I16 0               /* whether vb_lookup_i16 exists (VPERMW) */
#endif

#define NQ_KERNEL_N (8 * NQ_MERGED_PANELS)      /* weight rows that the int8 kernel multiplies at once */
#define NQ_ROW_VECTORS (NQ_KERNEL_N / NQ_LANES) /* vectors that hold one 32-bit value for each of those rows */

#define NQ_FOR_EACH_ROW_VECTOR(v)                                                                                      \
    NQ_UNROLL                                                                                                          \
    for (int v = 0; v < NQ_ROW_VECTORS; v++)

#define NQ_FOR_EACH_I16_SUM_VECTOR(v)                                                                                  \
    NQ_UNROLL                                                                                                          \
    for (int v = 0; v < NQ_I16_SUM_VECTORS; v++)

/* NQ_KERNEL_N values: in the int8 kernel, one for each weight row. */
typedef struct {
    vi vectors[NQ_ROW_VECTORS];
} nq_i32_per_row;
typedef struct {
    vf vectors[NQ_ROW_VECTORS];
} nq_f32_per_row;

/* The integer type of unpacked weight codes. 8-bit codes are signed. Narrower ones are unsigned, and represent
 * code - zero_point. */
typedef struct {
    int bit_width, zero_point;
} nq_code_type;

/* Codebook indices count as 8-bit, since unpacking replaces them with int8 levels. */
NQ_INLINE nq_code_type nq_get_code_type(const nq_format *format) {
    return (nq_code_type){format->code_kind == NQ_CODE_CODEBOOK ? 8 : nq_get_bit_width(format->codes),
                          format->codes.zero_point};
}

/* Reinterprets each four bytes as one int32. */
NQ_INLINE nq_i32_per_row nq_cast_to_i32(vb source) {
    nq_i32_per_row words;
    memcpy(&words, &source, sizeof words);
    return words;
}

/* Sign-extends byte `index` of each row's four. */
NQ_INLINE nq_i32_per_row nq_extract_i8(vb source, int index) {
    nq_i32_per_row words = nq_cast_to_i32(source);
    NQ_FOR_EACH_ROW_VECTOR(v) words.vectors[v] = vi_shift_left(words.vectors[v], 24 - 8 * index) >> 24;
    return words;
}

#endif
