/* Messages between ranks, over whichever link reaches the peer. Every call here needs the engine's lock. */
#ifndef LINK_LINK_H
#define LINK_LINK_H

#include "base/base.h"
#include "base/list.h"
#include "base/loop.h"

struct peer; /* a process, this one included */

/* Where one rank of one communicator receives. */
struct mailbox {
    uint64_t id;            /* partly random, so that only those who were told it can send here */
    int rank;               /* the source of what is sent from here */
    int size;               /* no wildcard matches a source of this or more */
    tutti_status status;    /* once it is not TUTTI_OK, transfers end with it, and messages are dropped */
    unsigned claims;        /* so far */
    uint64_t moves;         /* grows with every frame of its transfers */
    struct list posted;     /* receives that no message has matched */
    struct list unexpected; /* messages that no receive has matched */
    struct list moving;     /* all other transfers that are not complete */
    struct list controls;   /* arrived, and not yet taken by the owner */
};

struct mailbox_address {
    struct peer *peer;
    uint64_t id;
};

/* Addresses in a sender's memory: of its payload, and of its name. */
struct cma_source {
    void *buffer, *process;
};

/* A send or a receive. Between two ranks, those of one tag match in the order in which they were started. */
struct transfer {
    /* The caller sets these. */
    void *buffer;
    size_t bytes;       /* to send, or the room to receive */
    int rank;           /* the other side; a receive's may be TUTTI_ANY_SOURCE until it is matched */
    int tag;            /* below TUTTI_ANY_TAG for collectives, whose messages no wildcard matches */
    uint64_t signature; /* a receive takes no data from a send with another, and ends in TUTTI_ERR_MISMATCH */

    const tutti_packer *packer; /* or NULL; with one, `buffer` is a packed address */
    bool is_synchronous;        /* a send that always waits for its receive */

    /* TUTTI_PENDING until the link has let go of the transfer and its buffer. May be read without the lock. */
    _Atomic tutti_status status;
    size_t sent_bytes; /* the length of the message, which is more than `bytes` after TUTTI_ERR_TRUNCATED */

    /* The link's own. */
    struct mailbox *mailbox;
    struct mailbox_address remote;
    struct list in_mailbox, in_peer;
    size_t moved, wanted;
    char *fragment; /* of a send with a packer: its data up to `packed`, from the last multiple of PIECE_BYTES */
    size_t packed;
    struct cma_source origin; /* of a receive that may fetch its payload */
    double stopwatch;         /* the seconds that a receive has spent copying, if it has one */
    uint32_t token;
    uint8_t phase;
    bool eager, is_unexpected, is_fetchable, has_stopwatch;
};

enum { LINK_NETWORK_EAGER_BYTES = 1 << 20, LINK_NETWORK_CREDIT_BYTES = 4 << 20 };

/* A send of up to the link's eager size goes at once, as long as the peer holds less than its credit of unmatched
 * payload. Any other waits for its receive. Either call may complete the transfer before it returns. */
void link_send(struct mailbox *from, struct mailbox_address to, struct transfer *send);
void link_recv(struct mailbox *mailbox, struct transfer *receive);

/* Sends a short message if it can go whole and now, which takes no transfer. */
bool link_send_fast(struct mailbox *from, struct mailbox_address to, int tag, const void *data, size_t bytes);

/* Receives the next frame of the peer's FIFO, if that is the whole of a message that fits `envelope`, and nothing else
 * is under way. It takes no transfer either. The envelope becomes the message's. */
enum fast_recv { FAST_RECV_EMPTY, FAST_RECV_UNFIT, FAST_RECV_DONE };
enum fast_recv link_recv_fast(struct mailbox *mailbox, struct peer *peer, void *buffer, size_t room,
                              tutti_envelope *envelope);

/* Moves what can be moved on all links without waiting, and tells whether anything did. */
bool link_poll(void);

bool mailbox_open(struct mailbox *mailbox);
void mailbox_close(struct mailbox *mailbox);

/* Ends all of the mailbox's transfers, now and later, with `status`. Control messages still flow. */
void mailbox_fail(struct mailbox *mailbox, tutti_status status);

/* With `ticket`, the message gets a new tag that no other has. */
bool mailbox_probe(struct mailbox *mailbox, int source, int tag, tutti_envelope *envelope, int *ticket);

/* Ends a receive with TUTTI_ERR_CANCELLED, unless it is matched. */
void link_cancel(struct transfer *transfer);

/* Whether any transfer of the process is not complete. */
bool link_is_busy(void);

/* A short message about a communicator. It needs no credit and no receive, and reaches a peer that is computing. */
struct control_message {
    struct list in_mailbox;
    struct peer *peer; /* held until control_free() */
    uint64_t sender;   /* the mailbox there */
    int source, kind;  /* the first is -1 if that mailbox is closed */
    size_t bytes;
    _Alignas(16) char data[];
};

/* A control message to a mailbox that is closed is answered with one of this kind. The owner defines the others. */
enum { CONTROL_CLOSED = 0, CONTROL_MAX_BYTES = 64 << 20 };

void link_send_control(const struct mailbox *from, struct mailbox_address to, int kind, const void *data, size_t bytes);
extern _Atomic double link_probed_at; /* when a control message or a rail's probe was last sent, or a probe answered */
void control_free(struct control_message *control);

#endif
