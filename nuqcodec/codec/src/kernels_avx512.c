/* Compiles the scale search for AVX-512. The other entries of the table keep their AVX2 kernels. */
#ifdef __x86_64__
#include <immintrin.h>

#include "kernels.h"

NQ_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl")
#include "nuqcodec/simd/avx512.h"
#include "nuqcodec/formats/constraints.h"
#include "nuqcodec/quantize/block/encoder.h"

/* The formats in which the 16 sub-blocks of one tile fill a vector. */
#define NQ_FOR_EACH_SINGLE_TILE_FORMAT(X) X(Q2_K) X(Q3_K) X(Q6_K)
/* The formats with 8 sub-blocks per tile, in which two tiles fill a vector. An unpaired tile uses AVX2's encode_tile.
 * Q8_0 is omitted because it searches only at NQ_BEST. */
#define NQ_FOR_EACH_TILE_PAIR_FORMAT(X) X(Q4_K) X(Q5_K) X(Q4_0) X(Q4_1) X(Q5_0) X(Q5_1) X(IQ4_NL) X(IQ4_XS)

#define NQ_DEFINE_TILE_ENCODER(name)                                                                                   \
    static int encode_##name(const float *weights, const float *importance, int count, nq_effort effort,               \
                             float inverse_scale, uint8_t *target) {                                                   \
        NQ_BUILD_ASSERT(nq_count_vector_tiles(&nq_##name) == 1, "encode_tile requires 16 sub-blocks per tile");        \
        return nq_encode_with_scale_search(&nq_##name, weights, importance, count, effort, target) ? 0 : -1;           \
    }
NQ_FOR_EACH_SINGLE_TILE_FORMAT(NQ_DEFINE_TILE_ENCODER)

#define NQ_DEFINE_PAIR_ENCODER(name)                                                                                   \
    static bool encode_##name(const float *weights, const float *importance, nq_effort effort, uint8_t *target) {      \
        NQ_BUILD_ASSERT(nq_count_vector_tiles(&nq_##name) == 2, "encode_tile_pair requires 8 sub-blocks per tile");    \
        return nq_encode_with_scale_search(&nq_##name, weights, importance, NQ_TILE, effort, target);                  \
    }
NQ_FOR_EACH_TILE_PAIR_FORMAT(NQ_DEFINE_PAIR_ENCODER)

#define NQ_INSTALL_TILE_ENCODER(name) kernels->codecs[NQ_FORMAT_INDEX_##name].encode_tile = encode_##name;
#define NQ_INSTALL_PAIR_ENCODER(name) kernels->codecs[NQ_FORMAT_INDEX_##name].encode_tile_pair = encode_##name;

void nq_init_avx512_kernels(nq_kernels *kernels) {
    NQ_FOR_EACH_SINGLE_TILE_FORMAT(NQ_INSTALL_TILE_ENCODER);
    NQ_FOR_EACH_TILE_PAIR_FORMAT(NQ_INSTALL_PAIR_ENCODER);
}
NQ_END_TARGET
#endif
