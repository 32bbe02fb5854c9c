/* Compiles the codec kernels as portable C. */
#include "nuqcodec/simd/portable.h"
#define NQ_INIT_KERNELS nq_init_portable_kernels
#include "kernels_body.h"
