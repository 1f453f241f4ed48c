/* Random but valid traffic on several communicators, each with NCCL's threads. Reports what it sent. */
#include <inttypes.h>
#include <pthread.h>
#include <stdlib.h>
#include <time.h>

#include "caller.h"

enum { QUEUE = 2048, MOST_THREADS = 4 };

struct totals {
    uint64_t operations, bytes, in_kernels, duration_ns;
};

struct worker {
    struct comm comm;
    uint64_t seed, operations;
    unsigned network_every;
    struct totals totals[FUNCTIONS];
    struct task queue[QUEUE];
    _Alignas(64) _Atomic uint64_t posted;
    _Alignas(64) _Atomic uint64_t networked;
    _Alignas(64) _Atomic uint64_t watched;
    pthread_t launcher, proxy, profiler;
};

static void rest(void) { nanosleep(&(struct timespec){0, 200000}, NULL); }

static struct task random_task(struct worker *worker, uint64_t *seed) {
    static const unsigned functions[] = {BROADCAST,  REDUCE, ALL_GATHER, REDUCE_SCATTER,
                                         ALL_REDUCE, SEND,   RECV};
    static const char *const algorithms[] = {"RING", "TREE", "NVLS"}, *const protocols[] = {"LL", "LL128",
                                                                                            "SIMPLE"};
    struct task task = {.peer = 1};
    task.function = functions[draw(seed, LENGTH(functions))];
    task.datatype = (unsigned)draw(seed, release->version == 1 ? 10 : DATATYPES);
    task.channels = 1 + (unsigned)draw(seed, 4);
    task.steps = draw(seed, worker->network_every) ? 0 : 3;
    task.count = 1 + draw(seed, UINT64_C(2) << draw(seed, 27));
    task.duration_ns = 1000 + draw(seed, 1000000);
    task.algorithm = algorithms[draw(seed, 3)];
    task.protocol = protocols[draw(seed, 3)];
    struct totals *totals = &worker->totals[task.function];
    bool per_rank = task.function == ALL_GATHER || task.function == REDUCE_SCATTER;
    totals->operations++;
    totals->bytes +=
        task.count * datatype_bytes[task.datatype] * (per_rank ? (uint64_t)worker->comm.size : 1);
    if (task.function != BROADCAST || !broadcast_is_hidden) {
        totals->in_kernels++;
        totals->duration_ns += task.duration_ns;
    }
    return task;
}

/* Posted before the stop, as in NCCL, so that children race with it. */
static void post(struct comm *comm, struct task *task) {
    struct worker *worker = (struct worker *)(void *)comm;
    uint64_t position = atomic_load(&worker->posted);
    while (position >= atomic_load(&worker->networked) + QUEUE ||
           position >= atomic_load(&worker->watched) + QUEUE) {
        rest();
    }
    worker->queue[position % QUEUE] = *task;
    atomic_store_explicit(&worker->posted, position + 1, memory_order_release);
}

static void follow(struct worker *worker, bool network, bool kernels) {
    uint64_t order = worker->seed + 1;
    for (uint64_t position = 0; position < worker->operations;) {
        uint64_t posted = atomic_load(&worker->posted);
        if (posted == position) rest();
        if (network) run_proxy_control(&worker->comm);
        for (; position < posted; position++) {
            if (network) run_network(&worker->comm, &worker->queue[position % QUEUE]);
            if (kernels) run_kernel(&worker->comm, &worker->queue[position % QUEUE], &order);
        }
        if (network) atomic_store(&worker->networked, position);
        if (kernels) atomic_store(&worker->watched, position);
    }
}

static void *be_proxy(void *worker) {
    follow(worker, true, !release->has_profiler_thread);
    return NULL;
}

static void *be_profiler(void *worker) {
    if (release->has_profiler_thread) follow(worker, false, true);
    return NULL;
}

static void *be_launcher(void *argument) {
    struct worker *worker = argument;
    uint64_t seed = worker->seed;
    comm_init(&worker->comm, NULL);
    pthread_create(&worker->proxy, NULL, be_proxy, worker);
    pthread_create(&worker->profiler, NULL, be_profiler, worker);
    for (uint64_t done = 0; done < worker->operations;) {
        struct task tasks[3];
        size_t count = 0, wanted = 1 + draw(&seed, LENGTH(tasks));
        for (; count < wanted && done < worker->operations; done++)
            tasks[count++] = random_task(worker, &seed);
        launch(&worker->comm, tasks, count, post);
    }
    pthread_join(worker->proxy, NULL);
    pthread_join(worker->profiler, NULL);
    plugin->finalize(worker->comm.context);
    return NULL;
}

void stress(FILE *reply, uint64_t seed, unsigned threads, uint64_t operations, unsigned network_every) {
    static struct worker workers[MOST_THREADS];
    if (threads > MOST_THREADS) abort();
    for (unsigned index = 0; index < threads; index++) {
        struct worker *worker = &workers[index];
        *worker = (struct worker){.seed = seed * 1000 + index * 2, .network_every = network_every};
        worker->comm = (struct comm){.hash = 100 + index, .gpu_time = 1000000, .size = 2 << index};
        worker->operations = operations / threads + (index < operations % threads);
        pthread_create(&worker->launcher, NULL, be_launcher, worker);
    }
    for (unsigned index = 0; index < threads; index++) pthread_join(workers[index].launcher, NULL);
    const char *separator = "{";
    for (unsigned function = 0; function < FUNCTIONS; function++) {
        struct totals sum = {0};
        for (struct worker *worker = workers; worker < workers + threads; worker++) {
            sum.operations += worker->totals[function].operations;
            sum.bytes += worker->totals[function].bytes;
            sum.in_kernels += worker->totals[function].in_kernels;
            sum.duration_ns += worker->totals[function].duration_ns;
        }
        if (!sum.operations) continue;
        fprintf(reply,
                "%s\"%s\":{\"operations\":%" PRIu64 ",\"bytes\":%" PRIu64 ",\"in_kernels\":%" PRIu64
                ",\"duration_ns\":%" PRIu64 "}",
                separator, function_names[function], sum.operations, sum.bytes, sum.in_kernels,
                sum.duration_ns);
        separator = ",";
    }
    fprintf(reply, "}");
}
