#include "comm/create.h"

#include "base/pool.h"
#include "base/tree.h"
#include "boot/process.h"
#include "coll/coll.h"
#include "comm/members.h"
#include "comm/request.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const double tick_seconds = 0.2;

/* The team that has all ranks of the new one, or NULL. */
static const struct team *parent_team(const struct creation *creation)
{
    return creation->parent && creation->kind != CREATE_GROW ? &creation->parent->team : NULL;
}

static void tick(struct timer *timer);

/* Setting a timer wakes the service thread. So none is set for an allgather, which the parent's watchdog watches, nor
 * for connections that exist. */
static void watch(struct creation *creation)
{
    if (!creation->timer.due)
        timer_set(creation->comm->engine, &creation->timer, tick_seconds, tick);
}

static bool is_in_reach(const struct peer *peer)
{
    return peer_state(peer) == PEER_ALIVE && !peer_is_suspected(peer);
}

/* Control messages and losses that came before the members were known have not been acted on. */
static void post_missed_events(tutti_comm *comm)
{
    if (!list_is_empty(&comm->team.mailbox.controls))
        events_post(comm->engine, NULL, &comm->team.mailbox);
    for (int rank = 0; comm->members && rank < comm->team.size; rank++)
        if (team_used_peer(&comm->team, rank) && !is_in_reach(comm_peer(comm, rank)))
            events_post(comm->engine, comm_peer(comm, rank), NULL);
}

static void end_creation(struct creation *creation)
{
    tutti_comm *comm = creation->comm;
    if (creation->bootstrap)
        bootstrap_abandon(creation->bootstrap, comm->status, comm->cause);
    if (creation->allgather)
        creation->allgather->creation = NULL;
    if (creation->agreement)
        agree_end(creation->agreement);
    host_arena_close(&creation->host_arena);
    diag_forget_wait(&comm->diag, WAIT_CREATION, creation);
    timer_cancel(&creation->timer);
    list_remove(&creation->in_all);
    free(creation->members);
    free(creation->shm_handles);
    free(creation);
    comm->creation = NULL;
    post_missed_events(comm);
}

static void succeed(struct creation *creation)
{
    tutti_comm *comm = creation->comm;
    assert(comm->status == TUTTI_PENDING);
    end_creation(creation);
    diag_note_creation(&comm->diag, "");
    comm->is_created = comm->diag.is_created = true;
    store_release(&comm->is_open, comm->members != NULL); /* pairs with each operation's check of is_open */
    store_release(&comm->status, TUTTI_OK);
    engine_wake(comm->engine);
}

static void fail_creation(struct creation *creation, tutti_status status, const char *detail)
{
    comm_fail_everywhere(creation->comm, status, TEXT("%s%s", creation->prefix, detail));
    end_creation(creation);
}

/* ---- Connecting ---- */

/* Sets *awaited to a rank that is out of reach, or else to the first that is not connected yet. A shrink passes over
 * those out of reach. */
static void connect_to(struct creation *creation, int rank, int *awaited)
{
    tutti_comm *comm = creation->comm;
    struct peer *peer = comm_peer(comm, rank);
    if (*awaited != NOBODY && !is_in_reach(comm_peer(comm, *awaited)))
        return;
    peer_connect(peer, !creation_is_shrink(creation));
    if ((!is_in_reach(peer) && !peer_has_link(peer) && !creation_is_shrink(creation)) ||
        (is_in_reach(peer) && !peer_is_connected(peer) && *awaited == NOBODY))
        *awaited = rank;
}

/* Connects to the neighbours in the tree that faults spread over, and in a mesh to the ranks of this host. Returns the
 * rank that connect_to() awaits, or NOBODY. */
static int connect_neighbours(struct creation *creation)
{
    const struct team *team = &creation->comm->team;
    struct tree_node node = tree_node_of(team->rank, team->size, NULL);
    int awaited = NOBODY;
    for (int rank = 0; team->is_host_meshed && !creation->host_arena.key && rank < team->size; rank++)
        if (team->members[rank].host == team->members[team->rank].host)
            connect_to(creation, rank, &awaited);
    for (int i = 0; i < tree_neighbour_count(&node); i++)
        connect_to(creation, tree_neighbour(&node, i), &awaited);
    return awaited;
}

/* Sets *awaited unless the result is TUTTI_OK or an error of this rank's own. A rank that has been given the host's
 * arena may finish and leave before this one has read its answer, so only its delivery can tell whether it has failed.
 */
static tutti_status connect_all(struct creation *creation, int *awaited)
{
    tutti_comm *comm = creation->comm;
    int neighbour = connect_neighbours(creation);
    tutti_status status = host_arena_progress(&creation->host_arena, creation->shm_handles, awaited);
    if (is_error(status))
        return status;
    bool lacks_arena = status == TUTTI_PENDING && !creation->host_arena.is_mapped;
    if (!lacks_arena && neighbour == NOBODY)
        return status;
    if (neighbour != NOBODY && (!lacks_arena || is_in_reach(comm_peer(comm, *awaited))))
        *awaited = neighbour;
    const struct peer *peer = comm_peer(comm, *awaited);
    return peer_state(peer) == PEER_DROPPED ? peer_own_error(peer) : is_in_reach(peer) ? TUTTI_PENDING : TUTTI_ERR_LOST;
}

static void review_connections(struct creation *creation)
{
    tutti_comm *comm = creation->comm;
    tutti_status status = connect_all(creation, &creation->awaited);
    if (status == TUTTI_PENDING)
        watch(creation);
    else if (status == TUTTI_ERR_LOST)
        fail_creation(creation, status, comm->loss_text ? comm->loss_text : LOSS_TEXT(&comm->diag, creation->awaited));
    else if (status != TUTTI_OK)
        fail_creation(creation, status, TEXT("%s: %s", MEMBER_TEXT(&comm->team, comm->team.rank), tutti_last_error()));
    else if ((status = shm_team_create(&comm->team, parent_team(creation), creation->shm_handles)) != TUTTI_OK)
        fail_creation(creation, status, tutti_last_error());
    else
        succeed(creation);
}

/* Follows one of the members_from_ functions, which has returned `has_members`. */
static void start_connecting(struct creation *creation, bool has_members)
{
    if (!has_members) {
        fail_creation(creation, TUTTI_ERR_MEMORY, TEXT("no memory for %d ranks", creation->size));
        return;
    }
    creation->ticks = 0;
    post_missed_events(creation->comm);
    review_connections(creation);
}

/* ---- From an id ---- */

static void on_bootstrap(void *owner, tutti_status status, const struct bootstrap_entry *table, const struct key *key)
{
    struct creation *creation = owner;
    assert(!comm_has_failed(creation->comm));
    creation->bootstrap = NULL;
    creation->comm->diag.bootstrap_id = 0;
    if (status != TUTTI_OK) {
        comm_fail(creation->comm, status, tutti_last_error());
        end_creation(creation);
        return;
    }
    int differing = 0, remote = 0;
    for (int rank = creation->size - 1; rank > 0; rank--) {
        differing = table[rank].settings_hash != table->settings_hash ? rank : differing;
        remote = table[rank].host != table->host ? rank : remote;
    }
    if (differing && remote) {
        const struct team *team = &creation->comm->team;
        fail_creation(creation, TUTTI_ERR_SETTING,
                      TEXT("%s differs from %s in TUTTI_ALGO, TUTTI_REPRODUCIBLE, TUTTI_LATENCY or "
                           "TUTTI_BANDWIDTH, which must be the same on all ranks",
                           RANK_TEXT_AT(differing, team_global_rank(team, differing), &table[differing].info),
                           TEAM_RANK_TEXT(team, 0)));
        return;
    }
    bool has_members = members_from_table(creation, table, key);
    if (has_members)
        host_arena_start(&creation->host_arena, key);
    start_connecting(creation, has_members);
}

static bool name_root(void *owner, uint64_t process, char *who, char *earlier)
{
    const struct creation *creation = owner;
    list_for_each(tutti_comm, comm, &creation->comm->engine->comms, in_all) {
        for (int rank = 0; comm->members && rank < comm->team.size; rank++) {
            if (team_info(&comm->team, rank)->process != process)
                continue;
            text_append(who, ERROR_BYTES, ", %s of \"%s\",", MEMBER_TEXT(&comm->team, rank), comm->name);
            if (comm->first_lost != NOBODY && comm_contact(comm, comm->first_lost) != comm_contact(comm, rank))
                text_append(earlier, ERROR_BYTES, "; before that, %s", LOSS_TEXT(&comm->diag, comm->first_lost));
            return true;
        }
    }
    return false;
}

static void start_bootstrap(struct creation *creation)
{
    tutti_comm *comm = creation->comm;
    struct bootstrap_entry own = {.settings_hash = coll_settings_hash(&comm->engine->settings),
                                  .address = {comm->team.mailbox.id, comm->team.shm_handle}};
    process_raise_descriptor_limit();
    watch(creation);
    host_arena_open(&creation->host_arena, comm);
    tutti_status status =
        bootstrap_join(comm->engine, &creation->bootstrap, &creation->own.id, creation->rank, creation->size,
                       &comm->team.global_ranks, &own, name_root, on_bootstrap, creation);
    if (status == TUTTI_OK)
        comm->diag.bootstrap_id = bootstrap_id_key(comm->engine, &creation->own.id)->id;
    else
        on_bootstrap(creation, status, NULL, NULL);
}

/* ---- From a parent ---- */

static void grow_with(struct creation *creation, const struct bootstrap_id *ids)
{
    const struct team *parent = &creation->parent->team;
    int holder = NOBODY;
    for (int rank = 0; rank < parent->size; rank++) {
        if (ids[rank].magic && holder != NOBODY && memcmp(&ids[rank], &ids[holder], sizeof *ids) != 0) {
            fail_creation(creation, TUTTI_ERR_MISMATCH,
                          TEXT("%s passed different ids", RANK_PAIR_TEXT(&parent->global_ranks, holder, rank)));
            return;
        }
        holder = ids[rank].magic ? rank : holder;
    }
    if (holder == NOBODY)
        fail_creation(creation, TUTTI_ERR_ARGUMENT, "id is NULL on every rank");
    else if (bootstrap_id_read(&creation->own.id, (const tutti_id *)&ids[holder]) != TUTTI_OK)
        fail_creation(creation, TUTTI_ERR_ARGUMENT, tutti_last_error());
    else
        start_bootstrap(creation);
}

static void use_entries(struct creation *creation, const void *entries)
{
    if (creation->kind == CREATE_GROW)
        grow_with(creation, entries);
    else if (creation->own.split.color == TUTTI_NO_COLOR)
        succeed(creation);
    else
        start_connecting(creation, members_from_split(creation, entries));
}

static size_t entry_bytes(const struct creation *creation)
{
    return creation->kind == CREATE_GROW ? sizeof creation->own.id : sizeof creation->own.split;
}

static void on_allgather(tutti_request *allgather, tutti_status status)
{
    struct creation *creation = allgather->creation;
    if (creation)
        creation->allgather = NULL;
    if (creation && status == TUTTI_OK)
        use_entries(creation, allgather + 1);
    else if (creation)
        fail_creation(creation, status,
                      comm_has_failed(allgather->comm) ? allgather->comm->cause : allgather->comm->collective_cause);
    pool_free(allgather, sizeof *allgather + allgather->extra_bytes);
}

/* The request owns its buffers, because the parent must finish the collective even if the creation ends first. */
static void start_allgather(struct creation *creation)
{
    tutti_comm *parent = creation->parent;
    size_t bytes = entry_bytes(creation), all_bytes = bytes * (size_t)parent->team.size;
    tutti_request *request = pool_alloc(sizeof *request + all_bytes);
    if (!request) {
        fail_creation(creation, TUTTI_ERR_MEMORY, TEXT("no memory for %d ranks", parent->team.size));
        return;
    }
    char *entries = (char *)(request + 1);
    char *own = memcpy(entries + bytes * (size_t)parent->team.rank, &creation->own, bytes);
    *request = (tutti_request){
        REQUEST_COLLECTIVE,  parent, creation->caller, .extra_bytes = all_bytes, .on_complete = on_allgather,
        .creation = creation};
    request->call =
        (struct call){CALL_ALLGATHER, .send = {own, bytes}, .recv = {entries, bytes}, .reducer = NO_REDUCER};
    comm_enqueue(parent, creation->allgather = request);
}

/* The agreement may be waiting for a message to the new communicator, which is no event of the parent's. */
static void review_agreement(struct creation *creation)
{
    struct agreement *agreement = creation->agreement;
    if (!list_is_empty(&creation->comm->team.mailbox.controls))
        agree_review(agreement);
    tutti_status status = agree_status(agreement);
    if (status == TUTTI_OK) {
        creation->agreement = NULL;
        creation->parent->diag.is_shrunk |= creation_is_shrink(creation);
        use_entries(creation, agree_entries(agreement));
        agree_end(agreement);
    } else if (status != TUTTI_PENDING) {
        comm_fail(creation->comm, status, tutti_last_error());
        end_creation(creation);
    }
}

static void start_agreement(struct creation *creation)
{
    static const enum agree_kind kinds[] = {[CREATE_SPLIT] = AGREE_ALL,
                                            [CREATE_GROW] = AGREE_ALL,
                                            [CREATE_SUBSET] = AGREE_SUBSET,
                                            [CREATE_SHRINK] = AGREE_SHRINK,
                                            [CREATE_SURVIVORS] = AGREE_SURVIVORS};
    struct agree_call call = {
        .kind = kinds[creation->kind],
        .verb = creation->verb,
        .caller = creation->caller,
        .parent = creation->parent,
        .child = creation->comm,
        .members = creation->members,
        .count = creation->members ? creation->size : creation->parent->team.size,
        .tag = creation->tag,
        .entry = &creation->own,
        .entry_bytes = entry_bytes(creation),
    };
    watch(creation);
    if ((creation->agreement = agree_start(&call)))
        review_agreement(creation);
    else
        fail_creation(creation, TUTTI_ERR_MEMORY, TEXT("no memory for %d ranks", call.count));
}

/* ---- Starting, and waiting ---- */

static void describe_wait(struct creation *creation, char text[ERROR_BYTES])
{
    int rank = creation->shm_handles ? creation->awaited : NOBODY;
    if (creation->bootstrap) {
        bootstrap_describe(creation->bootstrap, text, ERROR_BYTES);
    } else if (creation->agreement) {
        agree_describe(creation->agreement, text, ERROR_BYTES);
    } else if (rank != NOBODY) {
        text_append(text, ERROR_BYTES, "%s does not answer", MEMBER_TEXT(&creation->comm->team, rank));
        peer_describe_connect(comm_peer(creation->comm, rank), text, ERROR_BYTES);
    }
}

/* Ranks in a bootstrap cannot choose a reporter, so ranks 0 and 1 both log its stall: either may be the one that is
 * missing. */
static void note_wait(struct creation *creation, double seconds, const char *awaited)
{
    struct wait wait = {seconds, .awaited = NOBODY};
    wait_set_name(&wait, creation->caller, creation->verb);
    diag_note_wait(&creation->comm->diag, WAIT_CREATION, creation, &wait);
    if (creation->bootstrap && creation->rank < 2 && creation->comm->engine->settings.stall > 0 &&
        seconds >= creation->comm->engine->settings.stall && !creation->is_reported) {
        log_later(LOG_WARN, "%s: after %g s, %s", creation->verb, creation->comm->engine->settings.stall, awaited);
        creation->is_reported = true;
    }
}

static void tick(struct timer *timer)
{
    struct creation *creation = container_of(timer, struct creation, timer);
    tutti_comm *comm = creation->comm, *parent = creation->parent;
    double waited = ++creation->ticks * tick_seconds, timeout = comm_timeout(comm, creation->timeout);
    double grace = 2 * tick_seconds * creation->host_arena.relays; /* a relay that waits too knows the better cause */
    char awaited[ERROR_BYTES] = "";
    assert(!comm_has_failed(comm));
    timer_set(comm->engine, timer, tick_seconds, tick);
    describe_wait(creation, awaited);
    diag_note_creation(&comm->diag, awaited);
    if (creation->agreement) /* which watches itself */
        return;
    note_wait(creation, waited, awaited);
    if (creation->bootstrap && parent && parent->first_lost != NOBODY) /* the root would wait for that rank */
        fail_creation(creation, TUTTI_ERR_LOST, LOSS_TEXT(&parent->diag, parent->first_lost));
    else if (timeout && waited >= timeout + grace)
        fail_creation(creation, TUTTI_ERR_TIMEOUT, TEXT("after %g s, %s", timeout, awaited));
    else if (waited >= STARVED_SECONDS && conns_starved_seconds(comm->engine) >= STARVED_SECONDS)
        fail_creation(
            creation, TUTTI_ERR_SYSTEM,
            TEXT("%s has no descriptor for a connection; raise ulimit -n",
                 RANK_TEXT_AT(creation->rank, team_global_rank(&comm->team, creation->rank), comm->engine->self)));
}

/* Tells whether the creation goes on. */
static bool begin(struct creation *creation)
{
    tutti_comm *parent = creation->parent;
    text_append(creation->prefix, sizeof creation->prefix, parent ? "%s of \"%s\": " : "%s%s: ", creation->verb,
                parent ? parent->name : "");
    if ((creation->kind == CREATE_SPLIT && creation->own.split.color == TUTTI_NO_COLOR) ||
        shm_ctrl_alloc(&creation->comm->team, parent_team(creation)) == TUTTI_OK)
        return true;
    fail_creation(creation, TUTTI_ERR_MEMORY, tutti_last_error());
    return false;
}

void creation_start(tutti_comm *comm)
{
    struct creation *creation = comm->creation;
    if (!creation || !begin(creation)) /* it may have been aborted while it waited in a group */
        return;
    if (creation->kind != CREATE_INIT && creation->kind != CREATE_GROW) {
        creation->own.split.address[0] = comm->team.mailbox.id;
        creation->own.split.address[1] = comm->team.shm_handle;
    }
    if (!creation->parent)
        start_bootstrap(creation);
    else if (creation->parent->is_closed)
        fail_creation(creation, TUTTI_ERR_ABORTED, creation->parent->cause);
    else if (creation->kind >= CREATE_SUBSET || creation->parent->diag.is_revoked)
        start_agreement(creation);
    else
        start_allgather(creation);
}

/* No id admits these ranks to each other, so their table has no key. */
void creation_start_all(tutti_comm **ranks, int size)
{
    struct bootstrap_entry *table = calloc((size_t)size, sizeof *table);
    for (int rank = 0; rank < size; rank++) {
        struct engine *engine = ranks[rank]->engine;
        engine_lock(engine);
        bool goes_on = begin(ranks[rank]->creation);
        if (goes_on && table)
            table[rank] =
                (struct bootstrap_entry){*engine->self, engine->self->shm_domain ? 0 : (uint64_t)rank,
                                         .address = {ranks[rank]->team.mailbox.id, ranks[rank]->team.shm_handle}};
        engine_unlock(engine);
        if (!goes_on) {
            free(table);
            return;
        }
    }
    for (int rank = 0; rank < size; rank++) {
        engine_lock(ranks[rank]->engine);
        struct creation *creation = ranks[rank]->creation; /* NULL if another rank has failed it meanwhile */
        if (creation)
            start_connecting(creation, table && members_from_table(creation, table, NULL));
        engine_unlock(ranks[rank]->engine);
    }
    free(table);
}

void creations_review(struct engine *engine)
{
    list_for_each(struct creation, creation, &engine->creations, in_all) {
        if (comm_has_failed(creation->comm))
            end_creation(creation);
        else if (creation->shm_handles)
            review_connections(creation);
        else if (creation->agreement)
            review_agreement(creation);
    }
    if (list_is_empty(&engine->creations)) /* a creation may yet need the shared memory of a peer that has gone */
        peers_collect(engine, diag_end_traffic, engine);
}
