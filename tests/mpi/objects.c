/* Scenarios about operators, topologies, communicators and their attributes. Each runs on any number of ranks. */
#include "checks.h"

#include <complex.h>

#define CHECK_LOCATION(c_type, datatype)                                                                \
    do {                                                                                                \
        struct {                                                                                        \
            c_type value;                                                                               \
            int index;                                                                                  \
        } mine[2] = {{(c_type)(rank / 2), rank}, {(c_type)-rank, rank}}, least[2], most[2];             \
        MPI_Allreduce(mine, least, 2, datatype, MPI_MINLOC, WORLD);                                     \
        MPI_Allreduce(mine, most, 2, datatype, MPI_MAXLOC, WORLD);                                      \
        CHECK(least[0].value == 0 && least[0].index == 0 && least[1].value == 1 - size);                \
        CHECK(least[1].index == size - 1 && most[0].index == (size - 1) / 2 * 2 && most[1].index == 0); \
    } while (0)

#define CHECK_COMPLEX(c_type, datatype)                               \
    do {                                                              \
        c_type mine = 1 + I, sum, product, wanted = 1;                \
        MPI_Allreduce(&mine, &sum, 1, datatype, MPI_SUM, WORLD);      \
        MPI_Allreduce(&mine, &product, 1, datatype, MPI_PROD, WORLD); \
        for (int i = 0; i < size; i++)                                \
            wanted *= mine;                                           \
        CHECK(sum == size * mine && product == wanted);               \
    } while (0)

void check_operators(void)
{
    CHECK_LOCATION(short, MPI_SHORT_INT);
    CHECK_LOCATION(int, MPI_2INT);
    CHECK_LOCATION(long, MPI_LONG_INT);
    /* NOLINTBEGIN(bugprone-integer-division): the values are whole, so that ranks tie */
    CHECK_LOCATION(float, MPI_FLOAT_INT);
    CHECK_LOCATION(double, MPI_DOUBLE_INT);
    CHECK_LOCATION(long double, MPI_LONG_DOUBLE_INT);
    /* NOLINTEND(bugprone-integer-division) */
    CHECK_COMPLEX(float complex, MPI_C_FLOAT_COMPLEX);
    CHECK_COMPLEX(double complex, MPI_C_DOUBLE_COMPLEX);
    CHECK_COMPLEX(long double complex, MPI_C_LONG_DOUBLE_COMPLEX);

    long double fine = 1 + 0x1p-58L, sum; /* which a double cannot hold */
    MPI_Scan(&fine, &sum, 1, MPI_LONG_DOUBLE, MPI_SUM, WORLD);
    CHECK(sum == (rank + 1) * fine);
    unsigned char external[16];
    MPI_Pack_external("external32", &fine, 1, MPI_LONG_DOUBLE, external, sizeof external, &(MPI_Aint){0});
    CHECK(memcmp(external, (unsigned char[16]){0x3f, 0xff, [9] = 0x40}, sizeof external) == 0);
    int left[] = {1, 5}, right[] = {4, 2};
    MPI_Reduce_local(left, right, 2, MPI_INT, MPI_MAX);
    CHECK(right[0] == 4 && right[1] == 5);
}

/* Rank 0 has an edge to each rank and itself, and each other rank one back. A copy keeps them. */
static void check_star(void)
{
    MPI_Comm star, copy;
    int index[size], edges[2 * size], got[size], nodes, edge_count, degree;
    for (int node = 0; node < size; node++) {
        index[node] = size + node;
        edges[node] = node;
        edges[size + node] = 0;
    }
    MPI_Graph_create(WORLD, size, index, edges, false, &star);
    MPI_Comm_dup(star, &copy);
    MPI_Comm_free(&star);
    MPI_Graphdims_get(copy, &nodes, &edge_count);
    MPI_Graph_neighbors_count(copy, rank, &degree);
    CHECK(nodes == size && edge_count == 2 * size - 1 && degree == (rank ? 1 : size));
    MPI_Neighbor_allgather(&rank, 1, MPI_INT, got, 1, MPI_INT, copy);
    for (int i = 0; i < degree; i++)
        CHECK(got[i] == i);
    MPI_Comm_free(&copy);
}

/* The odd ranks form a ring. The even ones have no neighbors, and only rank 0 of them makes the calls. */
static void check_isolated_ranks(void)
{
    MPI_Comm ring, copy;
    MPI_Request requests[2];
    int degree = rank % 2, odd = size / 2 * 2, sent[2] = {rank, -rank}, got[2] = {0, 0};
    int from = degree ? (rank + odd - 2) % odd : 0, to = degree ? (rank + 2) % odd : 0;
    MPI_Dist_graph_create_adjacent(WORLD, degree, &from, MPI_UNWEIGHTED, degree, &to, MPI_UNWEIGHTED, MPI_INFO_NULL,
                                   false, &ring);
    MPI_Comm_dup(ring, &copy);
    MPI_Comm_free(&ring);
    if (degree || rank == 0) {
        for (int i = 0; i < 2; i++)
            MPI_Neighbor_alltoall_init(&sent[i], 1, MPI_INT, &got[i], 1, MPI_INT, copy, MPI_INFO_NULL, &requests[i]);
        for (int i = 0; i < 2; i++)
            MPI_Start(&requests[(i + rank / 2) % 2]); /* neighbors start them in opposite orders */
        MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
        CHECK(got[0] == from && got[1] == -from);
        for (int i = 0; i < 2; i++)
            MPI_Request_free(&requests[i]);
    }
    MPI_Comm_free(&copy);
}

void check_neighbours(void)
{
    MPI_Comm grid, row, ring;
    int dims[2] = {0, 0}, coords[2], around[4], got[4] = {-1, -1, -1, -1}, row_size;
    MPI_Dims_create(size, 2, dims);
    CHECK(dims[0] * dims[1] == size && dims[0] >= dims[1]);
    MPI_Cart_create(WORLD, 2, dims, (int[]){false, true}, false, &grid);
    MPI_Cart_coords(grid, rank, 2, coords);
    CHECK(coords[0] * dims[1] + coords[1] == rank);
    MPI_Cart_shift(grid, 0, 1, &around[0], &around[1]);
    MPI_Cart_shift(grid, 1, 1, &around[2], &around[3]);
    CHECK(around[0] == (coords[0] ? rank - dims[1] : MPI_PROC_NULL));
    CHECK(around[3] == rank - coords[1] + (coords[1] + 1) % dims[1]);
    int sent[4] = {4 * rank, 4 * rank + 1, 4 * rank + 2, 4 * rank + 3};
    MPI_Neighbor_alltoall(sent, 1, MPI_INT, got, 1, MPI_INT, grid);
    for (int i = 0; i < 4; i++)
        CHECK(got[i] == (around[i] == MPI_PROC_NULL ? -1 : 4 * around[i] + (i ^ 1)));
    MPI_Cart_sub(grid, (int[]){false, true}, &row);
    MPI_Comm_size(row, &row_size);
    CHECK(row_size == dims[1]);

    /* Each rank names an edge that need not be its own. */
    MPI_Request request;
    int from = (rank + 1) % size, to = (rank + 2) % size, weight = 10 + from;
    MPI_Dist_graph_create(WORLD, 1, &from, (int[]){1}, &to, &weight, MPI_INFO_NULL, false, &ring);
    MPI_Dist_graph_neighbors(ring, 1, &from, &got[0], 1, &to, &weight);
    CHECK(from == (rank + size - 1) % size && to == (rank + 1) % size && got[0] == 10 + from && weight == 10 + rank);
    MPI_Ineighbor_allgather(&rank, 1, MPI_INT, got, 1, MPI_INT, ring, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    CHECK(got[0] == from);
    MPI_Comm_free(&ring);
    MPI_Comm_free(&row);
    MPI_Comm_free(&grid);
    check_star();
    check_isolated_ranks();
}

void check_addresses(void)
{
    MPI_Comm ring;
    MPI_Datatype both, ints = MPI_INT;
    MPI_Aint places[2];
    int number = rank, other = -1, previous = (rank + size - 1) % size;
    double half = rank + 0.5;
    MPI_Get_address(&number, &places[0]);
    MPI_Get_address(&other, &places[1]);
    MPI_Dist_graph_create_adjacent(WORLD, 1, &previous, MPI_UNWEIGHTED, 1, (int[]){(rank + 1) % size}, MPI_UNWEIGHTED,
                                   MPI_INFO_NULL, false, &ring);
    MPI_Neighbor_alltoallw(MPI_BOTTOM, (int[]){1}, &places[0], &ints, MPI_BOTTOM, (int[]){1}, &places[1], &ints, ring);
    CHECK(other == previous);

    MPI_Get_address(&half, &places[1]);
    MPI_Type_create_struct(2, (int[]){1, 1}, places, (MPI_Datatype[]){MPI_INT, MPI_DOUBLE}, &both);
    MPI_Type_commit(&both);
    MPI_Bcast(MPI_BOTTOM, 1, both, size - 1, WORLD);
    CHECK(number == size - 1 && half == size - 0.5);
    MPI_Type_free(&both);
    MPI_Comm_free(&ring);
}

void check_many_communicators(void)
{
    enum { COUNT = 30000 };
    MPI_Comm *comms = allocate(COUNT, sizeof *comms);
    for (int i = 0; i < COUNT; i++)
        MPI_Comm_dup(WORLD, &comms[i]);
    for (int i = 0; i < COUNT; i++) {
        int sum;
        MPI_Allreduce(&i, &sum, 1, MPI_INT, MPI_SUM, comms[i]);
        CHECK(sum == i * size);
    }
    for (int i = 0; i < COUNT; i++)
        MPI_Comm_free(&comms[i]);
    free(comms);
}

void check_groups(void)
{
    MPI_Group all, even, odd, both;
    MPI_Comm half, between, merged, host;
    int result, own;
    MPI_Comm_group(WORLD, &all);
    MPI_Group_range_incl(all, 1, (int[][3]){{0, size - 1, 2}}, &even);
    MPI_Group_difference(all, even, &odd);
    MPI_Group_union(odd, even, &both);
    MPI_Group_compare(all, both, &result);
    CHECK(result == (size > 1 ? MPI_SIMILAR : MPI_IDENT));
    MPI_Comm_create_group(WORLD, rank % 2 ? odd : even, 0, &half);
    MPI_Comm_rank(half, &own);
    CHECK(own == rank / 2);
    if (size > 1) {
        MPI_Intercomm_create(half, 0, WORLD, 1 - rank % 2, 0, &between);
        MPI_Intercomm_merge(between, rank % 2 == 0, &merged);
        MPI_Comm_rank(merged, &own);
        MPI_Group_translate_ranks(all, 1, &rank, both, &result);
        CHECK(own == result);
        MPI_Comm_free(&merged);
        MPI_Comm_free(&between);
    }
    MPI_Comm_split_type(WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host);
    MPI_Comm_compare(host, getenv("TUTTI_TRANSPORTS") ? MPI_COMM_SELF : WORLD, &result);
    CHECK(result == MPI_CONGRUENT);
    MPI_Comm_free(&host);
    MPI_Comm_free(&half);
    MPI_Group *groups[] = {&all, &even, &odd, &both};
    for (size_t i = 0; i < LENGTH(groups); i++)
        MPI_Group_free(groups[i]);
}

static int count_deletion(MPI_Comm comm, int keyval, void *value, void *count)
{
    (void)comm, (void)keyval, (void)value;
    ++*(int *)count;
    return MPI_SUCCESS;
}

void check_attributes(void)
{
    MPI_Comm first, second;
    MPI_Info info;
    char text[MPI_MAX_OBJECT_NAME];
    int keyval, deletions = 0, flag, length = 4, *value;
    MPI_Comm_get_attr(WORLD, MPI_TAG_UB, &value, &flag);
    CHECK(flag && *value >= 32767);
    MPI_Sendrecv_replace(&flag, 1, MPI_INT, rank, *value, rank, MPI_ANY_TAG, WORLD, MPI_STATUS_IGNORE);
    MPI_Comm_create_keyval(MPI_COMM_DUP_FN, count_deletion, &keyval, &deletions);
    MPI_Comm_dup(WORLD, &first);
    MPI_Comm_set_attr(first, keyval, &size);
    MPI_Comm_set_name(first, "first");
    MPI_Comm_dup(first, &second);
    MPI_Comm_get_attr(second, keyval, &value, &flag);
    CHECK(flag && value == &size);
    MPI_Comm_get_name(first, text, &flag);
    CHECK(strcmp(text, "first") == 0 && flag == 5);
    MPI_Comm_free_keyval(&keyval);
    MPI_Comm_free(&first);
    MPI_Comm_free(&second);
    CHECK(deletions == 2);

    MPI_Info_create(&info);
    MPI_Info_set(info, "key", "a long value");
    MPI_Info_get_string(info, "key", &length, text, &flag);
    CHECK(flag && length == 13 && strcmp(text, "a l") == 0);
    MPI_Info_free(&info);
}

static int handled;

static void handle(MPI_Comm *comm, int *code, ...)
{
    CHECK(*comm == WORLD);
    handled = *code;
}

static void expect_error(int code, int wanted, const char *words)
{
    check_error(code, wanted, words);
    CHECK(handled == code);
    handled = MPI_SUCCESS;
}

void check_errors(void)
{
    MPI_Errhandler handler;
    MPI_Datatype type, stale;
    MPI_Comm comm;
    MPI_Request request;
    int data[2] = {0};
    MPI_Comm_create_errhandler(handle, &handler);
    MPI_Comm_set_errhandler(WORLD, handler);
    MPI_Errhandler_free(&handler);
    MPI_Type_vector(2, 1, 2, MPI_INT, &type);
    expect_error(MPI_Isend(data, 1, type, 0, 0, WORLD, &request), MPI_ERR_TYPE, "MPI_Isend: datatype is not committed");
    stale = type;
    MPI_Type_free(&type);
    expect_error(MPI_Type_size(stale, data), MPI_ERR_TYPE, "has been freed");
    expect_error(MPI_Isend(data, 1, MPI_INT, size, 0, WORLD, &request), MPI_ERR_RANK, "dest is");
    expect_error(MPI_Irecv(data, 1, MPI_INT, -7, 0, WORLD, &request), MPI_ERR_RANK, "source is -7");
    expect_error(MPI_Irecv(NULL, 1, MPI_INT, 0, 0, WORLD, &request), MPI_ERR_BUFFER, "buf is NULL");
    expect_error(MPI_Irecv(data, 1, MPI_INT, 0, 0, WORLD, NULL), MPI_ERR_ARG, "request is NULL");
    expect_error(MPI_Bsend(data, 1, MPI_INT, 0, 0, WORLD), MPI_ERR_BUFFER, "no buffer is attached");
    expect_error(MPI_Allgatherv(data, 1, MPI_INT, data, NULL, data, MPI_INT, WORLD), MPI_ERR_ARG, "recvcounts is NULL");
    expect_error(MPI_Allreduce(data, data + 1, 1, MPI_INT, MPI_MINLOC, WORLD), MPI_ERR_OP, "MPI_MINLOC");
    expect_error(MPI_Pack(data, 2, MPI_INT, data, 7, &(int){0}, WORLD), MPI_ERR_TRUNCATE, "outsize");
    expect_error(MPI_Cart_rank(WORLD, data, data), MPI_ERR_TOPOLOGY, "comm");
    expect_error(MPI_Comm_split(WORLD, -5, 0, &comm), MPI_ERR_ARG, "color is -5");
    CHECK(MPI_Barrier(WORLD) == MPI_SUCCESS); /* none of them had any effect */
}

void check_sessions(void)
{
    MPI_Session session;
    MPI_Group group;
    MPI_Comm comm;
    int sum;
    MPI_Session_init(MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &session);
    MPI_Group_from_session_pset(session, "mpi://WORLD", &group);
    MPI_Comm_create_from_group(group, "org.tutti.test", MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &comm);
    MPI_Allreduce(&(int){1}, &sum, 1, MPI_INT, MPI_SUM, comm);
    MPI_Group_size(group, &size);
    CHECK(sum == size);
    MPI_Group_free(&group);
    MPI_Comm_free(&comm);
    MPI_Session_finalize(&session);
}
