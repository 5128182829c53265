/* Bad calls. Rank 0 makes them alone, so one that has any effect puts it out of step with the others. */
#include "scenarios.h"

#include <ctype.h>
#include <limits.h>
#include <math.h>

#define REFUSED(call, argument) refused(world, call, argument, #call)

/* Whether a word of the text starts so. "send" counts in "send_counts", and not in "tutti_send". */
static bool names(const char *text, const char *argument)
{
    for (const char *at = text; (at = strstr(at, argument)); at++)
        if (at == text || !(isalnum((unsigned char)at[-1]) || at[-1] == '_'))
            return true;
    return false;
}

static void refused(tutti_comm *world, tutti_status status, const char *argument, const char *call)
{
    const char *cause = tutti_last_error();
    if (status != TUTTI_ERR_ARGUMENT || !names(cause, argument) || strchr(cause, '\n'))
        fail("%s must be refused for `%s`, but gave \"%s\": %s", call, argument, tutti_status_text(status), cause);
    OK(tutti_comm_status(world));
}

static void misuse(tutti_comm *world, void (*bad_calls)(tutti_comm *world, int size))
{
    CHECK(tutti_comm_size(world) == 2);
    check_sum(world, 3);
    if (tutti_comm_rank(world) == 0)
        bad_calls(world, tutti_comm_size(world));
    check_sum(world, 3);
    check_sum(world, 100000);
    EXPECT(tutti_probe(world, TUTTI_ANY_SOURCE, TUTTI_ANY_TAG, 0, &(tutti_envelope){0}), TUTTI_PENDING);
}

static const tutti_type type = TUTTI_INT32;
static const size_t ones[] = {1, 1};

static void null_buffers(tutti_comm *world)
{
    int32_t in[2] = {0}, out[2];
    REFUSED(tutti_broadcast(world, NULL, out, 1, type, 0, NULL), "send");
    REFUSED(tutti_broadcast(world, in, NULL, 1, type, 1, NULL), "recv");
    REFUSED(tutti_reduce(world, NULL, out, 1, type, TUTTI_SUM, 1, NULL), "send");
    REFUSED(tutti_reduce(world, in, NULL, 1, type, TUTTI_SUM, 0, NULL), "recv");
    REFUSED(tutti_exscan(world, NULL, out, 1, type, TUTTI_SUM, NULL), "send");
    for (int i = 0; i < 2; i++) {
        const char *missing = i ? "recv" : "send";
        int32_t *send = i ? in : NULL, *recv = i ? NULL : out;
        REFUSED(tutti_allreduce(world, send, recv, 1, type, TUTTI_SUM, NULL), missing);
        REFUSED(tutti_scan(world, send, recv, 1, type, TUTTI_SUM, NULL), missing);
        REFUSED(tutti_reduce_scatter(world, send, recv, 1, type, TUTTI_SUM, NULL), missing);
        REFUSED(tutti_reduce_scatterv(world, send, ones, NULL, recv, type, TUTTI_SUM, NULL), missing);
        REFUSED(tutti_allgather(world, send, recv, 1, type, NULL), missing);
        REFUSED(tutti_allgatherv(world, send, recv, ones, NULL, type, NULL), missing);
        REFUSED(tutti_gather(world, send, recv, 1, type, 0, NULL), missing);
        REFUSED(tutti_gatherv(world, send, 1, recv, ones, NULL, type, 0, NULL), missing);
        REFUSED(tutti_scatter(world, send, recv, 1, type, 0, NULL), missing);
        REFUSED(tutti_scatterv(world, send, ones, NULL, recv, 1, type, 0, NULL), missing);
        REFUSED(tutti_alltoall(world, send, recv, 1, type, NULL), missing);
        REFUSED(tutti_alltoallv(world, send, ones, NULL, recv, ones, NULL, type, NULL), missing);
    }
}

static void bad_counts(tutti_comm *world)
{
    int32_t in[2] = {0}, out[2];
    const size_t wraps = SIZE_MAX / 4 + 2, half = SIZE_MAX / 8 + 1; /* as bytes: 4, and 2^63 for each of two ranks */
    const size_t too_many[] = {1, wraps}, halves[] = {half, half}, too_far[] = {0, SIZE_MAX / 4};
    REFUSED(tutti_allreduce(world, in, out, wraps, type, TUTTI_SUM, NULL), "count");
    REFUSED(tutti_allreduce(world, in, out, SIZE_MAX, TUTTI_INT8, TUTTI_SUM, NULL), "count");
    REFUSED(tutti_broadcast(world, in, out, wraps, type, 0, NULL), "count");
    REFUSED(tutti_allgather(world, in, out, half, type, NULL), "count");
    REFUSED(tutti_reduce_scatter(world, in, out, half, type, TUTTI_SUM, NULL), "count");
    REFUSED(tutti_alltoall(world, in, out, half, type, NULL), "count");
    REFUSED(tutti_gather(world, in, out, half, type, 0, NULL), "count");
    REFUSED(tutti_scatter(world, in, out, half, type, 0, NULL), "count");
    const size_t *bad[] = {NULL, too_many, halves};
    for (size_t i = 0; i < LENGTH(bad); i++) {
        REFUSED(tutti_allgatherv(world, in, out, bad[i], NULL, type, NULL), "counts");
        REFUSED(tutti_reduce_scatterv(world, in, bad[i], NULL, out, type, TUTTI_SUM, NULL), "counts");
        REFUSED(tutti_gatherv(world, in, 1, out, bad[i], NULL, type, 0, NULL), "recv_counts");
        REFUSED(tutti_scatterv(world, in, bad[i], NULL, out, 1, type, 0, NULL), "send_counts");
        REFUSED(tutti_alltoallv(world, in, bad[i], NULL, out, ones, NULL, type, NULL), "send_counts");
        REFUSED(tutti_alltoallv(world, in, ones, NULL, out, bad[i], NULL, type, NULL), "recv_counts");
    }
    REFUSED(tutti_gatherv(world, in, wraps, NULL, NULL, NULL, type, 1, NULL), "send_count");
    REFUSED(tutti_scatterv(world, NULL, NULL, NULL, out, wraps, type, 1, NULL), "recv_count");
    REFUSED(tutti_allgatherv(world, in, out, ones, too_far, type, NULL), "offsets");
    REFUSED(tutti_alltoallv(world, in, ones, too_far, out, ones, NULL, type, NULL), "send_offsets");
}

static void bad_collectives(tutti_comm *world, int size)
{
    int32_t in[2] = {0}, out[2];
    null_buffers(world);
    bad_counts(world);
    REFUSED(tutti_barrier(NULL, NULL), "comm");
    REFUSED(tutti_allreduce(NULL, in, out, 1, type, TUTTI_SUM, NULL), "comm");
    REFUSED(tutti_alltoallv(NULL, in, ones, NULL, out, ones, NULL, type, NULL), "comm");
    const int roots[] = {-1, size, INT_MAX}, types[] = {-1, TUTTI_TYPE_COUNT, INT_MAX};
    const int ops[] = {-1, TUTTI_OP_COUNT, INT_MAX};
    for (size_t i = 0; i < LENGTH(roots); i++) {
        REFUSED(tutti_broadcast(world, in, out, 1, type, roots[i], NULL), "root");
        REFUSED(tutti_reduce(world, in, out, 1, type, TUTTI_SUM, roots[i], NULL), "root");
        REFUSED(tutti_gather(world, in, out, 1, type, roots[i], NULL), "root");
        REFUSED(tutti_gatherv(world, in, 1, out, ones, NULL, type, roots[i], NULL), "root");
        REFUSED(tutti_scatter(world, in, out, 1, type, roots[i], NULL), "root");
        REFUSED(tutti_scatterv(world, in, ones, NULL, out, 1, type, roots[i], NULL), "root");
        char as_given[32];
        snprintf(as_given, sizeof as_given, "type %d ", types[i]);
        REFUSED(tutti_allreduce(world, in, out, 1, types[i], TUTTI_SUM, NULL), as_given);
        REFUSED(tutti_send(world, in, 1, types[i], 1, 0, NULL), as_given);
        REFUSED(tutti_allgatherv(world, in, out, ones, NULL, types[i], NULL), "type");
        REFUSED(tutti_allreduce(world, in, out, 1, type, ops[i], NULL), "op");
        REFUSED(tutti_exscan(world, in, out, 1, type, ops[i], NULL), "op");
    }
    for (tutti_op op = TUTTI_BAND; op <= TUTTI_LXOR; op++)
        REFUSED(tutti_allreduce(world, in, out, 1, TUTTI_FLOAT32, op, NULL), "op");
    tutti_request *request;
    REFUSED(tutti_allreduce(world, NULL, out, 1, type, TUTTI_SUM, &request), "send");
}

void scenario_bad_collectives(tutti_comm *world)
{
    misuse(world, bad_collectives);
}

static void bad_messages(tutti_comm *world, int size)
{
    int32_t data = 0;
    tutti_envelope envelope;
    REFUSED(tutti_send(NULL, &data, 1, type, 1, 0, NULL), "comm");
    REFUSED(tutti_send(world, NULL, 1, type, 1, 0, NULL), "send");
    REFUSED(tutti_send(world, &data, SIZE_MAX / 4 + 2, type, 1, 0, NULL), "count");
    REFUSED(tutti_send(world, &data, 1, TUTTI_TYPE_COUNT, 1, 0, NULL), "type");
    REFUSED(tutti_send(world, &data, 1, type, size, 0, NULL), "destination");
    REFUSED(tutti_send(world, &data, 1, type, TUTTI_ANY_SOURCE, 0, NULL), "destination");
    REFUSED(tutti_send(world, &data, 1, type, 1, TUTTI_ANY_TAG, NULL), "tag");
    REFUSED(tutti_recv(NULL, &data, 1, type, 1, 0, NULL, NULL), "comm");
    REFUSED(tutti_recv(world, NULL, 1, type, 1, 0, NULL, NULL), "recv");
    REFUSED(tutti_recv(world, &data, SIZE_MAX / 4 + 2, type, 1, 0, NULL, NULL), "count");
    REFUSED(tutti_recv(world, &data, 1, TUTTI_TYPE_COUNT, 1, 0, NULL, NULL), "type");
    REFUSED(tutti_recv(world, &data, 1, type, size, 0, NULL, NULL), "source");
    REFUSED(tutti_recv(world, &data, 1, type, -2, 0, NULL, NULL), "source");
    REFUSED(tutti_recv(world, &data, 1, type, 1, -2, NULL, NULL), "tag");
    REFUSED(tutti_probe(NULL, 1, 0, 0, &envelope), "comm");
    REFUSED(tutti_probe(world, size, 0, 0, &envelope), "source");
    REFUSED(tutti_probe(world, 1, -2, 0, &envelope), "tag");
    REFUSED(tutti_probe(world, 1, 0, NAN, &envelope), "seconds");
}

void scenario_bad_messages(tutti_comm *world)
{
    misuse(world, bad_messages);
}

static void bad_communicators(tutti_comm *world, int size)
{
    tutti_comm *comm = world;
    tutti_id id, noise;
    memset(&noise, 'x', sizeof noise);
    REFUSED(tutti_id_create(NULL), "id");
    OK(tutti_id_create(&id));
    REFUSED(tutti_comm_init(NULL, &id, 0, 1, NULL), "comm");
    REFUSED(tutti_comm_init(&comm, NULL, 0, 1, NULL), "id");
    REFUSED(tutti_comm_init(&comm, &(tutti_id){0}, 0, size, NULL), "id");
    REFUSED(tutti_comm_init(&comm, &noise, 0, size, NULL), "id");
    REFUSED(tutti_comm_init(&comm, &id, -1, size, NULL), "rank");
    REFUSED(tutti_comm_init(&comm, &id, size, size, NULL), "rank");
    REFUSED(tutti_comm_init(&comm, &id, 0, 0, NULL), "size");
    REFUSED(tutti_comm_init(&comm, &id, 0, TUTTI_MAX_RANKS + 1, NULL), "size");
    OK(tutti_comm_init(&comm, &id, 0, 1, NULL));
    OK(tutti_comm_destroy(comm));
    REFUSED(tutti_comm_init_world(NULL), "comm");
    REFUSED(tutti_comm_init_all(NULL, 1), "comms");
    REFUSED(tutti_comm_init_all(&comm, 0), "size");
    static tutti_comm *too_many[TUTTI_MAX_HOST_RANKS + 1];
    REFUSED(tutti_comm_init_all(too_many, LENGTH(too_many)), "size");
    REFUSED(tutti_comm_split(NULL, 0, 0, &comm, NULL), "parent");
    REFUSED(tutti_comm_split(world, -2, 0, &comm, NULL), "color");
    REFUSED(tutti_comm_split(world, 0, 0, NULL, NULL), "comm");
    REFUSED(tutti_comm_dup(NULL, &comm, NULL), "parent");
    REFUSED(tutti_comm_dup(world, NULL, NULL), "comm");
    REFUSED(tutti_comm_set_name(NULL, "name"), "comm");
    REFUSED(tutti_comm_set_name(world, NULL), "name");
    REFUSED(tutti_comm_set_timeout(NULL, 1), "comm");
    REFUSED(tutti_comm_set_timeout(world, -1), "seconds");
    REFUSED(tutti_comm_set_timeout(world, NAN), "seconds");
    REFUSED(tutti_comm_status(NULL), "comm");
    REFUSED(tutti_describe(NULL, NULL), "visit");
    CHECK(tutti_comm_rank(NULL) == -1 && tutti_comm_size(NULL) == -1);
    OK(tutti_comm_destroy(NULL));
}

void scenario_bad_communicators(tutti_comm *world)
{
    misuse(world, bad_communicators);
}

static void never_called(const void *left, void *right, size_t count, void *context)
{
    fail("the operator of a refused call ran on %p, %p, %zu, %p", left, right, count, context);
}

static void bad_operators(tutti_comm *world, int size)
{
    int32_t in[6] = {size}, out[6];
    tutti_op op;
    REFUSED(tutti_op_create_premul_sum(NULL, in, type), "op");
    REFUSED(tutti_op_create_premul_sum(&op, NULL, type), "scalar");
    REFUSED(tutti_op_create_premul_sum(&op, in, TUTTI_TYPE_COUNT), "type");
    REFUSED(tutti_op_create(NULL, never_called, NULL, 4, 1), "op");
    REFUSED(tutti_op_create(&op, NULL, NULL, 4, 1), "combine");
    REFUSED(tutti_op_create(&op, never_called, NULL, 0, 1), "operand_bytes");
    REFUSED(tutti_op_create(&op, never_called, NULL, SIZE_MAX, 1), "operand_bytes");
    REFUSED(tutti_op_destroy(TUTTI_SUM), "op");

    OK(tutti_op_create_premul_sum(&op, in, type));
    CHECK(!strcmp(tutti_op_name(op), "premulsum"));
    REFUSED(tutti_allreduce(world, in, out, 1, TUTTI_FLOAT32, op, NULL), "type");
    REFUSED(tutti_inter_allreduce(world, in, out, 1, type, op, 1, NULL), "op");
    REFUSED(tutti_inter_allreduce(world, in, out, 1, type, TUTTI_AVG, 1, NULL), "op");
    REFUSED(tutti_inter_allreduce(world, in, out, 1, type, TUTTI_SUM, size, NULL), "boundary");
    REFUSED(tutti_inter_reduce(world, in, out, 1, type, TUTTI_SUM, 0, 0, NULL), "boundary");
    REFUSED(tutti_sparse(world, TUTTI_SPARSE_ALLTOALL + 1, NULL, 0, NULL, 0, NULL), "pattern");
    REFUSED(tutti_sparse(world, TUTTI_SPARSE_GATHER, NULL, 1, NULL, 0, NULL), "sends");
    REFUSED(tutti_sparse(world, TUTTI_SPARSE_GATHER, &(tutti_block){size, in, 4, NULL}, 1, NULL, 0, NULL), "rank");
    REFUSED(tutti_sparse(world, TUTTI_SPARSE_GATHER, NULL, 0, &(tutti_block){0, NULL, 4, NULL}, 1, NULL), "buffer");
    OK(tutti_op_destroy(op));

    OK(tutti_op_create(&op, never_called, NULL, 12, 1));
    CHECK(!strcmp(tutti_op_name(op), "user"));
    REFUSED(tutti_allreduce(world, in, out, 4, type, op, NULL), "count");
    REFUSED(tutti_reduce_scatterv(world, in, (size_t[]){4, 2}, NULL, out, type, op, NULL), "count");
    OK(tutti_op_destroy(op));
    CHECK(!tutti_op_name(op));
    REFUSED(tutti_allreduce(world, in, out, 3, type, op, NULL), "op");
    REFUSED(tutti_op_destroy(op), "op");
}

void scenario_bad_operators(tutti_comm *world)
{
    misuse(world, bad_operators);
}

static void bad_groups(tutti_comm *world, int size)
{
    int32_t data = 0;
    EXPECT(tutti_group_end(NULL), TUTTI_ERR_USAGE);

    OK(tutti_group_start());
    OK(tutti_send(world, &data, 1, type, 1, 0, NULL));
    OK(tutti_group_start());
    OK(tutti_barrier(world, NULL));
    REFUSED(tutti_broadcast(world, &data, &data, 1, type, size, NULL), "root");
    tutti_group_end(NULL);
    REFUSED(tutti_group_end(NULL), "root");

    tutti_request *request;
    OK(tutti_group_start());
    OK(tutti_barrier(world, NULL));
    tutti_status status = tutti_barrier(world, &request);
    CHECK((status == TUTTI_ERR_ARGUMENT || status == TUTTI_ERR_USAGE) && names(tutti_last_error(), "request"));
    EXPECT(tutti_group_end(NULL), status);

    OK(tutti_group_start());
    OK(tutti_group_end(NULL));
}

void scenario_bad_groups(tutti_comm *world)
{
    misuse(world, bad_groups);
}
