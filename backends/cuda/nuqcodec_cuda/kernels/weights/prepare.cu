// Repacks a batch of matrices W[N, K] from packed blocks to the prepared layout (see layout.cuh), without rounding.
//
// Each thread block writes one row tile, each warp every eighth K tile, and each lane one packed fragment. Rows beyond
// N repeat the last row.
//
// Macros: those of layout.cuh; STORED_FORMAT, the format of `packed`; HAS_PARTIAL_RUN, whether K is not a multiple of
// 32. Only NUQ and SFP allow that. FORMAT is then SFP, and rows are padded with zeros.
#include "packed_blocks.cuh"
#include "unpack.cuh"

constexpr int WARP_COUNT = 8;

// Converts 8-bit integers from two's complement to a zero point of 128. Narrower ones are unsigned already.
NQ_INLINE uint32_t convert_to_unsigned(nq_integer_layout integers, uint32_t stored) {
    return integers.low.bits == 8 && !HAS_SFP_VALUES ? stored ^ 128 : stored;
}

NQ_INLINE void repack_codes(const uint8_t *packed, size_t first_weight, int columns_left, uint32_t *words) {
    uint32_t codes[32];
    if (HAS_PARTIAL_RUN) {
        UNROLLED_FOR(i, 32) {
            const uint8_t *block = get_block(packed, first_weight + i);
            codes[i] =
                i < columns_left
                    ? get_sfp_byte(block, get_integer(block, STORED.codes, (first_weight + i) % STORED.block_size))
                    : 0;
        }
    } else {
        UNROLLED_FOR(octet, 4) {
            const uint64_t code_bytes =
                get_8_codes(get_block(packed, first_weight), first_weight % STORED.block_size / 32 * 4 + octet);
            UNROLLED_FOR(i, 8) codes[8 * octet + i] = convert_to_unsigned(STORED.codes, code_bytes >> 8 * i & 255);
        }
    }
    UNROLLED_FOR(p, 16) set_code_pair(words, p, codes[p], codes[p + 16]);
}

// Returns a bound on the magnitudes that dequantize_f16.cuh multiplies by sqrt_row_scale^2 for this run.
NQ_INLINE float repack_scales(const uint8_t *block, int run_in_block, int row, PackedFragment &fragment, char *header) {
    if constexpr (!HAS_SCALES) return 0;
    else if constexpr (HAS_F32_SCALE)
        return fragment.words[2 * CODE_BITS + row] = nq_get_u32(block + STORED.scale_offset), 0;
    else {
        const uint32_t scale = nq_get_u16(block + STORED.scale_offset),
                       offset = HAS_MIN ? nq_get_u16(block + STORED.min_offset) : 0;
        const float abs_scale = fabsf(vf_set_f16(scale)), abs_offset = fabsf(vf_set_f16(offset));
        if (!HAS_SUB_SCALES) {
            fragment.words[2 * CODE_BITS + HAS_MIN * row] |= HAS_MIN ? scale | offset << 16 : scale << 16 * row;
            return fmaxf(abs_scale, abs_offset * 0x1p-24f);
        }
        UNROLLED_FOR(sub_block, SUB_BLOCKS_PER_RUN)
            UNROLLED_FOR(is_min, 1 + HAS_MIN) {
                const int stored = get_stored_sub_scale(block, run_in_block * SUB_BLOCKS_PER_RUN + sub_block, is_min);
                fragment.words[2 * CODE_BITS] |= convert_to_unsigned(STORED.sub_block_scales, stored)
                                                 << get_sub_scale_shift(row, sub_block, is_min);
            }
        if (!run_in_block && HAS_MIN) *(uint32_t *)header = scale | offset << 16;
        if (!run_in_block && !HAS_MIN) *(uint16_t *)header = scale;
        return fmaxf(abs_scale * NQ_MAX(nq_get_max_value(F.sub_block_scales), -nq_get_min_value(F.sub_block_scales)),
                     abs_offset);
    }
}

// Converts a NUQ group's 16 SFP centroids to float16, in the form that PackedFragment::get_header describes.
NQ_INLINE void repack_nuq_table(const uint8_t *block, uint4 *high_destination, uint32_t *low_destination) {
    uint32_t high_bits[4], low_bits = 0;
    UNROLLED_FOR(i, 4) {
        const F16Bytes centroids = convert_sfp_to_f16(nq_get_u32(block + 4 * i));
        high_bits[i] = centroids.high_bytes >> 1 & 0x7F * BROADCAST_8;
        low_bits |= ((centroids.high_bytes & BROADCAST_8) << 1 | centroids.low_bytes >> 7) << 2 * i;
    }
    *high_destination = {high_bits[0], high_bits[1], high_bits[2], high_bits[3]};
    *low_destination = low_bits;
}

extern "C" __global__ void __launch_bounds__(32 * WARP_COUNT)
    prepare(const uint8_t *packed, char *prepared, const WeightLayout layout) {
    __shared__ int max_scale_bits[ROW_TILE_N];
    if (threadIdx.x < ROW_TILE_N) max_scale_bits[threadIdx.x] = 0;
    __syncthreads();
    const int lane = get_lane_index(), matrix = blockIdx.x / layout.row_tile_count,
              row_tile_index = blockIdx.x % layout.row_tile_count;
    const RowTile row_tile = get_row_tile(prepared, layout, matrix, row_tile_index);
    char *destination = const_cast<char *>(row_tile.data);

    for (int k_tile = get_warp_index(); k_tile < count_k_tiles(layout); k_tile += WARP_COUNT) {
        const FragmentCoord coord = get_fragment_coord(layout, k_tile, lane);
        if (lane % 4 >= coord.runs_in_tile) continue;
        PackedFragment fragment = {};
        UNROLLED_FOR(r, 2) {
            const int row = 2 * coord.row_pair + r;
            const size_t source_row = size_t(matrix) * layout.n + min(ROW_TILE_N * row_tile_index + row, layout.n - 1);
            const size_t first_weight = source_row * layout.k + 32 * coord.run_index;
            const uint8_t *block = get_block(packed, first_weight);
            const uint32_t header_index = get_header_index(layout, row_tile.first_row, row, coord.run_index);
            char *header = destination + layout.headers_offset + size_t(header_index) * NQ_MIN(HEADER_BYTES, 16);
            repack_codes(packed, first_weight, layout.k - 32 * coord.run_index, fragment.words + r * CODE_BITS);
            if (HAS_CENTROIDS &&
                (!coord.run_index || (get_group_phase(layout, row_tile.first_row + row) + coord.run_index) % 8 == 0))
                repack_nuq_table(block, (uint4 *)header,
                                 (uint32_t *)(destination + get_nuq_low_bits_offset(layout)) + header_index);
            atomicMax(max_scale_bits + row, vf_to_bits(repack_scales(block, coord.run_index % 8, r, fragment, header)));
        }
        visit_fragment_chunks(row_tile.data, coord, [&](auto chunk, int first_word, const char *address) {
            UNROLLED_FOR(i, sizeof chunk / 4) chunk.data[i] = fragment.words[first_word + i];
            store_vector((uint32_t *)address, chunk);
        });
    }
    __syncthreads();
    if (threadIdx.x < ROW_TILE_N) {
        // sqrt_row_scale^2 must keep the row's largest scale below 2^15.
        const int max_exponent = 14 - ((max_scale_bits[threadIdx.x] >> 23) - 127);
        ((uint16_t *)(destination + layout.sqrt_row_scales_offset))[threadIdx.x] =
            (15 + max(-12, min(max_exponent >> 1, 15))) << 10;
    }
}
