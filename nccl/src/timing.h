/* Operations in flight. An operation's own stop means only that it was queued; its children say when it ran.
 */
#pragma once

#include "communicators.h"

#define UNKNOWN_BYTES UINT64_MAX

token timing_begin(struct communicator *communicator, token context, uint64_t packed, uint64_t position,
                   uint64_t bytes, unsigned channels);

token start_kernel(token operation, unsigned channel, uint64_t gpu_time);
void end_kernel(token kernel, uint64_t gpu_time);

/* For v1 and v2, which have no kernel events. */
void timing_note_proxy_op(token operation, bool has_ended);

struct backlog {
    token context;
    uint64_t operations, oldest_position, oldest, oldest_queued_at;
};

/* Closes the operations that will get no more events, and lists the rest by communicator. */
void timing_sweep(uint64_t now, struct backlog backlogs[MOST_COMMUNICATORS]);

void timing_reset(void);
