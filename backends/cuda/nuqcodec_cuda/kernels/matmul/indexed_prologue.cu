// Prepares an indexed matmul in one launch. The first blocks group the rows of Y by expert (see routing.cuh), while the
// others convert X to scaled float16 in F16RowLayout. Each row of X is converted once, however many experts read it.
// For a matmul kernel that reads floats, the grid has only the first blocks. Supports PDL.
//
// Macros: those of routing.cuh and pack_f16.cuh; FOR_WGMMA, which selects the order within a K tile.
// `x_stride` is in elements. `warps_per_row` divides the warps of a block.
#include "../activations/pack_f16.cuh"
#include "../common/pdl.cuh"
#include "routing.cuh"

extern "C" __global__ void __launch_bounds__(1024)
    indexed_prologue(const void *x, char *packed, int64_t x_stride, int k, uint16_t warps_per_row,
                     uint16_t grouping_block_count, Routing routing) {
    extern __shared__ ExpertCounters expert_counters[];
    wait_for_previous_kernel();
    launch_dependent_kernels();
    if (blockIdx.x < grouping_block_count) {
        const uint32_t rows_per_block = (routing.row_count - 1) / grouping_block_count + 1,
                       start = blockIdx.x * rows_per_block;
        return group_rows(routing, start, min(start + rows_per_block, routing.row_count), expert_counters);
    }

    const F16RowLayout layout = {routing.x_row_count, (k + TILE_K - 1) / TILE_K};
    const uint32_t threads_per_row = 32 * warps_per_row, thread_in_row = threadIdx.x % threads_per_row;
    const uint32_t row =
        (blockIdx.x - grouping_block_count) * (blockDim.x / threads_per_row) + threadIdx.x / threads_per_row;
    auto store_quad = [&](int k_tile, int first_pair, const PackedQuad &quad) {
        uint32_t *words = (uint32_t *)(packed + layout.get_tile_offset(row, k_tile));
        store_vector<4, uint32_t, true>(words + 4 * (first_pair + get_slice_run()), quad);
    };
    const bool is_in_bounds = row < routing.x_row_count;
    const float inverse_scale = pack_row<2, FOR_WGMMA>(x, row * x_stride, is_in_bounds ? k : 0, thread_in_row / 8,
                                                       threads_per_row / 8, warps_per_row, store_quad);
    if (is_in_bounds && !thread_in_row) *(float *)(packed + layout.get_inverse_scale_offset(row)) = inverse_scale;
}
