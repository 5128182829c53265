#include "comm/create.h"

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
struct new_member {
    const struct peer_info *info;
    uint64_t host; /* the same for ranks of one host */
    const uint64_t *seat;
    int key, parent_rank;
};

static struct list creations;

void creation_fail(struct creation *creation, tutti_status status, const char *format, ...)
{
    char cause[ERROR_BYTES] = "", detail[ERROR_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(detail, sizeof detail, format, arguments);
    va_end(arguments);
    text_append(cause, sizeof cause, "%s", creation->verb);
    if (creation->parent)
        text_append(cause, sizeof cause, " of \"%s\"", creation->parent->name);
    text_append(cause, sizeof cause, ": %s", detail);
    comm_fail_everywhere(creation->comm, status, cause);
}

void creation_end(struct creation *creation)
{
    tutti_comm *comm = creation->comm;
    if (creation->bootstrap)
        bootstrap_abandon(creation->bootstrap, comm->status, comm->cause);
    if (creation->exchange)
        creation->exchange->creation = NULL;
    if (creation->agreement)
        agreement_end(creation->agreement);
    diagnosis_forget_wait(comm, WAIT_CREATION, creation);
    timer_cancel(&creation->timer);
    list_remove(&creation->in_all);
    free(creation->members);
    free(creation->seats);
    free(creation);
    comm->creation = NULL;
    news_recall(comm);
}

static void succeed(struct creation *creation)
{
    tutti_comm *comm = creation->comm;
    creation_end(creation);
    comm->is_made = true;
    store_release(&comm->is_open, comm->members != NULL); /* pairs with the checks of its operations */
    store_release(&comm->status, TUTTI_OK);
    wakeup_signal(own_wakeup);
}

/* ---- Connecting ---- */

/* Whether the two must be connected from the start. `hosts_seen` counts the hosts of the ranks before `rank`. */
static bool is_neighbour(const struct creation *creation, int rank, int hosts_seen)
{
    const struct team *team = &creation->comm->team;
    int own = team->members[team->rank].host, theirs = team->members[rank].host;
    if (own == theirs)
        return true;
    return creation->leads_host && theirs == hosts_seen &&
           (theirs > own ? (theirs - 1) / FAN_OUT == own : (own - 1) / FAN_OUT == theirs);
}

/* Dials the neighbours, and returns the first that is not connected yet, or -1. One that has gone comes first. */
static int connect_neighbours(struct creation *creation)
{
    const struct team *team = &creation->comm->team;
    int awaited = -1;
    for (int rank = 0, hosts_seen = 0; rank < team->size; hosts_seen += team->members[rank++].host == hosts_seen) {
        struct peer *peer = team->members[rank].address.peer;
        if (!is_neighbour(creation, rank, hosts_seen))
            continue;
        peer_connect(peer, true);
        if (peer->state != PEER_ALIVE && !peer->link && creation->kind != CREATION_SHRINK) /* which others have made */
            return rank;
        if (peer->state == PEER_ALIVE && !peer_is_connected(peer) && awaited < 0)
            awaited = rank;
    }
    return awaited;
}

static void review_connections(struct creation *creation)
{
    tutti_comm *comm = creation->comm;
    int awaited = connect_neighbours(creation);
    tutti_status status;
    char state[ERROR_BYTES] = "";
    if (awaited >= 0 && comm->team.members[awaited].address.peer->state != PEER_ALIVE) {
        text_append_fate(state, sizeof state, comm, awaited);
        creation_fail(creation, TUTTI_ERR_LOST, "%s", comm->loss_text ? comm->loss_text : state);
    } else if (awaited < 0 && (status = host_join(&comm->team, creation->seats)) != TUTTI_OK) {
        creation_fail(creation, status, "%s", tutti_last_error());
    } else if (awaited < 0) {
        succeed(creation);
    }
}

static int count_cores(const uint64_t cpus[CPU_MASK_WORDS])
{
    int cores = 0;
    for (int i = 0; i < CPU_MASK_WORDS; i++)
        cores += __builtin_popcountll(cpus[i]);
    return cores;
}

static int count_machine_cores(const struct team *team)
{
    uint64_t cpus[CPU_MASK_WORDS] = {0};
    for (int rank = 0; rank < team->size; rank++) {
        const struct peer_info *info = &team->members[rank].address.peer->info;
        if (info->machine != own_info.machine)
            return 0;
        for (int i = 0; i < CPU_MASK_WORDS; i++)
            cpus[i] |= info->cpus[i];
    }
    return count_cores(cpus);
}

/* Whether the ranks that may run where this one does outnumber those cores, or the time that they are allowed. */
static bool is_oversubscribed(const struct team *team)
{
    uint64_t cpus[CPU_MASK_WORDS] = {0};
    int rivals = 0, on_host = 0;
    for (int rank = 0; rank < team->size; rank++) {
        const struct peer_info *info = &team->members[rank].address.peer->info;
        uint64_t shared = 0;
        for (int i = 0; info->machine == own_info.machine && i < CPU_MASK_WORDS; i++)
            shared |= info->cpus[i] & own_info.cpus[i];
        for (int i = 0; shared && i < CPU_MASK_WORDS; i++)
            cpus[i] |= info->cpus[i];
        rivals += shared != 0;
        on_host += team->members[rank].host == team->members[team->rank].host;
    }
    return rivals > count_cores(cpus) || on_host > ceil(own_machine.cpu_quota);
}

/* Numbers the hosts in the order of their lowest ranks, with a hash table of those ranks. */
static bool number_hosts(struct creation *creation, const struct new_member *new_members)
{
    struct team *team = &creation->comm->team;
    size_t slots = 2 * (size_t)team->size;
    int *firsts = calloc(slots, sizeof *firsts); /* from 1 */
    if (!firsts)
        return false;
    for (int rank = 0; rank < team->size; rank++) {
        size_t slot = hash_mix(0, new_members[rank].host) % slots;
        while (firsts[slot] && new_members[firsts[slot] - 1].host != new_members[rank].host)
            slot = (slot + 1) % slots;
        team->members[rank].host = firsts[slot] ? team->members[firsts[slot] - 1].host : team->host_count++;
        creation->leads_host |= !firsts[slot] && rank == team->rank;
        firsts[slot] = firsts[slot] ? firsts[slot] : rank + 1;
    }
    free(firsts);
    return true;
}

static bool set_members(struct creation *creation, const struct new_member *new_members, const struct key *key)
{
    tutti_comm *comm = creation->comm;
    struct team *team = &comm->team;
    size_t size = (size_t)creation->size;
    team->rank = team->mailbox.rank = creation->rank;
    team->size = team->mailbox.size = creation->size;
    /* NOLINTNEXTLINE(clang-analyzer-optin.portability.UnixAPI): this rank is one of them, so size is not 0 */
    if (!new_members || !(team->members = calloc(size, sizeof *team->members)) ||
        !(creation->seats = calloc(size, sizeof *creation->seats)) || !number_hosts(creation, new_members))
        return false;
    for (size_t rank = 0; rank < size; rank++) {
        struct team_member *member = &team->members[rank];
        member->address = (struct mailbox_address){peer_hold(new_members[rank].info, key), new_members[rank].seat[0]};
        memcpy(member->switches, new_members[rank].info->switches, sizeof member->switches);
        creation->seats[rank] = new_members[rank].seat[1];
        if (!member->address.peer)
            return false;
    }
    comm->rank = team->rank;
    comm->size = team->size;
    if ((comm->members = calloc(size, sizeof *comm->members)))
        comm->comm_id = hash_mix(hash_mix(0, new_members->info->process), new_members->seat[0] >> 32) | 1;
    return comm->members;
}

/* Frees the recruits, which may be NULL for want of memory. */
static void connect_to(struct creation *creation, struct new_member *new_members, const struct key *key)
{
    bool enlisted = set_members(creation, new_members, key);
    free(new_members);
    if (!enlisted) {
        creation_fail(creation, TUTTI_ERR_MEMORY, "no memory for %d ranks", creation->size);
        return;
    }
    creation->comm->team.machine_cores = count_machine_cores(&creation->comm->team);
    if (is_oversubscribed(&creation->comm->team))
        wait_is_oversubscribed = true;
    creation->ticks = 0;
    news_recall(creation->comm);
    review_connections(creation);
}

/* ---- From an id ---- */

static void on_met(void *owner, tutti_status status, const struct bootstrap_entry *table, const struct key *key)
{
    struct creation *creation = owner;
    creation->bootstrap = NULL;
    if (status != TUTTI_OK) {
        comm_fail(creation->comm, status, tutti_last_error());
        return;
    }
    int odd = 0, far = 0;
    for (int rank = creation->size - 1; rank > 0; rank--) {
        odd = table[rank].terms != table->terms ? rank : odd;
        far = table[rank].host != table->host ? rank : far;
    }
    if (odd && far) {
        creation_fail(
            creation, TUTTI_ERR_SETTING,
            "rank %d (host %s, pid %d) differs from rank 0 in TUTTI_ALGO, TUTTI_REPRODUCIBLE, TUTTI_LATENCY or "
            "TUTTI_BANDWIDTH, which must be the same on all ranks",
            odd, table[odd].info.host, table[odd].info.pid);
        return;
    }
    struct new_member *new_members = calloc((size_t)creation->size, sizeof *new_members);
    for (int rank = 0; new_members && rank < creation->size; rank++)
        new_members[rank] = (struct new_member){&table[rank].info, table[rank].host, table[rank].seat};
    connect_to(creation, new_members, key);
}

static bool name_root(uint64_t process, char *id, char *earlier)
{
    list_for_each(tutti_comm, comm, &all_comms, in_all) {
        for (int rank = 0; comm->members && rank < comm->team.size; rank++) {
            const struct peer *peer = comm->team.members[rank].address.peer;
            if (peer->info.process != process)
                continue;
            text_append(id, ERROR_BYTES, ", ");
            text_append_member(id, ERROR_BYTES, comm, rank);
            text_append(id, ERROR_BYTES, " of \"%s\",", comm->name);
            if (comm->lost_since && comm->team.members[comm->first_lost].address.peer != peer) {
                text_append(earlier, ERROR_BYTES, "; before that, ");
                text_append_fate(earlier, ERROR_BYTES, comm, comm->first_lost);
            }
            return true;
        }
    }
    return false;
}

static void meet(struct creation *creation)
{
    const tutti_comm *comm = creation->comm;
    struct bootstrap_entry own = {.terms = schedule_settings_hash(), .seat = {comm->team.mailbox.id, comm->seat}};
    tutti_status status = bootstrap_join(&creation->bootstrap, &creation->own.id, creation->rank, creation->size, &own,
                                         name_root, on_met, creation);
    if (status != TUTTI_OK)
        comm_fail(creation->comm, status, tutti_last_error());
}

/* ---- From a parent ---- */

static void resume_growing(struct creation *creation, const struct bootstrap_id *ids)
{
    int holder = -1;
    for (int rank = 0; rank < creation->parent->team.size; rank++) {
        if (ids[rank].magic && holder >= 0 && memcmp(&ids[rank], &ids[holder], sizeof *ids) != 0) {
            creation_fail(creation, TUTTI_ERR_MISMATCH, "ranks %d and %d passed different ids", holder, rank);
            return;
        }
        holder = ids[rank].magic ? rank : holder;
    }
    if (holder < 0)
        creation_fail(creation, TUTTI_ERR_ARGUMENT, "id is NULL on every rank");
    else if (bootstrap_id_read(&creation->own.id, (const tutti_id *)&ids[holder]) != TUTTI_OK)
        creation_fail(creation, TUTTI_ERR_ARGUMENT, "%s", tutti_last_error());
    else
        meet(creation);
}

static int by_key(const void *left, const void *right)
{
    const struct new_member *a = left, *b = right;
    return a->key != b->key ? (a->key > b->key) - (a->key < b->key) : a->parent_rank - b->parent_rank;
}

void creation_resume(struct creation *creation, const void *entries)
{
    const struct team *parent = &creation->parent->team;
    const struct place *places = entries;
    if (creation->kind == CREATION_GROW) {
        resume_growing(creation, entries);
        return;
    }
    if (creation->own.place.color == TUTTI_NO_COLOR) {
        succeed(creation);
        return;
    }
    int count = creation->members ? creation->size : parent->size, size = 0;
    struct new_member *new_members = calloc((size_t)count, sizeof *new_members);
    for (int i = 0; new_members && i < count; i++) {
        int rank = creation->members ? creation->members[i] : i;
        const struct team_member *member = &parent->members[rank];
        if (places[i].color == creation->own.place.color)
            new_members[size++] = (struct new_member){&member->address.peer->info, (uint64_t)member->host,
                                                      places[i].seat, creation->members ? i : places[i].key, rank};
    }
    if (new_members)
        qsort(new_members, (size_t)size, sizeof *new_members, by_key);
    for (int rank = 0; rank < size; rank++)
        creation->rank = new_members[rank].parent_rank == parent->rank ? rank : creation->rank;
    creation->size = new_members ? size : count;
    connect_to(creation, new_members, NULL);
}

/* An allgather, which has memory of its own because it must go on in the parent even if the making ends. */
static void exchange(struct creation *creation)
{
    tutti_comm *parent = creation->parent;
    size_t bytes = entry_bytes(creation), all_bytes = bytes * (size_t)parent->team.size;
    tutti_request *request = pool_alloc(sizeof *request + all_bytes);
    if (!request) {
        creation_fail(creation, TUTTI_ERR_MEMORY, "no memory for %d ranks", parent->team.size);
        return;
    }
    char *entries = (char *)(request + 1),
         *own = memcpy(entries + bytes * (size_t)parent->team.rank, &creation->own, bytes);
    *request = (tutti_request){REQUEST_COLLECTIVE, parent, .extra_bytes = all_bytes, .is_exchange = true,
                               .creation = creation};
    request->call = (struct call){CALL_ALLGATHER, .send = {own, bytes}, .recv = {entries, bytes},
                                  .reducer = {OP_NONE, 1, .commutative = true}};
    queue_append(parent, creation->exchange = request);
}

void exchange_end(tutti_request *exchange, tutti_status status)
{
    struct creation *creation = exchange->creation;
    if (creation)
        creation->exchange = NULL;
    if (creation && status == TUTTI_OK)
        creation_resume(creation, exchange + 1);
    else if (creation)
        creation_fail(creation, status, "%s", exchange->comm->cause);
    pool_free(exchange, sizeof *exchange + exchange->extra_bytes);
}

/* ---- The whole ---- */

void creation_describe(struct creation *creation, char *text, size_t capacity)
{
    int rank = creation->seats ? connect_neighbours(creation) : NOBODY;
    if (creation->bootstrap) {
        bootstrap_describe(creation->bootstrap, text, capacity);
    } else if (creation->agreement) {
        agreement_describe(creation->agreement, text, capacity);
    } else if (rank != NOBODY) {
        text_append_member(text, capacity, creation->comm, rank);
        text_append(text, capacity, " does not answer");
        peer_describe_connect(creation->comm->team.members[rank].address.peer, text, capacity);
    }
}

/* A agreement's wait is the parent's, whose ranks can be asked. Ranks that have yet to meet cannot agree on who reports
 * theirs, so the first two do: either may be the one that is missing. */
static void note_wait(struct creation *creation, double seconds)
{
    struct wait wait = {seconds, .awaited = creation->agreement ? agreement_awaited(creation->agreement) : NOBODY};
    snprintf(wait.verb, sizeof wait.verb, "%s", creation->verb);
    diagnosis_note_wait(creation->agreement ? creation->parent : creation->comm, WAIT_CREATION, creation, &wait);
    if (creation->bootstrap && creation->rank < 2 && settings.stall > 0 && seconds >= settings.stall &&
        !creation->is_reported) {
        char awaited[ERROR_BYTES] = "";
        creation_describe(creation, awaited, sizeof awaited);
        log_line(LOG_WARN, "%s: after %g s, %s", creation->verb, settings.stall, awaited);
        creation->is_reported = true;
    }
}

static void tick(struct timer *timer)
{
    struct creation *creation = container_of(timer, struct creation, timer);
    tutti_comm *comm = creation->comm;
    double waited = ++creation->ticks * tick_seconds;
    timer_set(timer, tick_seconds, tick);
    if (creation->exchange) /* which the parent's watchdog watches */
        return;
    note_wait(creation, waited);
    if (creation->agreement && (creation->ticks <= 5 || creation->ticks % 10 == 0))
        agreement_remind(creation->agreement);
    if (creation->bootstrap && creation->parent &&
        creation->parent->lost_since) { /* the root would wait for that rank */
        char state[ERROR_BYTES] = "";
        text_append_fate(state, sizeof state, creation->parent, creation->parent->first_lost);
        creation_fail(creation, TUTTI_ERR_LOST, "%s", state);
    } else if (comm->timeout && waited >= comm->timeout) {
        char awaited[ERROR_BYTES] = "";
        creation_describe(creation, awaited, sizeof awaited);
        creation_fail(creation, TUTTI_ERR_TIMEOUT, "after %g s, %s", comm->timeout, awaited);
    } else if (creation->agreement) {
        agreement_review(creation->agreement);
    }
}

static bool take_seat(struct creation *creation)
{
    tutti_comm *comm = creation->comm;
    list_append(&creations, &creation->in_all);
    timer_set(&creation->timer, tick_seconds, tick);
    if (creation->kind == CREATION_SPLIT && creation->own.place.color == TUTTI_NO_COLOR)
        return true;
    if ((comm->seat = host_seat_open()))
        return true;
    creation_fail(creation, TUTTI_ERR_MEMORY, "%s", tutti_last_error());
    return false;
}

void creation_start(tutti_request *request)
{
    tutti_comm *comm = request->comm, *parent = request->parent;
    struct creation *creation = comm->creation;
    if (!creation || !take_seat(creation)) /* it may have been aborted since a group noted it */
        return;
    if (creation->kind != CREATION_INIT && creation->kind != CREATION_GROW) {
        creation->own.place.seat[0] = comm->team.mailbox.id;
        creation->own.place.seat[1] = comm->seat;
    }
    if (!parent)
        meet(creation);
    else if (parent->is_closed)
        creation_fail(creation, TUTTI_ERR_ABORTED, "%s", parent->cause);
    else if (creation->members || parent->is_revoked)
        agreement_start(creation);
    else
        exchange(creation);
}

void creations_run_here(tutti_comm **comms, int size)
{
    uint64_t seats[TUTTI_MAX_HOST_RANKS][2];
    for (int rank = 0; rank < size; rank++) {
        if (!take_seat(comms[rank]->creation))
            return;
        seats[rank][0] = comms[rank]->team.mailbox.id;
        seats[rank][1] = comms[rank]->seat;
    }
    for (int own = 0; own < size; own++) {
        struct new_member *new_members = calloc((size_t)size, sizeof *new_members);
        for (int rank = 0; new_members && rank < size; rank++)
            new_members[rank] = (struct new_member){&own_info, own_info.shm_domain ? 0 : (uint64_t)rank, seats[rank]};
        connect_to(comms[own]->creation, new_members, NULL);
    }
}

void creation_request_end(tutti_request *request, tutti_status status)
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

void creations_review(void)
{
    list_for_each(struct creation, creation, &creations, in_all) {
        if (creation->seats)
            review_connections(creation);
        else if (creation->agreement)
            agreement_review(creation->agreement);
    }
    if (list_is_empty(&creations)) /* a making may yet need what a peer that has gone left behind */
        peers_collect();
}

void creations_open(void)
{
    list_init(&creations);
    agreements_open();
}
