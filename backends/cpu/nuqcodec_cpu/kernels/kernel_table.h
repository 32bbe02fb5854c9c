/* Instantiates every kernel variant for one ISA, and defines install_kernels, which puts them in a table. Include it
 * after the ISA's header from arch/. */
#include "dequantized/driver.h"
#include "epilogue.h"
#include "inner_loops.h"
#include "int8/driver.h"
#include "int8/repack.h"
#include "nuq_sfp/pack_activations.h"

#define NQ_DEFINE_REPACKING(name)                                                                                      \
    static void convert_rows_to_panel_##name(uint8_t *rows, size_t row_stride, size_t block_count, uint8_t *panel) {   \
        nq_repack_blocks(&nq_##name, false, rows, row_stride, block_count, panel);                                     \
    }                                                                                                                  \
    static void convert_panel_to_rows_##name(uint8_t *rows, size_t row_stride, size_t block_count, uint8_t *panel) {   \
        nq_repack_blocks(&nq_##name, true, rows, row_stride, block_count, panel);                                      \
    }
NQ_FOR_EACH_GGML_WEIGHT_FORMAT(NQ_DEFINE_REPACKING)

static void multiply_nuq_sfp_tile(const nq_matmul_args *args, size_t n_start, int n_count, const char *x_tile,
                                  int tile_m, nq_output_tile output) {
    args->kernels->inner_loops->multiply_nuq_sfp(args, n_start, n_count, x_tile, tile_m, output);
}
#define NQ_DEFINE_NUQ_SFP_VARIANT(name)                                                                                \
    static size_t get_row_bytes_##name(size_t k) { return 2 * nq_get_x_plane_bytes(&nq_##name, k); }                   \
    static bool pack_row_##name(const nq_matmul_args *args, size_t x_row, int tile_row, int tile_m, char *x_tile) {    \
        return nq_deinterleave_row(&nq_##name, args, x_row, tile_row, x_tile);                                         \
    }                                                                                                                  \
    static const nq_kernel_variant variant_##name = {NQ_##name##_MAX_TILE_M, get_row_bytes_##name, pack_row_##name,    \
                                                     multiply_nuq_sfp_tile};
NQ_DEFINE_NUQ_SFP_VARIANT(NUQ)
NQ_DEFINE_NUQ_SFP_VARIANT(SFP)

#define NQ_INSTALL_INT8_VARIANTS(name)                                                                                 \
    nq_check_panel_format(&nq_##name);                                                                                 \
    formats[NQ_FORMAT_INDEX_##name] = (nq_format_kernels){.default_variant = &int8_variant,                            \
                                                          .fine_variant = &fine_variant,                               \
                                                          .rows_to_panel = convert_rows_to_panel_##name,               \
                                                          .panel_to_rows = convert_panel_to_rows_##name};

/* A format that is not listed here has no matmul kernel. f32_variant serves any format, through its decoder. */
static void install_kernels(nq_matmul_kernels *kernels, const char *isa) {
    nq_format_kernels *formats = kernels->formats;
    NQ_FOR_EACH_GGML_WEIGHT_FORMAT(NQ_INSTALL_INT8_VARIANTS)
    formats[NQ_FORMAT_INDEX_NUQ] = (nq_format_kernels){&variant_NUQ};
    formats[NQ_FORMAT_INDEX_SFP] = (nq_format_kernels){&variant_SFP, &i16_variant, .large_m_threshold = 12};
    formats[NQ_FORMAT_INDEX_Q8_1] = formats[NQ_FORMAT_INDEX_Q8_K] = (nq_format_kernels){&f32_variant};
    kernels->isa = isa;
    kernels->inner_loops = &inner_loops;
    kernels->exact_variant = &f32_variant;
    kernels->dequantize_tile = dequantize_weight_tile;
    kernels->apply_epilogue = apply_epilogue;
}
