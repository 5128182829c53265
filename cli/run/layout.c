/* Decides the host of each rank. Hosts are taken to have as many sockets, and other objects, as this one. */
#include "hostfile.h"
#include "mpirun.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <tutti.h>

/* The hosts that some lines of the list name, each once. */
struct group {
    struct choice {
        int host, slots;
        int key, position; /* for sorting */
    } * choices;
    int count;
};

static int compare_choices(const void *a, const void *b)
{
    const struct choice *left = a, *right = b;
    return left->key != right->key ? left->key - right->key : left->position - right->position;
}

static bool is_skipped(const struct policy *policy, int host)
{
    return policy->skips_this_host && hostfile_is_this_host(&hostfile_hosts().items[host]);
}

static struct group find_group(const struct policy *policy, const struct layout *layout, int first_line, int end_line)
{
    struct hosts hosts = hostfile_hosts();
    struct group group = {cli_alloc((size_t)hosts.count, sizeof *group.choices), 0};
    struct choice **choice_of = cli_alloc((size_t)hosts.count, sizeof *choice_of);
    for (const struct host_line *line = hosts.lines + first_line; line < hosts.lines + end_line; line++) {
        if (is_skipped(policy, line->host))
            continue;
        struct choice *choice = choice_of[line->host];
        if (!choice) {
            choice = choice_of[line->host] = &group.choices[group.count];
            *choice = (struct choice){line->host, .position = group.count++};
        }
        choice->slots = layout->per_host ? layout->per_host : choice->slots + line->slots;
        choice->key = layout->sort * choice->slots;
    }
    free(choice_of);
    if (!group.count)
        cli_usage_error("no host is left once this one is skipped");
    qsort(group.choices, (size_t)group.count, sizeof *group.choices, compare_choices);
    return group;
}

static int count_slots(struct group group)
{
    int slots = 0;
    for (int i = 0; i < group.count; i++)
        slots += group.choices[i].slots;
    return slots;
}

/* How many ranks a host takes before the next one has its turn. */
static int turn_of(const struct policy *policy, enum order order)
{
    if (order != ORDER_SPAN)
        return order == ORDER_NODE ? 1 : INT_MAX;
    struct policy by_rank = *policy;
    by_rank.map = policy->rank.count ? policy->rank : policy->map;
    return plan_count_objects(&by_rank);
}

/* The mapping decides how many ranks each host gets, and the ranking which ones. */
static void map_group(const struct policy *policy, struct group group, int ranks, int *host_of)
{
    struct bin *bins = cli_alloc((size_t)group.count, sizeof *bins);
    int room = 0;
    for (int i = 0; i < group.count; i++) {
        int slots = group.choices[i].slots, most = hostfile_hosts().items[group.choices[i].host].max_slots;
        int limit = policy->oversubscription == OVERSUBSCRIBE_NO ? slots : most ? most : TUTTI_MAX_HOST_RANKS;
        bins[i] = (struct bin){slots, limit, 0};
        room += limit;
    }
    if (ranks > room)
        cli_usage_error("%d ranks are too many for %s, which take%s %d at most", ranks,
                        group.count > 1 ? "the hosts" : "one host", group.count > 1 ? "" : "s", room);
    deal(bins, group.count, turn_of(policy, policy->map_order), ranks, host_of);
    if (policy->rank_order != ORDER_DEFAULT) {
        for (int i = 0; i < group.count; i++)
            bins[i] = (struct bin){bins[i].used, bins[i].used, 0};
        deal(bins, group.count, turn_of(policy, policy->rank_order), ranks, host_of);
    }
    for (int rank = 0; rank < ranks; rank++)
        host_of[rank] = group.choices[host_of[rank]].host;
    free(bins);
}

/* ---- Lists that give each rank's host ---- */

struct sequence {
    int *hosts, count;
};

static void append(struct sequence *sequence, int host)
{
    if (sequence->count == TUTTI_MAX_RANKS)
        cli_usage_error("the map has too many ranks: the limit is %d", TUTTI_MAX_RANKS);
    sequence->hosts = cli_realloc(sequence->hosts, (size_t)sequence->count + 1, sizeof *sequence->hosts);
    sequence->hosts[sequence->count++] = host;
}

static bool read_number(const char **at, char before, int *number)
{
    char *end;
    if (before && *(*at)++ != before)
        return false;
    long value = strtol(*at, &end, 10);
    bool is_valid = end > *at && value >= 0 && value <= TUTTI_MAX_RANKS;
    *at = end + strspn(end, CLI_SPACE);
    *number = (int)value;
    return is_valid;
}

static struct sequence read_rank_map(const char *text)
{
    struct sequence sequence = {0};
    const char *at = text;
    do {
        int first, hosts = 1, each = 1;
        at += strspn(at, CLI_SPACE);
        bool is_valid = *at != '(' ? read_number(&at, 0, &first)
                                   : read_number(&at, '(', &first) && read_number(&at, ',', &hosts) &&
                                         read_number(&at, ',', &each) && *at++ == ')';
        if (!is_valid || !hosts || !each || (*at && *at != ','))
            cli_usage_error("-rankmap must be like 0,0,1 or (0,2,4),1, not '%s'", text);
        if (first + hosts > hostfile_hosts().count)
            cli_usage_error("-rankmap names host %d, but the last is %d", first + hosts - 1,
                            hostfile_hosts().count - 1);
        for (int host = first; host < first + hosts; host++)
            for (int i = 0; i < each; i++)
                append(&sequence, host);
    } while (*at++);
    return sequence;
}

static struct sequence read_lines(const struct policy *policy)
{
    struct sequence sequence = {0};
    int first = policy->file ? hostfile_hosts().line_count : 0;
    if (policy->file)
        hostfile_read(policy->file);
    struct hosts hosts = hostfile_hosts();
    for (int line = first; line < hosts.line_count; line++)
        if (!is_skipped(policy, hosts.lines[line].host))
            append(&sequence, hosts.lines[line].host);
    if (!sequence.count)
        cli_usage_error("no host is left once this one is skipped");
    return sequence;
}

/* ---- The job ---- */

static int count_ranks(struct options *options, int by_default)
{
    if (!options->programs[0].ranks)
        options->programs[0].ranks = by_default;
    return options_total_ranks(options);
}

/* The sequence starts again if there are more ranks. */
static int *follow(struct options *options, struct sequence sequence)
{
    int ranks = count_ranks(options, sequence.count), *host_of = cli_alloc((size_t)ranks, sizeof *host_of);
    for (int rank = 0; rank < ranks; rank++)
        host_of[rank] = sequence.hosts[rank % sequence.count];
    free(sequence.hosts);
    return host_of;
}

static struct group group_of(const struct options *options, const struct layout *layout, const struct program *program)
{
    bool has_own = program->end_line > program->first_line;
    return find_group(&options->policy, layout, has_own ? program->first_line : 0,
                      has_own ? program->end_line : hostfile_hosts().line_count);
}

/* Programs in a row that repeat a list share its slots, as under Open MPI, while they fit. Returns the next program. */
static const struct program *map_sharing(const struct options *options, const struct layout *layout,
                                         const struct program *program, int **host_of)
{
    struct group group = group_of(options, layout, program);
    int ranks = program->ranks;
    while (++program < options->programs + options->program_count && ranks + program->ranks <= count_slots(group)) {
        struct group next = group_of(options, layout, program);
        bool is_same = next.count == group.count &&
                       memcmp(next.choices, group.choices, (size_t)group.count * sizeof *group.choices) == 0;
        free(next.choices);
        if (!is_same)
            break;
        ranks += program->ranks;
    }
    map_group(&options->policy, group, ranks, *host_of);
    *host_of += ranks;
    free(group.choices);
    return program;
}

/* Hosts that only the first program names are the job's, as under Hydra. Otherwise each program has its own, or if it
 * names none, all. */
static int *map_programs(struct options *options, const struct layout *layout)
{
    const struct program *programs = options->programs;
    int line_count = hostfile_hosts().line_count;
    bool are_apart = programs[options->program_count - 1].end_line > programs[0].end_line;
    struct group all = find_group(&options->policy, layout, 0, line_count);
    int ranks = count_ranks(options, count_slots(all)), *host_of = cli_alloc((size_t)ranks, sizeof *host_of);
    if (!are_apart)
        map_group(&options->policy, all, ranks, host_of);
    int *rest = host_of;
    for (const struct program *program = programs; are_apart && program < programs + options->program_count;)
        program = map_sharing(options, layout, program, &rest);
    free(all.choices);
    return host_of;
}

static void add_this_host(const struct options *options, const struct layout *layout)
{
    bool counts =
        layout->counts_slots || !options->programs[0].ranks || options->policy.oversubscription == OVERSUBSCRIBE_NO;
    int slots = counts && !layout->per_host ? plan_count_slots(&options->policy) : 1; /* hwloc is slow on large hosts */
    char *list = cli_format("localhost:%d", slots < TUTTI_MAX_HOST_RANKS ? slots : TUTTI_MAX_HOST_RANKS);
    hostfile_read_list("this host", list);
    free(list);
}

static int *place_ranks(struct options *options, const struct layout *given)
{
    struct policy *policy = &options->policy;
    if (policy->uses_rankfile) {
        if (!policy->file)
            cli_usage_error("--map-by rankfile needs :file=FILE");
        int ranks = options_total_ranks(options), *host_of = rankfile_read(policy, &ranks);
        count_ranks(options, ranks);
        return host_of;
    }
    struct layout layout = *given;
    if (policy->per_object)
        layout.per_host = policy->per_object * plan_count_objects(policy);
    if (!hostfile_hosts().count && !(policy->map_order == ORDER_SEQUENCE && policy->file))
        add_this_host(options, &layout);
    if (layout.per_host)
        hostfile_set_slots(layout.per_host);
    if (layout.rank_map)
        return follow(options, read_rank_map(layout.rank_map));
    return policy->map_order == ORDER_SEQUENCE ? follow(options, read_lines(policy)) : map_programs(options, &layout);
}

bool layout_make(struct options *options, const struct layout *layout)
{
    options->host_of = place_ranks(options, layout);
    struct hosts hosts = hostfile_hosts();
    int *counts = cli_alloc((size_t)hosts.count, sizeof *counts);
    for (int rank = 0, ranks = options_total_ranks(options); rank < ranks; rank++)
        counts[options->host_of[rank]]++;
    bool is_local = true;
    for (int i = 0; i < hosts.count; i++) {
        int limit = hosts.items[i].max_slots ? hosts.items[i].max_slots : TUTTI_MAX_HOST_RANKS;
        if (counts[i] > limit)
            cli_usage_error("%d ranks are too many for %s, which takes %d at most", counts[i], hosts.items[i].name,
                            limit);
        is_local &= hostfile_is_this_host(&hosts.items[i]); /* even one with no rank, since the job may spawn some */
    }
    free(counts);
    return is_local;
}
