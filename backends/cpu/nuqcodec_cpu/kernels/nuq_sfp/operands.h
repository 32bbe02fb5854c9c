/* The layout of packed x[tile_m, K] for the NUQ and SFP kernel.
 *
 * The kernel decodes a vector of bytes into its even and its odd weights separately, so each row of x is deinterleaved
 * into a plane of its even columns and a plane of its odd columns. Values are int16 for NUQ and float32 for SFP.
 *
 *   row     even plane | odd plane, whose last four bytes hold the row's float32 scale
 *   plane   zero margin | K / 2 values, with K zero-padded to a multiple of 256 | zero margin | unused
 *
 * A weight row may start and end anywhere in a vector. The weights of adjacent rows are then multiplied by zeros. */
#ifndef NUQCODEC_CPU_NUQ_SFP_OPERANDS_H
#define NUQCODEC_CPU_NUQ_SFP_OPERANDS_H

#include "nuqcodec/formats/format.h"
#include "../padding.h"

enum { NQ_NUQ_MAX_TILE_M = 8, NQ_SFP_MAX_TILE_M = 4 };
enum { NQ_X_MARGIN_BYTES = 256 };

static inline size_t nq_get_x_itemsize(const nq_format *format) {
    return format->code_kind == NQ_CODE_CENTROID ? sizeof(int16_t) : sizeof(float);
}

/* A plane takes just over an odd number of kilobytes, which avoids cache set conflicts between planes. */
static inline size_t nq_get_x_plane_bytes(const nq_format *format, size_t k) {
    const size_t min_bytes = nq_pad_k(k) / 2 * nq_get_x_itemsize(format) + 2 * NQ_X_MARGIN_BYTES;
    return ((min_bytes + 1023) / 1024 | 1) * 1024 + 256;
}

/* Whether every weight row starts at a multiple of 32 bytes of codes. With AVX2, the planes are then stored in the
 * order in which vb_interleave yields the weights, which saves the kernel one permutation per vector. */
static inline bool nq_has_vector_aligned_rows(const nq_format *format, size_t k) {
    return k * format->codes.low.bits % 256 == 0;
}

#endif
