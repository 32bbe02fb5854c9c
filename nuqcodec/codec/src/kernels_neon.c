/* Compiles the codec kernels for NEON. */
#ifdef __aarch64__
#include "nuqcodec/simd/neon.h"
#define NQ_INIT_KERNELS nq_init_neon_kernels
#include "kernels_body.h"
#endif
