/* Graph topologies, of both kinds. */
#include "topology.h"

/* PETSc skips a graph's collectives on ranks with no neighbors, so no such call may wait for those ranks. This does
 * the part that takes all ranks ahead of the calls. */
static int prepare_collectives(struct comm *comm)
{
    struct topology *graph = comm->topology;
    int degree = graph->sources.count + graph->destinations.count;
    int *degrees = allocate((size_t)comm->peer_count, sizeof *degrees);
    int error = engine_result(tutti_allgather(comm->tutti, &degree, degrees, 1, TUTTI_INT32, NULL));
    graph->connected.ranks = degrees; /* compacted in place */
    for (int rank = 0; rank < comm->peer_count; rank++)
        if (degrees[rank])
            graph->connected.ranks[graph->connected.count++] = rank;
    return error ? error : comm_open_shadow(comm, BLOCKING);
}

/* ---- MPI_GRAPH: every rank knows all edges ---- */

static int check_ranks(const char *argument, const int *ranks, int count, int size)
{
    if (count > 0 && !ranks)
        return fail_null(argument);
    for (int i = 0; i < count; i++)
        if (ranks[i] < 0 || ranks[i] >= size)
            return fail(MPI_ERR_RANK, "%s[%d] is %d, but the ranks are 0 to %d", argument, i, ranks[i], size - 1);
    return MPI_SUCCESS;
}

/* The result points into graph->edges. */
static struct neighbors neighbors_of(const struct topology *graph, int rank)
{
    int first = rank ? graph->index[rank - 1] : 0, count = graph->index[rank] - first;
    return (struct neighbors){count, count ? graph->edges + first : NULL, NULL};
}

int mpi_graph_map(struct comm *comm, int nnodes, const int indx[], const int edges[], int *newrank)
{
    TRY(comm_require_intra(comm, "comm"));
    if (nnodes > comm->peer_count)
        return fail(MPI_ERR_ARG, "nnodes is %d, but comm has %d ranks", nnodes, comm->peer_count);
    for (int i = 0; i < nnodes; i++)
        if (indx[i] < (i ? indx[i - 1] : 0))
            return fail(MPI_ERR_ARG, "index[%d] is %d, which is less than the one before", i, indx[i]);
    TRY(check_ranks("edges", edges, nnodes ? indx[nnodes - 1] : 0, nnodes));
    *newrank = comm->rank < nnodes ? comm->rank : MPI_UNDEFINED;
    return MPI_SUCCESS;
}

int mpi_graph_create(struct comm *comm_old, int nnodes, const int indx[], const int edges[], int reorder,
                     struct comm **comm_graph)
{
    (void)reorder;
    int rank = 0;
    TRY(mpi_graph_map(comm_old, nnodes, indx, edges, &rank));
    TRY(mpi_comm_split(comm_old, rank == MPI_UNDEFINED ? MPI_UNDEFINED : 0, rank, comm_graph));
    if (*comm_graph) {
        struct topology graph = {MPI_GRAPH, .node_count = nnodes, .index = (int *)indx, .edges = (int *)edges};
        graph.sources = graph.destinations = neighbors_of(&graph, rank);
        (*comm_graph)->topology = topology_copy(&graph);
        TRY(prepare_collectives(*comm_graph));
    }
    return MPI_SUCCESS;
}

int mpi_graphdims_get(struct comm *comm, int *nnodes, int *nedges)
{
    TRY(topology_require(comm, MPI_GRAPH));
    *nnodes = comm->topology->node_count;
    *nedges = topology_edge_count(comm->topology);
    return MPI_SUCCESS;
}

int mpi_graph_get(struct comm *comm, int maxindex, int maxedges, int indx[], int edges[])
{
    TRY(topology_require(comm, MPI_GRAPH));
    integers_copy_out(indx, maxindex, comm->topology->index, comm->topology->node_count);
    integers_copy_out(edges, maxedges, comm->topology->edges, topology_edge_count(comm->topology));
    return MPI_SUCCESS;
}

int mpi_graph_neighbors_count(struct comm *comm, int rank, int *nneighbors)
{
    TRY(topology_require(comm, MPI_GRAPH));
    TRY(comm_check_rank(comm, rank, "rank"));
    *nneighbors = neighbors_of(comm->topology, rank).count;
    return MPI_SUCCESS;
}

int mpi_graph_neighbors(struct comm *comm, int rank, int maxneighbors, int neighbors[])
{
    int count;
    TRY(mpi_graph_neighbors_count(comm, rank, &count));
    integers_copy_out(neighbors, maxneighbors, neighbors_of(comm->topology, rank).ranks, count);
    return MPI_SUCCESS;
}

/* ---- MPI_DIST_GRAPH: each rank knows its own edges ---- */

static int check_weights(const char *argument, const int *weights, int count)
{
    if (weights == MPI_UNWEIGHTED || !count)
        return MPI_SUCCESS;
    if (!weights || weights == MPI_WEIGHTS_EMPTY)
        return fail(MPI_ERR_ARG, "%s is empty, but there are %d edges", argument, count);
    for (int i = 0; i < count; i++)
        if (weights[i] < 0)
            return fail(MPI_ERR_ARG, "%s[%d] is %d, which is negative", argument, i, weights[i]);
    return MPI_SUCCESS;
}

int mpi_dist_graph_create_adjacent(struct comm *comm_old, int indegree, const int sources[], const int *sourceweights,
                                   int outdegree, const int destinations[], const int *destweights, struct info *info,
                                   int reorder, struct comm **comm_dist_graph)
{
    (void)reorder;
    TRY(comm_require_intra(comm_old, "comm_old"));
    TRY(check_ranks("sources", sources, indegree, comm_old->peer_count));
    TRY(check_ranks("destinations", destinations, outdegree, comm_old->peer_count));
    TRY(check_weights("sourceweights", sourceweights, indegree));
    TRY(check_weights("destweights", destweights, outdegree));
    tutti_comm *tutti;
    TRY(engine_result(tutti_comm_dup(comm_old->tutti, &tutti, NULL)));
    struct topology *graph = allocate(1, sizeof *graph);
    graph->kind = MPI_DIST_GRAPH;
    graph->weighted = sourceweights != MPI_UNWEIGHTED && destweights != MPI_UNWEIGHTED;
    graph->sources = neighbors_create(indegree, sources, graph->weighted ? sourceweights : NULL);
    graph->destinations = neighbors_create(outdegree, destinations, graph->weighted ? destweights : NULL);
    *comm_dist_graph = comm_derive(comm_old, tutti, object_hold(comm_old->group), NULL);
    (*comm_dist_graph)->topology = graph;
    TRY(prepare_collectives(*comm_dist_graph));
    return mpi_comm_set_info(*comm_dist_graph, info);
}

/* One end of an edge, to be sent to `rank`. */
struct edge_end {
    int rank, other, weight, is_source;
};

static int by_rank(const void *left, const void *right)
{
    return ((const struct edge_end *)left)->rank - ((const struct edge_end *)right)->rank;
}

/* Sends each entry of *ends to its rank, and replaces *ends with the entries that this rank receives. */
static int deliver_ends(const struct comm *comm, struct edge_end **ends, size_t *count)
{
    size_t size = (size_t)comm->peer_count, *sent = allocate(2 * size, sizeof *sent), *received = sent + size,
           bytes = 0;
    qsort(*ends, *count, sizeof **ends, by_rank);
    for (size_t i = 0; i < *count; i++)
        sent[(*ends)[i].rank] += sizeof **ends;
    tutti_status status = tutti_alltoall(comm->tutti, sent, received, 1, TUTTI_UINT64, NULL);
    for (size_t rank = 0; rank < size && status == TUTTI_OK; rank++)
        bytes += received[rank];
    struct edge_end *own = allocate(*count = bytes / sizeof *own, sizeof *own);
    if (status == TUTTI_OK)
        status = tutti_alltoallv(comm->tutti, *ends, sent, NULL, own, received, NULL, TUTTI_UINT8, NULL);
    free(sent);
    free(*ends);
    *ends = own;
    return engine_result(status);
}

int mpi_dist_graph_create(struct comm *comm_old, int n, const int sources[], const int degrees[],
                          const int destinations[], const int *weights, struct info *info, int reorder,
                          struct comm **comm_dist_graph)
{
    int edges = 0;
    for (int i = 0; i < n; i++)
        if (degrees[i] < 0 || __builtin_add_overflow(edges, degrees[i], &edges))
            return fail(MPI_ERR_ARG, "degrees[%d] is %d, which is negative or too large", i, degrees[i]);
    TRY(comm_require_intra(comm_old, "comm_old"));
    TRY(check_ranks("sources", sources, n, comm_old->peer_count));
    TRY(check_ranks("destinations", destinations, edges, comm_old->peer_count));
    TRY(check_weights("weights", weights, edges));

    bool weighted = weights != MPI_UNWEIGHTED;
    size_t count = 0;
    struct edge_end *ends = allocate(2 * (size_t)edges, sizeof *ends);
    for (int i = 0, edge = 0; i < n; i++) {
        for (int end = edge + degrees[i]; edge < end; edge++) {
            ends[count++] = (struct edge_end){sources[i], destinations[edge], weighted ? weights[edge] : 0, true};
            ends[count++] = (struct edge_end){destinations[edge], sources[i], weighted ? weights[edge] : 0, false};
        }
    }
    int error = deliver_ends(comm_old, &ends, &count), *room = allocate(4 * count, sizeof *room);
    struct neighbors in = {0, room, room + count}, out = {0, room + 2 * count, room + 3 * count};
    for (size_t i = 0; i < count; i++) {
        struct neighbors *side = ends[i].is_source ? &out : &in;
        side->ranks[side->count] = ends[i].other;
        side->weights[side->count++] = ends[i].weight;
    }
    if (!error)
        error =
            mpi_dist_graph_create_adjacent(comm_old, in.count, in.ranks, weighted ? in.weights : weights, out.count,
                                           out.ranks, weighted ? out.weights : weights, info, reorder, comm_dist_graph);
    /* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): room is never one of the constants for weights */
    free(room);
    free(ends);
    return error;
}

int mpi_dist_graph_neighbors_count(struct comm *comm, int *indegree, int *outdegree, int *weighted)
{
    TRY(topology_require(comm, MPI_DIST_GRAPH));
    *indegree = comm->topology->sources.count;
    *outdegree = comm->topology->destinations.count;
    *weighted = comm->topology->weighted;
    return MPI_SUCCESS;
}

static void copy_neighbors(const struct neighbors *from, int capacity, int *ranks, int *weights)
{
    integers_copy_out(ranks, capacity, from->ranks, from->count);
    if (from->weights && weights && weights != MPI_UNWEIGHTED && weights != MPI_WEIGHTS_EMPTY)
        integers_copy_out(weights, capacity, from->weights, from->count);
}

int mpi_dist_graph_neighbors(struct comm *comm, int maxindegree, int sources[], int *sourceweights, int maxoutdegree,
                             int destinations[], int *destweights)
{
    TRY(topology_require(comm, MPI_DIST_GRAPH));
    copy_neighbors(&comm->topology->sources, maxindegree, sources, sourceweights);
    copy_neighbors(&comm->topology->destinations, maxoutdegree, destinations, destweights);
    return MPI_SUCCESS;
}
