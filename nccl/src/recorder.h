/* A capture's recording: the ring's records, written to a file while the window is open. */
#pragma once

#include "base.h"

/* What the agent calls, from one thread at a time. Each returns 0 or an errno value.
 * Starting waits for nothing. Stopping waits until the file is whole, for at most `timeout_ms`. */
EXPORTED int gpuprof_nccl_start_recording(const char *path);
EXPORTED int gpuprof_nccl_stop_recording(int timeout_ms);

/* For the keeper. Returns whether a recording is under way. */
bool recorder_work(void);
void recorder_abandon(void);
