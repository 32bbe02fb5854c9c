/* Compiles the matmul kernels for AVX2. */
#ifdef __x86_64__
#include <immintrin.h>

#include "matmul.h"

NQ_BEGIN_TARGET("avx2,fma,f16c")
#include "arch/avx2.h"
#include "kernel_table.h"

void nq_init_avx2_matmul(nq_matmul_kernels *kernels) { install_kernels(kernels, "avx2"); }
NQ_END_TARGET
#endif
