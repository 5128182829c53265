/* What the root and the ranks of a bootstrap have in common: their edges, and how they fail. */
#include "boot/node.h"

#include "boot/connector.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const double linger_seconds = 60; /* a failed root gives ranks that join late its error for this long */

/* After a loss, ranks in the root's process delay their error this long. The program may exit on that error, and ranks
 * that join late would then not learn the cause. */
static const double grace_seconds = 0.5, grace_tick = 0.005;

struct root *root_find(struct engine *engine, const struct key *key)
{
    list_for_each(struct node, node, &engine->boot->nodes, in_all)
        if (node->rank == NO_RANK && node->key == key)
            return container_of(node, struct root, node);
    return NULL;
}

/* A root has no communicator, so it borrows the global ranks of a rank in its process, if there is one. */
int node_global_rank(const struct node *node, int rank)
{
    const struct node *member = node;
    list_for_each(struct node, other, &node->engine->boot->nodes, in_all)
        if (member->rank == NO_RANK && other->key == node->key)
            member = other;
    return member->rank == NO_RANK ? NO_GLOBAL_RANK
                                   : rank_map_get(container_of(member, struct bootstrap, node)->global_ranks, rank);
}

bool root_has_known_address(const struct root *root)
{
    return descriptor_is_open(&root->local.socket);
}

void edge_send(const struct edge *to, enum message_kind kind, int size, const void *tail, size_t tail_bytes)
{
    struct message message = {kind, to->node->rank, size, 0, to->node->own};
    if (to->conn)
        conn_send(to->conn, &message, sizeof message, tail, tail_bytes, -1);
}

/* Heartbeats must not fill the socket of a child that is stopped: the cause of a failure has to fit after them. */
void node_send_down(struct node *node, enum message_kind kind, int size, const void *tail, size_t tail_bytes)
{
    list_for_each(struct edge, child, &node->children, in_node)
        if ((!child->is_redirected || kind == MESSAGE_FAIL) &&
            (kind != MESSAGE_MISSING || !conn_is_backed_up(child->conn)))
            edge_send(child, kind, size, tail, tail_bytes);
}

void edge_disconnect(struct edge *edge)
{
    conn_close(edge->conn);
    edge->conn = NULL;
}

void edge_drop_child(struct edge *child)
{
    child->node->engine->boot->conns.redirected -= child->is_redirected;
    edge_disconnect(child);
    list_remove(&child->in_node);
    free(child);
}

static void drop_children(struct node *node)
{
    list_for_each(struct edge, child, &node->children, in_node)
        edge_drop_child(child);
}

void root_destroy(struct root *root)
{
    drop_children(&root->node);
    list_remove(&root->node.in_all);
    listener_close(&root->tcp);
    listener_close(&root->local);
    timer_cancel(&root->timer);
    free(root->table);
    free(root->join_order);
    free(root->is_listening);
    free(root);
}

static void root_expire(struct timer *timer)
{
    root_destroy(container_of(timer, struct root, timer));
}

void bootstrap_leave(struct bootstrap *bootstrap)
{
    drop_children(&bootstrap->node);
    list_remove(&bootstrap->node.in_all);
    listener_close(&bootstrap->election);
    timer_cancel(&bootstrap->timer);
    timer_cancel(&bootstrap->heartbeat);
    conn_close(bootstrap->election_conn);
    bootstrap->election_conn = NULL;
    connector_destroy(bootstrap->connector);
    bootstrap->connector = NULL;
    edge_disconnect(&bootstrap->root);
    edge_disconnect(&bootstrap->parent);
}

void bootstrap_leave_in_failure(struct bootstrap *bootstrap, tutti_status status, const char *cause)
{
    struct boot *boot = bootstrap->node.engine->boot;
    boot->last_failure = (struct bootstrap_failure){bootstrap->node.own.address[0]};
    snprintf(boot->last_failure.cause, sizeof boot->last_failure.cause, "%s", cause);
    boot->last_failure_until = clock_now() + linger_seconds;
    node_send_down(&bootstrap->node, MESSAGE_FAIL, status, cause, strlen(cause));
    edge_send(&bootstrap->root, MESSAGE_FAIL, status, cause, strlen(cause));
    edge_send(&bootstrap->parent, MESSAGE_FAIL, status, cause, strlen(cause));
    bootstrap_leave(bootstrap);
}

static void end_in_failure(struct bootstrap *bootstrap, tutti_status status)
{
    bootstrap->handler(bootstrap->owner, fail(status, "%s", bootstrap->node.text), NULL, NULL);
    free(bootstrap);
}

static void await_late_joins(struct timer *timer)
{
    struct bootstrap *bootstrap = container_of(timer, struct bootstrap, timer);
    const struct root *root = root_find(timer->engine, bootstrap->node.key);
    if (root && root->joined < root->node.size && clock_now() < bootstrap->grace_until)
        timer_set(timer->engine, timer, grace_tick, await_late_joins);
    else
        end_in_failure(bootstrap, TUTTI_ERR_LOST);
}

void node_fail(struct node *node, tutti_status status)
{
    const char *cause = node->text;
    snprintf(node->text, sizeof node->text, "%s", tutti_last_error());
    if (node->rank != NO_RANK) {
        struct bootstrap *bootstrap = container_of(node, struct bootstrap, node);
        bootstrap_leave_in_failure(bootstrap, status, cause);
        bootstrap->grace_until = clock_now() + grace_seconds;
        if (status == TUTTI_ERR_LOST)
            await_late_joins(&bootstrap->timer);
        else
            end_in_failure(bootstrap, status);
        return;
    }
    struct root *root = container_of(node, struct root, node);
    node_send_down(node, MESSAGE_FAIL, status, cause, strlen(cause));
    drop_children(node);
    root->status = status;
    if (!root_has_known_address(root))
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

void edge_describe(struct edge *edge, char who[ERROR_BYTES], char remark[ERROR_BYTES])
{
    if (edge->rank != NO_RANK) {
        text_append(who, ERROR_BYTES, "%s",
                    edge->info.process ? NODE_RANK_TEXT_AT(edge->node, edge->rank, &edge->info)
                                       : NODE_RANK_TEXT(edge->node, edge->rank));
        return;
    }
    struct bootstrap *bootstrap = container_of(edge, struct bootstrap, root);
    text_append(who, ERROR_BYTES, "the bootstrap root");
    if (bootstrap->name_root(bootstrap->owner, bootstrap->id.process, who, remark))
        return;
    if (edge->info.process)
        text_append(who, ERROR_BYTES, " (host %s, pid %d)", edge->info.host, edge->info.pid);
    else
        text_append(remark, ERROR_BYTES, "; if init had failed before this rank came, the others' errors say why");
}

void edge_fail(struct edge *edge, const char *reason)
{
    struct bootstrap *bootstrap = container_of(edge->node, struct bootstrap, node); /* only if the node is a rank */
    char who[ERROR_BYTES] = "", remark[ERROR_BYTES] = "";
    edge_describe(edge, who, remark);
    fail(TUTTI_ERR_LOST, "init: %s %s%s", who, reason, remark);

    /* The parent may have failed because of another rank. If the root is connected, wait for it to send the cause. */
    if (edge->node->rank != NO_RANK && edge == &bootstrap->parent && bootstrap->root.conn) {
        edge_disconnect(edge);
        snprintf(bootstrap->node.text, sizeof bootstrap->node.text, "%s", tutti_last_error());
        timer_set(bootstrap->node.engine, &bootstrap->timer, 2 * report_seconds, fail_for_parent);
    } else {
        node_fail(edge->node, TUTTI_ERR_LOST);
    }
}

void node_fail_starved(struct node *node, const char *reason)
{
    const struct peer_info *self = node->engine->self;
    const char *who = node->rank == NO_RANK ? TEXT("the bootstrap root (host %s, pid %d)", self->host, self->pid)
                                            : NODE_RANK_TEXT_AT(node, node->rank, self);
    node_fail(node, fail(TUTTI_ERR_SYSTEM, "init: %s has hit a limit of its own: %s", who, reason));
}

struct message *edge_read(struct edge *from, void *data, size_t bytes)
{
    struct message *message = data;
    if (!data && from->conn->reason == CONN_STARVED)
        node_fail_starved(from->node, strerror(from->conn->error));
    else if (!data)
        edge_fail(from, from->conn->reason == CONN_UNREACHABLE ? "went silent" : "exited");
    else if (bytes < sizeof *message || !peer_info_validate(&message->entry.info) ||
             (message->kind == MESSAGE_FAIL && !is_error(message->size)))
        edge_fail(from, "sent an invalid message");
    else if (message->kind != MESSAGE_FAIL)
        return message;
    else
        node_fail(from->node,
                  fail((tutti_status)message->size, "%.*s", (int)(bytes - sizeof *message), (char *)(message + 1)));
    return NULL;
}

void bootstrap_send_up(struct bootstrap *bootstrap, const struct message *message)
{
    struct conn *conn = bootstrap->parent.info.process ? bootstrap->parent.conn : bootstrap->root.conn;
    if (conn)
        conn_send(conn, message, sizeof *message, NULL, 0, -1);
}

tutti_status node_init(struct engine *engine, struct node *node, const struct bootstrap_id *id, int rank)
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
