#include "library.h"

#include <dlfcn.h>
#include <link.h>
#include <stdlib.h>
#include <string.h>

struct search {
    uintptr_t inside;
    size_t objects_seen;
    const char *file;
    struct library found;
};

static int inspect_object(struct dl_phdr_info *object, size_t size, void *argument) {
    (void)size;
    struct search *search = argument;
    const char *name = object->dlpi_name ? object->dlpi_name : "";
    if (strstr(name, "/librccl.") || strstr(name, "/libamdhip64.")) search->found.is_rccl = true;
    /* Segments are in order of address, and constants are in those before the first writable one. */
    struct address_range constants = {0};
    bool past_constants = false, is_the_library = false;
    for (const ElfW(Phdr) *segment = object->dlpi_phdr; segment < object->dlpi_phdr + object->dlpi_phnum;
         segment++) {
        if (segment->p_type != PT_LOAD) continue;
        uintptr_t start = object->dlpi_addr + segment->p_vaddr, end = start + segment->p_memsz;
        is_the_library |= start <= search->inside && search->inside < end;
        past_constants |= (segment->p_flags & PF_W) != 0;
        if (!past_constants) constants = (struct address_range){constants.end ? constants.start : start, end};
    }
    if (search->objects_seen++ == 0) search->found.program_constants = constants;
    if (is_the_library) {
        search->found.constants = constants;
        search->file = name;
    }
    return 0;
}

/* 0 where NCCL is linked into a library that does not export it. */
static int nccl_version(const char *file) {
    void *library = file ? dlopen(*file ? file : NULL, RTLD_LAZY | RTLD_NOLOAD) : NULL;
    if (!library) return 0;
    void *symbol = dlsym(library, "ncclGetVersion");
    int (*get_version)(int *), version = 0;
    memcpy(&get_version, &symbol, sizeof symbol);
    if (symbol) get_version(&version);
    dlclose(library);
    return version;
}

struct library library_inspect(const void *inside) {
    struct search search = {.inside = (uintptr_t)inside};
    dl_iterate_phdr(inspect_object, &search);
    const char *setting = getenv("NCCL_ALLGATHERV_ENABLE");
    bool avoided = setting && strcmp(setting, "0") == 0;
    search.found.shifts_times_after_broadcast = !avoided && nccl_version(search.file) / 100 == 231;
    return search.found;
}
