/* What Cartesian and graph topologies share. Ranks are never reordered. */
#ifndef TUTTI_MPI_TOPOLOGY_H
#define TUTTI_MPI_TOPOLOGY_H

#include "comm.h"

#pragma GCC visibility push(hidden)

int *integers_copy(const int *values, int count); /* returns NULL if `values` is NULL */
void integers_copy_out(int *to, int capacity, const int *from, int count);

/* Copies both arrays. */
struct neighbors neighbors_create(int count, const int *ranks, const int *weights);

int topology_edge_count(const struct topology *graph);
int topology_require(const struct comm *comm, int kind);

#pragma GCC visibility pop

#endif
