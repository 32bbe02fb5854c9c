/* Builds a kernel table for each ISA that the CPU supports, and holds the active one. */
#include "cpu_flags.h"
#include "kernels.h"
#include "nuqcodec/formats/constraints.h"

/* The values of NUQCODEC_ISA, fastest first. Each is a mask on the CPU's flags. */
static const struct {
    const char *name;
    unsigned required_flags, optional_flags;
} isas[] = {
    {"avx512", NQ_CPU_AVX2 | NQ_CPU_AVX512, NQ_CPU_AVX512_VNNI},
    {"avx2", NQ_CPU_AVX2, 0},
    {"neon", NQ_CPU_NEON, NQ_CPU_NEON_DOTPROD},
    {"portable", 0, 0},
};

/* A table never changes once it is built, so selecting another ISA does not affect running jobs. */
static nq_kernels supported_kernels[NQ_ARRAY_SIZE(isas)];
static int supported_count;
static const nq_kernels *_Atomic active_kernels;

#define NQ_INIT_CODEC(name)                                                                                            \
    nq_check_format(&nq_##name);                                                                                       \
    kernels->codecs[NQ_FORMAT_INDEX_##name] = (nq_codec){#name, &nq_##name};

static void fill_kernel_table(nq_kernels *kernels) {
    NQ_FOR_EACH_FORMAT(NQ_INIT_CODEC)
    nq_init_portable_kernels(kernels);
#if defined(__x86_64__)
    if (kernels->cpu_flags & NQ_CPU_AVX2) nq_init_avx2_kernels(kernels);
    if (kernels->cpu_flags & NQ_CPU_AVX512) nq_init_avx512_kernels(kernels);
#elif defined(__aarch64__)
    if (kernels->cpu_flags & NQ_CPU_NEON) nq_init_neon_kernels(kernels);
#endif
}

void nq_init_dispatch(void) {
    if (supported_count) return;
    const unsigned cpu_flags = nq_detect_cpu_flags();
    for (int i = 0; i < NQ_ARRAY_SIZE(isas); i++) {
        if (isas[i].required_flags & ~cpu_flags) continue;
        nq_kernels *kernels = supported_kernels + supported_count++;
        kernels->isa = isas[i].name;
        kernels->cpu_flags = cpu_flags & (isas[i].required_flags | isas[i].optional_flags);
        fill_kernel_table(kernels);
    }
    nq_set_active_kernels(0);
}

const nq_kernels *nq_get_supported_kernels(int index) {
    return index < supported_count ? supported_kernels + index : NULL;
}

void nq_set_active_kernels(int index) { active_kernels = nq_get_supported_kernels(index); }
const nq_kernels *nq_get_active_kernels(void) { return active_kernels; }
