/* Stores 256 quantized activations in an M-tile, as runs with the sub-block sums that kernel.h multiplies by the
 * weights' zero points or minimums (operands.h). The sums are computed with one run in each lane. */
#ifndef NUQCODEC_CPU_INT8_STORE_RUNS_H
#define NUQCODEC_CPU_INT8_STORE_RUNS_H

#include "nuqcodec/quantize/round_to_nearest.h"
#include "../matmul.h"

/* x86 multiplies unsigned weight codes, so a sub-block's dot product needs the correction -zero_point * sum(x codes).
 * `low_sum` covers the first two of every four activations, and `high_sum` the other two. With `has_int32_correction`
 * (VPDPBUSD), it is one int32, and 8-bit codes have the zero point 128. Otherwise it is an int16 for each sum, to match
 * the pairs that VPMADDUBSW adds. */
NQ_INLINE vi nq_compute_zero_point_correction(nq_code_type code_type, bool has_int32_correction, vi low_sum,
                                              vi high_sum) {
    if (has_int32_correction) return -(code_type.bit_width == 8 ? 128 : code_type.zero_point) * (low_sum + high_sum);
    return (-code_type.zero_point * low_sum & 0xFFFF) | vi_shift_left(-code_type.zero_point * high_sum, 16);
}

/* The eight runs of 256 activations, before they are stored in an M-tile. */
typedef struct {
    int8_t codes[8][NQ_RUN];
    float scales[8];
} nq_int8_super_block;

/* Sums 16 codes of each run, one run per lane. They are biased by 128, so that both halves of a lane stay positive:
 * the low half sums the first two of every four codes, and the high half the other two. */
NQ_INLINE vi nq_sum_code_pairs(const int8_t *codes) {
    vi words[4], pair_sums = vi_set(0);
    vi_load_columns((const uint8_t *)codes, NQ_RUN, words);
    NQ_UNROLL
    for (int w = 0; w < 4; w++) {
        const vi biased = words[w] ^ (int32_t)0x80808080;
        pair_sums += (biased & 0x00FF00FF) + (biased >> 8 & 0x00FF00FF);
    }
    return pair_sums;
}

/* Stores the runs of `source`, which starts at column `k_start`, in every `run_stride`-th run from `x_run` on. */
static void store_runs(const nq_matmul_args *args, const nq_int8_super_block *source, size_t k_start,
                       nq_int8_run *x_run, int run_stride) {
    const nq_format *format = args->format;
    const bool has_int32_correction = args->kernels->inner_loops->has_int32_correction;
    const int sub_block_count = format->sub_block_size == NQ_RUN ? 1 : 2, sum_bias = 64 * format->sub_block_size;
    float scales[8];
    int32_t sub_blocks[2][8];
    NQ_FOR_EACH_VECTOR_OF_8(run) {
        vf scale = vf_load(source->scales + run);
        vi entries[2] = {vi_set(0), vi_set(0)};
        if (format->has_min || format->codes.zero_point || has_int32_correction) {
            entries[0] = nq_sum_code_pairs(source->codes[run]), entries[1] = nq_sum_code_pairs(source->codes[run] + 16);
            if (sub_block_count == 1) entries[0] += entries[1];
            NQ_UNROLL
            for (int i = 0; i < 2; i++) {
                if (i == sub_block_count) break;
                const vi low_sum = (entries[i] & 0xFFFF) - sum_bias, high_sum = (entries[i] >> 16) - sum_bias;
                entries[i] = format->has_min ? vf_to_bits(scale * vf_from_int(low_sum + high_sum))
                                             : nq_compute_zero_point_correction(
                                                   nq_get_code_type(format), has_int32_correction, low_sum, high_sum);
            }
        }
        if (nq_has_biased_sums(format, has_int32_correction)) {
            scale = vf_from_bits(vf_to_bits(scale) & ~3); /* so that 1.5 * scale is exact */
            entries[0] += (int32_t)NQ_SUM_BIAS_BITS, entries[1] = vf_to_bits(-1.5f * scale);
        }
        vf_store(scales + run, scale);
        vi_store(sub_blocks[0] + run, entries[0]), vi_store(sub_blocks[1] + run, entries[1]);
    }
    const size_t run_count = NQ_MIN((args->k - k_start) / NQ_RUN, 8);
    NQ_NO_UNROLL
    for (size_t run = 0; run < run_count; run++, x_run += run_stride) {
        vb_store(x_run->codes, vb_load(source->codes[run]));
        x_run->scale = scales[run];
        for (int i = 0; i < 2; i++) memcpy(x_run->sub_blocks + i, sub_blocks[i] + run, sizeof(int32_t));
    }
}

#endif
