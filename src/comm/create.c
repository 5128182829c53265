#include "comm/create.h"

#include "base/pool.h"
#include "boot/process.h"
#include "coll/coll.h"
#include "comm/request.h"
#include "comm/tree.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const double tick_seconds = 0.2;

/* One rank of the new communicator. */
struct new_member {
    const struct peer_info *info;
    uint64_t host; /* the same for ranks of one host */
    const uint64_t *address;
    int key, parent_rank;
};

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
        if (!is_in_reach(comm_peer(comm, rank)))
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

/* Connects to the ranks of this host, and to the neighbours in the tree that faults spread over. Returns one that is
 * out of reach, or else the first that is not connected yet, or NOBODY. A shrink passes over those out of reach. */
static int connect_neighbours(struct creation *creation)
{
    const struct team *team = &creation->comm->team;
    struct tree_node node = tree_node_of(team->rank, team->size, NULL);
    int awaited = NOBODY;
    for (int rank = 0; rank < team->size; rank++) {
        struct peer *peer = team->members[rank].address.peer;
        if (team->members[rank].host != team->members[team->rank].host && tree_find_neighbour(&node, rank) < 0)
            continue;
        peer_connect(peer, !creation_is_shrink(creation));
        if (!is_in_reach(peer) && !peer_has_link(peer) && !creation_is_shrink(creation))
            return rank;
        if (is_in_reach(peer) && !peer_is_connected(peer) && awaited == NOBODY)
            awaited = rank;
    }
    return awaited;
}

static void review_connections(struct creation *creation)
{
    tutti_comm *comm = creation->comm;
    int awaited = connect_neighbours(creation);
    tutti_status status;
    if (awaited != NOBODY && peer_state(comm_peer(comm, awaited)) == PEER_DROPPED) {
        status = peer_own_error(comm_peer(comm, awaited));
        fail_creation(creation, status, TEXT("%s: %s", MEMBER_TEXT(&comm->team, comm->team.rank), tutti_last_error()));
    } else if (awaited != NOBODY && !is_in_reach(comm_peer(comm, awaited)))
        fail_creation(creation, TUTTI_ERR_LOST, comm->loss_text ? comm->loss_text : LOSS_TEXT(&comm->diag, awaited));
    else if (awaited == NOBODY && (status = shm_team_create(&comm->team, creation->shm_handles)) != TUTTI_OK)
        fail_creation(creation, status, tutti_last_error());
    else if (awaited == NOBODY)
        succeed(creation);
}

static int count_cores(const uint64_t cpus[CPU_MASK_WORDS])
{
    int cores = 0;
    for (int i = 0; i < CPU_MASK_WORDS; i++)
        cores += __builtin_popcountll(cpus[i]);
    return cores;
}

/* The ranks are oversubscribed if those that may run on this rank's cores outnumber those cores, or if the host's ranks
 * exceed the CPU quota. */
static void count_resources(struct team *team)
{
    const struct peer_info *self = team->engine->self;
    uint64_t all_cpus[CPU_MASK_WORDS] = {0}, shared_cpus[CPU_MASK_WORDS] = {0};
    int on_machine = 0, on_host = 0, sharers = 0;
    struct nic_rates rates = self->rates;
    for (int rank = 0; rank < team->size; rank++) {
        const struct peer_info *info = peer_info(team->members[rank].address.peer);
        uint64_t overlap = 0;
        for (int i = 0; info->machine == self->machine && i < CPU_MASK_WORDS; i++)
            overlap |= info->cpus[i] & self->cpus[i];
        for (int i = 0; i < CPU_MASK_WORDS; i++) {
            all_cpus[i] |= info->cpus[i];
            shared_cpus[i] |= overlap ? info->cpus[i] : 0;
        }
        rates = nic_rates_slowest(rates, info->rates);
        sharers += overlap != 0;
        on_machine += info->machine == self->machine;
        on_host += team->members[rank].host == team->members[team->rank].host;
    }
    team->machine_cores = on_machine == team->size ? count_cores(all_cpus) : 0;
    team->gbits = on_machine == team->size ? 0 : nic_rates_gbits(rates);
    if (sharers > count_cores(shared_cpus) || on_host > ceil(team->engine->machine.cpu_quota))
        team->engine->is_oversubscribed = true;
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
        firsts[slot] = firsts[slot] ? firsts[slot] : rank + 1;
    }
    free(firsts);
    return true;
}

static bool inherit_global_ranks(struct creation *creation, const struct new_member *new_members)
{
    int *members = malloc((size_t)creation->size * sizeof *members);
    for (int rank = 0; members && rank < creation->size; rank++)
        members[rank] = new_members[rank].parent_rank;
    bool has_memory = members && rank_map_inherit(&creation->comm->team.global_ranks,
                                                  &creation->parent->team.global_ranks, members, creation->size);
    free(members);
    return has_memory;
}

static bool set_members(struct creation *creation, const struct new_member *new_members, const struct key *key)
{
    tutti_comm *comm = creation->comm;
    struct team *team = &comm->team;
    size_t size = (size_t)creation->size;
    team->mailbox.rank = creation->rank;
    team->mailbox.size = creation->size;
    if (creation->kind != CREATE_SUBSET) { /* whose collectives may be reading these already */
        team->rank = creation->rank;
        team->size = creation->size;
    }
    /* NOLINTNEXTLINE(clang-analyzer-optin.portability.UnixAPI): this rank is a member, so size is not 0 */
    if (!new_members || !(team->members = calloc(size, sizeof *team->members)) ||
        !(creation->shm_handles = calloc(size, sizeof *creation->shm_handles)) || !number_hosts(creation, new_members))
        return false;
    if (!creation_knows_ranks(creation) && !inherit_global_ranks(creation, new_members))
        return false;
    assert(!comm->members && team->rank >= 0 && team->rank < team->size);
    for (size_t rank = 0; rank < size; rank++) {
        /* The parent of a grow still needs its links, and a key would replace those that are suspected. */
        bool is_new = !creation->parent || rank >= (size_t)creation->parent->team.size;
        struct team_member *member = &team->members[rank];
        member->address = (struct mailbox_address){peer_hold(comm->engine, new_members[rank].info, is_new ? key : NULL),
                                                   new_members[rank].address[0]};
        memcpy(member->switches, new_members[rank].info->switches, sizeof member->switches);
        creation->shm_handles[rank] = new_members[rank].address[1];
        if (!member->address.peer)
            return false;
    }
    comm->rank = team->rank;
    comm->size = team->size;
    if (!(comm->diag.members = calloc(size, sizeof *comm->diag.members)) ||
        !(comm->is_gone = calloc(size, sizeof *comm->is_gone)) ||
        !(comm->members = calloc(size, sizeof *comm->members)))
        return false;
    for (size_t rank = 0; rank < size; rank++)
        comm->members[rank].parent_rank = key || !creation->parent ? NOBODY : new_members[rank].parent_rank;
    comm->diag.id = hash_mix(new_members->info->process, new_members->address[0] >> 32) | 1;
    return true;
}

/* Frees `new_members`, which is NULL if memory has run out. */
static void start_connecting(struct creation *creation, struct new_member *new_members, const struct key *key)
{
    tutti_comm *comm = creation->comm;
    bool has_members = set_members(creation, new_members, key);
    free(new_members);
    if (!has_members) {
        fail_creation(creation, TUTTI_ERR_MEMORY, TEXT("no memory for %d ranks", creation->size));
        return;
    }
    count_resources(&comm->team);
    creation->ticks = 0;
    post_missed_events(comm);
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
    struct new_member *new_members = calloc((size_t)creation->size, sizeof *new_members);
    for (int rank = 0; new_members && rank < creation->size; rank++)
        new_members[rank] = (struct new_member){&table[rank].info, table[rank].host, table[rank].address};
    start_connecting(creation, new_members, key);
}

static bool name_root(void *owner, uint64_t process, char *who, char *earlier)
{
    const struct creation *creation = owner;
    list_for_each(tutti_comm, comm, &creation->comm->engine->comms, in_all) {
        for (int rank = 0; comm->members && rank < comm->team.size; rank++) {
            if (peer_info(comm_peer(comm, rank))->process != process)
                continue;
            text_append(who, ERROR_BYTES, ", %s of \"%s\",", MEMBER_TEXT(&comm->team, rank), comm->name);
            if (comm->first_lost != NOBODY && comm_peer(comm, comm->first_lost) != comm_peer(comm, rank))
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
                                  .address = {comm->team.mailbox.id, comm->shm_handle}};
    process_prepare_for_peers(&comm->engine->settings);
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

static int by_key(const void *left, const void *right)
{
    const struct new_member *a = left, *b = right;
    return a->key != b->key ? (a->key > b->key) - (a->key < b->key) : a->parent_rank - b->parent_rank;
}

/* A subset or a shrink is a split of one color among the listed ranks, ordered by their places in the list.
 * A rank that is not among the survivors has no address. */
static void split_with(struct creation *creation, const struct split_entry *entries)
{
    const struct team *parent = &creation->parent->team;
    if (creation->own.split.color == TUTTI_NO_COLOR) {
        succeed(creation);
        return;
    }
    int count = creation->members ? creation->size : parent->size, size = 0;
    struct new_member *new_members = calloc((size_t)count, sizeof *new_members);
    for (int i = 0; new_members && i < count; i++) {
        int rank = creation->members ? creation->members[i] : i;
        const struct team_member *member = &parent->members[rank];
        if (entries[i].color == creation->own.split.color && entries[i].address[0])
            new_members[size++] = (struct new_member){peer_info(member->address.peer), (uint64_t)member->host,
                                                      entries[i].address, creation->members ? i : entries[i].key, rank};
    }
    if (new_members)
        qsort(new_members, (size_t)size, sizeof *new_members, by_key);
    for (int rank = 0; rank < size; rank++)
        creation->rank = new_members[rank].parent_rank == parent->rank ? rank : creation->rank;
    creation->size = new_members ? size : count;
    start_connecting(creation, new_members, NULL);
}

static void use_entries(struct creation *creation, const void *entries)
{
    if (creation->kind == CREATE_GROW)
        grow_with(creation, entries);
    else
        split_with(creation, entries);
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
    *request = (tutti_request){REQUEST_COLLECTIVE, parent, .extra_bytes = all_bytes, .on_complete = on_allgather,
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
        .parent = creation->parent,
        .child = creation->comm,
        .members = creation->members,
        .count = creation->members ? creation->size : creation->parent->team.size,
        .tag = creation->tag,
        .entry = &creation->own,
        .entry_bytes = entry_bytes(creation),
    };
    if ((creation->agreement = agree_start(&call)))
        review_agreement(creation);
    else
        fail_creation(creation, TUTTI_ERR_MEMORY, TEXT("no memory for %d ranks", call.count));
}

/* ---- Starting, and waiting ---- */

static void describe_wait(struct creation *creation, char text[ERROR_BYTES])
{
    int rank = creation->shm_handles ? connect_neighbours(creation) : NOBODY;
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
    snprintf(wait.verb, sizeof wait.verb, "%s", creation->verb);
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
    char awaited[ERROR_BYTES] = "";
    assert(!comm_has_failed(comm));
    timer_set(comm->engine, timer, tick_seconds, tick);
    if (creation->allgather) /* the parent's watchdog watches it */
        return;
    describe_wait(creation, awaited);
    diag_note_creation(&comm->diag, awaited);
    if (creation->agreement) /* which watches itself */
        return;
    note_wait(creation, waited, awaited);
    if (creation->bootstrap && parent && parent->first_lost != NOBODY) /* the root would wait for that rank */
        fail_creation(creation, TUTTI_ERR_LOST, LOSS_TEXT(&parent->diag, parent->first_lost));
    else if (timeout && waited >= timeout)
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
    timer_set(creation->comm->engine, &creation->timer, tick_seconds, tick);
    if ((creation->kind == CREATE_SPLIT && creation->own.split.color == TUTTI_NO_COLOR) ||
        (creation->comm->shm_handle = shm_ctrl_alloc(creation->comm->engine)))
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
        creation->own.split.address[1] = comm->shm_handle;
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

void creation_start_all(tutti_comm **ranks, int size)
{
    uint64_t addresses[TUTTI_MAX_HOST_RANKS][2];
    for (int rank = 0; rank < size; rank++) {
        engine_lock(ranks[rank]->engine);
        bool goes_on = begin(ranks[rank]->creation);
        engine_unlock(ranks[rank]->engine);
        if (!goes_on)
            return;
        addresses[rank][0] = ranks[rank]->team.mailbox.id;
        addresses[rank][1] = ranks[rank]->shm_handle;
    }
    for (int own = 0; own < size; own++) {
        struct new_member *new_members = calloc((size_t)size, sizeof *new_members);
        engine_lock(ranks[own]->engine);
        for (int rank = 0; new_members && rank < size; rank++) {
            const struct peer_info *info = ranks[rank]->engine->self;
            new_members[rank] = (struct new_member){info, info->shm_domain ? 0 : (uint64_t)rank, addresses[rank]};
        }
        if (ranks[own]->creation) /* NULL if its timer has failed it meanwhile */
            start_connecting(ranks[own]->creation, new_members, NULL);
        else
            free(new_members);
        engine_unlock(ranks[own]->engine);
    }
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
        peers_collect(engine);
}
