/* Converts between float32 and SFP, one value per lane. sfp_bytes.h defines the format. */
#ifndef NUQCODEC_FORMATS_SFP_H
#define NUQCODEC_FORMATS_SFP_H

#include "sfp_bytes.h"

/* Returns whether every lane is at most NQ_SFP_MAX and not NaN. `abs_bits` holds the float32 bits of magnitudes. */
NQ_INLINE bool nq_is_in_sfp_range(vi abs_bits) { return !vi_any((vf_to_bits(vf_set(NQ_SFP_MAX)) - abs_bits) >> 31); }

/* Returns the magnitude code nearest to |x|, ties to even. Saturates at NQ_SFP_MAX. */
NQ_INLINE vi nq_encode_sfp_magnitude(vf x) {
    vi rebiased = vi_min(vf_abs_bits(x), vf_to_bits(vf_set(NQ_SFP_MAX))) - NQ_SFP_BIAS_BITS;
    /* The part above 2^-7 counts double, since codes are twice as dense there. The result has 21 fraction bits. */
    vi fixed_point_code = rebiased + vi_max(rebiased - (16 << 23), vi_set(0));
    vi code = (fixed_point_code + 0xFFFFF + (fixed_point_code >> 21 & 1)) >> 21;
    /* Magnitudes up to half of the smallest nonzero value round to zero. */
    return vi_max(code, vi_set(1)) & vf_less(vf_set(0x1.4p-24f), vf_abs(x));
}

/* Returns the SFP byte nearest to x, sign-extended. It is never 0x80 (negative zero), which gemma.cpp reserves. */
NQ_INLINE vi nq_encode_sfp(vf x) {
    vi magnitude_code = nq_encode_sfp_magnitude(x);
    return magnitude_code | ((vf_to_bits(x) & -magnitude_code) >> 31 & -128);
}

/* Returns the value of a magnitude code in [0, 127]. */
NQ_INLINE vf nq_decode_sfp_magnitude(vi code) {
    return vf_from_bits((((code + vi_min(code, vi_set(64))) << 20) + NQ_SFP_BIAS_BITS) & -code >> 31);
}

/* Returns the SFP value nearest to x, as a float32. */
NQ_INLINE vf nq_round_to_sfp(vf x) { return vf_copy_sign(nq_decode_sfp_magnitude(nq_encode_sfp_magnitude(x)), x); }

#endif
