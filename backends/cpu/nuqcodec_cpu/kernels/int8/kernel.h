/* The int8 kernel for ggml's formats: accumulators[tile_m, N] += x[tile_m, K] * W[N, K]^T, for N up to 32.
 *
 *   x             nq_int8_run[K / 32][tile_m]: runs of 32 int8 codes with a float32 scale (operands.h)
 *   W             up to four panels of eight rows, interleaved so that each 32-bit lane holds one row (panel.h)
 *   accumulators  nq_f32_per_row[N / NQ_KERNEL_N][tile_m], where NQ_KERNEL_N is 8, or 32 with AVX-512
 *
 * The loop order is: super-block of 256 columns, group of NQ_KERNEL_N weight rows, block, run of 32 columns, row of x.
 * Each run of weights is unpacked into registers once and multiplied by every row of x, so one kernel serves as both
 * GEMV and GEMM. Dot products broadcast four activations to all lanes (VPMADDUBSW, VPDPBUSD or SDOT).
 *
 * Sums stay in int32 for a whole block, with the integer sub-block scales applied. One FMA then applies the product of
 * the block's scale and the activations' scale. Offsets and minimums are multiplied by precomputed sums of x.
 * outlier_kernel.h adds the activations that were too large to quantize. */
#ifndef NUQCODEC_CPU_INT8_KERNEL_H
#define NUQCODEC_CPU_INT8_KERNEL_H

#include "outlier_kernel.h"

/* One address for each of the panels that are multiplied together. */
typedef struct {
    const uint8_t *addresses[NQ_MERGED_PANELS];
} nq_panel_addresses;

/* Prefetches the bytes of 8 rows by 32 columns. A whole 256-column panel block at once would fill the miss queue and
 * stall. */
NQ_INLINE void nq_prefetch_run(const nq_format *format, const uint8_t *address) {
    NQ_UNROLL
    for (int offset = 0; offset < format->block_bytes * NQ_TILE / format->block_size; offset += 64)
        nq_prefetch(address, offset);
}

/* NQ_KERNEL_N rows by 32 columns of W, unpacked in registers. */
typedef struct {
    nq_dot_codes codes[8];          /* four columns each */
    nq_dot_scale dot_scales[2];     /* of the run's one or two sub-blocks */
    nq_f32_per_row scales, offsets; /* of the block */
} nq_weight_run;

NQ_INLINE void nq_unpack_weight_run(const nq_format *format, const uint8_t *panel_block, const vb *sub_block_scales,
                                    int run_index, nq_weight_run *weight_run) {
    NQ_UNROLL
    for (int step = 0; step < 8; step++)
        weight_run->codes[step] = nq_prepare_dot_codes(
            nq_load_panel_codes(format, panel_block, run_index * NQ_RUN + 4 * step), nq_get_code_type(format));
    weight_run->scales = nq_load_panel_f16(panel_block, 0),
    weight_run->offsets = nq_load_panel_f16(panel_block, format->has_min);
    if (nq_has_biased_sums(format, NQ_HAS_INT32_CORRECTION))
        NQ_FOR_EACH_ROW_VECTOR(v) weight_run->scales.vectors[v] *= 0x1p23f;
    if (!nq_has_sub_block_scales(format)) return;
    const int sub_blocks_per_run = NQ_RUN / format->sub_block_size;
    NQ_UNROLL
    for (int sub_block = 0, index = run_index * sub_blocks_per_run; sub_block < sub_blocks_per_run;
         sub_block++, index++)
        weight_run->dot_scales[sub_block] = nq_prepare_dot_scale(sub_block_scales[index / 4], index % 4);
}

/* Multiplies a run of weights by a run of one row of x. Consecutive runs with the same float scales are summed in
 * `partial_sums`; the last of them converts the sum to float32, scales it and adds it to `accumulator`. */
NQ_INLINE void nq_multiply_run(const nq_format *format, const nq_weight_run *weight_run, const nq_int8_run *x_run,
                               bool is_first, bool is_last, nq_i32_per_row *partial_sums, nq_f32_per_row *accumulator) {
    nq_i32_per_row sums = {0};
    if (!is_first) sums = *partial_sums;
    NQ_UNROLL
    for (int sub_block = 0; sub_block < NQ_RUN / format->sub_block_size; sub_block++)
        nq_dot_i8(weight_run->codes, nq_get_code_type(format), format->sub_block_size / 4, x_run, sub_block,
                  nq_has_sub_block_scales(format) ? weight_run->dot_scales + sub_block : NULL, &sums);
    NQ_FOR_EACH_ROW_VECTOR(v) {
        if (!is_last) {
            partial_sums->vectors[v] = sums.vectors[v];
            continue;
        }
        vf sum = accumulator->vectors[v];
        if (nq_has_biased_sums(format, NQ_HAS_INT32_CORRECTION)) {
            const vf scaled = vf_fma(vf_from_bits(sums.vectors[v]), vf_set(x_run->scale),
                                     vf_set(x_run->sub_blocks[1].bias_correction));
            accumulator->vectors[v] = vf_fma(scaled, weight_run->scales.vectors[v], sum);
            continue;
        }
        if (format->has_min && !nq_has_sub_block_scales(format))
            sum = vf_fma(weight_run->offsets.vectors[v], vf_set(x_run->sub_blocks[0].sum), sum);
        accumulator->vectors[v] =
            vf_fma(vf_from_int(sums.vectors[v]), weight_run->scales.vectors[v] * x_run->scale, sum);
    }
}

/* For Q2_K, Q4_K and Q5_K. All weights of a sub-block have the same minimum, so its term is dmin * minimum * sum(x).
 * The indices are size_t: Python's compiler flags let an int wrap, which prevents strength reduction. */
NQ_INLINE void nq_subtract_minimums(const nq_format *format, const uint8_t *panel_block, const nq_int8_run *x_runs,
                                    size_t tile_m, nq_f32_per_row *accumulators) {
    const int sub_block_count = NQ_TILE / format->sub_block_size, sub_blocks_per_run = NQ_RUN / format->sub_block_size;
    const nq_f32_per_row dmin = nq_load_panel_f16(panel_block, 1);
    NQ_UNROLL
    for (int start = 0; start < sub_block_count; start += 8) {
        nq_f32_per_row minimums[8];
        NQ_UNROLL
        for (int i = 0; i < 8; i++) {
            nq_i32_per_row words = nq_cast_to_i32(
                nq_load_panel_sub_block_scales(format, panel_block, sub_block_count + start + i / 4 * 4));
            NQ_FOR_EACH_ROW_VECTOR(v) minimums[i].vectors[v] = vf_from_int(words.vectors[v] >> 8 * (i % 4) & 255);
        }
        NQ_NO_UNROLL
        for (size_t mi = 0; mi < tile_m; mi++)
            NQ_FOR_EACH_ROW_VECTOR(v) {
                vf sums[2] = {0};
                NQ_UNROLL
                for (int i = 0; i < 8; i++) {
                    vf x_sum = vf_set(
                        x_runs[(start + i) / sub_blocks_per_run * tile_m + mi].sub_blocks[i % sub_blocks_per_run].sum);
                    sums[i % 2] =
                        i < 2 ? minimums[i].vectors[v] * x_sum : vf_fma(minimums[i].vectors[v], x_sum, sums[i % 2]);
                }
                accumulators[mi].vectors[v] = vf_fma(-dmin.vectors[v], sums[0] + sums[1], accumulators[mi].vectors[v]);
            }
    }
}

/* Multiplies one panel block, of 32 or 256 columns, by every row of x. */
NQ_INLINE void nq_multiply_panel_block(const nq_format *format, const uint8_t *panel_block, nq_panel_addresses prefetch,
                                       size_t prefetch_run_stride, bool should_prefetch, const nq_int8_run *x_runs,
                                       int tile_m, bool has_scale_per_run, nq_f32_per_row *accumulators) {
    const int run_count = format->block_size / NQ_RUN;
    nq_i32_per_row partial_sums[NQ_MAX_TILE_M];
    vb sub_block_scales[4];
    if (nq_has_sub_block_scales(format)) {
        NQ_UNROLL
        for (int i = 0; i < NQ_TILE / format->sub_block_size; i += 4)
            sub_block_scales[i / 4] = nq_load_panel_sub_block_scales(format, panel_block, i);
        NQ_KEEP_IN_MEMORY(sub_block_scales);
    }
    NQ_UNROLL
    for (int run_index = 0; run_index < run_count; run_index++, x_runs += tile_m) {
        nq_weight_run weight_run;
        /* Without these barriers, the compiler hoists later runs' addresses and loads, and spills this run's codes. */
        __asm__ volatile("" : "+r"(x_runs));
        if (run_count > 1) __asm__ volatile("" : "+r"(panel_block));
        NQ_UNROLL
        for (int p = nq_is_prefetched_by_merge(format); p < NQ_MERGED_PANELS; p++) {
            if (!should_prefetch) break;
            __asm__ volatile("" : "+r"(prefetch.addresses[p]));
            nq_prefetch_run(format, prefetch.addresses[p]);
            prefetch.addresses[p] = nq_get_prefetch_address(prefetch.addresses[p], prefetch_run_stride);
        }
        nq_unpack_weight_run(format, panel_block, sub_block_scales, run_index, &weight_run);
        int mi = 0;
        do
            nq_multiply_run(format, &weight_run, x_runs + mi, has_scale_per_run || run_index == 0,
                            has_scale_per_run || run_index == run_count - 1, partial_sums + mi, accumulators + mi);
        while (++mi < tile_m);
    }
    if (format->has_min && nq_has_sub_block_scales(format))
        nq_subtract_minimums(format, panel_block, x_runs - run_count * tile_m, tile_m, accumulators);
}

/* The main loop. `is_gemv` states that tile_m is 1. A group is the NQ_MERGED_PANELS panels that are multiplied
 * together. */
NQ_INLINE void nq_multiply_panels(const nq_format *format, const nq_int8_args *caller_args,
                                  nq_outlier_kernel *multiply_outliers, bool is_gemv, bool has_scale_per_run,
                                  nq_f32_per_row *accumulators) {
    const nq_int8_args args = *caller_args;
    const int tile_m = is_gemv ? 1 : args.tile_m;
    const size_t blocks_per_super_block = NQ_TILE / format->block_size;
    /* With a nearly full M-tile, the hardware prefetcher keeps up with prepared panels. Prefetching four merged blocks
     * of 32 columns at once then only delays the loads of x. */
    const bool should_prefetch =
        NQ_MERGED_PANELS == 1 || blocks_per_super_block == 1 || args.row_stride || tile_m < NQ_MAX_TILE_M * 3 / 4;
    for (size_t start = 0; start < args.block_count; start += blocks_per_super_block) {
#if NQ_MERGED_PANELS > 1
        uint8_t panel_blocks[NQ_KERNEL_N * NQ_MAX_TILE_BYTES] NQ_ALIGNED;
#else
        const uint8_t *panel_blocks = args.weight_data + start * 8 * format->block_bytes;
#endif
        for (int group = 0; group * NQ_MERGED_PANELS < args.panel_count; group++) {
            nq_f32_per_row gemv_accumulator = accumulators[group * tile_m]; /* a copy that can stay in registers */
            const size_t end =
                blocks_per_super_block == 1 ? start + 1 : NQ_MIN(start + blocks_per_super_block, args.block_count);
            NQ_NO_UNROLL
            for (size_t b = start; b < end; b++) {
                const size_t prefetch_offset = start / blocks_per_super_block * args.prefetch_super_block_stride +
                                               (b - start) * args.prefetch_run_stride;
                nq_panel_addresses sources, prefetch;
                NQ_UNROLL
                for (int p = 0; p < NQ_MERGED_PANELS; p++) { /* an incomplete group repeats its last panel */
                    const int panel_index =
                        p ? NQ_MIN(group * NQ_MERGED_PANELS + p, args.panel_count - 1) : group * NQ_MERGED_PANELS;
                    sources.addresses[p] =
                        args.weight_data + panel_index * args.panel_stride + b * 8 * format->block_bytes;
                    prefetch.addresses[p] = nq_get_prefetch_address(
                        args.prefetch_base, panel_index * args.prefetch_panel_stride + prefetch_offset);
                }
#if NQ_MERGED_PANELS > 1
                /* The address of `short_block` never escapes, so the compiler keeps it in registers. */
                uint8_t short_block[NQ_KERNEL_N * NQ_MAX_TILE_BYTES * NQ_RUN / NQ_TILE] NQ_ALIGNED,
                    *stored_block = panel_blocks + (b - start) * NQ_KERNEL_N * format->block_bytes;
                const bool is_in_registers = is_gemv && blocks_per_super_block > 1;
                uint8_t *panel_block = is_in_registers ? short_block : stored_block;
                if (!args.row_stride) {
                    nq_merge_panels(format, sources.addresses, prefetch.addresses[0], panel_block);
                } else {
                    nq_merge_rows(format, args.weight_data + b * format->block_bytes, args.row_stride,
                                  prefetch.addresses[0], panel_block);
                    if (is_in_registers) /* for the outlier kernel */
                        memcpy(stored_block, short_block, NQ_KERNEL_N * format->block_bytes);
                }
#else
                const uint8_t *panel_block = sources.addresses[0];
#endif
                nq_multiply_panel_block(format, panel_block, prefetch, args.prefetch_run_stride, should_prefetch,
                                        args.x_runs + b * (format->block_size / NQ_RUN) * tile_m, tile_m,
                                        has_scale_per_run, is_gemv ? &gemv_accumulator : accumulators + group * tile_m);
            }
            if (is_gemv) accumulators[group] = gemv_accumulator;
        }
        const nq_outlier_offsets *offsets = caller_args->outliers.offsets + start / blocks_per_super_block;
        if (offsets[0].entry != offsets[1].entry)
            multiply_outliers(panel_blocks, caller_args, start / blocks_per_super_block, accumulators);
    }
}

/* Makes `is_gemv` and `has_scale_per_run` compile-time constants. */
NQ_INLINE void nq_dispatch_int8_kernel(const nq_format *format, const nq_int8_args *args,
                                       nq_outlier_kernel *multiply_outliers, nq_f32_per_row *accumulators) {
    if (nq_has_sub_block_scales(format) && args->has_scale_per_run)
        nq_multiply_panels(format, args, multiply_outliers, false, true, accumulators);
    else if (args->tile_m == 1) nq_multiply_panels(format, args, multiply_outliers, true, false, accumulators);
    else nq_multiply_panels(format, args, multiply_outliers, false, false, accumulators);
}

#endif
