/* Gathers what several checks need to know of the job: values from all ranks, hosts, and counters. */
#include "doctor.h"

#include <stdlib.h>
#include <string.h>

tutti_status gather_json(tutti_comm *comm, const json_t *own, json_t *all)
{
    size_t size = tutti_comm_rank(comm) == 0 ? (size_t)tutti_comm_size(comm) : 0, total = 0;
    char *text = json_dumps(own, JSON_COMPACT);
    size_t length = text ? strlen(text) : 0, *lengths = cli_alloc(size, sizeof *lengths);
    tutti_status status = tutti_gather(comm, &length, lengths, sizeof length, TUTTI_UINT8, 0, NULL);
    for (size_t rank = 0; rank < size; rank++)
        total += lengths[rank];
    char *texts = cli_alloc(total, 1);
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

int *find_node_leaders(tutti_comm *world, int *hosts)
{
    int *leaders = cli_alloc((size_t)tutti_comm_size(world), sizeof *leaders);
    *hosts = 0;
    for (int rank = 0; rank < tutti_comm_size(world); rank++)
        if (tutti_comm_host(world, rank) == *hosts)
            leaders[(*hosts)++] = rank;
    return leaders;
}

struct counter_sum {
    json_t *sums;
    const char *name, *label;
};

static void add_counter(const tutti_counter *counter, void *context)
{
    struct counter_sum *counter_sum = context;
    if (strcmp(counter->name, counter_sum->name) == 0)
        cli_json_add(counter_sum->sums, cli_label(counter, counter_sum->label), counter->value);
}

json_t *sum_counters(json_t *sums, const char *name, const char *label)
{
    tutti_counters_each(add_counter, &(struct counter_sum){sums, name, label});
    return sums;
}
