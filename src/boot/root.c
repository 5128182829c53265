/* The serving side of a bootstrap: the root, which places the ranks and fills the table, and any node's children. */
#include "boot/node.h"

#include <sodium.h>
#include <stdlib.h>
#include <string.h>

enum { FAN_OUT = 4 };
static const double keyless_seconds = 6; /* a root with no key file stays this long to tell ranks why */

/* The parent of the rank that was number `position` to join, from FAN_OUT on. */
static int parent_at(const struct root *root, int position)
{
    return root->join_order[position / FAN_OUT - 1];
}

/* A rank in the root's process, by which errors can name the root; or NO_RANK. */
static int root_rank(const struct root *root)
{
    for (int i = 0; i < root->joined; i++)
        if (root->table[root->join_order[i]].info.process == root->node.engine->self->process)
            return root->join_order[i];
    return NO_RANK;
}

/* The root hears a rank only through its parent, so either may be the one that is stopped. */
static void describe_silent(const struct root *root, int position, char text[ERROR_BYTES])
{
    int rank = root->join_order[position];
    const char *who = NODE_RANK_TEXT_AT(&root->node, rank, &root->table[rank].info);
    if (position < FAN_OUT) {
        text_append(text, ERROR_BYTES, "all ranks came, but %s does not answer", who);
        return;
    }
    int parent = parent_at(root, position);
    text_append(text, ERROR_BYTES, "all ranks came, but %s or %s does not answer the other",
                NODE_RANK_TEXT_AT(&root->node, parent, &root->table[parent].info), who);
}

/* Once all have joined: the position of a rank that has yet to attach or, after that, to open its port. */
static int find_silent(const struct root *root)
{
    int position = 0;
    list_for_each(struct edge, child, &root->node.children, in_node) {
        if (!child->is_redirected)
            continue;
        while (root->join_order[position] != child->rank)
            position++;
        return position;
    }
    while (position < root->node.size - 1 && root->is_listening[root->join_order[position]])
        position++;
    return position;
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
    int state = root->joined + root->attached + (*conns->last_refusal != '\0');
    if (root->reported_state != state || clock_now() >= root->reported_at + heartbeat_seconds) {
        struct missing missing = {0};
        for (int rank = 0; rank < size && missing.run_count < COUNT_OF(missing.runs); rank++) {
            int first = rank;
            while (rank < size && !root->table[rank].info.process)
                rank++;
            if (rank > first)
                missing.runs[missing.run_count++] = (struct run){first, rank};
        }
        if (!missing.run_count)
            describe_silent(root, find_silent(root), missing.remark);
        else if (*conns->last_refusal)
            text_append(missing.remark, ERROR_BYTES, "; the bootstrap root was contacted from %s", conns->last_refusal);
        node_send_down(&root->node, MESSAGE_MISSING, root_rank(root), &missing, sizeof missing);
        root->reported_state = state;
        root->reported_at = clock_now();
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
    node_send_down(&root->node, MESSAGE_TABLE, size, root->table, (size_t)size * sizeof *root->table);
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
    node_send_down(&root->node, MESSAGE_LISTEN, root_rank(root), seed, sizeof seed);
}

static void handle_port(struct root *root, struct edge *from, const struct message *message)
{
    if (root->attached < root->node.size || message->rank < 0 || message->rank >= root->node.size ||
        message->entry.info.process != root->table[message->rank].info.process) {
        edge_fail(from, "sent an invalid message");
        return;
    }
    root->table[message->rank].info = message->entry.info;
    root->is_listening[message->rank] = true;
    tutti_status status = check_reachable(root, message->rank);
    if (status != TUTTI_OK)
        node_fail(&root->node, status);
    else if (++root->listening == root->node.size)
        send_table(root);
}

static void on_child(struct conn *conn, void *data, size_t bytes)
{
    struct edge *child = conn->owner;
    struct node *node = child->node;
    const struct message *message = edge_read(child, data, bytes);
    if (!message)
        return;
    if (message->kind == MESSAGE_ATTACHED && child->is_redirected) {
        edge_drop_child(child);
        count_attached(container_of(node, struct root, node));
    } else if (message->kind == MESSAGE_PORT && node->rank == NO_RANK) {
        handle_port(container_of(node, struct root, node), child, message);
    } else if (message->kind == MESSAGE_PORT) {
        bootstrap_send_up(container_of(node, struct bootstrap, node), message);
    } else {
        edge_fail(child, "sent an invalid message");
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
        root->is_listening = calloc((size_t)join->size, sizeof *root->is_listening);
        timer_set(root->node.engine, &root->timer, report_seconds, report_missing);
    }
    if (!root->table || !root->join_order || !root->is_listening)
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
    if (!is_awaited && root_has_known_address(root)) {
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
        edge_send(child, MESSAGE_ATTACHED, root_rank(root), NULL, 0);
        count_attached(root);
        return;
    }
    int parent = parent_at(root, position);
    struct message redirect = {MESSAGE_REDIRECT, parent, 0, 0, root->table[parent]};
    child->is_redirected = true;
    root->node.engine->boot->conns.redirected++;
    conn_send(conn, &redirect, sizeof redirect, NULL, 0, -1);
}

void nodes_on_first_message(struct conn *conn, void *data, size_t bytes)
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
        struct root *root = root_find(conn->engine, conn->key);
        addresses_note_seen(&message->entry.info.addresses, &conn->ip);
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
            edge_send(child, MESSAGE_ATTACHED, 0, NULL, 0);
        return;
    }
    conn_close(conn);
}

tutti_status root_open(struct engine *engine, const struct bootstrap_id *id)
{
    struct root *root = root_find(engine, bootstrap_id_key(engine, id));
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

tutti_status bootstrap_create(struct engine *engine, struct bootstrap_id *id, enum seed_kind kind, bool is_local)
{
    tutti_status status = is_local ? TUTTI_OK : conns_listen_on_network(engine);
    *id = bootstrap_id_new(engine, is_local ? &(struct addresses){0} : &engine->self->addresses, kind);
    return status == TUTTI_OK ? root_open(engine, id) : status;
}

void bootstrap_discard(struct engine *engine, const struct bootstrap_id *id)
{
    struct root *root = root_find(engine, bootstrap_id_key(engine, id));
    if (root)
        root_destroy(root);
}
