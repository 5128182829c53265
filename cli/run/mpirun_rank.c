/* The flags of `mpirun` that act on a rank: its CPUs, its variables and its output. Across hosts, each rank starts as
 * `tutti mpirun --under=LAUNCHER` with those flags again, and applies them to itself on its own host's topology. */
#include "mpirun.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tutti.h>
#include <unistd.h>

static bool is_rank;
static enum dialect dialect;
static char *host_of_ranks; /* numbers with commas, which repeat; NULL if the launcher's local ranks are right */

/* Cuts a qualifier such as ":nocopy" off the end of `path`. */
static bool cut_qualifier(char *path, const char *word)
{
    char *colon = strrchr(path, ':'), *comma = colon ? strrchr(colon, ',') : NULL, *start = comma ? comma : colon;
    bool found = start && cli_is_word(start + 1, word);
    if (found)
        *start = '\0';
    return found;
}

static void choose_open_mpi_files(struct style *style, const struct use *use, bool *is_uncopied)
{
    char *path = pattern_quote(use->value);
    *is_uncopied |= cut_qualifier(path, "nocopy");
    const char *job = cut_qualifier(path, "nojobid") ? "" : "/1";
    *is_uncopied |= cut_qualifier(path, "nocopy");
    for (int fd = STDOUT_FILENO; fd <= STDERR_FILENO; fd++)
        style->files[fd] = use->flag->action == OUTPUT_FILE
                               ? cli_format("%s.%%r", path)
                               : cli_format("%s%s/rank.%%R/%s", path, job, fd == STDOUT_FILENO ? "stdout" : "stderr");
    style->copies = !*is_uncopied;
    free(path);
}

static const char *checked_pattern(const struct use *use)
{
    pattern_check(use->name, use->value);
    return use->value;
}

void mpirun_apply_to_rank(struct options *options, const struct use *use)
{
    static bool is_uncopied;
    struct policy *policy = &options->policy;
    struct style *style = &options->style;
    char *value = use->value;
    switch (use->flag->action) {
    case MAP: policy_parse_mapping(policy, value); break;
    case RANK_BY: policy_parse_ranking(policy, value); break;
    case BIND: policy_parse_binding(policy, value); break;
    case ONLY_CPUS: policy->cpu_set = value; break;
    case PHYSICAL: policy->slots_are_physical = true; break;
    case MEMORY: policy->memory = value; break;
    case GPUS:
        options->gpus_per_rank = cli_is_word(value, "auto") ? 0 : (int)cli_parse_integer(use->name, value, 1, 1024);
        break;
    case REPORT_BINDINGS: options->reports_bindings = true; break;
    case TAG: style->tags = true; break;
    case PREFIX: style->prefix = checked_pattern(use); break;
    case TIMESTAMP: style->has_timestamps = true; break;
    case MERGE: style->merges = true; break;
    case ONLY_RANK:
        style->shows_one = true;
        style->shown_rank = (int)cli_parse_integer(use->name, value, 0, TUTTI_MAX_RANKS - 1);
        break;
    case OUTPUT_PATTERN: style->files[STDOUT_FILENO] = checked_pattern(use); break;
    case ERROR_PATTERN: style->files[STDERR_FILENO] = checked_pattern(use); break;
    case OUTPUT_FILE:
    case OUTPUT_FOLDER: choose_open_mpi_files(style, use, &is_uncopied); break;
    case NO_COPY:
        is_uncopied = true;
        style->copies = false;
        break;
    case KEEP_MPI: options->keeps_mpi = true; break;
    case UNDER:
        is_rank = true;
        dialect = strcmp(value, "hydra") == 0 ? HYDRA : OPEN_MPI;
        break;
    case START_FOLDER: style->folder = value; break;
    case HOST_OF_RANKS: host_of_ranks = value; break;
    case SLOTS_OF_RANKS:
        while (value)
            cli_words_add(&policy->slots, strsep(&value, "/"));
        break;
    default: abort();
    }
}

/* Hydra starts a proxy for each line of its hostfile, and counts local ranks for each proxy. */
static void count_local_ranks(struct seat *seat)
{
    struct cli_words hosts = {0};
    do
        cli_words_add(&hosts, strsep(&host_of_ranks, ","));
    while (host_of_ranks);
    seat->local_rank = seat->local_size = 0;
    for (int rank = 0; rank < seat->size; rank++) {
        bool is_here = strcmp(hosts.items[rank % hosts.count], hosts.items[seat->rank % hosts.count]) == 0;
        seat->local_size += is_here;
        seat->local_rank += is_here && rank < seat->rank;
    }
    free(hosts.items);
}

static void bind_rank(const struct options *options, struct seat seat)
{
    static struct plan plan;
    const struct cli_words *all = &options->policy.slots;
    char **slots = all->count ? cli_alloc((size_t)seat.local_size, sizeof *slots) : NULL;
    if (slots)
        slots[seat.local_rank] = all->items[seat.rank % all->count];
    plan_make(&plan, &options->policy, seat.local_size, slots);
    free(slots);
    if (seat.local_rank == 0)
        plan_warn(&plan);
    if (options->reports_bindings) {
        char *line = plan_describe(&plan, seat.local_rank, seat.rank);
        fprintf(stderr, "%s\n", line);
        free(line);
    }
    plan_bind_memory(&options->policy);
    cpu_set_t mask[PLAN_MASK_SETS];
    if (plan_mask(&plan, seat.local_rank, mask))
        sched_setaffinity(0, sizeof mask, mask); /* where a sandbox forbids it, the rank runs unbound */
}

void mpirun_exec_if_rank(struct options *options)
{
    if (!is_rank)
        return;
    struct seat seat = variables_read(dialect);
    bool is_split = host_of_ranks;
    if (is_split)
        count_local_ranks(&seat);
    bind_rank(options, seat);
    if (output_needs_filter(&options->style))
        output_start_filter(&options->style, seat);

    /* With both families' variables set, only the protocol tells the library which launcher this is. The other one's is
     * from an srun that started the launcher's daemons. */
    unsetenv(dialect == HYDRA ? "PMIX_RANK" : "PMI_FD");
    if (dialect == HYDRA)
        unsetenv("PMIX_NAMESPACE");
    variables_set(options, seat, false);
    if (is_split)
        environment_add("TUTTI_SPLIT_HOST", "1"); /* see daemon_find() in the library */
    faces_set(options, false);
    char **argv = options->programs[0].argv;
    execvp(argv[0], argv);
    exit(job_explain_exec_error(argv[0], errno));
}
