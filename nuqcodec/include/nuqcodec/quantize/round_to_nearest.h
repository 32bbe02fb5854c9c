/* The round-to-nearest encoders, which need no scale search: SFP, and Q8_0, Q8_1 and Q8_K with absmax scales. Each
 * encoder reads weights[NQ_TILE] and returns false if the format cannot represent them. Q8_1 and Q8_K produce the same
 * bytes as ggml's reference code. */
#ifndef NUQCODEC_QUANTIZE_ROUND_TO_NEAREST_H
#define NUQCODEC_QUANTIZE_ROUND_TO_NEAREST_H

#include "../formats/sfp.h"
#include "levels.h"
#include "objective.h"

static_assert(NQ_LANES <= 8, "the round-to-nearest encoders require NQ_LANES <= 8: a lane holds one of eight runs");

/* Eight partial reductions for each of a tile's eight runs. Element i of a run goes into partial i % 8 whatever
 * NQ_LANES is, so that sums round identically on every ISA. */
typedef struct {
    float values[8][8]; /* [run][partial] */
} nq_run_partials;

/* Iterates over eight items (partials or runs), one vector at a time. `first` is the item in lane 0. */
#define NQ_FOR_EACH_VECTOR_OF_8(first)                                                                                 \
    NQ_UNROLL                                                                                                          \
    for (int first = 0; first < 8; first += NQ_LANES)
/* Iterates over the four elements of one partial. `i` is the index in the tile; also declares `term`, from 0 to 3. */
#define NQ_FOR_EACH_PARTIAL_TERM(i, run, partial)                                                                      \
    NQ_UNROLL                                                                                                          \
    for (int i = run * NQ_RUN + partial, term = 0; term < 4; term++, i += 8)

/* Reduces the partials of run first_run + l into lane l: their sum if `is_sum`, or else their maximum, which requires
 * non-negative values. */
NQ_INLINE vf nq_reduce_partials(const nq_run_partials *partials, int first_run, bool is_sum) {
    vf columns[8];
    vf_load_columns(partials->values[first_run], 8, columns);
    vf_load_columns(partials->values[first_run] + 4, 8, columns + 4);
    NQ_UNROLL
    for (int stride = 4; stride; stride /= 2) {
        NQ_UNROLL
        for (int c = 0; c < stride; c++)
            columns[c] = is_sum ? columns[c] + columns[c + stride]
                                : vf_from_bits(vi_max(vf_to_bits(columns[c]), vf_to_bits(columns[c + stride])));
    }
    return columns[0];
}

/* Stores the partial maximums of one run's magnitudes. They are compared as integers, where NaN is the largest. */
NQ_INLINE void nq_store_partial_absmax(const vf values[NQ_RUN_VECTORS], float run_partials[8]) {
    NQ_FOR_EACH_VECTOR_OF_8(partial) {
        vi max_bits = vf_abs_bits(values[partial / NQ_LANES]);
        NQ_UNROLL
        for (int i = partial + 8; i < NQ_RUN; i += 8) max_bits = vi_max(max_bits, vf_abs_bits(values[i / NQ_LANES]));
        vi_store(run_partials + partial, max_bits);
    }
}

/* Reduces those maximums to one run per lane of `absmax`. A run with a NaN yields infinity. */
NQ_INLINE void nq_reduce_partial_absmax(const nq_run_partials *partials, vf absmax[8 / NQ_LANES]) {
    NQ_FOR_EACH_VECTOR_OF_8(run)
        absmax[run / NQ_LANES] =
            vf_from_bits(vi_min(vf_to_bits(nq_reduce_partials(partials, run, false)), vf_to_bits(vf_set(INFINITY))));
}

/* Computes the largest magnitude in each of the eight runs of weights[NQ_TILE], one run per lane of `absmax`. */
NQ_INLINE void nq_compute_run_absmax(const float *weights, vf absmax[8 / NQ_LANES]) {
    nq_run_partials partials;
    NQ_UNROLL
    for (int run = 0; run < 8; run++) {
        vf values[NQ_RUN_VECTORS];
        nq_upcast_run(weights, NQ_FLOAT32, run, values);
        nq_store_partial_absmax(values, partials.values[run]);
    }
    nq_reduce_partial_absmax(&partials, absmax);
}

/* Returns the largest magnitude in values[count], or infinity if there is a NaN. `count` is a multiple of NQ_RUN. */
static inline float nq_compute_absmax(const float *values, size_t count) {
    vi max_bits[NQ_RUN_VECTORS] = {0};
    for (size_t i = 0; i < count; i += NQ_RUN) {
        NQ_UNROLL
        for (int v = 0; v < NQ_RUN_VECTORS; v++)
            max_bits[v] = vi_max(max_bits[v], vf_abs_bits(vf_load(values + i + v * NQ_LANES)));
    }
    NQ_UNROLL
    for (int v = 1; v < NQ_RUN_VECTORS; v++) max_bits[0] = vi_max(max_bits[0], max_bits[v]);
    const vf absmax = vf_from_bits(vi_min(max_bits[0], vf_to_bits(vf_set(INFINITY))));
    return vf_reduce_max(&absmax, NQ_LANES);
}

/* Stores round(weights[i] * inverse_scale) as int8, for 32 weights. Ties go away from zero, as in roundf, if
 * `ties_away`, and otherwise to even. */
NQ_INLINE void nq_quantize_run_to_int8(const float *weights, float inverse_scale, bool ties_away, uint8_t *target) {
    vi codes[NQ_RUN_VECTORS];
    NQ_UNROLL
    for (int v = 0; v < NQ_RUN_VECTORS; v++) {
        vf scaled = vf_load(weights + v * NQ_LANES) * inverse_scale;
        codes[v] =
            ties_away ? vf_truncate(scaled + vf_copy_sign(vf_set(0x1.FFFFFEp-2f), scaled)) : vf_round_to_int(scaled);
    }
    vb_store(target, vb_from_ints(codes));
}

NQ_INLINE int nq_sum_int8_codes(const uint8_t *codes, int count) {
    int sum = 0;
    for (int i = 0; i < count; i++) sum += (int8_t)codes[i];
    return sum;
}

/* Refits the eight Q8_0 `scales` by weighted least squares, for the codes that `inverse_scales` produce. The relative
 * change is limited to 0.5 / 127, which moves the largest code's value by half a quantization step, so that columns
 * with zero importance stay accurate. */
NQ_INLINE void nq_refit_q8_scales(const float *weights, const float *importance, int count,
                                  const float inverse_scales[8], float scales[8]) {
    vf squares[NQ_RUN_VECTORS] = {0};
    for (int i = 0; i < NQ_TILE; i += NQ_RUN) {
        NQ_UNROLL
        for (int v = 0; v < NQ_RUN_VECTORS; v++) {
            vf x = vf_load(weights + i + v * NQ_LANES);
            squares[v] = vf_fma(x, x, squares[v]);
        }
    }
    const vf normalizer = nq_compute_weight_normalizer(vf_set(vf_reduce_add(squares, NQ_RUN) / (float)count));
    /* With error weights w, codes q and residuals r, the optimal relative change is sum(w r q) / sum(w q q). */
    nq_run_partials numerators, denominators;
    NQ_NO_UNROLL
    for (int run = 0; run < 8; run++)
        NQ_FOR_EACH_VECTOR_OF_8(partial) {
            vf sum_wrq = vf_set(0), sum_wqq = sum_wrq;
            NQ_FOR_EACH_PARTIAL_TERM(i, run, partial) {
                vf x = vf_load(weights + i), scaled = x * inverse_scales[run], q = vf_round(scaled);
                vf wq = nq_compute_magnitude_weight(x * x, normalizer) * vf_load(importance + i) * q;
                sum_wrq = vf_fma(wq, scaled - q, sum_wrq), sum_wqq = vf_fma(wq, q, sum_wqq);
            }
            vf_store(numerators.values[run] + partial, sum_wrq), vf_store(denominators.values[run] + partial, sum_wqq);
        }
    NQ_FOR_EACH_VECTOR_OF_8(run) {
        vf relative_change = nq_reduce_partials(&numerators, run, true) *
                             vf_reciprocal_or_zero(nq_reduce_partials(&denominators, run, true));
        vf scale = vf_load(scales + run);
        vf_store(scales + run,
                 vf_min(vf_fma(vf_clamp(relative_change, -0.5f / 127, 0.5f / 127), scale, scale), vf_set(NQ_F16_MAX)));
    }
}

/* Encodes eight blocks of Q8_0 or Q8_1. `importance` may be NULL, and `count` is the number of valid weights. Q8_0
 * quantizes with the scale already rounded to float16, which is never worse than ggml's use of the unrounded scale. */
NQ_INLINE bool nq_encode_q8_blocks(const nq_format *format, const float *weights, const float *importance, int count,
                                   uint8_t *block) {
    vf absmax[8 / NQ_LANES];
    float scales[8], inverse_scales[8];
    nq_compute_run_absmax(weights, absmax);
    if (vf_reduce_max(absmax, 8) > 127 * NQ_F16_MAX) return false;
    NQ_FOR_EACH_VECTOR_OF_8(run) {
        vf scale = absmax[run / NQ_LANES] / 127.0f;
        if (!nq_is_activation_format(format)) scale = nq_round_scale(scale);
        vf_store(scales + run, scale);
        vf_store(inverse_scales + run, vf_reciprocal_or_zero(scale));
    }
    if (importance) nq_refit_q8_scales(weights, importance, count, inverse_scales, scales);
    for (int b = 0; b < 8; b++, block += format->block_bytes) {
        uint8_t *codes = block + format->codes.low.offset;
        nq_put_f16(block + format->scale_offset, vf_set(scales[b]));
        nq_quantize_run_to_int8(weights + b * NQ_RUN, inverse_scales[b], nq_is_activation_format(format), codes);
        if (!format->sum_offset) continue;
        float sum = scales[b] * (float)nq_sum_int8_codes(codes, NQ_RUN);
        if (fabsf(sum) >= 65520) return false; /* rounds to infinity in float16 */
        nq_put_f16(block + format->sum_offset, vf_set(sum));
    }
    return true;
}

/* Encodes one Q8_K block. As in ggml, the first weight of largest magnitude maps to the code -127. */
NQ_INLINE bool nq_encode_q8_k_block(const nq_format *format, const float *weights, uint8_t *block) {
    const float absmax = nq_compute_absmax(weights, NQ_TILE);
    if (absmax > 0x1.FFFFp127f) return false; /* 127 * scale would overflow */
    const bool is_zero = absmax < 0x1p-120f;  /* 1 / scale would overflow */
    /* NQ_TILE minus the index of each lane's first such weight, so that the maximum over lanes is the first of all. */
    vf distance_to_end = vf_set(0);
    for (int i = NQ_TILE - NQ_LANES; i >= 0; i -= NQ_LANES)
        distance_to_end = vf_select(vf_less(vf_abs(vf_load(weights + i)), vf_set(absmax)), distance_to_end,
                                    vf_from_int(NQ_TILE - i - vi_iota()));
    const float inverse_scale =
        is_zero ? 0 : -127.0f / weights[NQ_TILE - (int)vf_reduce_max(&distance_to_end, NQ_LANES)];
    uint8_t *codes = block + format->codes.low.offset;
    nq_put_f32(block + format->scale_offset, is_zero ? 0 : 1 / inverse_scale);
    NQ_NO_UNROLL_ON_CPU
    for (int i = 0; i < NQ_TILE; i += NQ_RUN) nq_quantize_run_to_int8(weights + i, inverse_scale, false, codes + i);
    NQ_NO_UNROLL_ON_CPU
    for (int g = 0; g < 16; g++)
        nq_put_u16(block + format->sum_offset + 2 * g, (uint16_t)nq_sum_int8_codes(codes + 16 * g, 16));
    return true;
}

/* Stores the SFP byte nearest to weights[i] * inverse_scale in target[i]. */
NQ_INLINE bool nq_encode_sfp_tile(const float *weights, float inverse_scale, uint8_t *target) {
    vi absmax_bits = vi_set(0);
    for (int i = 0; i < NQ_TILE; i += NQ_RUN) {
        vi bytes[NQ_RUN_VECTORS];
        NQ_UNROLL
        for (int v = 0; v < NQ_RUN_VECTORS; v++) {
            vf x = vf_load(weights + i + v * NQ_LANES) * inverse_scale;
            absmax_bits = vi_max(absmax_bits, vf_abs_bits(x));
            bytes[v] = nq_encode_sfp(x);
        }
        vb_store(target + i, vb_from_ints(bytes));
    }
    return nq_is_in_sfp_range(absmax_bits);
}

#endif
