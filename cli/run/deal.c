/* Round-robin with capacities: the rule that spreads ranks over hosts, and over the objects of a host. */
#include "placement.h"

#include <assert.h>

static int least(int a, int b)
{
    return a < b ? a : b;
}

void deal(struct bin *bins, int bin_count, int turn, int ranks, int *bin_of)
{
    for (int dealt = 0, round = 1; dealt < ranks;) {
        int before = dealt;
        bool can_grow = false;
        for (int i = 0; i < bin_count; i++) {
            struct bin *bin = &bins[i];
            int capacity = bin->limit ? least(bin->slots * round, bin->limit) : bin->slots * round;
            can_grow |= bin->slots && capacity != bin->limit;
            for (int left = least(capacity - bin->used, turn); left > 0 && dealt < ranks; left--) {
                bin_of[dealt++] = i;
                bin->used++;
            }
        }
        assert(dealt > before || can_grow);
        (void)can_grow;
        round += dealt == before;
    }
}
