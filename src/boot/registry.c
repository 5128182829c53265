/* The registry is a tree of two levels. The first process of a host to bind a Unix socket is its node leader, and the
 * parent of the host's others. Each leader listens on the job's port, and connects to that port on the master host. The
 * one that so reaches itself is the root. An entry goes up to the root, and down wherever its communicator has a rank.
 *
 * A node that loses its parent starts over, and sends up all that it has from below. So any process may exit. */
#include "boot/registry.h"

#include "base/ranks.h"
#include "boot/boot.h"
#include "boot/connector.h"

#include <search.h>
#include <stdlib.h>
#include <string.h>

static const double retry_seconds = 0.1, port_seconds = 1, denied_seconds = 10;

struct registry {
    struct engine *engine;
    struct bootstrap_id id;
    const struct key *key;
    struct listener local, tcp; /* open in a node leader */
    struct connector *connector;
    struct conn *parent;
    struct timer timer;
    void *tree; /* of the listings, by communicator */
};

/* A child sends only the communicator's id once it has no rank there any more. */
typedef uint64_t leave_message;

/* ---- Listings ---- */

static int by_comm(const void *left, const void *right)
{
    const struct listing *a = left, *b = right;
    return (a->comm > b->comm) - (a->comm < b->comm);
}

static struct listing *listing_find(struct registry *registry, uint64_t comm)
{
    struct listing **found = tfind(&(struct listing){comm}, &registry->tree, by_comm);
    return found ? *found : NULL;
}

static struct listing *listing_create(struct registry *registry, uint64_t comm)
{
    struct listing *listing = malloc(sizeof *listing);
    if (listing)
        *listing = (struct listing){comm};
    if (!listing || !tsearch(listing, &registry->tree, by_comm)) {
        free(listing);
        return NULL;
    }
    list_init(&listing->subscriptions);
    list_append(&registry->engine->boot->listings, &listing->in_all);
    return listing;
}

static bool listing_reserve(struct listing *listing, int rank)
{
    if (rank < listing->count)
        return true;
    int count = rank < 2 * listing->count ? 2 * listing->count : rank + 1;
    struct listed_rank *ranks = reallocarray(listing->ranks, (size_t)count, sizeof *ranks);
    if (!ranks)
        return false;
    memset(ranks + listing->count, 0, (size_t)(count - listing->count) * sizeof *ranks);
    listing->ranks = ranks;
    listing->count = count;
    return true;
}

static void send_entry(struct conn *conn, const struct registry_entry *entry)
{
    conn_send(conn, entry, sizeof *entry, NULL, 0, -1);
}

static bool has_parent(const struct registry *registry)
{
    return registry->parent && registry->parent->open;
}

/* `source` is NULL for an entry from the parent. A withdrawal is final, and only news is passed down. */
static bool add_entry(struct registry *registry, struct listing *listing, const struct registry_entry *entry,
                      const struct subscription *source)
{
    if (!listing_reserve(listing, entry->rank))
        return false;
    struct listed_rank *listed = &listing->ranks[entry->rank];
    bool is_news = listed->entry.info.process != entry->info.process || (listed->entry.mailbox && !entry->mailbox);
    if (is_news) {
        *listed = (struct listed_rank){*entry};
        listing->changes++;
        list_for_each(struct subscription, subscription, &listing->subscriptions, in_listing)
            if (subscription->child && subscription != source)
                send_entry(subscription->child, entry);
    }
    if (source && !listed->is_below && has_parent(registry))
        send_entry(registry->parent, &listed->entry);
    listed->is_below |= source != NULL;
    return true;
}

static bool subscribe(struct registry *registry, struct subscription *subscription, uint64_t comm)
{
    struct listing *listing = listing_find(registry, comm);
    if (!listing && !(listing = listing_create(registry, comm)))
        return false;
    subscription->listing = listing;
    list_append(&listing->subscriptions, &subscription->in_listing);
    for (int rank = 0; subscription->child && rank < listing->count; rank++)
        if (listing->ranks[rank].entry.info.process)
            send_entry(subscription->child, &listing->ranks[rank].entry);
    return true;
}

void registry_unsubscribe(struct engine *engine, struct subscription *subscription)
{
    struct registry *registry = engine->boot->registry;
    struct listing *listing = subscription->listing;
    if (!listing)
        return;
    subscription->listing = NULL;
    list_remove(&subscription->in_listing);
    if (!list_is_empty(&listing->subscriptions))
        return;
    if (has_parent(registry))
        conn_send(registry->parent, &listing->comm, sizeof(leave_message), NULL, 0, -1);
    tdelete(listing, &registry->tree, by_comm);
    list_remove(&listing->in_all);
    free(listing->ranks);
    free(listing);
}

bool registry_publish(struct engine *engine, struct subscription *subscription, const struct registry_entry *entry)
{
    struct registry *registry = engine->boot->registry;
    return (subscription->listing || subscribe(registry, subscription, entry->comm)) &&
           add_entry(registry, subscription->listing, entry, subscription);
}

static struct registry_entry *read_entry(void *data, size_t bytes)
{
    struct registry_entry *entry = data;
    return bytes == sizeof *entry && entry->rank >= 0 && entry->rank < TUTTI_MAX_RANKS &&
                   entry->global_rank >= NO_GLOBAL_RANK && entry->global_rank < TUTTI_MAX_RANKS &&
                   peer_info_validate(&entry->info)
               ? entry
               : NULL;
}

/* ---- Children ---- */

static struct subscription *find_subscription(const struct listing *listing, const struct conn *child)
{
    if (listing)
        list_for_each(struct subscription, subscription, &listing->subscriptions, in_listing)
            if (subscription->child == child)
                return subscription;
    return NULL;
}

static void drop_subscription(const struct listing *listing, const struct conn *child)
{
    struct subscription *subscription = find_subscription(listing, child);
    if (subscription)
        registry_unsubscribe(child->engine, subscription);
    free(subscription);
}

static bool add_child_entry(struct registry *registry, struct conn *child, const struct registry_entry *entry)
{
    struct subscription *subscription = find_subscription(listing_find(registry, entry->comm), child);
    if (!subscription && (subscription = malloc(sizeof *subscription)))
        *subscription = (struct subscription){.child = child};
    if (!subscription || registry_publish(registry->engine, subscription, entry))
        return subscription;
    if (!subscription->listing)
        free(subscription);
    return false;
}

/* A child that is dropped, as for lack of memory, comes again. */
static void on_child(struct conn *child, void *data, size_t bytes)
{
    struct registry *registry = child->engine->boot->registry;
    const struct registry_entry *entry = read_entry(data, bytes);
    if (bytes == sizeof(leave_message)) {
        drop_subscription(listing_find(registry, *(leave_message *)data), child);
    } else if (!entry || !add_child_entry(registry, child, entry)) {
        list_for_each(struct listing, listing, &child->engine->boot->listings, in_all)
            drop_subscription(listing, child);
        conn_close(child);
    }
}

/* ---- The parent ---- */

static void find_parent(struct timer *timer);

static void send_all_up(struct registry *registry)
{
    list_for_each(struct listing, listing, &registry->engine->boot->listings, in_all)
        for (int rank = 0; rank < listing->count; rank++)
            if (listing->ranks[rank].is_below)
                send_entry(registry->parent, &listing->ranks[rank].entry);
}

static void on_parent(struct conn *parent, void *data, size_t bytes)
{
    struct registry *registry = parent->owner;
    const struct registry_entry *entry = read_entry(data, bytes);
    struct listing *listing = entry ? listing_find(registry, entry->comm) : NULL;
    if (data && !bytes) { /* it has opened */
        send_all_up(registry);
    } else if (!entry || (listing && !add_entry(registry, listing, entry, NULL))) {
        timer_set(registry->engine, &registry->timer, retry_seconds, find_parent);
        conn_close(parent);
        registry->parent = NULL;
    }
}

static void on_master(void *owner, enum connect_result result, struct conn *conn)
{
    struct registry *registry = owner;
    if (result != CONNECT_OPEN) {
        char reason[ERROR_BYTES] = "";
        connector_describe(registry->connector, reason, sizeof reason);
        log_later(LOG_INFO, "this host reports for itself, since the master host does not admit it: %s", reason);
        timer_set(registry->engine, &registry->timer, denied_seconds, find_parent);
    } else if (conn->remote == registry->engine->self->process) {
        conn_close(conn);
    } else {
        timer_cancel(&registry->timer);
        registry->parent = conn;
        conn->owner = registry;
        conn->handler = on_parent;
        send_all_up(registry);
    }
    connector_destroy(registry->connector);
    registry->connector = NULL;
}

/* The port may still be that of the leader before this one. */
static void join_master(struct registry *registry)
{
    struct engine *engine = registry->engine;
    uint16_t port = registry->id.addresses.port;
    bool has_port = descriptor_is_open(&registry->tcp.socket) || listener_open_tcp(engine, &registry->tcp, &port);
    if (!registry->connector)
        registry->connector = connector_start(engine, &(struct connect_target){.addresses = registry->id.addresses},
                                              registry->key, CONN_REGISTRY, on_master, registry);
    if (!has_port || !registry->connector)
        timer_set(engine, &registry->timer, port_seconds, find_parent);
}

static void find_parent(struct timer *timer)
{
    struct registry *registry = container_of(timer, struct registry, timer);
    struct engine *engine = registry->engine;
    uint64_t name = hash_mix(bootstrap_id_local_name(engine, &registry->id, registry->key), engine->self->shm_domain);
    struct sockaddr_un address;
    struct conn_params params = {(void *)&address, unix_address(name, &address), registry->key, CONN_REGISTRY};
    assert(!registry->parent);
    if (descriptor_is_open(&registry->local.socket) || listener_open_local(engine, &registry->local, name)) {
        if (registry->id.addresses.port)
            join_master(registry);
    } else if (!(registry->parent = conn_connect(engine, &params, on_parent, registry))) {
        timer_set(engine, timer, port_seconds, find_parent);
    }
}

tutti_status registry_open(struct engine *engine, const struct bootstrap_id *id)
{
    tutti_status status = id->addresses.port ? conns_listen_on_network(engine) : TUTTI_OK;
    if (status != TUTTI_OK)
        return status;
    const struct key *key = bootstrap_id_key(engine, id);
    struct registry *registry = engine->boot->registry = key ? malloc(sizeof *registry) : NULL;
    if (!registry)
        return fail(TUTTI_ERR_MEMORY, "out of memory");
    *registry = (struct registry){engine, *id, key};
    conns_serve(engine, CONN_REGISTRY, on_child);
    timer_set(engine, &registry->timer, 0, find_parent);
    return TUTTI_OK;
}

const struct key *registry_key(struct engine *engine)
{
    return engine->boot->registry->key;
}
