/* A simulated clock and network for engines in one thread. Frames take a random time, so they arrive in any order. */
#ifndef NETWORK_H
#define NETWORK_H

#include "base/engine.h"

enum { MAX_ENGINES = 16 };

/* Starts that many engines, each a host of its own. All that follows is a function of the seed. */
struct engine *const *network_open(int count, uint64_t seed);

/* Stops the engines, whose communicators must have been destroyed. Returns a hash of all frames and their times. */
uint64_t network_close(void);

double network_now(void);

/* Delivers the next frame or lets a little time pass, and gives each engine a turn. */
void network_step(void);

/* The connection between two engines breaks, and loses what is on it. */
void network_break(int a, int b);

/* To the other engines, this one's process has exited. */
void network_kill(int victim);

#endif
