// Programmatic dependent launch (PDL), on sm_90 and later.
//
// In a CUDA graph, the host may make the edge from the previous kernel programmatic, so that this kernel starts before
// that one has finished. Until it has called wait_for_previous_kernel, a kernel may rely on nothing in global memory
// except prepared weights, and must write nothing there. Outside graphs both functions have no effect.
#pragma once

#include "base.cuh"

NQ_INLINE void wait_for_previous_kernel() {
#if TARGET_ARCH >= 90
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

NQ_INLINE void launch_dependent_kernels() {
#if TARGET_ARCH >= 90
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}
