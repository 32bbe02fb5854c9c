/* Instantiates the innermost loops of every kernel variant for one ISA, as the table `inner_loops`. Include it after
 * the ISA's header from arch/. */
#include "dequantized/kernel.h"
#include "int8/kernel.h"
#include "nuq_sfp/kernel.h"

/* The outlier kernel is not inlined, since it would raise the main loop's register pressure. */
#define NQ_DEFINE_INT8_LOOP(name)                                                                                      \
    static __attribute__((noinline)) void multiply_outliers_##name(                                                    \
        const uint8_t *panel_blocks, const nq_int8_args *args, size_t super_block, nq_f32_per_row *accumulators) {     \
        nq_multiply_outliers(&nq_##name, panel_blocks, args, super_block, accumulators);                               \
    }                                                                                                                  \
    static void multiply_panels_##name(const nq_int8_args *args, void *accumulators) {                                 \
        nq_dispatch_int8_kernel(&nq_##name, args, multiply_outliers_##name, accumulators);                             \
    }
NQ_FOR_EACH_GGML_WEIGHT_FORMAT(NQ_DEFINE_INT8_LOOP)

/* Makes `use_i16` a compile-time constant. */
static void dispatch_dequantized_kernel(const nq_matmul_args *args, size_t n_start, int n_count, const char *x_tile,
                                        int tile_m, nq_output_tile output, bool use_i16) {
    if (use_i16) nq_multiply_dequantized(args, n_start, n_count, x_tile, tile_m, output, true);
    else nq_multiply_dequantized(args, n_start, n_count, x_tile, tile_m, output, false);
}

#define NQ_INT8_LOOP_ENTRY(name) [NQ_FORMAT_INDEX_##name] = multiply_panels_##name,
static const nq_inner_loops inner_loops = {
    .merged_panel_count = NQ_MERGED_PANELS,
    .multiply_panels = {NQ_FOR_EACH_GGML_WEIGHT_FORMAT(NQ_INT8_LOOP_ENTRY)},
    .multiply_dequantized = dispatch_dequantized_kernel,
    .multiply_nuq_sfp = dispatch_nuq_sfp_kernel,
    .prefetch_super_blocks = NQ_PREFETCH_SUPER_BLOCKS,
    .reads_row_major = NQ_MERGED_PANELS > 1, /* the code that merges panels also transposes rows */
    .has_int32_correction = NQ_HAS_INT32_CORRECTION,
    .reads_permuted_x = NQ_CAN_PERMUTE_X,
};
