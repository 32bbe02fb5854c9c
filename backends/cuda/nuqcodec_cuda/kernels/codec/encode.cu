// Quantizes a contiguous array of weights to packed blocks, with the same source and the same bytes as the CPU encoder.
//
// A lane group of eight threads acts as the eight SIMD lanes of the codec's SIMD layer (nuqcodec/simd/cuda.h), and
// encodes one tile (NQ_TILE = 256 consecutive weights) at a time, in a grid-stride loop.
//
// Macros: FORMAT; EFFORT; HAS_IMPORTANCE; THREADS, per block; WORKSPACE_BYTES, of global memory per lane group for NUQ.
#define NQ_LANES 8
#define NQ_MAX_BATCHES (FORMAT.sub_block_size == 16 ? 2 : 1)

#include "../common/float_io.cuh"
#include "nuqcodec/quantize/encode.h"

constexpr nq_format F = FORMAT;
constexpr int LANE_GROUP_COUNT = THREADS / NQ_LANES, TILE_BYTES = NQ_TILE / F.block_size * F.block_bytes;
static_assert(TILE_BYTES % 2 == 0, "a tile is stored in 16-bit elements");
static_assert(sizeof(nq_nuq_workspace) <= WORKSPACE_BYTES, "_NUQ_WORKSPACE_BYTES in encoding.py is too small");

struct EncodeParams {
    const void *weight_data; // (count) of type `dtype`, aligned to 16 bytes
    const float *importance; // (count / matrix_size, columns)
    uint8_t *packed;
    char *workspaces;             // NUQ only: WORKSPACE_BYTES per lane group
    uint64_t *first_invalid_tile; // atomically lowered to the index of each tile that the format cannot represent
    uint64_t count, columns;
    uint64_t matrix_size; // consecutive weights that share a row of `importance`
    nq_dtype dtype;
    float inverse_scale; // of the tensor's scale
};

extern "C" __global__ void __launch_bounds__(THREADS, 4) encode(const EncodeParams params) {
    const int lane_group = threadIdx.x / NQ_LANES;
    const size_t first_tile = size_t(blockIdx.x) * LANE_GROUP_COUNT + lane_group;
    nq_nuq_workspace *workspace = (nq_nuq_workspace *)(params.workspaces + first_tile * WORKSPACE_BYTES);
    __builtin_assume(__isGlobal(workspace));
    float *weights = workspace->group.x, *importance = HAS_IMPORTANCE ? workspace->group.w : nullptr;
    if constexpr (F.code_kind != NQ_CODE_CENTROID) { // NUQ is faster with more L1 and no shared memory
        __shared__ __align__(16) float tiles[LANE_GROUP_COUNT][1 + HAS_IMPORTANCE][NQ_TILE];
        weights = tiles[lane_group][0], importance = HAS_IMPORTANCE ? tiles[lane_group][HAS_IMPORTANCE] : nullptr;
    }

    for (size_t tile = first_tile; tile * NQ_TILE < params.count; tile += size_t(gridDim.x) * LANE_GROUP_COUNT) {
        const size_t start = tile * NQ_TILE;
        const int count = min(params.count - start, uint64_t(NQ_TILE));
        if (count == NQ_TILE) {
            NQ_SYNCHRONIZED
            UNROLLED_FOR(step, NQ_TILE / NQ_LANES / 4) {
                const int i = 4 * (step * NQ_LANES + nq_get_lane_index());
                Vector<float, 4> values;
                load_floats<4>(params.weight_data, params.dtype, start + i, values.data);
                store_vector(weights + i, values);
            }
        } else {
            NQ_FOR_LANE_STRIDED(i, NQ_TILE)
                weights[i] = i < count ? load_float(params.weight_data, params.dtype, start + i) : 0;
        }
        if (HAS_IMPORTANCE) {
            const size_t column = start % params.columns;
            const float *row_importance = params.importance + start / params.matrix_size * params.columns + column;
            if (column + NQ_TILE <= params.columns) {
                NQ_FOR_LANE_STRIDED(i, NQ_TILE) importance[i] = row_importance[i];
            } else {
                NQ_FOR_LANE_STRIDED(i, NQ_TILE) {
                    const size_t index = start + i;
                    importance[i] =
                        i < count
                            ? params.importance[index / params.matrix_size * params.columns + index % params.columns]
                            : 0;
                }
            }
        }

        alignas(8) uint8_t encoded[TILE_BYTES];
        if (nq_encode_tile(&FORMAT, weights, importance, count, EFFORT, params.inverse_scale, workspace, encoded) < 0) {
            atomicMin(params.first_invalid_tile, tile);
            return;
        }
        uint8_t *destination = params.packed + tile * TILE_BYTES;
        if (count == NQ_TILE) {
            UNROLLED_FOR(i, TILE_BYTES / 2)
                if (i % NQ_LANES == nq_get_lane_index()) ((uint16_t *)destination)[i] = nq_get_u16(encoded + 2 * i);
        } else {
            const int byte_count = nq_get_packed_size(&FORMAT, count);
            UNROLLED_FOR(i, TILE_BYTES)
                if (i < byte_count && !nq_get_lane_index()) destination[i] = encoded[i];
        }
    }
}
