/* The benchmark's baseline: it asks for the same events as our plugin, and does nothing with them. */
#include <stdlib.h>
#include <string.h>

#include "../src/abi.h"

static int init(void **context, uint64_t hash, int *mask, const char *name, int nodes, int size, int rank,
                void *logger) {
    (void)hash, (void)name, (void)nodes, (void)size, (void)rank, (void)logger;
    const char *mode = getenv("GPUPROF_NCCL");
    *context = mask;
    *mask = EVENT_GROUP | EVENT_COLL | EVENT_P2P;
    if (mode && strcmp(mode, "timing") == 0)
        *mask |= EVENT_PROXY_OP | EVENT_PROXY_STEP | EVENT_KERNEL_CHANNEL;
    return 0;
}

static int start(void *context, void **handle, const void *descriptor) {
    (void)descriptor;
    *handle = context;
    return 0;
}

static int stop(void *handle) {
    (void)handle;
    return 0;
}

static int state(void *handle, int number, const union state_arguments *arguments) {
    (void)handle, (void)number, (void)arguments;
    return 0;
}

const struct profiler ncclProfiler_v7 = {"empty", {.v5 = init}, start, stop, state, stop};
