/* Converts NUQ's lookup tables to int16, for lookups in registers.
 *
 * A NUQ group is 256 weights: a table of 16 centroids in SFP, an 8-bit float, and then 256 4-bit indices. The tables of
 * up to 16 consecutive groups become block floating point: int16 entries with one power-of-two scale. Each entry is
 * its signed 4-bit mantissa times 2^-d, where d is its exponent's distance below the largest exponent. */
#ifndef NUQCODEC_CPU_NUQ_SFP_NUQ_TABLES_H
#define NUQCODEC_CPU_NUQ_SFP_NUQ_TABLES_H

#include "nuqcodec/formats/sfp_bytes.h"

enum { NQ_MAX_SEGMENT_GROUPS = 16 }; /* groups that share one scale */

/* Centroid c of group g is scale * entries[g][c]. AVX-512 looks up whole int16 entries. The other ISAs have only byte
 * lookups, so they store the low and the high bytes separately. */
typedef struct {
    union {
        int16_t entries[NQ_MAX_SEGMENT_GROUPS][16];
        struct {
            uint8_t low_bytes[NQ_MAX_SEGMENT_GROUPS][16], high_bytes[NQ_MAX_SEGMENT_GROUPS][16];
        };
    } NQ_ALIGNED;
    float scale;
} nq_i16_tables;

/* The scale gives the largest entry a 12-bit magnitude. With activations of 14-bit magnitude, the at most 32 products
 * that a lane sums within a group then fit in int32. */
NQ_INLINE void nq_convert_nuq_tables(const uint8_t *groups, size_t group_count, nq_i16_tables *tables) {
    /* The bytes of 2^-d in Q15 fixed point, indexed by d. */
    static const uint8_t power_high_bytes[16] = {127, 64, 32, 16, 8, 4, 2, 1};
    static const uint8_t power_low_bytes[16] = {255, 0, 0, 0, 0, 0, 0, 0, 128, 64, 32, 16, 8};
    vb max_magnitudes = vb_set(0);
    for (size_t group = 0; group < group_count; group++)
        max_magnitudes =
            vb_max(max_magnitudes, vb_and(vb_broadcast_128(groups + group * nq_NUQ.block_bytes), vb_set(127)));
    const int max_exponent = nq_get_sfp_exponent(vb_reduce_max_16(max_magnitudes));
    nq_put_u32(&tables->scale, NQ_SFP_BIAS_BITS + (max_exponent - 11) * (1 << 23)); /* as float32 bits */
    for (size_t group = 0; group < group_count; group += sizeof(vb) / 16) {
        vb centroids =
            vb_load_strided(groups + group * nq_NUQ.block_bytes, nq_NUQ.block_bytes, group_count - 1 - group);
        if (NQ_HAS_LOOKUP_I16) centroids = vb_permute_for_interleave(centroids);
        /* `e5m3` has the exponent in bits 3 to 7 and the mantissa, without its leading one, in bits 0 to 2. */
        const vb magnitudes = vb_and(centroids, vb_set(127)), e5m3 = nq_convert_sfp_to_e5m3(magnitudes);
        const vb mantissas = vb_apply_sign(vb_or(vb_and(e5m3, vb_set(7)), vb_set(8)), magnitudes); /* 0 stays 0 */
        const vb shifts =
            vb_min(vb_extract_field(vb_subtract(vb_set(8 * max_exponent + 7), e5m3), 3, 5, 0), vb_set(15));
        vb powers[2], entries[2];
        vb_interleave(vb_lookup(vb_broadcast_128(power_low_bytes), shifts),
                      vb_lookup(vb_broadcast_128(power_high_bytes), shifts), powers);
        vb_interleave(vb_set(0), vb_apply_sign(mantissas, centroids), entries);
        NQ_UNROLL
        for (int i = 0; i < 2; i++) entries[i] = vb_multiply_q15(entries[i], powers[i]);
#if NQ_HAS_LOOKUP_I16
        vb_store(tables->entries[group], entries[0]), vb_store(tables->entries[group + 4], entries[1]);
#else
        vb low_bytes, high_bytes;
        vb_deinterleave(entries, &low_bytes, &high_bytes);
        vb_store(tables->low_bytes[group], low_bytes), vb_store(tables->high_bytes[group], high_bytes);
#endif
    }
}

#endif
