/* One hash table serves all queues. Most searches end at the front of a queue, so a transfer is hashed only once a
 * search has had to go further. That search hashes all that have joined since the last one. So the hashed transfers are
 * always a prefix of their queue, and each bucket has them in the queue's order. */
#include "link/index.h"

#include "base/pool.h"

#include <stdlib.h>

enum { LONGEST_SCAN = 24, FIRST_BUCKETS = 256 };

static ALWAYS_INLINE struct transfer *transfer_at(const struct list *node, enum key_kind kind)
{
    return kind == KEY_TOKEN ? container_of(node, struct transfer, in_peer)
                             : container_of(node, struct transfer, in_mailbox);
}

static ALWAYS_INLINE uint64_t transfer_key(const struct transfer *transfer, enum key_kind kind)
{
    return kind == KEY_TOKEN ? token_key(transfer->token)
                             : envelope_key(transfer->mailbox, transfer->rank, transfer->tag, kind);
}

static ALWAYS_INLINE bool is_hashed(const struct transfer *transfer, enum key_kind kind)
{
    return transfer->hashed_kinds >> kind & 1;
}

/* Fibonacci hashing spreads consecutive tags and tokens evenly, once they are in the low half. The queue's address gets
 * a factor of its own, or the keys of two queues would collide at a fixed distance. */
static struct list *bucket_of(const struct index *index, const struct list *queue, enum key_kind kind, uint64_t key)
{
    uint64_t hash = (key << 32 | key >> 32) * 0x9e3779b97f4a7c15U + ((uintptr_t)queue + kind) * 0xbf58476d1ce4e5b9U;
    return &index->buckets[hash >> index->shift];
}

static __attribute__((noinline)) bool grow(struct index *index)
{
    struct list *old = index->buckets;
    size_t old_count = old ? (size_t)1 << (64 - index->shift) : 0, count = max_size(2 * old_count, FIRST_BUCKETS);
    struct list *buckets = malloc(count * sizeof *buckets);
    if (!buckets)
        return false;
    *index = (struct index){buckets, 64 - floor_log2(count), (count - old_count) / 2, index->added};
    for (size_t i = 0; i < count; i++)
        list_init(&buckets[i]);
    for (size_t i = 0; i < old_count; i++)
        list_for_each(struct index_entry, entry, &old[i], in_bucket)
            list_move(bucket_of(index, entry->queue, entry->kind, entry->key), &entry->in_bucket);
    free(old);
    return true;
}

/* False if memory has run out. */
static ALWAYS_INLINE bool hash_newcomers(struct index *index, const struct list *queue, enum key_kind kind)
{
    const struct list *node = queue;
    while (node->previous != queue && !is_hashed(transfer_at(node->previous, kind), kind))
        node = node->previous;
    for (; node != queue; node = node->next) {
        struct transfer *transfer = transfer_at(node, kind);
        bool has_room = likely(index->room) || grow(index);
        struct index_entry *entry = !has_room                        ? NULL
                                    : transfer->phase != RECV_POSTED ? pool_alloc(sizeof *entry)
                                                                     : &transfer->own_entry;
        if (!entry)
            return false;
        entry->queue = queue;
        entry->key = transfer_key(transfer, kind);
        entry->number = index->added++;
        entry->transfer = transfer;
        entry->sibling = transfer->entries;
        entry->kind = kind;
        list_append(bucket_of(index, queue, kind, entry->key), &entry->in_bucket);
        transfer->entries = entry;
        transfer->hashed_kinds |= 1U << kind;
        index->room--;
    }
    return true;
}

static ALWAYS_INLINE const struct index_entry *look_up(const struct index *index, const struct list *queue,
                                                       enum key_kind kind, uint64_t key)
{
    list_for_each(struct index_entry, entry, bucket_of(index, queue, kind, key), in_bucket)
        if (entry->key == key && entry->queue == queue && entry->kind == kind)
            return entry;
    return NULL;
}

/* Compares the transfers from *node on, until one has one of the keys or `most` have none. Advances *node past those.
 */
static ALWAYS_INLINE struct transfer *scan(const struct list *queue, const struct list **node, size_t most,
                                           enum key_kind kind, const uint64_t *keys, int key_count)
{
    for (; *node != queue && most; *node = (*node)->next, most--)
        for (int i = 0; i < key_count; i++)
            if (transfer_key(transfer_at(*node, kind), kind) == keys[i])
                return transfer_at(*node, kind);
    return NULL;
}

SHORT_PATH struct transfer *index_find(struct links *links, const struct list *queue, enum key_kind kind,
                                       const uint64_t *keys, int key_count)
{
    const struct list *node = queue->next;
    if (node == queue || !is_hashed(transfer_at(node, kind), kind)) {
        struct transfer *found = scan(queue, &node, LONGEST_SCAN, kind, keys, key_count);
        if (found || node == queue)
            return found;
    }
    if (unlikely(!hash_newcomers(&links->index, queue, kind)))
        return scan(queue, &node, SIZE_MAX, kind, keys, key_count);
    const struct index_entry *earliest = NULL;
    for (int i = 0; i < key_count; i++) {
        const struct index_entry *entry = look_up(&links->index, queue, kind, keys[i]);
        earliest = entry && (!earliest || entry->number < earliest->number) ? entry : earliest;
    }
    return earliest ? earliest->transfer : NULL;
}

SHORT_PATH void index_forget(struct transfer *transfer, enum queue_set queues)
{
    for (struct index_entry **link = &transfer->entries, *entry; (entry = *link);) {
        if (!(queues & (entry->kind == KEY_TOKEN ? PEER_QUEUE : MAILBOX_QUEUE))) {
            link = &entry->sibling;
            continue;
        }
        *link = entry->sibling;
        transfer->hashed_kinds ^= 1U << entry->kind;
        list_unlink(&entry->in_bucket);
        transfer->mailbox->engine->links->index.room++;
        if (unlikely(entry != &transfer->own_entry))
            pool_free(entry, sizeof *entry);
    }
}
