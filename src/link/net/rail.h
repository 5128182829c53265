/* A rail is one connection that carries frames of a peer's reliable channel: a TCP flow, or a pair of fabric endpoints.
 * A transport is a kind of rail. Every call here needs the engine's lock.
 *
 * The channel numbers, acknowledges, reorders and replays frames. So a transport may deliver frames in any order, and
 * may lose them when its connection breaks. To add a transport (tcp.c and flow.c are an example):
 * 1. Embed a struct rail in the state of a connection, and fill in a struct transport.
 * 2. Once the peer has a link, call rail_add() at both ends, and rail_connect() whenever the connection opens. TCP and
 *    the fabrics start from adopt() in connect.c. wireup.c shows how to exchange addresses over the channel.
 * 3. Poll for arrivals from link_poll(). Watch a descriptor in LOOP_DATA too, so that a sleeping thread wakes.
 * 4. For each frame that arrives, add its size to rail.received, and call channel_begin() with its header and
 *    channel_fill() with its payload. Call channel_end_batch() after the last frame. All three are in channel.h.
 * 5. Call rail_break() when the connection fails. Calls on the channel may do so too, so test rail.state after each. */
#ifndef LINK_NET_RAIL_H
#define LINK_NET_RAIL_H

#include "link/frame.h"

enum {
    BUSY_BYTES = 10 << 10,  /* a smaller backlog may be one packet, whose acknowledgement is merely delayed */
    BULK_BYTES = 256 << 10, /* a rail that moves this much between two checks carries bulk data */
};

/* A frame that is queued, in flight or unacknowledged. */
struct fragment {
    struct list in_channel; /* unless the frame is unnumbered */
    struct list in_rail;    /* until the transport calls channel_release() */
    struct rail *rail;      /* NULL while it waits for a rail */
    const char *payload;
    struct transfer *owner; /* whose buffer `payload` borrows, or NULL */
    bool is_last;           /* its acknowledgement completes `owner` */
    bool is_vital;          /* a destroy or an exit waits for its acknowledgement */
    char *private_copy;     /* of the payload, made when `owner` failed */
    size_t size;            /* of this allocation */
    struct frame frame;
    char copy[]; /* the payload, unless it is borrowed */
};

struct rail_health {
    double latency; /* one way, in seconds; 0 if it is not known */
    bool is_silent; /* the other host's kernel acknowledges nothing; not set for a peer that merely does not read */
};

struct transport {
    const char *name;
    bool is_fabric; /* while such a rail is up, sockets carry only control messages */

    /* Sends fragments from the front of rail.queue without blocking, and moves their bytes from rail.queued to
     * rail.sent. Calls channel_release() for each once it no longer reads it, and may keep it on rail.sending until
     * then. The transport must itself retry what did not fit. Returns whether anything was sent. */
    bool (*flush)(struct rail *rail);

    /* Passes some of what has arrived to the channel without blocking. Returns whether anything had arrived. */
    bool (*receive)(struct rail *rail);

    /* How many bytes of rail.sent are not known to have reached the other host. The rail's rate is derived from it. */
    size_t (*backlog)(struct rail *rail);

    /* Closes the connection. Afterward it touches no fragment, and no buffer but of a transfer in whose `borrowers` it
     * is counted. With `discards`, unsent data will be replayed and may be dropped; else it should be delivered. */
    void (*disconnect)(struct rail *rail, bool discards);

    /* Follows rail_break(). It must lead to rail_connect() or peer_lose() in time. */
    void (*reconnect)(struct rail *rail);

    /* Frees a disconnected rail, when its peer is destroyed. */
    void (*destroy)(struct rail *rail);

    /* Only for a transport that uses memory between its calls, as a NIC does. Stops at once every write to the peer's
     * receives that the rail's earlier connections have begun, and unless `spares_current`, its current one too. */
    void (*cancel)(struct rail *rail, bool spares_current);

    /* Both are optional, and are called at each check: ten times a second while the peer has traffic. */
    struct rail_health (*health)(struct rail *rail);
    void (*rebalance)(struct rail *rail); /* may open more rails, or move slow ones */
};

struct rail {
    const struct transport *transport;
    struct peer *peer;
    struct list in_channel;
    enum { RAIL_DOWN, RAIL_CONNECTING, RAIL_UP } state; /* RAIL_UP from the first frame that arrives on it */
    uint64_t connection;             /* an id that is the same at both ends, and unique between the two processes */
    char interface[32], far_end[64]; /* the transport sets these for the log, like "eth1" and "10.0.0.2" */
    struct list queue, sending;      /* fragments */
    uint64_t queued, sent, received; /* bytes, headers included */
    int distance;     /* a rail carries frames only while none of a lower distance is up; 0 for sockets */
    double line_rate; /* bytes a second; 0 if it is not known */
    size_t window;    /* the bytes that it may have in flight; 0 if the kernel sees to that */
    bool is_corked;   /* its queue waits for channel_uncork(), and not for room */

    /* rail.c's. */
    double latency, sampled_at;
    double busy_bytes, busy_seconds; /* sums that decay, whose ratio is the rate */
    uint64_t drained;                /* `sent` less the backlog, at `sampled_at` */
    bool was_busy;

    /* failover.c's. */
    double connected_at;
    const char *suspected_cause;          /* of a break, which is reported only once the peer proves to be alive */
    unsigned failures;                    /* reported so far */
    bool is_faulty, awaits_reply;         /* a failure is reported, and has not healed; a probe is outstanding */
    uint64_t drained_seen, received_seen; /* at the last check */
    int missed_probes, silent_checks;     /* in a row */
    bool is_silent;                       /* by transport.health, for SILENT_CHECKS in a row */
};

/* ---- rail.c: choosing among a peer's rails ---- */

/* Adds a zeroed rail to the peer, which keeps it until the peer is destroyed. */
void rail_add(struct peer *peer, struct rail *rail, const struct transport *transport);

/* The rail that would deliver *bytes first, or NULL if none is up. It may lower *bytes to that rail's share. */
struct rail *rails_choose(struct peer *peer, size_t *bytes);

/* The same for a control frame, which prefers a socket: the frame may be about a fabric, and a fabric delivers nothing
 * once the sender has exited. */
struct rail *rails_choose_socket(struct peer *peer, size_t bytes);

void rail_sample_rate(struct rail *rail, double now);
void rail_reset_rate(struct rail *rail);
void rails_raise_idle_rates(struct peer *peer);

/* Has rails_check() visit the peer until its rails are idle. */
void rails_watch(struct peer *peer);

/* Calls transport.cancel for each of the peer's rails, and spares the current connection of `spared`. */
void rails_cancel(struct peer *peer, const struct rail *spared);

/* ---- failover.c: a rail's states, and finding rails that have failed ---- */

/* The transport is ready to send on a rail that was down. */
void rail_connect(struct rail *rail, uint64_t connection);

/* Disconnects the rail, and replays its frames on the other rails. rail_break() also tells the peer, and calls
 * transport.reconnect. `cause` is a static string, or NULL if the network is not to blame. */
void rail_close(struct rail *rail);
void rail_break(struct rail *rail, const char *cause);

/* Logs a warning, unless the rail is faulty already. */
void rail_report_fault(struct rail *rail, const char *cause);

/* Probes each rail that is up and has no probe outstanding. Returns whether there was such a rail. */
bool rails_probe(struct peer *peer);

/* For channel_begin(): the first frame has arrived; and a frame of the kind FRAME_ACK or later has. */
void rail_mark_up(struct rail *rail);
void rail_handle_unnumbered(struct rail *rail, const struct frame *frame);

/* Disconnects the peer's rails for good. What a socket has accepted is still delivered. */
void rails_close(struct peer *peer);

void rails_check(struct timer *check_timer);

#endif
