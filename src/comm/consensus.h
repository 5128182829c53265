/* One agreement, as a pure state machine: events come in, messages go out, and it has no clock. Each member contributes
 * an entry and some flags. The value is the table of all entries, and the AND of all flags.
 *
 * The owner promises three things. Messages between two members arrive in order. A member that is gone stays gone, and
 * two members that both go on never take each other for gone. And a message arrives only once its receiver knows all to
 * be gone that its sender did. All that decide then decide the same value, under any delay. */
#ifndef COMM_CONSENSUS_H
#define COMM_CONSENSUS_H

#include "base/tree.h"

enum { CONSENSUS_FLAG_WORDS = 2 };

enum consensus_kind {
    CONSENSUS_HELLO,        /* has no effect here, but the owner learns from sending it whether a neighbour is gone */
    CONSENSUS_CONTRIBUTION, /* up: the subtree's entries, or else the value with the highest ballot in it */
    CONSENSUS_PROPOSAL,     /* down: a value */
    CONSENSUS_ACCEPTED,     /* up: the whole subtree has accepted it */
    CONSENSUS_COMMIT,       /* to any member: the value that you have accepted is decided */
    CONSENSUS_KINDS
};

struct consensus_message {
    uint32_t kind;
    uint32_t view;   /* the sender's */
    uint32_t ballot; /* of the value that follows; 0 if a subtree's entries do */
    uint32_t unused;
    uint64_t flags[CONSENSUS_FLAG_WORDS];
};

struct consensus {
    /* The owner sets these, and zeroes the rest. */
    int place, count;
    const void *entry;
    size_t entry_bytes;
    char *entries; /* room for all; that of a member that has not contributed is all zero */
    void (*send)(struct consensus *consensus, int to, const struct consensus_message *message, const void *entries,
                 size_t bytes);
    bool is_uniform; /* if not, the first proposal is the decision, and the view must never change */
    bool is_ready;   /* to contribute; or else consensus_set_ready() follows */

    enum {
        CONSENSUS_GATHERING,
        CONSENSUS_CONTRIBUTED,
        CONSENSUS_ACCEPTING,
        CONSENSUS_WAITING,
        CONSENSUS_DECIDED
    } phase;
    uint32_t view;   /* the number of members that are gone, plus 1 */
    uint32_t ballot; /* the view in which the value was proposed; 0 until this member has accepted one */
    uint64_t flags[CONSENSUS_FLAG_WORDS];
    struct tree_node node;
    uint32_t awaited; /* a bit for each child that has yet to answer in this phase */
};

/* Starts, or starts again because more members are gone. The flags count only if no value has been accepted. */
void consensus_enter_view(struct consensus *consensus, const bool *is_gone, const uint64_t flags[CONSENSUS_FLAG_WORDS]);

void consensus_set_ready(struct consensus *consensus);

void consensus_receive(struct consensus *consensus, int from, const struct consensus_message *message,
                       const void *entries, size_t bytes);

#endif
