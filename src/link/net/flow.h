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
    double pause; /* before the next try */
    double rest;  /* before the first try after the next break in vain */
    double connected_at;
    uint64_t carried_before;  /* that time */
    uint64_t moved_seen;      /* at the last review */
    unsigned reviews_slow;    /* in a row */
    uint64_t route_moved;     /* at the last round */
    unsigned rounds, reviews; /* with bulk traffic. A route's first flow keeps these three. */
    bool is_spare;            /* not that first one */
};

/* ---- socket.c: frames over a connection ---- */

extern const struct transport tcp_transport;

void sockets_open(void);

/* Takes over the socket, in place of any other. */
void socket_connect(struct flow *flow, int fd, uint64_t connection);

/* For a flow that may share its path with others of the channel, all of which wait for a packet that one loses. */
void socket_avoid_bbr(struct flow *flow);

/* Reads once from each socket on the network that has something, and tells whether anything came. */
bool sockets_poll(void);

/* ---- flow.c: which connections there are ---- */

void flows_open(void);

/* The arbiter's name for a wire that it is about to adopt. */
uint64_t flows_name(struct peer *peer, const struct conn *conn);

/* Takes over a wire in place of all of the peer's sockets. The arbiter then dials the others. */
void flows_adopt(struct peer *peer, struct conn *conn, uint64_t connection);

bool flows_are_down(const struct peer *peer);

/* Called each round while the peer has traffic: adds flows where they may help, and moves those that are slow. */
void flows_review(struct peer *peer);

void flow_reconnect(struct rail *rail);
void flow_destroy(struct rail *rail);

#endif
