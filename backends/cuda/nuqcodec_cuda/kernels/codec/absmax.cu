// Computes the maximum absolute value of `count` floats, with a grid-stride loop and one atomicMax per warp.
// `values` is aligned to 16 bytes. `result` must start at 0, and receives float32 bits. NaN is reported as infinity.
#include "../common/float_io.cuh"

extern "C" __global__ void absmax(const void *values, int *result, uint64_t count, nq_dtype dtype) {
    int max_bits = 0;
    for (size_t i = 8 * get_global_thread_index(); i < count; i += size_t(8) * gridDim.x * blockDim.x) {
        float chunk[8] = {};
        if (i + 8 <= count) load_floats<8>(values, dtype, i, chunk);
        else
            UNROLLED_FOR(j, 8)
                if (i + j < count) chunk[j] = load_float(values, dtype, i + j);
        UNROLLED_FOR(j, 8) max_bits = max(max_bits, vf_abs_bits(chunk[j]));
    }
    max_bits = reduce_warp_max(max_bits);
    if (!get_lane_index()) atomicMax(result, min(max_bits, vf_to_bits(INFINITY)));
}
