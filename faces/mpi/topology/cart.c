/* Cartesian topologies. */
#include "topology.h"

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

static void set_cart_topology(struct comm *comm, int ndims, const int dims[], const int periods[])
{
    struct topology *grid = comm->topology = allocate(1, sizeof *grid);
    grid->kind = MPI_CART;
    grid->dimensions = ndims;
    grid->dims = integers_copy(dims, ndims);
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
        set_cart_topology(*comm_cart, ndims, dims, periods);
    return MPI_SUCCESS;
}

int mpi_cart_sub(struct comm *comm, const int remain_dims[], struct comm **newcomm)
{
    TRY(topology_require(comm, MPI_CART));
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
        set_cart_topology(*newcomm, kept, dims, periods);
    free(dims);
    return error;
}

int mpi_cartdim_get(struct comm *comm, int *ndims)
{
    TRY(topology_require(comm, MPI_CART));
    *ndims = comm->topology->dimensions;
    return MPI_SUCCESS;
}

int mpi_cart_coords(struct comm *comm, int rank, int maxdims, int coords[])
{
    TRY(topology_require(comm, MPI_CART));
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
    integers_copy_out(dims, maxdims, comm->topology->dims, comm->topology->dimensions);
    integers_copy_out(periods, maxdims, comm->topology->periods, comm->topology->dimensions);
    return MPI_SUCCESS;
}

int mpi_cart_rank(struct comm *comm, const int coords[], int *rank)
{
    TRY(topology_require(comm, MPI_CART));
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
    TRY(topology_require(comm, MPI_CART));
    if (direction < 0 || direction >= comm->topology->dimensions)
        return fail(MPI_ERR_DIMS, "direction is %d, but the grid has %d", direction, comm->topology->dimensions);
    *rank_source = shifted(comm->topology, comm->rank, direction, -(long long)disp);
    *rank_dest = shifted(comm->topology, comm->rank, direction, disp);
    return MPI_SUCCESS;
}
