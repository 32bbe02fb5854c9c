/* Implements cpu_flags.h for each architecture. */
#include "cpu_flags.h"

#include "nuqcodec/host.h"

#if defined(__x86_64__)
#include <cpuid.h>

unsigned nq_detect_cpu_flags(void) {
    unsigned eax, ebx, ecx, edx; /* clang's __builtin_cpu_supports cannot test for F16C */
    const bool has_f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && ecx & bit_F16C;
    if (!has_f16c || !__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 0;
    if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") ||
        !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512vl"))
        return NQ_CPU_AVX2;
    return NQ_CPU_AVX2 | NQ_CPU_AVX512 | (__builtin_cpu_supports("avx512vnni") ? NQ_CPU_AVX512_VNNI : 0);
}
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>

unsigned nq_detect_cpu_flags(void) {
    return NQ_CPU_NEON | (getauxval(AT_HWCAP) & HWCAP_ASIMDDP ? NQ_CPU_NEON_DOTPROD : 0);
}
#elif defined(__aarch64__) && defined(__ARM_FEATURE_DOTPROD)
unsigned nq_detect_cpu_flags(void) { return NQ_CPU_NEON | NQ_CPU_NEON_DOTPROD; }
#elif defined(__aarch64__)
unsigned nq_detect_cpu_flags(void) { return NQ_CPU_NEON; }
#else
unsigned nq_detect_cpu_flags(void) { return 0; }
#endif
