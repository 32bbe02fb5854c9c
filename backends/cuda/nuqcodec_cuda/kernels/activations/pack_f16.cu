// Converts activations X[M, K] to scaled float16 in F16Layout, for mma_f16 and wgmma_f16. Each block takes one K split
// of one row. Supports PDL.
//
// Macros: those of pack_f16.cuh. `x_stride` is in elements.
#include "../common/pdl.cuh"
#include "pack_f16.cuh"

extern "C" __global__ void __launch_bounds__(1024)
    pack_f16(const void *x, char *packed, int64_t x_stride, int k, int m_per_matrix, F16Layout layout) {
    const int split = blockIdx.x % layout.k_split_count, flat_row = blockIdx.x / layout.k_split_count,
              matrix = flat_row / m_per_matrix, m = flat_row % m_per_matrix;
    wait_for_previous_kernel();
    launch_dependent_kernels();

    auto store_quad = [&](int k_tile, int first_pair, const PackedQuad &quad) {
        uint32_t *words = (uint32_t *)(packed + layout.get_tile_offset(matrix, k_tile, m & -8)) + m % 8 * 4;
        store_vector<4, uint32_t, true>(words + (first_pair + get_slice_run()) * 32, quad);
    };
    const float inverse_scale =
        pack_row<1, true>(x, flat_row * x_stride, k, split + threadIdx.x / 8 * layout.k_split_count,
                          blockDim.x / 8 * layout.k_split_count, blockDim.x / 32, store_quad);
    if (!threadIdx.x) *(float *)(packed + layout.get_inverse_scale_offset(matrix, split, m)) = inverse_scale;
}
