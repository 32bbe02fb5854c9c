/* Compiles the kernels for scaled codes as portable C. */
#include "nuqcodec/simd/portable.h"
#define NQ_KERNEL_TABLE nq_portable_code_kernels
#include "kernels_body.h"
