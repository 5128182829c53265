/* The ranks of an observed communicator. All are FATE_UNSEEN at first, and come into view as the registry learns of
 * them. Some never do: their host has not found the others, or they run without an observer. */
#include "comm/observer/observer.h"

#include "comm/fault.h"
#include "comm/progress.h"

#include <sched.h>
#include <search.h>
#include <stdlib.h>
#include <string.h>

/* The contact of every unseen rank. Nothing connects to it. */
static const struct peer_info unseen = {.process = 1, .host = "unknown"};

/* An id may be used again, as when NCCL_COMM_ID is set. A rank's nth use then goes with the others' nth. */
struct id_use {
    uint64_t id, rank, count;
};

static int by_id_and_rank(const void *left, const void *right)
{
    return memcmp(left, right, offsetof(struct id_use, count));
}

/* The master host's process sends each rank's entry to each host. Past this, that would take too much of its memory. */
enum { MAX_RANKS_ACROSS_HOSTS = 2048 };

/* 0 if out of memory. Ranks see each other only if they have the same. */
static uint64_t make_unique_id(const tutti_observer *observer)
{
    static void *uses;
    struct id_use *use = malloc(sizeof *use);
    if (!use)
        return 0;
    *use = (struct id_use){observer->id, (uint64_t)observer->rank, 0};
    struct id_use **found = tsearch(use, &uses, by_id_and_rank);
    if (!found || *found != use)
        free(use);
    uint64_t id = hash_mix(observer->id, (uint64_t)observer->size);
    if (observer->size > MAX_RANKS_ACROSS_HOSTS || observer->rank >= MAX_RANKS_ACROSS_HOSTS)
        id = hash_text(id, observer->comm->engine->self->host);
    return found ? hash_mix(id, (*found)->count++) | 1 : 0;
}

/* ---- Members ---- */

static bool grow_array(void *array_pointer, size_t item_bytes, int old_count, int count)
{
    char *array;
    memcpy(&array, array_pointer, sizeof array);
    if (!(array = reallocarray(array, (size_t)count, item_bytes)))
        return false;
    memset(array + (size_t)old_count * item_bytes, 0, (size_t)(count - old_count) * item_bytes);
    memcpy(array_pointer, &array, sizeof array);
    return true;
}

#define GROW(array, old_count, count) grow_array(&(array), sizeof *(array), old_count, count)

/* Each rank counts as a host of its own, since none shares a collective's memory with another. */
static bool grow_to(tutti_observer *observer, tutti_comm *comm, int size)
{
    struct team *team = &comm->team;
    int old = team->size;
    if (!GROW(team->members, old, size) || !GROW(comm->diag.members, old, size) || !GROW(comm->is_gone, old, size) ||
        !GROW(comm->members, old, size) || !GROW(observer->global_ranks, old, size) ||
        !contacts_reserve(comm->engine, 1))
        return false;
    for (int rank = old; rank < size; rank++) {
        team->members[rank] = (struct team_member){
            {&unused_peer}, rank, .contact = contact_hold(comm->engine, &unseen, NULL), .parent_rank = NOBODY};
        comm->diag.members[rank].fate = FATE_UNSEEN;
        comm->is_gone[rank] = true;
        observer->global_ranks[rank] = NO_GLOBAL_RANK;
    }
    comm->size = team->size = team->mailbox.size = team->host_count = size;
    return true;
}

/* An entry with no mailbox takes its rank out of view again. */
static bool set_member(tutti_observer *observer, tutti_comm *comm, const struct registry_entry *entry)
{
    struct engine *engine = comm->engine;
    struct team_member *member = &comm->team.members[entry->rank];
    if (!contacts_reserve(engine, 1))
        return false;
    contact_release(engine, member->contact);
    member->contact =
        entry->mailbox ? contact_hold(engine, &entry->info, registry_key(engine)) : contact_hold(engine, &unseen, NULL);
    member->mailbox = (struct mailbox_address){&unused_peer, entry->mailbox};
    comm->diag.members[entry->rank].fate = entry->mailbox ? FATE_PRESENT : FATE_UNSEEN;
    comm->is_gone[entry->rank] = !entry->mailbox;
    observer->global_ranks[entry->rank] = entry->global_rank;
    return true;
}

/* Global ranks are shown if any rank in view has one that is not its own. */
static bool set_global_ranks(const tutti_observer *observer, struct team *team)
{
    for (int rank = 0; rank < team->size; rank++)
        if (observer->global_ranks[rank] >= 0 && observer->global_ranks[rank] != rank)
            return rank_map_set(&team->global_ranks, observer->global_ranks, team->size);
    return true;
}

/* Returns false if it must be tried again. A communicator of unknown size ends at the last rank that has been seen. */
static bool update_member(tutti_observer *observer, const struct registry_entry *entry)
{
    tutti_comm *comm = observer->comm;
    if (!entry->info.process || entry->rank == observer->rank || (observer->size && entry->rank >= observer->size))
        return true;
    if (entry->rank >= comm->team.size && (diag_is_querying(comm->engine) || !grow_to(observer, comm, entry->rank + 1)))
        return false;
    bool is_unseen = comm_fate(comm, entry->rank) == FATE_UNSEEN;
    return is_unseen != (entry->mailbox != 0) || set_member(observer, comm, entry);
}

void ranks_update(tutti_observer *observer)
{
    const struct listing *listing = observer->subscription.listing;
    bool is_whole = true;
    if (observer->changes_seen == listing->changes)
        return;
    observer->changed_at = clock_now();
    for (int rank = listing->count - 1; rank >= 0; rank--) /* from the last, so that the team grows only once */
        is_whole &= update_member(observer, &listing->ranks[rank].entry);
    if (set_global_ranks(observer, &observer->comm->team) && is_whole)
        observer->changes_seen = listing->changes;
}

/* ---- Opening and closing ---- */

/* The observed job goes on, so its one reporter logs what would have been each rank's error. */
static void warn_and_fail(struct diag_comm *diag, tutti_status status, const char *cause)
{
    if (diag->diagnosis.is_reporter)
        log_later(LOG_WARN, "%s", cause);
    comm_fail_everywhere(container_of(diag, tutti_comm, diag), status, cause);
}

static struct registry_entry own_entry(const tutti_observer *observer, uint64_t mailbox, int global_rank)
{
    const tutti_comm *comm = observer->comm;
    return (struct registry_entry){comm->diag.id, mailbox, observer->rank, global_rank, *comm->engine->self};
}

static bool join(tutti_observer *observer, tutti_comm *comm, int global_rank)
{
    comm->rank = comm->team.rank = comm->team.mailbox.rank = observer->rank;
    comm->team.size = 0;
    comm->observer = observer;
    comm->receive_for_observer = watch_receive;
    memcpy(comm->name, observer->name, sizeof comm->name);
    comm->diag.fail_everywhere = warn_and_fail;
    comm->diag.is_observed = comm->diag.has_devices = true;
    uint64_t id = make_unique_id(observer);
    if (!id || !observer->message_counts ||
        !grow_to(observer, comm, observer->size ? observer->size : observer->rank + 1))
        return false;
    comm->diag.id = id;
    struct registry_entry entry = own_entry(observer, comm->team.mailbox.id, global_rank);
    if (!set_member(observer, comm, &entry) || !registry_publish(comm->engine, &observer->subscription, &entry))
        return false;
    comm->is_created = comm->diag.is_created = true;
    store_release(&comm->status, TUTTI_OK);
    return true;
}

static void release(tutti_observer *observer)
{
    tutti_comm_abandon(observer->comm);
    observer->comm = NULL;
    free(observer->global_ranks);
    free(observer->message_counts);
}

bool ranks_open(struct engine *engine, tutti_observer *observer, int global_rank)
{
    if (comm_alloc(engine, &observer->comm, NULL) != TUTTI_OK)
        return false;
    observer->started_by_leavers = (struct least){UINT64_MAX, NOBODY};
    observer->message_counts = /* only the pages in use take memory */
        calloc(observer->size ? (size_t)observer->size : TUTTI_MAX_RANKS, sizeof *observer->message_counts);
    engine_lock(engine);
    bool has_joined = join(observer, observer->comm, global_rank);
    if (!has_joined)
        registry_unsubscribe(engine, &observer->subscription);
    engine_unlock(engine);
    if (has_joined)
        store_release(&observer->is_recording, false); /* pairs with the exchange in calls.c */
    else
        release(observer);
    return has_joined;
}

void ranks_close(tutti_observer *observer)
{
    struct engine *engine = observer->comm->engine;
    engine_lock(engine);
    if (load_relaxed(&observer->has_withdrawn)) {
        struct registry_entry entry = own_entry(observer, 0, NO_GLOBAL_RANK);
        registry_publish(engine, &observer->subscription, &entry);
    } else {
        watch_close(observer);
    }
    registry_unsubscribe(engine, &observer->subscription);
    engine_unlock(engine);
    while (atomic_exchange_explicit(&observer->is_recording, true, memory_order_acquire)) /* pairs with calls.c */
        sched_yield();
    release(observer);
}
