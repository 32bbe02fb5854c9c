/* The interface of the CPU matmul, out[M, N] = x[M, K] * W[N, K]^T + bias[N], and the kernel table of each ISA.
 *
 * W is quantized along K. x and out are row-major. matmul.c packs x once into M-tiles of `tile_m` rows, and then runs
 * one task for each pair of an M-tile and a range of up to NQ_MAX_TASK_N weight rows. There is no split-K.
 * In an indexed matmul, each row of out selects its own W and bias, those of one expert.
 *
 * A kernel variant is a way to pack x, with the kernel that reads it:
 *
 *   int8/         ggml's weight formats. x is quantized to int8, and each SIMD lane holds one weight row.
 *   nuq_sfp/      NUQ and SFP, usually at small M. Weights are decoded in registers, one row at a time.
 *   dequantized/  Any format. Tiles of W are dequantized to float32 or int16 in L1, for a register-blocked GEMM.
 *
 * arch/ holds the SIMD operations that the variants add to the codec's vector layer. Each kernels_<isa>.c compiles the
 * variants for one ISA. NQ_TILE is ggml's super-block of 256 weights, and a run is NQ_RUN = 32 consecutive values. */
#ifndef NUQCODEC_CPU_MATMUL_H
#define NUQCODEC_CPU_MATMUL_H

#include "nuqcodec/host.h"
#include "dequantized/operands.h"
#include "int8/operands.h"

enum {
    NQ_MAX_TASK_N = 512, /* weight rows in one task */
    NQ_MAX_TILE_M = 48,  /* activation rows in one M-tile */
};

typedef struct nq_kernel_variant nq_kernel_variant;
typedef struct nq_matmul_kernels nq_matmul_kernels;
typedef struct nq_m_tile nq_m_tile;

/* The operands and options of one matmul. */
typedef struct {
    const nq_host *host;
    const nq_matmul_kernels *kernels;

    int format_index;
    const nq_format *format;
    const uint8_t *weight_data; /* the whole tensor, which may hold a batch of matrices */
    size_t weight_bytes;        /* of the whole tensor */
    size_t weight_offset;       /* the index of W[0, 0] among the tensor's elements */
    size_t n, k;
    float tensor_scale;     /* of NUQ and SFP */
    bool is_prepared;       /* whether W is repacked into panels, if its format has them */
    bool is_fine, is_exact; /* the `precision` option; both are false for "fast" */

    const char *x;
    const nq_format *x_format; /* Q8_1 or Q8_K; if null, x holds values of `x_dtype` */
    nq_dtype x_dtype;
    size_t m; /* the rows of out */

    /* For an indexed matmul; otherwise zero. W is [expert_count, N, K], and bias is [expert_count, N]. */
    const int64_t *expert_indices; /* [M], each less than expert_count */
    size_t expert_count;
    size_t x_repeat_count; /* the consecutive rows of out that read the same row of x: top_k or 1 */

    const float *bias; /* may be null */
    char *out;
    nq_dtype out_dtype;
} nq_matmul_args;

/* One task's results before the epilogue, indexed [row of the M-tile][weight row - n_start]. Each row is
 * padded by one cache line, which avoids cache set conflicts. */
typedef float nq_output_tile[NQ_MAX_TILE_M][NQ_MAX_TASK_N + 16];

/* Multiplies one packed M-tile by weight rows [n_start, n_start + n_count). `n_start` is a multiple of NQ_PANEL_ROWS.
 * No result depends on which other rows are computed in the same call. */
typedef void nq_tile_kernel(const nq_matmul_args *args, size_t n_start, int n_count, const char *x_tile, int tile_m,
                            nq_output_tile output);

/* A layout for packed activations, and the kernel that reads it. */
struct nq_kernel_variant {
    int max_tile_m;
    /* Returns the bytes that each activation row adds to an M-tile. */
    size_t (*get_row_bytes)(size_t k);
    /* Packs x[x_row] as row `tile_row` of an M-tile. Returns false if this variant cannot represent its values. */
    bool (*pack_row)(const nq_matmul_args *args, size_t x_row, int tile_row, int tile_m, char *x_tile);
    nq_tile_kernel *multiply_tile;
    /* Optional. Called for each M-tile after all of its rows are packed. */
    void (*finalize_tile)(const nq_matmul_args *args, int tile_m, char *x_tile);
    /* Has the effect of pack_row, given `source`, an M-tile of that row alone. Null if an M-tile is row-major. */
    void (*copy_row)(const nq_matmul_args *args, const char *source, int tile_row, int tile_m, char *x_tile);
};

/* Copies `block_count` blocks from each of eight rows, `row_stride` bytes apart, into a panel or out of it. */
typedef void (*nq_repack_function)(uint8_t *rows, size_t row_stride, size_t block_count, uint8_t *panel);

/* The kernels for one weight format. */
typedef struct {
    const nq_kernel_variant *default_variant; /* null if the format has no matmul kernel */
    const nq_kernel_variant *large_m_variant; /* optional; faster for M > large_m_threshold */
    size_t large_m_threshold;
    const nq_kernel_variant *fine_variant;           /* null if the other variants already keep about 16 bits of x */
    nq_repack_function rows_to_panel, panel_to_rows; /* null if the row-major layout is the fastest */
} nq_format_kernels;

/* The innermost loops, which may be compiled for wider vectors than the code that calls them. */
typedef struct {
    int merged_panel_count; /* the panels that multiply_panels takes as one operand */
    /* Adds to `accumulators`, a float array [panel / merged_panel_count][tile_m][panel % merged_panel_count][8]. */
    void (*multiply_panels[NQ_FORMAT_COUNT])(const nq_int8_args *args, void *accumulators);
    void (*multiply_dequantized)(const nq_matmul_args *args, size_t n_start, int n_count, const char *x_tile,
                                 int tile_m, nq_output_tile output, bool use_i16);
    nq_tile_kernel *multiply_nuq_sfp;

    /* What the loops expect from the code that packs x and calls them. */
    int prefetch_super_blocks; /* the prefetch distance along a prepared panel */
    bool reads_row_major;      /* whether multiply_panels accepts NQ_MAX_KERNEL_N rows that are not repacked */
    bool has_int32_correction; /* see nq_compute_zero_point_correction */
    bool reads_permuted_x;     /* whether multiply_nuq_sfp takes x in the order of nq_permute_x_plane */
} nq_inner_loops;

/* All matmul kernels of one ISA. */
struct nq_matmul_kernels {
    const char *isa;
    const nq_inner_loops *inner_loops;
    const nq_kernel_variant *exact_variant;
    nq_format_kernels formats[NQ_FORMAT_COUNT];
    /* Dequantizes up to eight rows of W from (n_start, k_start) on. The caller sets `tile->padded_k`. */
    void (*dequantize_tile)(const nq_matmul_args *args, size_t n_start, int n_count, size_t k_start, bool use_i16,
                            nq_dequantized_tile *tile);
    /* Adds the bias to `values`, and stores them in out[out_row, n_start : n_start + n_count]. */
    void (*apply_epilogue)(const nq_matmul_args *args, size_t out_row, size_t n_start, int n_count, float *values);
};

/* Each of these overwrites the entries that its ISA implements. The CPU must support that ISA. */
void nq_init_portable_matmul(nq_matmul_kernels *kernels);
void nq_init_avx2_matmul(nq_matmul_kernels *kernels);
void nq_init_avx512_matmul(nq_matmul_kernels *kernels);
void nq_init_neon_matmul(nq_matmul_kernels *kernels);
void nq_init_neon_dotprod_matmul(nq_matmul_kernels *kernels);

/* Returns the fastest kernels that the NQ_CPU_* flags allow. It builds tables on first use, so hold the GIL. */
const nq_matmul_kernels *nq_select_matmul_kernels(unsigned cpu_flags);

/* The state of a matmul in progress. The caller zeroes it, sets `args`, calls nq_advance_matmul until that returns
 * false, and then calls nq_free_matmul_workspace. Each step is short, so that the caller can check for signals. */
typedef struct {
    nq_matmul_args args;
    bool out_of_memory;
    bool is_x_unsupported; /* the variant's pack_row returned false */

    const nq_kernel_variant *variant;
    size_t *sorted_rows; /* [M]: the rows of out, sorted by expert; null unless the matmul is indexed */
    size_t *expert_ends; /* [expert_count]: where each expert's rows end in `sorted_rows` */
    size_t row_stride;   /* the bytes of workspace for each packed row */
    char *shared_rows;   /* if x_repeat_count > 1, each row of x as an M-tile of its own; otherwise null */
    char *x_tiles;       /* the packed M-tiles that `tiles` describes */
    nq_m_tile *tiles;
    size_t tile_count;
    size_t m_start, m_count, max_m_count; /* the sorted rows that `x_tiles` holds, and its capacity */
    size_t n_start, n_count, task_n;      /* the weight rows of this step, and how many each task takes */
} nq_matmul_job;

/* Runs one step. Returns false when the matmul is complete or has failed. */
bool nq_advance_matmul(nq_matmul_job *job);
void nq_free_matmul_workspace(nq_matmul_job *job);

/* Converts `panel_count` groups of eight rows from row-major `source` to panels in `target`, in parallel. With
 * `to_row_major`, `source` holds the panels and `target` receives the rows. */
void nq_repack_panels(const nq_host *host, const nq_matmul_kernels *kernels, int format_index, bool to_row_major,
                      const uint8_t *source, uint8_t *target, size_t panel_count, size_t row_bytes);

#endif
