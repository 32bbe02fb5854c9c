// The float16 mma.sync step and the register state that mma_f16.cu and mma_f16_fused.cu share.
#pragma once

#include "../weights/dequantize_f16.cuh"
#include "mainloop.cuh"

// c[16, 8] += A[16, 128] @ B[8, 128]^T, where A is a K tile of a row tile of W, and B the same K tile of 8 rows of X.
NQ_INLINE void multiply_f16_fragments(const AFragments &a_fragments, const uint32_t b_fragments[16], float c[4]) {
    UNROLLED_FOR(step, 8) {
        const uint32_t *a = a_fragments.registers[step], *b = b_fragments + 2 * step;
#if TARGET_ARCH >= 80
        asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
            "{%0, %1, %2, %3};"
            : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
            : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
#else
        UNROLLED_FOR(k, 2)
            asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
                : "r"(a[2 * k]), "r"(a[2 * k + 1]), "r"(b[k]));
#endif
    }
}

struct MmaF16Base {
    uint32_t sqrt_row_scales[ROW_TILES]; // f16x2, of this lane's two rows; see dequantize_f16.cuh
    uint32_t b_fragments[M_GROUPS][16];  // of the current K tile
    MmaAccumulators accumulators;

    __device__ MmaF16Base(const MatmulParams &params, const RowTile *row_tiles) {
        UNROLLED_FOR(r, ROW_TILES)
            sqrt_row_scales[r] = load_sqrt_row_scales(row_tiles[r], params.layout, get_lane_index() / 4);
    }

    template <typename Visit> __device__ void visit_sums(int row_tile, Visit visit) const {
        accumulators.visit_sums(row_tile, [&](int m, float even_sum, float odd_sum) {
            visit(m, even_sum * get_row_output_scale(sqrt_row_scales[row_tile], 0),
                  odd_sum * get_row_output_scale(sqrt_row_scales[row_tile], 1));
        });
    }
};
