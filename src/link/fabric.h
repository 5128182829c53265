/* Rails over libfabric or UCX. Each is a pair of ports, one in either process. Needs the engine's lock. */
#ifndef LINK_FABRIC_H
#define LINK_FABRIC_H

#include "link/port.h"

struct pair {
    struct rail rail;
    struct port *port;

    /* fabric.c's own. */
    struct list in_port, in_blocked, in_bucket;
    uint64_t connection; /* that messages are taken for, from a little before the rail is connected; or 0 */
    void *remote;
    uint64_t remote_tag; /* of the port that `remote` leads to; 0 if there is none */
    struct list waiting; /* sends and reads for which the port has had no room */
    struct {
        uint32_t begun, highest_seen, finished; /* counts of messages: the first of ours, the others of theirs */
        int sends, borrowed;                    /* operations that have not been given back */
        size_t backlog, payload_bytes;          /* of those sends, and of the payloads either way */
        unsigned doubts;
        bool is_heard;
    } traffic;
    bool has_carried; /* in the connection that has just ended */

    /* pairing.c's own. */
    int index;              /* the same at both ends */
    uint32_t called, heard; /* the last round of each side */
    uint64_t nonce, far_nonce, far_tag;
    struct notice *far_address;
    struct timer timer;
    double pause, connected_at, futile_seconds;
    bool has_flowed;
};

/* ---- fabric.c: frames between two ports ---- */

void fabrics_open(void);
void fabrics_close(void);

/* Closes every port for good, before the libraries' destructors run. What is still to be sent goes over TCP. */
void fabrics_retire(void);
bool fabrics_are_retired(void);

/* Takes in what has come on each port, sends what has waited, and tells whether anything moved. */
bool fabrics_poll(void);

/* NULL if out of memory. */
struct pair *pair_create(struct peer *peer, struct port *port);

/* From now on it takes the connection's messages, and the first connects its rail. */
bool pair_aim(struct pair *pair, uint64_t connection, uint64_t tag, const void *address, size_t address_bytes);
void pair_forget_connection(struct pair *pair);

/* Closes the port, and has each pair on it mended. */
void port_reset(struct port *port);

/* ---- pairing.c: which pairs there are, and their connections ---- */

/* Opens the ports now if TUTTI_TRANSPORTS leaves no other way. Otherwise that waits for a peer on another host. */
tutti_status pairings_prepare(void);

/* Once, when a peer on another host has been connected. */
void pairing_greet(struct peer *peer);

/* Takes a frame of the kind FRAME_PAIRING, and takes over its payload. */
void pairing_hear(const struct frame *frame, struct notice *payload);

void pair_connect(struct pair *pair);
void pair_mend(struct rail *rail);

#endif
