/* SplitMix64, by Steele, Lea and Flood. */
#include "chance.h"

#include <math.h>

static uint64_t state;

void chance_seed(uint64_t seed)
{
    state = hash_mix(0, seed);
}

uint64_t chance_word(void)
{
    uint64_t word = state += 0x9e3779b97f4a7c15U;
    word = (word ^ word >> 30) * 0xbf58476d1ce4e5b9U;
    word = (word ^ word >> 27) * 0x94d049bb133111ebU;
    return word ^ word >> 31;
}

int pick(int least, int most)
{
    return least + (int)((chance_word() >> 32) * (uint64_t)(most - least + 1) >> 32);
}

bool one_in(int n)
{
    return pick(1, n) == 1;
}

double pick_scale(double least, double most)
{
    return least * pow(most / least, (double)(chance_word() >> 11) * 0x1p-53);
}
