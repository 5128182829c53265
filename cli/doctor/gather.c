/* Gathers what several checks need to know of the job: values from all ranks, hosts, and counters. */
#include "doctor.h"

#include <stdlib.h>
#include <string.h>

tutti_status gather_json(tutti_comm *comm, const json_t *own, json_t *all)
{
    size_t size = tutti_comm_rank(comm) == 0 ? (size_t)tutti_comm_size(comm) : 0, total = 0;
    char *text = json_dumps(own, JSON_COMPACT);
    size_t length = text ? strlen(text) : 0, *lengths = cli_allocate(size, sizeof *lengths);
    tutti_status status = tutti_gather(comm, &length, lengths, sizeof length, TUTTI_UINT8, 0, NULL);
    for (size_t rank = 0; rank < size; rank++)
        total += lengths[rank];
    char *texts = cli_allocate(total, 1);
    if (status == TUTTI_OK)
        status = tutti_gatherv(comm, text, length, texts, lengths, NULL, TUTTI_UINT8, 0, NULL);
    for (size_t rank = 0, at = 0; rank < size && status == TUTTI_OK; at += lengths[rank++]) {
        json_t *value = json_loadb(texts + at, lengths[rank], 0, NULL);
        json_array_append_new(all, value ? value : json_null());
    }
    free(texts);
    free(lengths);
    free(text);
    return status;
}

int *find_firsts(tutti_comm *world, int *hosts)
{
    int *firsts = cli_allocate((size_t)tutti_comm_size(world), sizeof *firsts);
    *hosts = 0;
    for (int rank = 0; rank < tutti_comm_size(world); rank++)
        if (tutti_comm_host(world, rank) == *hosts)
            firsts[(*hosts)++] = rank;
    return firsts;
}

struct summing {
    json_t *sums;
    const char *name, *label;
};

static void add_counter(const tutti_counter *counter, void *context)
{
    struct summing *summing = context;
    if (strcmp(counter->name, summing->name) == 0)
        cli_json_add(summing->sums, cli_label(counter, summing->label), counter->value);
}

json_t *sum_counters(json_t *sums, const char *name, const char *label)
{
    tutti_counters_each(add_counter, &(struct summing){sums, name, label});
    return sums;
}
