/* Handing a file down a tree of ranks on one host, so that none talks to more than its neighbours. Every call needs the
 * engine's lock. */
#ifndef BOOT_HANDOVER_H
#define BOOT_HANDOVER_H

#include "boot/conn.h"

struct handover;

/* Called in the service thread whenever a file has arrived or has been delivered, or a delivery has failed. */
typedef void handover_listener(struct handover *handover);

/* One rank's part. */
struct handover {
    struct engine *engine;
    uint64_t token; /* a secret by which the sender names this rank */
    handover_listener *listener;
    bool has_arrived;
    struct descriptor file; /* closed after an arrival if this process had no descriptor for it */
    struct list in_all, deliveries;
};

/* From now on, a file may arrive. A root instead opens handover->file itself. */
void handover_open(struct engine *engine, struct handover *handover, uint64_t token, handover_listener *listener);

/* Starts to deliver the file to the rank that has `token` in `process`. False if out of memory. */
bool handover_send(struct handover *handover, uint64_t process, const struct key *key, uint64_t token, int rank);

/* TUTTI_OK once each receiver has the file, has no use for it or has exited. Otherwise *rank is one that has not, and
 * the result is TUTTI_PENDING, or an error that comes with a last error. */
tutti_status handover_status(const struct handover *handover, int *rank);

void handover_close(struct handover *handover);

/* The handler of CONN_HANDOVER. */
void handover_receive(struct conn *conn, void *message, size_t bytes);

#endif
