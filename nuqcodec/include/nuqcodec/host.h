/* The function table that the codec exports to compiled backends, so that they use its thread pool and its selected
 * ISA. Obtain it with PyCapsule_Import(NQ_HOST_CAPSULE, 0). */
#ifndef NUQCODEC_HOST_H
#define NUQCODEC_HOST_H

#include "formats/format.h"

#define NQ_HOST_CAPSULE "nuqcodec.codec._native.host"

/* CPU feature flags. Each flag implies those above it for the same architecture. */
enum {
    NQ_CPU_AVX2 = 1 << 0,   /* with FMA and F16C */
    NQ_CPU_AVX512 = 1 << 1, /* F, BW, DQ and VL */
    NQ_CPU_AVX512_VNNI = 1 << 2,

    NQ_CPU_NEON = 1 << 3,
    NQ_CPU_NEON_DOTPROD = 1 << 4,

    NQ_CPU_ALL_FLAGS = (1 << 5) - 1,
};

typedef void (*nq_task)(void *context, size_t index);

typedef struct {
    /* Calls task(context, i) for each i in [0, count), on the calling thread and the pool's workers, and returns when
     * all calls have returned. If the pool is busy, the calling thread runs them all. */
    void (*parallel_for)(nq_task task, void *context, size_t count);
    /* Returns the number of threads that parallel_for uses, including the caller. */
    int (*threads)(void);
    /* Returns the name of the selected ISA, such as "avx2". */
    const char *(*isa)(void);
    /* Returns the descriptor for `format_index`, which is one of the NQ_FORMAT_INDEX_* constants. */
    const nq_format *(*format)(int format_index);
    /* Decodes weights [first, first + count) of `packed` into target[count], on the calling thread. `tensor_scale`
     * applies to NUQ and SFP only. */
    void (*decode)(int format_index, const uint8_t *packed, size_t packed_bytes, float tensor_scale, size_t first,
                   size_t count, float *target);
    /* Returns the NQ_CPU_* flags that this CPU has and the selected ISA allows. */
    unsigned (*get_cpu_flags)(void);
} nq_host;

#endif
