/* The plugin's one thread. It does all the I/O, so that NCCL's threads never wait for a file. */
#pragma once

#include "base.h"

/* Under the process's lock. If no thread can be had, the next communicator tries again. */
void keeper_ensure_running(void);
bool keeper_is_running(void);
void keeper_wake(void);
void keeper_abandon(void);

/* Sleeps while `word` holds `seen`, for at most `ns`. Unlike a condition variable, it has no state to break
 * in a fork. */
void wait_for_change(_Atomic uint32_t *word, uint32_t seen, uint64_t ns);
void announce_change(_Atomic uint32_t *word);
