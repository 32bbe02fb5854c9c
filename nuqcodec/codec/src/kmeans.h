/* Exact weighted k-means in one dimension. */
#ifndef NUQCODEC_KMEANS_H
#define NUQCODEC_KMEANS_H

#include <stdbool.h>
#include <stddef.h>

/* Partitions `count` values into k contiguous clusters with the minimum weighted squared error, in
 * O(k count log count) time and O(count) memory, and writes the index of the first value of cluster i to starts[i].
 *
 * `values` must be ascending and scaled to magnitudes near 1, `weights` must be positive, and k <= count < 2^31.
 * is_interrupted(context) is polled periodically. Returns false if it returned true or if an allocation failed. */
bool nq_solve_kmeans(const double *values, const double *weights, size_t count, size_t k, ptrdiff_t *starts,
                     bool (*is_interrupted)(void *context), void *context);

#endif
