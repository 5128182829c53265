/* The process's mailboxes by id, and the control messages that pass between them. */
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
    list_init(&mailbox->controls);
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

struct control_message *control_create(struct peer *from, const struct frame *frame)
{
    struct control_message *control = malloc(sizeof *control + frame->payload);
    if (control) {
        *control = (struct control_message){
            .peer = from, .source = frame->source, .kind = frame->tag, .bytes = frame->payload};
        list_init(&control->in_mailbox);
    }
    return control;
}

void control_free(struct control_message *control)
{
    list_remove(&control->in_mailbox);
    peer_release(control->peer);
    free(control);
}

static void send_control(struct peer *peer, const struct frame *frame, const void *data)
{
    if (peer->info.process != own_info.process) {
        peer_connect(peer, false);
        channel_send_copy(peer, frame, data);
        return;
    }
    struct control_message *control = control_create(peer, frame);
    if (control && control->bytes)
        memcpy(control->data, data, control->bytes);
    if (control)
        control_deliver(control, frame->mailbox, frame->signature);
}

static void reply_closed(const struct control_message *control, uint64_t closed)
{
    struct frame frame = {
        .kind = FRAME_CONTROL, .tag = CONTROL_CLOSED, .mailbox = control->sender, .signature = closed, .source = -1};
    if (control->kind != CONTROL_CLOSED)
        send_control(control->peer, &frame, NULL);
}

void mailbox_close(struct mailbox *mailbox)
{
    mailbox_fail(mailbox, TUTTI_ERR_ABORTED);
    table.entries[mailbox->id & INDEX_MASK] = (struct entry){NULL, table.first_free};
    table.first_free = mailbox->id & INDEX_MASK;
    list_for_each(struct control_message, control, &mailbox->controls, in_mailbox) {
        reply_closed(control, mailbox->id);
        control_free(control);
    }
}

void control_deliver(struct control_message *control, uint64_t id, uint64_t sender)
{
    struct mailbox *mailbox = mailbox_find(id);
    control->sender = sender;
    if (mailbox) {
        control->peer->holds++;
        list_append(&mailbox->controls, &control->in_mailbox);
        peers_tell_listener(control->peer, mailbox);
        return;
    }
    reply_closed(control, id);
    free(control);
}

_Atomic double link_probed_at;

void link_send_control(const struct mailbox *from, struct mailbox_address to, int kind, const void *data, size_t bytes)
{
    struct frame frame = {.payload = (uint32_t)bytes,
                          .kind = FRAME_CONTROL,
                          .tag = kind,
                          .mailbox = to.id,
                          .signature = from->id,
                          .source = from->rank};
    link_probed_at = clock_now();
    send_control(to.peer, &frame, data);
}
