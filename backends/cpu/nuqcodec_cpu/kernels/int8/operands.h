/* The operands of the int8 kernel, which are the same on every ISA.
 *
 * x[tile_m, K] is an array nq_int8_run[K / 32][tile_m], plus a sparse list of float32 outliers.
 * W[N, K] is read in panels: eight rows, interleaved block by block as panel.h describes. */
#ifndef NUQCODEC_CPU_INT8_OPERANDS_H
#define NUQCODEC_CPU_INT8_OPERANDS_H

#include "nuqcodec/formats/format.h"

enum {
    NQ_PANEL_ROWS = 8,
    /* The kernel alternates between this many distant panels: one core gets 25% more memory bandwidth that way than
     * from one sequential read. */
    NQ_MAX_CALL_PANELS = 4,
    NQ_MAX_KERNEL_N = 32, /* weight rows that the widest ISA multiplies at once */
};

/* 32 consecutive activations of one row of x, each equal to scale * code. */
typedef struct {
    int8_t codes[NQ_RUN];
    float scale;
    /* One entry for each sub-block of the weights that the run covers: one of 32 weights, or two of 16. */
    union {
        float sum;                     /* of scale * code, for weights that have offsets or minimums */
        int32_t zero_point_correction; /* for other weights; see nq_compute_zero_point_correction */
        float bias_correction;         /* in the otherwise unused second entry; see nq_has_biased_sums */
    } sub_blocks[2];
} nq_int8_run;

/* VPDPBUSD starts each sum from the zero-point correction. With the bits of 1.5f added to that, the int32 result reads
 * as the float 1.5 + sum / 2^23, since |sum| < 2^22. One FMA with `scale` and `bias_correction` = -1.5 * scale then
 * replaces a conversion and a multiplication. That is faster if each run of 32 has its own scale. */
enum { NQ_SUM_BIAS_BITS = 0x3FC00000 };
NQ_INLINE bool nq_has_biased_sums(const nq_format *format, bool has_int32_correction) {
    return has_int32_correction && format->block_size == NQ_RUN && !format->has_min;
}

/* An activation that is multiplied in float32. Its code in the run is zero. */
typedef struct {
    float value;
    uint16_t column_offset;      /* in bytes, into the dequantized columns that are listed for its super-block */
    uint16_t accumulator_offset; /* in bytes, to the accumulators of its row of x */
} nq_outlier;

/* Indices into nq_outliers.entries and nq_outliers.columns. */
typedef struct {
    uint32_t entry, column;
} nq_outlier_offsets;

/* The outliers of an M-tile, grouped by super-block of 256 columns as in CSR: those of super-block s lie between
 * offsets[s] and offsets[s + 1]. */
typedef struct {
    nq_outlier_offsets *offsets;
    nq_outlier *entries;
    uint8_t *columns; /* the columns, modulo 256, that have an outlier in any row */
} nq_outliers;

/* One call of the kernel: an M-tile times up to NQ_MAX_CALL_PANELS panels. */
typedef struct {
    const uint8_t *weight_data;
    size_t block_count;  /* along K */
    size_t panel_stride; /* in bytes */
    int panel_count;
    size_t row_stride; /* with reads_row_major: if nonzero, `weight_data` is 32 row-major rows, this many bytes apart */
    /* Run r of super-block s of panel p prefetches from
     * prefetch_base + p * prefetch_panel_stride + s * prefetch_super_block_stride + r * prefetch_run_stride. */
    const uint8_t *prefetch_base;
    size_t prefetch_panel_stride, prefetch_super_block_stride, prefetch_run_stride;
    const nq_int8_run *x_runs;
    nq_outliers outliers;
    int tile_m;             /* int8 rows; precision "fine" has two for each row of x */
    bool has_scale_per_run; /* x is Q8_1, so its scale changes within a 256-weight block */
} nq_int8_args;

#endif
