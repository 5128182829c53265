/* The one source of randomness. Every choice of a run comes from here, so the seed repeats the run. */
#ifndef CHANCE_H
#define CHANCE_H

#include "base/base.h"

void chance_seed(uint64_t seed);
uint64_t chance_word(void);

/* True once in `n` times. */
bool one_in(int n);

/* From `least` to `most`, both included. */
int pick(int least, int most);

/* From `least` to `most`, with every order of magnitude as likely as any other. */
double pick_scale(double least, double most);

#endif
