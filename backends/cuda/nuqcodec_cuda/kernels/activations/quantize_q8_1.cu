// Quantizes a batch of activations X[M, K] to Q8_1, or repacks activations that are Q8_1 or Q8_K already.
//
// Each run of 32 columns gets the scale d = absmax / 127, and the codes x / d, rounded half away from zero. A thread
// takes eight columns, and the four threads of a run reduce its absmax and its sum with shuffles. Supports PDL.
//
// Macros:
//   MMQ_LAYOUT     write the blocks of q8_1_layout.cuh, instead of row-major 36-byte Q8_1 blocks
//   WITH_SUMS      store each run's sum beside its scale, as f16x2
//   STORED_FORMAT  the format of X; defined only if X is quantized
//   X_TYPE         otherwise its float type
//   X_ALIGNED      whether float X can be loaded eight elements at a time
#include "../common/float_io.cuh"
#include "../common/pdl.cuh"
#include "q8_1_layout.cuh"
#ifdef STORED_FORMAT
#include "../weights/packed_blocks.cuh"
#endif

struct QuantizeParams {
    const void *x;
    void *packed;
    int64_t x_stride; // between rows, in elements
    uint32_t total_m; // over all matrices
    uint32_t m, k, padded_k;
    uint32_t log2_threads_per_row; // within one block of 256 threads
    uint32_t blocks_along_k;
};

// One thread's eight codes, with the scale and the sum of their run.
struct QuantizedOctet {
    uint2 codes;
    float scale, sum;
};

#ifdef STORED_FORMAT
NQ_INLINE QuantizedOctet quantize_octet(const QuantizeParams &params, size_t row, uint32_t column) {
    QuantizedOctet octet = {};
    if (column >= params.k) return octet;
    const uint8_t *block = get_block((const uint8_t *)params.x, row * params.k + column);
    const uint64_t codes = get_8_codes(block, column % STORED.block_size / 8);
    octet.codes = {uint32_t(codes), uint32_t(codes >> 32)};
    octet.scale = STORED.scale_type == NQ_SCALE_F32 ? nq_get_f32(block + STORED.scale_offset)
                                                    : vf_set_f16(nq_get_u16(block + STORED.scale_offset));
    return octet;
}
#else
NQ_INLINE QuantizedOctet quantize_octet(const QuantizeParams &params, size_t row, uint32_t column) {
    const int64_t first_index = row * params.x_stride + column;
    Vector<float, 8> values = {};
    if (X_ALIGNED && column < params.k) load_floats<8>(params.x, X_TYPE, first_index, values.data);
    if (!X_ALIGNED)
        UNROLLED_FOR(i, 8)
            if (column + i < params.k) values.data[i] = load_float(params.x, X_TYPE, first_index + i);

    int absmax_bits = 0;
    float sum = 0;
    UNROLLED_FOR(i, 8) absmax_bits = max(absmax_bits, vf_abs_bits(values.data[i])), sum += values.data[i];
    UNROLLED_FOR(step, 2) {
        absmax_bits = max(absmax_bits, __shfl_xor_sync(FULL_WARP_MASK, absmax_bits, 1 << step));
        sum += __shfl_xor_sync(FULL_WARP_MASK, sum, 1 << step);
    }
    // A tiny scale is multiplied by 2^64 first, so that its inverse is finite and the residuals below are exact.
    const float scale = vf_from_bits(absmax_bits) / 127, prescale = scale < 0x1p-64f ? 0x1p64f : 1;
    const float divisor = scale * prescale, inverse = scale ? 1 / divisor : 0;
    uint32_t codes[8];
    UNROLLED_FOR(i, 8) {
        // One Newton step gives the correctly rounded quotient, in fewer instructions than a division.
        const float value = values.data[i] * prescale, estimate = value * inverse;
        const float quotient = fmaf(fmaf(-estimate, divisor, value), inverse, estimate);
        // Adding 2^22 + 0.5 with rounding toward zero rounds the magnitude half up, and leaves it in bits 1 and above.
        const float magnitude = __fadd_rz(fminf(fabsf(quotient), 127), 0x1p22f + 0.5f);
        const int code = vf_to_bits(magnitude) >> 1;
        codes[i] = value < 0 ? -code : code;
    }
    auto pack_low_bytes = [](const uint32_t *c) {
        return __byte_perm(__byte_perm(c[0], c[1], 0x40), __byte_perm(c[2], c[3], 0x40), 0x5410);
    };
    return {{pack_low_bytes(codes), pack_low_bytes(codes + 4)}, scale, sum};
}
#endif

extern "C" __global__ void __launch_bounds__(256) quantize_q8_1(const QuantizeParams params) {
    wait_for_previous_kernel();
    launch_dependent_kernels();
    const uint32_t flat_row = (blockIdx.x / params.blocks_along_k << (8 - params.log2_threads_per_row)) +
                              (threadIdx.x >> params.log2_threads_per_row);
    const uint32_t column = 8 * ((blockIdx.x % params.blocks_along_k << params.log2_threads_per_row) +
                                 (threadIdx.x & ((1 << params.log2_threads_per_row) - 1)));
    const QuantizedOctet octet = quantize_octet(params, min(flat_row, params.total_m - 1), column);
    if (flat_row >= params.total_m || column >= params.padded_k) return;

    const uint32_t scales =
        WITH_SUMS || !MMQ_LAYOUT ? pack_f16x2(octet.scale, WITH_SUMS ? octet.sum : 0) : vf_to_bits(octet.scale);
    if (MMQ_LAYOUT) {
        const uint32_t matrix = params.m == params.total_m ? 0 : flat_row / params.m,
                       row = flat_row - matrix * params.m;
        MmqBlock &block =
            ((MmqBlock *)
                 params.packed)[(size_t(matrix) * (params.padded_k / TILE_K) + column / TILE_K) * params.m + row];
        *(uint2 *)(block.codes + column % TILE_K / 4) = octet.codes;
        if (column % 32 == 0) block.scales[column % TILE_K / 32] = scales;
    } else {
        uint32_t *block = (uint32_t *)params.packed + (size_t(flat_row) * (params.padded_k / 32) + column / 32) * 9;
        block[1 + column % 32 / 4] = octet.codes.x, block[2 + column % 32 / 4] = octet.codes.y;
        if (column % 32 == 0) block[0] = scales;
    }
}
