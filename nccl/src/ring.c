#include "ring.h"

#include <string.h>

#include "counters.h"

enum { CAPACITY = 65536 };

_Atomic bool ring_is_open;

static struct {
    _Alignas(64) _Atomic uint64_t head;
    _Alignas(64) _Atomic uint64_t tail;
    _Alignas(64) _Atomic uint64_t next_serial;
    /* One more than the position of the record that has been written there. */
    _Atomic uint32_t written[CAPACITY];
    _Alignas(64) struct record records[CAPACITY];
} ring;

bool ring_put(struct record record) {
    uint64_t room = is_detail(&record) ? CAPACITY / 4 * 3 : CAPACITY;
    uint64_t position = GET(ring.head);
    if (!record.time) record.time = now_ns();
    do {
        if (position >= ACQUIRE(ring.tail) + room) {
            count_drop(DROP_TIMELINE_FULL);
            return false;
        }
    } while (!atomic_compare_exchange_weak(&ring.head, &position, position + 1));
    ring.records[position % CAPACITY] = record;
    RELEASE(ring.written[position % CAPACITY], (uint32_t)position + 1);
    return true;
}

token ring_new_handle(void) { return make_token(KIND_RECORDED, 0, ADD(ring.next_serial, 1)); }

size_t ring_take(struct record *records, size_t most) {
    uint64_t position = GET(ring.tail);
    size_t taken = 0;
    while (taken < most && ACQUIRE(ring.written[position % CAPACITY]) == (uint32_t)position + 1) {
        records[taken++] = ring.records[position++ % CAPACITY];
    }
    RELEASE(ring.tail, position);
    return taken;
}

void ring_reset(void) {
    SET(ring_is_open, false);
    SET(ring.head, 0);
    SET(ring.tail, 0);
    memset((void *)ring.written, 0, sizeof ring.written);
}
