/* Control messages. Even on one host they use the reliable channel, whose socket wakes the service thread. */
#include "link/peer.h"

#include <stdlib.h>
#include <string.h>

struct control_message *control_create(struct peer *from, const struct frame *frame)
{
    struct control_message *control = malloc(sizeof *control + frame->payload);
    if (control) {
        *control = (struct control_message){.peer = from,
                                            .sender = frame->from_mailbox,
                                            .source = frame->source,
                                            .kind = frame->tag,
                                            .bytes = frame->payload};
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
    if (!peer->is_self) {
        channel_send_copy(peer, frame, data);
        return;
    }
    struct control_message *control = control_create(peer, frame);
    if (control && control->bytes)
        memcpy(control->data, data, control->bytes);
    if (control)
        control_deliver(control, frame->mailbox);
}

static void reply_closed(const struct control_message *control, uint64_t closed)
{
    struct frame frame = {.kind = FRAME_CONTROL,
                          .is_notice = true,
                          .tag = CONTROL_CLOSED,
                          .mailbox = control->sender,
                          .from_mailbox = closed,
                          .source = -1};
    if (control->kind != CONTROL_CLOSED)
        send_control(control->peer, &frame, "");
}

void mailbox_close(struct mailbox *mailbox)
{
    mailbox_fail(mailbox, TUTTI_ERR_ABORTED);
    mailbox_remove(mailbox);
    publications_drop(mailbox);
    list_for_each(struct control_message, control, &mailbox->controls, in_mailbox) {
        reply_closed(control, mailbox->id);
        control_free(control);
    }
}

void control_deliver(struct control_message *control, uint64_t id)
{
    struct engine *engine = control->peer->engine;
    struct mailbox *mailbox = mailbox_find(engine, id);
    if (mailbox) {
        peer_retain(control->peer);
        list_append(&mailbox->controls, &control->in_mailbox);
        engine->links->listener(engine, control->peer, mailbox);
    } else {
        reply_closed(control, id);
        free(control);
    }
}

static void send_from(const struct mailbox *from, struct mailbox_address to, int kind, const void *data, size_t bytes,
                      bool is_notice)
{
    struct frame frame = {.payload = (uint32_t)bytes,
                          .kind = FRAME_CONTROL,
                          .is_notice = is_notice,
                          .tag = kind,
                          .mailbox = to.id,
                          .from_mailbox = from->id,
                          .source = from->rank};
    from->engine->pinged_at = clock_now();
    send_control(to.peer, &frame, data);
}

void link_send_control(const struct mailbox *from, struct mailbox_address to, int kind, const void *data, size_t bytes)
{
    peer_connect(to.peer, false);
    send_from(from, to, kind, data, bytes, false);
}

void link_leave_notice(const struct mailbox *from, struct mailbox_address to, int kind, const void *data, size_t bytes)
{
    send_from(from, to, kind, data, bytes, true);
}

void link_send_notice(const struct mailbox *from, struct mailbox_address to, int kind, const void *data, size_t bytes)
{
    if (!to.peer->link)
        peer_schedule_connect(to.peer, 0);
    link_leave_notice(from, to, kind, data, bytes);
}
