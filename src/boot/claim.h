/* A rank's children inherit the launcher's variables, and must not join the job in its place. So a process that has
 * joined claims those variables. */
#ifndef BOOT_CLAIM_H
#define BOOT_CLAIM_H

#include "base/base.h"

/* `key` is a hash of the variables that give this process its rank. If no other job can have the same, the claim holds
 * against all processes of the host, and so against orphans. Otherwise it holds against this one's descendants. */
void claim_take(uint64_t key, bool is_unique, bool lasts_until_exit);

/* The engine stops, and must leave no descriptor behind. Keeps a claim that lasts until exit. */
void claim_release(void);

/* Whether another process's claim holds against this one. */
bool claim_is_taken(uint64_t key);

#endif
