/* This program has its own pread(), pwrite() and fstatfs(), which the library calls. They count, and can misbehave. */
#ifndef DISK_H
#define DISK_H

#include "model.h"

#include <stdatomic.h>

extern struct disk {
    atomic_bool is_fitful; /* calls are cut short, or interrupted */
    atomic_bool is_remote; /* it claims to be NFS */
    atomic_long full_from; /* the offset from which writes find no space; 0 for none */
    atomic_long calls, largest_call;
} disk;

#define PATH "checks.data" /* in the working folder */

/* Each is a collective that bypasses MPI's files. */
void file_store(const void *bytes, size_t length);
unsigned char *file_load(size_t *length);

/* Opens PATH for reading and writing, with hints that are keys and values up to a NULL. */
MPI_File file_open(MPI_Comm comm, const char *const *hints);

#endif
