/* Parts of streams, whoever describes their places: a datatype here, or a pattern that another rank has sent. */
#ifndef TUTTI_MPI_SLICE_H
#define TUTTI_MPI_SLICE_H

#include "datatype.h"

#pragma GCC visibility push(hidden)

/* A flat list of places, counted from `origin`. It means the same to a rank that does not have the datatype. */
struct pattern {
    tutti_packer packer;
    MPI_Aint origin;
    struct runs *runs;
    size_t count, capacity;
    size_t bytes;
    size_t current, current_offset; /* the entry that was copied last, and its place in the stream */
};

/* Joins the runs to the last entry if they continue it. */
void pattern_add(struct pattern *pattern, const struct runs *runs);

/* Empties it, and makes room for that many entries. */
void pattern_clear(struct pattern *pattern, size_t capacity);

struct slice {
    tutti_packer packer;
    const tutti_packer *whole;
    char *start; /* if it lies in one piece; else NULL */
    size_t offset, bytes;
};

/* A slice lasts as long as what it is made of. */
struct slice slice_of_data(const struct data *data, size_t offset, size_t bytes);
struct slice slice_of_pattern(struct pattern *pattern, MPI_Aint origin);

void slice_pack(const struct slice *slice, void *to);
void slice_unpack(const struct slice *slice, const void *from);
void slice_copy(const struct slice *to, const struct slice *from);

/* The slice must stay where it is until the request is complete. */
tutti_status slice_send(const struct slice *slice, tutti_comm *engine, int rank, int tag, tutti_request **request);
tutti_status slice_recv(const struct slice *slice, tutti_comm *engine, int rank, int tag, tutti_request **request);

#pragma GCC visibility pop

#endif
