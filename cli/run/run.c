/* `tutti run`: starts the job itself, hands it to another launcher, or only swaps a face into one rank. */
#include "run.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

/* If the caller closed standard input, output or error, one of our pipes or sockets would get that number. */
static void fill_standard_descriptors(void)
{
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
        if (fcntl(fd, F_GETFD) < 0 && open("/dev/null", O_RDWR) < 0)
            cli_fail("cannot open /dev/null: %m");
}

static void show_plan(const struct plan *plan, FILE *stream)
{
    for (int rank = 0; rank < plan->ranks; rank++) {
        char *line = plan_describe(plan, rank, rank);
        fprintf(stream, "%s\n", line);
        free(line);
    }
    cli_flush();
}

int run_with(struct options *options)
{
    static struct plan plan;
    fill_standard_descriptors();
    if (options->tolerance != TOLERANCE_UNSET)
        environment_set("TUTTI_WITH_FT", options->tolerance == TOLERANCE_ULFM ? "ulfm" : "no");
    if (options->hostfile)
        mpi_launcher_exec(options);

    struct program *first = &options->programs[0];
    if (options->faces && !first->ranks && !options->master_host && environment_has_launcher()) {
        faces_set(options, false);
        if (options->time_limit)
            time_limit_start(options, options->grace ? options->grace : 1);
        execvp(first->argv[0], first->argv);
        return job_explain_exec_error(first->argv[0], errno);
    }

    if (!first->ranks)
        first->ranks = plan_count_slots(&options->policy);
    plan_make(&plan, &options->policy, options_total_ranks(options), options->policy.slots.items);
    plan_warn(&plan);
    if (options->shows_map)
        show_plan(&plan, stdout);
    if (options->reports_bindings)
        show_plan(&plan, stderr);
    if (options->is_dry_run)
        return 0;
    plan_bind_memory(&options->policy);
    pattern_empty_shared_files(&options->style, cli_host_name());
    environment_set_job(options);
    faces_set(options, true);
    return job_run(options, &plan);
}

int run_main(int argc, char **argv)
{
    static struct options options;
    options_parse(&options, argc, argv, !environment_has_launcher()); /* a launcher has acted on Kubeflow's variables */
    return run_with(&options);
}
