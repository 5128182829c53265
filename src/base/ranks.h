/* How texts name ranks. The user knows a process by its global rank, so where a communicator numbers its ranks
 * otherwise, a text gives both numbers. */
#ifndef BASE_RANKS_H
#define BASE_RANKS_H

#include "base/base.h"

enum { NO_GLOBAL_RANK = -1 };

/* The global ranks of a communicator. All zero if they are its own ranks, as they are at first. */
struct rank_map {
    int count;
    int first, stride; /* if there is no table, rank r has first + r * stride */
    int *table;        /* from malloc; a rank that a grow has added has NO_GLOBAL_RANK */
};

/* The global rank to give beside `rank`; NO_GLOBAL_RANK if the map is all zero, or that rank has none. */
int rank_map_get(const struct rank_map *map, int rank);

/* Both return false, and leave `map` as it was, if memory has run out. `global_ranks` is copied. */
bool rank_map_set(struct rank_map *map, const int *global_ranks, int count);

/* For a communicator whose rank r is rank members[r] of its parent, or with NULL, rank r. */
bool rank_map_inherit(struct rank_map *map, const struct rank_map *parent, const int *members, int count);

/* "rank 1 (global rank 3)", or with NO_GLOBAL_RANK "rank 1". It lasts as the result of TEXT() does. */
#define RANK_TEXT(rank, global_rank) text_append_rank(EMPTY_TEXT, rank, global_rank, NULL, 0)

/* "rank 1 (global rank 3, host b, pid 811)", from a struct process_id or a struct peer_info. */
#define RANK_TEXT_AT(rank, global_rank, process) \
    text_append_rank(EMPTY_TEXT, rank, global_rank, (process)->host, (process)->pid)

char *text_append_rank(char text[ERROR_BYTES], int rank, int global_rank, const char *host, int pid);

/* "ranks 1 and 2", or where `map` has more to say, RANK_TEXT() of each. */
#define RANK_PAIR_TEXT(map, first, second) text_append_rank_pair(EMPTY_TEXT, map, first, second)
char *text_append_rank_pair(char text[ERROR_BYTES], const struct rank_map *map, int first, int second);

/* Appends the ranks below `size` for which `chosen` is set, like "rank 3" or "ranks 0-2,4 (global ranks 8-10,12)".
 * The two lists have the same order, with "?" for global ranks that `map` lacks. */
void text_append_ranks(char *text, size_t capacity, const bool *chosen, int size, const struct rank_map *map);

#endif
