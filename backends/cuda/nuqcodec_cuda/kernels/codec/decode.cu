// Dequantizes packed blocks, as ggml and gemma.cpp store them, to elements [start, end) of the flat array `out`. The
// results equal the CPU's bit for bit. weights/dequantize.cu does the same for the prepared layout.
//
// Each thread writes VECTORS_PER_THREAD vectors of VECTOR_WIDTH consecutive weights, with coalesced stores.
//
// Macros: STORED_FORMAT; OUT_TYPE; VECTORS_PER_THREAD; VECTOR_WIDTH, 16 bytes of output or, where unaligned, 1;
// HAS_INDICES, whether `selection` has an index array. An index that is out of range yields NaN.
#include "../common/float_io.cuh"
#include "../common/row_selection.cuh"
#include "../weights/byte_ops.cuh"
#include "../weights/packed_blocks.cuh"

// Converts a stored code or sub-block scale to its signed value.
NQ_INLINE float decode_integer(nq_integer_layout integers, uint32_t stored) {
    return integers.low.bits == 8 ? convert_to_float(stored ^ 128, 128) : convert_to_float(stored, integers.zero_point);
}

NQ_INLINE void decode_weights(const uint8_t *packed, size_t first_weight, float tensor_scale,
                              float values[VECTOR_WIDTH]) {
    const uint8_t *block = get_block(packed, first_weight);
    const unsigned index_in_block = first_weight % STORED.block_size;
    const unsigned skipped_codes = index_in_block % 8 / VECTOR_WIDTH * VECTOR_WIDTH; // of an aligned group of eight
    const uint64_t codes = VECTOR_WIDTH > 1 ? get_8_codes(block, index_in_block / 8) >> 8 * skipped_codes
                                            : get_integer(block, STORED.codes, index_in_block);
    auto get_code = [&](int i) { return uint32_t(codes >> 8 * i) & 255; };
    // Maps codes 4 * quad to 4 * quad + 3 to SFP bytes (NUQ, SFP) or to codebook levels plus 128.
    auto look_up_codes = [&](int quad) {
        const uint32_t code_bytes = codes >> 32 * quad,
                       nibbles = permute_bytes(code_bytes | code_bytes >> 4, 0, 0x4420);
        if (STORED.code_kind == NQ_CODE_SFP) return code_bytes;
        if (STORED.code_kind == NQ_CODE_CODEBOOK) return look_up_codebook<STORED_FORMAT>(nibbles, 0);
        const uint32_t nuq_codes = VECTOR_WIDTH > 1
                                       ? nq_get_u32(block + STORED.codes.low.offset + index_in_block / 8 * 4) >>
                                             (16 * quad + 4 * skipped_codes)
                                       : nibbles;
        // prmt indexes eight bytes, so look up in both halves of NUQ's table, and select by each code's top bit.
        const auto table = load_vector<4>((const uint32_t *)block);
        const uint32_t low_indices = nuq_codes & 0x7777, half_selectors = nuq_codes >> 1 & 0x4444 | 0x3210;
        return permute_bytes(permute_bytes(table.data[0], table.data[1], low_indices),
                             permute_bytes(table.data[2], table.data[3], low_indices), half_selectors);
    };
    if (nq_has_sfp_values(&STORED_FORMAT)) {
        UNROLLED_FOR(i, VECTOR_WIDTH) {
            const uint32_t pair = get_f16x2(convert_sfp_to_f16(look_up_codes(i / 4)), i / 2 % 2);
            values[i] = vf_set_f16(pair >> i % 2 * 16) * (1 / SFP_F16_SCALE) * tensor_scale;
        }
        return;
    }
    float scale = STORED.scale_type == NQ_SCALE_F32 ? nq_get_f32(block + STORED.scale_offset)
                                                    : vf_set_f16(nq_get_u16(block + STORED.scale_offset));
    float offset = STORED.has_min ? vf_set_f16(nq_get_u16(block + STORED.min_offset)) : 0;
    if (nq_has_sub_block_scales(&STORED_FORMAT)) {
        const unsigned sub_block = index_in_block / STORED.sub_block_size;
        scale *= decode_integer(STORED.sub_block_scales, get_stored_sub_scale(block, sub_block, 0));
        if (STORED.has_min) offset *= -convert_to_float(get_stored_sub_scale(block, sub_block, 1), 0);
    }
    UNROLLED_FOR(i, VECTOR_WIDTH) {
        const float level = STORED.code_kind == NQ_CODE_CODEBOOK
                                ? convert_to_float(look_up_codes(i / 4) >> i % 4 * 8 & 255, 128)
                                : decode_integer(STORED.codes, get_code(i));
        values[i] = STORED.has_min ? fmaf(scale, level, offset) : scale * level;
    }
}

extern "C" __global__ void __launch_bounds__(256)
    decode(const uint8_t *__restrict__ packed, void *__restrict__ out, uint64_t start, uint64_t end,
           const RowSelection selection, float tensor_scale) {
    auto get_out_index = [&](int v) {
        return start + ((size_t(blockIdx.x) * VECTORS_PER_THREAD + v) * 256 + threadIdx.x) * VECTOR_WIDTH;
    };
    float values[VECTORS_PER_THREAD][VECTOR_WIDTH];
    UNROLLED_FOR(v, VECTORS_PER_THREAD) {
        // Indices are clamped and all loads are unconditional, so that no load waits for a branch.
        const size_t index = min(uint64_t(get_out_index(v)), end - VECTOR_WIDTH);
        const int64_t source =
            HAS_INDICES ? selection.get_source_item(index) : selection.first_index * selection.items_per_index + index;
        decode_weights(packed, max(source, 0ll), tensor_scale, values[v]);
        if (HAS_INDICES && source < 0)
            UNROLLED_FOR(i, VECTOR_WIDTH) values[v][i] = NAN;
    }
    UNROLLED_FOR(v, VECTORS_PER_THREAD)
        if (get_out_index(v) < end) store_floats<VECTOR_WIDTH>(out, OUT_TYPE, get_out_index(v), values[v]);
}
