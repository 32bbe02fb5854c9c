/* Builds the matmul kernel table for a set of CPU feature flags. */
#include "matmul.h"

static void fill_kernel_table(nq_matmul_kernels *kernels, unsigned cpu_flags) {
    nq_init_portable_matmul(kernels);
#if defined(__x86_64__)
    if (cpu_flags & NQ_CPU_AVX2) nq_init_avx2_matmul(kernels);
    if (cpu_flags & NQ_CPU_AVX512_VNNI) nq_init_avx512_matmul(kernels);
#elif defined(__aarch64__)
    if (cpu_flags & NQ_CPU_NEON) nq_init_neon_matmul(kernels);
    if (cpu_flags & NQ_CPU_NEON_DOTPROD) nq_init_neon_dotprod_matmul(kernels);
#endif
}

const nq_matmul_kernels *nq_select_matmul_kernels(unsigned cpu_flags) {
    /* A table never changes once it is built, so selecting another ISA does not affect running matmuls. */
    static nq_matmul_kernels tables[NQ_CPU_ALL_FLAGS + 1];
    nq_matmul_kernels *kernels = tables + (cpu_flags & NQ_CPU_ALL_FLAGS);
    if (!kernels->isa) fill_kernel_table(kernels, cpu_flags);
    return kernels;
}
