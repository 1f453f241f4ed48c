/* What the environment says: the mode, the runtime directory, and which job and rank this process is. */
#pragma once

#include <limits.h>

#include "base.h"

/* 128 characters of UTF-8. */
enum { JOB_BYTES = 513 };

struct settings {
    bool timing;
    bool mode_is_unknown;
    bool broadcasts_are_ordinary;
    char runtime_dir[PATH_MAX];
    char job_id[JOB_BYTES], launch_id[JOB_BYTES], host[256];
    int attempt, rank, world_size;
};

void settings_read(struct settings *settings);
