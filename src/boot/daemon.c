#include "boot/daemon.h"

#include "boot/process.h"

#include <dirent.h>
#include <fnmatch.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* A look reads all of /proc, so the ranks of a host take turns. */
static const double look_seconds = 1, turn_seconds = 0.25;

static const struct daemon_kind {
    const char *names[10]; /* patterns; narrow ones, since a rank may be mpirun_wrapper.sh */
    const char *rank, *size, *local_rank, *local_size; /* the variables that it gives a rank */
    bool lists_ranks;                                  /* `local_size` is a list with commas, not a number */
    bool spins; /* once a rank has exited, so it is never asleep. It answers PMI only after it has started all. */
} kinds[] =
    {
        {{"job-keeper"}, "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"},
        {{"torchrun", "torch.distributed.run", "torch.distributed.launch"},
         "RANK",
         "WORLD_SIZE",
         "LOCAL_RANK",
         "LOCAL_WORLD_SIZE"},
        {{"hydra_pmi_proxy"}, "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS", .spins = true},
        {{"slurmstepd*"}, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_GTIDS", .lists_ranks = true},
        {{"orted", "prted", "orterun", "prterun", "mpirun", "mpiexec", "mpirun.openmpi", "mpiexec.openmpi"},
         "OMPI_COMM_WORLD_RANK",
         "OMPI_COMM_WORLD_SIZE",
         "OMPI_COMM_WORLD_LOCAL_RANK",
         "OMPI_COMM_WORLD_LOCAL_SIZE"},
},
  *const keeper = &kinds[0];

/* ---- Finding it ---- */

static const struct daemon_kind *kind_named(const char *name)
{
    for (const struct daemon_kind *kind = kinds; kind < kinds + COUNT_OF(kinds); kind++)
        for (const char *const *known = kind->names; *known; known++)
            if (fnmatch(*known, name, 0) == 0)
                return kind;
    return NULL;
}

/* Python has a name of its own, and the program after its options, as in `python -m torch.distributed.run`. */
static const struct daemon_kind *kind_of(pid_t pid)
{
    struct process_stat stat;
    const struct daemon_kind *kind = NULL;
    if (!process_stat(pid, &stat) || (kind = kind_named(stat.name)) ||
        (strncmp(stat.name, "python", strlen("python")) != 0 && strcmp(stat.name, "pt_elastic") != 0))
        return kind;
    FILE *file = fopen(TEXT("/proc/%d/cmdline", pid), "re");
    char *word = NULL;
    size_t capacity = 0;
    bool has_program = false;
    for (int i = 0; file && !has_program && getdelim(&word, &capacity, '\0', file) > 0; i++)
        has_program = i > 0 && *word != '-';
    kind = has_program ? kind_named(basename(word)) : NULL;
    free(word);
    if (file)
        fclose(file);
    return kind;
}

bool daemon_is_named(pid_t pid)
{
    return kind_of(pid);
}

/* A number in the environment that a process was started with, or the length of a list there; -1 if there is none. */
static int read_variable(pid_t pid, const char *name, bool is_list)
{
    FILE *file = fopen(TEXT("/proc/%d/environ", pid), "re");
    char *entry = NULL;
    size_t capacity = 0, length = strlen(name);
    long number = -1;
    while (file && number < 0 && getdelim(&entry, &capacity, '\0', file) > 0) {
        if (strncmp(entry, name, length) != 0 || entry[length] != '=')
            continue;
        number = is_list ? 1 : strtol(entry + length + 1, NULL, 10);
        for (const char *comma = entry; is_list && (comma = strchr(comma + 1, ','));)
            number++;
    }
    free(entry);
    if (file)
        fclose(file);
    return number >= 0 && number <= TUTTI_MAX_RANKS ? (int)number : -1;
}

struct daemon daemon_find(int rank, int size)
{
    const struct daemon_kind *kind = NULL;
    pid_t child = getpid(), parent = getppid();
    for (; parent && !(kind = kind_of(parent)); parent = process_parent(parent))
        child = parent;
    if (!kind || read_variable(child, kind->rank, false) != rank || read_variable(child, kind->size, false) != size)
        return (struct daemon){0};
    if (kind != keeper && read_variable(child, "TUTTI_SPLIT_HOST", false) > 0) /* other daemons have local ranks too */
        return (struct daemon){0};
    int local_rank = read_variable(child, kind->local_rank, false);
    int local_size = read_variable(child, kind->local_size, kind->lists_ranks);
    if (local_rank < 0 || local_rank >= local_size || local_size > TUTTI_MAX_HOST_RANKS)
        return (struct daemon){0};
    return (struct daemon){parent,
                           kind,
                           size,
                           local_rank,
                           local_size,
                           .has_rank_0 = rank == local_rank,
                           .next_look = clock_now() + look_seconds / 2 + local_rank * turn_seconds};
}

/* ---- Ranks that have exited ---- */

/* The next process or thread in a folder of /proc, or 0. */
static pid_t next_id(DIR *folder)
{
    for (const struct dirent *entry; folder && (entry = readdir(folder));)
        if (*entry->d_name >= '1' && *entry->d_name <= '9')
            return (pid_t)strtol(entry->d_name, NULL, 10);
    return 0;
}

static bool is_asleep(pid_t pid)
{
    DIR *threads = opendir(TEXT("/proc/%d/task", pid));
    bool sleeps = threads;
    struct process_stat stat;
    for (pid_t thread; sleeps && (thread = next_id(threads));)
        sleeps = process_stat(thread, &stat) && stat.state == 'S';
    if (threads)
        closedir(threads);
    return sleeps;
}

/* Lists the daemon's live children, if they are fewer than its ranks and it is not starting one. Otherwise returns 0.
 */
static int list_too_few(const struct daemon *daemon, pid_t *children)
{
    DIR *processes = daemon->kind->spins || is_asleep(daemon->pid) ? opendir("/proc") : NULL;
    int count = 0;
    bool may_have_all = !processes;
    struct process_stat stat;
    for (pid_t pid; !may_have_all && (pid = next_id(processes));) {
        if (!process_stat(pid, &stat) || stat.parent != daemon->pid || (stat.state == 'Z' && stat.threads <= 1))
            continue;
        children[count++] = pid;
        may_have_all = count == daemon->local_size || stat.is_before_exec;
    }
    if (processes)
        closedir(processes);
    return may_have_all ? 0 : count;
}

/* The lowest local rank that none of the children has, or -1 if one of them hides its environment. */
static int find_absent(const struct daemon *daemon, const pid_t *children, int count)
{
    bool is_present[TUTTI_MAX_HOST_RANKS] = {0};
    for (int i = 0; i < count; i++) {
        int local_rank = read_variable(children[i], daemon->kind->local_rank, false);
        if (local_rank < 0 || local_rank >= daemon->local_size)
            return -1;
        is_present[local_rank] = true;
    }
    return (int)((const bool *)memchr(is_present, false, sizeof is_present) - is_present);
}

/* A daemon also lacks children while it starts them, or replaces one. It is then busy, or soon has more. */
tutti_status daemon_check_ranks(struct daemon *daemon, bool only_rank_0)
{
    if (!daemon->pid || clock_now() < daemon->next_look || (only_rank_0 && !daemon->has_rank_0))
        return TUTTI_OK;
    pid_t children[TUTTI_MAX_HOST_RANKS];
    int before = daemon->running;
    daemon->running = list_too_few(daemon, children);
    daemon->next_look = clock_now() + (daemon->running ? look_seconds : daemon->local_size * turn_seconds);
    if (!daemon->running || !before || daemon->running > before)
        return TUTTI_OK;
    int absent = find_absent(daemon, children, daemon->running);
    if (only_rank_0 && absent != 0)
        return TUTTI_OK;
    daemon->has_lost_rank = true;
    char host[HOST_NAME_MAX + 1] = "";
    gethostname(host, sizeof host - 1);
    const char *who = absent < 0                           ? "a rank"
                      : daemon->local_size == daemon->size ? TEXT("rank %d", absent)
                                                           : TEXT("local rank %d", absent);
    return fail(TUTTI_ERR_LOST, "%s on host %s has exited, and so will never join", who, host);
}

/* ---- Aborts ---- */

void daemon_abort(const struct daemon *daemon, int rank, int status)
{
    if (daemon->kind == keeper) /* see on_abort() in cli/run/job.c */
        sigqueue(daemon->pid, SIGABRT, (union sigval){.sival_int = rank << CHAR_BIT | status});
}
