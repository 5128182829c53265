/* The direct route: ranks of one process, whose devices access each other's buffers. One thread enqueues for all.
 * Events join every rank's stream into the leader's, fork to one worker stream on each device, join, and fork back. */
#include "device/device.h"

struct clique {
    struct device_context *contexts[MAX_IPC_RANKS]; /* by rank */
    uint32_t members, workers;                      /* bit masks of ranks; each device has one worker */
    int leader;
};

static void *select_rank(const struct clique *clique, unsigned rank)
{
    device_select(clique->contexts[rank]->device);
    return clique->contexts[rank]->batch.main_stream;
}

static bool share_device(const struct clique *clique, unsigned a, unsigned b)
{
    return clique->contexts[a]->device.index == clique->contexts[b]->device.index;
}

/* Drops the ranks that are on the leader's stream, which need no event. */
static uint32_t without_leader(const struct clique *clique, uint32_t set)
{
    each_rank(rank, set)
        if (share_device(clique, rank, clique->leader) &&
            clique->contexts[rank]->batch.main_stream == clique->contexts[clique->leader]->batch.main_stream)
            set &= ~(1U << rank);
    return set;
}

static void fan_in(const struct clique *clique, uint32_t set)
{
    each_rank(rank, without_leader(clique, set)) {
        void *stream = select_rank(clique, rank);
        vendor->record(stream, clique->contexts[rank]->sync_event, false);
        stream = select_rank(clique, clique->leader);
        VENDOR_CALL(StreamWaitEvent, stream, clique->contexts[rank]->sync_event, 0);
    }
}

static void fan_out(const struct clique *clique, uint32_t set)
{
    void *stream = select_rank(clique, clique->leader), *event = clique->contexts[clique->leader]->sync_event;
    if ((set = without_leader(clique, set)))
        vendor->record(stream, event, false);
    each_rank(rank, set) {
        stream = select_rank(clique, rank);
        VENDOR_CALL(StreamWaitEvent, stream, event, 0);
    }
}

static int worker_for(const struct clique *clique, unsigned rank)
{
    each_rank(worker, clique->workers)
        if (share_device(clique, worker, rank))
            return (int)worker;
    return -1;
}

static void clique_begin(struct clique *clique)
{
    clique->workers = 1U << clique->leader;
    each_rank(rank, clique->members)
        clique->workers |= (uint32_t)(worker_for(clique, rank) < 0) << rank;
    fan_in(clique, clique->members);
    fan_out(clique, clique->workers);
}

static void clique_end(const struct clique *clique)
{
    fan_in(clique, clique->workers);
    fan_out(clique, clique->members);
}

static void copy_between(const struct clique *clique, const struct work *sender, const struct work *receiver)
{
    int from = sender->context->team->rank, to = receiver->context->team->rank;
    struct span source = call_outgoing(&sender->call, to);
    void *stream = select_rank(clique, worker_for(clique, to));
    stream_copy(stream, call_incoming(&receiver->call, from).start, source.start, source.bytes);
}

/* ---- Collectives ---- */

/* Reduces a range of the blocks for rank `to` into its recv buffer or, in an allreduce, into every rank's. */
static void reduce_for(struct work *const *works, int ranks, int to, size_t start, size_t bytes, void *stream)
{
    const struct call *call = &works[to]->call;
    struct reduce_args args = {bytes};
    for (int rank = 0; bytes && rank < ranks && call_connects(call, rank, to); rank++) {
        args.scales[args.input_count] = works[to]->context->staging[rank];
        args.inputs[args.input_count++] = call_outgoing(&works[rank]->call, to).start + start;
        if (call->kind == CALL_ALLREDUCE)
            args.outputs[args.output_count++] = call_incoming(&works[rank]->call, 0).start + start;
    }
    if (args.input_count && call->kind != CALL_ALLREDUCE)
        args.outputs[args.output_count++] = call_incoming(call, 0).start + start;
    stream_reduce(stream, call, &args);
}

/* A scan starts at the last rank, since an in-place result overwrites an input that higher ranks need. */
static void reduce(const struct clique *clique, struct work *const *works, int ranks)
{
    enum { MIN_SHARE = 64 << 10 };
    const struct call *call = &works[0]->call;
    if (call_scatters(call)) {
        each_rank(to, clique->members)
            reduce_for(works, ranks, (int)to, 0, call_outgoing(call, (int)to).bytes,
                       select_rank(clique, worker_for(clique, to)));
        return;
    }
    size_t bytes = call->send.bytes, start = 0;
    size_t share = round_up(count_pieces(bytes, (size_t)__builtin_popcount(clique->workers)), MIN_SHARE);
    each_rank(worker, clique->workers) {
        size_t length = min_size(share, bytes - start);
        for (int to = call->kind == CALL_ALLREDUCE ? 0 : ranks - 1; to >= 0; to--)
            reduce_for(works, ranks, to, start, length, select_rank(clique, worker));
        start += length;
    }
}

static bool needs_staging(const struct clique *clique, struct work *const *works)
{
    each_rank(rank, clique->members) {
        const struct call *call = &works[rank]->call;
        if (call->kind == CALL_ALLTOALL && call->send.base && call->send.base == call->recv.base)
            return true;
        each_rank(other, clique->members)
            if (!works[rank]->is_peer_accessible && !share_device(clique, rank, other))
                return true;
    }
    return false;
}

static void run_staged(const struct clique *clique, struct work *const *works)
{
    for (uint32_t busy = clique->members; busy;) {
        each_rank(rank, busy) {
            works[rank]->step_stream = select_rank(clique, rank);
            busy &= ~((uint32_t)staged_step(works[rank]) << rank);
        }
        fan_in(clique, clique->members);
        fan_out(clique, clique->members);
    }
}

static void run(struct work *const *works, int ranks, int leader)
{
    struct clique clique = {.members = UINT32_MAX >> (32 - ranks), .leader = leader};
    each_rank(rank, clique.members)
        clique.contexts[rank] = works[rank]->context;
    if (needs_staging(&clique, works)) {
        run_staged(&clique, works);
        return;
    }
    each_rank(rank, works[leader]->call.reducer.op == OP_PREMUL_SUM ? clique.members : 0)
        stream_put_scalar(select_rank(&clique, rank), &works[rank]->call, clique.contexts[rank]->staging[rank]);
    clique_begin(&clique);
    if (work_reduces(works[leader]))
        reduce(&clique, works, ranks);
    for (int distance = 0; distance < ranks && !work_reduces(works[leader]); distance++)
        for (int to = 0; to < ranks; to++)
            if (call_connects(&works[leader]->call, (to + distance) % ranks, to))
                copy_between(&clique, works[(to + distance) % ranks], works[to]);
    clique_end(&clique);
}

/* Different signatures set no error here: the host's barrier compares them too, and names the rank that differs. */
static bool calls_match(struct work *const *works, int ranks)
{
    for (int rank = 1; rank < ranks; rank++)
        if (works[rank]->signature != works[0]->signature)
            return false;
    for (int from = 0; from < ranks && call_has_private_sizes(&works[0]->call); from++) {
        for (int to = 0; to < ranks; to++) {
            size_t sent = call_outgoing(&works[from]->call, to).bytes;
            size_t expected = call_incoming(&works[to]->call, from).bytes;
            if (sent != expected && call_connects(&works[0]->call, from, to)) {
                vendor_status = fail(TUTTI_ERR_MISMATCH, "rank %d sends %zu bytes to rank %d, which expects %zu", from,
                                     sent, to, expected);
                return false;
            }
        }
    }
    return true;
}

void direct_arrive(struct work *work)
{
    struct ipc_group *ipc = work->context->ipc;
    int own = work->context->team->rank;
    pthread_mutex_lock(&ipc->lock);
    ipc->arrivals[own] = work;
    if (++ipc->arrival_count == ipc->size && calls_match(ipc->arrivals, ipc->size)) {
        run(ipc->arrivals, ipc->size, own);
        for (; vendor_status == TUTTI_OK && ipc->arrival_count; ipc->arrivals[ipc->arrival_count] = NULL)
            store_release(&ipc->arrivals[--ipc->arrival_count]->is_enqueued, true); /* pairs with poll_barrier() */
    }
    pthread_mutex_unlock(&ipc->lock);
}

void direct_withdraw(struct work *work)
{
    struct ipc_group *ipc = work->context->ipc;
    struct work **arrival = &ipc->arrivals[work->context->team->rank];
    pthread_mutex_lock(&ipc->lock);
    if (*arrival == work) {
        *arrival = NULL;
        ipc->arrival_count--;
    }
    pthread_mutex_unlock(&ipc->lock);
}

/* ---- Messages ---- */

static bool is_message_of(const struct work *work, const struct ipc_group *ipc)
{
    return work_is_message(work) && work->context->ipc == ipc;
}

/* The receive that matches `send`, if it is in this batch and a plain copy can serve the two. */
static struct work *find_partner(struct work *works, const struct work *send)
{
    const struct device_context *sender = send->context;
    int from = sender->team->rank, to = send->call.root;
    struct work *recv = works;
    while (recv && !(is_message_of(recv, sender->ipc) && recv->call.kind == CALL_RECV && !recv->partner &&
                     recv->context->team->rank == to && recv->call.root == from))
        recv = recv->next;
    bool fits =
        recv && sender->sent[to] == recv->context->received[from] && send->call.send.bytes == recv->call.recv.bytes &&
        (sender->device.index == recv->context->device.index || (send->is_peer_accessible && recv->is_peer_accessible));
    return fits ? recv : NULL;
}

/* Pairs all or none. A message that must be staged becomes its own partner, which marks it as decided. */
void direct_pair(struct work *first)
{
    const struct ipc_group *ipc = first->context->ipc;
    bool all_pair = true;
    for (struct work *work = first; work && all_pair; work = work->next)
        if (is_message_of(work, ipc) && work->call.kind == CALL_SEND &&
            (all_pair = (work->partner = find_partner(first, work))))
            work->partner->partner = work;
    each_work(work, first)
        all_pair &= !is_message_of(work, ipc) || (work->partner && work->capture == first->capture);
    each_work(work, first) {
        if (!is_message_of(work, ipc))
            continue;
        work->is_direct = all_pair;
        work->partner = all_pair ? work->partner : work;
        (work->call.kind == CALL_SEND ? work->context->sent : work->context->received)[work->call.root]++;
    }
}

void direct_copy_pairs(struct work *works)
{
    each_work(first, works) {
        if (!work_is_message(first) || !first->is_direct || first->is_enqueued)
            continue;
        struct clique clique = {.leader = first->context->team->rank};
        each_work(work, first) {
            if (is_message_of(work, first->context->ipc)) {
                clique.contexts[work->context->team->rank] = work->context;
                clique.members |= 1U << work->context->team->rank;
                work->is_enqueued = true;
            }
        }
        clique_begin(&clique);
        each_work(work, first)
            if (is_message_of(work, first->context->ipc) && work->call.kind == CALL_SEND)
                copy_between(&clique, work, work->partner);
        clique_end(&clique);
    }
}
