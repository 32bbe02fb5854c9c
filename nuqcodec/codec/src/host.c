/* Implements the function table of nuqcodec/host.h, through which compiled backends call the codec. */
#include "jobs.h"
#include "thread_pool.h"

static const char *get_active_isa(void) { return nq_get_active_kernels()->isa; }
static unsigned get_cpu_flags(void) { return nq_get_active_kernels()->cpu_flags; }
static const nq_format *get_format_by_index(int format_index) {
    return nq_get_active_kernels()->codecs[format_index].format;
}

static void decode_to_f32(int format_index, const uint8_t *packed, size_t packed_bytes, float scale, size_t start,
                          size_t count, float *target) {
    const nq_packed_tensor tensor = {nq_get_active_kernels()->codecs + format_index, (uint8_t *)packed, packed_bytes,
                                     scale};
    nq_decode_range(&tensor, start, count, NQ_FLOAT32, (char *)target, false);
}

const nq_host nq_host_functions = {nq_parallel_for,     nq_get_num_threads, get_active_isa,
                                   get_format_by_index, decode_to_f32,      get_cpu_flags};
