/* A pool of POSIX threads that runs parallel loops. OpenMP cannot replace it: GNU's runtime hangs after a fork, and
 * Apple's clang has no OpenMP. */
#ifndef NUQCODEC_THREAD_POOL_H
#define NUQCODEC_THREAD_POOL_H

#include "nuqcodec/host.h"

enum { NQ_MAX_THREADS = 1024 };

/* Runs task(context, i) for each i in [0, task_count), on the calling thread and the workers, and returns when all
 * tasks have finished. If another thread is using the pool, the caller runs all of its tasks itself. */
void nq_parallel_for(nq_task task, void *context, size_t task_count);

/* Returns the number of threads that run the calling thread's loops, including the caller. */
int nq_get_num_threads(void);

/* Sets the thread limit for the whole process. */
void nq_set_num_threads(int thread_count);

/* Makes all later loops of the calling thread run serially. */
void nq_disable_nested_parallelism(void);

/* The type of GOMP_parallel, which the OpenMP runtimes of GNU, LLVM and Intel all export. */
typedef void (*nq_gomp_parallel)(void (*body)(void *), void *argument, unsigned thread_count, unsigned flags);

/* Runs the calling thread's loops on its OpenMP team of `team_size` threads instead of the pool, until it is called
 * with a null `gomp_parallel`. After a parallel region, an OpenMP team spins for milliseconds on the cores that the
 * pool's workers would need. */
void nq_set_openmp_runtime(nq_gomp_parallel gomp_parallel, int team_size);

#endif
