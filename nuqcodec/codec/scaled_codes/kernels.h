/* The kernels for weights that other tools have quantized, which store a matrix of codes and a grid of scales:
 *
 *     W[n, k] = (level(codes[n, k]) - zero_points[n / block_height, g]) * scales[n / block_height, g]
 *
 * The group g is k / block_width, or group_indices[k]. The blocks at the grid's edges may be partial. */
#ifndef NUQCODEC_SCALED_CODES_KERNELS_H
#define NUQCODEC_SCALED_CODES_KERNELS_H

#include "nuqcodec/host.h"

typedef enum {
    /* One code in each byte. */
    NQ_CODE_E4M3,
    NQ_CODE_E5M2,
    NQ_CODE_INT8,
    NQ_CODE_UINT8,
    /* Two consecutive columns in each byte, low nibble first. */
    NQ_CODE_E2M1,
    NQ_CODE_UINT4,
    /* Eight consecutive rows in each 32-bit word: the even rows in the low half, and the odd rows in the high half. */
    NQ_CODE_AWQ_UINT4,
} nq_code_type;

enum {
    NQ_AWQ_ROWS_PER_WORD = 8,
    NQ_MIN_BLOCK_WIDTH = NQ_RUN / 2,
};

static inline bool nq_is_integer_code(nq_code_type type) {
    return type != NQ_CODE_E4M3 && type != NQ_CODE_E5M2 && type != NQ_CODE_E2M1;
}

/* Returns the number of bytes that `column_count` columns occupy in one row of `codes`. */
static inline size_t nq_count_code_bytes(nq_code_type type, size_t column_count) {
    return type == NQ_CODE_AWQ_UINT4 ? 4 * column_count : type >= NQ_CODE_E2M1 ? (column_count + 1) / 2 : column_count;
}

typedef struct {
    nq_code_type type;
    const uint8_t *codes;
    size_t code_stride; /* in bytes */
    size_t column_count;
    const float *scales, *zero_points; /* row-major, with group_count columns; only integer codes have zero points */
    size_t group_count, block_height;
    size_t block_width;           /* NQ_MIN_BLOCK_WIDTH, or a multiple of NQ_RUN */
    const int32_t *group_indices; /* [column_count]; if it is not null, block_width is ignored */
} nq_scaled_codes;

typedef struct {
    /* Decodes one row of the matrix into target[column_count]. */
    void (*decode_row)(const nq_scaled_codes *matrix, size_t row, float *target);
    /* Transposes a matrix of 32-bit words. The strides are in bytes, and neither pointer needs alignment. */
    void (*transpose_words)(const uint8_t *source, size_t source_stride, size_t row_count, size_t column_count,
                            uint8_t *target, size_t target_stride);
    /* Copies blocks of 32 4-bit codes, reordered as in ggml, where byte i holds codes i and i + 16. */
    void (*split_nibbles)(const uint8_t *source, size_t block_count, uint8_t *target, size_t target_stride);
} nq_scaled_code_kernels;

extern const nq_scaled_code_kernels nq_portable_code_kernels, nq_avx2_code_kernels, nq_neon_code_kernels;

static inline const nq_scaled_code_kernels *nq_select_code_kernels(unsigned cpu_flags) {
#if defined(__x86_64__)
    if (cpu_flags & NQ_CPU_AVX2) return &nq_avx2_code_kernels;
#elif defined(__aarch64__)
    if (cpu_flags & NQ_CPU_NEON) return &nq_neon_code_kernels;
#endif
    return &nq_portable_code_kernels;
}

#endif
