#include "topology.h"

int *integers_copy(const int *values, int count)
{
    return values ? duplicate(values, (size_t)count, sizeof *values) : NULL;
}

struct neighbors neighbors_create(int count, const int *ranks, const int *weights)
{
    return (struct neighbors){count, integers_copy(ranks, count), integers_copy(weights, count)};
}

int topology_edge_count(const struct topology *graph)
{
    return graph->node_count ? graph->index[graph->node_count - 1] : 0;
}

struct topology *topology_copy(const struct topology *topology)
{
    if (!topology)
        return NULL;
    struct topology *copy = duplicate(topology, 1, sizeof *copy);
    const struct neighbors *in = &topology->sources, *out = &topology->destinations;
    copy->sources = neighbors_create(in->count, in->ranks, in->weights);
    copy->destinations = neighbors_create(out->count, out->ranks, out->weights);
    copy->connected = neighbors_create(topology->connected.count, topology->connected.ranks, NULL);
    copy->dims = integers_copy(topology->dims, topology->dimensions);
    copy->periods = integers_copy(topology->periods, topology->dimensions);
    copy->index = integers_copy(topology->index, topology->node_count);
    copy->edges = integers_copy(topology->edges, topology_edge_count(topology));
    return copy;
}

void topology_free(struct topology *topology)
{
    if (!topology)
        return;
    int *arrays[] = {topology->sources.ranks,
                     topology->sources.weights,
                     topology->destinations.ranks,
                     topology->destinations.weights,
                     topology->connected.ranks,
                     topology->dims,
                     topology->periods,
                     topology->index,
                     topology->edges};
    for (size_t i = 0; i < COUNT_OF(arrays); i++)
        free(arrays[i]);
    free(topology);
}

int topology_require(const struct comm *comm, int kind)
{
    if (comm->topology && comm->topology->kind == kind)
        return MPI_SUCCESS;
    return fail(MPI_ERR_TOPOLOGY, "comm has no %s topology",
                kind == MPI_CART    ? "Cartesian"
                : kind == MPI_GRAPH ? "graph"
                                    : "distributed graph");
}

void integers_copy_out(int *to, int capacity, const int *from, int count)
{
    for (int i = 0; i < MIN(capacity, count); i++)
        to[i] = from[i];
}

int mpi_topo_test(struct comm *comm, int *status)
{
    *status = comm->topology ? comm->topology->kind : MPI_UNDEFINED;
    return MPI_SUCCESS;
}
