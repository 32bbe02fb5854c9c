/* Compiles the matmul kernels for NEON with the dot-product extension (SDOT). */
#ifdef __aarch64__
#include <arm_neon.h>

#include "matmul.h"

#ifdef __clang__
NQ_BEGIN_TARGET("dotprod")
#else
NQ_BEGIN_TARGET("arch=armv8.2-a+dotprod")
#endif
/* Before version 16, clang declares the SDOT intrinsics only if the whole build targets the extension. */
#if defined(__ARM_FEATURE_DOTPROD) || !defined(__clang__) || __clang_major__ >= 16
#define NQ_HAS_SDOT
#endif
#include "arch/neon.h"
#include "kernel_table.h"

void nq_init_neon_dotprod_matmul(nq_matmul_kernels *kernels) { install_kernels(kernels, "neon+dotprod"); }
NQ_END_TARGET
#endif
