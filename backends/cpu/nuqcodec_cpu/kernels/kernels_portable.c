/* Compiles the matmul kernels in portable C. */
#include "arch/portable.h"
#include "kernel_table.h"

void nq_init_portable_matmul(nq_matmul_kernels *kernels) { install_kernels(kernels, "portable"); }
