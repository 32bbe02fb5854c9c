/* Compiles the inner loops for AVX-512 with VNNI. The other entries of the table keep their AVX2 kernels. */
#ifdef __x86_64__
#include <immintrin.h>

#include "matmul.h"

NQ_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")
#include "arch/avx512.h"
#include "inner_loops.h"

void nq_init_avx512_matmul(nq_matmul_kernels *kernels) {
    kernels->isa = "avx512";
    kernels->inner_loops = &inner_loops;
    /* With dequantized/nuq_avx512.h, SFP's int16 variant is also the faster one for NUQ at large M. */
    nq_format_kernels *nuq_kernels = kernels->formats + NQ_FORMAT_INDEX_NUQ;
    nuq_kernels->large_m_variant = kernels->formats[NQ_FORMAT_INDEX_SFP].large_m_variant;
    nuq_kernels->large_m_threshold = NQ_NUQ_MAX_TILE_M;
}
NQ_END_TARGET
#endif
