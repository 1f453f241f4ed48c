/* Small numbers for NCCL's names of functions, algorithms and protocols. Each set is open, but bounded. */
#pragma once

#include "base.h"

enum { MOST_FUNCTIONS = 16, MOST_ALGORITHMS = 24, MOST_PROTOCOLS = 8, NAME_BYTES = 32 };

/* In the order of v1's numbers. */
enum { BROADCAST, REDUCE, ALL_GATHER, REDUCE_SCATTER, ALL_REDUCE, SEND_RECV, SEND, RECV, ALL_TO_ALL, GATHER, SCATTER };
enum { ALGORITHM_COPY_ENGINE = 7 };
enum { PROTOCOL_NONE = 3 };

enum name_set { FUNCTIONS, ALGORITHMS, PROTOCOLS };

/* The last number of each set stands for names that did not fit. */
unsigned name_number(enum name_set set, const char *text);
const char *name_text(enum name_set set, unsigned number);

/* 0 for a type that we do not know. */
unsigned element_bytes(const char *datatype);

const char *v1_name(enum name_set set, unsigned number);
const char *v1_datatype(unsigned number);
