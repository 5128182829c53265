/* Rails that are sockets. A peer on this host has one, for control messages. A peer on another has one for each pair of
 * interfaces, and several where a bond or routers may hash them onto different paths. */
#ifndef LINK_NET_FLOW_H
#define LINK_NET_FLOW_H

#include "boot/conn.h"
#include "link/net/rail.h"

struct flow {
    struct rail rail;

    /* socket.c's own. */
    struct descriptor socket;
    struct list in_polled;
    size_t written;      /* of the first fragment in the queue */
    struct frame frame;  /* that is arriving */
    size_t frame_filled; /* its header and payload so far */

    /* flow.c's own. */
    unsigned slot; /* the same at both ends */
    struct route route;
    struct conn *conn; /* dialled, to be its next connection */
    struct timer timer;
    double delay;       /* before the next try */
    double stall_delay; /* before the first try after the next break in vain */
    double connected_at;
    uint64_t carried_before;          /* that time */
    uint64_t moved_seen;              /* at the last review */
    unsigned slow_rebalances;         /* in a row */
    uint64_t route_moved;             /* at the last round */
    unsigned busy_checks, rebalances; /* with bulk traffic. A route's first flow keeps these three. */
    bool is_extra;                    /* not that first one */
};

/* ---- socket.c: frames over a connection ---- */

bool tcp_flush(struct rail *rail);
bool tcp_receive(struct rail *rail);
size_t tcp_backlog(struct rail *rail);
struct rail_health tcp_health(struct rail *rail);
void tcp_disconnect(struct rail *rail, bool discards);

/* Takes over the socket, in place of any other. False if `fd` is -1. */
bool tcp_attach(struct flow *flow, int fd, uint64_t connection);

/* For a flow that may share its path with others of the channel, all of which wait for a packet that one loses. */
void tcp_avoid_bbr(struct flow *flow);

/* Reads once from each socket on the network that has something, and tells whether anything came. */
bool tcp_poll(struct engine *engine);

/* ---- flow.c: which connections there are ---- */

/* The first message of a CONN_FLOW. */
void flow_on_request(struct conn *conn, void *message, size_t bytes);

/* The arbiter's name for a wire that it is about to adopt. */
uint64_t flows_new_connection_id(struct peer *peer, const struct conn *conn);

/* Takes over a wire in place of all of the peer's sockets. The arbiter then dials the others. */
void flows_adopt(struct peer *peer, struct conn *conn, uint64_t connection);

bool flows_are_down(const struct peer *peer);

#endif
