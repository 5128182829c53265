/* `tutti run`: starts the job itself, hands it to another launcher, or only swaps a face into one rank. */
#include "run.h"

#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

/* If the caller closed standard input, output or error, one of our pipes or sockets would get that number. */
static void fill_standard_descriptors(void)
{
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
        if (fcntl(fd, F_GETFD) < 0 && open("/dev/null", O_RDWR) < 0)
            cli_fail("cannot open /dev/null: %m");
}

int run_with(struct options *options)
{
    static struct cores cores;
    fill_standard_descriptors();
    if (options->tolerance != TOLERANCE_UNSET)
        environment_set("TUTTI_WITH_FT", options->tolerance == TOLERANCE_ULFM ? "ulfm" : "no");
    if (options->hostfile)
        mpi_launcher_exec(options);

    struct program *first = &options->programs[0];
    if (options->faces && !first->ranks && !options->master_host && environment_has_launcher()) {
        faces_set(options, false);
        execvp(first->argv[0], first->argv);
        return job_explain_exec_error(first->argv[0], errno);
    }

    if (!first->ranks || options->binding != BIND_NONE)
        cores_find(&cores);
    if (!first->ranks)
        first->ranks = cores.count;
    environment_set_job(options);
    faces_set(options, true);
    return job_run(options, &cores);
}

int run_main(int argc, char **argv)
{
    static struct options options;
    options_parse(&options, argc, argv, !environment_has_launcher()); /* a launcher has acted on Kubeflow's variables */
    return run_with(&options);
}
