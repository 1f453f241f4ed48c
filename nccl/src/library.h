/* What can be learned of the library that loaded us, beyond what its interface says. */
#pragma once

#include "names.h"

struct library {
    bool is_rccl;
    struct address_range constants, program_constants;
};

/* `inside` is any address in it. */
struct library library_inspect(const void *inside);
