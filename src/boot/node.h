/* The nodes of a bootstrap's tree, which node.c, root.c and bootstrap.c share.
 *
 * Each rank connects to the root and sends its entry. The root keeps the first FAN_OUT ranks as its children, and
 * redirects each later rank to an earlier one. So the ranks form a tree in the order of joining, and no process keeps
 * more than a few connections. Once all ranks are attached, the table of entries goes down the tree. A failure goes
 * both up and down, and a rank that dies is noticed at once by its parent and children.
 *
 * Meanwhile the list of missing ranks goes down the tree, when it changes and as a heartbeat. A rank that hears nothing
 * from above names that node instead, since its list may be stale. No ping goes up: it could reach a parent that has
 * sent the table and closed, and the reset would discard the table's end.
 *
 * Ranks that all joined through the root's Unix socket may still be barred from sharing memory by their settings. One
 * more round then precedes the table: the root sends down a random seed for the links' key, and each rank opens its TCP
 * port and sends up its new peer info. So a job on one host opens ports only if it must, and needs no key file. */
#ifndef BOOT_NODE_H
#define BOOT_NODE_H

#include "boot/boot.h"

enum { NO_RANK = -1 };
static const double report_seconds = 0.2; /* between the root's looks at who is missing */
static const double heartbeat_seconds = 1;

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

/* The first ranks that have not joined: more than a text has room for. With none, `remark` says all that is known. */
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
    int *join_order;    /* ranks */
    bool *is_listening; /* by rank: it has answered MESSAGE_LISTEN */
    int joined, attached, listening;
    int reported_state;
    double reported_at;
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
    struct timer timer, heartbeat;
    int silent_heartbeats; /* since the last message from above; unlike a time, it leaves out this rank's own pauses */
    struct conn *election_conn;
    struct connector *connector;
    struct edge root, parent;
    double grace_until;
    const struct rank_map *global_ranks;
    struct missing missing;
    bootstrap_root_namer *name_root;
    bootstrap_handler *handler;
    void *owner;
};

/* ---- node.c ---- */

/* `node` may be NULL, and is freed on failure. */
tutti_status node_init(struct engine *engine, struct node *node, const struct bootstrap_id *id, int rank);

int node_global_rank(const struct node *node, int rank);

#define NODE_RANK_TEXT(node, rank) RANK_TEXT(rank, node_global_rank(node, rank))
#define NODE_RANK_TEXT_AT(node, rank, info) RANK_TEXT_AT(rank, node_global_rank(node, rank), info)

void edge_send(const struct edge *to, enum message_kind kind, int size, const void *tail, size_t tail_bytes);
void node_send_down(struct node *node, enum message_kind kind, int size, const void *tail, size_t tail_bytes);
void bootstrap_send_up(struct bootstrap *bootstrap, const struct message *message);

/* Returns the message if the caller must handle it. Otherwise the node has failed, and may have been freed. */
struct message *edge_read(struct edge *from, void *data, size_t bytes);

/* Appends the name of the node at the other end. `remark` gets what may explain the loss of a root. */
void edge_describe(struct edge *edge, char who[ERROR_BYTES], char remark[ERROR_BYTES]);

void edge_disconnect(struct edge *edge);
void edge_drop_child(struct edge *child);

/* This process's root with that key, or NULL. */
struct root *root_find(struct engine *engine, const struct key *key);
bool root_has_known_address(const struct root *root);
void root_destroy(struct root *root);

/* Neither frees the bootstrap. */
void bootstrap_leave(struct bootstrap *bootstrap);
void bootstrap_leave_in_failure(struct bootstrap *bootstrap, tutti_status status, const char *cause);

/* Fails the root or a rank, with the last error as the cause. */
void node_fail(struct node *node, tutti_status status);
void edge_fail(struct edge *edge, const char *reason);
void node_fail_starved(struct node *node, const char *reason);

/* ---- root.c ---- */

tutti_status root_open(struct engine *engine, const struct bootstrap_id *id);

/* Handles the first message on an incoming conn, which is MESSAGE_JOIN or MESSAGE_ATTACH. */
void nodes_on_first_message(struct conn *conn, void *data, size_t bytes);

#endif
