// Copies an array of any strides and alignment into a contiguous one. Each of `count` threads copies one ACCESS_TYPE.
//
// Macros: AXIS_COUNT; ACCESS_TYPE, the widest type that the source's address, strides and innermost length allow.
#include "base.cuh"

struct Axis {
    int64_t length, stride; // the stride is in bytes
};
struct Axes {
    Axis innermost_first[AXIS_COUNT];
};

extern "C" __global__ void gather(const char *source, ACCESS_TYPE *destination, uint64_t count, const Axes axes) {
    size_t flat_index = get_global_thread_index();
    if (flat_index >= count) return;
    UNROLLED_FOR(d, AXIS_COUNT) {
        const Axis axis = axes.innermost_first[d];
        source += int64_t(flat_index % axis.length) * axis.stride;
        flat_index /= axis.length;
    }
    destination[get_global_thread_index()] = *(const ACCESS_TYPE *)source;
}
