// GPTQ: computes the target weights of one column block, for which encode.cu then selects scales.
//
//   targets = clamp(W[rows, column block] * inverse_scale + compensation, -max_magnitude, max_magnitude)
//
// W is contiguous (N, K), with K = `columns`, and `first_weight` is the flat index of the column block's first element.
// `compensation`, for the errors of the earlier column blocks, and `targets` are (count / width, width) float32.
#include "../common/float_io.cuh"

extern "C" __global__ void gptq_targets(const void *weights, const float *compensation, float *targets,
                                        uint64_t first_weight, uint64_t columns, uint64_t count, int width,
                                        nq_dtype dtype, float inverse_scale, float max_magnitude) {
    const size_t index = get_global_thread_index();
    if (index >= count) return;
    const float weight =
        load_float(weights, dtype, first_weight + index / width * columns + index % width) * inverse_scale;
    targets[index] = fminf(fmaxf(weight + compensation[index], -max_magnitude), max_magnitude);
}
