#include "base/ranks.h"

#include <stdlib.h>
#include <string.h>

int rank_map_get(const struct rank_map *map, int rank)
{
    if (rank < 0 || rank >= map->count)
        return NO_GLOBAL_RANK;
    return map->table ? map->table[rank] : map->first + rank * map->stride;
}

/* Frees `table`, unless the map needs it. The rows and columns of a grid of ranks are evenly spaced, and do not. */
static void adopt(struct rank_map *map, int *table, int count)
{
    assert(count > 0);
    int first = table[0], stride = count > 1 && first >= 0 && table[1] >= 0 ? table[1] - first : 1;
    bool is_even = true;
    for (int rank = 0; rank < count && is_even; rank++)
        is_even = table[rank] >= 0 && table[rank] == first + (int64_t)rank * stride;
    free(map->table);
    if (!is_even) {
        *map = (struct rank_map){count, .table = table};
        return;
    }
    *map = first == 0 && stride == 1 ? (struct rank_map){0} : (struct rank_map){count, first, stride};
    free(table);
}

bool rank_map_set(struct rank_map *map, const int *global_ranks, int count)
{
    int *table = malloc((size_t)count * sizeof *table);
    if (table)
        adopt(map, memcpy(table, global_ranks, (size_t)count * sizeof *table), count);
    return table;
}

bool rank_map_inherit(struct rank_map *map, const struct rank_map *parent, const int *members, int count)
{
    int *table = calloc((size_t)count, sizeof *table);
    if (!table)
        return false;
    for (int rank = 0; rank < count; rank++) {
        int in_parent = members ? members[rank] : rank;
        table[rank] = parent->count ? rank_map_get(parent, in_parent) : in_parent;
    }
    adopt(map, table, count);
    return true;
}

/* ---- Text ---- */

char *text_append_rank(char text[ERROR_BYTES], int rank, int global_rank, const char *host, int pid)
{
    text_append(text, ERROR_BYTES, "rank %d", rank);
    if (global_rank >= 0)
        text_append(text, ERROR_BYTES, " (global rank %d%s", global_rank, host ? ", " : ")");
    if (host)
        text_append(text, ERROR_BYTES, "%shost %s, pid %d)", global_rank >= 0 ? "" : " (", host, pid);
    return text;
}

char *text_append_rank_pair(char text[ERROR_BYTES], const struct rank_map *map, int first, int second)
{
    if (!map->count)
        return text_append(text, ERROR_BYTES, "ranks %d and %d", first, second);
    return text_append(text, ERROR_BYTES, "%s and %s", RANK_TEXT(first, rank_map_get(map, first)),
                       RANK_TEXT(second, rank_map_get(map, second)));
}

/* Numbers as runs, like "0-2,4". A number below 0 is unknown, and a run of those is one "?". */
struct number_list {
    char text[200]; /* leaves room for the rest of a message */
    int count, known;
    int first, last; /* of the run that is not in `text` yet */
};

static void end_run(struct number_list *list)
{
    if (!list->count)
        return;
    text_append(list->text, sizeof list->text, list->first < 0 ? "%s?" : "%s%d", *list->text ? "," : "", list->first);
    if (list->last > list->first)
        text_append(list->text, sizeof list->text, "-%d", list->last);
}

static void add_number(struct number_list *list, int number)
{
    bool extends = list->count && (list->last < 0 ? number < 0 : number > 0 && number - 1 == list->last);
    if (!extends) {
        end_run(list);
        list->first = number;
    }
    list->last = number < 0 ? list->first : number;
    list->count++;
    list->known += number >= 0;
}

void text_append_ranks(char *text, size_t capacity, const bool *chosen, int size, const struct rank_map *map)
{
    struct number_list own = {0}, global = {0};
    for (int rank = 0; rank < size; rank++) {
        if (chosen[rank]) {
            add_number(&own, rank);
            add_number(&global, rank_map_get(map, rank));
        }
    }
    end_run(&own);
    end_run(&global);
    const char *noun = own.count == 1 ? "rank" : "ranks";
    text_append(text, capacity, "%s %s", noun, own.text);
    if (global.known)
        text_append(text, capacity, " (global %s %s)", noun, global.text);
}
