/* Compiles the kernels for scaled codes for NEON. */
#ifdef __aarch64__
#include "nuqcodec/simd/neon.h"
#define NQ_KERNEL_TABLE nq_neon_code_kernels
#include "kernels_body.h"
#endif
