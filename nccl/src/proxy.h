/* The proxy thread's work on the network: bytes, and what its steps wait for. */
#pragma once

#include "abi.h"
#include "base.h"
#include "ring.h"

/* Off unless the mode is `timing`, so that the totals never cover only the captures. */
extern _Atomic bool proxy_is_counted;
extern _Atomic int32_t own_pid;

token start_proxy_op(token context, token parent, const struct proxy_op_fields *fields);
void note_proxy_op_state(token handle, int state, const union state_arguments *arguments);
void stop_proxy_op(token handle);

token start_proxy_step(token context, token parent, int step);
/* `arguments` is NULL before v4. */
void note_proxy_step_state(token handle, int state, const union state_arguments *arguments);
void stop_proxy_step(token handle);

token start_proxy_control(token context);

/* For the end of a timeline. Some releases never stop a receive step. */
void record_open_steps(uint64_t since, void (*write)(const struct record *));

void proxy_reset(void);
