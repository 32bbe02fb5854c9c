/* How many candidates the scale search evaluates for each format and effort. NQ_DEFAULT is sized to keep the error
 * below ggml's on every distribution in the tests. */
#ifndef NUQCODEC_QUANTIZE_BLOCK_SEARCH_CONFIG_H
#define NUQCODEC_QUANTIZE_BLOCK_SEARCH_CONFIG_H

#include "../../formats/format.h"
#include "range_candidates.h"

/* The steps are those of scale_search.h. */
typedef struct {
    const nq_range_candidate *range_candidates;
    int range_count;       /* step 1: the prefix of range_candidates to evaluate */
    int super_scale_count; /* step 2: candidates for d, and as many for dmin */
    int neighbor_count;    /* step 4: the prefix of nq_neighbor_steps to evaluate */
    int sweep_count;       /* step 1: additional range candidates, evenly spaced around the round-to-nearest one */
    bool always_extend;    /* whether every tile gets the extended search, with all of range_candidates */
} nq_search_config;

#define NQ_SWEEP_COUNT 19

/* Increments to a sub-block's best scale code and offset code so far. The first three derive the offset code from
 * the scale, and are all that formats without offsets use. */
static const struct {
    float scale, offset;
} nq_neighbor_steps[] = {
    {0, 0}, {1, 0}, {-1, 0}, {0, 1}, {0, -1}, {1, 1}, {-1, -1}, {1, -1}, {-1, 1},
};

/* Returns the configuration of the extended search, which passes 1 and 2 of nq_search_scales use. */
NQ_INLINE nq_search_config nq_extend_search_config(const nq_format *format, nq_search_config config) {
    if (config.always_extend) config.range_count = NQ_MAX_RANGE_CANDIDATES;
    config.super_scale_count = 24;
    config.sweep_count = NQ_SWEEP_COUNT;
    config.neighbor_count = !nq_has_sub_block_scales(format) ? 1
                            : format->has_min                ? NQ_ARRAY_SIZE(nq_neighbor_steps)
                                                             : 3;
    return config;
}

/* Returns candidate `index`, which is below range_count + sweep_count: first the tuned ones, then the sweep. */
NQ_INLINE nq_range_candidate nq_get_range_candidate(const nq_format *format, nq_search_config config, int index) {
    if (index < config.range_count) return config.range_candidates[index];
    /* The length at which round-to-nearest uses all levels and clips nothing. */
    float base_length = format->has_min ? (float)nq_get_max_value(format->codes) : config.range_candidates[0].length;
    return NQ_LITERAL(nq_range_candidate){base_length + (format->code_kind == NQ_CODE_CODEBOOK ? 1 : 0.1f) *
                                                            (float)(index - config.range_count - NQ_SWEEP_COUNT / 2)};
}

/* Importance makes the error weights less uniform, so more candidates are evaluated. ggml also evaluates more when
 * it has an importance matrix. */
NQ_INLINE nq_search_config nq_get_default_search_config(const nq_format *format, bool has_importance) {
    const int bits = nq_get_bit_width(format->codes);
    const bool has_super_scale = nq_has_sub_block_scales(format);
    if (format->code_kind == NQ_CODE_CODEBOOK)
        return NQ_LITERAL(nq_search_config){nq_table_ranges, has_importance ? 12 : 8, 6};
    if (format->has_min) {
        if (bits == 2) return NQ_LITERAL(nq_search_config){nq_affine_2_ranges, has_importance ? 8 : 6, 3};
        if (bits == 4)
            return NQ_LITERAL(nq_search_config){nq_affine_4_ranges, has_importance && !has_super_scale ? 16 : 10, 3};
        return NQ_LITERAL(nq_search_config){nq_affine_5_ranges, has_importance && !has_super_scale ? 14 : 8, 3};
    }
    if (bits == 3)
        return NQ_LITERAL(nq_search_config){nq_scaled_3_ranges, has_importance ? 16 : 6, has_importance ? 8 : 3};
    if (bits == 4) return NQ_LITERAL(nq_search_config){nq_scaled_4_ranges, has_importance ? 14 : 6};
    if (bits == 5) return NQ_LITERAL(nq_search_config){nq_scaled_5_ranges, has_importance ? 12 : 6};
    if (bits == 6) return NQ_LITERAL(nq_search_config){nq_scaled_6_ranges, 8, 3};
    return NQ_LITERAL(nq_search_config){nq_scaled_8_ranges, 1};
}

/* Returns the configuration of the first pass. */
NQ_INLINE nq_search_config nq_get_search_config(const nq_format *format, nq_effort effort, bool has_importance) {
    nq_search_config config = nq_get_default_search_config(format, has_importance);
    if (effort == NQ_FAST)
        return NQ_LITERAL(nq_search_config){config.range_candidates,
                                            has_importance || nq_has_sub_block_scales(format) ? 4 : 1, 1};
    config.always_extend = effort == NQ_BEST;
    return config;
}

#endif
