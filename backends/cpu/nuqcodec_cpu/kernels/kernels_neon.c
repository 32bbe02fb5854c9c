/* Compiles the matmul kernels for NEON without the dot-product extension. */
#ifdef __aarch64__
#include "arch/neon.h"
#include "kernel_table.h"

void nq_init_neon_matmul(nq_matmul_kernels *kernels) { install_kernels(kernels, "neon"); }
#endif
