/* The encoding entry point: selects the encoder for a format and effort. Include one ISA header from simd/ first.
 *
 *   round_to_nearest.h   SFP, Q8_1, Q8_K, and Q8_0 except at NQ_BEST
 *   block/               ggml's weight formats: a search for scales and offsets
 *   nuq/                 NUQ: a dynamic program for the centroids
 *
 * All of them produce the same bytes on every ISA and in CUDA. */
#ifndef NUQCODEC_QUANTIZE_ENCODE_H
#define NUQCODEC_QUANTIZE_ENCODE_H

#include "block/encoder.h"
#include "nuq/encoder.h"
#include "round_to_nearest.h"

/* Encodes one tile.
 *
 *   weights        [NQ_TILE]; elements from `count` on must be zero
 *   importance     [NQ_TILE] non-negative factors on each weight's squared error, or NULL
 *   count          the number of valid weights, 1 to NQ_TILE
 *   inverse_scale  the reciprocal of the tensor scale; NUQ and SFP only
 *   workspace      scratch memory; NUQ only
 *   target         receives the bytes of a whole tile, whatever `count` is
 *
 * Returns -1 if the format cannot represent a weight. Otherwise returns the number of unused NUQ centroids, or 0 for
 * other formats. */
NQ_INLINE int nq_encode_tile(const nq_format *format, const float *weights, const float *importance, int count,
                             nq_effort effort, float inverse_scale, nq_nuq_workspace *workspace, uint8_t *target) {
    if (format->code_kind == NQ_CODE_CENTROID)
        return nq_encode_nuq_group(weights, importance, count, effort, inverse_scale, workspace, target);
    bool is_representable;
    if (format->code_kind == NQ_CODE_SFP) is_representable = nq_encode_sfp_tile(weights, inverse_scale, target);
    else if (format->scale_type == NQ_SCALE_F32) is_representable = nq_encode_q8_k_block(format, weights, target);
    else if (nq_is_activation_format(format) || (nq_get_bit_width(format->codes) == 8 && effort != NQ_BEST))
        is_representable = nq_encode_q8_blocks(
            format, weights, nq_is_activation_format(format) || effort == NQ_FAST ? NULL : importance, count, target);
    else is_representable = nq_encode_with_scale_search(format, weights, importance, count, effort, target);
    return is_representable ? 0 : -1;
}

#endif
