/* The operands of the dequantized kernel, in float32 or int16.
 *
 * Packed x[tile_m, K] is row-major. Each row is zero-padded to a multiple of 256 values and followed by one cache line,
 * which avoids cache set conflicts between rows and, for int16, starts with the row's float32 scale.
 * W[N, K] is dequantized into one tile of 8 rows by up to 512 columns at a time. */
#ifndef NUQCODEC_CPU_DEQUANTIZED_OPERANDS_H
#define NUQCODEC_CPU_DEQUANTIZED_OPERANDS_H

#include "../padding.h"

enum { NQ_DEQUANTIZED_K = 2 * NQ_TILE, NQ_DEQUANTIZED_K_ALIGNMENT = 64 };

/* Rows past N and columns past K are zero. */
typedef struct {
    union {
        float f32[8][NQ_DEQUANTIZED_K];
        int16_t i16[8][NQ_DEQUANTIZED_K];
    };
    float scales[8]; /* of each int16 row */
    size_t padded_k; /* the columns in use, rounded up to a multiple of NQ_DEQUANTIZED_K_ALIGNMENT */
} nq_dequantized_tile;

static inline size_t get_f32_row_bytes(size_t k) { return nq_pad_k(k) * sizeof(float) + 64; }
static inline size_t get_i16_row_bytes(size_t k) { return nq_pad_k(k) * sizeof(int16_t) + 64; }

#endif
