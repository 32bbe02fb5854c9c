/* The thread pool. Threads claim tasks from an atomic counter. Idle workers spin briefly and then sleep. The caller
 * runs tasks too, so it never waits for a worker to wake. */
#include "thread_pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <time.h>

enum {
    /* An idle worker's spin time: longer than the Python code between two calls, but too short to slow torch. */
    SPIN_NANOSECONDS = 100000,
    /* musl's default stack is too small for the kernels' scratch arrays. */
    STACK_BYTES = 1 << 20,
    /* The number of spin iterations on unfinished tasks before the caller starts to call sched_yield. */
    MAX_SPIN_COUNT = 1000,
};

static atomic_int thread_limit = 1;
static _Thread_local bool is_serial;
static _Thread_local struct openmp_runtime {
    nq_gomp_parallel gomp_parallel;
    int team_size;
} openmp;
static bool is_forked_child;

static struct thread_pool {
    atomic_bool is_busy;
    int worker_count;
    pthread_mutex_t mutex;
    pthread_cond_t work_available;
    atomic_int sleeping_count;
    /* These three fields are stable until every claimed task has finished, so read them only after a claim. */
    nq_task task;
    void *context;
    size_t task_count;
    _Alignas(64) atomic_size_t unclaimed_count;
    _Alignas(64) atomic_size_t unfinished_count;
} pool;

void nq_set_num_threads(int thread_count) { atomic_store(&thread_limit, thread_count); }
void nq_disable_nested_parallelism(void) { is_serial = true; }
void nq_set_openmp_runtime(nq_gomp_parallel gomp_parallel, int team_size) {
    openmp = (struct openmp_runtime){gomp_parallel, team_size};
}

int nq_get_num_threads(void) {
    const int limit = is_serial ? 1 : atomic_load(&thread_limit);
    return openmp.gomp_parallel ? NQ_MIN(limit, openmp.team_size) : limit;
}

static void pause_cpu(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static int64_t get_time_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

static bool run_one_task(void) {
    size_t remaining = atomic_load(&pool.unclaimed_count);
    while (remaining && !atomic_compare_exchange_weak(&pool.unclaimed_count, &remaining, remaining - 1)) {}
    if (!remaining) return false;
    pool.task(pool.context, pool.task_count - remaining);
    atomic_fetch_sub(&pool.unfinished_count, 1);
    return true;
}

/* Workers are numbered from 1; the caller is thread 0. */
static bool has_work(int worker_index) {
    return worker_index < nq_get_num_threads() && atomic_load(&pool.unclaimed_count);
}

static void wait_for_work(int worker_index) {
    for (int64_t start = get_time_ns(); worker_index < nq_get_num_threads() && get_time_ns() - start < SPIN_NANOSECONDS;
         pause_cpu())
        if (has_work(worker_index)) return;
    pthread_mutex_lock(&pool.mutex);
    atomic_fetch_add(&pool.sleeping_count, 1);
    if (!has_work(worker_index)) pthread_cond_wait(&pool.work_available, &pool.mutex);
    atomic_fetch_sub(&pool.sleeping_count, 1);
    pthread_mutex_unlock(&pool.mutex);
}

static void *run_worker(void *argument) {
    for (int worker_index = (int)(intptr_t)argument;;)
        if (!has_work(worker_index) || !run_one_task()) wait_for_work(worker_index);
    return NULL;
}

static void reset_pool(void) {
    pool = (struct thread_pool){.mutex = PTHREAD_MUTEX_INITIALIZER, .work_available = PTHREAD_COND_INITIALIZER};
}

/* A forked child inherits neither the workers nor the OpenMP threads, so GNU's runtime would deadlock. */
static void reset_after_fork(void) { reset_pool(), is_forked_child = true; }

__attribute__((constructor)) static void initialize_pool(void) {
    reset_pool();
    pthread_atfork(NULL, NULL, reset_after_fork);
}

/* If pthread_create fails, the existing threads run all tasks. */
static void start_workers(int target_count) {
    sigset_t all_signals, previous_mask; /* workers block all signals, which then go to the application's threads */
    sigfillset(&all_signals);
    pthread_sigmask(SIG_SETMASK, &all_signals, &previous_mask);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    pthread_t thread;
    while (pool.worker_count < target_count &&
           !pthread_create(&thread, &attributes, run_worker, (void *)(intptr_t)(pool.worker_count + 1)))
        pool.worker_count++;
    pthread_attr_destroy(&attributes);
    pthread_sigmask(SIG_SETMASK, &previous_mask, NULL);
}

typedef struct {
    nq_task task;
    void *context;
    size_t task_count;
    atomic_int free_slots; /* surplus threads return at once: resizing a team would destroy and create threads */
    atomic_size_t next_index;
} openmp_job;

static void run_openmp_tasks(void *argument) {
    openmp_job *job = argument;
    if (atomic_fetch_sub(&job->free_slots, 1) <= 0) return;
    for (size_t index; (index = atomic_fetch_add(&job->next_index, 1)) < job->task_count;)
        job->task(job->context, index);
}

void nq_parallel_for(nq_task task, void *context, size_t task_count) {
    const int thread_count = nq_get_num_threads();
    const bool is_parallel = task_count > 1 && thread_count > 1;
    if (is_parallel && openmp.gomp_parallel && !is_forked_child) {
        openmp.gomp_parallel(run_openmp_tasks, &(openmp_job){task, context, task_count, thread_count, 0},
                             openmp.team_size, 0);
        return;
    }
    if (!is_parallel || atomic_exchange(&pool.is_busy, true)) {
        for (size_t index = 0; index < task_count; index++) task(context, index);
        return;
    }
    if (pool.worker_count < thread_count - 1) start_workers(thread_count - 1);
    pool.task = task, pool.context = context, pool.task_count = task_count;
    atomic_store(&pool.unfinished_count, task_count);
    atomic_store(&pool.unclaimed_count, task_count);
    if (atomic_load(&pool.sleeping_count)) {
        pthread_mutex_lock(&pool.mutex);
        pthread_mutex_unlock(&pool.mutex);
        pthread_cond_broadcast(&pool.work_available);
    }
    while (run_one_task()) {}
    for (int spin_count = 0; atomic_load(&pool.unfinished_count); spin_count += spin_count < MAX_SPIN_COUNT) {
        if (spin_count < MAX_SPIN_COUNT) pause_cpu();
        else sched_yield(); /* the thread that runs the last task may be waiting for this core */
    }
    atomic_store(&pool.is_busy, false);
}
