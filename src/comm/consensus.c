/* This is Paxos over a tree, in which the ballot is the view and the quorum is every member that is not gone.
 *
 *  1. Contributions go up. Each is also a promise to accept nothing from an earlier view.
 *  2. The root proposes the value with the highest ballot that any member has accepted, or else a new one.
 *  3. Acceptances go up, and then the commit goes down.
 *
 * So every member has accepted the value before any decides. A new root finds it even if all that have decided are
 * gone, and a commit need not carry it. A sender's view is part of its receiver's, so equal sizes mean equal views. */
#include "comm/consensus.h"

#include <string.h>

_Static_assert(TREE_MAX_CHILDREN < 32, "`awaited` has a bit for each child");

static size_t table_bytes(const struct consensus *consensus)
{
    return (size_t)consensus->count * consensus->entry_bytes;
}

static char *entry_at(const struct consensus *consensus, int place)
{
    return consensus->entries + (size_t)place * consensus->entry_bytes;
}

static void send_to(struct consensus *consensus, int to, enum consensus_kind kind)
{
    struct consensus_message message = {kind, consensus->view, consensus->ballot};
    const char *first = consensus->entries, *end = first;
    memcpy(message.flags, consensus->flags, sizeof message.flags);
    if (kind == CONSENSUS_CONTRIBUTION && !consensus->ballot) {
        first = entry_at(consensus, consensus->place);
        end = entry_at(consensus, consensus->node.end);
    } else if (kind == CONSENSUS_CONTRIBUTION || kind == CONSENSUS_PROPOSAL) {
        end += table_bytes(consensus);
    }
    consensus->send(consensus, to, &message, first, (size_t)(end - first));
}

/* The last child has the largest subtree, so it goes first. */
static void ask_children(struct consensus *consensus, enum consensus_kind kind)
{
    consensus->awaited = (1U << consensus->node.child_count) - 1;
    for (int i = consensus->node.child_count - 1; i >= 0; i--)
        send_to(consensus, consensus->node.children[i], kind);
}

/* After a change of view, the commit may come from a child, and the parent then needs it too. */
static void decide(struct consensus *consensus, int informant)
{
    assert(consensus->ballot);
    consensus->phase = CONSENSUS_DECIDED;
    for (int i = tree_neighbour_count(&consensus->node) - 1; i >= 0; i--)
        if (tree_neighbour(&consensus->node, i) != informant)
            send_to(consensus, tree_neighbour(&consensus->node, i), CONSENSUS_COMMIT);
}

static void accept_value(struct consensus *consensus)
{
    consensus->ballot = consensus->view;
    consensus->phase = consensus->is_uniform ? CONSENSUS_ACCEPTING : CONSENSUS_DECIDED;
    ask_children(consensus, CONSENSUS_PROPOSAL);
}

static void advance(struct consensus *consensus)
{
    int parent = consensus->node.parent;
    if (consensus->phase == CONSENSUS_GATHERING && !consensus->awaited && consensus->is_ready) {
        consensus->phase = CONSENSUS_CONTRIBUTED;
        if (parent == TREE_NO_PARENT)
            accept_value(consensus);
        else
            send_to(consensus, parent, CONSENSUS_CONTRIBUTION);
    }
    if (consensus->phase == CONSENSUS_ACCEPTING && !consensus->awaited) {
        consensus->phase = CONSENSUS_WAITING;
        if (parent == TREE_NO_PARENT)
            decide(consensus, consensus->place);
        else
            send_to(consensus, parent, CONSENSUS_ACCEPTED);
    }
}

void consensus_enter_view(struct consensus *consensus, const bool *is_gone, const uint64_t flags[CONSENSUS_FLAG_WORDS])
{
    assert(consensus->phase != CONSENSUS_DECIDED && !is_gone[consensus->place]);
    consensus->view = 1;
    for (int place = 0; place < consensus->count; place++)
        consensus->view += is_gone[place];
    if (!consensus->ballot) {
        memcpy(consensus->flags, flags, sizeof consensus->flags);
        memset(consensus->entries, 0, table_bytes(consensus));
        memcpy(entry_at(consensus, consensus->place), consensus->entry, consensus->entry_bytes);
    }
    consensus->phase = CONSENSUS_GATHERING;
    consensus->node = tree_node_of(consensus->place, consensus->count, is_gone);
    ask_children(consensus, CONSENSUS_HELLO);
    advance(consensus);
    if (consensus->phase == CONSENSUS_GATHERING && consensus->node.parent != TREE_NO_PARENT)
        send_to(consensus, consensus->node.parent, CONSENSUS_HELLO);
}

void consensus_set_ready(struct consensus *consensus)
{
    consensus->is_ready = true;
    advance(consensus);
}

static bool take_value(struct consensus *consensus, const struct consensus_message *message, const void *entries,
                       size_t bytes)
{
    if (bytes != table_bytes(consensus))
        return false;
    consensus->ballot = message->ballot;
    memcpy(consensus->flags, message->flags, sizeof consensus->flags);
    memcpy(consensus->entries, entries, bytes);
    return true;
}

/* A value that was accepted in the subtree replaces all entries, and any value with a lower ballot. */
static bool add_contribution(struct consensus *consensus, int child, const struct consensus_message *message,
                             const void *entries, size_t bytes)
{
    if (message->ballot > consensus->ballot)
        return take_value(consensus, message, entries, bytes);
    if (consensus->ballot)
        return true;
    if (bytes > (size_t)(consensus->count - child) * consensus->entry_bytes)
        return false;
    memcpy(entry_at(consensus, child), entries, bytes);
    for (int i = 0; i < CONSENSUS_FLAG_WORDS; i++)
        consensus->flags[i] &= message->flags[i];
    return true;
}

void consensus_receive(struct consensus *consensus, int from, const struct consensus_message *message,
                       const void *entries, size_t bytes)
{
    int index = tree_find_neighbour(&consensus->node, from);
    bool is_from_parent = from == consensus->node.parent;
    assert(consensus->view && consensus->phase != CONSENSUS_DECIDED);
    if (message->kind == CONSENSUS_COMMIT && consensus->ballot)
        decide(consensus, from);
    if (message->view != consensus->view || index < 0) /* the sender will enter this view, and send again */
        return;
    if (is_from_parent && message->kind == CONSENSUS_PROPOSAL && consensus->phase == CONSENSUS_CONTRIBUTED &&
        take_value(consensus, message, entries, bytes))
        accept_value(consensus);
    if (!is_from_parent &&
        (consensus->phase == CONSENSUS_GATHERING
             ? message->kind == CONSENSUS_CONTRIBUTION && add_contribution(consensus, from, message, entries, bytes)
             : message->kind == CONSENSUS_ACCEPTED))
        consensus->awaited &= ~(1U << index);
    advance(consensus);
}
