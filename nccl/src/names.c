#include "names.h"

#include <string.h>

enum { UNUSED, BEING_WRITTEN, READY };

struct name {
    char text[NAME_BYTES];
    _Atomic int state;
};

#define KNOWN(text) {text, READY}

static struct name functions[MOST_FUNCTIONS] = {
    KNOWN("Broadcast"), KNOWN("Reduce"), KNOWN("AllGather"), KNOWN("ReduceScatter"),
    KNOWN("AllReduce"), KNOWN("SendRecv"), KNOWN("Send"),    KNOWN("Recv"),
    KNOWN("AlltoAll"),  KNOWN("Gather"), KNOWN("Scatter"),   [MOST_FUNCTIONS - 1] = KNOWN("Other"),
};
static struct name algorithms[MOST_ALGORITHMS] = {
    KNOWN("TREE"),      KNOWN("RING"), KNOWN("COLLNET_DIRECT"), KNOWN("COLLNET_CHAIN"), KNOWN("NVLS"),
    KNOWN("NVLS_TREE"), KNOWN("PAT"),  KNOWN("COPY_ENGINE"),    [MOST_ALGORITHMS - 1] = KNOWN("Other"),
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
    {"ncclInt8", 1},    {"Unknown", 1},      {"ncclInt32", 4},      {"ncclUint32", 4},     {"ncclInt64", 8},
    {"ncclUint64", 8},  {"ncclFloat16", 2},  {"ncclFloat32", 4},    {"ncclFloat64", 8},    {"ncclBfloat16", 2},
    {"ncclUint8", 1},   {"ncclFloat8e4m3", 1}, {"ncclFloat8e5m2", 1},
};

/* What a string's address meant last time. Only a guess, since addresses can be reused. */
enum { GUESSES = 512 };
static _Atomic uint8_t name_guesses[LENGTH(sets)][GUESSES], datatype_guesses[GUESSES];

static inline size_t guess_index(const char *text) { return (uintptr_t)text % GUESSES; }

static bool fits_in_a_label(const char *text) {
    size_t length = strspn(text, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_+-");
    return text[length] == '\0' && length < NAME_BYTES;
}

static unsigned find_or_add(enum name_set set, const char *text) {
    unsigned other = sets[set].other;
    if (!fits_in_a_label(text) || strcmp(text, sets[set].names[other].text) == 0) return other;
    for (unsigned number = 0; number < other; number++) {
        struct name *name = &sets[set].names[number];
        int state = ACQUIRE(name->state);
        if (state == UNUSED && atomic_compare_exchange_strong(&name->state, &state, BEING_WRITTEN)) {
            memcpy(name->text, text, strlen(text) + 1);
            RELEASE(name->state, READY);
            return number;
        }
        /* We may not wait for the writer, and to go on could add its name twice. */
        if (state == BEING_WRITTEN) break;
        if (strcmp(name->text, text) == 0) return number;
    }
    return other;
}

unsigned name_number(enum name_set set, const char *text) {
    if (RARELY(!text)) text = "Unknown";
    _Atomic uint8_t *guess = &name_guesses[set][guess_index(text)];
    unsigned number = ACQUIRE(*guess);
    if (RARELY(strcmp(sets[set].names[number].text, text) != 0)) {
        number = find_or_add(set, text);
        RELEASE(*guess, (uint8_t)number);
    }
    return number;
}

const char *name_text(enum name_set set, unsigned number) {
    const struct name *name = &sets[set].names[number];
    return ACQUIRE(name->state) == READY ? name->text : NULL;
}

unsigned element_bytes(const char *datatype) {
    if (RARELY(!datatype)) return 0;
    _Atomic uint8_t *guess = &datatype_guesses[guess_index(datatype)];
    unsigned number = GET(*guess);
    if (strcmp(datatypes[number].name, datatype) == 0) return datatypes[number].bytes;
    for (number = 0; number < LENGTH(datatypes); number++) {
        if (strcmp(datatypes[number].name, datatype) == 0) {
            SET(*guess, (uint8_t)number);
            return datatypes[number].bytes;
        }
    }
    return 0;
}

const char *v1_name(enum name_set set, unsigned number) {
    return number < sets[set].known_to_v1 ? sets[set].names[number].text : NULL;
}

const char *v1_datatype(unsigned number) { return number < 10 ? datatypes[number].name : NULL; }
