/* The process's mailboxes by id, and the notices that pass between them. */
#include "link/peer.h"

#include <stdlib.h>
#include <string.h>

enum { INDEX_BITS = 20, INDEX_MASK = (1 << INDEX_BITS) - 1 }; /* the rest of an id is random */

struct entry {
    struct mailbox *mailbox;
    size_t next_free;
};

static struct {
    struct entry *entries;
    size_t count, first_free;
} table;

struct mailbox *mailbox_find(uint64_t id)
{
    struct mailbox *mailbox = (id & INDEX_MASK) < table.count ? table.entries[id & INDEX_MASK].mailbox : NULL;
    return mailbox && mailbox->id == id ? mailbox : NULL;
}

static bool grow_table(void)
{
    size_t count = max_size(2 * table.count, 16);
    struct entry *entries = count <= INDEX_MASK + 1 ? realloc(table.entries, count * sizeof *entries) : NULL;
    if (!entries)
        return false;
    for (table.entries = entries; table.count < count; table.count++)
        entries[table.count] = (struct entry){NULL, table.count + 1};
    return true;
}

bool mailbox_open(struct mailbox *mailbox)
{
    if (table.first_free == table.count && !grow_table())
        return false;
    struct entry *entry = &table.entries[table.first_free];
    *mailbox = (struct mailbox){.id = (random_word() | 1) << INDEX_BITS | table.first_free, .rank = -1};
    list_init(&mailbox->posted);
    list_init(&mailbox->unexpected);
    list_init(&mailbox->moving);
    list_init(&mailbox->notices);
    table.first_free = entry->next_free;
    entry->mailbox = mailbox;
    return true;
}

void mailboxes_open(void)
{
    memset(&table, 0, sizeof table);
}

void mailboxes_close(void)
{
    free(table.entries);
}

struct notice *notice_create(struct peer *from, const struct frame *frame)
{
    struct notice *notice = malloc(sizeof *notice + frame->payload);
    if (notice) {
        *notice = (struct notice){.peer = from, .source = frame->source, .kind = frame->tag, .bytes = frame->payload};
        list_init(&notice->in_mailbox);
    }
    return notice;
}

void notice_free(struct notice *notice)
{
    list_remove(&notice->in_mailbox);
    peer_release(notice->peer);
    free(notice);
}

static void post_notice(struct peer *peer, const struct frame *frame, const void *data)
{
    if (peer->card.process != own_card.process) {
        peer_connect(peer, false);
        stream_post(peer, frame, data);
        return;
    }
    struct notice *notice = notice_create(peer, frame);
    if (notice && notice->bytes)
        memcpy(notice->data, data, notice->bytes);
    if (notice)
        notice_deliver(notice, frame->mailbox, frame->signature);
}

static void bounce(const struct notice *notice, uint64_t closed)
{
    struct frame frame = {
        .kind = FRAME_NOTICE, .tag = NOTICE_CLOSED, .mailbox = notice->sender, .signature = closed, .source = -1};
    if (notice->kind != NOTICE_CLOSED)
        post_notice(notice->peer, &frame, NULL);
}

void mailbox_close(struct mailbox *mailbox)
{
    mailbox_fail(mailbox, TUTTI_ERR_ABORTED);
    table.entries[mailbox->id & INDEX_MASK] = (struct entry){NULL, table.first_free};
    table.first_free = mailbox->id & INDEX_MASK;
    list_for_each(struct notice, notice, &mailbox->notices, in_mailbox) {
        bounce(notice, mailbox->id);
        notice_free(notice);
    }
}

void notice_deliver(struct notice *notice, uint64_t id, uint64_t sender)
{
    struct mailbox *mailbox = mailbox_find(id);
    notice->sender = sender;
    if (mailbox) {
        notice->peer->holds++;
        list_append(&mailbox->notices, &notice->in_mailbox);
        peers_tell_listener(notice->peer, mailbox);
        return;
    }
    bounce(notice, id);
    free(notice);
}

_Atomic double link_asked_at;

void link_notify(const struct mailbox *from, struct mailbox_address to, int kind, const void *data, size_t bytes)
{
    struct frame frame = {.payload = (uint32_t)bytes,
                          .kind = FRAME_NOTICE,
                          .tag = kind,
                          .mailbox = to.id,
                          .signature = from->id,
                          .source = from->rank};
    link_asked_at = clock_now();
    post_notice(to.peer, &frame, data);
}
