// Wrappers of the sm_90a instructions that wgmma_f16.cu uses: mbarrier, cp.async, clusters and wgmma.
#pragma once

#include "../common/base.cuh"

NQ_INLINE uint32_t get_shared_address(const void *pointer) { return uint32_t(__cvta_generic_to_shared(pointer)); }

// Orders ordinary accesses to shared memory, which include cp.async, before those of wgmma and cp.async.bulk.
NQ_INLINE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Starts a copy of 4 or 16 bytes from global to shared memory. Only the larger size can bypass L1.
template <int BYTES> NQ_INLINE void start_async_copy(void *destination, const void *source) {
    const uint32_t address = get_shared_address(destination);
    if (BYTES == 16) asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address), "l"(source));
    else asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(address), "l"(source));
}

// Returns true in one lane of the warp.
NQ_INLINE bool elect_lane() {
    int is_elected;
    asm volatile("{.reg .pred elected; elect.sync _|elected, 0xFFFFFFFF; selp.b32 %0, 1, 0, elected;}"
                 : "=r"(is_elected));
    return is_elected;
}

// Must be in shared memory. A bulk copy may use it only after init and fence_async_proxy.
struct Mbarrier {
    uint64_t state;

    __device__ void init(int arrival_count) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(get_shared_address(this)), "r"(arrival_count)
                     : "memory");
    }
    __device__ void arrive() {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(get_shared_address(this)) : "memory");
    }
    // Arrives once all of this thread's earlier start_async_copy calls have completed.
    __device__ void arrive_after_async_copies() {
        asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(get_shared_address(this)) : "memory");
    }
    // Arrives, and starts a copy from global to shared memory. The phase completes only once the copy has.
    __device__ void start_bulk_copy(void *destination, const void *source, int byte_count) {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%3], %2;"
                     "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                     :
                     : "r"(get_shared_address(destination)), "l"(source), "r"(byte_count), "r"(get_shared_address(this))
                     : "memory");
    }
    __device__ void wait_for_phase(uint32_t parity) {
        asm volatile(
            "{.reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again;}"
            :
            : "r"(get_shared_address(this)), "r"(parity)
            : "memory");
    }
};

// Unlike the default cluster barrier, this orders only shared memory, and so does not wait for earlier global stores.
NQ_INLINE void sync_cluster() {
    asm volatile("fence.release.sync_restrict::shared::cta.cluster;"
                 "barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::
                     : "memory");
}

// Distributed shared memory: loads from the address in block `block_rank` that corresponds to `local_pointer`.
NQ_INLINE float4 load_from_cluster_block(const float *local_pointer, int block_rank) {
    float4 v;
    asm volatile(
        "{.reg .u32 at; mapa.shared::cluster.u32 at, %4, %5; ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [at];}"
        : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w)
        : "r"(get_shared_address(local_pointer)), "r"(block_rank));
    return v;
}

// Returns the matrix descriptor of a B operand made of 8 x 16-byte core matrices. The strides are the bytes
// between core matrices along K (the leading dimension byte offset) and along the rows (the stride dimension's).
NQ_INLINE uint64_t make_smem_descriptor(const void *start, int k_stride, int row_stride) {
    const int low_word = (get_shared_address(start) & 0x3FFFF) >> 4 | k_stride >> 4 << 16;
    return uint32_t(mark_warp_uniform(low_word)) | uint64_t(row_stride >> 4) << 32;
}

// A descriptor's flag for rows of 128 bytes in which chunk c, of 16 bytes, is stored at c ^ row % 8. The operand must
// be aligned to 1024 bytes, and its k_stride is ignored.
constexpr uint64_t SWIZZLE_128_BYTES = 1ull << 62;

// The asm operand lists for the accumulators of wgmma m64nNk16, where the suffix is N.
#define WGMMA_REGISTERS_16 "%5, %6, %7, %8, %9, %10, %11, %12"
#define WGMMA_REGISTERS_32 WGMMA_REGISTERS_16 ", %13, %14, %15, %16, %17, %18, %19, %20"
#define WGMMA_REGISTERS_48 WGMMA_REGISTERS_32 ", %21, %22, %23, %24, %25, %26, %27, %28"
#define WGMMA_REGISTERS_64 WGMMA_REGISTERS_48 ", %29, %30, %31, %32, %33, %34, %35, %36"
#define WGMMA_REGISTERS_80 WGMMA_REGISTERS_64 ", %37, %38, %39, %40, %41, %42, %43, %44"
#define WGMMA_REGISTERS_96 WGMMA_REGISTERS_80 ", %45, %46, %47, %48, %49, %50, %51, %52"
#define WGMMA_REGISTERS_112 WGMMA_REGISTERS_96 ", %53, %54, %55, %56, %57, %58, %59, %60"
#define WGMMA_REGISTERS_128 WGMMA_REGISTERS_112 ", %61, %62, %63, %64, %65, %66, %67, %68"
#define WGMMA_REGISTERS_144 WGMMA_REGISTERS_128 ", %69, %70, %71, %72, %73, %74, %75, %76"
#define WGMMA_REGISTERS_160 WGMMA_REGISTERS_144 ", %77, %78, %79, %80, %81, %82, %83, %84"
#define WGMMA_REGISTERS_176 WGMMA_REGISTERS_160 ", %85, %86, %87, %88, %89, %90, %91, %92"
#define WGMMA_REGISTERS_192 WGMMA_REGISTERS_176 ", %93, %94, %95, %96, %97, %98, %99, %100"
#define WGMMA_REGISTERS_208 WGMMA_REGISTERS_192 ", %101, %102, %103, %104, %105, %106, %107, %108"
#define WGMMA_REGISTERS_224 WGMMA_REGISTERS_208 ", %109, %110, %111, %112, %113, %114, %115, %116"
#define WGMMA_REGISTERS_240 WGMMA_REGISTERS_224 ", %117, %118, %119, %120, %121, %122, %123, %124"
#define WGMMA_REGISTERS_256 WGMMA_REGISTERS_240 ", %125, %126, %127, %128, %129, %130, %131, %132"
#define WGMMA_GROUP(i) "+f"(d[i][0]), "+f"(d[i][1]), "+f"(d[i][2]), "+f"(d[i][3])
#define WGMMA_OUTPUTS_16 WGMMA_GROUP(0), WGMMA_GROUP(1)
#define WGMMA_OUTPUTS_32 WGMMA_OUTPUTS_16, WGMMA_GROUP(2), WGMMA_GROUP(3)
#define WGMMA_OUTPUTS_48 WGMMA_OUTPUTS_32, WGMMA_GROUP(4), WGMMA_GROUP(5)
#define WGMMA_OUTPUTS_64 WGMMA_OUTPUTS_48, WGMMA_GROUP(6), WGMMA_GROUP(7)
#define WGMMA_OUTPUTS_80 WGMMA_OUTPUTS_64, WGMMA_GROUP(8), WGMMA_GROUP(9)
#define WGMMA_OUTPUTS_96 WGMMA_OUTPUTS_80, WGMMA_GROUP(10), WGMMA_GROUP(11)
#define WGMMA_OUTPUTS_112 WGMMA_OUTPUTS_96, WGMMA_GROUP(12), WGMMA_GROUP(13)
#define WGMMA_OUTPUTS_128 WGMMA_OUTPUTS_112, WGMMA_GROUP(14), WGMMA_GROUP(15)
#define WGMMA_OUTPUTS_144 WGMMA_OUTPUTS_128, WGMMA_GROUP(16), WGMMA_GROUP(17)
#define WGMMA_OUTPUTS_160 WGMMA_OUTPUTS_144, WGMMA_GROUP(18), WGMMA_GROUP(19)
#define WGMMA_OUTPUTS_176 WGMMA_OUTPUTS_160, WGMMA_GROUP(20), WGMMA_GROUP(21)
#define WGMMA_OUTPUTS_192 WGMMA_OUTPUTS_176, WGMMA_GROUP(22), WGMMA_GROUP(23)
#define WGMMA_OUTPUTS_208 WGMMA_OUTPUTS_192, WGMMA_GROUP(24), WGMMA_GROUP(25)
#define WGMMA_OUTPUTS_224 WGMMA_OUTPUTS_208, WGMMA_GROUP(26), WGMMA_GROUP(27)
#define WGMMA_OUTPUTS_240 WGMMA_OUTPUTS_224, WGMMA_GROUP(28), WGMMA_GROUP(29)
#define WGMMA_OUTPUTS_256 WGMMA_OUTPUTS_240, WGMMA_GROUP(30), WGMMA_GROUP(31)
// The inputs are declared read-write only so that they are operands %0 to %4 for every N.
#define ISSUE_WGMMA_IF_N_IS(n)                                                                                         \
    if constexpr (WGMMA_N == n)                                                                                        \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.f16.f16 {" WGMMA_REGISTERS_##n                        \
                 "}, {%0, %1, %2, %3}, %4, 1, 1, 1, 0;"                                                                \
                 : "+r"(a[0]), "+r"(a[1]), "+r"(a[2]), "+r"(a[3]), "+l"(b_descriptor), WGMMA_OUTPUTS_##n)

// The warpgroup starts d[64, WGMMA_N] += A[64, 16] @ B[WGMMA_N, 16]^T, with A in registers and B in shared memory.
template <int WGMMA_N> NQ_INLINE void issue_wgmma(uint32_t a[4], uint64_t b_descriptor, float (*d)[4]) {
    ISSUE_WGMMA_IF_N_IS(16);
    ISSUE_WGMMA_IF_N_IS(32);
    ISSUE_WGMMA_IF_N_IS(48);
    ISSUE_WGMMA_IF_N_IS(64);
    ISSUE_WGMMA_IF_N_IS(80);
    ISSUE_WGMMA_IF_N_IS(96);
    ISSUE_WGMMA_IF_N_IS(112);
    ISSUE_WGMMA_IF_N_IS(128);
    ISSUE_WGMMA_IF_N_IS(144);
    ISSUE_WGMMA_IF_N_IS(160);
    ISSUE_WGMMA_IF_N_IS(176);
    ISSUE_WGMMA_IF_N_IS(192);
    ISSUE_WGMMA_IF_N_IS(208);
    ISSUE_WGMMA_IF_N_IS(224);
    ISSUE_WGMMA_IF_N_IS(240);
    ISSUE_WGMMA_IF_N_IS(256);
}

// Keeps the compiler from moving accesses to a register across the start or the end of the asynchronous wgmma.
NQ_INLINE void fence_operand(float &value) { asm volatile("" : "+f"(value)::"memory"); }
NQ_INLINE void fence_operand(uint32_t &value) { asm volatile("" : "+r"(value)::"memory"); }

NQ_INLINE void fence_wgmma() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
NQ_INLINE void commit_wgmma() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
NQ_INLINE void wait_for_wgmma() { asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory"); }
