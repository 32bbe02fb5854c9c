// The inverse of prepare.cu: restores the packed blocks of `count` weights from the prepared layout (see layout.cuh).
// Each thread writes one block.
//
// Macros: those of layout.cuh.
#include "unpack.cuh"

#include "nuqcodec/formats/fields.h"

// Converts 8-bit integers from a zero point of 128 to two's complement.
NQ_INLINE uint8_t convert_to_stored(nq_integer_layout integers, uint32_t value) {
    return integers.low.bits == 8 && !HAS_SFP_VALUES ? value ^ 128 : value;
}

extern "C" __global__ void unprepare(const char *prepared, uint8_t *packed, uint64_t count, const WeightLayout layout) {
    const size_t first_weight = get_global_thread_index() * F.block_size;
    if (first_weight >= count) return;
    const int weight_count = min(count - first_weight, uint64_t(F.block_size));
    uint8_t codes[F.block_size] = {}, sub_scales[32], block[F.block_bytes];
    PackedFragment fragment;
    NQ_NO_UNROLL
    for (int run_index = 0; run_index < weight_count / 32; run_index++) {
        const size_t flat_row = (first_weight + 32 * run_index) / layout.k;
        const int row = flat_row % layout.n, run_in_row = (first_weight + 32 * run_index) % layout.k / 32;
        fragment = load_fragment(get_row_tile(prepared, layout, flat_row / layout.n, row / ROW_TILE_N), layout,
                                 get_fragment_coord(layout, run_in_row / 4, row % ROW_TILE_N / 2 * 4 + run_in_row % 4));
        if (row % 2) move_odd_row_first(fragment);
        UNROLLED_FOR(p, 16)
            UNROLLED_FOR(element_index, 2) {
                const IntegerPair pair = get_code_pair(fragment.get_codes(0), p);
                codes[32 * run_index + 16 * element_index + p] =
                    convert_to_stored(F.codes, pair.word >> (pair.shift + 16 * element_index) & 255);
            }
        if constexpr (HAS_SUB_SCALES)
            UNROLLED_FOR(sub_block, SUB_BLOCKS_PER_RUN)
                UNROLLED_FOR(is_min, 1 + HAS_MIN)
                    sub_scales[(8 * is_min + run_index) * SUB_BLOCKS_PER_RUN + sub_block] =
                        convert_to_stored(F.sub_block_scales, get_sub_scale(fragment, 0, sub_block, is_min));
    }
    nq_put_integers(block, F.codes, codes, F.block_size);
    if constexpr (HAS_SUB_SCALES) nq_put_sub_block_scales(&FORMAT, block, sub_scales);
    if constexpr (HAS_CENTROIDS)
        UNROLLED_FOR(i, 16) {
            const uint32_t high_bits = fragment.get_header()[i / 4] >> i % 4 * 8 & 127,
                           low_bits = fragment.get_header()[4] >> (i % 4 * 8 + i / 4 * 2) & 3;
            block[i] = convert_f16_to_sfp(high_bits << 9 | low_bits << 7);
        }
    if constexpr (HAS_SCALES) nq_put_u16(block + F.scale_offset, get_block_scales(fragment, 0));
    if constexpr (HAS_MIN) nq_put_u16(block + F.min_offset, get_block_scales(fragment, 0) >> 16);
    memcpy(packed + get_global_thread_index() * F.block_bytes, block, nq_get_packed_size(&FORMAT, weight_count));
}
