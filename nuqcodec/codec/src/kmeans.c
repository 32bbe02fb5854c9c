/* Exact 1-D k-means by dynamic programming (DP). Entry (r, n) of the DP table is the minimum squared error of the first
 * n values in r clusters. Its split is the index at which the last of those clusters starts. Splits are monotonic, so
 * divide and conquer fills a row in O(n log n). If the table of splits is too large to store, Hirschberg's method
 * divides the problem. */
#include "kmeans.h"

#include <stdlib.h>

#include "nuqcodec/base.h"

/* Prefix sums use double-double arithmetic, with about 100 bits of precision. With 53 bits, cancellation would erase
 * the error of tight clusters that are far apart. */
typedef struct {
    double high, low;
} double_double;

static inline double_double add_dd(double_double a, double_double b) {
    double high = a.high + b.high, b_virtual = high - a.high;
    return (double_double){high, (a.high - (high - b_virtual)) + (b.high - b_virtual) + (a.low + b.low)};
}
static inline double_double subtract_dd(double_double a, double_double b) {
    return add_dd(a, (double_double){-b.high, -b.low});
}
static inline double_double multiply_dd(double_double a, double b) {
    double high = a.high * b;
    return (double_double){high, fma(a.high, b, -high) + a.low * b};
}
static inline double round_to_double(double_double a) { return a.high + a.low; }

/* The sums of w, w * x and w * x^2 over the values x with weights w that precede an index. */
typedef struct {
    double_double w, wx, wxx;
} prefix_moments;

/* The same sums over one cluster, with x measured from one of the cluster's own values. */
typedef struct {
    double w, wx, wxx;
} cluster_moments;

enum {
    MAX_STORED_SPLITS = 1 << 25, /* the split table's entry limit; it always holds three DP rows */
    POLL_INTERVAL = 1 << 18,     /* DP entries between calls of is_interrupted */
};

typedef struct {
    const double *values, *weights;
    prefix_moments *prefix;
    double *costs[3]; /* the results of the forward and the backward pass, and a scratch row */
    int32_t *splits;
    size_t split_capacity;
    bool (*is_interrupted)(void *context);
    void *context;
    size_t entries_since_poll;
    bool stopped;
} kmeans_solver;

/* One row of the DP table, indexed by the number of values. */
typedef struct {
    double *cost;
    int32_t *split;
} dp_row;

/* A range of values, traversed forward or backward: position p is values[first + direction * p]. */
typedef struct {
    ptrdiff_t first, direction;
} directed_range;

/* Returns the moments of values[begin..end) about `origin`. */
static cluster_moments compute_moments(const kmeans_solver *solver, ptrdiff_t begin, ptrdiff_t end, double origin) {
    const prefix_moments *low = solver->prefix + begin, *high = solver->prefix + end;
    double_double w = subtract_dd(high->w, low->w), wx = subtract_dd(high->wx, low->wx);
    double_double shifted_wx = subtract_dd(wx, multiply_dd(w, origin));
    double_double shifted_wxx =
        subtract_dd(subtract_dd(high->wxx, low->wxx), multiply_dd(add_dd(wx, shifted_wx), origin));
    return (cluster_moments){round_to_double(w), round_to_double(shifted_wx), round_to_double(shifted_wxx)};
}

/* Fills entries low to high of `next`, which has one more cluster than `previous`. The split never decreases as values
 * or clusters are added. So the middle entry's split bounds the splits of both halves, and the previous row's split is
 * a lower bound for each entry. */
static void fill_row(kmeans_solver *solver, directed_range range, dp_row previous, dp_row next, ptrdiff_t low,
                     ptrdiff_t high, ptrdiff_t min_split, ptrdiff_t max_split) {
    while (low <= high) {
        const ptrdiff_t middle = low + (high - low) / 2, last = range.first + range.direction * (middle - 1);
        ptrdiff_t split = NQ_MIN(max_split, middle - 1), best_split = split;
        ptrdiff_t index = range.first + range.direction * split;
        const ptrdiff_t lower_bound = NQ_MAX(min_split, NQ_MIN(previous.split[middle], split));
        const double origin = solver->values[last];
        cluster_moments cluster = range.direction > 0 ? compute_moments(solver, index + 1, last + 1, origin)
                                                      : compute_moments(solver, last, index, origin);
        double min_cost = INFINITY;
        for (; split >= lower_bound; split--, index -= range.direction) {
            double x = solver->values[index] - origin, w = solver->weights[index];
            cluster.w += w, cluster.wx += w * x, cluster.wxx += w * x * x;
            double cost = previous.cost[split] + (cluster.wxx - cluster.wx * cluster.wx / cluster.w);
            best_split = cost < min_cost ? split : best_split;
            min_cost = cost < min_cost ? cost : min_cost;
        }
        next.cost[middle] = min_cost, next.split[middle] = (int32_t)best_split;
        if (low < middle) fill_row(solver, range, previous, next, low, middle - 1, min_split, best_split);
        low = middle + 1, min_split = best_split;
    }
}

/* Fills DP rows 1 to `cluster_count` for the `count` values of `range`, and leaves the costs of the last row in
 * costs[result_index]. Entries that would leave fewer than `reserved_count` values for other clusters are skipped.
 * The splits of row r are stored in row r % stored_rows of solver->splits. */
static void fill_table(kmeans_solver *solver, directed_range range, ptrdiff_t count, ptrdiff_t cluster_count,
                       ptrdiff_t reserved_count, int result_index, ptrdiff_t stored_rows) {
    solver->costs[result_index][0] = 0;
    memset(solver->splits, 0, (count + 1) * sizeof *solver->splits);
    for (ptrdiff_t row = 1; row <= cluster_count && !solver->stopped; row++) {
        const ptrdiff_t high = count - reserved_count - (cluster_count - row);
        const ptrdiff_t low = row == cluster_count && !reserved_count ? high : row;
        dp_row previous = {solver->costs[result_index], solver->splits + (row - 1) % stored_rows * (count + 1)};
        dp_row next = {solver->costs[2], solver->splits + row % stored_rows * (count + 1)};
        fill_row(solver, range, previous, next, low, high, row - 1, row == 1 ? 0 : high - 1);
        if (high < count) next.split[high + 1] = next.split[high];
        solver->costs[2] = previous.cost, solver->costs[result_index] = next.cost;
        if ((solver->entries_since_poll += high - row + 1) > POLL_INTERVAL)
            solver->entries_since_poll = 0, solver->stopped = solver->is_interrupted(solver->context);
    }
}

/* Clusters values[first..first + count). If the table of splits fits in memory, it backtracks through the table.
 * Otherwise it finds the middle split from a forward and a backward pass, and recurses on both sides. */
static void find_cluster_starts(kmeans_solver *solver, ptrdiff_t first, ptrdiff_t count, ptrdiff_t k,
                                ptrdiff_t *starts) {
    if ((size_t)((k + 1) * (count + 1)) <= solver->split_capacity) {
        fill_table(solver, (directed_range){first, 1}, count, k, 0, 0, k + 1);
        for (ptrdiff_t end = count; k && !solver->stopped; k--)
            starts[k - 1] = first + (end = solver->splits[k * (count + 1) + end]);
        return;
    }
    const ptrdiff_t left_k = k / 2, right_k = k - left_k;
    fill_table(solver, (directed_range){first, 1}, count, left_k, right_k, 0, 2);
    fill_table(solver, (directed_range){first + count - 1, -1}, count, right_k, left_k, 1, 2);
    if (solver->stopped) return;
    const double *left_cost = solver->costs[0], *right_cost = solver->costs[1];
    ptrdiff_t best = left_k;
    for (ptrdiff_t split = left_k + 1; split <= count - right_k; split++)
        if (left_cost[split] + right_cost[count - split] < left_cost[best] + right_cost[count - best]) best = split;
    find_cluster_starts(solver, first, best, left_k, starts);
    find_cluster_starts(solver, first + best, count - best, right_k, starts + left_k);
}

bool nq_solve_kmeans(const double *values, const double *weights, size_t count, size_t k, ptrdiff_t *starts,
                     bool (*is_interrupted)(void *context), void *context) {
    const size_t row_length = count + 1;
    const size_t split_capacity = NQ_MAX(3 * row_length, NQ_MIN((k + 1) * row_length, MAX_STORED_SPLITS));
    prefix_moments *prefix = malloc(row_length * sizeof *prefix);
    double *costs = malloc(3 * row_length * sizeof *costs);
    int32_t *splits = malloc(split_capacity * sizeof *splits);
    bool solved = prefix && costs && splits;
    if (solved) {
        kmeans_solver solver = {
            .values = values,
            .weights = weights,
            .prefix = prefix,
            .costs = {costs, costs + row_length, costs + 2 * row_length},
            .splits = splits,
            .split_capacity = split_capacity,
            .is_interrupted = is_interrupted,
            .context = context,
        };
        prefix[0] = (prefix_moments){{0}};
        for (size_t i = 0; i < count; i++) {
            double_double w = {weights[i], 0}, wx = multiply_dd(w, values[i]);
            prefix[i + 1] = (prefix_moments){add_dd(prefix[i].w, w), add_dd(prefix[i].wx, wx),
                                             add_dd(prefix[i].wxx, multiply_dd(wx, values[i]))};
        }
        find_cluster_starts(&solver, 0, (ptrdiff_t)count, (ptrdiff_t)k, starts);
        solved = !solver.stopped;
    }
    free(prefix);
    free(costs);
    free(splits);
    return solved;
}
