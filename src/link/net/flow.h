/* A flow is a rail over a socket. A peer on this host has one, for control messages. A peer on another host has one for
 * each route (a pair of interfaces), and extra ones where a bond or ECMP may hash them onto different paths. */
#ifndef LINK_NET_FLOW_H
#define LINK_NET_FLOW_H

#include "boot/conn.h"
#include "link/net/rail.h"

struct flow {
    struct rail rail;

    /* tcp.c's. */
    struct descriptor socket;
    struct list in_polled;
    size_t written;      /* of the first fragment in the queue */
    struct frame frame;  /* that is arriving */
    size_t frame_filled; /* its header and payload so far */

    /* flow.c's. */
    struct list in_peer;
    unsigned slot; /* identifies the flow at both ends */
    bool is_extra; /* not the first flow of its route */
    struct route route;
    struct conn *conn; /* its next connection, while that opens */
    struct timer timer;
    double delay, stall_delay; /* before the next attempt to connect; and before the first one after a stall */
    uint64_t carried_before;   /* bytes, at rail.connected_at */
    uint64_t moved_seen;       /* bytes, at the last rebalancing */
    unsigned slow_rebalances;  /* in a row */
    uint64_t route_moved;      /* bytes, at the last check. A route's first flow keeps this and the next two. */
    unsigned busy_checks, rebalances;
};

/* An engine's flows to other hosts. */
struct flows {
    struct list polled;
    int polled_count, extra_count;
    char inbox[16 << 10]; /* for what cannot be received in place */
};

/* ---- tcp.c: frames over a socket. The first five implement struct transport. ---- */

bool tcp_flush(struct rail *rail);
bool tcp_receive(struct rail *rail);
size_t tcp_backlog(struct rail *rail);
struct rail_health tcp_health(struct rail *rail);
void tcp_disconnect(struct rail *rail, bool discards);

/* Connects the rail over `fd`, in place of any earlier socket. False if `fd` is -1. */
bool tcp_attach(struct flow *flow, int fd, uint64_t connection, bool shares_path);

/* Sends and receives once on each flow to another host. Returns whether anything moved. */
bool tcp_poll(struct engine *engine);

/* ---- flow.c: which flows there are, and their connections ---- */

void flow_on_request(struct conn *conn, void *message, size_t bytes); /* the handler of CONN_FLOW */

/* In the arbiter: the id for a conn that it is about to adopt. */
uint64_t flows_new_connection_id(struct peer *peer, const struct conn *conn);

/* Replaces all of the peer's sockets with `conn`. The arbiter then connects the other flows. */
void flows_adopt(struct peer *peer, struct conn *conn, uint64_t connection);

bool flows_are_down(const struct peer *peer);

#endif
