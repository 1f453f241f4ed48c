/* Fixed pools for events that are open. A slot begins with a state word that holds its event's serial
 * number, so a handle whose slot has moved on matches nothing. */
#pragma once

#include "base.h"

enum { SLOT_FREE, SLOT_BUSY, SLOT_OPEN };

struct pool {
    _Atomic uint64_t *next_serial;
    void *slots;
    size_t count, slot_bytes;
    bool (*looks_over)(void *slot); /* Open, but probably only because no last event is coming. */
    void (*evict)(void *slot, uint64_t serial);
};

static inline uint64_t open_state(uint64_t serial) { return serial << 2 | SLOT_OPEN; }

static inline void *slot_at(const struct pool *pool, uint64_t serial) {
    return (char *)pool->slots + serial % pool->count * pool->slot_bytes;
}

static inline void *slot_find(const struct pool *pool, uint64_t serial) {
    _Atomic uint64_t *state = slot_at(pool, serial);
    return ACQUIRE(*state) == open_state(serial) ? (void *)state : NULL;
}

/* Whether the slot is open. If so, gives its serial number. */
static inline bool slot_is_open(void *slot, uint64_t *serial) {
    uint64_t state = ACQUIRE(*(_Atomic uint64_t *)slot);
    *serial = state >> 2;
    return (state & 3) == SLOT_OPEN;
}

/* Of all who try to close an event, exactly one succeeds, and must then call slot_free. */
static inline bool slot_close(void *slot, uint64_t serial) {
    uint64_t expected = open_state(serial);
    return atomic_compare_exchange_strong((_Atomic uint64_t *)slot, &expected, SLOT_BUSY);
}

static inline void slot_free(void *slot) { RELEASE(*(_Atomic uint64_t *)slot, SLOT_FREE); }
static inline void slot_open(void *slot, uint64_t serial) {
    RELEASE(*(_Atomic uint64_t *)slot, open_state(serial));
}

/* Passes over open slots, so that a communicator's backlog outlives its busier neighbours. The strides are
 * long because a backlog lies in a row, and they go once around the pool before a live event is evicted. The
 * caller fills the slot and calls slot_open. NULL only if other threads held every slot tried. */
static inline void *slot_claim(const struct pool *pool, uint64_t *serial) {
    enum { SPARED = 64, TRIES = SPARED + 4 };
    for (int try = 0; try < TRIES; try ++) {
        uint64_t stride = try
            ? pool->count / SPARED + 1 : 1;
        *serial = (ADD(*pool->next_serial, stride) + stride - 1) & SERIAL_MASK;
        void *slot = slot_at(pool, *serial);
        _Atomic uint64_t *word = slot;
        uint64_t state = GET(*word);
        bool evicting =
            RARELY((state & 3) == SLOT_OPEN) && (try >= SPARED || (!try && pool->looks_over(slot)));
        if ((state == SLOT_FREE || evicting) && atomic_compare_exchange_strong(word, &state, SLOT_BUSY)) {
            if (evicting) pool->evict(slot, state >> 2);
            return slot;
        }
    }
    return NULL;
}
