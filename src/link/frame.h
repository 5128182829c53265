/* What links carry, and what passes between a link and the message protocol above it. */
#ifndef LINK_FRAME_H
#define LINK_FRAME_H

#include "link/link.h"

enum frame_kind {
    FRAME_EAGER,  /* an envelope, and the start of a payload that needs no CTS */
    FRAME_RTS,    /* an envelope whose payload waits for a CTS; in a FIFO, it may bring a struct cma_source */
    FRAME_CTS,    /* replies to the RTS `token`: send from `offset` up to `bytes` */
    FRAME_DATA,   /* more of the payload of `token`, from the offset `bytes` */
    FRAME_POSTED, /* publishes a receive, whose ticket is `token`; see publish.c */
    FRAME_CREDIT, /* nothing but its `credit` */

    /* These travel on a peer's channel even where there is a FIFO. */
    FRAME_CONTROL, /* `tag` is its kind */
    FRAME_WIREUP,  /* about fabric rails; see net/wireup.c */
    FRAME_GOODBYE, /* the process has no communicator left, and is going */

    /* These have no number, and are never sent again. */
    FRAME_ACK,         /* nothing but its `received_frames` */
    FRAME_PROBE,       /* asks for a reply on the same rail */
    FRAME_PROBE_REPLY, /* shows that the peer is reading; `token` is the probe's */
    FRAME_RAIL_DOWN,   /* `connection` is closed; `tag` says whether the network is to blame */
    FRAME_CHANNEL_KINDS,

    /* From a device, and only in a FIFO. The envelopes bring no payload, and offer to write it to an IPC buffer. */
    FRAME_IPC_EAGER, /* its receive should send a CTS at once, but the payload may come without one */
    FRAME_IPC_RTS,
    FRAME_IPC_DATA, /* the next `bytes` of the payload of `token` are in the slot `tag` of `ipc_header` */
};

struct frame {
    union {
        uint64_t position; /* in a FIFO */
        struct {
            uint32_t number;          /* in a channel */
            uint32_t received_frames; /* a cumulative acknowledgement */
        };
    };
    uint32_t payload; /* bytes that follow */
    uint16_t kind;
    union {
        uint16_t wants_ack; /* in a channel */
        uint16_t bounce;    /* in a FIFO: the bounce buffer that holds the payload, from 1; or 0 */
    };
    union {
        uint32_t token;     /* the sender's number for the message */
        uint32_t is_notice; /* in a control frame */
    };
    union {
        int32_t tag;
        int32_t was_read_refused; /* in a CTS; see cma_allow() */
    };
    union {
        uint64_t mailbox;
        uint64_t ipc_header; /* in a CTS and a FRAME_IPC_DATA, as in struct transfer */
    };
    uint64_t bytes;
    union {
        uint64_t signature; /* in an envelope and a FRAME_POSTED */
        uint64_t ticket;    /* in a FRAME_DATA for a published receive; or 0 */
        uint64_t offset, from_mailbox, nonce,
            connection; /* in a CTS, a control frame, a wireup and a FRAME_RAIL_DOWN */
    };
    int32_t source;
    uint32_t credit; /* returned for eager messages that have been received */
};

static inline size_t frame_bytes(const struct frame *frame)
{
    return sizeof *frame + frame->payload;
}

/* Numbers wrap. */
static inline bool frame_precedes(uint32_t number, uint32_t other)
{
    return (int32_t)(number - other) < 0;
}

enum push { PUSH_FULL, PUSH_COPIED, PUSH_BORROWED };

/* A way to carry frames in order, each once. */
struct link {
    const char *name;
    size_t eager_bytes, credit_bytes;

    /* Sends the frame with up to `bytes` of payload, and sets frame->payload to how many. On entry, that field is the
     * least that it may send. PUSH_BORROWED means that the link still uses the payload, and will complete `owner`. With
     * no `owner`, it must copy. */
    enum push (*push)(struct peer *peer, struct frame *frame, const void *payload, size_t bytes,
                      struct transfer *owner);

    bool (*receive)(struct peer *peer); /* without waiting; returns whether anything had arrived */
    void (*detach)(struct peer *peer, const struct transfer *owner); /* stops using its buffer; may be NULL */
    void (*close)(struct peer *peer);

    /* Only for a link on which each push costs a system call. It may hold back the frame of an `owner` that is not the
     * last in `outgoing`, until this call. */
    void (*uncork)(struct peer *peer);
};

/* Where a transfer is in the protocol, which transfer.h describes. */
enum phase {
    SEND_QUEUED,       /* in `outgoing`, with its envelope to send */
    SEND_AWAITING_CTS, /* in `awaiting_cts` */
    SEND_MOVING,       /* in `outgoing`, with payload to send */
    SEND_COPYING,      /* its next piece has yet to be copied from its device */
    SEND_BORROWED,     /* the link has it all, and still uses the buffer */
    SEND_CANCELLING,   /* an eager send that would be complete, but for its receiver's answer to a cancel */
    RECV_POSTED,
    RECV_UNEXPECTED_RTS,   /* an unexpected message that is only an RTS */
    RECV_AWAITING_CMA,     /* in links.cma_receives */
    RECV_SENDING_CTS,      /* in `outgoing` */
    RECV_MOVING,           /* in `incoming` */
    RECV_UNEXPECTED_WHOLE, /* an unexpected message that has all of its payload */
};

/* A time in which sends from a device do not offer IPC, since one has waited in vain. */
struct backoff {
    double until, seconds;
};

/* The protocol's state toward one peer. */
struct protocol {
    struct list outgoing;      /* transfers with a frame to send, in order */
    struct list awaiting_cts;  /* sends whose RTS has gone */
    struct list incoming;      /* receives that wait for payload */
    struct list published;     /* posted receives that the peer has been told of */
    struct transfer *filling;  /* gets the payload that is arriving; NULL to drop it */
    struct list in_backlogged; /* while there is something to send */
    size_t credit_used;        /* by eager messages to the peer, until it returns that */
    size_t peer_credit_used;   /* the same, by its messages */
    size_t credit_to_return;   /* the part of that whose messages have been received */
    uint32_t next_token, last_ticket;
    uint64_t round_trips; /* RTS frames whose receive was posted, and still had to send a CTS */

    /* Of the sends since the last poll; see link_join_burst(). */
    unsigned burst_sends;
    uint64_t burst_poll;
    double burst_sent_at;

    struct backoff late_receives; /* for eager sends, after a CTS has not come */
    struct backoff full_slots;    /* for all sends, after no slot has been emptied */
};

/* ---- send.c and match.c ---- */

/* Sends the peer's `outgoing` frames and credit, and returns whether any frame went. */
bool protocol_progress(struct peer *peer);

/* Handles a frame's header; false if it breaks the protocol. Its payload must follow before the next header. */
bool message_begin(struct peer *peer, const struct frame *frame);

/* Where the next `bytes` of payload may be written directly, or NULL. */
void *message_buffer(const struct peer *peer, size_t bytes);

/* Where a frame's payload belongs in the buffer of a receive that is matched or published, even before the frame's
 * turn; or NULL. Unless `owner` is NULL, it gets that receive. */
void *message_destination(const struct peer *peer, const struct frame *frame, struct transfer **owner);

/* Delivers the next `bytes` of payload; `data` is NULL if they were written directly. */
void message_fill(struct peer *peer, const void *data, size_t bytes);

/* Handles the next frame in the peer's FIFO, or several that complete short receives. Returns whether there was one. */
bool fifo_receive(struct peer *peer);

/* ---- transfer.c, mailbox.c, publish.c and control.c ---- */

void transfer_complete(struct transfer *transfer, tutti_status status);

/* A NIC's operation has stopped using the buffer, which may complete the transfer. It has counted itself in
 * `borrowers`. */
void transfer_return_buffer(struct transfer *transfer);

/* Has drain_check() run until no NIC has a buffer to give back. */
void drain_watch(struct engine *engine);

void mailbox_remove(const struct mailbox *mailbox);
void publications_drop(struct mailbox *mailbox);
struct control_message *control_create(struct peer *from, const struct frame *frame);

/* Passes a whole control message to the mailbox `id`, or else frees it. */
void control_deliver(struct control_message *control, uint64_t id);

#endif
