/* A synthetic NCCL: it calls a profiler plugin as each release does, with no GPU. For tests and benchmarks.
 */
#pragma once

#include <stdatomic.h>
#include <stdio.h>

#include "../src/abi.h"

#define LENGTH(array) (sizeof(array) / sizeof((array)[0]))

struct release {
    const char *name;
    unsigned version;
    bool group_needs_handle; /* A NULL group silences its operations. */
    bool stops_null_handles;
    bool never_stops_receives;  /* Receive steps get no stop. */
    bool steps_outlive_null_op; /* Steps start and stop even if their ProxyOp's handle is NULL. */
    bool skips_empty_channels;  /* A send or receive announces a channel that it never reports. */
    bool hides_broadcast;       /* A Broadcast gives only its API event, by default. */
    bool has_profiler_thread;
};

/* In the order of v1's numbers. */
enum { BROADCAST, REDUCE, ALL_GATHER, REDUCE_SCATTER, ALL_REDUCE, SEND = 6, RECV, ALL_TO_ALL, FUNCTIONS };
enum { INT8, FLOAT32 = 7, DATATYPES = 12, MOST_CHANNELS = 256, MOST_FUSED = 64 };

extern const char *const function_names[FUNCTIONS], *const datatype_names[DATATYPES];
extern const unsigned datatype_bytes[DATATYPES];

extern const struct release *release;
extern const struct profiler *plugin;
extern int mask;
extern bool broadcast_is_hidden;

struct comm {
    void *context;
    uint64_t hash, gpu_time, sequences[FUNCTIONS], running_total;
    int size, rank;
};

enum fault { NO_FAULT, NEVER_RUNS, NEVER_ENDS, LOSES_A_CHANNEL, ZERO_TIME, BACKWARDS, TOO_LONG, REPEATS };
enum path { ORDINARY, COPY_ENGINE, API_ONLY, CAPTURED };

struct task {
    unsigned function, datatype, channels, steps;
    uint64_t count, duration_ns;
    int peer;
    const char *algorithm, *protocol;
    enum fault fault;
    enum path path;
    bool through_neighbour; /* Its network work arrives as another process's does under PXN. */
    /* Filled in as it is launched. */
    int mask;
    void *call, *handle;
    uint64_t gpu_start;
};

const char *load_plugin(const char *path, const char *release_name);
void unload_plugin(void);
void *plugin_function(const char *name);

void comm_init(struct comm *comm, const char *name);

/* The caller's and launcher's part. `before_stop` may run children before their parents have stopped. */
void launch(struct comm *comm, struct task *tasks, size_t count,
            void (*before_stop)(struct comm *, struct task *));
/* The proxy thread's part, and the part of whichever thread watches the GPU. `order` shuffles the channels.
 */
void run_network(struct comm *comm, struct task *task);
void run_kernel(struct comm *comm, struct task *task, uint64_t *order);
void run_proxy_control(struct comm *comm);

/* One call of startEvent, with the release's own layout. */
void *start_bare(void *context, uint64_t type, void *parent);
void *start_task(struct comm *comm, const struct task *task, void *group);
void *start_kernel(void *context, void *parent, unsigned channel, uint64_t gpu_time);
void *start_proxy_op(void *context, void *parent, const struct proxy_op_fields *fields);
void *start_proxy_step(void *context, void *parent, int step);

/* Each writes one line of JSON. */
void stress(FILE *reply, uint64_t seed, unsigned threads, uint64_t operations, unsigned network_every);
void chaos(FILE *reply, uint64_t seed, unsigned threads, uint64_t calls);

static inline uint64_t draw(uint64_t *state, uint64_t below) {
    *state = *state * 6364136223846793005u + 1442695040888963407u;
    return (*state >> 32) * below >> 32;
}
