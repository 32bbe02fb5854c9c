// Groups the rows of an indexed matmul by expert. Row r of Y, which is one token's slot among its top_k, is
//
//   Y[r] = X[r / rows_per_x_row] @ W[indices[r]]^T + bias[indices[r]]
//
// An M-tile is a set of up to TILE_M rows of Y that have the same expert. The host cannot read the indices, so it
// launches blocks for the largest possible number of M-tiles, and those whose tile is empty exit. For very few rows,
// TILE_M is 1 and grouping is skipped: tile r is row r.
//
// Macros: TILE_M; INDEX_TYPE, the integer type of the indices.
#pragma once

#include "../common/pdl.cuh"

struct TileHeader {
    uint32_t expert;
    int row_count;
};

// Divides integers below 2^31 by a multiplication, since a division has a latency of over 100 cycles.
struct Divisor {
    uint32_t value, multiplier, shift;

    __device__ uint32_t divide(uint32_t dividend) const { return uint64_t(dividend) * multiplier >> shift; }
};

// matmul/indexed_plan.py packs this struct.
struct Routing {
    const INDEX_TYPE *indices; // (row_count)
    TileHeader *tile_headers;  // (m_tile_count), and then the rows as (m_tile_count, TILE_M); group_rows writes both
    uint32_t expert_count, row_count, x_row_count, m_tile_count;
    Divisor rows_per_x_row;
    Divisor m_tiles_per_band, blocks_per_m_tile; // see get_block_tile in params.cuh
    uint32_t prefetch_block_count;               // the blocks that call prefetch_weights in params.cuh

    // Every index that is out of range maps to `expert_count`.
    __device__ uint32_t get_expert(INDEX_TYPE index) const {
        return uint64_t(index) < expert_count ? uint32_t(index) : expert_count;
    }
    __device__ uint32_t *get_grouped_rows() const { return (uint32_t *)(tile_headers + m_tile_count); }
};

// Calls visit(row, expert) for rows [start, end), across the block. Loads are batched, since this is latency-bound.
template <typename Visit> NQ_INLINE void visit_rows(const Routing &routing, uint32_t start, uint32_t end, Visit visit) {
    constexpr int BATCH_SIZE = 16;
    NQ_NO_UNROLL
    for (uint32_t first_row = start + threadIdx.x; first_row < end; first_row += BATCH_SIZE * blockDim.x) {
        INDEX_TYPE indices[BATCH_SIZE];
        UNROLLED_FOR(i, BATCH_SIZE) indices[i] = routing.indices[min(first_row + i * blockDim.x, end - 1)];
        uint32_t experts[BATCH_SIZE];
        UNROLLED_FOR(i, BATCH_SIZE) {
            experts[i] = routing.get_expert(indices[i]);
            asm volatile("" : "+r"(experts[i])); // prevents the compiler from moving each load to its use
        }
        UNROLLED_FOR(i, BATCH_SIZE)
            if (first_row + i * blockDim.x < end) visit(first_row + i * blockDim.x, experts[i]);
    }
}

struct ExpertCounters {
    uint32_t earlier_rows, other_rows; // of one expert: those before the block's range, and the rest
};

// A counting sort of rows [start, end) into M-tiles, with `expert_count + 1` counters in shared memory. Several blocks
// take a range each, because scattered stores are slow from one multiprocessor. To need no communication, each counts
// all rows. The order of an expert's rows varies between runs, but no result depends on a row's position in its tile.
NQ_INLINE void group_rows(const Routing &routing, uint32_t start, uint32_t end, ExpertCounters *counters) {
    const bool writes_headers = !start;
    for (uint32_t expert = threadIdx.x; expert <= routing.expert_count; expert += blockDim.x) counters[expert] = {};
    for (uint32_t tile = threadIdx.x; writes_headers && tile < routing.m_tile_count; tile += blockDim.x)
        routing.tile_headers[tile] = {};
    __syncthreads();
    visit_rows(routing, 0, routing.row_count, [&](uint32_t row, uint32_t expert) {
        atomicAdd(row < start ? &counters[expert].earlier_rows : &counters[expert].other_rows, 1);
    });
    __syncthreads();

    // The first warp assigns tiles by a prefix sum. `earlier_rows` becomes the position of the expert's next row.
    uint32_t assigned_tile_count = 0;
    for (uint32_t first_expert = 0; threadIdx.x < 32 && first_expert <= routing.expert_count; first_expert += 32) {
        const uint32_t expert = first_expert + threadIdx.x;
        const ExpertCounters counts = expert <= routing.expert_count ? counters[expert] : ExpertCounters{};
        const uint32_t row_count = counts.earlier_rows + counts.other_rows,
                       tile_count = (row_count + TILE_M - 1) / TILE_M;
        uint32_t end_tile = tile_count;
        UNROLLED_FOR(step, 5) {
            const uint32_t preceding = __shfl_up_sync(FULL_WARP_MASK, end_tile, 1 << step);
            if (threadIdx.x >= 1 << step) end_tile += preceding;
        }
        const uint32_t first_tile = assigned_tile_count + end_tile - tile_count;
        assigned_tile_count += __shfl_sync(FULL_WARP_MASK, end_tile, 31);
        if (row_count) counters[expert].earlier_rows += first_tile * TILE_M;
        NQ_NO_UNROLL
        for (uint32_t i = 0; writes_headers && i < tile_count; i++)
            routing.tile_headers[first_tile + i] = {expert, min(int(row_count - i * TILE_M), TILE_M)};
    }
    __syncthreads();
    visit_rows(routing, start, end, [&](uint32_t row, uint32_t expert) {
        routing.get_grouped_rows()[atomicAdd(&counters[expert].earlier_rows, 1)] = row;
    });
}

// The rows of one M-tile. Beyond the valid ones, `x_rows` are 0, so that they can be loaded without a bounds check.
struct TileRows {
    alignas(16) uint32_t out_rows[TILE_M], x_rows[TILE_M];
};

// Waits for group_rows, reads a tile that it wrote into `rows`, in shared memory, and synchronizes the block.
NQ_INLINE TileHeader load_grouped_tile(const Routing &routing, uint32_t m_tile, TileRows &rows) {
    wait_for_previous_kernel();
    const TileHeader header = routing.tile_headers[m_tile];
    for (int m = threadIdx.x; m < TILE_M; m += blockDim.x) {
        const uint32_t row = rows.out_rows[m] = routing.get_grouped_rows()[m_tile * TILE_M + m];
        rows.x_rows[m] = m < header.row_count ? routing.rows_per_x_row.divide(row) : 0;
    }
    __syncthreads();
    return {uint32_t(mark_warp_uniform(header.expert)), mark_warp_uniform(header.row_count)};
}
