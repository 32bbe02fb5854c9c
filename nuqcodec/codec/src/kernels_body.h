/* Instantiates every codec kernel for one ISA. Include it after that ISA's SIMD header, with NQ_INIT_KERNELS defined as
 * the name of the function that installs them in a table. */
#include "kernels.h"
#include "nuqcodec/formats/constraints.h"
#include "nuqcodec/formats/decode.h"
#include "nuqcodec/quantize/encode.h"
#include "nuqcodec/quantize/gptq.h"

#define NQ_DEFINE_ENCODER(name)                                                                                        \
    static int encode_##name(const float *weights, const float *importance, int count, nq_effort effort,               \
                             float inverse_scale, uint8_t *target) {                                                   \
        nq_nuq_workspace workspace;                                                                                    \
        return nq_encode_tile(&nq_##name, weights, importance, count, effort, inverse_scale, &workspace, target);      \
    }
NQ_FOR_EACH_ENCODER_FORMAT(NQ_DEFINE_ENCODER)

#define NQ_DEFINE_DECODER(name)                                                                                        \
    static void decode_##name(const uint8_t *blocks, size_t tile_count, float scale, nq_dtype dtype, void *target,     \
                              bool non_temporal) {                                                                     \
        if (dtype == NQ_FLOAT32)                                                                                       \
            nq_decode_tiles(&nq_##name, blocks, tile_count, scale, NQ_FLOAT32, target, non_temporal);                  \
        if (dtype == NQ_FLOAT16)                                                                                       \
            nq_decode_tiles(&nq_##name, blocks, tile_count, scale, NQ_FLOAT16, target, non_temporal);                  \
        if (dtype == NQ_BFLOAT16)                                                                                      \
            nq_decode_tiles(&nq_##name, blocks, tile_count, scale, NQ_BFLOAT16, target, non_temporal);                 \
    }
NQ_FOR_EACH_FORMAT(NQ_DEFINE_DECODER)

#define NQ_DEFINE_GPTQ(name)                                                                                           \
    static void apply_gptq_##name(const nq_column_block *block, size_t first_row) {                                    \
        nq_run_gptq(&nq_##name, block, first_row);                                                                     \
    }
NQ_FOR_EACH_GPTQ_FORMAT(NQ_DEFINE_GPTQ)

static void convert_tile_from_f32(const float *source, nq_dtype dtype, void *target) {
    if (dtype == NQ_FLOAT32) {
        memcpy(target, source, NQ_TILE * sizeof *source);
    } else if (dtype == NQ_FLOAT16) {
        for (int i = 0; i < NQ_TILE; i += 2 * NQ_LANES)
            vf_store_f16((uint16_t *)target + i, vf_load(source + i), vf_load(source + i + NQ_LANES), false);
    } else {
        uint32_t rounded[NQ_TILE];
        for (int i = 0; i < NQ_TILE; i += NQ_LANES) {
            const vi bits = nq_round_any_to_bf16(vf_load(source + i));
            memcpy(rounded + i, &bits, sizeof bits);
        }
        for (int i = 0; i < NQ_TILE; i++) ((uint16_t *)target)[i] = rounded[i] >> 16;
    }
}

static void accumulate_error_stats(const float *original, const float *approximation, nq_error_stats *stats) {
    vf squared_errors[NQ_RUN_VECTORS] = {0}, squared_originals[NQ_RUN_VECTORS] = {0}, max_abs_error = vf_set(0);
    for (int i = 0; i < NQ_TILE; i += NQ_RUN) {
        NQ_UNROLL
        for (int v = 0; v < NQ_RUN_VECTORS; v++) {
            vf x = vf_load(original + i + v * NQ_LANES), error = vf_load(approximation + i + v * NQ_LANES) - x;
            squared_errors[v] = vf_fma(error, error, squared_errors[v]);
            squared_originals[v] = vf_fma(x, x, squared_originals[v]);
            max_abs_error = vf_max(vf_abs(error), max_abs_error);
        }
    }
    stats->squared_error += vf_reduce_add(squared_errors, NQ_RUN);
    stats->squared_original += vf_reduce_add(squared_originals, NQ_RUN);
    stats->max_abs_error = NQ_MAX(stats->max_abs_error, vf_reduce_max(&max_abs_error, NQ_LANES));
}

#define NQ_INSTALL_DECODER(name) kernels->codecs[NQ_FORMAT_INDEX_##name].decode_tiles = decode_##name;
#define NQ_INSTALL_ENCODER(name)                                                                                       \
    NQ_BUILD_ASSERT(nq_##name.code_kind != NQ_CODE_CODEBOOK || !memcmp(nq_##name.codebook, nq_IQ4_NL.codebook, 16),    \
                    "nq_round_to_level supports only IQ4's codebook");                                                 \
    kernels->codecs[NQ_FORMAT_INDEX_##name].encode_tile = encode_##name;
#define NQ_INSTALL_GPTQ(name) kernels->codecs[NQ_FORMAT_INDEX_##name].apply_gptq = apply_gptq_##name;

void NQ_INIT_KERNELS(nq_kernels *kernels) {
    NQ_FOR_EACH_FORMAT(NQ_INSTALL_DECODER)
    NQ_FOR_EACH_ENCODER_FORMAT(NQ_INSTALL_ENCODER)
    NQ_FOR_EACH_GPTQ_FORMAT(NQ_INSTALL_GPTQ)
    kernels->convert_to_f32 = nq_upcast_tile;
    kernels->convert_from_f32 = convert_tile_from_f32;
    kernels->compute_absmax = nq_compute_absmax;
    kernels->accumulate_error_stats = accumulate_error_stats;
}
