/* Compiles the kernels for scaled codes for AVX2. */
#ifdef __x86_64__
#include <immintrin.h>

#include "kernels.h"

NQ_BEGIN_TARGET("avx2,fma,f16c")
#include "nuqcodec/simd/avx2.h"
#define NQ_KERNEL_TABLE nq_avx2_code_kernels
#include "kernels_body.h"
NQ_END_TARGET
#endif
