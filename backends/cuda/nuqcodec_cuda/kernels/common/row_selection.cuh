// The `rows` argument of decode: a range or an array of indices along the tensor's first axis.
#pragma once

#include "base.cuh"

// decoding.py packs this struct.
struct RowSelection {
    const void *indices; // int32 or int64; null selects consecutive indices from `first_index`
    int64_t first_index, axis_length;
    uint64_t items_per_index; // an item is a weight in decode.cu, and a matrix row in dequantize.cu
    int index_bytes;

    // Maps an item of the output to an item of the tensor. Negative indices count from the end. The host cannot
    // validate indices in device memory, so one that is out of range returns -1.
    __device__ int64_t get_source_item(uint64_t output_item) const {
        if (!indices) return first_index * items_per_index + output_item;
        const uint64_t position = output_item / items_per_index;
        int64_t index = index_bytes == 8 ? ((const int64_t *)indices)[position] : ((const int *)indices)[position];
        if (index < 0) index += axis_length;
        return 0 <= index && index < axis_length ? index * items_per_index + (output_item - position * items_per_index)
                                                 : -1;
    }
};
