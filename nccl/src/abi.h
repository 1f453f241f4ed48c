/* NCCL's profiler interface, v1 to v7, on 64-bit Linux. Only the members that we read are named. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Each number is both a descriptor's type and a bit of the activation mask. */
enum {
    EVENT_GROUP = 1 << 0,
    EVENT_COLL = 1 << 1,
    EVENT_P2P = 1 << 2,
    EVENT_PROXY_OP = 1 << 3,
    EVENT_PROXY_STEP = 1 << 4,
    EVENT_PROXY_CTRL = 1 << 5,
    EVENT_KERNEL_CHANNEL = 1 << 6,
    EVENT_GROUP_API = 1 << 8,
    EVENT_COLL_API = 1 << 9,
    EVENT_P2P_API = 1 << 10,
    EVENT_COPY_ENGINE_COLL = 1 << 12,
};

enum {
    STATE_OP_LAST_SEND = 3,
    STATE_OP_LAST_RECEIVE = 7,
    STATE_SEND_GPU_WAIT = 8,
    STATE_SEND_NETWORK_WAIT = 9,
    STATE_RECEIVE_NETWORK_WAIT = 10,
    STATE_RECEIVE_FLUSH_WAIT = 11,
    STATE_RECEIVE_GPU_WAIT = 12,
    STATE_CTRL_IDLE = 13,
    STATE_CTRL_APPEND_END = 18,
    STATE_SEND_PEER_WAIT = 20,
    STATE_KERNEL_END = 22,
};

struct proxy_op_fields {
    int32_t pid;
    uint8_t channel;
    int32_t peer, steps, chunk_bytes, is_send;
};

struct descriptor_v1 {
    uint8_t type;
    void *parent;
    int32_t rank;
    union {
        struct {
            const void *unused_name;
            uint64_t hash, sequence;
            uint8_t function;
            const void *unused_buffers[2];
            size_t count;
            int32_t root;
            uint8_t datatype;
            uint32_t unused_reduction;
            size_t traffic_bytes;
            uint8_t most_channels, unused_warps, algorithm, protocol;
            int32_t unused_flags[2];
        } coll;
        struct {
            const void *unused_name;
            uint64_t hash;
            uint8_t function;
            const void *unused_buffer;
            uint8_t datatype;
            size_t count;
            int32_t peer;
        } p2p;
        struct proxy_op_fields proxy_op;
        int32_t step;
    };
};

struct coll_head_v2 {
    const void *unused_name;
    uint64_t hash, sequence;
    const char *function;
    const void *unused_buffers[2];
    size_t count;
    int32_t root;
    const char *datatype;
};

struct coll_route {
    uint8_t channels, unused_warps;
    const char *algorithm, *protocol;
};

struct p2p_v2 {
    const void *unused_name;
    uint64_t hash;
    const char *function;
    const void *unused_buffer;
    const char *datatype;
    size_t count;
    int32_t peer;
};

struct descriptor_v2 {
    uint8_t type;
    void *parent;
    int32_t rank;
    union {
        struct {
            struct coll_head_v2 head;
            size_t traffic_bytes;
            struct coll_route route;
        } coll;
        struct p2p_v2 p2p;
        struct proxy_op_fields proxy_op;
        int32_t step;
    };
};

struct descriptor_v3 {
    uint8_t type;
    void *parent;
    int32_t rank;
    union {
        struct {
            struct coll_head_v2 head;
            struct coll_route route;
        } coll;
        struct p2p_v2 p2p;
        struct proxy_op_fields proxy_op;
        int32_t step;
        uint8_t kernel_channel;
    };
};

/* A copy-engine collective (v6) begins with the same members. */
struct coll_head_v4 {
    uint64_t sequence;
    const char *function;
    const void *unused_buffers[2];
    size_t count;
    int32_t root;
    const char *datatype;
};

struct coll_v4 {
    struct coll_head_v4 head;
    struct coll_route route;
};

struct p2p_v4 {
    const char *function;
    const void *unused_buffer;
    const char *datatype;
    size_t count;
    int32_t peer;
    uint8_t channels;
};

struct kernel_v4 {
    uint8_t channel;
    uint64_t gpu_time;
};

struct descriptor_v4 {
    uint8_t type;
    void *parent;
    int32_t rank;
    union {
        struct coll_v4 coll;
        struct p2p_v4 p2p;
        struct proxy_op_fields proxy_op;
        int32_t step;
        struct kernel_v4 kernel;
    };
};

/* v6 and v7 only add members after these. */
struct descriptor_v5 {
    uint64_t type;
    void *parent;
    int32_t rank;
    union {
        struct {
            const char *function;
            size_t count;
            const char *datatype;
            int32_t root;
            const void *unused_stream;
            uint8_t graph_captured;
        } coll_api;
        struct {
            struct coll_v4 fields;
            void *group;
        } coll;
        struct {
            struct p2p_v4 fields;
            void *group;
        } p2p;
        struct coll_head_v4 copy_engine;
        struct proxy_op_fields proxy_op;
        int32_t step;
        struct kernel_v4 kernel;
    };
};

union state_arguments {
    uint64_t transferred_bytes, gpu_time;
    int32_t appended_operations;
};

typedef int init_v1(void **context, int *mask);
typedef int init_v4(void **context, int *mask, const char *name, uint64_t hash, int nodes, int size, int rank,
                    void *logger);
typedef int init_v5(void **context, uint64_t hash, int *mask, const char *name, int nodes, int size, int rank,
                    void *logger);

struct profiler {
    const char *name;
    union {
        init_v1 *v1;
        init_v4 *v4;
        init_v5 *v5;
    } init;
    int (*start)(void *context, void **handle, const void *descriptor);
    int (*stop)(void *handle);
    int (*state)(void *handle, int state, const union state_arguments *arguments);
    int (*finalize)(void *context);
};

#define AT(type, member, offset) _Static_assert(offsetof(struct type, member) == (offset), #type "." #member)
#define SIZED(type, size) _Static_assert(sizeof(struct type) == (size), #type)
#define COMMON(type)                    \
    AT(type, parent, 8);                \
    AT(type, rank, 16);                 \
    AT(type, step, 24);                 \
    AT(type, proxy_op.pid, 24);         \
    AT(type, proxy_op.channel, 28);     \
    AT(type, proxy_op.peer, 32);        \
    AT(type, proxy_op.steps, 36);       \
    AT(type, proxy_op.chunk_bytes, 40); \
    AT(type, proxy_op.is_send, 44)
#define NAMED_BY_HASH(type)           \
    AT(type, coll.head.hash, 32);     \
    AT(type, coll.head.sequence, 40); \
    AT(type, coll.head.function, 48); \
    AT(type, coll.head.count, 72);    \
    AT(type, coll.head.root, 80);     \
    AT(type, coll.head.datatype, 88); \
    AT(type, p2p.hash, 32);           \
    AT(type, p2p.function, 40);       \
    AT(type, p2p.datatype, 56);       \
    AT(type, p2p.count, 64);          \
    AT(type, p2p.peer, 72)
#define NAMED_AT_INIT(type, coll, p2p)  \
    AT(type, coll.head.sequence, 24);   \
    AT(type, coll.head.function, 32);   \
    AT(type, coll.head.count, 56);      \
    AT(type, coll.head.root, 64);       \
    AT(type, coll.head.datatype, 72);   \
    AT(type, coll.route.channels, 80);  \
    AT(type, coll.route.algorithm, 88); \
    AT(type, coll.route.protocol, 96);  \
    AT(type, p2p.function, 24);         \
    AT(type, p2p.datatype, 40);         \
    AT(type, p2p.count, 48);            \
    AT(type, p2p.peer, 56);             \
    AT(type, p2p.channels, 60);         \
    AT(type, kernel.channel, 24);       \
    AT(type, kernel.gpu_time, 32)

SIZED(profiler, 48);
AT(profiler, init, 8);
AT(profiler, start, 16);
AT(profiler, stop, 24);
AT(profiler, state, 32);
AT(profiler, finalize, 40);

SIZED(descriptor_v1, 120);
COMMON(descriptor_v1);
AT(descriptor_v1, coll.hash, 32);
AT(descriptor_v1, coll.sequence, 40);
AT(descriptor_v1, coll.function, 48);
AT(descriptor_v1, coll.count, 72);
AT(descriptor_v1, coll.root, 80);
AT(descriptor_v1, coll.datatype, 84);
AT(descriptor_v1, coll.traffic_bytes, 96);
AT(descriptor_v1, coll.most_channels, 104);
AT(descriptor_v1, coll.algorithm, 106);
AT(descriptor_v1, coll.protocol, 107);
AT(descriptor_v1, p2p.hash, 32);
AT(descriptor_v1, p2p.function, 40);
AT(descriptor_v1, p2p.datatype, 56);
AT(descriptor_v1, p2p.count, 64);
AT(descriptor_v1, p2p.peer, 72);

SIZED(descriptor_v2, 128);
COMMON(descriptor_v2);
NAMED_BY_HASH(descriptor_v2);
AT(descriptor_v2, coll.traffic_bytes, 96);
AT(descriptor_v2, coll.route.channels, 104);
AT(descriptor_v2, coll.route.algorithm, 112);
AT(descriptor_v2, coll.route.protocol, 120);

SIZED(descriptor_v3, 120);
COMMON(descriptor_v3);
NAMED_BY_HASH(descriptor_v3);
AT(descriptor_v3, coll.route.channels, 96);
AT(descriptor_v3, coll.route.algorithm, 104);
AT(descriptor_v3, coll.route.protocol, 112);
AT(descriptor_v3, kernel_channel, 24);

SIZED(descriptor_v4, 104);
COMMON(descriptor_v4);
NAMED_AT_INIT(descriptor_v4, coll, p2p);

SIZED(descriptor_v5, 112);
COMMON(descriptor_v5);
NAMED_AT_INIT(descriptor_v5, coll.fields, p2p.fields);
AT(descriptor_v5, coll.group, 104);
AT(descriptor_v5, p2p.group, 64);
AT(descriptor_v5, coll_api.function, 24);
AT(descriptor_v5, coll_api.count, 32);
AT(descriptor_v5, coll_api.datatype, 40);
AT(descriptor_v5, coll_api.root, 48);
AT(descriptor_v5, coll_api.graph_captured, 64);
AT(descriptor_v5, copy_engine.sequence, 24);
AT(descriptor_v5, copy_engine.function, 32);
AT(descriptor_v5, copy_engine.count, 56);
AT(descriptor_v5, copy_engine.root, 64);
AT(descriptor_v5, copy_engine.datatype, 72);

#undef AT
#undef SIZED
#undef COMMON
#undef NAMED_BY_HASH
#undef NAMED_AT_INIT
