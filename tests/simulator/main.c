/* Runs whole jobs on simulated hosts, with faults that a seed picks. See "The simulator" in docs/testing.md.
 *
 * The linker's --wrap sends the library's system calls here, so all of its code runs, threads included. Each seed gets
 * a forked process. It therefore starts from the same state, and a crash takes no other seed with it. */
#include "chance.h"
#include "history.h"
#include "program.h"
#include "scale.h"

#include <getopt.h>
#include <inttypes.h>
#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

static const char usage[] =
    "Usage: simulator [OPTION]... [FIRST_SEED]\n"
    "  --seeds=N      run N seeds, from FIRST_SEED or 1. The default is one seed\n"
    "  --jobs=J       run J seeds at a time\n"
    "  --keep-going   print one line for each seed that fails, rather than the history of the first\n"
    "  --verbose      print the history of every seed\n"
    "  --scale=N      run one job of N ranks, from 4 to 16384, and print what each of its steps costs\n"
    "  --per-host=R   with R of them on each host. The default is 8\n";

enum { MAX_JOBS = 256, LONGEST_CPU_SECONDS = 120 };

static struct {
    uint64_t first_seed, seeds, jobs, per_host, scale;
    bool keeps_going, is_verbose;
} options = {1, 1, 1, 8};

static void simulate(uint64_t seed, bool is_verbose)
{
    history_begin(seed, is_verbose);
    chance_seed(seed);
    if (options.scale) {
        scale_start((int)options.scale, (int)options.per_host);
    } else {
        setrlimit(RLIMIT_CPU,
                  &(struct rlimit){LONGEST_CPU_SECONDS, RLIM_INFINITY}); /* for a loop with no system call */
        job_start();
    }
    while (processes_are_running())
        events_fire_next();
    history_add(NULL, "seed %" PRIu64 " passes, with the digest %016" PRIx64, seed, events_digest());
}

static pid_t start(uint64_t seed, bool is_verbose)
{
    pid_t pid = fork();
    if (pid < 0) {
        perror("simulator: fork");
        exit(2);
    }
    if (pid == 0) {
        simulate(seed, is_verbose);
        _exit(0);
    }
    return pid;
}

/* A run that has violated a check has said so itself. */
static bool has_passed(uint64_t seed, int status)
{
    if (WIFSIGNALED(status))
        printf("seed %" PRIu64 " crashes: %s\n", seed, strsignal(WTERMSIG(status)));
    else if (WEXITSTATUS(status) && WEXITSTATUS(status) != VIOLATION_STATUS)
        printf("seed %" PRIu64 " crashes: exit status %d\n", seed, WEXITSTATUS(status));
    return status == 0;
}

static void show_history(uint64_t seed, const char *command)
{
    int status;
    if (!options.is_verbose && waitpid(start(seed, true), &status, 0) > 0 && has_passed(seed, status))
        printf("seed %" PRIu64 " does not repeat\n", seed);
    printf("To repeat: %s --verbose %" PRIu64 "\n", command, seed);
}

static bool run_seeds(const char *command)
{
    struct run {
        pid_t pid;
        uint64_t seed;
    } runs[MAX_JOBS] = {0};
    uint64_t started = 0, running = 0, failures = 0, first_failure = UINT64_MAX;
    for (;;) {
        for (; running < options.jobs && started < options.seeds && (options.keeps_going || !failures); started++)
            runs[running++] =
                (struct run){start(options.first_seed + started, options.is_verbose), options.first_seed + started};
        int status;
        pid_t pid = wait(&status);
        if (pid < 0)
            break;
        struct run *run = runs;
        while (run->pid != pid)
            run++;
        if (!has_passed(run->seed, status)) {
            failures++;
            first_failure = run->seed < first_failure ? run->seed : first_failure;
        }
        *run = runs[--running];
    }
    if (failures && !options.keeps_going)
        show_history(first_failure, command);
    printf("%" PRIu64 " of %" PRIu64 " seeds failed\n", failures, started);
    return !failures;
}

static bool read_number(const char *text, uint64_t *number)
{
    char *end;
    *number = strtoull(text, &end, 10);
    return *text >= '0' && *text <= '9' && !*end;
}

static bool read_options(int argc, char **argv)
{
    static const struct option known[] = {{"seeds", required_argument, NULL, 's'},
                                          {"jobs", required_argument, NULL, 'j'},
                                          {"keep-going", no_argument, NULL, 'k'},
                                          {"verbose", no_argument, NULL, 'v'},
                                          {"scale", required_argument, NULL, 'n'},
                                          {"per-host", required_argument, NULL, 'p'},
                                          {0}};
    for (int option; (option = getopt_long(argc, argv, "", known, NULL)) != -1;) {
        options.keeps_going |= option == 'k';
        options.is_verbose |= option == 'v';
        uint64_t *number = option == 's'   ? &options.seeds
                           : option == 'j' ? &options.jobs
                           : option == 'n' ? &options.scale
                                           : &options.per_host;
        if (option == '?' || (optarg && !read_number(optarg, number)) ||
            (option == 'n' && (options.scale < SCALE_MIN_RANKS || options.scale > SCALE_MAX_RANKS)))
            return false;
    }
    if (optind < argc && !read_number(argv[optind++], &options.first_seed))
        return false;
    return optind == argc && options.jobs >= 1 && options.jobs <= MAX_JOBS && options.per_host >= 1 &&
           options.per_host <= TUTTI_MAX_HOST_RANKS;
}

int main(int argc, char **argv)
{
    if (!read_options(argc, argv)) {
        fputs(usage, stderr);
        return 2;
    }
    if (options.is_verbose)
        options.jobs = 1;
    setvbuf(stdout, NULL, _IOLBF, 0); /* so that a fork copies no output, and a crash loses none */
    clearenv();
    setenv("TUTTI_TRANSPORTS", "shm,tcp", true);
    setenv("TUTTI_SINGLE_COPY", "0", true);
    setenv("TUTTI_DEVICE", "host", true);
    setenv("TUTTI_TRACE", "none", true);
    if (sodium_init() < 0)
        return 2;
    coroutines_init();
    if (!options.scale)
        return !run_seeds(argv[0]);
    simulate(options.first_seed, options.is_verbose);
    fflush(stdout);
    _exit(0); /* the library's destructors would look for a simulated process */
}
