/* Rounding up of sizes, and zero padding of partial blocks. */
#ifndef NUQCODEC_CPU_PADDING_H
#define NUQCODEC_CPU_PADDING_H

#include "nuqcodec/base.h"

static inline size_t nq_divide_round_up(size_t dividend, size_t divisor) { return (dividend + divisor - 1) / divisor; }

/* Rounds K up to whole super-blocks. */
static inline size_t nq_pad_k(size_t k) { return (k + NQ_TILE - 1) / NQ_TILE * NQ_TILE; }

/* Returns `target`. Not inlined, since it is rarely called and would raise its callers' register pressure. */
static __attribute__((noinline, unused)) const void *copy_zero_padded(void *target, size_t target_bytes,
                                                                      const void *source, size_t source_bytes) {
    return memcpy(memset(target, 0, target_bytes), source, source_bytes);
}

#endif
