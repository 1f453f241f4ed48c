/* Atomics, clocks and tokens: what every other file uses. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <time.h>

/* Hidden declarations let the compiler reach our own variables without the global offset table. */
#pragma GCC visibility push(hidden)

#define EXPORTED __attribute__((visibility("default")))
#define LENGTH(array) (sizeof(array) / sizeof((array)[0]))
#define INLINE static inline __attribute__((always_inline))
#define RARELY(condition) __builtin_expect(!!(condition), 0)

#define GET(variable) atomic_load_explicit(&(variable), memory_order_relaxed)
#define SET(variable, value) atomic_store_explicit(&(variable), (value), memory_order_relaxed)
#define ADD(variable, value) atomic_fetch_add_explicit(&(variable), (value), memory_order_relaxed)
#define ACQUIRE(variable) atomic_load_explicit(&(variable), memory_order_acquire)
#define RELEASE(variable, value) atomic_store_explicit(&(variable), (value), memory_order_release)

#define MILLISECOND UINT64_C(1000000)
#define SECOND UINT64_C(1000000000)

static inline uint64_t clock_ns(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return (uint64_t)now.tv_sec * SECOND + (uint64_t)now.tv_nsec;
}

static inline uint64_t now_ns(void) { return clock_ns(CLOCK_MONOTONIC); }

/* Contexts and handles are never pointers, because NCCL hands back stale ones and other processes'.
 * From the top: a random tag of this process (16 bits), a kind (4), a detail (8) and a serial number (36). */
typedef uint64_t token;

enum kind {
    KIND_FOREIGN,
    KIND_COMMUNICATOR,
    KIND_UNLISTED_COMMUNICATOR, /* The table was full. The serial is its size. */
    KIND_INERT,                 /* NCCL needs a handle, and we need nothing. */
    KIND_COUNTED_CALL,
    KIND_SIZED_CALL, /* Counted too. The detail is its function, and the serial its bytes. */
    KIND_RECORDED,   /* Exists only in a timeline. */
    KIND_OPERATION,
    KIND_GPU_CLOCK_KERNEL, /* Its operation's serial, with the channel as the detail. */
    KIND_HOST_CLOCK_KERNEL,
    KIND_PROXY_OP,
    KIND_PROXY_STEP,
};

#define SERIAL_MASK ((UINT64_C(1) << 36) - 1)

/* Has its top bit set. */
extern _Atomic uint64_t process_tag;

static inline token make_token(enum kind kind, unsigned detail, uint64_t serial) {
    return GET(process_tag) << 48 | (uint64_t)kind << 44 | (uint64_t)(detail & 255) << 36 |
           (serial & SERIAL_MASK);
}

static inline enum kind kind_of(token value) {
    return value >> 48 == GET(process_tag) ? (enum kind)(value >> 44 & 15) : KIND_FOREIGN;
}

static inline unsigned detail_of(token value) { return value >> 36 & 255; }
static inline uint64_t serial_of(token value) { return value & SERIAL_MASK; }

#pragma GCC visibility pop
