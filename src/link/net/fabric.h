/* An endpoint is a rail over libfabric or UCX, from a local NIC to one of a peer's. Needs the engine's lock. */
#ifndef LINK_NET_FABRIC_H
#define LINK_NET_FABRIC_H

#include "link/net/nic.h"

enum { MIN_WINDOW = 256 << 10 }; /* and the first */

struct endpoint {
    struct rail rail;
    struct nic *nic;

    /* fabric.c's. */
    struct list in_nic, in_blocked, in_bucket;
    uint64_t connection; /* whose messages are accepted, or 0. It is set a little before the rail connects. */
    void *remote;        /* the driver's handle of the peer's NIC */
    uint64_t remote_tag; /* that NIC's tag; 0 if there is no `remote` */
    struct list waiting; /* sends and reads for which the NIC has had no room */
    struct bounce_cache bounce_buffers;  /* for sends */
    struct {                             /* of the current connection */
        uint32_t started;                /* the serial number of the last message sent */
        uint32_t highest_seen, finished; /* the highest serial number received; and how many messages came whole */
        int sends, borrowed;             /* pending operations: sends, and receives into borrowed memory */
        size_t backlog, payload_bytes;   /* of those sends; and of the pending payloads in both directions */
        unsigned probes_while_pending;
    } traffic;

    /* wireup.c's. */
    int index;                         /* in peer.endpoints, at both ends */
    uint32_t own_attempt, far_attempt; /* in each side's last WIREUP_REQUEST */
    uint64_t nonce, far_nonce, far_tag;
    struct control_message *far_address;
    struct timer timer;
    double delay, failing_seconds;
    bool has_received, was_ever_up; /* a message has arrived: since the last reconnect; and before it */
};

/* ---- fabric.c: frames between two NICs. The first six implement struct transport. ---- */

bool fabric_flush(struct rail *rail);
bool fabric_receive(struct rail *rail);
size_t fabric_backlog(struct rail *rail);
void fabric_cancel(struct rail *rail, bool spares_current);
void fabric_disconnect(struct rail *rail, bool discards);
void fabric_destroy(struct rail *rail);

/* Handles each NIC's completions, and retries blocked sends. Returns whether anything moved. */
bool fabrics_poll(struct engine *engine);

/* Accepts the messages of `connection` from the NIC in far_address. The first of them connects the rail. */
bool endpoint_accept(struct endpoint *endpoint, uint64_t connection);
void endpoint_forget_connection(struct endpoint *endpoint);

/* Closes the NIC, and has each of its endpoints reconnect, which opens it again. */
void nic_reset(struct nic *nic);

/* ---- drain.c ---- */

void drain_check(struct timer *drain_timer);

/* ---- wireup.c: which endpoints there are, and their connections ---- */

/* Called once for each peer on another host, when it is first connected. */
void wireup_start(struct peer *peer);

/* Handles a FRAME_WIREUP, and frees or keeps its payload. */
void wireup_receive(const struct frame *frame, struct control_message *payload);

#endif
