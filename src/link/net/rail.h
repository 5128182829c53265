/* A rail is one connection that carries frames of a peer's channel: a TCP flow, or a pair of fabric endpoints. This
 * file chooses among a peer's rails, and finds those that have failed. Needs the engine's lock. */
#ifndef LINK_NET_RAIL_H
#define LINK_NET_RAIL_H

#include "link/frame.h"

enum {
    RAIL_NAME_BYTES = 32,
    BUSY_BYTES = 10 << 10, /* a smaller backlog may be one packet, whose acknowledgement is merely delayed */
    BULK_BYTES = 256 << 10,
};

static const double check_seconds = 0.1;

/* A frame on its way out. */
struct fragment {
    struct list in_channel;
    struct list in_rail; /* while a transport has yet to finish with it */
    struct rail *rail;   /* that it was given to; NULL while it needs one */
    const char *payload;
    struct transfer *owner; /* of a payload that is borrowed */
    bool is_last;           /* of the owner's */
    char *private_copy;
    size_t size; /* of this allocation */
    struct frame frame;
    char copy[];
};

struct rail_health {
    double latency; /* one way, in seconds; 0 if it is not known */
    bool is_silent; /* the other host acknowledges nothing. A peer that does not read is not that. */
};

/* A kind of rail. It may deliver frames in any order, and hands them to channel_begin() and channel_fill(). */
struct transport {
    const char *name;
    bool is_fabric; /* fabrics carry messages in preference to sockets */

    /* Sends fragments from the front of `queue`, and tells whether anything went. It calls channel_release() with each
     * once it no longer reads it, and may keep it on `sending` until then. */
    bool (*flush)(struct rail *rail);

    /* Takes in some of what has come, and tells whether anything had. */
    bool (*receive)(struct rail *rail);

    /* How many of the bytes counted in `sent` are not known to have reached the other host. */
    size_t (*backlog)(struct rail *rail);

    struct rail_health (*health)(struct rail *rail); /* may be NULL */

    /* Ends every use of borrowed payloads and of lasting rooms, with rail_break() if there is any. NULL for a transport
     * that touches memory only during its own calls. */
    void (*cancel)(struct rail *rail);

    /* After this it touches no fragment and no room. With `discards`, what is still unsent had better stay so. */
    void (*disconnect)(struct rail *rail, bool discards);

    /* After rail_break(): sees to it that the rail is connected again, or the peer is lost. */
    void (*reconnect)(struct rail *rail);

    void (*rebalance)(struct rail *rail); /* called ten times a second while the peer has traffic; may be NULL */
    void (*destroy)(struct rail *rail);
};

struct rail {
    const struct transport *transport;
    struct peer *peer;
    struct list in_channel;
    enum { RAIL_DOWN, RAIL_CONNECTING, RAIL_UP } state; /* it flows once the peer has been heard on it */
    uint64_t connection;             /* both ends know it by this, and no other of theirs has had the same */
    char interface[RAIL_NAME_BYTES]; /* this end's, like "eth1" or "mlx5_0:1" */
    char far_end[64];                /* an address, for people */

    struct list queue, sending; /* fragments */
    size_t queued;              /* bytes of `queue` that are not yet counted in `sent` */
    uint64_t sent, received;    /* the transport keeps these three, headers included */

    unsigned failures, recoveries; /* it is at fault while they differ */

    /* rail.c's own. */
    const char *suspected_cause; /* the cause of a break, which is a fault only if the peer outlives it */
    double latency, sampled_at;
    double busy_bytes, busy_seconds; /* sums that decay, whose ratio is its rate */
    uint64_t drained;                /* when it was last gauged */
    bool was_busy, awaits_reply;
    uint64_t drained_seen, received_seen; /* at the last inspection */
    int missed_probes, silent_checks;
};

/* Updates the estimates of a rail's rate: from its backlog; as it connects; and of rails that are left idle. */
void rail_sample_rate(struct rail *rail, double now);
void rail_reset_rate(struct rail *rail);
void rails_raise_idle_rates(struct peer *peer);

/* Puts a rail that is all zero among the peer's, where it stays until the peer is destroyed. */
void rail_add(struct peer *peer, struct rail *rail, const struct transport *transport);

/* The transport is ready to send on a rail that was down. */
void rail_connect(struct rail *rail, uint64_t connection);

/* Disconnects the rail, and gives its frames to the others. */
void rail_close(struct rail *rail);

/* The same, tells the peer, and has it reconnected. `cause` must last, and is NULL if the network is not to blame. */
void rail_break(struct rail *rail, const char *cause);

/* The rail that would deliver that many bytes first, or NULL if none flows. It may lower *bytes to that rail's share. A
 * fabric's rails are preferred to sockets. */
struct rail *rails_choose(struct peer *peer, size_t *bytes);

/* The same for a frame that is no part of a message. A socket is preferred: a fabric may be what the frame is about,
 * and delivers nothing once its process has gone. */
struct rail *rails_choose_socket(struct peer *peer, size_t bytes);

/* Whether a frame that is too long for a fabric waits for a rail, and so holds up all behind it. */
bool rails_need_socket(const struct peer *peer);

bool rail_is_fabric(const struct rail *rail);

/* Warns of it, unless it is at fault already. */
void rail_report_fault(struct rail *rail, const char *cause);

/* Probes each rail that flows, unless it owes an answer already. */
void rails_probe(struct peer *peer);

/* Whether a rail flows that has answered its last probe. It probes them anew. */
bool rails_have_replied(struct peer *peer);

/* For the channel: a frame has come on the rail; and it was a probe, an answer or word of a cut. */
void rail_mark_up(struct rail *rail);
void rail_handle_unnumbered(struct rail *rail, const struct frame *frame);

/* Has the peer's rails inspected until they have nothing under way. */
void rails_watch(struct peer *peer);

/* Whether its transport has found it silent for a while. It is still connected. */
bool rail_is_silent(const struct rail *rail);

/* Has each of the peer's rails withdraw, but for that one. */
void rails_cancel(struct peer *peer, const struct rail *except);

/* Disconnects them for good. What a socket has taken is still delivered. */
void rails_close(struct peer *peer);
void rails_destroy(struct peer *peer);

/* The callback of links.inspect_timer. */
void rails_check(struct timer *timer);

#endif
