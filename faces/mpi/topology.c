/* Grids and graphs. Ranks are never reordered. */
#include "comm.h"

static int *copy_of(const int *values, int count)
{
    return values ? duplicate(values, (size_t)count, sizeof *values) : NULL;
}

static struct neighbors neighbors_create(int count, const int *ranks, const int *weights)
{
    return (struct neighbors){count, copy_of(ranks, count), copy_of(weights, count)};
}

static int edge_count(const struct topology *graph)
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
    copy->dims = copy_of(topology->dims, topology->dimensions);
    copy->periods = copy_of(topology->periods, topology->dimensions);
    copy->index = copy_of(topology->index, topology->node_count);
    copy->edges = copy_of(topology->edges, edge_count(topology));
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
                     topology->dims,
                     topology->periods,
                     topology->index,
                     topology->edges};
    for (size_t i = 0; i < COUNT_OF(arrays); i++)
        free(arrays[i]);
    free(topology);
}

static int require_topology(const struct comm *comm, int kind)
{
    if (comm->topology && comm->topology->kind == kind)
        return MPI_SUCCESS;
    return fail(MPI_ERR_TOPOLOGY, "comm has no %s topology",
                kind == MPI_CART    ? "Cartesian"
                : kind == MPI_GRAPH ? "graph"
                                    : "distributed graph");
}

static void copy_out(int *to, int capacity, const int *from, int count)
{
    for (int i = 0; i < MIN(capacity, count); i++)
        to[i] = from[i];
}

int mpi_topo_test(struct comm *comm, int *status)
{
    *status = comm->topology ? comm->topology->kind : MPI_UNDEFINED;
    return MPI_SUCCESS;
}

/* ---- Grids ---- */

/* Writes the `count` falling factors of `product`, none above `limit`, whose largest ones are the smallest. */
static bool factorize(int product, int count, int limit, int *factors)
{
    if (product == 1 || count <= 1) {
        for (int i = 0; i < count; i++)
            factors[i] = i ? 1 : product;
        return product <= (count ? limit : 1);
    }
    /* The divisors in rising order: those up to the square root, and then their partners. */
    int root = 1;
    while (root + 1 <= product / (root + 1))
        root++;
    for (int step = 2; step <= 2 * root; step++) {
        int small = step <= root ? step : 2 * root + 1 - step, first = step <= root ? small : product / small;
        if (product % small == 0 && first <= limit && factorize(product / first, count - 1, first, factors + 1)) {
            factors[0] = first;
            return true;
        }
    }
    return false;
}

int mpi_dims_create(int nnodes, int ndims, int dims[])
{
    if (nnodes < 1)
        return fail(MPI_ERR_ARG, "nnodes is %d, but must be 1 or more", nnodes);
    if (ndims < 0)
        return fail_negative(MPI_ERR_DIMS, "ndims", ndims);
    int rest = nnodes, open = 0;
    for (int i = 0; i < ndims; i++) {
        if (dims[i] < 0 || (dims[i] && rest % dims[i]))
            return fail(MPI_ERR_DIMS, "dims[%d] is %d, which does not fit %d nodes", i, dims[i], nnodes);
        rest /= dims[i] ? dims[i] : 1;
        open += !dims[i];
    }
    int *factors = allocate((size_t)open, sizeof *factors);
    bool found = factorize(rest, open, rest, factors);
    for (int i = 0, next = 0; found && i < ndims; i++)
        if (!dims[i])
            dims[i] = factors[next++];
    free(factors);
    return found ? MPI_SUCCESS : fail(MPI_ERR_DIMS, "dims do not come to %d nodes", nnodes);
}

static int stride_of(const struct topology *grid, int dimension)
{
    int stride = 1;
    for (int i = dimension + 1; i < grid->dimensions; i++)
        stride *= grid->dims[i];
    return stride;
}

static int coordinate_of(const struct topology *grid, int rank, int dimension)
{
    return rank / stride_of(grid, dimension) % grid->dims[dimension];
}

static int shifted(const struct topology *grid, int rank, int dimension, long long distance)
{
    int length = grid->dims[dimension], from = coordinate_of(grid, rank, dimension);
    long long to = from + distance;
    if (!grid->periods[dimension] && (to < 0 || to >= length))
        return MPI_PROC_NULL;
    return rank + ((int)((to % length + length) % length) - from) * stride_of(grid, dimension);
}

static void make_grid(struct comm *comm, int ndims, const int dims[], const int periods[])
{
    struct topology *grid = comm->topology = allocate(1, sizeof *grid);
    grid->kind = MPI_CART;
    grid->dimensions = ndims;
    grid->dims = copy_of(dims, ndims);
    grid->periods = allocate((size_t)ndims, sizeof(int));
    grid->sources = (struct neighbors){2 * ndims, allocate(2 * (size_t)ndims, sizeof(int)), NULL};
    for (int i = 0; i < 2 * ndims; i++) {
        grid->periods[i / 2] = periods[i / 2] != 0;
        grid->sources.ranks[i] = shifted(grid, comm->rank, i / 2, i % 2 ? 1 : -1);
    }
    grid->destinations = neighbors_create(2 * ndims, grid->sources.ranks, NULL);
}

int mpi_cart_map(struct comm *comm, int ndims, const int dims[], const int periods[], int *newrank)
{
    (void)periods;
    TRY(comm_require_intra(comm, "comm"));
    if (ndims < 0)
        return fail_negative(MPI_ERR_DIMS, "ndims", ndims);
    long long nodes = 1;
    for (int i = 0; i < ndims; i++) {
        if (dims[i] < 1)
            return fail(MPI_ERR_DIMS, "dims[%d] is %d, but must be 1 or more", i, dims[i]);
        if ((nodes *= dims[i]) > comm->peer_count)
            return fail(MPI_ERR_DIMS, "dims make a grid of more than the %d ranks of comm", comm->peer_count);
    }
    *newrank = comm->rank < nodes ? comm->rank : MPI_UNDEFINED;
    return MPI_SUCCESS;
}

int mpi_cart_create(struct comm *comm_old, int ndims, const int dims[], const int periods[], int reorder,
                    struct comm **comm_cart)
{
    (void)reorder;
    int rank = 0;
    TRY(mpi_cart_map(comm_old, ndims, dims, periods, &rank));
    TRY(mpi_comm_split(comm_old, rank == MPI_UNDEFINED ? MPI_UNDEFINED : 0, rank, comm_cart));
    if (*comm_cart)
        make_grid(*comm_cart, ndims, dims, periods);
    return MPI_SUCCESS;
}

int mpi_cart_sub(struct comm *comm, const int remain_dims[], struct comm **newcomm)
{
    TRY(require_topology(comm, MPI_CART));
    const struct topology *grid = comm->topology;
    if (grid->dimensions && !remain_dims)
        return fail_null("remain_dims");
    int *dims = allocate(2 * (size_t)grid->dimensions, sizeof *dims), *periods = dims + grid->dimensions;
    int kept = 0, color = 0;
    for (int i = 0; i < grid->dimensions; i++) {
        if (remain_dims[i]) {
            dims[kept] = grid->dims[i];
            periods[kept++] = grid->periods[i];
        } else {
            color = color * grid->dims[i] + coordinate_of(grid, comm->rank, i);
        }
    }
    int error = mpi_comm_split(comm, color, comm->rank, newcomm);
    if (!error)
        make_grid(*newcomm, kept, dims, periods);
    free(dims);
    return error;
}

int mpi_cartdim_get(struct comm *comm, int *ndims)
{
    TRY(require_topology(comm, MPI_CART));
    *ndims = comm->topology->dimensions;
    return MPI_SUCCESS;
}

int mpi_cart_coords(struct comm *comm, int rank, int maxdims, int coords[])
{
    TRY(require_topology(comm, MPI_CART));
    TRY(comm_check_rank(comm, rank, "rank"));
    if (maxdims < comm->topology->dimensions)
        return fail(MPI_ERR_ARG, "maxdims is %d, but the grid has %d", maxdims, comm->topology->dimensions);
    for (int i = 0; i < comm->topology->dimensions; i++)
        coords[i] = coordinate_of(comm->topology, rank, i);
    return MPI_SUCCESS;
}

int mpi_cart_get(struct comm *comm, int maxdims, int dims[], int periods[], int coords[])
{
    TRY(mpi_cart_coords(comm, comm->rank, maxdims, coords));
    copy_out(dims, maxdims, comm->topology->dims, comm->topology->dimensions);
    copy_out(periods, maxdims, comm->topology->periods, comm->topology->dimensions);
    return MPI_SUCCESS;
}

int mpi_cart_rank(struct comm *comm, const int coords[], int *rank)
{
    TRY(require_topology(comm, MPI_CART));
    if (comm->topology->dimensions && !coords)
        return fail_null("coords");
    int found = 0;
    for (int i = 0; i < comm->topology->dimensions; i++)
        if ((found = shifted(comm->topology, found, i, coords[i])) == MPI_PROC_NULL)
            return fail(MPI_ERR_ARG, "coords[%d] is %d, which is outside the grid", i, coords[i]);
    *rank = found;
    return MPI_SUCCESS;
}

int mpi_cart_shift(struct comm *comm, int direction, int disp, int *rank_source, int *rank_dest)
{
    TRY(require_topology(comm, MPI_CART));
    if (direction < 0 || direction >= comm->topology->dimensions)
        return fail(MPI_ERR_DIMS, "direction is %d, but the grid has %d", direction, comm->topology->dimensions);
    *rank_source = shifted(comm->topology, comm->rank, direction, -(long long)disp);
    *rank_dest = shifted(comm->topology, comm->rank, direction, disp);
    return MPI_SUCCESS;
}

/* ---- Graphs that every rank knows whole ---- */

static int check_ranks(const char *argument, const int *ranks, int count, int size)
{
    if (count > 0 && !ranks)
        return fail_null(argument);
    for (int i = 0; i < count; i++)
        if (ranks[i] < 0 || ranks[i] >= size)
            return fail(MPI_ERR_RANK, "%s[%d] is %d, but the ranks are 0 to %d", argument, i, ranks[i], size - 1);
    return MPI_SUCCESS;
}

/* Points into the graph. */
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
    }
    return MPI_SUCCESS;
}

int mpi_graphdims_get(struct comm *comm, int *nnodes, int *nedges)
{
    TRY(require_topology(comm, MPI_GRAPH));
    *nnodes = comm->topology->node_count;
    *nedges = edge_count(comm->topology);
    return MPI_SUCCESS;
}

int mpi_graph_get(struct comm *comm, int maxindex, int maxedges, int indx[], int edges[])
{
    TRY(require_topology(comm, MPI_GRAPH));
    copy_out(indx, maxindex, comm->topology->index, comm->topology->node_count);
    copy_out(edges, maxedges, comm->topology->edges, edge_count(comm->topology));
    return MPI_SUCCESS;
}

int mpi_graph_neighbors_count(struct comm *comm, int rank, int *nneighbors)
{
    TRY(require_topology(comm, MPI_GRAPH));
    TRY(comm_check_rank(comm, rank, "rank"));
    *nneighbors = neighbors_of(comm->topology, rank).count;
    return MPI_SUCCESS;
}

int mpi_graph_neighbors(struct comm *comm, int rank, int maxneighbors, int neighbors[])
{
    int count;
    TRY(mpi_graph_neighbors_count(comm, rank, &count));
    copy_out(neighbors, maxneighbors, neighbors_of(comm->topology, rank).ranks, count);
    return MPI_SUCCESS;
}

/* ---- Graphs of which each rank knows its own edges ---- */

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
    tutti_comm *engine;
    TRY(engine_result(tutti_comm_dup(comm_old->engine, &engine, NULL)));
    struct topology *graph = allocate(1, sizeof *graph);
    graph->kind = MPI_DIST_GRAPH;
    graph->weighted = sourceweights != MPI_UNWEIGHTED && destweights != MPI_UNWEIGHTED;
    graph->sources = neighbors_create(indegree, sources, graph->weighted ? sourceweights : NULL);
    graph->destinations = neighbors_create(outdegree, destinations, graph->weighted ? destweights : NULL);
    *comm_dist_graph = comm_derive(comm_old, engine, object_hold(comm_old->group), NULL);
    (*comm_dist_graph)->topology = graph;
    return mpi_comm_set_info(*comm_dist_graph, info);
}

/* An edge as one of its two ranks is told of it. */
struct edge_end {
    int rank, other, weight, is_source;
};

static int by_rank(const void *left, const void *right)
{
    return ((const struct edge_end *)left)->rank - ((const struct edge_end *)right)->rank;
}

/* Replaces the ends that this rank knows with those that are its own. */
static int deliver_ends(const struct comm *comm, struct edge_end **ends, size_t *count)
{
    size_t size = (size_t)comm->peer_count, *sent = allocate(2 * size, sizeof *sent), *received = sent + size,
           bytes = 0;
    qsort(*ends, *count, sizeof **ends, by_rank);
    for (size_t i = 0; i < *count; i++)
        sent[(*ends)[i].rank] += sizeof **ends;
    tutti_status status = tutti_alltoall(comm->engine, sent, received, 1, TUTTI_UINT64, NULL);
    for (size_t rank = 0; rank < size && status == TUTTI_OK; rank++)
        bytes += received[rank];
    struct edge_end *own = allocate(*count = bytes / sizeof *own, sizeof *own);
    if (status == TUTTI_OK)
        status = tutti_alltoallv(comm->engine, *ends, sent, NULL, own, received, NULL, TUTTI_UINT8, NULL);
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
    TRY(require_topology(comm, MPI_DIST_GRAPH));
    *indegree = comm->topology->sources.count;
    *outdegree = comm->topology->destinations.count;
    *weighted = comm->topology->weighted;
    return MPI_SUCCESS;
}

static void copy_neighbors(const struct neighbors *from, int capacity, int *ranks, int *weights)
{
    copy_out(ranks, capacity, from->ranks, from->count);
    if (from->weights && weights && weights != MPI_UNWEIGHTED && weights != MPI_WEIGHTS_EMPTY)
        copy_out(weights, capacity, from->weights, from->count);
}

int mpi_dist_graph_neighbors(struct comm *comm, int maxindegree, int sources[], int *sourceweights, int maxoutdegree,
                             int destinations[], int *destweights)
{
    TRY(require_topology(comm, MPI_DIST_GRAPH));
    copy_neighbors(&comm->topology->sources, maxindegree, sources, sourceweights);
    copy_neighbors(&comm->topology->destinations, maxoutdegree, destinations, destweights);
    return MPI_SUCCESS;
}
