// Copies a float matrix with a row stride into a contiguous one of any float type. Both are (count / columns, columns).
// `source_stride` is in elements; 0 broadcasts one row, such as a bias.
//
// Macros: VECTOR_WIDTH, the consecutive elements per thread (8 if all rows are aligned to that many, or 1).
#include "float_io.cuh"

extern "C" __global__ void convert(const void *source, void *destination, uint64_t count, uint64_t columns,
                                   int64_t source_stride, nq_dtype source_dtype, nq_dtype destination_dtype) {
    const size_t index = get_global_thread_index() * VECTOR_WIDTH;
    if (index >= count) return;
    float values[VECTOR_WIDTH];
    load_floats<VECTOR_WIDTH>(source, source_dtype, index / columns * source_stride + index % columns, values);
    store_floats<VECTOR_WIDTH>(destination, destination_dtype, index, values);
}
