/* The plugin's life in a process: starting, communicators coming and going, the mask, fork and exit. */
#pragma once

#include "communicators.h"
#include "settings.h"

struct process {
    struct settings settings;
    uint64_t random, started_at_ns;
    unsigned interface_version;
    enum clock_source clock;
};

/* Written before the keeper starts, and never again. */
extern struct process process;

token process_attach(const struct communicator_facts *facts);
void process_detach(token context);

/* Guards the table of communicators. Never held in an event callback, nor during I/O. */
void process_lock(void);
void process_unlock(void);

/* Asks NCCL for the events that only a timeline needs, or stops asking. */
void process_want_timeline_events(bool wanted);

/* One line on stderr. For the keeper only: a write can block, or raise SIGPIPE. */
__attribute__((format(printf, 1, 2))) void warn(const char *format, ...);
