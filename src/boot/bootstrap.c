/* Each rank connects to the root and sends its entry. The root keeps the first FAN_OUT ranks as its children, and
 * redirects each later rank to an earlier one. So the ranks form a tree in the order of joining, and no process keeps
 * more than a few connections. Once all ranks are attached, the table of entries goes down the tree. A failure goes
 * both up and down, and a rank that dies is noticed at once by its parent and children.
 *
 * Ranks that all joined through the root's Unix socket may still be barred from sharing memory by their settings. One
 * more round then precedes the table: the root sends down a random seed for the links' key, and each rank opens its TCP
 * port and sends up its new peer info. So a job on one host opens ports only if it must, and needs no key file. */
#include "boot/bootstrap.h"

#include "boot/boot.h"
#include "boot/connector.h"
#include "boot/handover.h"

#include <errno.h>
#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { FAN_OUT = 4, NO_RANK = -1 };
static const double report_seconds = 0.2;
static const double keyless_seconds = 6; /* a root with no key file stays this long to tell ranks why */
static const double linger_seconds = 60; /* a failed root gives ranks that join late its error for this long */

/* After a loss, ranks in the root's process delay their error this long. The program may exit on that error, and ranks
 * that join late would then not learn the cause. */
static const double grace_seconds = 0.5, grace_tick = 0.005;

enum message_kind {
    MESSAGE_JOIN,     /* rank to root */
    MESSAGE_REDIRECT, /* root to rank: attach to the parent that `rank` and `entry` describe */
    MESSAGE_ATTACH,   /* rank to parent; `size` is the parent's rank */
    MESSAGE_ATTACHED, /* parent to rank, which passes it on to the root unless the root is the parent */
    MESSAGE_MISSING,  /* down the tree: a struct missing */
    MESSAGE_TABLE,    /* down the tree: the table follows */
    MESSAGE_FAIL,     /* up and down the tree: `size` is the status, and the cause follows */
    MESSAGE_CLOSED,   /* root to a joining rank: no bootstrap with this key is open */
    MESSAGE_LISTEN,   /* down the tree: open your TCP port; the seed of the links' key follows */
    MESSAGE_PORT,     /* up the tree: `entry` is the entry of `rank`, now with its port */
};

/* `rank` and `entry` are the sender's, unless the kind says otherwise. In a message from the root, `size` may be its
 * root_rank() instead. */
struct message {
    int32_t kind, rank, size, unused;
    struct bootstrap_entry entry;
};

/* The first ranks that have not joined: more than a text has room for. */
struct missing {
    uint32_t run_count;
    struct run {
        int32_t first, end;
    } runs[128];
    char remark[ERROR_BYTES];
};

struct edge {
    struct list in_node;
    struct node *node;
    struct conn *conn;
    int rank; /* at the other end; NO_RANK for a root whose rank is not known */
    struct peer_info info;
    bool is_redirected; /* a child of the root only until it has attached to its parent */
};

/* A node of the tree: the root, or one rank. `text` is the cause of its failure. */
struct node {
    struct engine *engine;
    struct list in_all, children;
    const struct key *key;
    int rank, size;
    struct bootstrap_entry own;
    char text[ERROR_BYTES];
};

struct root {
    struct node node;
    struct listener tcp, local; /* open only for a bootstrap at a known address */
    struct timer timer;
    struct bootstrap_entry *table;
    int *join_order; /* ranks */
    int joined, attached, reported_state, listening;
    bool is_local;            /* its id has no TCP port */
    bool has_tcp_rank;        /* some rank has joined over TCP */
    unsigned refusals_before; /* conns.key_file_refusals when the root opened */
    int ticks_without_key;
    int portless; /* a rank that has no TCP port, plus 1; or 0 */
    int remote;   /* a rank on another host than the first to join, plus 1; or 0 */
    tutti_status status;
};

struct bootstrap {
    struct node node;
    struct bootstrap_id id;
    const struct key *link_key;
    struct listener election;
    struct timer timer;
    struct conn *election_conn;
    struct connector *connector;
    struct edge root, parent;
    double grace_until;
    const struct rank_map *global_ranks;
    struct missing *missing; /* or NULL */
    bootstrap_root_namer *name_root;
    bootstrap_handler *handler;
    void *owner;
};

static struct root *find_root(struct engine *engine, const struct key *key)
{
    list_for_each(struct node, node, &engine->boot->nodes, in_all)
        if (node->rank == NO_RANK && node->key == key)
            return container_of(node, struct root, node);
    return NULL;
}

/* A root has no communicator, so it borrows the global ranks of a rank in its process, if there is one. */
static int global_rank_of(const struct node *node, int rank)
{
    const struct node *member = node;
    list_for_each(struct node, other, &node->engine->boot->nodes, in_all)
        if (member->rank == NO_RANK && other->key == node->key)
            member = other;
    return member->rank == NO_RANK ? NO_GLOBAL_RANK
                                   : rank_map_get(container_of(member, struct bootstrap, node)->global_ranks, rank);
}

#define NODE_RANK_TEXT(node, rank) RANK_TEXT(rank, global_rank_of(node, rank))
#define NODE_RANK_TEXT_AT(node, rank, info) RANK_TEXT_AT(rank, global_rank_of(node, rank), info)

static bool has_known_address(const struct root *root)
{
    return descriptor_is_open(&root->local.socket);
}

static void send_message(const struct edge *to, enum message_kind kind, int size, const void *tail, size_t tail_bytes)
{
    struct message message = {kind, to->node->rank, size, 0, to->node->own};
    if (to->conn)
        conn_send(to->conn, &message, sizeof message, tail, tail_bytes, -1);
}

static void send_down(struct node *node, enum message_kind kind, int size, const void *tail, size_t tail_bytes)
{
    list_for_each(struct edge, child, &node->children, in_node)
        if (!child->is_redirected || kind == MESSAGE_FAIL)
            send_message(child, kind, size, tail, tail_bytes);
}

static void disconnect(struct edge *edge)
{
    conn_close(edge->conn);
    edge->conn = NULL;
}

static void drop_child(struct edge *child)
{
    child->node->engine->boot->conns.redirected -= child->is_redirected;
    disconnect(child);
    list_remove(&child->in_node);
    free(child);
}

static void drop_children(struct node *node)
{
    list_for_each(struct edge, child, &node->children, in_node)
        drop_child(child);
}

static void root_destroy(struct root *root)
{
    drop_children(&root->node);
    list_remove(&root->node.in_all);
    listener_close(&root->tcp);
    listener_close(&root->local);
    timer_cancel(&root->timer);
    free(root->table);
    free(root->join_order);
    free(root);
}

static void root_expire(struct timer *timer)
{
    root_destroy(container_of(timer, struct root, timer));
}

static void bootstrap_leave(struct bootstrap *bootstrap)
{
    drop_children(&bootstrap->node);
    list_remove(&bootstrap->node.in_all);
    listener_close(&bootstrap->election);
    timer_cancel(&bootstrap->timer);
    conn_close(bootstrap->election_conn);
    bootstrap->election_conn = NULL;
    connector_destroy(bootstrap->connector);
    bootstrap->connector = NULL;
    disconnect(&bootstrap->root);
    disconnect(&bootstrap->parent);
    free(bootstrap->missing);
    bootstrap->missing = NULL;
}

static void leave_in_failure(struct bootstrap *bootstrap, tutti_status status, const char *cause)
{
    struct boot *boot = bootstrap->node.engine->boot;
    boot->last_failure = (struct bootstrap_failure){bootstrap->node.own.address[0]};
    snprintf(boot->last_failure.cause, sizeof boot->last_failure.cause, "%s", cause);
    boot->last_failure_until = clock_now() + linger_seconds;
    send_down(&bootstrap->node, MESSAGE_FAIL, status, cause, strlen(cause));
    send_message(&bootstrap->root, MESSAGE_FAIL, status, cause, strlen(cause));
    send_message(&bootstrap->parent, MESSAGE_FAIL, status, cause, strlen(cause));
    bootstrap_leave(bootstrap);
}

void bootstrap_abandon(struct bootstrap *bootstrap, tutti_status status, const char *cause)
{
    leave_in_failure(bootstrap, status, cause);
    free(bootstrap);
}

static void end_in_failure(struct bootstrap *bootstrap, tutti_status status)
{
    bootstrap->handler(bootstrap->owner, fail(status, "%s", bootstrap->node.text), NULL, NULL);
    free(bootstrap);
}

static void await_late_joins(struct timer *timer)
{
    struct bootstrap *bootstrap = container_of(timer, struct bootstrap, timer);
    const struct root *root = find_root(timer->engine, bootstrap->node.key);
    if (root && root->joined < root->node.size && clock_now() < bootstrap->grace_until)
        timer_set(timer->engine, timer, grace_tick, await_late_joins);
    else
        end_in_failure(bootstrap, TUTTI_ERR_LOST);
}

/* Fails the root or a rank, with the last error as the cause. */
static void node_fail(struct node *node, tutti_status status)
{
    const char *cause = node->text;
    snprintf(node->text, sizeof node->text, "%s", tutti_last_error());
    if (node->rank != NO_RANK) {
        struct bootstrap *bootstrap = container_of(node, struct bootstrap, node);
        leave_in_failure(bootstrap, status, cause);
        bootstrap->grace_until = clock_now() + grace_seconds;
        if (status == TUTTI_ERR_LOST)
            await_late_joins(&bootstrap->timer);
        else
            end_in_failure(bootstrap, status);
        return;
    }
    struct root *root = container_of(node, struct root, node);
    send_down(node, MESSAGE_FAIL, status, cause, strlen(cause));
    drop_children(node);
    root->status = status;
    if (!has_known_address(root))
        timer_set(node->engine, &root->timer, linger_seconds, root_expire);
    else if (status == TUTTI_ERR_LOST && root->joined < node->size)
        timer_set(node->engine, &root->timer, grace_seconds, root_expire);
    else
        root_destroy(root); /* frees the address for the next bootstrap */
}

/* If this process was stopped meanwhile, the root's better cause may have arrived and still be unread. */
static void fail_for_parent(struct timer *timer)
{
    struct bootstrap *bootstrap = container_of(timer, struct bootstrap, timer);
    if (bootstrap->root.conn && conn_has_input(bootstrap->root.conn))
        timer_set(timer->engine, timer, report_seconds, fail_for_parent);
    else
        node_fail(&bootstrap->node, fail(TUTTI_ERR_LOST, "%s", bootstrap->node.text));
}

static void fail_edge(struct edge *edge, const char *reason)
{
    struct bootstrap *bootstrap = container_of(edge->node, struct bootstrap, node); /* only if the node is a rank */
    char who[ERROR_BYTES] = "the bootstrap root", earlier[ERROR_BYTES] = "";
    bool is_named =
        edge->rank == NO_RANK && bootstrap->name_root(bootstrap->owner, bootstrap->id.process, who, earlier);
    if (edge->rank != NO_RANK)
        snprintf(who, sizeof who, "%s",
                 edge->info.process ? NODE_RANK_TEXT_AT(edge->node, edge->rank, &edge->info)
                                    : NODE_RANK_TEXT(edge->node, edge->rank));
    else if (!is_named && edge->info.process)
        text_append(who, sizeof who, " (host %s, pid %d)", edge->info.host, edge->info.pid);
    else if (!is_named)
        snprintf(earlier, sizeof earlier, "; if init had failed before this rank came, the others' errors say why");
    fail(TUTTI_ERR_LOST, "init: %s %s%s", who, reason, earlier);

    /* The parent may have failed because of another rank. If the root is connected, wait for it to send the cause. */
    if (edge->node->rank != NO_RANK && edge == &bootstrap->parent && bootstrap->root.conn) {
        disconnect(edge);
        snprintf(bootstrap->node.text, sizeof bootstrap->node.text, "%s", tutti_last_error());
        timer_set(bootstrap->node.engine, &bootstrap->timer, 2 * report_seconds, fail_for_parent);
    } else {
        node_fail(edge->node, TUTTI_ERR_LOST);
    }
}

static void fail_starved(struct node *node, const char *reason)
{
    const struct peer_info *self = node->engine->self;
    const char *who = node->rank == NO_RANK ? TEXT("the bootstrap root (host %s, pid %d)", self->host, self->pid)
                                            : NODE_RANK_TEXT_AT(node, node->rank, self);
    node_fail(node, fail(TUTTI_ERR_SYSTEM, "init: %s has hit a limit of its own: %s", who, reason));
}

/* Returns the message if the caller must handle it. Otherwise the node has failed, and may have been freed. */
static struct message *read_message(struct edge *from, void *data, size_t bytes)
{
    struct message *message = data;
    if (!data && from->conn->reason == CONN_STARVED)
        fail_starved(from->node, strerror(from->conn->error));
    else if (!data)
        fail_edge(from, from->conn->reason == CONN_UNREACHABLE ? "went silent" : "exited");
    else if (bytes < sizeof *message || !peer_info_validate(&message->entry.info) ||
             (message->kind == MESSAGE_FAIL && !is_error(message->size)))
        fail_edge(from, "sent an invalid message");
    else if (message->kind != MESSAGE_FAIL)
        return message;
    else
        node_fail(from->node,
                  fail((tutti_status)message->size, "%.*s", (int)(bytes - sizeof *message), (char *)(message + 1)));
    return NULL;
}

/* ---- The root ---- */

/* A rank in the root's process, by which errors can name the root; or NO_RANK. */
static int root_rank(const struct root *root)
{
    for (int i = 0; i < root->joined; i++)
        if (root->table[root->join_order[i]].info.process == root->node.engine->self->process)
            return root->join_order[i];
    return NO_RANK;
}

static void report_missing(struct timer *timer)
{
    struct root *root = container_of(timer, struct root, timer);
    const struct conns *conns = &timer->engine->boot->conns;
    int size = root->node.size;
    if (conns->key_file_refusals != root->refusals_before &&
        ++root->ticks_without_key * report_seconds > keyless_seconds) {
        node_fail(&root->node,
                  fail(TUTTI_ERR_SETTING, "init: the bootstrap root was contacted from %s", conns->last_refusal));
        return;
    }
    int state = root->attached + (*conns->last_refusal != '\0');
    if (root->reported_state != state && root->joined < size) {
        struct missing missing = {0};
        for (int rank = 0; rank < size && missing.run_count < COUNT_OF(missing.runs); rank++) {
            int first = rank;
            while (rank < size && !root->table[rank].info.process)
                rank++;
            if (rank > first)
                missing.runs[missing.run_count++] = (struct run){first, rank};
        }
        if (*conns->last_refusal)
            text_append(missing.remark, ERROR_BYTES, "; the bootstrap root was contacted from %s", conns->last_refusal);
        send_down(&root->node, MESSAGE_MISSING, root_rank(root), &missing, sizeof missing);
        root->reported_state = state;
    }
    timer_set(timer->engine, timer, report_seconds, report_missing);
}

/* Fails if ranks span hosts and one has no TCP port. Its peers would otherwise report that rank as dead. */
static tutti_status check_reachable(struct root *root, int rank)
{
    const struct bootstrap_entry *table = root->table;
    int first = root->join_order[0];
    root->portless = table[rank].info.addresses.port ? root->portless : rank + 1;
    if (!root->portless || !root->remote)
        return TUTTI_OK;
    int portless = root->portless - 1, other = table[portless].host == table[first].host ? root->remote - 1 : first;
    return fail(TUTTI_ERR_SETTING, "init: %s has no tcp in TUTTI_TRANSPORTS, but cannot share memory with %s (host %s)",
                NODE_RANK_TEXT_AT(&root->node, portless, &table[portless].info), NODE_RANK_TEXT(&root->node, other),
                table[other].info.host);
}

static void send_table(struct root *root)
{
    int size = root->node.size;
    listener_close(&root->tcp); /* before the table, or a quick rank's next bootstrap could connect here */
    listener_close(&root->local);
    send_down(&root->node, MESSAGE_TABLE, size, root->table, (size_t)size * sizeof *root->table);
    root_destroy(root);
}

static void count_attached(struct root *root)
{
    if (++root->attached < root->node.size)
        return;
    if (root->has_tcp_rank || !root->remote) {
        send_table(root);
        return;
    }
    unsigned char seed[SEED_BYTES];
    randombytes_buf(seed, sizeof seed);
    send_down(&root->node, MESSAGE_LISTEN, root_rank(root), seed, sizeof seed);
}

static void handle_port(struct root *root, struct edge *from, const struct message *message)
{
    if (root->attached < root->node.size || message->rank < 0 || message->rank >= root->node.size ||
        message->entry.info.process != root->table[message->rank].info.process) {
        fail_edge(from, "sent an invalid message");
        return;
    }
    root->table[message->rank].info = message->entry.info;
    tutti_status status = check_reachable(root, message->rank);
    if (status != TUTTI_OK)
        node_fail(&root->node, status);
    else if (++root->listening == root->node.size)
        send_table(root);
}

static void send_up(struct bootstrap *bootstrap, const struct message *message)
{
    struct conn *conn = bootstrap->parent.info.process ? bootstrap->parent.conn : bootstrap->root.conn;
    if (conn)
        conn_send(conn, message, sizeof *message, NULL, 0, -1);
}

static void on_child(struct conn *conn, void *data, size_t bytes)
{
    struct edge *child = conn->owner;
    struct node *node = child->node;
    const struct message *message = read_message(child, data, bytes);
    if (!message)
        return;
    if (message->kind == MESSAGE_ATTACHED && child->is_redirected) {
        drop_child(child);
        count_attached(container_of(node, struct root, node));
    } else if (message->kind == MESSAGE_PORT && node->rank == NO_RANK) {
        handle_port(container_of(node, struct root, node), child, message);
    } else if (message->kind == MESSAGE_PORT) {
        send_up(container_of(node, struct bootstrap, node), message);
    } else {
        fail_edge(child, "sent an invalid message");
    }
}

static struct edge *add_child(struct node *node, struct conn *conn, const struct message *message)
{
    struct edge *child = malloc(sizeof *child);
    if (!child) {
        conn_close(conn);
        node_fail(node, fail(TUTTI_ERR_MEMORY, "init: out of memory"));
        return NULL;
    }
    *child = (struct edge){.node = node, .conn = conn, .rank = message->rank, .info = message->entry.info};
    list_append(&node->children, &child->in_node);
    conn->owner = child;
    conn->handler = on_child;
    return child;
}

static tutti_status add_to_table(struct root *root, const struct message *join)
{
    if (!root->joined) {
        root->node.size = join->size;
        root->table = calloc((size_t)join->size, sizeof *root->table);
        root->join_order = calloc((size_t)join->size, sizeof *root->join_order);
        timer_set(root->node.engine, &root->timer, report_seconds, report_missing);
    }
    if (!root->table || !root->join_order)
        return fail(TUTTI_ERR_MEMORY, "init: the root is out of memory");
    const struct peer_info *info = &join->entry.info;
    if (join->size != root->node.size)
        return fail(TUTTI_ERR_MISMATCH, "init: %s gave the size %d, but %s gave %d",
                    NODE_RANK_TEXT_AT(&root->node, join->rank, info), join->size,
                    NODE_RANK_TEXT(&root->node, root->join_order[0]), root->node.size);
    const struct peer_info *duplicate = &root->table[join->rank].info;
    if (duplicate->process)
        return fail(TUTTI_ERR_MISMATCH, "init: two processes gave the %s (host %s, pid %d, and host %s, pid %d)",
                    NODE_RANK_TEXT(&root->node, join->rank), duplicate->host, duplicate->pid, info->host, info->pid);
    root->join_order[root->joined++] = join->rank;
    root->table[join->rank] = join->entry;
    root->remote = join->entry.host == root->table[root->join_order[0]].host ? root->remote : join->rank + 1;
    return root->is_local ? TUTTI_OK : check_reachable(root, join->rank);
}

static void reject(struct conn *conn, enum message_kind kind, tutti_status status, const char *cause)
{
    struct message refusal = {kind, NO_RANK, status, 0, {.info = *conn->engine->self}};
    conn_send(conn, &refusal, sizeof refusal, cause, strlen(cause), -1);
    conn_close(conn);
}

/* A rank joins a failed root, and gets the cause. At a known address, a rank that joins a second time is starting the
 * next bootstrap, so the failed root closes to make way. */
static void handle_late_join(struct root *root, struct conn *conn, const struct message *message)
{
    bool is_awaited = root->joined && message->size == root->node.size && !root->table[message->rank].info.process;
    if (is_awaited) {
        root->table[message->rank] = message->entry;
        root->joined++;
    }
    if (!is_awaited && has_known_address(root)) {
        root_destroy(root);
        reject(conn, MESSAGE_CLOSED, TUTTI_OK, "");
    } else {
        reject(conn, MESSAGE_FAIL, root->status, root->node.text);
    }
}

static void handle_join(struct root *root, struct conn *conn, const struct message *message)
{
    struct edge *child = add_child(&root->node, conn, message);
    if (!child)
        return;
    tutti_status status = add_to_table(root, message);
    if (status != TUTTI_OK) {
        node_fail(&root->node, status);
        return;
    }
    int position = root->joined - 1;
    root->has_tcp_rank |= !conn->local;
    if (position < FAN_OUT) {
        send_message(child, MESSAGE_ATTACHED, root_rank(root), NULL, 0);
        count_attached(root);
        return;
    }
    int parent = root->join_order[position / FAN_OUT - 1];
    struct message redirect = {MESSAGE_REDIRECT, parent, 0, 0, root->table[parent]};
    child->is_redirected = true;
    root->node.engine->boot->conns.redirected++;
    conn_send(conn, &redirect, sizeof redirect, NULL, 0, -1);
}

/* Handles the first message on an incoming conn, which is MESSAGE_JOIN or MESSAGE_ATTACH. */
static void on_first_message(struct conn *conn, void *data, size_t bytes)
{
    struct message *message = data;
    if (bytes != sizeof *message || !peer_info_validate(&message->entry.info) || message->rank < 0 ||
        message->size > TUTTI_MAX_RANKS ||
        !(message->kind == MESSAGE_JOIN ? message->rank < message->size
                                        : message->kind == MESSAGE_ATTACH && message->size >= 0)) {
        conn_close(conn);
        return;
    }
    if (message->kind == MESSAGE_JOIN) {
        struct root *root = find_root(conn->engine, conn->key);
        if (root)
            (root->status ? handle_late_join : handle_join)(root, conn, message);
        else
            reject(conn, MESSAGE_CLOSED, TUTTI_OK, "");
        return;
    }
    list_for_each(struct node, node, &conn->engine->boot->nodes, in_all) {
        if (node->key != conn->key || node->rank != message->size)
            continue;
        struct edge *child = add_child(node, conn, message);
        if (child)
            send_message(child, MESSAGE_ATTACHED, 0, NULL, 0);
        return;
    }
    conn_close(conn);
}

static tutti_status node_init(struct engine *engine, struct node *node, const struct bootstrap_id *id, int rank)
{
    if (!node || !(node->key = bootstrap_id_key(engine, id))) {
        free(node);
        return fail(TUTTI_ERR_MEMORY, "init: out of memory");
    }
    node->engine = engine;
    node->rank = rank;
    node->own.info = *engine->self;
    list_init(&node->children);
    list_append(&engine->boot->nodes, &node->in_all);
    return TUTTI_OK;
}

static tutti_status root_open(struct engine *engine, const struct bootstrap_id *id)
{
    struct root *root = find_root(engine, bootstrap_id_key(engine, id));
    if (root && root->status)
        root_destroy(root);
    root = calloc(1, sizeof *root);
    tutti_status status = node_init(engine, (struct node *)root, id, NO_RANK);
    uint16_t port = id->addresses.port;
    if (status != TUTTI_OK)
        return status;
    root->is_local = !port;
    root->refusals_before = engine->boot->conns.key_file_refusals;
    if (id->process)
        return TUTTI_OK;
    /* The Unix socket opens first, so that no rank of this host joins over TCP in between. */
    if (!listener_open_local(engine, &root->local, bootstrap_id_local_name(engine, id, root->node.key)))
        fail(TUTTI_ERR_SYSTEM,
             "init: rank 0 cannot open the bootstrap's Unix socket, which another job on the same port "
             "may have (TUTTI_MASTER_PORT chooses another): %m");
    else if (port && !listener_open_tcp(engine, &root->tcp, &port))
        fail(TUTTI_ERR_SYSTEM, "init: rank 0 cannot listen on port %d (TUTTI_MASTER_PORT chooses another): %m", port);
    else
        return TUTTI_OK;
    root_destroy(root);
    return TUTTI_ERR_SYSTEM;
}

/* ---- A rank ---- */

static void handle_table(struct bootstrap *bootstrap, struct edge *from, struct bootstrap_entry *table, size_t bytes)
{
    struct node *node = &bootstrap->node;
    bool is_valid =
        bytes == (size_t)node->size * sizeof *table && table[node->rank].info.process == node->engine->self->process;
    for (int rank = 0; is_valid && rank < node->size; rank++)
        is_valid = peer_info_validate(&table[rank].info);
    if (!is_valid) {
        fail_edge(from, "sent an invalid message");
        return;
    }
    listener_close(&bootstrap->election);
    send_down(node, MESSAGE_TABLE, node->size, table, bytes);
    bootstrap_leave(bootstrap);
    bootstrap->handler(bootstrap->owner, TUTTI_OK, table, bootstrap->link_key);
    free(bootstrap);
}

/* Each rank puts the list into words itself, since the root may not know the global ranks. */
static void handle_missing(struct bootstrap *bootstrap, struct missing *missing)
{
    missing->run_count = (uint32_t)min_size(missing->run_count, COUNT_OF(missing->runs));
    missing->remark[ERROR_BYTES - 1] = '\0';
    if (bootstrap->missing || (bootstrap->missing = malloc(sizeof *missing)))
        *bootstrap->missing = *missing;
    send_down(&bootstrap->node, MESSAGE_MISSING, 0, missing, sizeof *missing);
}

static void describe_missing(const struct bootstrap *bootstrap, char *text, size_t capacity)
{
    const struct missing *missing = bootstrap->missing;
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
    send_down(node, MESSAGE_LISTEN, 0, seed, SEED_BYTES);
    bootstrap->link_key =
        key_of(node->engine, seed, SEED_BYTES, bootstrap->id.seed_kind == SEED_LAUNCHED ? SEED_LAUNCHED : SEED_PRIVATE);
    tutti_status status =
        bootstrap->link_key ? conns_listen_on_network(node->engine) : fail(TUTTI_ERR_MEMORY, "init: out of memory");
    node->own.info = *node->engine->self;
    if (status == TUTTI_OK)
        send_up(bootstrap, &(struct message){MESSAGE_PORT, node->rank, node->size, 0, node->own});
    else
        node_fail(node, status);
}

static void connect_to_root(struct bootstrap *bootstrap, uint64_t host);
static void connect_to_parent(struct bootstrap *bootstrap);

/* One side was stopped in the handshake. The other side has not read this rank's first message, so start over. */
static void reconnect(struct bootstrap *bootstrap, struct edge *upstream)
{
    disconnect(upstream);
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
    struct message *message = read_message(upstream, data, bytes);
    if (!message)
        return;
    if (message->kind == MESSAGE_CLOSED && upstream == &bootstrap->root && !bootstrap->parent.info.process) {
        disconnect(upstream);
        if (bootstrap->id.process)
            node_fail(&bootstrap->node,
                      fail(TUTTI_ERR_USAGE, "init: the bootstrap is over; an id makes one communicator only"));
        else
            connect_to_root(bootstrap, bootstrap->node.own.host);
        return;
    }
    size_t tail_bytes = bytes - sizeof *message;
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
        send_message(&bootstrap->root, MESSAGE_ATTACHED, 0, NULL, 0);
        disconnect(&bootstrap->root);
    } else if (message->kind == MESSAGE_MISSING && tail_bytes == sizeof(struct missing)) {
        handle_missing(bootstrap, (struct missing *)(message + 1));
    } else if (message->kind == MESSAGE_LISTEN && tail_bytes == SEED_BYTES) {
        open_port(bootstrap, message + 1);
    } else if (message->kind == MESSAGE_TABLE) {
        handle_table(bootstrap, upstream, (struct bootstrap_entry *)(message + 1), tail_bytes);
    } else if (message->kind != MESSAGE_ATTACHED) {
        fail_edge(upstream, "sent an invalid message");
    }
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
        fail_starved(&bootstrap->node, reason);
        return;
    }
    if (result != CONNECT_OPEN) {
        text_append(reason, sizeof reason,
                    result == CONNECT_GONE ? "has exited, or is behind a firewall: " : "cannot be reached: ");
        connector_describe(bootstrap->connector, reason, sizeof reason);
        fail_edge(upstream, reason);
        return;
    }
    connector_destroy(bootstrap->connector);
    bootstrap->connector = NULL;
    upstream->conn = conn;
    conn->owner = upstream;
    conn->handler = on_upstream;
    conn->message_limit += (size_t)bootstrap->node.size * sizeof(struct bootstrap_entry);
    if (upstream == &bootstrap->root)
        send_message(upstream, MESSAGE_JOIN, bootstrap->node.size, NULL, 0);
    else
        send_message(upstream, MESSAGE_ATTACH, upstream->rank, NULL, 0);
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
    *result = bootstrap;
    return TUTTI_OK;
}

void bootstrap_describe(const struct bootstrap *bootstrap, char *text, size_t capacity)
{
    const struct edge *upstream = bootstrap->parent.info.process ? &bootstrap->parent : &bootstrap->root;
    if (*bootstrap->node.text) {
        text_append(text, capacity, "%s", bootstrap->node.text);
    } else if (bootstrap->missing) {
        describe_missing(bootstrap, text, capacity);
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

/* ---- The process's bootstraps ---- */

tutti_status bootstrap_create(struct engine *engine, struct bootstrap_id *id, enum seed_kind kind, bool is_local)
{
    tutti_status status = is_local ? TUTTI_OK : conns_listen_on_network(engine);
    *id = bootstrap_id_new(engine, is_local ? &(struct addresses){0} : &engine->self->addresses, kind);
    return status == TUTTI_OK ? root_open(engine, id) : status;
}

void bootstrap_discard(struct engine *engine, const struct bootstrap_id *id)
{
    struct root *root = find_root(engine, bootstrap_id_key(engine, id));
    if (root)
        root_destroy(root);
}

tutti_status boot_open(struct engine *engine)
{
    struct boot *boot = engine->boot = calloc(1, sizeof *boot);
    if (!boot)
        return fail(TUTTI_ERR_MEMORY, "out of memory");
    engine->self = &boot->self;
    LISTS_INIT(&boot->nodes, &boot->handovers, &boot->conns.all);
    conns_serve(engine, CONN_HANDOVER, handover_receive);
    conns_serve(engine, CONN_BOOTSTRAP, on_first_message);
    return peer_info_init(engine);
}

bool bootstraps_are_open(struct engine *engine)
{
    list_for_each(struct node, node, &engine->boot->nodes, in_all)
        if (node->rank == NO_RANK && container_of(node, struct root, node)->status == TUTTI_OK)
            return true;
    return false;
}

bool bootstraps_are_joined(struct engine *engine)
{
    list_for_each(struct node, node, &engine->boot->nodes, in_all)
        if (node->rank != NO_RANK)
            return true;
    return false;
}

struct bootstrap_failure bootstraps_last_failure(struct engine *engine)
{
    return clock_now() < engine->boot->last_failure_until ? engine->boot->last_failure : (struct bootstrap_failure){0};
}

void boot_close(struct engine *engine)
{
    list_for_each(struct node, node, &engine->boot->nodes, in_all) /* only failed roots are left */
        root_destroy(container_of(node, struct root, node));
    conns_close(engine);
    keys_close(engine);
    free(engine->boot->interfaces.entries);
    free(engine->boot);
}
