// Dequantizes the selected rows of prepared weights W[N, K] (see layout.cuh) to a contiguous (row_count, K) array.
//
// A warp takes eight output rows and K_TILES_PER_WARP K tiles. Each lane dequantizes one run of 32 weights, and the
// warp transposes the tile through shared memory, so that its stores cover whole cache lines.
//
// Macros: those of layout.cuh; OUT_TYPE; K_TILES_PER_WARP. `out` is aligned to 16 bytes. A row index that is out of
// range yields NaN.
#include "../common/float_io.cuh"
#include "../common/row_selection.cuh"
#include "unpack.cuh"

constexpr int WARP_COUNT = 4, OUT_BYTES = OUT_TYPE == NQ_FLOAT32 ? 4 : 2;
constexpr int RUN_WORDS = 8 * OUT_BYTES;
constexpr int CHUNKS_PER_ROW = RUN_WORDS; // 16-byte chunks in one output row of a K tile

NQ_INLINE Vector<uint32_t, RUN_WORDS> dequantize_run(const PackedFragment &fragment, float tensor_scale,
                                                     bool is_row_valid) {
    auto get_weight = [&](int i) {
        return HAS_SFP_VALUES ? dequantize_weight(fragment, 0, i) * tensor_scale : dequantize_weight(fragment, 0, i);
    };
    Vector<uint32_t, RUN_WORDS> words;
    UNROLLED_FOR(i, RUN_WORDS)
        words.data[i] = OUT_BYTES == 4 ? vf_to_bits(get_weight(i))
                                       : pack_16bit_pair(OUT_TYPE, get_weight(2 * i), get_weight(2 * i + 1));
    if (__any_sync(FULL_WARP_MASK, !is_row_valid))
        UNROLLED_FOR(i, RUN_WORDS) words.data[i] |= is_row_valid ? 0 : 0x7FFF7FFF; // NaN in every output type
    return words;
}

extern "C" __global__ void __launch_bounds__(32 * WARP_COUNT)
    dequantize(const char *prepared, char *out, uint64_t row_count, const WeightLayout layout,
               const RowSelection selection, float tensor_scale) {
    __shared__ __align__(16) uint32_t staging[WARP_COUNT][8][4][RUN_WORDS + 4]; // [warp][row][run][padded words]
    const int warp = get_warp_index(), lane = get_lane_index(), k_tile_count = count_k_tiles(layout);
    const uint32_t blocks_along_k =
        uint32_t(k_tile_count + WARP_COUNT * K_TILES_PER_WARP - 1) / (WARP_COUNT * K_TILES_PER_WARP);
    const uint64_t first_row = uint64_t(blockIdx.x / blocks_along_k) * 8;
    const int first_k_tile = (blockIdx.x % blocks_along_k * WARP_COUNT + warp) * K_TILES_PER_WARP;

    const int64_t selected_row = selection.get_source_item(min(first_row + lane / 4, row_count - 1));
    const uint32_t flat_row = max(selected_row, 0ll), row = flat_row % layout.n;
    const RowTile row_tile = get_row_tile(prepared, layout, flat_row / layout.n, row / ROW_TILE_N);
    PackedFragment fragments[K_TILES_PER_WARP];
    UNROLLED_FOR(t, K_TILES_PER_WARP)
        fragments[t] = load_fragment(
            row_tile, layout,
            get_fragment_coord(layout, min(first_k_tile + t, k_tile_count - 1), row % ROW_TILE_N / 2 * 4 + lane % 4));

    const int chunk = lane % CHUNKS_PER_ROW, lane_row = lane / CHUNKS_PER_ROW,
              valid_rows = min(row_count - first_row, 8ull);
    char *destination = out + (first_row + lane_row) * layout.k * OUT_BYTES + 16 * chunk;
    UNROLLED_FOR(t, K_TILES_PER_WARP) {
        if (row % 2) move_odd_row_first(fragments[t]);
        __syncwarp();
        store_vector(staging[warp][lane / 4][lane % 4], dequantize_run(fragments[t], tensor_scale, selected_row >= 0));
        __syncwarp();
        const int column = TILE_K * (first_k_tile + t);
        if (column + chunk * 16 / OUT_BYTES >= layout.k) continue;
        UNROLLED_FOR(step, CHUNKS_PER_ROW / 4) {
            const int row_offset = step * 32 / CHUNKS_PER_ROW;
            const auto words =
                load_vector<4>(staging[warp][lane_row + row_offset][4 * chunk / RUN_WORDS] + 4 * chunk % RUN_WORDS);
            if (lane_row + row_offset < valid_rows)
                store_vector<4, uint32_t, true>(
                    (uint32_t *)(destination + uint32_t(row_offset * layout.k + column) * OUT_BYTES), words);
        }
    }
}
