/* Rails over libfabric or UCX. Each is a pair of NICs, one in either process. Needs the engine's lock. */
#ifndef LINK_NET_FABRIC_H
#define LINK_NET_FABRIC_H

#include "link/net/nic.h"

struct endpoint {
    struct rail rail;
    struct nic *nic;

    /* fabric.c's own. */
    struct list in_nic, in_blocked, in_bucket;
    uint64_t connection; /* that messages are taken for, from a little before the rail is connected; or 0 */
    void *remote;
    uint64_t remote_tag; /* of the NIC that `remote` leads to; 0 if there is none */
    struct list waiting; /* sends and reads for which the NIC has had no room */
    struct {
        uint32_t started, highest_seen, finished; /* counts of messages: the first of ours, the others of theirs */
        int sends, borrowed;                      /* operations that have not been given back */
        size_t backlog, payload_bytes;            /* of those sends, and of the payloads either way */
        unsigned probes_while_pending;
        bool has_received;
    } traffic;
    bool has_received; /* in the connection that has just ended */

    /* pairing.c's own. */
    int index;                         /* the same at both ends */
    uint32_t own_attempt, far_attempt; /* the last round of each side */
    uint64_t nonce, far_nonce, far_tag;
    struct control_message *far_address;
    struct timer timer;
    double delay, connected_at, failing_seconds;
    bool was_ever_up;
};

/* ---- fabric.c: frames between two NICs ---- */

bool fabric_flush(struct rail *rail);
bool fabric_receive(struct rail *rail);
size_t fabric_backlog(struct rail *rail);
void fabric_cancel(struct rail *rail);
void fabric_disconnect(struct rail *rail, bool discards);
void fabric_destroy(struct rail *rail);

/* Takes in what has come on each NIC, sends what has waited, and tells whether anything moved. */
bool fabrics_poll(struct engine *engine);

/* From now on it takes the connection's messages, and the first connects its rail. */
bool endpoint_set_remote(struct endpoint *endpoint, uint64_t connection, uint64_t tag, const void *address,
                         size_t address_bytes);
void endpoint_connect(struct endpoint *endpoint);
void endpoint_forget_connection(struct endpoint *endpoint);

/* Closes the NIC, and has each pair on it reconnected. */
void nic_reset(struct nic *nic);

/* ---- pairing.c: which pairs there are, and their connections ---- */

/* Opens the NICs now if TUTTI_TRANSPORTS leaves no other way. Otherwise that waits for a peer on another host. */
tutti_status wireup_prepare(struct engine *engine);

/* Once, when a peer on another host has been connected. */
void wireup_start(struct peer *peer);

/* Takes a frame of the kind FRAME_WIREUP, and takes over its payload. */
void wireup_receive(const struct frame *frame, struct control_message *payload);

#endif
