// Threads. A kernel is a series of phases; in each, the workers claim tasks until none is left and
// then meet at a barrier. The threads are PyTorch's own OpenMP pool, lent to us at load time: a
// second pool would fight the first for the cores whenever one of them spins between calls.
#pragma once
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "simd.h"

enum { MAX_WORKERS = 256, SPINS_BEFORE_YIELD = 2000 };

static struct {
    void (*parallel)(void (*body)(void *), void *data, unsigned threads, unsigned flags);
    int (*thread_id)(void);
    int (*thread_count)(void);
} openmp;

void pvlm_use_openmp(void *parallel, void *thread_id, void *thread_count) {
    openmp.parallel = parallel, openmp.thread_id = thread_id, openmp.thread_count = thread_count;
}

typedef struct Worker Worker;
typedef void Kernel(Worker *worker, const void *arguments);
typedef struct { _Alignas(128) atomic_llong value; } Counter;  // a cache line to itself

typedef struct {
    Kernel *kernel;
    const void *arguments;
    char *scratch;
    size_t private_bytes;
    Counter arrived, phase, claimed[MAX_WORKERS];
} Team;

struct Worker {
    Team *team;
    int id, count;
    int shares_done;  // in this phase
    void *scratch;    // this worker's alone
};

// Each worker walks its own contiguous share, which keeps its reads sequential, and then helps with
// the others', so that a slow or descheduled core does not hold up the phase.
static bool claim(Worker *worker, int64_t tasks, int64_t *task) {
    for (; worker->shares_done < worker->count; worker->shares_done++) {
        int owner = (worker->id + worker->shares_done) % worker->count;
        *task = tasks * owner / worker->count +
                atomic_fetch_add_explicit(&worker->team->claimed[owner].value, 1, memory_order_relaxed);
        if (*task < tasks * (owner + 1) / worker->count) return true;
    }
    return false;
}

static void barrier(Worker *worker) {
    Team *team = worker->team;
    long long phase = team->phase.value;
    worker->shares_done = 0;
    if (++team->arrived.value == worker->count) {
        for (int i = 0; i < worker->count; i++)
            atomic_store_explicit(&team->claimed[i].value, 0, memory_order_relaxed);
        team->arrived.value = 0;
        team->phase.value++;
    }
    for (int64_t spins = 0; team->phase.value == phase; spins++) {
        if (spins < SPINS_BEFORE_YIELD) relax();
        else sched_yield();
    }
}

static void enter(void *data) {
    Team *team = data;
    Worker worker = {.team = team, .count = 1};
    if (openmp.parallel) worker.id = openmp.thread_id(), worker.count = openmp.thread_count();
    worker.scratch = team->scratch + worker.id * team->private_bytes;
    team->kernel(&worker, team->arguments);
}

static void *allocate(size_t bytes) { return aligned_alloc(128, (bytes / 128 + 1) * 128); }

// False when memory ran out.
static bool run(Kernel *kernel, const void *arguments, int threads, size_t private_bytes) {
    threads = MAX(1, MIN(threads, MAX_WORKERS));
    Team team;  // not zeroed as a whole: most of it is counters that no worker will use
    team.kernel = kernel, team.arguments = arguments;
    team.private_bytes = CEIL_DIV(private_bytes, 128) * 128;
    team.scratch = allocate(threads * team.private_bytes);
    if (!team.scratch) return false;
    atomic_init(&team.arrived.value, 0), atomic_init(&team.phase.value, 0);
    for (int i = 0; i < threads; i++) atomic_init(&team.claimed[i].value, 0);
    if (openmp.parallel) openmp.parallel(enter, &team, threads, 0);
    else enter(&team);
    free(team.scratch);
    return true;
}
