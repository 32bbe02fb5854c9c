// The prepared layout of a weight matrix W[N, K], which prepare.cu writes and the matmul kernels read.
//
//   row tile         16 rows, stored contiguously as its K tiles, then its headers, then its sqrt_row_scales
//   K tile           16 rows by 128 columns: 32 packed fragments, which a warp loads in whole cache lines; the last K
//                    tile may be narrower
//   run              32 consecutive weights of one row
//   packed fragment  the codes and scales of the same run of two adjacent rows: what one lane holds of a K tile
//   header           what 256 weights of a row share: a K-quant's d and dmin, or NUQ's table as float16
//   sqrt_row_scale   per row, the float16 power of two whose square brings the row's scales near float16's maximum;
//                    see dequantize_f16.cuh
//
// Lane 4g + t holds run t of rows 2g and 2g + 1, which act as rows g and g + 8 of the MMA's A operand. A dot product
// does not depend on the order of K, so the activations are permuted to match, and no weight moves between lanes.
//
// Macros: FORMAT; FULL_K_TILES, whether K is a multiple of TILE_K; HOST_FRAGMENT_WORDS and HOST_HEADER_BYTES, the
// sizes in layout.py, which are checked here.
#pragma once

#include "byte_ops.cuh"

constexpr int ROW_TILE_N = 16; // rows of W per row tile

constexpr nq_format F = FORMAT;
constexpr int CODE_BITS = F.codes.low.bits + F.codes.high.bits; // also the words of codes in one run
constexpr bool HAS_CODEBOOK = F.code_kind == NQ_CODE_CODEBOOK, HAS_CENTROIDS = F.code_kind == NQ_CODE_CENTROID;
constexpr bool HAS_SFP_VALUES = F.code_kind == NQ_CODE_SFP || HAS_CENTROIDS;
constexpr bool HAS_SCALES = F.scale_type != NQ_SCALE_NONE, HAS_F32_SCALE = F.scale_type == NQ_SCALE_F32;
constexpr bool HAS_MIN = F.has_min;
constexpr bool HAS_SUB_SCALES = F.sub_block_scales.low.bits != 0; // integer sub-block scales, as in the K-quants
constexpr int SUB_BLOCKS_PER_RUN = F.sub_block_size == 16 ? 2 : 1;

static_assert(F.block_size == NQ_RUN || F.block_size == NQ_TILE, "a block must be one run or two K tiles");
static_assert(!HAS_SCALES || HAS_F32_SCALE || F.scale_type == NQ_SCALE_F16, "scales must be float16 or float32");
static_assert(!HAS_F32_SCALE || !(HAS_MIN || HAS_SUB_SCALES), "a float32 scale must be the block's only scale");
static_assert(HAS_SUB_SCALES ? F.block_size == NQ_TILE && F.sub_block_size * SUB_BLOCKS_PER_RUN == NQ_RUN
                             : F.sub_block_size == F.block_size,
              "sub-blocks must be 16 or 32 weights of a 256-weight block");
static_assert((F.sub_block_scales.low.bits + F.sub_block_scales.high.bits) * SUB_BLOCKS_PER_RUN * (1 + HAS_MIN) <= 16,
              "the sub-block scales and minimums of a run must fit in two bytes");

// With sub-block scales, one word holds two bytes for each row, interleaved: scale then minimum, or one byte for each
// sub-block of the run. Without, one word holds both rows' float16 scales, or each row has a word.
constexpr int SCALE_WORDS = !HAS_SCALES ? 0 : HAS_F32_SCALE || (HAS_MIN && !HAS_SUB_SCALES) ? 2 : 1;
constexpr int FRAGMENT_WORDS = 2 * CODE_BITS + SCALE_WORDS;
constexpr int HEADER_BYTES = HAS_CENTROIDS ? 20 : !HAS_SUB_SCALES ? 0 : HAS_MIN ? 4 : 2; // per row
static_assert(FRAGMENT_WORDS == HOST_FRAGMENT_WORDS && HEADER_BYTES == HOST_HEADER_BYTES,
              "the sizes in layout.py differ from those in layout.cuh");

// Codes and sub-block scales are unsigned in this layout, with these zero points.
constexpr int CODE_ZERO = CODE_BITS == 8 || HAS_CODEBOOK ? 128 : F.codes.zero_point;
constexpr int SUB_SCALE_ZERO = F.sub_block_scales.low.bits == 8 ? 128 : F.sub_block_scales.zero_point;

// Weights p and p + 16 of a run form pair p. Codes that are read as bytes or are table indices are stored pair after
// pair. The others fill the low and the high 16 bits of their words in parallel, so that one mask extracts a pair.
constexpr bool HAS_SEQUENTIAL_PAIRS = CODE_BITS == 8 || HAS_CODEBOOK || HAS_CENTROIDS;

// The host passes this as WeightLayout.kernel_fields, from layout.py.
struct WeightLayout {
    uint32_t row_tile_bytes;
    uint32_t headers_offset, sqrt_row_scales_offset; // in bytes, within a row tile
    int n, k, row_tile_count;                        // of one matrix
    int headers_per_row;
};

NQ_INLINE int count_runs(const WeightLayout &layout) { return (layout.k + 31u) / 32; }
NQ_INLINE int count_k_tiles(const WeightLayout &layout) { return (layout.k + (TILE_K - 1u)) / TILE_K; }

constexpr int HEADER_WORDS = HEADER_BYTES / 2; // of two rows

// A packed fragment in registers, followed by the headers of its two rows. `row` is 0 or 1.
struct PackedFragment {
    uint32_t words[FRAGMENT_WORDS + HEADER_WORDS];

    // For NUQ, each row has four words with the top seven bits of 16 float16 values, one per byte, and then a word
    // with the next two bits of value 4i + j at bit 8j + 2i.
    __device__ const uint32_t *get_header() const { return words + FRAGMENT_WORDS; }
    __device__ const uint32_t *get_codes(int row) const { return words + row * CODE_BITS; }
    __device__ uint32_t get_scale_word(int row) const { return words[2 * CODE_BITS + (SCALE_WORDS - 1) * row]; }
};

// The position of a packed fragment in its row tile.
struct FragmentCoord {
    int k_tile;
    int run_index;    // within the row
    int runs_in_tile; // 4, except in a narrower last K tile
    int index_in_tile;
    int row_pair;
};
// Lanes beyond K repeat the last run.
NQ_INLINE FragmentCoord get_fragment_coord(const WeightLayout &layout, int k_tile, int lane) {
    const int runs_in_tile = FULL_K_TILES ? 4 : min(4, count_runs(layout) - 4 * k_tile),
              t = min(lane % 4, runs_in_tile - 1);
    return {k_tile, 4 * k_tile + t, runs_in_tile, FULL_K_TILES ? lane : lane / 4 * runs_in_tile + t, lane / 4};
}

constexpr int K_TILE_BYTES = 128 * FRAGMENT_WORDS;

// A fragment is stored as chunks of four words, then two, then one. The same chunk of all lanes is contiguous, so that
// accesses coalesce. Calls visit(a Vector of the chunk's size, index of its first word, its address) for each chunk.
template <int FIRST_WORD = 0, typename Visit>
NQ_INLINE void visit_fragment_chunks(const char *row_tile, const FragmentCoord &coord, Visit visit) {
    constexpr int WORDS_LEFT = FRAGMENT_WORDS - FIRST_WORD, COUNT = WORDS_LEFT >= 4 ? 4 : WORDS_LEFT >= 2 ? 2 : 1;
    const uint32_t lane_offset = coord.k_tile * K_TILE_BYTES + 4 * COUNT * coord.index_in_tile;
    visit(Vector<uint32_t, COUNT>{}, FIRST_WORD,
          row_tile + lane_offset + uint32_t(32 * FIRST_WORD * coord.runs_in_tile));
    if constexpr (WORDS_LEFT > COUNT) visit_fragment_chunks<FIRST_WORD + COUNT>(row_tile, coord, visit);
}

// NUQ's groups of 256 weights cross rows. Returns how many runs of its first group precede a row, which is counted
// over all matrices of the batch.
NQ_INLINE int get_group_phase(const WeightLayout &layout, uint32_t flat_row) {
    return HAS_CENTROIDS ? flat_row * count_runs(layout) % 8 : 0;
}

// Returns the index of a run's header within its row tile, which starts at flat row `first_row`.
NQ_INLINE int get_header_index(const WeightLayout &layout, uint32_t first_row, int row, int run_index) {
    return (get_group_phase(layout, first_row + row) + run_index) / 8u * ROW_TILE_N + row;
}
// The fifth words of NUQ's headers follow the first 16 bytes of all headers in the row tile.
NQ_INLINE uint32_t get_nuq_low_bits_offset(const WeightLayout &layout) {
    return layout.headers_offset + 256 * layout.headers_per_row;
}

struct RowTile {
    const char *data;
    uint32_t first_row; // counted over all matrices of the batch
};
NQ_INLINE RowTile get_row_tile(const char *prepared, const WeightLayout &layout, int64_t matrix, int index) {
    const char *data = prepared + (matrix * layout.row_tile_count + index) * layout.row_tile_bytes;
    asm("" : "+l"(data)); // prevents the compiler from recomputing the address for every load
    return {data, uint32_t(matrix * layout.n) + ROW_TILE_N * index};
}

// Weights are read once, so they bypass L1, which is left to the activations.
template <int WORD_COUNT> NQ_INLINE void load_non_temporal(const char *source, uint32_t *words) {
#if TARGET_ARCH >= 70
#define LD_NON_TEMPORAL "ld.global.nc.L1::no_allocate"
#else
#define LD_NON_TEMPORAL "ld.global.nc"
#endif
    if constexpr (WORD_COUNT == 4)
        asm volatile(LD_NON_TEMPORAL ".v4.u32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                     : "l"(source));
    else if constexpr (WORD_COUNT == 2)
        asm volatile(LD_NON_TEMPORAL ".v2.u32 {%0, %1}, [%2];" : "=r"(words[0]), "=r"(words[1]) : "l"(source));
    else asm volatile(LD_NON_TEMPORAL ".u32 %0, [%1];" : "=r"(words[0]) : "l"(source));
}

NQ_INLINE PackedFragment load_fragment(const RowTile &row_tile, const WeightLayout &layout,
                                       const FragmentCoord &coord) {
    PackedFragment fragment;
    visit_fragment_chunks(row_tile.data, coord, [&](auto chunk, int first_word, const char *address) {
        load_non_temporal<sizeof chunk / 4>(address, fragment.words + first_word);
    });
    uint32_t *header = fragment.words + FRAGMENT_WORDS;
    if constexpr (HAS_CENTROIDS) {
        UNROLLED_FOR(row, 2) {
            const uint32_t index =
                get_header_index(layout, row_tile.first_row, 2 * coord.row_pair + row, coord.run_index);
            load_non_temporal<4>(row_tile.data + (layout.headers_offset + 16 * index), header + 5 * row);
            load_non_temporal<1>(row_tile.data + (get_nuq_low_bits_offset(layout) + 4 * index), header + 5 * row + 4);
        }
    } else if constexpr (HAS_SUB_SCALES) {
        const uint32_t index = coord.k_tile / 2u * ROW_TILE_N + 2 * coord.row_pair;
        load_non_temporal<HEADER_WORDS>(row_tile.data + (layout.headers_offset + index * HEADER_BYTES), header);
    }
    return fragment;
}

// Starts loading one cache line of a row tile's headers and sqrt_row_scales into L2, if they have that many lines.
NQ_INLINE void prefetch_headers(const RowTile &row_tile, const WeightLayout &layout, uint32_t line_index) {
    const uint32_t offset = layout.headers_offset + 128 * line_index;
    if (offset < layout.row_tile_bytes) asm volatile("prefetch.global.L2 [%0];" ::"l"(row_tile.data + offset));
}

// Returns the sqrt_row_scales of a row pair as f16x2.
NQ_INLINE uint32_t load_sqrt_row_scales(const RowTile &row_tile, const WeightLayout &layout, int row_pair) {
    return !HAS_SCALES ? 0 : __ldg((const uint32_t *)(row_tile.data + layout.sqrt_row_scales_offset) + row_pair);
}

// Overwrites row 0 with row 1, for kernels that select a row at run time: registers cannot be indexed dynamically.
NQ_INLINE void move_odd_row_first(PackedFragment &fragment) {
    uint32_t *header = fragment.words + FRAGMENT_WORDS;
    UNROLLED_FOR(i, CODE_BITS) fragment.words[i] = fragment.words[CODE_BITS + i];
    if constexpr (SCALE_WORDS == 2) fragment.words[2 * CODE_BITS] = fragment.words[2 * CODE_BITS + 1];
    if constexpr (SCALE_WORDS == 1) fragment.words[2 * CODE_BITS] >>= HAS_SUB_SCALES ? 8 : 16;
    if constexpr (HAS_CENTROIDS)
        UNROLLED_FOR(i, 5) header[i] = header[5 + i];
    if constexpr (HAS_SUB_SCALES) header[0] = header[HAS_MIN] >> (HAS_MIN ? 0 : 16);
}
