#include "library.h"

#include <link.h>
#include <string.h>

struct search {
    uintptr_t inside;
    size_t objects_seen;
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
    if (is_the_library) search->found.constants = constants;
    return 0;
}

struct library library_inspect(const void *inside) {
    struct search search = {.inside = (uintptr_t)inside};
    dl_iterate_phdr(inspect_object, &search);
    return search.found;
}
