/* Calls in no sensible order, from several threads, with handles that are stale, swapped, damaged or NULL. */
#include <inttypes.h>
#include <pthread.h>
#include <unistd.h>

#include "caller.h"

enum { HANDLES = 64, CONTEXTS = 8, MOST_THREADS = 8 };

static _Atomic(void *) handles[HANDLES], contexts[CONTEXTS];
static _Atomic uint64_t handles_given;

struct share {
    uint64_t seed, calls;
};

static uint64_t any_number(uint64_t *seed) {
    uint64_t high = draw(seed, UINT32_MAX), low = draw(seed, UINT32_MAX);
    return (high << 32 | low) >> draw(seed, 64);
}

static void *spoil(uint64_t *seed, void *value) {
    switch (draw(seed, 16)) {
    case 0:
        return NULL;
    case 1:
        return (void *)(uintptr_t)any_number(seed);
    case 2:
        return (void *)((uintptr_t)value ^ (uintptr_t)1 << draw(seed, 64));
    case 3:
        return atomic_load(&handles[draw(seed, HANDLES)]);
    default:
        return value;
    }
}

static void *start_anything(uint64_t *seed, void *context, void *parent) {
    static const char *const names[] = {"RING", "", "AGxLL_R", "quote\"d",
                                        "a_name_that_is_far_too_long_for_any_label"};
    struct comm comm = {context, .size = (int)draw(seed, 9), .rank = (int)draw(seed, 3)};
    struct task task = {(unsigned)draw(seed, FUNCTIONS), .call = parent};
    struct proxy_op_fields fields = {getpid() + (int)draw(seed, 2), .is_send = (int)draw(seed, 2)};
    switch (draw(seed, 6)) {
    case 0:
        task.datatype = (unsigned)draw(seed, DATATYPES);
        task.channels = (unsigned)draw(seed, 3);
        task.count = any_number(seed);
        task.algorithm = names[draw(seed, LENGTH(names))];
        task.protocol = names[draw(seed, LENGTH(names))];
        return start_task(&comm, &task, parent);
    case 1:
    case 2:
        return start_kernel(context, parent, (unsigned)draw(seed, MOST_CHANNELS), any_number(seed));
    case 3:
        return start_proxy_op(context, parent, &fields);
    case 4:
        return start_proxy_step(context, parent, (int)any_number(seed));
    default:
        return start_bare(context, UINT64_C(1) << draw(seed, release->version < 5 ? 8 : 20), parent);
    }
}

static void *misbehave(void *argument) {
    struct share *share = argument;
    uint64_t *seed = &share->seed;
    for (uint64_t call = 0; call < share->calls; call++) {
        _Atomic(void *) *place = &contexts[draw(seed, CONTEXTS)];
        void *context = spoil(seed, atomic_load(place));
        void *handle = spoil(seed, atomic_load(&handles[draw(seed, HANDLES)]));
        uint64_t choice = draw(seed, 1000);
        if (choice < 450) {
            void *started = start_anything(seed, context, handle);
            if (!started) continue;
            atomic_store(&handles[draw(seed, HANDLES)], started);
            atomic_fetch_add(&handles_given, 1);
        } else if (choice < 700) {
            plugin->stop(handle);
        } else if (choice < 996) {
            union state_arguments arguments = {any_number(seed)};
            int state = draw(seed, 3) ? (int)draw(seed, 36) - 2 : STATE_KERNEL_END;
            plugin->state(handle, state, draw(seed, 8) ? &arguments : NULL);
        } else if (choice < 997) {
            plugin->finalize(context);
        } else {
            struct comm comm = {.hash = any_number(seed), .size = (int)draw(seed, 9) - 1};
            comm_init(&comm, "\xff\"\\\n");
            plugin->finalize(atomic_exchange(place, comm.context));
        }
    }
    return NULL;
}

void chaos(FILE *reply, uint64_t seed, unsigned threads, uint64_t calls) {
    pthread_t running[MOST_THREADS];
    struct share shares[MOST_THREADS];
    if (threads > MOST_THREADS) threads = MOST_THREADS;
    for (unsigned index = 0; index < threads; index++) {
        shares[index] = (struct share){seed * 1000 + index, calls / threads};
        pthread_create(&running[index], NULL, misbehave, &shares[index]);
    }
    for (unsigned index = 0; index < threads; index++) pthread_join(running[index], NULL);
    fprintf(reply, "{\"handles\":%" PRIu64 "}", atomic_load(&handles_given));
}
