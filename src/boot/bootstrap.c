/* A rank's way through a bootstrap: it finds its host, joins at the root, attaches to its parent and gets the table. */
#include "boot/bootstrap.h"

#include "boot/connector.h"
#include "boot/node.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_SILENT_HEARTBEATS = 3 };

static void handle_table(struct bootstrap *bootstrap, struct edge *from, struct bootstrap_entry *table, size_t bytes)
{
    struct node *node = &bootstrap->node;
    bool is_valid =
        bytes == (size_t)node->size * sizeof *table && table[node->rank].info.process == node->engine->self->process;
    for (int rank = 0; is_valid && rank < node->size; rank++)
        is_valid = peer_info_validate(&table[rank].info);
    if (!is_valid) {
        edge_fail(from, "sent an invalid message");
        return;
    }
    addresses_keep_public(&node->engine->self->addresses, &table[node->rank].info.addresses);
    listener_close(&bootstrap->election);
    node_send_down(node, MESSAGE_TABLE, node->size, table, bytes);
    bootstrap_leave(bootstrap);
    bootstrap->handler(bootstrap->owner, TUTTI_OK, table, bootstrap->link_key);
    free(bootstrap);
}

/* Each rank puts the list into words itself, since the root may not know the global ranks. */
static void handle_missing(struct bootstrap *bootstrap, struct missing *missing)
{
    missing->run_count = (uint32_t)min_size(missing->run_count, COUNT_OF(missing->runs));
    missing->remark[ERROR_BYTES - 1] = '\0';
    bootstrap->missing = *missing;
    node_send_down(&bootstrap->node, MESSAGE_MISSING, 0, missing, sizeof *missing);
}

static void send_heartbeat(struct timer *timer)
{
    struct bootstrap *bootstrap = container_of(timer, struct bootstrap, heartbeat);
    struct edge *upstream = bootstrap->parent.info.process ? &bootstrap->parent : &bootstrap->root;
    /* A rank may get children before its parent has admitted it, and they must be told too. */
    bool is_expected = upstream->conn || upstream == &bootstrap->parent;
    bootstrap->silent_heartbeats = is_expected ? bootstrap->silent_heartbeats + 1 : 0;
    if (bootstrap->silent_heartbeats > MAX_SILENT_HEARTBEATS) {
        bootstrap->missing = (struct missing){0};
        edge_describe(upstream, bootstrap->missing.remark, EMPTY_TEXT);
        text_append(bootstrap->missing.remark, ERROR_BYTES, " does not answer");
    }
    node_send_down(&bootstrap->node, MESSAGE_MISSING, 0, &bootstrap->missing, sizeof bootstrap->missing);
    timer_set(timer->engine, timer, heartbeat_seconds, send_heartbeat);
}

static void describe_missing(const struct bootstrap *bootstrap, char *text, size_t capacity)
{
    const struct missing *missing = &bootstrap->missing;
    int size = bootstrap->node.size;
    bool *is_missing = calloc((size_t)size, sizeof *is_missing);
    for (const struct run *run = missing->runs; is_missing && run < missing->runs + missing->run_count; run++)
        for (int rank = run->first; rank >= 0 && rank < run->end && rank < size; rank++)
            is_missing[rank] = true;
    if (is_missing)
        text_append_ranks(text, capacity, is_missing, size, bootstrap->global_ranks);
    text_append(text, capacity, "%s of %d never came%s", is_missing ? "" : "some", size, missing->remark);
    free(is_missing);
}

static void open_port(struct bootstrap *bootstrap, const void *seed)
{
    struct node *node = &bootstrap->node;
    node_send_down(node, MESSAGE_LISTEN, 0, seed, SEED_BYTES);
    bootstrap->link_key =
        key_of(node->engine, seed, SEED_BYTES, bootstrap->id.seed_kind == SEED_LAUNCHED ? SEED_LAUNCHED : SEED_PRIVATE);
    tutti_status status =
        bootstrap->link_key ? conns_listen_on_network(node->engine) : fail(TUTTI_ERR_MEMORY, "init: out of memory");
    node->own.info = *node->engine->self;
    if (status == TUTTI_OK)
        bootstrap_send_up(bootstrap, &(struct message){MESSAGE_PORT, node->rank, node->size, 0, node->own});
    else
        node_fail(node, status);
}

static void connect_to_root(struct bootstrap *bootstrap, uint64_t host);
static void connect_to_parent(struct bootstrap *bootstrap);

/* One side was stopped in the handshake. The other side has not read this rank's first message, so start over. */
static void reconnect(struct bootstrap *bootstrap, struct edge *upstream)
{
    edge_disconnect(upstream);
    if (upstream == &bootstrap->root)
        connect_to_root(bootstrap, bootstrap->node.own.host);
    else
        connect_to_parent(bootstrap);
}

static void on_upstream(struct conn *conn, void *data, size_t bytes)
{
    struct edge *upstream = conn->owner;
    struct bootstrap *bootstrap = container_of(upstream->node, struct bootstrap, node);
    if (!data && conn->reason == CONN_DISMISSED) {
        reconnect(bootstrap, upstream);
        return;
    }
    struct message *message = edge_read(upstream, data, bytes);
    if (!message)
        return;
    if (message->kind == MESSAGE_CLOSED && upstream == &bootstrap->root && !bootstrap->parent.info.process) {
        edge_disconnect(upstream);
        if (bootstrap->id.process)
            node_fail(&bootstrap->node,
                      fail(TUTTI_ERR_USAGE, "init: the bootstrap is over; an id makes one communicator only"));
        else
            connect_to_root(bootstrap, bootstrap->node.own.host);
        return;
    }
    size_t tail_bytes = bytes - sizeof *message;
    bootstrap->silent_heartbeats = 0;
    if (message->rank == NO_RANK && message->kind != MESSAGE_TABLE) {
        upstream->info = message->entry.info;
        upstream->rank = message->size >= 0 ? message->size : upstream->rank;
    }
    if (message->kind == MESSAGE_REDIRECT && upstream == &bootstrap->root && !bootstrap->parent.info.process &&
        message->rank >= 0) {
        bootstrap->parent.info = message->entry.info;
        bootstrap->parent.rank = message->rank;
        connect_to_parent(bootstrap);
    } else if (message->kind == MESSAGE_ATTACHED && upstream == &bootstrap->parent) {
        edge_send(&bootstrap->root, MESSAGE_ATTACHED, 0, NULL, 0);
        edge_disconnect(&bootstrap->root);
    } else if (message->kind == MESSAGE_MISSING && tail_bytes == sizeof(struct missing)) {
        handle_missing(bootstrap, (struct missing *)(message + 1));
    } else if (message->kind == MESSAGE_LISTEN && tail_bytes == SEED_BYTES) {
        open_port(bootstrap, message + 1);
    } else if (message->kind == MESSAGE_TABLE) {
        handle_table(bootstrap, upstream, (struct bootstrap_entry *)(message + 1), tail_bytes);
    } else if (message->kind != MESSAGE_ATTACHED) {
        edge_fail(upstream, "sent an invalid message");
    }
}

static void send_join(struct bootstrap *bootstrap, const struct conn *conn)
{
    struct in6_addr source = conn_own_ip(conn);
    addresses_note_join(conn->engine, &bootstrap->node.own.info.addresses, conn->local ? NULL : &source,
                        bootstrap->id.process ? NULL : &bootstrap->id.addresses);
    edge_send(&bootstrap->root, MESSAGE_JOIN, bootstrap->node.size, NULL, 0);
}

static void on_upstream_connected(void *owner, enum connect_result result, struct conn *conn)
{
    struct edge *upstream = owner;
    struct bootstrap *bootstrap = container_of(upstream->node, struct bootstrap, node);
    char reason[ERROR_BYTES] = "";
    if (result == CONNECT_DENIED && upstream == &bootstrap->root) {
        connector_describe(bootstrap->connector, reason, sizeof reason);
        node_fail(&bootstrap->node,
                  fail(TUTTI_ERR_SETTING, "init: %s does not admit this process: %s",
                       bootstrap->id.process ? "the bootstrap root" : NODE_RANK_TEXT(&bootstrap->node, 0), reason));
        return;
    }
    if (result == CONNECT_STARVED) {
        connector_describe(bootstrap->connector, reason, sizeof reason);
        node_fail_starved(&bootstrap->node, reason);
        return;
    }
    if (result != CONNECT_OPEN) {
        text_append(reason, sizeof reason,
                    result == CONNECT_GONE ? "has exited, or is behind a firewall: " : "cannot be reached: ");
        connector_describe(bootstrap->connector, reason, sizeof reason);
        edge_fail(upstream, reason);
        return;
    }
    connector_destroy(bootstrap->connector);
    bootstrap->connector = NULL;
    upstream->conn = conn;
    conn->owner = upstream;
    conn->handler = on_upstream;
    conn->message_limit += (size_t)bootstrap->node.size * sizeof(struct bootstrap_entry);
    if (upstream == &bootstrap->root)
        send_join(bootstrap, conn);
    else
        edge_send(upstream, MESSAGE_ATTACH, upstream->rank, NULL, 0);
}

static void connect_upstream(struct bootstrap *bootstrap, struct connect_target target, struct edge *upstream)
{
    if (!(bootstrap->connector = connector_start(bootstrap->node.engine, &target, bootstrap->node.key, CONN_BOOTSTRAP,
                                                 on_upstream_connected, upstream)))
        node_fail(&bootstrap->node, fail(TUTTI_ERR_MEMORY, "init: out of memory"));
}

static void connect_to_root(struct bootstrap *bootstrap, uint64_t host)
{
    const struct bootstrap_id *id = &bootstrap->id;
    bootstrap->node.own.host = host;
    connect_upstream(bootstrap,
                     (struct connect_target){id->process,
                                             bootstrap_id_local_name(bootstrap->node.engine, id, bootstrap->node.key),
                                             id->process, id->addresses, NULL},
                     &bootstrap->root);
}

static void connect_to_parent(struct bootstrap *bootstrap)
{
    const struct peer_info *info = &bootstrap->parent.info;
    connect_upstream(bootstrap, (struct connect_target){info->process, info->process, true, info->addresses, NULL},
                     &bootstrap->parent);
}

/* Ranks are on one host if they can reach the same Unix socket, whatever their host names. Each tries to bind a name
 * derived from the key. The winner is the node leader, and its process id becomes bootstrap_entry.host for all. */
static void elect_node_leader(struct timer *timer);

static void on_election(struct conn *conn, void *data, size_t bytes)
{
    struct engine *engine = conn->engine;
    (void)bytes;
    struct bootstrap *bootstrap = conn->owner;
    /* A leader of another version or user will never admit this process, so this rank acts as a host of its own. */
    bool is_decided = data || conn->reason == CONN_OTHER_VERSION || conn->reason == CONN_OTHER_USER;
    uint64_t winner = data ? conn->remote : engine->self->process;
    conn_close(conn);
    bootstrap->election_conn = NULL;
    if (is_decided)
        connect_to_root(bootstrap, winner);
    else
        timer_set(engine, &bootstrap->timer, 0.01, elect_node_leader);
}

static void elect_node_leader(struct timer *timer)
{
    struct engine *engine = timer->engine;
    struct bootstrap *bootstrap = container_of(timer, struct bootstrap, timer);
    uint64_t name = hash_mix(bootstrap->node.key->local_name, engine->self->shm_domain);
    struct sockaddr_un address;
    struct conn_params params = {
        (void *)&address, unix_address(name, &address), bootstrap->node.key, CONN_ELECTION, 0, NULL};
    if (!engine->self->shm_domain)
        connect_to_root(bootstrap, random_word());
    else if (listener_open_local(engine, &bootstrap->election, name))
        connect_to_root(bootstrap, engine->self->process);
    else if (errno != EADDRINUSE || !(bootstrap->election_conn = conn_connect(engine, &params, on_election, bootstrap)))
        node_fail(&bootstrap->node, fail(TUTTI_ERR_SYSTEM, "init: cannot open a Unix socket: %m"));
}

tutti_status bootstrap_join(struct engine *engine, struct bootstrap **result, const struct bootstrap_id *id, int rank,
                            int size, const struct rank_map *global_ranks, const struct bootstrap_entry *own,
                            bootstrap_root_namer *name_root, bootstrap_handler *handler, void *owner)
{
    tutti_status status = id->addresses.port ? conns_listen_on_network(engine) : TUTTI_OK;
    if (status == TUTTI_OK && rank == 0 && !id->process)
        status = root_open(engine, id);
    struct bootstrap *bootstrap = status == TUTTI_OK ? calloc(1, sizeof *bootstrap) : NULL;
    if (status != TUTTI_OK || (status = node_init(engine, (struct node *)bootstrap, id, rank)) != TUTTI_OK)
        return status;
    bootstrap->node.size = size;
    bootstrap->node.own = *own;
    bootstrap->node.own.info = *engine->self;
    bootstrap->id = *id;
    bootstrap->global_ranks = global_ranks;
    bootstrap->link_key = bootstrap->node.key;
    bootstrap->root = (struct edge){.node = &bootstrap->node, .rank = id->process ? NO_RANK : 0};
    bootstrap->parent.node = &bootstrap->node;
    bootstrap->name_root = name_root;
    bootstrap->handler = handler;
    bootstrap->owner = owner;
    timer_set(engine, &bootstrap->timer, 0, elect_node_leader);
    timer_set(engine, &bootstrap->heartbeat, heartbeat_seconds, send_heartbeat);
    *result = bootstrap;
    return TUTTI_OK;
}

void bootstrap_abandon(struct bootstrap *bootstrap, tutti_status status, const char *cause)
{
    bootstrap_leave_in_failure(bootstrap, status, cause);
    free(bootstrap);
}

enum bootstrap_wait bootstrap_awaits(const struct bootstrap *bootstrap)
{
    if (bootstrap->missing.run_count)
        return AWAITS_RANKS;
    return bootstrap->connector && !bootstrap->parent.info.process ? AWAITS_ROOT : AWAITS_TABLE;
}

void bootstrap_describe(const struct bootstrap *bootstrap, char *text, size_t capacity)
{
    const struct edge *upstream = bootstrap->parent.info.process ? &bootstrap->parent : &bootstrap->root;
    if (*bootstrap->node.text) {
        text_append(text, capacity, "%s", bootstrap->node.text);
    } else if (bootstrap->missing.run_count) {
        describe_missing(bootstrap, text, capacity);
    } else if (*bootstrap->missing.remark && !bootstrap->connector) {
        text_append(text, capacity, "%s", bootstrap->missing.remark);
    } else if (bootstrap->connector) {
        if (upstream->rank == NO_RANK)
            text_append(text, capacity, "the bootstrap root does not answer: ");
        else
            text_append(text, capacity, "%s %s: ", NODE_RANK_TEXT(&bootstrap->node, upstream->rank),
                        upstream == &bootstrap->root ? "never came, or cannot be reached" : "does not answer");
        connector_describe(bootstrap->connector, text, capacity);
    } else {
        text_append(text, capacity, "%s",
                    bootstrap->election_conn ? "the first rank on this host does not answer"
                                             : "the bootstrap root has not said who is missing");
    }
}
