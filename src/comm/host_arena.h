/* Giving the ranks of a bootstrap their host's arena, where a host has too many of them to connect each pair. The
 * host's first rank creates the arena, and its file goes down a tree of the host's ranks. Needs the engine's lock. */
#ifndef COMM_HOST_ARENA_H
#define COMM_HOST_ARENA_H

#include "boot/handover.h"
#include "comm/comm.h"

struct host_arena_setup {
    tutti_comm *comm; /* NULL until it is opened */
    struct handover handover;
    const struct key *key; /* NULL unless the ranks need the arena */
    bool is_mapped;
    int relays; /* while it awaits the arena: the ranks between the host's first and this one */
};

/* Before the bootstrap, since another rank may have its table first. */
void host_arena_open(struct host_arena_setup *setup, tutti_comm *comm);

/* Once the members are known. `key` is that of their links. */
void host_arena_start(struct host_arena_setup *setup, const struct key *key);

/* Does what can be done now. TUTTI_OK means that the ranks need no such arena, or that this rank and its children have
 * it, and then `shm_handles` are in it. With TUTTI_PENDING, *awaited is the rank that this one waits for. An
 * error is this rank's own, and comes with a last error. */
tutti_status host_arena_progress(struct host_arena_setup *setup, uint64_t *shm_handles, int *awaited);

void host_arena_close(struct host_arena_setup *setup);

#endif
