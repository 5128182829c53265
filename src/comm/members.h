/* Filling in a new communicator's ranks, once they are known. Every call needs the engine's lock. */
#ifndef COMM_MEMBERS_H
#define COMM_MEMBERS_H

#include "comm/create.h"

/* Both set creation->shm_handles too, and return false if memory has run out. */

/* From a bootstrap's table. The links to the new ranks must prove `key`, unless it is NULL. */
bool members_from_table(struct creation *creation, const struct bootstrap_entry *table, const struct key *key);

/* From an entry for each rank of the parent or, if the creation lists its members, for each of those. */
bool members_from_split(struct creation *creation, const struct split_entry *entries);

#endif
