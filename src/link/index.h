/* Finds the earliest transfer of a queue that has a given key, in constant time. */
#ifndef LINK_INDEX_H
#define LINK_INDEX_H

#include "link/peer.h"

/* What of a transfer is compared. The first four are a set of bits, for the wildcards that a receive may have. */
enum key_kind { KEY_ENVELOPE, KEY_ANY_SOURCE, KEY_ANY_TAG, KEY_ANY_BOTH, KEY_TOKEN };

static inline enum key_kind wildcards_of(int source, int tag)
{
    return (source == TUTTI_ANY_SOURCE) * KEY_ANY_SOURCE | (tag == TUTTI_ANY_TAG) * KEY_ANY_TAG;
}

/* A source and a tag, with each of those wildcards put in that would match it. */
static inline uint64_t envelope_key(const struct mailbox *mailbox, int source, int tag, enum key_kind wildcards)
{
    source = wildcards & KEY_ANY_SOURCE && source < mailbox->size ? TUTTI_ANY_SOURCE : source;
    tag = wildcards & KEY_ANY_TAG && (unsigned)tag < TUTTI_PRIVATE_TAGS ? TUTTI_ANY_TAG : tag;
    return (uint64_t)(uint32_t)tag << 32 | (uint32_t)source;
}

static inline uint64_t token_key(uint32_t token)
{
    return (uint64_t)token << 32;
}

/* The earliest transfer whose key is one of `keys`, or NULL. With KEY_TOKEN, `queue` is linked through in_peer, and
 * otherwise through in_mailbox. Transfers may join it only at its end. */
struct transfer *index_find(struct links *links, const struct list *queue, enum key_kind kind, const uint64_t *keys,
                            int key_count);

/* Before a transfer that has `entries` leaves such a queue, or changes its key. */
enum queue_set { MAILBOX_QUEUE = 1, PEER_QUEUE = 2 };
void index_forget(struct transfer *transfer, enum queue_set queues);

#endif
