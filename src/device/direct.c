/* Ranks of one process, whose devices read and write each other's buffers. One thread enqueues the work of all, and
 * orders it with events: every rank's stream leads into a hub, and follows from it. Between the two, each device does
 * its share on one of its ranks' streams. */
#include "device/device.h"

struct crew {
    struct station *stations[JOB_RANKS]; /* by rank */
    uint32_t members, workers;           /* a bit for each rank; the workers are one for each device */
    int hub;
};

/* NOLINTBEGIN(bugprone-macro-parentheses): its first argument is a name */
#define each_rank(rank, set)                                                                           \
    for (uint32_t rank##_rest = (set), rank; rank##_rest && (rank = __builtin_ctz(rank##_rest), true); \
         rank##_rest &= rank##_rest - 1)
/* NOLINTEND(bugprone-macro-parentheses) */

static void *select_rank(const struct crew *crew, unsigned rank)
{
    device_select(crew->stations[rank]->device);
    return crew->stations[rank]->part.lead;
}

static bool share_device(const struct crew *crew, unsigned a, unsigned b)
{
    return crew->stations[a]->device.index == crew->stations[b]->device.index;
}

static uint32_t apart_from_hub(const struct crew *crew, uint32_t set)
{
    each_rank(rank, set)
        if (share_device(crew, rank, crew->hub) &&
            crew->stations[rank]->part.lead == crew->stations[crew->hub]->part.lead)
            set &= ~(1U << rank);
    return set;
}

static void collect(const struct crew *crew, uint32_t set)
{
    each_rank(rank, apart_from_hub(crew, set)) {
        void *stream = select_rank(crew, rank);
        vendor->record(stream, crew->stations[rank]->hop, false);
        stream = select_rank(crew, crew->hub);
        vendor->await(stream, crew->stations[rank]->hop, false);
    }
}

static void spread(const struct crew *crew, uint32_t set)
{
    void *stream = select_rank(crew, crew->hub), *event = crew->stations[crew->hub]->hop;
    if ((set = apart_from_hub(crew, set)))
        vendor->record(stream, event, false);
    each_rank(rank, set) {
        stream = select_rank(crew, rank);
        vendor->await(stream, event, false);
    }
}

static int worker_for(const struct crew *crew, unsigned rank)
{
    each_rank(worker, crew->workers)
        if (share_device(crew, worker, rank))
            return (int)worker;
    return -1;
}

static void crew_begin(struct crew *crew)
{
    crew->workers = 1U << crew->hub;
    each_rank(rank, crew->members)
        crew->workers |= (uint32_t)(worker_for(crew, rank) < 0) << rank;
    collect(crew, crew->members);
    spread(crew, crew->workers);
}

static void crew_end(const struct crew *crew)
{
    collect(crew, crew->workers);
    spread(crew, crew->members);
}

static void copy_between(const struct crew *crew, const struct work *sender, const struct work *receiver)
{
    int from = sender->station->team->rank, to = receiver->station->team->rank;
    struct span source = call_outgoing(&sender->call, to);
    void *stream = select_rank(crew, worker_for(crew, to));
    stream_copy(stream, call_incoming(&receiver->call, from).start, source.start, source.bytes);
}

/* ---- Collectives ---- */

/* Reduces the bytes from `start` on of what goes to rank `to`, into its buffer or, in an allreduce, into all. */
static void reduce_for(struct work *const *works, int ranks, int to, size_t start, size_t bytes, void *stream)
{
    const struct call *call = &works[to]->call;
    struct device_job job = {bytes};
    for (int rank = 0; bytes && rank < ranks && call_connects(call, rank, to); rank++) {
        job.scales[job.input_count] = works[to]->station->staging[rank];
        job.inputs[job.input_count++] = call_outgoing(&works[rank]->call, to).start + start;
        if (call->kind == CALL_ALLREDUCE)
            job.outputs[job.output_count++] = call_incoming(&works[rank]->call, 0).start + start;
    }
    if (job.input_count && call->kind != CALL_ALLREDUCE)
        job.outputs[job.output_count++] = call_incoming(call, 0).start + start;
    stream_reduce(stream, call, &job);
}

/* A scan goes from the last rank down, since one in place overwrites an input that the higher ranks need. */
static void reduce(const struct crew *crew, struct work *const *works, int ranks)
{
    enum { LEAST_SHARE = 64 << 10 };
    const struct call *call = &works[0]->call;
    if (call_deals(call)) {
        each_rank(to, crew->members)
            reduce_for(works, ranks, (int)to, 0, call_outgoing(call, (int)to).bytes,
                       select_rank(crew, worker_for(crew, to)));
        return;
    }
    size_t bytes = call->send.bytes, start = 0;
    size_t share = round_up(count_pieces(bytes, (size_t)__builtin_popcount(crew->workers)), LEAST_SHARE);
    each_rank(worker, crew->workers) {
        size_t part = min_size(share, bytes - start);
        for (int to = call->kind == CALL_ALLREDUCE ? 0 : ranks - 1; to >= 0; to--)
            reduce_for(works, ranks, to, start, part, select_rank(crew, worker));
        start += part;
    }
}

static bool needs_staging(const struct crew *crew, struct work *const *works)
{
    each_rank(rank, crew->members) {
        const struct call *call = &works[rank]->call;
        if (call->kind == CALL_ALLTOALL && call->send.base && call->send.base == call->recv.base)
            return true;
        each_rank(other, crew->members)
            if (!works[rank]->is_open_to_peers && !share_device(crew, rank, other))
                return true;
    }
    return false;
}

static void run_staged(const struct crew *crew, struct work *const *works)
{
    for (uint32_t busy = crew->members; busy;) {
        each_rank(rank, busy)
            busy &= ~((uint32_t)staged_turn(works[rank], select_rank(crew, rank)) << rank);
        collect(crew, crew->members);
        spread(crew, crew->members);
    }
}

static void run(struct work *const *works, int ranks, int hub)
{
    struct crew crew = {.members = UINT32_MAX >> (32 - ranks), .hub = hub};
    each_rank(rank, crew.members)
        crew.stations[rank] = works[rank]->station;
    if (needs_staging(&crew, works)) {
        run_staged(&crew, works);
        return;
    }
    each_rank(rank, works[hub]->call.reducer.op == OP_PREMUL_SUM ? crew.members : 0)
        stream_put_scalar(select_rank(&crew, rank), &works[rank]->call, crew.stations[rank]->staging[rank]);
    crew_begin(&crew);
    if (work_reduces(works[hub]))
        reduce(&crew, works, ranks);
    for (int distance = 0; distance < ranks && !work_reduces(works[hub]); distance++)
        for (int to = 0; to < ranks; to++)
            if (call_connects(&works[hub]->call, (to + distance) % ranks, to))
                copy_between(&crew, works[(to + distance) % ranks], works[to]);
    crew_end(&crew);
}

/* Signatures that differ are left to the host's comparison, which finds the odd one out. */
static bool calls_fit(struct work *const *works, int ranks)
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
    struct circle *circle = work->station->circle;
    int own = work->station->team->rank;
    pthread_mutex_lock(&circle->lock);
    circle->seats[own] = work;
    if (++circle->seated == circle->size && calls_fit(circle->seats, circle->size)) {
        run(circle->seats, circle->size, own);
        for (; vendor_status == TUTTI_OK && circle->seated; circle->seats[circle->seated] = NULL)
            store_release(&circle->seats[--circle->seated]->has_met, true); /* pairs with its thread's wait */
    }
    pthread_mutex_unlock(&circle->lock);
}

void direct_withdraw(struct work *work)
{
    struct circle *circle = work->station->circle;
    struct work **seat = &circle->seats[work->station->team->rank];
    pthread_mutex_lock(&circle->lock);
    if (*seat == work) {
        *seat = NULL;
        circle->seated--;
    }
    pthread_mutex_unlock(&circle->lock);
}

/* ---- Messages ---- */

static bool is_message_of(const struct work *work, const struct circle *circle)
{
    return work_is_message(work) && work->station->circle == circle;
}

/* The receive that the send is for, if it is in this batch and the two can do without staging. */
static struct work *find_partner(struct work *works, const struct work *send)
{
    const struct station *sender = send->station;
    int from = sender->team->rank, to = send->call.root;
    struct work *recv = works;
    while (recv && !(is_message_of(recv, sender->circle) && recv->call.kind == CALL_RECV && !recv->partner &&
                     recv->station->team->rank == to && recv->call.root == from))
        recv = recv->next;
    bool fits =
        recv && sender->sent[to] == recv->station->received[from] && send->call.send.bytes == recv->call.recv.bytes &&
        (sender->device.index == recv->station->device.index || (send->is_open_to_peers && recv->is_open_to_peers));
    return fits ? recv : NULL;
}

static void pair_circle(struct work *first)
{
    const struct circle *circle = first->station->circle;
    bool all_pair = true;
    for (struct work *work = first; work && all_pair; work = work->next)
        if (is_message_of(work, circle) && work->call.kind == CALL_SEND &&
            (all_pair = (work->partner = find_partner(first, work))))
            work->partner->partner = work;
    for (struct work *work = first; work; work = work->next)
        all_pair &= !is_message_of(work, circle) || (work->partner && work->capture == first->capture);
    for (struct work *work = first; work; work = work->next) {
        if (!is_message_of(work, circle))
            continue;
        work->is_direct = all_pair;
        work->partner = all_pair ? work->partner : work;
        (work->call.kind == CALL_SEND ? work->station->sent : work->station->received)[work->call.root]++;
    }
}

void direct_pair(struct work *works)
{
    for (struct work *work = works; work; work = work->next)
        if (work_is_message(work) && !work->station->forwards && !work->partner)
            pair_circle(work);
}

void direct_copy_pairs(struct work *works)
{
    for (struct work *first = works; first; first = first->next) {
        if (!work_is_message(first) || !first->is_direct || first->has_met)
            continue;
        struct crew crew = {.hub = first->station->team->rank};
        for (struct work *work = first; work; work = work->next) {
            if (is_message_of(work, first->station->circle)) {
                crew.stations[work->station->team->rank] = work->station;
                crew.members |= 1U << work->station->team->rank;
                work->has_met = true;
            }
        }
        crew_begin(&crew);
        for (struct work *work = first; work; work = work->next)
            if (is_message_of(work, first->station->circle) && work->call.kind == CALL_SEND)
                copy_between(&crew, work, work->partner);
        crew_end(&crew);
    }
}
