// Y[M, N] = X[M, K] @ W[N, K]^T with int8 mma.sync, like ggml's MMQ. W is the A operand, and X the B operand.
//
// X comes from quantize_q8_1.cu, in the MMQ layout, and each warp stages its K tile in shared memory. Scales change
// with every sub-block of 16 or 32 weights, so one MMA covers exactly one sub-block, and its int32 result is scaled
// into float32 accumulators. That MMA needs the sub-block spread over four lanes, whereas one lane holds it, so the
// unpacked int8 weights pass through shared memory too.
//
// mainloop.cuh calls the methods below. A block computes a TILE_M x (16 * ROW_TILES) tile of Y, with split-K across its
// warps. W is quantized, and read in tiles of 16 rows by 128 columns (a row tile by a K tile), of which lane 4g + t
// holds a packed fragment: run t, 32 columns, of rows 2g and 2g + 1. params.cuh lists the shared macros.
#include "int8_base.cuh"

constexpr int K16_STEPS = SUB_BLOCK_WORDS / 4; // per sub-block

// c[16, 8] += A[16, 16 * K16_STEPS] @ B[8, 16 * K16_STEPS]^T
NQ_INLINE void multiply_int8_fragments(const uint32_t a[K16_STEPS][2], const uint32_t b[K16_STEPS], int c[4]) {
#if TARGET_ARCH < 80
    UNROLLED_FOR(k, K16_STEPS)
        UNROLLED_FOR(row, 2)
            asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
                : "+r"(c[2 * row]), "+r"(c[2 * row + 1])
                : "r"(a[k][row]), "r"(b[k]));
#else
    if constexpr (K16_STEPS == 1)
        asm("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
            : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
            : "r"(a[0][0]), "r"(a[0][1]), "r"(b[0]));
    else
        asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
            "{%0, %1, %2, %3};"
            : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
            : "r"(a[0][0]), "r"(a[0][1]), "r"(a[K16_STEPS - 1][0]), "r"(a[K16_STEPS - 1][1]), "r"(b[0]),
              "r"(b[K16_STEPS - 1]));
#endif
}

// Shared memory bandwidth is the bottleneck. With at most two warps there is enough shared memory to stage all row
// tiles at once, so that each B fragment is loaded once for all of them.
constexpr int STAGED_ROW_TILES = WARP_COUNT <= 2 ? ROW_TILES : 1;

struct Mmq : Int8Base {
    struct SharedStorage : Int8XTile {
        // [row tile][row of the pair][row pair][word], padded from 32 words so that rows start in different banks
        alignas(16) uint32_t levels[STAGED_ROW_TILES][2][8][36];
        // [row tile][row pair][sub-block]
        alignas(16) Vector<ScaleOffset, 2> scales[STAGED_ROW_TILES][8][SUB_BLOCKS_PER_TILE + SUB_BLOCKS_PER_RUN / 2];
    };
    MmaAccumulators accumulators;

    __device__ Mmq(const MatmulParams &params, const BlockTile &tile, const RowTile *) : Int8Base(params, tile) {}

    // Stages one row tile, and multiplies once STAGED_ROW_TILES of them are staged.
    __device__ void multiply_tile(int row_tile, const PackedFragment &fragment, SharedStorage &shared) {
        const int g = get_lane_index() / 4, t = get_lane_index() % 4, slot = row_tile % STAGED_ROW_TILES;
        if (!slot) __syncwarp();
        UNROLLED_FOR(row, 2) {
            Vector<uint32_t, 8> levels;
            UNROLLED_FOR(quad, 8) levels.data[quad] = unpack_int8_levels(fragment, row, quad);
            store_vector(shared.levels[slot][row][g] + 8 * t, levels);
        }
        UNROLLED_FOR(sub_block, SUB_BLOCKS_PER_RUN)
            store_vector(shared.scales[slot][g][t * SUB_BLOCKS_PER_RUN + sub_block].data,
                         Vector<ScaleOffset, 2>{get_scale_offset(fragment, 0, sub_block),
                                                get_scale_offset(fragment, 1, sub_block)});
        if (slot < STAGED_ROW_TILES - 1) return;
        __syncwarp();
        UNROLLED_FOR(sub_block, SUB_BLOCKS_PER_TILE) multiply_sub_block(row_tile - slot, sub_block, shared);
    }

    __device__ void multiply_sub_block(int first_row_tile, int sub_block, const SharedStorage &shared) {
        const int g = get_lane_index() / 4, t = get_lane_index() % 4;
        uint32_t a[K16_STEPS][2], b[M_GROUPS][K16_STEPS];
        float x_scales[M_GROUPS][2], x_sums[M_GROUPS][2];
        UNROLLED_FOR(group, M_GROUPS) {
            UNROLLED_FOR(step, K16_STEPS)
                b[group][step] = shared.blocks[8 * group + g].codes[4 * (sub_block * K16_STEPS + step) + t];
            UNROLLED_FOR(i, 2) {
                const int m = 8 * group + 2 * t + i;
                x_scales[group][i] = shared.get_scale(m, sub_block / SUB_BLOCKS_PER_RUN),
                x_sums[group][i] = shared.sums[m][sub_block];
            }
        }
        UNROLLED_FOR(slot, STAGED_ROW_TILES) {
            UNROLLED_FOR(step, K16_STEPS)
                UNROLLED_FOR(row, 2) a[step][row] = shared.levels[slot][row][g][4 * (sub_block * K16_STEPS + step) + t];
            const Vector<ScaleOffset, 2> scales = load_vector<2>(shared.scales[slot][g][sub_block].data);
            UNROLLED_FOR(group, M_GROUPS) {
                int dots[4] = {};
                multiply_int8_fragments(a, b[group], dots);
                UNROLLED_FOR(i, 4)
                    accumulate_sub_block(accumulators.data[first_row_tile + slot][group][i], dots[i],
                                         scales.data[i / 2], x_scales[group][i % 2], x_sums[group][i % 2]);
            }
        }
    }

    template <typename Visit> __device__ void visit_sums(int row_tile, Visit visit) const {
        accumulators.visit_sums(row_tile, visit);
    }
};

DEFINE_MATMUL_KERNEL(mmq, Mmq)
