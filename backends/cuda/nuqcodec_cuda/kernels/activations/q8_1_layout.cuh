// The MMQ layout of int8 activations X[M, K], like ggml's block_q8_1_mmq. Block t * M + m of a matrix holds K tile t
// (columns 128t to 128t + 127) of row m.
#pragma once

#include "../common/base.cuh"

struct alignas(16) MmqBlock {
    uint32_t scales[4]; // per run of 32 columns: its scale as float32, or its scale and its sum as f16x2
    uint32_t codes[32]; // four int8 per word
};
