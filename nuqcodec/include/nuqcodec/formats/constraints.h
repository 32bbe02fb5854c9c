/* Compile-time checks of the assumptions that the decoders make about a format descriptor. A format that violates one
 * fails the build instead of producing wrong values. */
#ifndef NUQCODEC_FORMATS_CONSTRAINTS_H
#define NUQCODEC_FORMATS_CONSTRAINTS_H

#include "format.h"

/* A static assertion on the members of a constant descriptor, which _Static_assert rejects because they are not integer
 * constant expressions. As with Linux's BUILD_BUG_ON, the build fails if a call survives constant folding. Unoptimized
 * builds check nothing. */
#if __has_attribute(error)
#define NQ_BUILD_ASSERT(condition, message) NQ_BUILD_ASSERT_WITH_ID(condition, message, __COUNTER__)
#define NQ_BUILD_ASSERT_WITH_ID(condition, message, id) NQ_CALL_UNLESS(condition, message, id) /* expands `id` */
#define NQ_CALL_UNLESS(condition, message, id)                                                                         \
    do {                                                                                                               \
        extern void nq_fail_build_##id(void) __attribute__((error(message)));                                          \
        const bool is_satisfied = (condition);                                                                         \
        if (__builtin_constant_p(is_satisfied) && !is_satisfied) nq_fail_build_##id();                                 \
    } while (0)
#else
#define NQ_BUILD_ASSERT(condition, message) ((void)0)
#endif

/* Checks a plane of codes against the cases of nq_get_32_fields. */
NQ_INLINE void nq_check_code_plane(const nq_format *format, nq_plane plane, bool is_high_plane) {
    if (!plane.bits) return;
    const int stride = plane.interleave_stride;
    NQ_BUILD_ASSERT(8 % plane.bits == 0, "a plane of codes must have 1, 2, 4 or 8 bits");
    NQ_BUILD_ASSERT(stride % NQ_RUN == 0 || (plane.bits == 1 && stride == 1) ||
                        (plane.bits == 4 && !is_high_plane && (stride == 1 || stride == 16)),
                    "nq_get_32_fields does not support this interleave_stride");
    NQ_BUILD_ASSERT(plane.offset + format->block_size * plane.bits / 8 <= format->block_bytes,
                    "a plane of codes must end within block_bytes");
}

/* Checks a descriptor. It generates no code. */
NQ_INLINE void nq_check_format(const nq_format *format) {
    NQ_BUILD_ASSERT(format->block_size == NQ_RUN || format->block_size == NQ_TILE, "block_size must be 32 or 256");
    NQ_BUILD_ASSERT(NQ_TILE / format->block_size * format->block_bytes <= NQ_MAX_TILE_BYTES,
                    "256 weights must fit in NQ_MAX_TILE_BYTES");

    nq_check_code_plane(format, format->codes.low, false);
    nq_check_code_plane(format, format->codes.high, true);
    NQ_BUILD_ASSERT(nq_get_bit_width(format->codes) < 8 || (format->codes.low.bits == 8 && !format->codes.high.bits),
                    "codes must have fewer than 8 bits, or be one plane of 8 bits");
    if (format->code_kind == NQ_CODE_CODEBOOK || format->code_kind == NQ_CODE_CENTROID)
        NQ_BUILD_ASSERT(nq_get_bit_width(format->codes) == 4, "codes that index a table must have 4 bits");

    NQ_BUILD_ASSERT(nq_has_sfp_values(format) == (format->scale_type == NQ_SCALE_NONE),
                    "scale_type must be NQ_SCALE_NONE if and only if the values are SFP");
    if (nq_has_sub_block_scales(format)) {
        NQ_BUILD_ASSERT(format->block_size == NQ_TILE && (format->sub_block_size == 16 || format->sub_block_size == 32),
                        "sub-blocks must be 16 or 32 weights of a 256-weight block");
        NQ_BUILD_ASSERT(format->scale_type == NQ_SCALE_F16, "sub-block scales require NQ_SCALE_F16");
    } else {
        NQ_BUILD_ASSERT(format->sub_block_size == format->block_size,
                        "without sub-block scales, sub_block_size must equal block_size");
        NQ_BUILD_ASSERT(format->scale_type != NQ_SCALE_F16 || format->block_size == NQ_RUN,
                        "without sub-block scales, NQ_SCALE_F16 requires a block_size of 32");
        NQ_BUILD_ASSERT(format->scale_type != NQ_SCALE_F32 || format->block_size == NQ_TILE,
                        "NQ_SCALE_F32 requires a block_size of 256");
        NQ_BUILD_ASSERT(format->scale_type == NQ_SCALE_F16 || !format->has_min, "has_min requires NQ_SCALE_F16");
    }
}

#endif
