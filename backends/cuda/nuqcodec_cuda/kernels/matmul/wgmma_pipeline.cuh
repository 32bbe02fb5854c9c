// The ring buffer through which wgmma_f16.cu reads X: STAGE_COUNT K tiles of TILE_M rows in dynamic shared memory, with
// a full and an empty mbarrier per stage. A block consumes one of its K tiles in each step.
//
// XPipeline has one definition for consecutive rows of X, and one that gathers the rows of an indexed matmul:
//
//   fill(warp)                     starts copying the first stages and the inverse scales
//   wait_for_stage()               waits until wgmma can read the current stage
//   get_descriptor()               returns the current stage's matrix descriptor
//   get_descriptor_offset(k_step)  returns what to add to it for one k16 step
//   refill(warp)                   starts copying into the previous stage, while the current one's wgmma runs
//   release_stage()                follows the completion of that wgmma, and advances to the next stage
//   wait_for_scales()              waits until `shared.inverse_scales` can be read
#pragma once

#include "../activations/f16_layout.cuh"
#include "params.cuh"
#include "sm90.cuh"

constexpr int STAGE_BYTES = TILE_M * F16_ROW_BYTES;
// An indexed matmul multiplies only a tile's first ACTIVE_M rows: the valid ones, rounded up to a multiple of this.
constexpr int ACTIVE_M_STEP = TILE_M <= 128 ? 16 : 32;

struct PipelineStorage {
    Mbarrier full_barriers[STAGE_COUNT], empty_barriers[STAGE_COUNT], scales_barrier;
    alignas(16) float inverse_scales[TILE_M];

    // The block must then synchronize.
    __device__ void init_barriers() {
        if (threadIdx.x) return;
        constexpr int PRODUCER_COUNT = INDEXED ? 32 * WARP_COUNT : 1;
        UNROLLED_FOR(stage, STAGE_COUNT)
            full_barriers[stage].init(PRODUCER_COUNT), empty_barriers[stage].init(WARP_COUNT);
        scales_barrier.init(PRODUCER_COUNT);
        if (!INDEXED) fence_async_proxy();
    }
};

// A stage, and the parity of its barriers' phase, which flips whenever the ring buffer wraps around.
struct RingPosition {
    uint32_t stage, parity;
};

struct PipelineBase {
    const MatmulParams &params;
    const BlockTile &tile;
    PipelineStorage &shared;
    const int split;
    int unfetched_count; // of the block's steps
    // The last stage starts empty: a wait for odd parity on a new barrier returns at once.
    RingPosition current = {0, 0}, previous = {STAGE_COUNT - 1, 1};

    __device__ static char *get_stage(uint32_t stage) { return dynamic_smem + stage * STAGE_BYTES; }
    __device__ void wait_for_stage() { shared.full_barriers[current.stage].wait_for_phase(current.parity); }
    __device__ void wait_for_scales() { shared.scales_barrier.wait_for_phase(0); }
    __device__ void release_stage() {
        if (elect_lane()) shared.empty_barriers[current.stage].arrive();
        previous = current;
        if (++current.stage == STAGE_COUNT) current = {0, current.parity ^ 1};
        __syncwarp();
    }
    template <typename Fetch> __device__ void fill_stages(Fetch fetch_to_shared) {
        NQ_NO_UNROLL
        for (uint32_t stage = 0; stage < STAGE_COUNT - 1 && unfetched_count; stage++, unfetched_count--)
            fetch_to_shared(stage);
    }
    // Refills the previous step's stage, not this step's: the other warps have usually released that one by now.
    template <typename Fetch> __device__ void refill_previous_stage(Fetch fetch_to_shared) {
        if (unfetched_count-- <= 0) return;
        shared.empty_barriers[previous.stage].wait_for_phase(previous.parity);
        fetch_to_shared(previous.stage);
    }
};

#if !INDEXED

// Warp 0 copies each stage with one cp.async.bulk, since F16Layout is already made of wgmma's core matrices.
struct XPipeline : PipelineBase {
    const F16Layout x_layout = {params.x_matrix_count, count_k_tiles(params.layout), params.padded_m, K_SPLIT_COUNT};
    const uint64_t first_descriptor = make_smem_descriptor(dynamic_smem, 128, 8 * F16_ROW_BYTES);
    int next_k_tile = split;

    __device__ void fetch_to_shared(uint32_t stage) {
        const int64_t offset = x_layout.get_tile_offset(tile.batch.x_matrix, next_k_tile, tile.first_m);
        if (elect_lane()) shared.full_barriers[stage].start_bulk_copy(get_stage(stage), params.x + offset, STAGE_BYTES);
        next_k_tile += K_SPLIT_COUNT;
    }
    template <int ACTIVE_M> __device__ void fill(int warp) {
        if (warp) return;
        fill_stages([&](uint32_t stage) { fetch_to_shared(stage); });
        const int64_t offset = x_layout.get_inverse_scale_offset(tile.batch.x_matrix, split, tile.first_m);
        if (elect_lane())
            shared.scales_barrier.start_bulk_copy(shared.inverse_scales, params.x + offset,
                                                  sizeof shared.inverse_scales);
        __syncwarp();
    }
    __device__ uint64_t get_descriptor() const { return first_descriptor + current.stage * (STAGE_BYTES >> 4); }
    __device__ static int get_descriptor_offset(int k_step) { return 256 * k_step >> 4; } // two core matrices per k16
    template <int ACTIVE_M> __device__ void refill(int warp) {
        if (!warp) refill_previous_stage([&](uint32_t stage) { fetch_to_shared(stage); });
    }
};

#else

// Every thread copies 16-byte chunks with cp.async. A stage has two halves, each with 128 bytes of every row, in
// wgmma's 128-byte swizzle. Eight threads can then copy a whole cache line without bank conflicts.
struct XPipeline : PipelineBase {
    static_assert(K_SPLIT_COUNT == 1, "an indexed matmul has no split-K");
    static constexpr int HALF_BYTES = STAGE_BYTES / 2, ROWS_PER_PASS = 32 * WARP_COUNT / 8;
    const F16RowLayout x_layout = {params.routing.x_row_count, count_k_tiles(params.layout)};
    const uint64_t first_descriptor = make_smem_descriptor(dynamic_smem, 16, 8 * 128) | SWIZZLE_128_BYTES;
    uint32_t offset_in_row = threadIdx.x % 8 * 16; // of this thread's next chunk, in bytes

    template <int ACTIVE_M> __device__ void fetch_to_shared(uint32_t stage) {
        constexpr int PASS_COUNT = (ACTIVE_M + ROWS_PER_PASS - 1) / ROWS_PER_PASS;
        const uint32_t first_m = threadIdx.x / 8, row_bytes = x_layout.get_tile_offset(1, 0);
        char *destination = get_stage(stage) + 128 * first_m + 16 * ((threadIdx.x ^ first_m) % 8);
        const char *source = params.x + offset_in_row;
        offset_in_row += F16_ROW_BYTES;
        offset_in_row = min(offset_in_row, offset_in_row - row_bytes); // wraps around, for the next N tile
        uint32_t x_rows[PASS_COUNT];
        UNROLLED_FOR(pass, PASS_COUNT) {
            const int m = first_m + pass * ROWS_PER_PASS;
            x_rows[pass] = get_x_row((pass + 1) * ROWS_PER_PASS <= TILE_M ? m : min(m, TILE_M - 1));
        }
        UNROLLED_FOR(pass, PASS_COUNT) {
            const bool is_always_valid = (pass + 1) * ROWS_PER_PASS <= ACTIVE_M - ACTIVE_M_STEP;
            const char *row = offset_pointer(source, x_rows[pass], row_bytes);
            if (is_always_valid || int(first_m) < tile.valid_m - pass * ROWS_PER_PASS)
                UNROLLED_FOR(half, 2)
                    start_async_copy<16>(destination + 128 * ROWS_PER_PASS * pass + HALF_BYTES * half,
                                         row + 128 * half);
        }
        shared.full_barriers[stage].arrive_after_async_copies();
    }
    template <int ACTIVE_M> __device__ void fill(int) {
        fill_stages([&](uint32_t stage) { fetch_to_shared<ACTIVE_M>(stage); });
        NQ_NO_UNROLL
        for (int m = threadIdx.x; m < tile.valid_m; m += 32 * WARP_COUNT)
            start_async_copy<4>(shared.inverse_scales + m, params.x + x_layout.get_inverse_scale_offset(get_x_row(m)));
        shared.scales_barrier.arrive_after_async_copies();
    }
    __device__ void wait_for_stage() {
        PipelineBase::wait_for_stage();
        fence_async_proxy();
    }
    __device__ uint64_t get_descriptor() const { return first_descriptor + current.stage * (STAGE_BYTES >> 4); }
    __device__ static int get_descriptor_offset(int k_step) { return (k_step / 4 * HALF_BYTES + k_step % 4 * 32) >> 4; }
    template <int ACTIVE_M> __device__ void refill(int) {
        refill_previous_stage([&](uint32_t stage) { fetch_to_shared<ACTIVE_M>(stage); });
    }
};

#endif
