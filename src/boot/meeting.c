/* Each rank calls on the root and leaves its entry. The root keeps its first few callers as children, and refers each
 * later one to an earlier one, so the ranks hang in a tree in the order of their arrival and nobody holds more than a
 * few connections. The table goes down that tree once all hang in it. So does any failure, up and down: a rank that
 * dies is missed at once by its neighbours.
 *
 * Ranks that all came through the root's Unix socket may still not share memory, by their settings. One more round then
 * comes before the table: the root sends a private seed down for their links, and each opens its TCP port and sends its
 * card up. So a job on one host opens ports only if it must, and never needs the key file. */
#include "boot/meeting.h"

#include "base/wait.h"
#include "boot/dial.h"

#include <errno.h>
#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { FAN_OUT = 4, NO_RANK = -1 };
static const double news_seconds = 0.2;
static const double keyless_seconds = 6; /* that a root with no key file stays, so that its callers learn why */
static const double linger_seconds = 60; /* that a failed root goes on telling latecomers why */

/* After a death, the root's own ranks keep their error so long for latecomers, since the process may exit on it. */
static const double grace_seconds = 0.5, grace_tick = 0.005;

enum note_kind {
    NOTE_JOIN,   /* rank to root: `guest` */
    NOTE_REFER,  /* root to rank: your parent is `rank`, with guest.card */
    NOTE_ADOPT,  /* rank to its parent, which is `size` */
    NOTE_PLACED, /* the parent's answer, which the rank passes on to the root; or the root's, if it is the parent */
    NOTE_NEWS,   /* down the tree: text, of who is missing */
    NOTE_TABLE,  /* down the tree */
    NOTE_FAIL,   /* all over it: `size` is the status, and text follows */
    NOTE_OVER,   /* to a rank that joins: there is no such meeting now */
    NOTE_LISTEN, /* down the tree: the seed of the links' key follows */
    NOTE_PORT,   /* up the tree: `guest` is the entry of `rank`, now with its port */
};

/* `rank` and `guest` are the sender's, but as said above. */
struct note {
    int32_t kind, rank, size, unused;
    struct guest guest;
};

struct neighbour {
    struct list in_node;
    struct node *node;
    struct wire *wire;
    int rank; /* NO_RANK for the root */
    struct card card;
    bool referred; /* it will hang elsewhere */
};

/* The root, or one rank. */
struct node {
    struct list in_all, children;
    const struct key *key;
    int rank, size;
    struct guest own;
    char news[ERROR_BYTES];
};

struct root {
    struct node node;
    struct listener tcp, local; /* for a meeting at a known address */
    struct timer timer;
    struct guest *table;
    int *arrivals; /* ranks, in order */
    int arrived, placed, announced, listening;
    bool is_local;            /* its id leads only to its Unix socket */
    bool has_network_caller;  /* among the arrivals */
    unsigned refusals_before; /* wires_count_own_refusals() when it opened */
    int ticks_without_key;
    int deaf, far; /* 1 + a rank that has no TCP port, and 1 + one that is not on the first arrival's host; or 0 */
    tutti_status status;
};

struct meeting {
    struct node node;
    struct meeting_id id;
    const struct key *link_key;
    struct listener election;
    struct timer timer;
    struct wire *ballot;
    struct dial *dial;
    struct neighbour root, parent;
    double grace_until;
    meeting_root_namer *name_root;
    meeting_handler *handler;
    void *owner;
};

static struct list nodes;

static struct root *find_root(const struct key *key)
{
    list_for_each(struct node, node, &nodes, in_all)
        if (node->rank == NO_RANK && node->key == key)
            return container_of(node, struct root, node);
    return NULL;
}

static bool has_known_address(const struct root *root)
{
    return descriptor_is_open(&root->local.socket);
}

static void send_note(const struct neighbour *to, enum note_kind kind, int size, const void *tail, size_t tail_bytes)
{
    struct note note = {kind, to->node->rank, size, 0, to->node->own};
    if (to->wire)
        wire_send(to->wire, &note, sizeof note, tail, tail_bytes, -1);
}

static void send_down(struct node *node, enum note_kind kind, int size, const void *tail, size_t tail_bytes)
{
    list_for_each(struct neighbour, child, &node->children, in_node)
        if (!child->referred || kind == NOTE_FAIL)
            send_note(child, kind, size, tail, tail_bytes);
}

static void hang_up(struct neighbour *neighbour)
{
    wire_close(neighbour->wire);
    neighbour->wire = NULL;
}

static void drop_child(struct neighbour *child)
{
    hang_up(child);
    list_remove(&child->in_node);
    free(child);
}

static void drop_children(struct node *node)
{
    list_for_each(struct neighbour, child, &node->children, in_node)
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
    free(root->arrivals);
    free(root);
}

static void root_expire(struct timer *timer)
{
    root_destroy(container_of(timer, struct root, timer));
}

static void meeting_leave(struct meeting *meeting)
{
    drop_children(&meeting->node);
    list_remove(&meeting->node.in_all);
    listener_close(&meeting->election);
    timer_cancel(&meeting->timer);
    wire_close(meeting->ballot);
    meeting->ballot = NULL;
    dial_destroy(meeting->dial);
    meeting->dial = NULL;
    hang_up(&meeting->root);
    hang_up(&meeting->parent);
}

static void leave_in_failure(struct meeting *meeting, tutti_status status, const char *cause)
{
    send_down(&meeting->node, NOTE_FAIL, status, cause, strlen(cause));
    send_note(&meeting->root, NOTE_FAIL, status, cause, strlen(cause));
    send_note(&meeting->parent, NOTE_FAIL, status, cause, strlen(cause));
    meeting_leave(meeting);
}

void meeting_abandon(struct meeting *meeting, tutti_status status, const char *cause)
{
    leave_in_failure(meeting, status, cause);
    free(meeting);
}

static void end_in_failure(struct meeting *meeting, tutti_status status)
{
    meeting_handler *handler = meeting->handler;
    void *owner = meeting->owner;
    fail(status, "%s", meeting->node.news);
    free(meeting);
    handler(owner, status, NULL, NULL);
}

static void await_latecomers(struct timer *timer)
{
    struct meeting *meeting = container_of(timer, struct meeting, timer);
    const struct root *root = find_root(meeting->node.key);
    if (root && root->arrived < root->node.size && clock_now() < meeting->grace_until)
        timer_set(timer, grace_tick, await_latecomers);
    else
        end_in_failure(meeting, TUTTI_ERR_LOST);
}

/* The cause is the last error. */
static void node_fail(struct node *node, tutti_status status)
{
    const char *cause = node->news;
    snprintf(node->news, sizeof node->news, "%s", tutti_last_error());
    if (node->rank != NO_RANK) {
        struct meeting *meeting = container_of(node, struct meeting, node);
        leave_in_failure(meeting, status, cause);
        meeting->grace_until = clock_now() + grace_seconds;
        if (status == TUTTI_ERR_LOST)
            await_latecomers(&meeting->timer);
        else
            end_in_failure(meeting, status);
        return;
    }
    struct root *root = container_of(node, struct root, node);
    send_down(node, NOTE_FAIL, status, cause, strlen(cause));
    drop_children(node);
    root->status = status;
    if (!has_known_address(root))
        timer_set(&root->timer, linger_seconds, root_expire);
    else if (status == TUTTI_ERR_LOST && root->arrived < node->size)
        timer_set(&root->timer, grace_seconds, root_expire);
    else
        root_destroy(root); /* the next meeting at this address is a new start */
}

static void blame_parent(struct timer *timer)
{
    struct node *node = &container_of(timer, struct meeting, timer)->node;
    node_fail(node, fail(TUTTI_ERR_LOST, "%s", node->news));
}

static void miss(struct neighbour *neighbour, const char *how)
{
    struct meeting *meeting = container_of(neighbour->node, struct meeting, node); /* if the node is a rank */
    char who[ERROR_BYTES] = "the meeting's root", earlier[ERROR_BYTES] = "";
    bool is_named = neighbour->rank == NO_RANK && meeting->name_root(meeting->id.process, who, earlier);
    if (neighbour->rank != NO_RANK)
        snprintf(who, sizeof who, "rank %d", neighbour->rank);
    if (!is_named && neighbour->card.process)
        text_append(who, sizeof who, " (host %s, pid %d)", neighbour->card.host, neighbour->card.pid);
    else if (!is_named && neighbour->rank == NO_RANK)
        snprintf(earlier, sizeof earlier, "; if init had failed before this rank came, the others' errors say why");
    fail(TUTTI_ERR_LOST, "init: %s %s%s", who, how, earlier);

    /* A parent that does not take us in may have failed through another's fault, which the root is about to tell. */
    if (neighbour->node->rank != NO_RANK && neighbour == &meeting->parent && meeting->root.wire) {
        hang_up(neighbour);
        snprintf(meeting->node.news, sizeof meeting->node.news, "%s", tutti_last_error());
        timer_set(&meeting->timer, 2 * news_seconds, blame_parent);
    } else {
        node_fail(neighbour->node, TUTTI_ERR_LOST);
    }
}

/* Returns the note, if it is a sound one that the caller must act on. Otherwise the node has failed. */
static struct note *read_note(struct neighbour *from, void *message, size_t bytes)
{
    struct note *note = message;
    if (!message)
        miss(from, from->wire->fault == WIRE_UNREACHABLE ? "went silent" : "exited");
    else if (bytes < sizeof *note || !card_accept(&note->guest.card) ||
             (note->kind == NOTE_FAIL && (note->size <= TUTTI_PENDING || note->size > TUTTI_ERR_CANCELLED)))
        miss(from, "sent nonsense");
    else if (note->kind != NOTE_FAIL)
        return note;
    else
        node_fail(from->node, fail((tutti_status)note->size, "%.*s", (int)(bytes - sizeof *note), (char *)(note + 1)));
    return NULL;
}

/* ---- The root ---- */

/* The root's process is better known by a rank that it holds. */
static int root_rank(const struct root *root)
{
    for (int i = 0; i < root->arrived; i++)
        if (root->table[root->arrivals[i]].card.process == own_card.process)
            return root->arrivals[i];
    return NO_RANK;
}

static void announce(struct timer *timer)
{
    struct root *root = container_of(timer, struct root, timer);
    int size = root->node.size;
    if (wires_count_own_refusals() != root->refusals_before &&
        ++root->ticks_without_key * news_seconds > keyless_seconds) {
        node_fail(&root->node,
                  fail(TUTTI_ERR_SETTING, "init: the meeting's root was called from %s", wires_last_refusal()));
        return;
    }
    const char *odd_caller = wires_last_refusal();
    int facts = root->placed + (odd_caller != NULL);
    bool *missing = malloc((size_t)size);
    if (missing && root->announced != facts && root->arrived < size) {
        char text[ERROR_BYTES] = "";
        for (int rank = 0; rank < size; rank++)
            missing[rank] = !root->table[rank].card.process;
        text_append_ranks(text, sizeof text, missing, size);
        text_append(text, sizeof text, " of %d never came", size);
        if (odd_caller)
            text_append(text, sizeof text, "; the meeting's root was called from %s", odd_caller);
        send_down(&root->node, NOTE_NEWS, root_rank(root), text, strlen(text));
        root->announced = facts;
    }
    free(missing);
    timer_set(timer, news_seconds, announce);
}

/* Without this, a rank that cannot be called from another host would be taken for dead. */
static tutti_status check_reach(struct root *root, int rank)
{
    const struct guest *table = root->table;
    int first = root->arrivals[0];
    root->deaf = table[rank].card.addresses.port ? root->deaf : rank + 1;
    root->far = table[rank].host == table[first].host ? root->far : rank + 1;
    if (!root->deaf || !root->far)
        return TUTTI_OK;
    int deaf = root->deaf - 1, other = table[deaf].host == table[first].host ? root->far - 1 : first;
    return fail(TUTTI_ERR_SETTING,
                "init: rank %d (host %s, pid %d) has no tcp in TUTTI_TRANSPORTS, but cannot share memory with rank %d "
                "(host %s)",
                deaf, table[deaf].card.host, table[deaf].card.pid, other, table[other].card.host);
}

static void send_table(struct root *root)
{
    int size = root->node.size;
    listener_close(&root->tcp); /* first, or a quick rank could bring its next meeting here */
    listener_close(&root->local);
    send_down(&root->node, NOTE_TABLE, size, root->table, (size_t)size * sizeof *root->table);
    root_destroy(root);
}

static bool spans_hosts(const struct root *root)
{
    for (int rank = 1; rank < root->node.size; rank++)
        if (root->table[rank].host != root->table[0].host)
            return true;
    return false;
}

static void count_placed(struct root *root)
{
    if (++root->placed < root->node.size)
        return;
    if (root->has_network_caller || !spans_hosts(root)) {
        send_table(root);
        return;
    }
    unsigned char seed[SEED_BYTES];
    randombytes_buf(seed, sizeof seed);
    send_down(&root->node, NOTE_LISTEN, root_rank(root), seed, sizeof seed);
}

static void take_port(struct root *root, struct neighbour *from, const struct note *note)
{
    if (root->placed < root->node.size || note->rank < 0 || note->rank >= root->node.size ||
        note->guest.card.process != root->table[note->rank].card.process) {
        miss(from, "sent nonsense");
        return;
    }
    root->table[note->rank].card = note->guest.card;
    tutti_status status = check_reach(root, note->rank);
    if (status != TUTTI_OK)
        node_fail(&root->node, status);
    else if (++root->listening == root->node.size)
        send_table(root);
}

static void send_up(struct meeting *meeting, const struct note *note)
{
    struct wire *wire = meeting->parent.card.process ? meeting->parent.wire : meeting->root.wire;
    if (wire)
        wire_send(wire, note, sizeof *note, NULL, 0, -1);
}

static void on_child(struct wire *wire, void *message, size_t bytes)
{
    struct neighbour *child = wire->owner;
    struct node *node = child->node;
    const struct note *note = read_note(child, message, bytes);
    if (!note)
        return;
    if (note->kind == NOTE_PLACED && child->referred) {
        drop_child(child);
        count_placed(container_of(node, struct root, node));
    } else if (note->kind == NOTE_PORT && node->rank == NO_RANK) {
        take_port(container_of(node, struct root, node), child, note);
    } else if (note->kind == NOTE_PORT) {
        send_up(container_of(node, struct meeting, node), note);
    } else {
        miss(child, "sent nonsense");
    }
}

static struct neighbour *add_child(struct node *node, struct wire *wire, const struct note *note)
{
    struct neighbour *child = malloc(sizeof *child);
    if (!child) {
        wire_close(wire);
        node_fail(node, fail(TUTTI_ERR_MEMORY, "init: out of memory"));
        return NULL;
    }
    *child = (struct neighbour){.node = node, .wire = wire, .rank = note->rank, .card = note->guest.card};
    list_append(&node->children, &child->in_node);
    wire->owner = child;
    wire->handler = on_child;
    return child;
}

static tutti_status check_arrival(struct root *root, const struct note *note)
{
    if (!root->arrived) {
        root->node.size = note->size;
        root->table = calloc((size_t)note->size, sizeof *root->table);
        root->arrivals = calloc((size_t)note->size, sizeof *root->arrivals);
        timer_set(&root->timer, news_seconds, announce);
        return root->table && root->arrivals ? TUTTI_OK : fail(TUTTI_ERR_MEMORY, "init: the root is out of memory");
    }
    const struct card *card = &note->guest.card;
    int first = root->arrivals[0];
    if (note->size != root->node.size)
        return fail(TUTTI_ERR_MISMATCH, "init: rank %d (host %s, pid %d) gave the size %d, but rank %d gave %d",
                    note->rank, card->host, card->pid, note->size, first, root->node.size);
    const struct card *twin = &root->table[note->rank].card;
    if (twin->process)
        return fail(TUTTI_ERR_MISMATCH, "init: two callers gave the rank %d (host %s, pid %d, and host %s, pid %d)",
                    note->rank, twin->host, twin->pid, card->host, card->pid);
    return TUTTI_OK;
}

static void turn_away(struct wire *wire, enum note_kind kind, tutti_status status, const char *cause)
{
    struct note refusal = {kind, NO_RANK, status, 0, {.card = own_card}};
    wire_send(wire, &refusal, sizeof refusal, cause, strlen(cause), -1);
    wire_close(wire);
}

/* A rank that comes to a known address a second time is after the next meeting, where latecomers can join it. */
static void take_latecomer(struct root *root, struct wire *wire, const struct note *note)
{
    bool is_awaited = root->arrived && note->size == root->node.size && !root->table[note->rank].card.process;
    if (is_awaited) {
        root->table[note->rank] = note->guest;
        root->arrived++;
    }
    if (!is_awaited && has_known_address(root)) {
        root_destroy(root);
        turn_away(wire, NOTE_OVER, TUTTI_OK, "");
    } else {
        turn_away(wire, NOTE_FAIL, root->status, root->node.news);
    }
}

static void take_arrival(struct root *root, struct wire *wire, const struct note *note)
{
    struct neighbour *child = add_child(&root->node, wire, note);
    if (!child)
        return;
    tutti_status status = check_arrival(root, note);
    if (status != TUTTI_OK) {
        node_fail(&root->node, status);
        return;
    }
    int place = root->arrived++;
    root->arrivals[place] = note->rank;
    root->table[note->rank] = note->guest;
    root->has_network_caller |= !wire->local;
    if (!root->is_local && (status = check_reach(root, note->rank)) != TUTTI_OK) {
        node_fail(&root->node, status);
        return;
    }
    if (place < FAN_OUT) {
        send_note(child, NOTE_PLACED, root_rank(root), NULL, 0);
        count_placed(root);
        return;
    }
    int parent = root->arrivals[place / FAN_OUT - 1];
    struct note referral = {NOTE_REFER, parent, 0, 0, root->table[parent]};
    child->referred = true;
    wire_send(wire, &referral, sizeof referral, NULL, 0, -1);
}

/* The first message on a wire that has come in. */
static void on_caller(struct wire *wire, void *message, size_t bytes)
{
    struct note *note = message;
    if (bytes != sizeof *note || !card_accept(&note->guest.card) || note->rank < 0 || note->size > TUTTI_MAX_RANKS ||
        !(note->kind == NOTE_JOIN ? note->rank < note->size : note->kind == NOTE_ADOPT && note->size >= 0)) {
        wire_close(wire);
        return;
    }
    if (note->kind == NOTE_JOIN) {
        struct root *root = find_root(wire->key);
        if (root)
            (root->status ? take_latecomer : take_arrival)(root, wire, note);
        else
            turn_away(wire, NOTE_OVER, TUTTI_OK, "");
        return;
    }
    list_for_each(struct node, node, &nodes, in_all) {
        if (node->key != wire->key || node->rank != note->size)
            continue;
        struct neighbour *child = add_child(node, wire, note);
        if (child)
            send_note(child, NOTE_PLACED, 0, NULL, 0);
        return;
    }
    wire_close(wire);
}

static tutti_status node_init(struct node *node, const struct meeting_id *id, int rank)
{
    if (!node || !(node->key = meeting_id_key(id))) {
        free(node);
        return fail(TUTTI_ERR_MEMORY, "init: out of memory");
    }
    node->rank = rank;
    node->own.card = own_card;
    list_init(&node->children);
    list_append(&nodes, &node->in_all);
    return TUTTI_OK;
}

static tutti_status root_open(const struct meeting_id *id)
{
    struct root *root = find_root(meeting_id_key(id));
    if (root && root->status)
        root_destroy(root);
    root = calloc(1, sizeof *root);
    tutti_status status = node_init((struct node *)root, id, NO_RANK);
    uint16_t port = id->addresses.port;
    if (status != TUTTI_OK)
        return status;
    root->is_local = !port;
    root->refusals_before = wires_count_own_refusals();
    if (id->process)
        return TUTTI_OK;
    /* The Unix socket comes first, so that no rank of this host gets through by TCP in between. */
    if (!listener_open_local(&root->local, meeting_id_local_name(id, root->node.key)))
        fail(TUTTI_ERR_SYSTEM, "init: rank 0 cannot open the meeting's Unix socket, which another job on the same port "
                               "may have (TUTTI_MASTER_PORT chooses another): %m");
    else if (port && !listener_open_tcp(&root->tcp, &port))
        fail(TUTTI_ERR_SYSTEM, "init: rank 0 cannot listen on port %d (TUTTI_MASTER_PORT chooses another): %m", port);
    else
        return TUTTI_OK;
    root_destroy(root);
    return TUTTI_ERR_SYSTEM;
}

/* ---- A rank ---- */

static void take_table(struct meeting *meeting, struct neighbour *from, struct guest *table, size_t bytes)
{
    struct node *node = &meeting->node;
    bool sound = bytes == (size_t)node->size * sizeof *table && table[node->rank].card.process == own_card.process;
    for (int rank = 0; sound && rank < node->size; rank++)
        sound = card_accept(&table[rank].card);
    if (!sound) {
        miss(from, "sent nonsense");
        return;
    }
    meeting_handler *handler = meeting->handler;
    void *owner = meeting->owner;
    const struct key *key = meeting->link_key;
    listener_close(&meeting->election);
    send_down(node, NOTE_TABLE, node->size, table, bytes);
    meeting_leave(meeting);
    free(meeting);
    handler(owner, TUTTI_OK, table, key);
}

static void open_port(struct meeting *meeting, const void *seed)
{
    struct node *node = &meeting->node;
    send_down(node, NOTE_LISTEN, 0, seed, SEED_BYTES);
    meeting->link_key = key_of(seed, SEED_BYTES, meeting->id.seed_kind == SEED_LAUNCHED ? SEED_LAUNCHED : SEED_PRIVATE);
    tutti_status status = meeting->link_key ? wires_listen_on_network() : fail(TUTTI_ERR_MEMORY, "init: out of memory");
    node->own.card = own_card;
    if (status == TUTTI_OK)
        send_up(meeting, &(struct note){NOTE_PORT, node->rank, node->size, 0, node->own});
    else
        node_fail(node, status);
}

static void dial_elder(struct meeting *meeting, struct dial_target target, struct neighbour *elder);
static void call_on_root(struct meeting *meeting, uint64_t host);

static void on_elder(struct wire *wire, void *message, size_t bytes)
{
    struct neighbour *elder = wire->owner;
    struct meeting *meeting = container_of(elder->node, struct meeting, node);
    struct note *note = read_note(elder, message, bytes);
    if (!note)
        return;
    if (note->kind == NOTE_OVER && elder == &meeting->root && !meeting->parent.card.process) {
        hang_up(elder);
        if (meeting->id.process)
            node_fail(&meeting->node,
                      fail(TUTTI_ERR_USAGE, "init: the meeting is over; an id makes one communicator only"));
        else
            call_on_root(meeting, meeting->node.own.host);
        return;
    }
    size_t tail_bytes = bytes - sizeof *note;
    if (note->rank == NO_RANK && note->kind != NOTE_TABLE) {
        elder->card = note->guest.card;
        elder->rank = note->size >= 0 ? note->size : elder->rank;
    }
    if (note->kind == NOTE_REFER && elder == &meeting->root && !meeting->parent.card.process && note->rank >= 0) {
        const struct card *card = memcpy(&meeting->parent.card, &note->guest.card, sizeof *card);
        meeting->parent.rank = note->rank;
        dial_elder(meeting, (struct dial_target){card->process, card->process, true, card->addresses, NULL},
                   &meeting->parent);
    } else if (note->kind == NOTE_PLACED && elder == &meeting->parent) {
        send_note(&meeting->root, NOTE_PLACED, 0, NULL, 0);
        hang_up(&meeting->root);
    } else if (note->kind == NOTE_NEWS) {
        snprintf(meeting->node.news, sizeof meeting->node.news, "%.*s", (int)tail_bytes, (char *)(note + 1));
        send_down(&meeting->node, NOTE_NEWS, 0, note + 1, tail_bytes);
    } else if (note->kind == NOTE_LISTEN && tail_bytes == SEED_BYTES) {
        open_port(meeting, note + 1);
    } else if (note->kind == NOTE_TABLE) {
        take_table(meeting, elder, (struct guest *)(note + 1), tail_bytes);
    } else if (note->kind != NOTE_PLACED) {
        miss(elder, "sent nonsense");
    }
}

static void on_elder_dialled(void *owner, enum dial_result result, struct wire *wire)
{
    struct neighbour *elder = owner;
    struct meeting *meeting = container_of(elder->node, struct meeting, node);
    char how[ERROR_BYTES] = "";
    if (result == DIAL_DENIED && elder == &meeting->root) {
        dial_describe(meeting->dial, how, sizeof how);
        node_fail(&meeting->node, fail(TUTTI_ERR_SETTING, "init: %s does not admit this process: %s",
                                       meeting->id.process ? "the meeting's root" : "rank 0", how));
        return;
    }
    if (result != DIAL_OPEN) {
        text_append(how, sizeof how,
                    result == DIAL_GONE ? "has exited, or is behind a firewall: " : "cannot be reached: ");
        dial_describe(meeting->dial, how, sizeof how);
        miss(elder, how);
        return;
    }
    dial_destroy(meeting->dial);
    meeting->dial = NULL;
    elder->wire = wire;
    wire->owner = elder;
    wire->handler = on_elder;
    wire->message_limit += (size_t)meeting->node.size * sizeof(struct guest);
    if (elder == &meeting->root)
        send_note(elder, NOTE_JOIN, meeting->node.size, NULL, 0);
    else
        send_note(elder, NOTE_ADOPT, elder->rank, NULL, 0);
}

static void dial_elder(struct meeting *meeting, struct dial_target target, struct neighbour *elder)
{
    if (!(meeting->dial = dial_start(&target, meeting->node.key, WIRE_MEETING, on_elder_dialled, elder)))
        node_fail(&meeting->node, fail(TUTTI_ERR_MEMORY, "init: out of memory"));
}

static void call_on_root(struct meeting *meeting, uint64_t host)
{
    const struct meeting_id *id = &meeting->id;
    meeting->node.own.host = host;
    dial_elder(meeting,
               (struct dial_target){id->process, meeting_id_local_name(id, meeting->node.key), id->process,
                                    id->addresses, NULL},
               &meeting->root);
}

/* Ranks are on one host if they reach the same Unix socket, whatever their host names say. The first to come takes a
 * name that follows from the key, and the host is known by that rank's process. */
static void elect_host(struct timer *timer);

static void on_election(struct wire *wire, void *message, size_t bytes)
{
    (void)bytes;
    struct meeting *meeting = wire->owner;
    /* Another version's or user's process will never admit this one, so this rank goes on as a host of its own. */
    bool is_decided = message || wire->fault == WIRE_OTHER_VERSION || wire->fault == WIRE_OTHER_USER;
    uint64_t winner = message ? wire->remote : own_card.process;
    wire_close(wire);
    meeting->ballot = NULL;
    if (is_decided)
        call_on_root(meeting, winner);
    else
        timer_set(&meeting->timer, 0.01, elect_host);
}

static void elect_host(struct timer *timer)
{
    struct meeting *meeting = container_of(timer, struct meeting, timer);
    uint64_t name = hash_mix(meeting->node.key->local_name, own_card.realm);
    struct sockaddr_un address;
    struct wire_call call = {
        (void *)&address, local_address(name, &address), meeting->node.key, WIRE_ELECTION, 0, NULL};
    if (!own_card.realm)
        call_on_root(meeting, random_word());
    else if (listener_open_local(&meeting->election, name))
        call_on_root(meeting, own_card.process);
    else if (errno != EADDRINUSE || !(meeting->ballot = wire_connect(&call, on_election, meeting)))
        node_fail(&meeting->node, fail(TUTTI_ERR_SYSTEM, "init: cannot open a Unix socket: %m"));
}

tutti_status meeting_join(struct meeting **joined, const struct meeting_id *id, int rank, int size,
                          const struct guest *own, meeting_root_namer *name_root, meeting_handler *handler, void *owner)
{
    tutti_status status = id->addresses.port ? wires_listen_on_network() : TUTTI_OK;
    if (status == TUTTI_OK && rank == 0 && !id->process)
        status = root_open(id);
    struct meeting *meeting = status == TUTTI_OK ? calloc(1, sizeof *meeting) : NULL;
    if (status != TUTTI_OK || (status = node_init((struct node *)meeting, id, rank)) != TUTTI_OK)
        return status;
    meeting->node.size = size;
    meeting->node.own = *own;
    meeting->node.own.card = own_card;
    meeting->id = *id;
    meeting->link_key = meeting->node.key;
    meeting->root = (struct neighbour){.node = &meeting->node, .rank = id->process ? NO_RANK : 0};
    meeting->parent.node = &meeting->node;
    meeting->name_root = name_root;
    meeting->handler = handler;
    meeting->owner = owner;
    timer_set(&meeting->timer, 0, elect_host);
    *joined = meeting;
    return TUTTI_OK;
}

void meeting_describe(const struct meeting *meeting, char *text, size_t capacity)
{
    const struct neighbour *elder = meeting->parent.card.process ? &meeting->parent : &meeting->root;
    if (*meeting->node.news) {
        text_append(text, capacity, "%s", meeting->node.news);
    } else if (meeting->dial) {
        if (elder->rank == NO_RANK)
            text_append(text, capacity, "the meeting's root does not answer: ");
        else
            text_append(text, capacity, "rank %d %s: ", elder->rank,
                        elder == &meeting->root ? "never came, or cannot be reached" : "does not answer");
        dial_describe(meeting->dial, text, capacity);
    } else {
        text_append(text, capacity, "%s",
                    meeting->ballot ? "the first rank on this host does not answer"
                                    : "the meeting's root has not said who is missing");
    }
}

/* ---- The process's meetings ---- */

tutti_status meeting_create(struct meeting_id *id, enum seed_kind kind, bool is_local)
{
    tutti_status status = is_local ? TUTTI_OK : wires_listen_on_network();
    *id = meeting_id_new(is_local ? &(struct addresses){0} : &own_card.addresses, kind);
    return status == TUTTI_OK ? root_open(id) : status;
}

void meeting_discard(const struct meeting_id *id)
{
    struct root *root = find_root(meeting_id_key(id));
    if (root)
        root_destroy(root);
}

void meetings_open(void)
{
    list_init(&nodes);
    wires_serve(WIRE_MEETING, on_caller);
}

bool meetings_are_open(void)
{
    list_for_each(struct node, node, &nodes, in_all)
        if (node->rank == NO_RANK && container_of(node, struct root, node)->status == TUTTI_OK)
            return true;
    return false;
}

bool meetings_are_joined(void)
{
    list_for_each(struct node, node, &nodes, in_all)
        if (node->rank != NO_RANK)
            return true;
    return false;
}

void meetings_close(void)
{
    list_for_each(struct node, node, &nodes, in_all) /* only failed roots are left */
        root_destroy(container_of(node, struct root, node));
}
