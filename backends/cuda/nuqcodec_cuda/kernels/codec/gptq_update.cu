// GPTQ: requantizes one column block (up to 256 columns) of W[N, K] in place, with its scales fixed.
//
// Step i rounds column column_order[i] to the nearest representable value, and adds a multiple of the rounding error to
// the compensation of every later step. Rows are independent, so each warp takes one. Lane l keeps the compensation of
// steps l, l + 32, ... in registers, and each step's error is broadcast with a shuffle. gptq.py propagates errors
// between column blocks with cuBLAS.
//
// Macros: FORMAT; ROWS_PER_BLOCK, which is also the number of warps.
#include "../common/float_io.cuh"
#include "nuqcodec/quantize/gptq.h"

constexpr int STEPS_PER_LANE = NQ_TILE / 32;

struct GptqParams {
    const void *weight_data;            // (N, K) original weights, of type `dtype`
    const float *compensation;          // (row_count, width), for the errors of the earlier column blocks
    float *errors;                      // output, (row_count, width) with row stride K: weight - quantized weight
    uint8_t *packed;                    // the whole encoded tensor
    const uint8_t *reencoded;           // null, or this column block's packed blocks with newly selected scales
    const uint64_t *first_invalid_tile; // all bits set, unless encoding `reencoded` failed
    const uint8_t *column_order;        // (width): the column of each step
    const float *error_coefficients;    // (width, NQ_TILE): [i][j] is the fraction of step i's error added at step j
    uint64_t first_weight;              // flat index in W of the column block's first element
    uint64_t columns, row_count;        // K, and the rows that are being requantized
    int first_row, row_step;            // this launch takes rows first_row, first_row + row_step, ...
    int width;
    nq_dtype dtype;
    float inverse_scale; // of the tensor's scale
};

extern "C" __global__ void __launch_bounds__(32 * ROWS_PER_BLOCK) gptq_update(const GptqParams params) {
    __shared__ nq_row_quantizers row_levels; // each row's scales and offsets, or NUQ tables
    __shared__ __align__(16) uint8_t codes[ROWS_PER_BLOCK][NQ_TILE];
    const int lane = get_lane_index(), warp = get_warp_index();
    auto get_row = [&](int local_row) {
        return params.first_row + (size_t(blockIdx.x) * ROWS_PER_BLOCK + local_row) * params.row_step;
    };
    auto get_row_start = [&](int local_row) { return params.first_weight + get_row(local_row) * params.columns; };
    const size_t row = get_row(warp);
    // Unpacking and packing a row are serial, so the first warp does them for all rows at once, one row per lane.
    const bool is_row_valid = row < params.row_count,
               is_packing_thread = threadIdx.x < ROWS_PER_BLOCK && get_row(threadIdx.x) < params.row_count;

    if (is_row_valid && params.reencoded && *params.first_invalid_tile == ~0ull) {
        const int byte_count = nq_get_packed_size(&FORMAT, params.width);
        uint8_t *blocks = params.packed + nq_get_packed_size(&FORMAT, get_row_start(warp));
        for (int i = lane; i < byte_count; i += 32) blocks[i] = params.reencoded[row * byte_count + i];
    }
    __syncthreads();
    if (is_packing_thread)
        nq_read_row_quantizer(&FORMAT, params.packed, get_row_start(threadIdx.x), params.width, threadIdx.x,
                              &row_levels);
    __syncthreads();

    float compensation[STEPS_PER_LANE] = {0}; // from within this column block
    UNROLLED_FOR(group, STEPS_PER_LANE) {
        const int step_count = is_row_valid ? min(params.width - 32 * group, 32) : 0;
        if (step_count <= 0) break;
        const int column = params.column_order[32 * group + min(lane, step_count - 1)];
        const float weight =
            load_float(params.weight_data, params.dtype, get_row_start(warp) + column) * params.inverse_scale;
        const float target = weight + params.compensation[row * params.width + column];
#pragma unroll 4
        for (int step = 0; step < step_count; step++) {
            // Every lane rounds its own column, but only the result of lane `step` is final and used.
            vi code;
            const float quantized =
                nq_quantize_column(&FORMAT, &row_levels, column, warp, target + compensation[group], &code);
            if (lane == step)
                codes[warp][column] = uint8_t(code), params.errors[row * params.columns + column] = weight - quantized;
            const float error = __shfl_sync(FULL_WARP_MASK, target - quantized, step);
            const float *coefficients = params.error_coefficients + (32 * group + step) * NQ_TILE + lane;
            UNROLLED_FOR(later_group, STEPS_PER_LANE)
                if (later_group >= group)
                    compensation[later_group] =
                        fmaf(__ldg(coefficients + 32 * later_group), error, compensation[later_group]);
        }
    }
    __syncthreads();
    if (is_packing_thread)
        nq_replace_codes(&FORMAT, codes[threadIdx.x], get_row_start(threadIdx.x), params.width, params.packed);
}
