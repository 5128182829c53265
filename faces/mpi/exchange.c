/* The collectives that are a message for each pair of ranks: those among neighbours, those between two groups, and
 * MPI_Alltoallw. All ranks start them in one order and messages do not overtake each other, so one tag serves all. */
#include "collective.h"

struct exchange {
    struct request request;
    int source_count; /* the receives are the first parts */
    char *copy;       /* in place: what is sent, taken anew at each start */
};

static int exchange_start(struct request *request)
{
    const struct exchange *exchange = (struct exchange *)request;
    for (int i = 0; exchange->copy && i < exchange->source_count; i++) {
        const struct data *from = &request->parts[i].data;
        TRY(staging_load(request->parts[i].staging, 0, from->bytes));
        data_pack(from, 0, data_buffer(&request->parts[exchange->source_count + i].data), from->bytes);
    }
    return MPI_SUCCESS;
}

static int exchange_finish(struct request *request)
{
    for (const struct part *part = request->parts; part < request->parts + request->part_count; part++)
        if (part->kind == PART_RECV && part->envelope.bytes != part->data.bytes)
            return fail(MPI_ERR_NOT_SAME, "rank %d sent %zu bytes, but this rank's recvcount comes to %zu",
                        part->peer - request->comm->first_peer, part->envelope.bytes, part->data.bytes);
    return MPI_SUCCESS;
}

static void exchange_destroy(struct request *request)
{
    free(((struct exchange *)request)->copy);
}

/* The ranks that this one sends to, or receives from. With no array, they are those from 0 on. */
static struct neighbors partners(const struct call *call, bool sends)
{
    const struct comm *comm = call->comm;
    struct neighbors all = {comm->peer_count}, none = {0}, root = {1, (int *)&call->root};
    if (call->with_neighbors)
        return sends ? comm->topology->destinations : comm->topology->sources;
    if (call->kind == ALLGATHER || call->kind == ALLTOALL)
        return all;
    bool at_root = sends == (call->kind != GATHER); /* whether this is the root's half of the call */
    if (call->root == MPI_ROOT)
        return at_root ? all : none;
    return at_root || call->root == MPI_PROC_NULL ? none : root;
}

static int add_parts(const struct call *call, bool sends, struct neighbors peers, struct part *parts)
{
    const struct side *side = sends ? &call->send : &call->recv;
    bool in_grid = call->with_neighbors && call->comm->topology->kind == MPI_CART;
    TRY(side_check(side, peers.count));
    for (int i = 0; i < peers.count; i++) {
        int peer = peers.ranks ? peers.ranks[i] : i;
        struct data data;
        if (peer == MPI_PROC_NULL)
            continue;
        TRY(side_block(side, has_blocks(call->kind, sends) ? i : 0, &data));
        /* One rank may be both neighbours along a dimension. What is sent down arrives from above. */
        int direction = in_grid ? i ^ sends : 0;
        part_set(&parts[i], sends ? PART_SEND : PART_RECV, &data, call->comm->first_peer + peer,
                 TAG_EXCHANGE + direction);
    }
    return MPI_SUCCESS;
}

static int send_from_copy(struct exchange *exchange)
{
    struct part *receives = exchange->request.parts, *sends = receives + exchange->source_count;
    size_t total = 0;
    for (int i = 0; i < exchange->source_count; i++)
        total += receives[i].data.bytes;
    TRY(buffer_allocate(total, &exchange->copy));
    char *next = exchange->copy;
    for (int i = 0; i < exchange->source_count; next += receives[i++].data.bytes) {
        struct data data = data_of_bytes(next, receives[i].data.bytes);
        part_set(&sends[i], PART_SEND, &data, receives[i].peer, receives[i].tag);
    }
    return MPI_SUCCESS;
}

int exchange_create(const struct call *call, struct request **request)
{
    static const struct request_class class = {
        .start = exchange_start, .finish = exchange_finish, .destroy = exchange_destroy};
    struct neighbors sources = partners(call, false), destinations = partners(call, true);
    struct exchange *exchange =
        request_create(&class, sizeof *exchange, call->comm, sources.count + destinations.count);
    *request = &exchange->request;
    exchange->source_count = sources.count;
    TRY(add_parts(call, false, sources, exchange->request.parts));
    if (call->send.buffer == MPI_IN_PLACE && !call->with_neighbors && !call->comm->is_inter)
        return send_from_copy(exchange);
    return add_parts(call, true, destinations, exchange->request.parts + sources.count);
}
