/* Compiles the codec kernels for AVX2. */
#ifdef __x86_64__
#include <immintrin.h>

#include "kernels.h"

NQ_BEGIN_TARGET("avx2,fma,f16c")
#include "nuqcodec/simd/avx2.h"
#define NQ_INIT_KERNELS nq_init_avx2_kernels
#include "kernels_body.h"
NQ_END_TARGET
#endif
