/* The arguments of the GPTQ kernel in gptq.h. This header needs no ISA header, so dispatch code can include it. */
#ifndef NUQCODEC_QUANTIZE_GPTQ_COLUMN_BLOCK_H
#define NUQCODEC_QUANTIZE_GPTQ_COLUMN_BLOCK_H

#include "../base.h"

/* Up to NQ_TILE adjacent columns of a packed (N, K) weight matrix, in all or some of its rows. Except in NUQ and SFP,
 * `first_index`, `row_stride` and `column_count` are multiples of the format's block size. */
typedef struct {
    uint8_t *packed;    /* the whole tensor, already encoded; the kernel overwrites this column block's codes */
    size_t first_index; /* the index in the flattened tensor of the first row's first weight */
    size_t row_stride;  /* in weights */
    size_t row_count;
    int column_count;
    /* (row_count, column_count), in units of the tensor scale. On input the target weights, which include the
     * compensation for all earlier column blocks. On output the errors: target minus dequantized value. */
    float *values;
    /* (column_count,): step j quantizes column column_order[j]. */
    const uint8_t *column_order;
    /* (column_count, column_count): element [j][i], for i < j, is the fraction of step i's error that is added to step
     * j's target. */
    const float *error_coefficients;
} nq_column_block;

#endif
