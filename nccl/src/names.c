#include "names.h"

#include <string.h>

enum { UNUSED, BEING_WRITTEN, READY };

struct name {
    char text[NAME_BYTES];
    _Atomic int state;
};

#define KNOWN(text) {text, READY}

static struct name functions[MOST_FUNCTIONS] = {
    KNOWN("Broadcast"), KNOWN("Reduce"),   KNOWN("AllGather"), KNOWN("ReduceScatter"),
    KNOWN("AllReduce"), KNOWN("SendRecv"), KNOWN("Send"),      KNOWN("Recv"),
    KNOWN("AlltoAll"),  KNOWN("Gather"),   KNOWN("Scatter"),   [MOST_FUNCTIONS - 1] = KNOWN("Other"),
};
static struct name algorithms[MOST_ALGORITHMS] = {
    KNOWN("TREE"),          KNOWN("RING"),        KNOWN("COLLNET_DIRECT"),
    KNOWN("COLLNET_CHAIN"), KNOWN("NVLS"),        KNOWN("NVLS_TREE"),
    KNOWN("PAT"),           KNOWN("COPY_ENGINE"), [MOST_ALGORITHMS - 1] = KNOWN("Other"),
};
static struct name protocols[MOST_PROTOCOLS] = {
    KNOWN("LL"), KNOWN("LL128"), KNOWN("SIMPLE"), KNOWN(""), [MOST_PROTOCOLS - 1] = KNOWN("Other"),
};

static const struct {
    struct name *names;
    unsigned other, known_to_v1;
} sets[] = {
    [FUNCTIONS] = {functions, MOST_FUNCTIONS - 1, 8},
    [ALGORITHMS] = {algorithms, MOST_ALGORITHMS - 1, 7},
    [PROTOCOLS] = {protocols, MOST_PROTOCOLS - 1, 3},
};

/* NCCL passes unsigned 8-bit as "Unknown". The first ten are in the order of v1's numbers. */
static const struct {
    char name[16];
    unsigned bytes;
} datatypes[] = {
    {"ncclInt8", 1},   {"Unknown", 1},        {"ncclInt32", 4},      {"ncclUint32", 4},  {"ncclInt64", 8},
    {"ncclUint64", 8}, {"ncclFloat16", 2},    {"ncclFloat32", 4},    {"ncclFloat64", 8}, {"ncclBfloat16", 2},
    {"ncclUint8", 1},  {"ncclFloat8e4m3", 1}, {"ncclFloat8e5m2", 1},
};

_Atomic uint64_t remembered_names[NAME_SETS][REMEMBERED];
static struct {
    _Atomic uintptr_t start, end;
} read_only[2];

void names_trust(struct address_range nccl, struct address_range program) {
    SET(read_only[0].start, nccl.start);
    SET(read_only[0].end, nccl.end);
    SET(read_only[1].start, program.start);
    SET(read_only[1].end, program.end);
    for (size_t set = 0; set < NAME_SETS; set++) {
        for (size_t index = 0; index < REMEMBERED; index++) SET(remembered_names[set][index], 0);
    }
}

static bool is_constant(const char *text) {
    for (size_t index = 0; index < LENGTH(read_only); index++) {
        if ((uintptr_t)text >= GET(read_only[index].start) && (uintptr_t)text < GET(read_only[index].end))
            return true;
    }
    return false;
}

static bool fits_in_a_label(const char *text) {
    size_t length = strspn(text, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_+-");
    return text[length] == '\0' && length < NAME_BYTES;
}

/* -1 if another thread is adding a name. We may not wait for it, and to go on could add its name twice. */
static int find_or_add(enum name_set set, const char *text) {
    int other = (int)sets[set].other;
    for (int number = 0; number < other; number++) {
        struct name *name = &sets[set].names[number];
        int state = ACQUIRE(name->state);
        if (state == UNUSED) {
            if (!fits_in_a_label(text) || strcmp(text, sets[set].names[other].text) == 0) break;
            if (atomic_compare_exchange_strong(&name->state, &state, BEING_WRITTEN)) {
                memcpy(name->text, text, strlen(text) + 1);
                RELEASE(name->state, READY);
                return number;
            }
        }
        if (state == BEING_WRITTEN) return -1;
        if (name->text[0] == text[0] && strcmp(name->text, text) == 0) return number;
    }
    return other;
}

static int find_size(const char *datatype) {
    for (size_t number = 0; number < LENGTH(datatypes); number++) {
        if (strcmp(datatypes[number].name, datatype) == 0) return (int)datatypes[number].bytes;
    }
    return 0;
}

unsigned name_look_up(enum name_set set, const char *text) {
    if (!text) return set == DATATYPES ? 0 : name_look_up(set, "Unknown");
    int number = set == DATATYPES ? find_size(text) : find_or_add(set, text);
    if (number < 0) return sets[set].other;
    if (is_constant(text)) {
        RELEASE(remembered_names[set][(uintptr_t)text % REMEMBERED],
                (uint64_t)(uintptr_t)text << 8 | (unsigned)number);
    }
    return (unsigned)number;
}

const char *name_text(enum name_set set, unsigned number) {
    const struct name *name = &sets[set].names[number];
    return ACQUIRE(name->state) == READY ? name->text : NULL;
}

const char *v1_name(enum name_set set, unsigned number) {
    return number < sets[set].known_to_v1 ? sets[set].names[number].text : NULL;
}

const char *v1_datatype(unsigned number) { return number < 10 ? datatypes[number].name : NULL; }
