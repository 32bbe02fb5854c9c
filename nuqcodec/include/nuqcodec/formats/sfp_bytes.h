/* The definition of SFP, gemma.cpp's 8-bit float, and its conversion to bfloat16 with byte vectors only.
 *
 * An SFP byte is a sign bit and a 7-bit magnitude code k, which increases with the magnitude:
 *
 *   k = 0        zero
 *   k = 1..63    two mantissa bits, from 1.25 * 2^-23
 *   k = 64..127  three mantissa bits, from 2^-7 to 1.875
 *
 * So k + min(k, 64) is an unsigned E5M3 float: five bits of exponent, counted from 2^-23, above three bits of
 * mantissa. Those are the top bits of a float32, apart from the exponent bias. */
#ifndef NUQCODEC_FORMATS_SFP_BYTES_H
#define NUQCODEC_FORMATS_SFP_BYTES_H

#define NQ_SFP_MAX 1.875f
#define NQ_SFP_BIAS_BITS (104 << 23) /* the float32 bits of 2^-23 */

/* Returns floor(log2(magnitude)) + 23 for a nonzero magnitude code. */
NQ_INLINE int nq_get_sfp_exponent(int magnitude_code) { return (magnitude_code + NQ_MIN(magnitude_code, 64)) >> 3; }

NQ_INLINE vb nq_convert_sfp_to_e5m3(vb magnitude_codes) {
    return vb_add(magnitude_codes, vb_min(magnitude_codes, vb_set(64)));
}

/* Converts 32 SFP bytes exactly, and returns the upper and lower bytes of the bfloat16 values separately. */
NQ_INLINE void nq_convert_sfp_to_bf16(vb bytes, vb *upper, vb *lower) {
    static const uint8_t bias_table[16] = {0, NQ_SFP_BIAS_BITS >> 24};
    vb magnitude_codes = vb_and(bytes, vb_set(127)), e5m3 = nq_convert_sfp_to_e5m3(magnitude_codes);
    vb bias_unless_zero = vb_lookup(vb_broadcast_128(bias_table), vb_min(magnitude_codes, vb_set(1)));
    *upper = vb_or(vb_add(vb_extract_field(e5m3, 4, 4, 0), bias_unless_zero), vb_and(bytes, vb_set(128)));
    *lower = vb_extract_field(e5m3, 0, 4, 4);
}

#endif
