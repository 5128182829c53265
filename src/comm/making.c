#include "comm/making.h"

#include "base/pool.h"
#include "base/settings.h"
#include "coll/host/host.h"
#include "coll/schedule/schedule.h"
#include "link/peer.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const double tick_seconds = 0.2;
enum { FAN_OUT = 4 }; /* of the tree that joins the hosts from the start, so that news of a failure reaches all */

/* One rank of the new communicator. */
struct recruit {
    const struct card *card;
    uint64_t host; /* the same for ranks of one host */
    const uint64_t *seat;
    int key, parent_rank;
};

static struct list makings;

void making_fail(struct making *making, tutti_status status, const char *format, ...)
{
    char cause[ERROR_BYTES] = "", detail[ERROR_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(detail, sizeof detail, format, arguments);
    va_end(arguments);
    text_append(cause, sizeof cause, "%s", making->verb);
    if (making->parent)
        text_append(cause, sizeof cause, " of \"%s\"", making->parent->name);
    text_append(cause, sizeof cause, ": %s", detail);
    comm_fail_everywhere(making->comm, status, cause);
}

void making_end(struct making *making)
{
    tutti_comm *comm = making->comm;
    if (making->meeting)
        meeting_abandon(making->meeting, comm->status, comm->cause);
    if (making->exchange)
        making->exchange->making = NULL;
    if (making->muster)
        muster_end(making->muster);
    inquest_forget_wait(comm, WAIT_MAKING, making);
    timer_cancel(&making->timer);
    list_remove(&making->in_all);
    free(making->members);
    free(making->seats);
    free(making);
    comm->making = NULL;
    news_recall(comm);
}

static void succeed(struct making *making)
{
    tutti_comm *comm = making->comm;
    making_end(making);
    comm->is_made = true;
    store_release(&comm->is_open, comm->standings != NULL); /* pairs with the checks of its operations */
    store_release(&comm->status, TUTTI_OK);
    bell_ring(own_bell);
}

/* ---- Connecting ---- */

/* Whether the two must be connected from the start. `hosts_seen` counts the hosts of the ranks before `rank`. */
static bool is_neighbour(const struct making *making, int rank, int hosts_seen)
{
    const struct team *team = &making->comm->team;
    int own = team->members[team->rank].host, theirs = team->members[rank].host;
    if (own == theirs)
        return true;
    return making->leads_host && theirs == hosts_seen &&
           (theirs > own ? (theirs - 1) / FAN_OUT == own : (own - 1) / FAN_OUT == theirs);
}

/* Dials the neighbours, and returns the first that is not connected yet, or -1. One that has gone comes first. */
static int dial_neighbours(struct making *making)
{
    const struct team *team = &making->comm->team;
    int awaited = -1;
    for (int rank = 0, hosts_seen = 0; rank < team->size; hosts_seen += team->members[rank++].host == hosts_seen) {
        struct peer *peer = team->members[rank].address.peer;
        if (!is_neighbour(making, rank, hosts_seen))
            continue;
        peer_connect(peer, true);
        if (peer->fate != PEER_PRESENT && !peer->link && making->kind != MAKING_SHRINK) /* which others have made */
            return rank;
        if (peer->fate == PEER_PRESENT && !peer_is_connected(peer) && awaited < 0)
            awaited = rank;
    }
    return awaited;
}

static void review_connections(struct making *making)
{
    tutti_comm *comm = making->comm;
    int awaited = dial_neighbours(making);
    tutti_status status;
    char fate[ERROR_BYTES] = "";
    if (awaited >= 0 && comm->team.members[awaited].address.peer->fate != PEER_PRESENT) {
        text_append_fate(fate, sizeof fate, comm, awaited);
        making_fail(making, TUTTI_ERR_LOST, "%s", comm->loss_text ? comm->loss_text : fate);
    } else if (awaited < 0 && (status = host_join(&comm->team, making->seats)) != TUTTI_OK) {
        making_fail(making, status, "%s", tutti_last_error());
    } else if (awaited < 0) {
        succeed(making);
    }
}

static int count_cores(const uint64_t cpus[CARD_CPU_WORDS])
{
    int cores = 0;
    for (int i = 0; i < CARD_CPU_WORDS; i++)
        cores += __builtin_popcountll(cpus[i]);
    return cores;
}

static int count_machine_cores(const struct team *team)
{
    uint64_t cpus[CARD_CPU_WORDS] = {0};
    for (int rank = 0; rank < team->size; rank++) {
        const struct card *card = &team->members[rank].address.peer->card;
        if (card->machine != own_card.machine)
            return 0;
        for (int i = 0; i < CARD_CPU_WORDS; i++)
            cpus[i] |= card->cpus[i];
    }
    return count_cores(cpus);
}

/* Whether the ranks that may run where this one does outnumber those cores, or the time that they are allowed. */
static bool is_crowded(const struct team *team)
{
    uint64_t cpus[CARD_CPU_WORDS] = {0};
    int rivals = 0, on_host = 0;
    for (int rank = 0; rank < team->size; rank++) {
        const struct card *card = &team->members[rank].address.peer->card;
        uint64_t shared = 0;
        for (int i = 0; card->machine == own_card.machine && i < CARD_CPU_WORDS; i++)
            shared |= card->cpus[i] & own_card.cpus[i];
        for (int i = 0; shared && i < CARD_CPU_WORDS; i++)
            cpus[i] |= card->cpus[i];
        rivals += shared != 0;
        on_host += team->members[rank].host == team->members[team->rank].host;
    }
    return rivals > count_cores(cpus) || on_host > ceil(own_machine.cpu_quota);
}

/* Numbers the hosts in the order of their lowest ranks, with a hash table of those ranks. */
static bool number_hosts(struct making *making, const struct recruit *recruits)
{
    struct team *team = &making->comm->team;
    size_t slots = 2 * (size_t)team->size;
    int *firsts = calloc(slots, sizeof *firsts); /* from 1 */
    if (!firsts)
        return false;
    for (int rank = 0; rank < team->size; rank++) {
        size_t slot = hash_mix(0, recruits[rank].host) % slots;
        while (firsts[slot] && recruits[firsts[slot] - 1].host != recruits[rank].host)
            slot = (slot + 1) % slots;
        team->members[rank].host = firsts[slot] ? team->members[firsts[slot] - 1].host : team->host_count++;
        making->leads_host |= !firsts[slot] && rank == team->rank;
        firsts[slot] = firsts[slot] ? firsts[slot] : rank + 1;
    }
    free(firsts);
    return true;
}

static bool enlist(struct making *making, const struct recruit *recruits, const struct key *key)
{
    tutti_comm *comm = making->comm;
    struct team *team = &comm->team;
    size_t size = (size_t)making->size;
    team->rank = team->mailbox.rank = making->rank;
    team->size = team->mailbox.size = making->size;
    /* NOLINTNEXTLINE(clang-analyzer-optin.portability.UnixAPI): this rank is one of them, so size is not 0 */
    if (!recruits || !(team->members = calloc(size, sizeof *team->members)) ||
        !(making->seats = calloc(size, sizeof *making->seats)) || !number_hosts(making, recruits))
        return false;
    for (size_t rank = 0; rank < size; rank++) {
        struct team_member *member = &team->members[rank];
        member->address = (struct mailbox_address){peer_hold(recruits[rank].card, key), recruits[rank].seat[0]};
        memcpy(member->switches, recruits[rank].card->switches, sizeof member->switches);
        making->seats[rank] = recruits[rank].seat[1];
        if (!member->address.peer)
            return false;
    }
    comm->rank = team->rank;
    comm->size = team->size;
    if ((comm->standings = calloc(size, sizeof *comm->standings)))
        comm->identity = hash_mix(hash_mix(0, recruits->card->process), recruits->seat[0] >> 32) | 1;
    return comm->standings;
}

/* Frees the recruits, which may be NULL for want of memory. */
static void connect_to(struct making *making, struct recruit *recruits, const struct key *key)
{
    bool enlisted = enlist(making, recruits, key);
    free(recruits);
    if (!enlisted) {
        making_fail(making, TUTTI_ERR_MEMORY, "no memory for %d ranks", making->size);
        return;
    }
    making->comm->team.machine_cores = count_machine_cores(&making->comm->team);
    if (is_crowded(&making->comm->team))
        wait_is_crowded = true;
    making->ticks = 0;
    news_recall(making->comm);
    review_connections(making);
}

/* ---- From an id ---- */

static void on_met(void *owner, tutti_status status, const struct guest *table, const struct key *key)
{
    struct making *making = owner;
    making->meeting = NULL;
    if (status != TUTTI_OK) {
        comm_fail(making->comm, status, tutti_last_error());
        return;
    }
    int odd = 0, far = 0;
    for (int rank = making->size - 1; rank > 0; rank--) {
        odd = table[rank].terms != table->terms ? rank : odd;
        far = table[rank].host != table->host ? rank : far;
    }
    if (odd && far) {
        making_fail(making, TUTTI_ERR_SETTING,
                    "rank %d (host %s, pid %d) differs from rank 0 in TUTTI_ALGO, TUTTI_REPRODUCIBLE, TUTTI_LATENCY or "
                    "TUTTI_BANDWIDTH, which must be the same on all ranks",
                    odd, table[odd].card.host, table[odd].card.pid);
        return;
    }
    struct recruit *recruits = calloc((size_t)making->size, sizeof *recruits);
    for (int rank = 0; recruits && rank < making->size; rank++)
        recruits[rank] = (struct recruit){&table[rank].card, table[rank].host, table[rank].seat};
    connect_to(making, recruits, key);
}

static bool name_root(uint64_t process, char *who, char *earlier)
{
    list_for_each(tutti_comm, comm, &all_comms, in_all) {
        for (int rank = 0; comm->standings && rank < comm->team.size; rank++) {
            const struct peer *peer = comm->team.members[rank].address.peer;
            if (peer->card.process != process)
                continue;
            text_append(who, ERROR_BYTES, ", ");
            text_append_member(who, ERROR_BYTES, comm, rank);
            text_append(who, ERROR_BYTES, " of \"%s\",", comm->name);
            if (comm->lost_since && comm->team.members[comm->first_lost].address.peer != peer) {
                text_append(earlier, ERROR_BYTES, "; before that, ");
                text_append_fate(earlier, ERROR_BYTES, comm, comm->first_lost);
            }
            return true;
        }
    }
    return false;
}

static void meet(struct making *making)
{
    const tutti_comm *comm = making->comm;
    struct guest own = {.terms = schedule_settings_hash(), .seat = {comm->team.mailbox.id, comm->seat}};
    tutti_status status =
        meeting_join(&making->meeting, &making->own.id, making->rank, making->size, &own, name_root, on_met, making);
    if (status != TUTTI_OK)
        comm_fail(making->comm, status, tutti_last_error());
}

/* ---- From a parent ---- */

static void resume_growing(struct making *making, const struct meeting_id *ids)
{
    int holder = -1;
    for (int rank = 0; rank < making->parent->team.size; rank++) {
        if (ids[rank].magic && holder >= 0 && memcmp(&ids[rank], &ids[holder], sizeof *ids) != 0) {
            making_fail(making, TUTTI_ERR_MISMATCH, "ranks %d and %d passed different ids", holder, rank);
            return;
        }
        holder = ids[rank].magic ? rank : holder;
    }
    if (holder < 0)
        making_fail(making, TUTTI_ERR_ARGUMENT, "id is NULL on every rank");
    else if (meeting_id_read(&making->own.id, (const tutti_id *)&ids[holder]) != TUTTI_OK)
        making_fail(making, TUTTI_ERR_ARGUMENT, "%s", tutti_last_error());
    else
        meet(making);
}

static int by_key(const void *left, const void *right)
{
    const struct recruit *a = left, *b = right;
    return a->key != b->key ? (a->key > b->key) - (a->key < b->key) : a->parent_rank - b->parent_rank;
}

void making_resume(struct making *making, const void *entries)
{
    const struct team *parent = &making->parent->team;
    const struct place *places = entries;
    if (making->kind == MAKING_GROW) {
        resume_growing(making, entries);
        return;
    }
    if (making->own.place.color == TUTTI_NO_COLOR) {
        succeed(making);
        return;
    }
    int count = making->members ? making->size : parent->size, size = 0;
    struct recruit *recruits = calloc((size_t)count, sizeof *recruits);
    for (int i = 0; recruits && i < count; i++) {
        int rank = making->members ? making->members[i] : i;
        const struct team_member *member = &parent->members[rank];
        if (places[i].color == making->own.place.color)
            recruits[size++] = (struct recruit){&member->address.peer->card, (uint64_t)member->host, places[i].seat,
                                                making->members ? i : places[i].key, rank};
    }
    if (recruits)
        qsort(recruits, (size_t)size, sizeof *recruits, by_key);
    for (int rank = 0; rank < size; rank++)
        making->rank = recruits[rank].parent_rank == parent->rank ? rank : making->rank;
    making->size = recruits ? size : count;
    connect_to(making, recruits, NULL);
}

/* An allgather, which has memory of its own because it must go on in the parent even if the making ends. */
static void exchange(struct making *making)
{
    tutti_comm *parent = making->parent;
    size_t bytes = entry_bytes(making), all_bytes = bytes * (size_t)parent->team.size;
    tutti_request *request = pool_take(sizeof *request + all_bytes);
    if (!request) {
        making_fail(making, TUTTI_ERR_MEMORY, "no memory for %d ranks", parent->team.size);
        return;
    }
    char *entries = (char *)(request + 1),
         *own = memcpy(entries + bytes * (size_t)parent->team.rank, &making->own, bytes);
    *request =
        (tutti_request){REQUEST_COLLECTIVE, parent, .extra_bytes = all_bytes, .is_exchange = true, .making = making};
    request->call = (struct call){CALL_ALLGATHER, .send = {own, bytes}, .recv = {entries, bytes},
                                  .reducer = {OP_NONE, 1, .commutative = true}};
    queue_append(parent, making->exchange = request);
}

void exchange_end(tutti_request *exchange, tutti_status status)
{
    struct making *making = exchange->making;
    if (making)
        making->exchange = NULL;
    if (making && status == TUTTI_OK)
        making_resume(making, exchange + 1);
    else if (making)
        making_fail(making, status, "%s", exchange->comm->cause);
    pool_give(exchange, sizeof *exchange + exchange->extra_bytes);
}

/* ---- The whole ---- */

void making_describe(struct making *making, char *text, size_t capacity)
{
    int rank = making->seats ? dial_neighbours(making) : NOBODY;
    if (making->meeting) {
        meeting_describe(making->meeting, text, capacity);
    } else if (making->muster) {
        muster_describe(making->muster, text, capacity);
    } else if (rank != NOBODY) {
        text_append_member(text, capacity, making->comm, rank);
        text_append(text, capacity, " does not answer");
        peer_describe_dial(making->comm->team.members[rank].address.peer, text, capacity);
    }
}

/* A muster's wait is the parent's, whose ranks can be asked. Ranks that have yet to meet cannot agree on who reports
 * theirs, so the first two do: either may be the one that is missing. */
static void note_wait(struct making *making, double seconds)
{
    struct wait wait = {seconds, .awaited = making->muster ? muster_awaited(making->muster) : NOBODY};
    snprintf(wait.verb, sizeof wait.verb, "%s", making->verb);
    inquest_note_wait(making->muster ? making->parent : making->comm, WAIT_MAKING, making, &wait);
    if (making->meeting && making->rank < 2 && settings.stall > 0 && seconds >= settings.stall &&
        !making->is_reported) {
        char awaited[ERROR_BYTES] = "";
        making_describe(making, awaited, sizeof awaited);
        log_line(LOG_WARN, "%s: after %g s, %s", making->verb, settings.stall, awaited);
        making->is_reported = true;
    }
}

static void tick(struct timer *timer)
{
    struct making *making = container_of(timer, struct making, timer);
    tutti_comm *comm = making->comm;
    double waited = ++making->ticks * tick_seconds;
    timer_set(timer, tick_seconds, tick);
    if (making->exchange) /* which the parent's vigil watches */
        return;
    note_wait(making, waited);
    if (making->muster && (making->ticks <= 5 || making->ticks % 10 == 0))
        muster_remind(making->muster);
    if (making->meeting && making->parent && making->parent->lost_since) { /* the root would wait for that rank */
        char fate[ERROR_BYTES] = "";
        text_append_fate(fate, sizeof fate, making->parent, making->parent->first_lost);
        making_fail(making, TUTTI_ERR_LOST, "%s", fate);
    } else if (comm->timeout && waited >= comm->timeout) {
        char awaited[ERROR_BYTES] = "";
        making_describe(making, awaited, sizeof awaited);
        making_fail(making, TUTTI_ERR_TIMEOUT, "after %g s, %s", comm->timeout, awaited);
    } else if (making->muster) {
        muster_review(making->muster);
    }
}

static bool take_seat(struct making *making)
{
    tutti_comm *comm = making->comm;
    list_append(&makings, &making->in_all);
    timer_set(&making->timer, tick_seconds, tick);
    if (making->kind == MAKING_SPLIT && making->own.place.color == TUTTI_NO_COLOR)
        return true;
    if ((comm->seat = host_seat_open()))
        return true;
    making_fail(making, TUTTI_ERR_MEMORY, "%s", tutti_last_error());
    return false;
}

void making_start(tutti_request *request)
{
    tutti_comm *comm = request->comm, *parent = request->parent;
    struct making *making = comm->making;
    if (!making || !take_seat(making)) /* it may have been aborted since a group noted it */
        return;
    if (making->kind != MAKING_INIT && making->kind != MAKING_GROW) {
        making->own.place.seat[0] = comm->team.mailbox.id;
        making->own.place.seat[1] = comm->seat;
    }
    if (!parent)
        meet(making);
    else if (parent->is_closed)
        making_fail(making, TUTTI_ERR_ABORTED, "%s", parent->cause);
    else if (making->members || parent->is_revoked)
        muster_start(making);
    else
        exchange(making);
}

void makings_run_here(tutti_comm **comms, int size)
{
    uint64_t seats[TUTTI_MAX_HOST_RANKS][2];
    for (int rank = 0; rank < size; rank++) {
        if (!take_seat(comms[rank]->making))
            return;
        seats[rank][0] = comms[rank]->team.mailbox.id;
        seats[rank][1] = comms[rank]->seat;
    }
    for (int own = 0; own < size; own++) {
        struct recruit *recruits = calloc((size_t)size, sizeof *recruits);
        for (int rank = 0; recruits && rank < size; rank++)
            recruits[rank] = (struct recruit){&own_card, own_card.realm ? 0 : (uint64_t)rank, seats[rank]};
        connect_to(comms[own]->making, recruits, NULL);
    }
}

void making_request_end(tutti_request *request, tutti_status status)
{
    if (status != TUTTI_OK && !request->comm->is_inherited) { /* if it never started, it has not failed yet */
        engine_lock();
        comm_fail(request->comm, status, tutti_last_error());
        engine_unlock();
    }
    if (request->is_hidden)
        tutti_comm_destroy(request->comm);
    if (request->parent)
        comm_release(request->parent);
}

void makings_review(void)
{
    list_for_each(struct making, making, &makings, in_all) {
        if (making->seats)
            review_connections(making);
        else if (making->muster)
            muster_review(making->muster);
    }
    if (list_is_empty(&makings)) /* a making may yet need what a peer that has gone left behind */
        peers_collect();
}

void makings_open(void)
{
    list_init(&makings);
    musters_open();
}
