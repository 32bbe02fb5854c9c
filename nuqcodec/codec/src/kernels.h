/* The dispatch table of codec kernels. dispatch.c fills it with the portable kernels, and each CPU feature then
 * overrides the entries for which it has faster ones. A tile is NQ_TILE consecutive elements of the flattened tensor.
 */
#ifndef NUQCODEC_KERNELS_H
#define NUQCODEC_KERNELS_H

#include "nuqcodec/host.h"
#include "nuqcodec/quantize/gptq_column_block.h"

/* Every format has a decoder. These X macros list the formats that have an encoder, and a GPTQ kernel. */
#define NQ_FOR_EACH_ENCODER_FORMAT(X) X(NUQ) X(SFP) X(Q8_1) X(Q8_K) NQ_FOR_EACH_GGML_WEIGHT_FORMAT(X)
#define NQ_FOR_EACH_GPTQ_FORMAT(X) X(NUQ) X(SFP) NQ_FOR_EACH_GGML_WEIGHT_FORMAT(X)

/* The kernels of one format. */
typedef struct {
    const char *name;
    const nq_format *format;
    /* nq_encode_tile, specialized for the format; null if the format has no encoder. */
    int (*encode_tile)(const float *weights, const float *importance, int count, nq_effort effort, float inverse_scale,
                       uint8_t *target);
    /* Encodes two whole consecutive tiles, faster than encode_tile and with the same bytes; null if the ISA has no such
     * kernel. Returns false if the format cannot represent a weight of either tile. */
    bool (*encode_tile_pair)(const float *weights, const float *importance, nq_effort effort, uint8_t *target);
    /* Decodes one or more whole tiles. With `non_temporal`, the stores bypass the cache, and `target` must be aligned
     * to 16 bytes. */
    void (*decode_tiles)(const uint8_t *blocks, size_t tile_count, float scale, nq_dtype dtype, void *target,
                         bool non_temporal);
    /* Runs GPTQ on up to NQ_RUN rows of the column block, starting at `first_row`; null if the format has no GPTQ
     * kernel. */
    void (*apply_gptq)(const nq_column_block *block, size_t first_row);
} nq_codec;

/* Statistics of error = approximation - original: sum(error^2), sum(original^2) and max(|error|). */
typedef struct {
    double squared_error, squared_original, max_abs_error;
} nq_error_stats;

typedef struct {
    const char *isa;
    unsigned cpu_flags; /* the NQ_CPU_* flags that the kernels may use */
    nq_codec codecs[NQ_FORMAT_COUNT];
    /* Each of the following kernels processes one tile. */
    void (*convert_to_f32)(const void *source, nq_dtype dtype, float *target);
    void (*convert_from_f32)(const float *source, nq_dtype dtype, void *target);
    float (*compute_absmax)(const float *values, size_t count); /* returns infinity if any value is NaN */
    void (*accumulate_error_stats)(const float *original, const float *approximation, nq_error_stats *stats);
} nq_kernels;

/* Each of these overwrites the entries that its ISA implements. The CPU must support that ISA. */
void nq_init_portable_kernels(nq_kernels *kernels);
void nq_init_avx2_kernels(nq_kernels *kernels);
void nq_init_avx512_kernels(nq_kernels *kernels);
void nq_init_neon_kernels(nq_kernels *kernels);

/* Builds the tables and activates the fastest. Call it before the functions below. */
void nq_init_dispatch(void);

/* Returns entry `index` of the tables that this CPU supports, ordered fastest first, or null past the last entry. */
const nq_kernels *nq_get_supported_kernels(int index);

/* Makes nq_get_supported_kernels(index) the table that all threads use. */
void nq_set_active_kernels(int index);
const nq_kernels *nq_get_active_kernels(void);

#endif
