#include "proxy.h"

#include <string.h>

#include "communicators.h"
#include "counters.h"
#include "slots.h"
#include "timing.h"

enum { MOST_OPS = 8192, MOST_STEPS = 16384, NOT_WAITING = WAITS, WAITS_PER_SIDE = WAITS / 2 };

_Atomic bool proxy_is_counted;
_Atomic int32_t own_pid;

struct proxy_op {
    _Atomic uint64_t state;
    _Atomic token context, parent;
    _Atomic uint64_t running_total; /* UNKNOWN_BYTES until the first state. */
};

struct step {
    _Alignas(64) _Atomic uint64_t state;
    _Atomic token parent;
    _Atomic uint64_t started_at, waiting_since, bytes;
    _Atomic uint64_t early_waits_ns[WAITS_PER_SIDE - 1]; /* The last wait is the rest of the step. */
    _Atomic uint32_t number;
    _Atomic uint8_t wait, shard;
};
_Static_assert(sizeof(struct step) == 64, "one cache line");

/* CollNet never stops its operations, and nothing tells them from those that are waiting. */
static bool op_looks_over(void *slot) {
    (void)slot;
    return false;
}

/* 2.24 to 2.26 never stop a receive step. */
static bool step_looks_over(void *slot) { return GET(((struct step *)slot)->wait) == RECEIVE_GPU; }

static void evict_op(void *slot, uint64_t serial);
static void evict_step(void *slot, uint64_t serial);

static struct proxy_op ops[MOST_OPS];
static struct step steps[MOST_STEPS];
static _Alignas(64) _Atomic uint64_t next_op, next_step;
static const struct pool op_pool = {&next_op, ops, MOST_OPS, sizeof *ops, op_looks_over, evict_op};
static const struct pool step_pool = {&next_step,    steps,           MOST_STEPS,
                                      sizeof *steps, step_looks_over, evict_step};

static inline bool is_wanted(void) { return GET(proxy_is_counted) || recording(); }

static void *find(const struct pool *pool, token handle) {
    void *slot = slot_find(pool, serial_of(handle));
    if (RARELY(!slot)) count_drop(DROP_STALE_HANDLE);
    return slot;
}

static void *claim(const struct pool *pool, uint64_t *serial) {
    void *slot = slot_claim(pool, serial);
    if (RARELY(!slot)) count_drop(DROP_TABLE_FULL);
    return slot;
}

static void count_bytes(struct shard *shard, bool sent, uint64_t bytes) {
    if (GET(proxy_is_counted) && bytes) ADD(*(sent ? &shard->sent_bytes : &shard->received_bytes), bytes);
}

static void evict_op(void *slot, uint64_t serial) {
    (void)slot, (void)serial;
    count_drop(DROP_UNFINISHED);
}

token start_proxy_op(token context, token parent, const struct proxy_op_fields *fields) {
    uint64_t serial;
    struct proxy_op *op = is_wanted() ? claim(&op_pool, &serial) : NULL;
    if (!op) return 0;
    /* With PXN we carry a neighbour's traffic, and the context and parent are that process's. */
    bool foreign = fields->pid != GET(own_pid) || kind_of(context) == KIND_FOREIGN;
    if (foreign) context = parent = 0;
    SET(op->context, context);
    SET(op->parent, parent);
    SET(op->running_total, UNKNOWN_BYTES);
    slot_open(op, serial);
    timing_note_proxy_op(parent, false);
    token handle = make_token(KIND_PROXY_OP, 0, serial);
    if (recording()) {
        struct communicator *communicator = communicator_find(context);
        ring_put(
            (struct record){RECORD_PROXY_OP,
                            {fields->is_send != 0, fields->channel, foreign},
                            .id = handle,
                            .parent = parent,
                            .values = {communicator ? GET(communicator->hash) : 0, (uint32_t)fields->peer,
                                       (uint32_t)fields->steps, (uint32_t)fields->chunk_bytes}});
    }
    return handle;
}

/* v1 to v3 give a running total. NCCL does not clear it between operations, so the first one is the baseline.
 */
void note_proxy_op_state(token handle, int state, const union state_arguments *arguments) {
    if (state < 0 || state > STATE_OP_LAST_RECEIVE || !arguments) return;
    struct proxy_op *op = find(&op_pool, handle);
    if (!op) return;
    uint64_t before = GET(op->running_total), total = arguments->transferred_bytes;
    SET(op->running_total, total);
    if (total > before) count_bytes(shard_of(GET(op->context)), state <= STATE_OP_LAST_SEND, total - before);
}

void stop_proxy_op(token handle) {
    struct proxy_op *op = find(&op_pool, handle);
    if (!op || !slot_close(op, serial_of(handle))) return;
    token parent = GET(op->parent);
    slot_free(op);
    timing_note_proxy_op(parent, true);
    if (recording()) ring_put((struct record){RECORD_STOP, .id = handle});
}

/* A step that was never stopped is shown up to its last state. */
static struct record step_record(struct step *step, uint64_t serial, bool stopped) {
    return (struct record){RECORD_PROXY_STEP,
                           {GET(step->wait) < RECEIVE_NETWORK, stopped},
                           GET(step->number),
                           make_token(KIND_PROXY_STEP, 0, serial),
                           GET(step->parent),
                           GET(step->started_at),
                           {GET(step->waiting_since), GET(step->bytes), GET(step->early_waits_ns[0]),
                            GET(step->early_waits_ns[1])}};
}

static void evict_step(void *slot, uint64_t serial) {
    count_drop(DROP_UNFINISHED);
    if (recording()) ring_put(step_record(slot, serial, false));
}

token start_proxy_step(token context, token parent, int number) {
    uint64_t serial;
    struct step *step = is_wanted() ? claim(&step_pool, &serial) : NULL;
    if (!step) return 0;
    uint64_t now = now_ns();
    SET(step->parent, parent);
    SET(step->started_at, now);
    SET(step->waiting_since, now);
    SET(step->bytes, UNKNOWN_BYTES);
    for (size_t wait = 0; wait < LENGTH(step->early_waits_ns); wait++) SET(step->early_waits_ns[wait], 0);
    SET(step->number, (uint32_t)number);
    SET(step->wait, NOT_WAITING);
    SET(step->shard, (uint8_t)(context % SHARDS));
    slot_open(step, serial);
    return make_token(KIND_PROXY_STEP, 0, serial);
}

static void end_wait(struct step *step) {
    unsigned wait = GET(step->wait), position = wait % WAITS_PER_SIDE;
    /* The first state follows the start at once, which saves reading the clock. */
    if (wait == NOT_WAITING) return;
    uint64_t now = now_ns(), since = GET(step->waiting_since), waited = now > since ? now - since : 0;
    SET(step->waiting_since, now);
    if (position < LENGTH(step->early_waits_ns)) SET(step->early_waits_ns[position], waited);
    if (GET(proxy_is_counted)) ADD(counters.shards[GET(step->shard)].wait_ns[wait], waited);
}

static unsigned wait_begun_by(int state) {
    switch (state) {
    case STATE_SEND_GPU_WAIT:
        return SEND_GPU;
    case STATE_SEND_PEER_WAIT:
        return SEND_PEER;
    case STATE_SEND_NETWORK_WAIT:
        return SEND_NETWORK;
    case STATE_RECEIVE_NETWORK_WAIT:
        return RECEIVE_NETWORK;
    case STATE_RECEIVE_FLUSH_WAIT:
        return RECEIVE_FLUSH;
    case STATE_RECEIVE_GPU_WAIT:
        return RECEIVE_GPU;
    default:
        return NOT_WAITING;
    }
}

void note_proxy_step_state(token handle, int state, const union state_arguments *arguments) {
    unsigned wait = wait_begun_by(state);
    struct step *step = wait == NOT_WAITING ? NULL : find(&step_pool, handle);
    /* The wait for the peer is announced again at every poll. */
    if (!step || wait == GET(step->wait)) return;
    end_wait(step);
    SET(step->wait, (uint8_t)wait);
    /* Other states carry an earlier step's size. */
    if (arguments && (wait == SEND_NETWORK || wait == RECEIVE_FLUSH) && GET(step->bytes) == UNKNOWN_BYTES) {
        SET(step->bytes, arguments->transferred_bytes);
        count_bytes(&counters.shards[GET(step->shard)], wait == SEND_NETWORK, arguments->transferred_bytes);
    }
}

void stop_proxy_step(token handle) {
    struct step *step = find(&step_pool, handle);
    if (!step || !slot_close(step, serial_of(handle))) return;
    end_wait(step);
    if (recording()) ring_put(step_record(step, serial_of(handle), true));
    slot_free(step);
}

token start_proxy_control(token context) {
    if (!recording()) return 0;
    /* A shared proxy can outlive the communicator that it names. */
    struct communicator *communicator = communicator_find(context);
    token handle = ring_new_handle();
    struct record record = {RECORD_PROXY_CTRL, .id = handle,
                            .values = {communicator ? GET(communicator->hash) : 0}};
    return ring_put(record) ? handle : 0;
}

void record_open_steps(uint64_t since, void (*write)(const struct record *)) {
    uint64_t used = GET(next_step), serial;
    for (size_t index = 0; index < MOST_STEPS && index < used; index++) {
        if (!slot_is_open(&steps[index], &serial) || GET(steps[index].wait) == NOT_WAITING) continue;
        struct record record = step_record(&steps[index], serial, false);
        if (record.time >= since && slot_find(&step_pool, serial)) write(&record);
    }
}

void proxy_reset(void) {
    if (GET(next_op)) memset(ops, 0, sizeof ops);
    if (GET(next_step)) memset(steps, 0, sizeof steps);
    SET(next_op, 0);
    SET(next_step, 0);
}
