/* This program has its own pread(), pwrite(), fsync(), close(), fstatfs() and fgetxattr(), which the library calls.
 * They count, and can misbehave. */
#ifndef DISK_H
#define DISK_H

#include "model.h"

#include <stdatomic.h>

extern struct disk {
    atomic_bool is_flaky;      /* calls are cut short, or interrupted */
    atomic_bool is_fuse;       /* it claims to be FUSE */
    atomic_bool is_remote;     /* it claims to be NFS */
    atomic_bool is_shrinking;  /* each write is followed by a truncation to nothing */
    atomic_long full_from;     /* the offset from which writes find no space; 0 for none */
    const bool *_Atomic owned; /* if set, the job fails when a write covers an offset for which this is false */
    atomic_int sync_error, close_error; /* an errno, or 0; close_error is for the file that was written last */
    atomic_long calls, largest_call, syncs;
    atomic_long direct_calls; /* with O_DIRECT, while it claims to be FUSE */

    const void *layout; /* if set, it claims to be Lustre, and this is the attribute lustre.lov */
    size_t layout_bytes;
} disk;

#define PATH "checks.data" /* in the working folder */
#define FINE(call) check_error(call, MPI_SUCCESS, "")
#define IGNORED MPI_STATUS_IGNORE

/* Each is a collective that bypasses MPI's files. */
void file_store(const void *bytes, size_t length);
unsigned char *file_load(size_t *length);

/* Opens PATH for reading and writing, with hints that are keys and values up to a NULL. */
MPI_File file_open(MPI_Comm comm, const char *const *hints);

bool sieves_writes(MPI_File file); /* by the hints that it reports */

/* This rank sees `length` elements of every `period`. */
void set_striped_view(MPI_File file, MPI_Datatype element, int length, int period, const char *representation);

/* Fails unless `count` pieces of each rank take turns in the file, each filled with its rank plus one. */
void check_stripes(int length, int count);

#endif
