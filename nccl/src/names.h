/* Small numbers for NCCL's names of functions, algorithms and protocols. Each set is open, but bounded. */
#pragma once

#include "base.h"

enum { MOST_FUNCTIONS = 16, MOST_ALGORITHMS = 24, MOST_PROTOCOLS = 8, NAME_BYTES = 32 };

/* In the order of v1's numbers. */
enum {
    BROADCAST,
    REDUCE,
    ALL_GATHER,
    REDUCE_SCATTER,
    ALL_REDUCE,
    SEND_RECV,
    SEND,
    RECV,
    ALL_TO_ALL,
    GATHER,
    SCATTER
};
enum { ALGORITHM_COPY_ENGINE = 7 };
enum { PROTOCOL_NONE = 3 };

enum name_set { FUNCTIONS, ALGORITHMS, PROTOCOLS, DATATYPES, NAME_SETS };

/* Comparing six strings would cost as much as all else that a collective does. So a string in read-only
 * memory is remembered by its address: each word holds an address, and in its low byte the answer. */
enum { REMEMBERED = 1024 };
extern _Atomic uint64_t remembered_names[NAME_SETS][REMEMBERED];

struct address_range {
    uintptr_t start, end;
};

/* Says where strings cannot change, and forgets all addresses, since a library may have been replaced. */
void names_trust(struct address_range nccl, struct address_range program);

__attribute__((cold)) unsigned name_look_up(enum name_set set, const char *text);

/* The last number of each set stands for names that did not fit. */
static inline unsigned name_number(enum name_set set, const char *text) {
    uint64_t word = ACQUIRE(remembered_names[set][(uintptr_t)text % REMEMBERED]);
    return RARELY(word >> 8 != (uintptr_t)text || !text) ? name_look_up(set, text) : word & 255;
}

/* 0 for a type that we do not know. */
static inline unsigned element_bytes(const char *datatype) { return name_number(DATATYPES, datatype); }

/* NULL if the number is unused. */
const char *name_text(enum name_set set, unsigned number);

const char *v1_name(enum name_set set, unsigned number);
const char *v1_datatype(unsigned number);
