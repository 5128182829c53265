/* A slice is a byte range of a stream. Its memory is described by a local datatype, or by a pattern that another
 * rank has sent. */
#ifndef TUTTI_MPI_SLICE_H
#define TUTTI_MPI_SLICE_H

#include "datatype.h"

#pragma GCC visibility push(hidden)

/* A flattened datatype: a list of runs, relative to `origin`. A rank can use it without having the datatype. */
struct pattern {
    tutti_packer packer;
    MPI_Aint origin;
    struct runs *runs;
    size_t count, capacity;
    size_t bytes;
    size_t current, current_offset; /* the index of the entry last copied, and its offset in the stream */
};

/* Appends the runs, merging them into the last entry if they continue it. */
void pattern_add(struct pattern *pattern, const struct runs *runs);

/* Empties the pattern, and reserves `capacity` entries. */
void pattern_clear(struct pattern *pattern, size_t capacity);

struct slice {
    tutti_packer packer;
    const tutti_packer *whole;
    char *start; /* the address if the slice is contiguous, or NULL */
    size_t offset, bytes;
};

/* A slice points to its data or pattern, which must outlive it. */
struct slice slice_of_data(const struct data *data, size_t offset, size_t bytes);
struct slice slice_of_pattern(struct pattern *pattern, MPI_Aint origin);

void slice_pack(const struct slice *slice, void *to);
void slice_unpack(const struct slice *slice, const void *from);
void slice_copy(const struct slice *to, const struct slice *from);

/* The struct slice itself must not move until the request is complete. */
tutti_status slice_send(const struct slice *slice, tutti_comm *tutti, int rank, int tag, tutti_request **request);
tutti_status slice_recv(const struct slice *slice, tutti_comm *tutti, int rank, int tag, tutti_request **request);

#pragma GCC visibility pop

#endif
