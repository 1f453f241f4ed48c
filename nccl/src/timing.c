#include "timing.h"

#include <string.h>

#include "counters.h"
#include "process.h"
#include "ring.h"
#include "slots.h"

enum { MOST_IN_FLIGHT = 16384 };
/* NCCL may launch the kernel before it reports the operation, and the coarse clock lags. */
#define PLAUSIBLE_EXCESS_NS SECOND
/* How long to wait for more children where their number is not known. */
#define QUIET_NS SECOND

struct flight {
    _Alignas(64) _Atomic uint64_t state;
    _Atomic token context;
    _Atomic uint64_t packed, position, bytes, queued_at;
    _Atomic uint32_t launch;
    _Atomic int32_t ranks;
    _Atomic uint8_t clock, expected_children;
    _Atomic uint32_t
        overtaken; /* The sweep's mark. It names the event, since the slot can change hands meanwhile. */

    /* One of NCCL's threads reports all of an operation's children, so these need no atomic arithmetic. */
    _Alignas(64) _Atomic uint64_t first_start;
    _Atomic uint64_t last_end, open_channels[4];
    _Atomic uint16_t children_started, children_ended;
    /* The sweep's own. */
    _Atomic uint16_t ended_when_swept;
    _Atomic uint64_t quiet_since;
};
_Static_assert(sizeof(struct flight) == 128, "two cache lines");

static bool looks_over(void *slot);
static void evict(void *slot, uint64_t serial);

static struct flight flights[MOST_IN_FLIGHT];
static _Alignas(64) _Atomic uint64_t next_serial;
static const struct pool pool = {&next_serial, flights, MOST_IN_FLIGHT, sizeof *flights, looks_over, evict};

token timing_begin(struct communicator *communicator, token context, uint64_t packed, uint64_t position,
                   uint64_t bytes, unsigned channels) {
    uint64_t serial;
    struct flight *flight = slot_claim(&pool, &serial);
    if (RARELY(!flight)) {
        count_drop(DROP_TABLE_FULL);
        return 0;
    }
    uint8_t clock = GET(communicator->clock);
    SET(flight->context, context);
    SET(flight->packed, packed);
    SET(flight->position, position);
    SET(flight->bytes, bytes);
    SET(flight->queued_at, clock_ns(CLOCK_MONOTONIC_COARSE));
    SET(flight->launch, GET(communicator->launch));
    SET(flight->ranks, GET(communicator->size));
    SET(flight->clock, clock);
    SET(flight->expected_children, (uint8_t)channels);
    SET(flight->first_start, clock == CLOCK_HOST_PROXY ? now_ns() : UINT64_MAX);
    SET(flight->last_end, 0);
    for (size_t word = 0; word < LENGTH(flight->open_channels); word++) SET(flight->open_channels[word], 0);
    SET(flight->children_started, 0);
    SET(flight->children_ended, 0);
    SET(flight->ended_when_swept, 0);
    SET(flight->overtaken, 0);
    slot_open(flight, serial);
    return make_token(KIND_OPERATION, 0, serial);
}

/* By the convention of nccl-tests. UNKNOWN_BYTES if that needs a number of ranks that we were not told. */
static uint64_t bus_bytes(unsigned function, uint64_t bytes, uint64_t ranks) {
    switch (function) {
    case ALL_REDUCE:
        return ranks ? 2 * bytes - 2 * bytes / ranks : UNKNOWN_BYTES;
    case ALL_GATHER:
    case REDUCE_SCATTER:
    case ALL_TO_ALL:
        return ranks ? bytes - bytes / ranks : UNKNOWN_BYTES;
    default:
        return bytes;
    }
}

/* Operations fused into one launch each get about the whole launch's time. This is the part counted already.
 */
static uint64_t overlap_with_launch(struct communicator *communicator, unsigned function, uint32_t launch,
                                    uint64_t start, uint64_t end) {
    struct busy_span *span = &communicator->busy[function == SEND ? 1 : function == RECV ? 2 : 0];
    uint64_t key = pack_operation(function, launch), overlap = 0;
    uint64_t span_start = GET(span->start), span_end = GET(span->end);
    if (GET(span->key) == key && start < span_end && span_start < end && span_start <= span_end) {
        overlap = (end < span_end ? end : span_end) - (start > span_start ? start : span_start);
        start = start < span_start ? start : span_start;
        end = end > span_end ? end : span_end;
    }
    SET(span->key, key);
    SET(span->start, start);
    SET(span->end, end);
    return overlap;
}

static void count_duration(struct flight *flight, struct communicator *communicator) {
    uint64_t start = GET(flight->first_start), end = GET(flight->last_end), duration = end - start;
    bool too_long =
        duration > PLAUSIBLE_EXCESS_NS && duration - PLAUSIBLE_EXCESS_NS > now_ns() - GET(flight->queued_at);
    if (RARELY(!start || end <= start || too_long)) {
        count_drop(DROP_IMPLAUSIBLE_TIME);
        return;
    }
    unsigned function = packed_function(GET(flight->packed));
    struct function_counters *counts = &shard_of(GET(flight->context))->functions[function];
    ADD(counts->durations[duration_bucket(duration)], 1);
    ADD(counts->duration_ns, duration);
    uint64_t overlap =
        communicator ? overlap_with_launch(communicator, function, GET(flight->launch), start, end) : 0;
    if (overlap) ADD(counts->overlap_ns, overlap);
    uint64_t bytes = GET(flight->bytes);
    if (RARELY(bytes == UNKNOWN_BYTES)) {
        ADD(counts->timed_without_size, 1);
        return;
    }
    ADD(counts->timed_bytes, bytes);
    uint64_t on_the_bus = bus_bytes(function, bytes, (uint64_t)GET(flight->ranks));
    if (RARELY(on_the_bus == UNKNOWN_BYTES)) {
        ADD(counts->timed_without_ranks, 1);
    } else {
        ADD(counts->bus_bytes, on_the_bus);
    }
}

static void count_finish(struct flight *flight) {
    struct communicator *communicator = communicator_find(GET(flight->context));
    if (GET(flight->clock) != CLOCK_WITHHELD) count_duration(flight, communicator);
    if (communicator && GET(flight->position) > GET(communicator->finished_position)) {
        SET(communicator->finished_position, GET(flight->position));
        SET(communicator->finished_launch, GET(flight->launch));
        SET(communicator->last_finished, GET(flight->packed));
    }
}

/* Whether it may be over although it never reached a known number of children. */
static bool may_have_finished(struct flight *flight) {
    uint16_t ended = GET(flight->children_ended);
    if (!ended || ended != GET(flight->children_started)) return false;
    /* Before v7, a send or receive can have channels that carry nothing and are never reported. */
    unsigned function = packed_function(GET(flight->packed));
    bool may_skip_channels = process.interface_version < 7 && (function == SEND || function == RECV);
    return !GET(flight->expected_children) || may_skip_channels;
}

/* Without kernel events, an operation within one node has no children at all. */
static bool is_invisible(struct flight *flight) {
    return GET(flight->clock) == CLOCK_HOST_PROXY && !GET(flight->children_started);
}

static bool looks_over(void *slot) { return may_have_finished(slot) || is_invisible(slot); }

static void evict(void *slot, uint64_t serial) {
    (void)serial;
    if (may_have_finished(slot)) {
        count_finish(slot);
    } else if (!is_invisible(slot)) {
        count_drop(DROP_UNFINISHED);
    }
}

static inline struct flight *find_parent(token operation) {
    enum kind kind = kind_of(operation);
    struct flight *flight = kind == KIND_OPERATION ? slot_find(&pool, serial_of(operation)) : NULL;
    if (RARELY(!flight && operation && kind != KIND_RECORDED)) count_drop(DROP_STALE_HANDLE);
    return flight;
}

static __attribute__((noinline)) void record_kernel(struct flight *flight, token id, token operation,
                                                    uint64_t gpu_time) {
    struct communicator *communicator = communicator_find(GET(flight->context));
    bool trusted = kind_of(id) == KIND_GPU_CLOCK_KERNEL;
    ring_put((struct record){RECORD_KERNEL,
                             {(uint8_t)packed_function(GET(flight->packed)), (uint8_t)detail_of(id)},
                             .id = id,
                             .parent = operation,
                             .values = {communicator ? GET(communicator->hash) : 0, trusted ? gpu_time : 0,
                                        GET(flight->context)}});
}

token start_kernel(token operation, unsigned channel, uint64_t gpu_time) {
    struct flight *flight = find_parent(operation);
    if (RARELY(!flight)) return 0;
    _Atomic uint64_t *word = &flight->open_channels[channel / 64 % LENGTH(flight->open_channels)];
    uint64_t open = GET(*word), bit = UINT64_C(1) << channel % 64;
    if (RARELY(open & bit)) {
        count_drop(DROP_STALE_HANDLE);
        return 0;
    }
    SET(*word, open | bit);
    SET(flight->children_started, (uint16_t)(GET(flight->children_started) + 1));
    bool on_gpu_clock = GET(flight->clock) == CLOCK_GPU;
    uint64_t start = on_gpu_clock ? gpu_time : now_ns();
    if (start < GET(flight->first_start)) SET(flight->first_start, start);
    token handle =
        make_token(on_gpu_clock ? KIND_GPU_CLOCK_KERNEL : KIND_HOST_CLOCK_KERNEL, channel, operation);
    if (recording()) record_kernel(flight, handle, operation, gpu_time);
    return handle;
}

static inline void end_child(struct flight *flight, uint64_t serial, uint64_t end) {
    /* One bad channel spoils the operation's time, and a start of 0 marks it so. */
    if (RARELY(end < GET(flight->first_start))) SET(flight->first_start, 0);
    if (end > GET(flight->last_end)) SET(flight->last_end, end);
    uint16_t ended = (uint16_t)(GET(flight->children_ended) + 1);
    SET(flight->children_ended, ended);
    if (ended == GET(flight->expected_children) && slot_close(flight, serial)) {
        count_finish(flight);
        slot_free(flight);
    }
}

void end_kernel(token kernel, uint64_t gpu_time) {
    struct flight *flight = slot_find(&pool, serial_of(kernel));
    unsigned channel = detail_of(kernel);
    uint64_t bit = UINT64_C(1) << channel % 64, open = flight ? GET(flight->open_channels[channel / 64]) : 0;
    if (RARELY(!(open & bit))) {
        count_drop(DROP_STALE_HANDLE);
        return;
    }
    SET(flight->open_channels[channel / 64], open & ~bit);
    if (recording()) ring_put((struct record){RECORD_STOP, .id = kernel, .values = {gpu_time}});
    end_child(flight, serial_of(kernel), GET(flight->clock) == CLOCK_GPU ? gpu_time : now_ns());
}

void timing_note_proxy_op(token operation, bool has_ended) {
    struct flight *flight =
        kind_of(operation) == KIND_OPERATION ? slot_find(&pool, serial_of(operation)) : NULL;
    if (!flight || GET(flight->clock) != CLOCK_HOST_PROXY) return;
    if (has_ended) {
        end_child(flight, serial_of(operation), now_ns());
    } else {
        SET(flight->children_started, (uint16_t)(GET(flight->children_started) + 1));
    }
}

/* An operation that nothing has overtaken is kept however old it is, because that is what a hang looks like.
 */
static bool is_over(struct flight *flight, uint64_t serial, uint64_t now) {
    struct communicator *communicator = communicator_find(GET(flight->context));
    /* A communicator's launches run in order. Their events can be a little out of order, hence the second
     * look. */
    if (GET(flight->overtaken) == (uint32_t)open_state(serial)) return true;
    bool later_launch_finished = communicator && GET(communicator->last_finished) &&
                                 (int32_t)(GET(communicator->finished_launch) - GET(flight->launch)) > 0;
    if (!communicator || later_launch_finished) SET(flight->overtaken, (uint32_t)open_state(serial));
    if (!may_have_finished(flight)) return false;
    if (GET(flight->ended_when_swept) != GET(flight->children_ended)) {
        SET(flight->ended_when_swept, GET(flight->children_ended));
        SET(flight->quiet_since, now);
    }
    return now - GET(flight->quiet_since) >= QUIET_NS;
}

static void add_to_backlog(struct flight *flight, uint64_t serial, struct backlog *backlogs) {
    token context = GET(flight->context);
    uint64_t position = GET(flight->position), packed = GET(flight->packed),
             queued_at = GET(flight->queued_at);
    if (!slot_find(&pool, serial) || !communicator_find(context)) return;
    struct backlog *backlog = &backlogs[context % MOST_COMMUNICATORS];
    if (backlog->context != context) *backlog = (struct backlog){context, .oldest_position = UINT64_MAX};
    backlog->operations++;
    if (position < backlog->oldest_position) {
        backlog->oldest_position = position;
        backlog->oldest = packed;
        backlog->oldest_queued_at = queued_at;
    }
}

void timing_sweep(uint64_t now, struct backlog backlogs[MOST_COMMUNICATORS]) {
    uint64_t newest = GET(next_serial);
    memset(backlogs, 0, GET(communicators_used) * sizeof *backlogs);
    /* Oldest first, which is the order that the overlap of fused operations expects. */
    for (uint64_t index = newest > MOST_IN_FLIGHT ? newest - MOST_IN_FLIGHT : 0; index < newest; index++) {
        struct flight *flight = slot_at(&pool, index);
        uint64_t serial;
        if (!slot_is_open(flight, &serial)) continue;
        if (!is_over(flight, serial, now)) {
            if (!is_invisible(flight)) add_to_backlog(flight, serial, backlogs);
        } else if (slot_close(flight, serial)) {
            evict(flight, serial);
            slot_free(flight);
        }
    }
}

void timing_reset(void) {
    if (GET(next_serial)) memset(flights, 0, sizeof flights);
    SET(next_serial, 0);
}
