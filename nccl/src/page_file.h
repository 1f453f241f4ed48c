/* The page's file. It is written and never mapped, because truncating a mapped file kills the job with
 * SIGBUS. */
#pragma once

#include "base.h"

/* Puts the file back if it has gone. Says so once if it cannot. */
void page_file_write(const char *text, size_t length);
void page_file_remove(void);
void page_file_abandon(void);
