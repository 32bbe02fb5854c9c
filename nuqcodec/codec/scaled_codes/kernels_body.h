/* Defines the table NQ_KERNEL_TABLE with the kernels of kernels.h, for the SIMD layer that is already included.
 *
 * Each type of code becomes a float16 through byte operations alone, and one conversion to float32 then serves all
 * types. That conversion runs at full speed on FP8's subnormals, unlike float32 arithmetic on the shifted bits. */
#include "kernels.h"

/* An integer code c becomes the float16 1024 + c, whose lower byte is c. */
enum { INTEGER_UPPER_BYTE = 0x64, INTEGER_BIAS = 1024 };

/* A code's level is its float16 * get_level_factor(type), and for an integer minus get_level_bias(type). */
NQ_INLINE float get_level_factor(nq_code_type type) {
    return type == NQ_CODE_E4M3 ? 0x1p8f : 1; /* the exponent biases are 7 and 15 */
}
NQ_INLINE float get_level_bias(nq_code_type type) { return type == NQ_CODE_INT8 ? INTEGER_BIAS + 128 : INTEGER_BIAS; }

/* Loads one run of codes, one in each byte. */
NQ_INLINE vb load_codes(nq_code_type type, const uint8_t *source, size_t row) {
    if (type == NQ_CODE_E2M1 || type == NQ_CODE_UINT4) return vb_load_interleaved_nibbles(source);
    if (type != NQ_CODE_AWQ_UINT4) return vb_load(source);
    const int shift = (int)(row % 2 * 16 + row % NQ_AWQ_ROWS_PER_WORD / 2 * 4);
    vi codes[NQ_RUN_VECTORS];
    NQ_UNROLL
    for (int v = 0; v < NQ_RUN_VECTORS; v++) codes[v] = vi_load(source + v * sizeof(vi)) >> shift & 15;
    return vb_from_ints(codes);
}

NQ_INLINE void convert_to_f16(nq_code_type type, vb codes, uint16_t target[NQ_RUN]) {
    vb upper = vb_set(INTEGER_UPPER_BYTE), lower = codes;
    if (type == NQ_CODE_E4M3) {
        /* Only NaN, 0x7F, carries into bit 7. It sets the highest exponent bit, which E4M3 lacks. */
        const vb nan_bit = vb_extract_field(vb_add(vb_and(codes, vb_set(0x7F)), vb_set(1)), 7, 1, 6);
        upper = vb_or(vb_or(vb_and(codes, vb_set(0x80)), nan_bit), vb_extract_field(codes, 1, 6, 0));
        lower = vb_extract_field(codes, 0, 1, 7);
    } else if (type == NQ_CODE_E5M2) {
        upper = codes, lower = vb_set(0);
    } else if (type == NQ_CODE_E2M1) { /* 0, 0.5, 1, 1.5, 2, 3, 4, 6, and their negatives */
        upper = vb_lookup(vb_set_128(0x464442403E3C3800, 0xC6C4C2C0BEBCB880), codes), lower = vb_set(0);
    } else if (type == NQ_CODE_INT8) {
        lower = vb_add(codes, vb_set(128));
    }
    vb_store_u16(target, upper, lower, false);
}

/* The scales and zero points of the weights of one run. */
typedef struct {
    vf scales[NQ_RUN_VECTORS], zero_points[NQ_RUN_VECTORS];
} run_parameters;

NQ_INLINE void decode_run(nq_code_type type, vb codes, const run_parameters *parameters, float *target) {
    uint16_t f16_bits[NQ_RUN];
    convert_to_f16(type, codes, f16_bits);
    NQ_UNROLL
    for (int v = 0; v < NQ_RUN_VECTORS; v++) {
        const vf levels = vf_load_f16(f16_bits + v * NQ_LANES) * get_level_factor(type);
        const vf zero_points = parameters->zero_points[v] + get_level_bias(type);
        vf_store(target + v * NQ_LANES,
                 (nq_is_integer_code(type) ? levels - zero_points : levels) * parameters->scales[v]);
    }
}

/* Loads the parameters of a run whose two halves are each within one group. */
NQ_INLINE run_parameters broadcast_parameters(nq_code_type type, const float *scales, const float *zero_points,
                                              size_t first_group, size_t second_group) {
    run_parameters parameters;
    NQ_UNROLL
    for (int v = 0; v < NQ_RUN_VECTORS; v++) {
        const size_t group = v * NQ_LANES < NQ_MIN_BLOCK_WIDTH ? first_group : second_group;
        parameters.scales[v] = vf_set(scales[group]);
        parameters.zero_points[v] = vf_set(nq_is_integer_code(type) ? zero_points[group] : 0);
    }
    return parameters;
}

/* Loads the parameters of a run whose columns are in any groups. */
NQ_INLINE run_parameters gather_parameters(nq_code_type type, const float *scales, const float *zero_points,
                                           const int32_t groups[NQ_RUN]) {
    run_parameters parameters;
    NQ_UNROLL
    for (int v = 0; v < NQ_RUN_VECTORS; v++) {
        float lane_scales[NQ_LANES], lane_zero_points[NQ_LANES];
        NQ_UNROLL
        for (int l = 0; l < NQ_LANES; l++) {
            lane_scales[l] = scales[groups[v * NQ_LANES + l]];
            lane_zero_points[l] = nq_is_integer_code(type) ? zero_points[groups[v * NQ_LANES + l]] : 0;
        }
        parameters.scales[v] = vf_load(lane_scales), parameters.zero_points[v] = vf_load(lane_zero_points);
    }
    return parameters;
}

NQ_INLINE void decode_row_of_type(nq_code_type type, const nq_scaled_codes matrix, size_t row, float *target) {
    const uint8_t *codes =
        matrix.codes + row / (type == NQ_CODE_AWQ_UINT4 ? NQ_AWQ_ROWS_PER_WORD : 1) * matrix.code_stride;
    const size_t grid_offset = row / matrix.block_height * matrix.group_count;
    const float *scales = matrix.scales + grid_offset;
    const float *zero_points = nq_is_integer_code(type) ? matrix.zero_points + grid_offset : NULL;
    const size_t tail_count = matrix.column_count % NQ_RUN, tail_start = matrix.column_count - tail_count;

    for (size_t column = 0, group = 0; column < tail_start; group++) {
        run_parameters parameters;
        size_t end = column + NQ_RUN;
        if (matrix.group_indices) {
            parameters = gather_parameters(type, scales, zero_points, matrix.group_indices + column);
        } else if (matrix.block_width == NQ_MIN_BLOCK_WIDTH) {
            parameters = broadcast_parameters(type, scales, zero_points, 2 * group, 2 * group + 1);
        } else {
            parameters = broadcast_parameters(type, scales, zero_points, group, group);
            end = NQ_MIN(column + matrix.block_width, tail_start);
        }
        do {
            const vb run_codes = load_codes(type, codes + nq_count_code_bytes(type, column), row);
            decode_run(type, run_codes, &parameters, target + column);
        } while ((column += NQ_RUN) < end);
    }

    /* The last, partial run is decoded from a padded copy. */
    if (!tail_count) return;
    uint8_t tail_codes[NQ_RUN * sizeof(uint32_t)] = {0};
    int32_t tail_groups[NQ_RUN] = {0};
    float tail_values[NQ_RUN];
    memcpy(tail_codes, codes + nq_count_code_bytes(type, tail_start), nq_count_code_bytes(type, tail_count));
    for (size_t i = 0, column = tail_start; i < tail_count; i++, column++)
        tail_groups[i] = matrix.group_indices ? matrix.group_indices[column] : (int32_t)(column / matrix.block_width);
    const run_parameters parameters = gather_parameters(type, scales, zero_points, tail_groups);
    decode_run(type, load_codes(type, tail_codes, row), &parameters, tail_values);
    memcpy(target + tail_start, tail_values, tail_count * sizeof(float));
}

static void decode_row(const nq_scaled_codes *matrix, size_t row, float *target) {
#define NQ_DECODE_IF_TYPE(name)                                                                                        \
    if (matrix->type == NQ_CODE_##name) decode_row_of_type(NQ_CODE_##name, *matrix, row, target)
    NQ_DECODE_IF_TYPE(E4M3);
    NQ_DECODE_IF_TYPE(E5M2);
    NQ_DECODE_IF_TYPE(INT8);
    NQ_DECODE_IF_TYPE(UINT8);
    NQ_DECODE_IF_TYPE(E2M1);
    NQ_DECODE_IF_TYPE(UINT4);
    NQ_DECODE_IF_TYPE(AWQ_UINT4);
}

static void transpose_words(const uint8_t *source, size_t source_stride, size_t row_count, size_t column_count,
                            uint8_t *target, size_t target_stride) {
    for (size_t row = 0; row < row_count; row += NQ_LANES) {
        const size_t height = NQ_MIN(row_count - row, NQ_LANES);
        const size_t vector_columns = height == NQ_LANES ? column_count / 4 * 4 : 0;
        for (size_t column = 0; column < vector_columns; column += 4) {
            vi columns[4];
            vi_load_columns(source + row * source_stride + 4 * column, source_stride, columns);
            NQ_UNROLL
            for (int c = 0; c < 4; c++) vi_store(target + (column + c) * target_stride + 4 * row, columns[c]);
        }
        for (size_t column = vector_columns; column < column_count; column++)
            for (size_t r = row; r < row + height; r++)
                memcpy(target + column * target_stride + 4 * r, source + r * source_stride + 4 * column, 4);
    }
}

static void split_nibbles(const uint8_t *source, size_t block_count, uint8_t *target, size_t target_stride) {
    for (size_t block = 0; block < block_count; block++) {
        uint64_t codes[4];
        vb_store(codes, vb_load_interleaved_nibbles(source + block * (NQ_RUN / 2)));
        for (int i = 0; i < 2; i++) nq_put_u64(target + block * target_stride + 8 * i, codes[i] | codes[i + 2] << 4);
    }
}

const nq_scaled_code_kernels NQ_KERNEL_TABLE = {decode_row, transpose_words, split_nibbles};
