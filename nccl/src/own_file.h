/* A descriptor that the job may close behind our back, after which its number can be one of the job's files.
 */
#pragma once

#include <errno.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base.h"

struct own_file {
    bool is_open;
    int descriptor;
    dev_t device;
    ino_t inode;
};

static inline struct own_file file_adopt(int descriptor) {
    struct stat info;
    if (descriptor < 0 || fstat(descriptor, &info) != 0) return (struct own_file){0};
    return (struct own_file){true, descriptor, info.st_dev, info.st_ino};
}

static inline bool file_is_ours(const struct own_file *file, struct stat *info) {
    return file->is_open && fstat(file->descriptor, info) == 0 && info->st_dev == file->device &&
           info->st_ino == file->inode;
}

/* Ours, and not deleted. */
static inline bool file_is_usable(const struct own_file *file) {
    struct stat info;
    return file_is_ours(file, &info) && info.st_nlink > 0;
}

static inline void file_close(struct own_file *file) {
    struct stat info;
    if (file_is_ours(file, &info)) close(file->descriptor);
    file->is_open = false;
}

static inline bool file_write(const struct own_file *file, const void *data, size_t bytes, uint64_t offset) {
    for (size_t done = 0; done < bytes;) {
        ssize_t written =
            pwrite(file->descriptor, (const char *)data + done, bytes - done, (off_t)(offset + done));
        if (written <= 0) return false;
        done += (size_t)written;
    }
    return true;
}
