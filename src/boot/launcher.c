/* Launchers nest, and each leaves its variables behind. All ranks must pick the same launcher, so the choice uses only
 * variables that are the same on all of them. */
#include "boot/launcher.h"

#include "boot/claim.h"

#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <unistd.h>

#define SPACES " \t\r\n"

/* The variables in which launchers give the number of processes. Slurm's is last, since the other launchers start their
 * daemons with srun. SLURM_NTASKS is left out: a batch script and salloc's shell have it too. */
static const struct size_variable {
    const char *variable, *advice;
} size_variables[] = {
    {"OMPI_COMM_WORLD_SIZE", "Open MPI's launcher did not set PMIX_RANK; use its version 3 or later"},
    {"PMI_SIZE", "PMI_FD is not set; use Hydra's mpiexec, or srun with --mpi=pmi2 or --mpi=pmix"},
    {"MV2_COMM_WORLD_SIZE", "mpirun_rsh is not supported; use Hydra's mpiexec"},
    {"SLURM_STEP_NUM_TASKS", "srun offers no PMI; add --mpi=pmix or --mpi=pmi2"},
};

static struct {
    pid_t pid; /* the process that has joined; 0 before that */
    int rank, size;
} joined;

/* The variable's value without leading spaces; "" if it is not set. */
static const char *variable(const char *name)
{
    const char *value = getenv(name);
    return value ? value + strspn(value, SPACES) : "";
}

static bool is_set(const char *name)
{
    return *variable(name);
}

static bool is_number(const char *name, int number)
{
    return strtol(variable(name), NULL, 10) == number;
}

/* `reason` is the variable whose presence requires `name`, for the error. */
static tutti_status read_number(const char *name, const char *reason, int least, int most, int *number)
{
    if (!is_set(name))
        return fail(TUTTI_ERR_SETTING, "%s is set, but %s is not", reason, name);
    char *end;
    long value = strtol(variable(name), &end, 10);
    if (end[strspn(end, SPACES)] || value < least || value > most)
        return fail(TUTTI_ERR_SETTING, "%s is \"%.64s\", but must be a number from %d to %d", name, getenv(name), least,
                    most);
    *number = (int)value;
    return TUTTI_OK;
}

static tutti_status read_rank_and_size(struct launcher *launcher, const char *rank, const char *size,
                                       const char *reason)
{
    tutti_status status = read_number(size, reason, 1, TUTTI_MAX_RANKS, &launcher->size);
    return status != TUTTI_OK ? status : read_number(rank, size, 0, launcher->size - 1, &launcher->rank);
}

/* Whether this process has inherited `variables` from a rank. If so, it is a job of its own. */
static bool is_child_of_rank(struct launcher *launcher, const char *variables, bool is_unique)
{
    launcher->claim_key = hash_text(0, variables);
    launcher->is_claim_unique = is_unique;
    if (!claim_is_taken(launcher->claim_key))
        return false;
    log_line(LOG_WARN, "%s was started by a rank, so it is a job of its own", program_invocation_short_name);
    *launcher = (struct launcher){launcher->settings, "no launcher", .size = 1};
    return true;
}

/* For a launcher without PMI. */
static void leave_job_if_child(struct launcher *launcher)
{
    if (launcher->size > 1)
        is_child_of_rank(launcher,
                         TEXT("%d/%d/%s/%d/%s", launcher->rank, launcher->size, launcher->master_host,
                              launcher->master_port, launcher->job),
                         launcher->has_secret);
}

static tutti_status read_master(struct launcher *launcher)
{
    const char *host = variable("MASTER_ADDR");
    size_t length = strcspn(host, SPACES);
    if (!length)
        return fail(TUTTI_ERR_SETTING, "RANK and WORLD_SIZE are set, but MASTER_ADDR is not");
    const char *colon = strchr(host, ':'), *after = host + length + strspn(host + length, SPACES);
    bool has_port = (colon && colon == strrchr(host, ':')) || strstr(host, "]:");
    if (length >= sizeof launcher->master_host || *after || has_port || strpbrk(host, ",/"))
        return fail(TUTTI_ERR_SETTING,
                    "MASTER_ADDR is \"%.300s\", but must be one host's name or address, with no port", host);
    memcpy(launcher->master_host, host, length);

    launcher->master_port = launcher->settings->master_port;
    if (launcher->master_port)
        return TUTTI_OK;
    tutti_status status = read_number("MASTER_PORT", "MASTER_ADDR", 1, UINT16_MAX - 1, &launcher->master_port);
    launcher->master_port++; /* torch's store listens on MASTER_PORT itself */
    return status;
}

static tutti_status use_variables(struct launcher *launcher)
{
    launcher->name = is_set("TORCHELASTIC_RUN_ID") ? "torchrun" : "RANK and WORLD_SIZE";
    /* A torchrun agent counts only the restarts that its own ranks caused, so several agents may disagree. */
    bool one_agent = is_set("TORCHELASTIC_RUN_ID") && strcmp(variable("GROUP_WORLD_SIZE"), "1") == 0;
    if (is_set("TORCHELASTIC_RUN_ID"))
        snprintf(launcher->job, sizeof launcher->job, "%s/%s", one_agent ? variable("TORCHELASTIC_RESTART_COUNT") : "",
                 variable("TORCHELASTIC_RUN_ID"));
    tutti_status status = read_rank_and_size(launcher, "RANK", "WORLD_SIZE", "RANK");
    if (status == TUTTI_OK && launcher->size > 1)
        status = read_master(launcher);
    if (one_agent) /* one host needs no TCP port, and MASTER_PORT + 1 may be another job's */
        *launcher->master_host = '\0';
    launcher->is_one_host = one_agent || is_number("LOCAL_WORLD_SIZE", launcher->size);
    launcher->has_secret = launcher->is_one_host && settings_secret_is_made_up(variable("TUTTI_SECRET"));
    if (launcher->has_secret)
        text_append(launcher->job, sizeof launcher->job, "\n%s", variable("TUTTI_SECRET"));
    return status;
}

static tutti_status use_pmi(struct launcher *launcher)
{
    int fd = -1;
    launcher->name = "PMI-1";
    tutti_status status = read_rank_and_size(launcher, "PMI_RANK", "PMI_SIZE", "PMI_FD");
    if (status == TUTTI_OK)
        status = read_number("PMI_FD", "PMI_SIZE", 0, INT_MAX, &fd);
    launcher->is_one_host = is_set("MPI_LOCALNRANKS") ? is_number("MPI_LOCALNRANKS", launcher->size) /* Hydra */
                                                      : is_number("SLURM_STEP_NUM_NODES", 1);
    launcher->spawner = is_set("MPI_LOCALNRANKS") ? &hydra_spawner : NULL;
    launcher->pmi_fd = fd;
    /* One rank skips PMI: a shell under `srun --pty` runs many programs, and PMI_FD would serve only the first. */
    if (status != TUTTI_OK || launcher->size == 1 ||
        is_child_of_rank(launcher, TEXT("%d/%d/%d", launcher->rank, launcher->size, fd), false))
        return status;
    return pmi_open(launcher, fd);
}

static tutti_status use_pmix(struct launcher *launcher)
{
    const char *variables =
        TEXT("%s/%s/%s", variable("PMIX_RANK"), variable("PMIX_NAMESPACE"), variable("PMIX_SERVER_URI2"));
    launcher->name = "PMIx";
    launcher->spawner = is_set("OMPI_COMM_WORLD_SIZE") ? &openmpi_spawner : NULL;
    return is_child_of_rank(launcher, variables, true) ? TUTTI_OK : pmix_open(launcher);
}

/* The first host of a list like "nid[003-005,009],login1" or "r[1-2]n[1-4]". */
static void read_first_host(const char *list, char *host, size_t capacity)
{
    while (*list && *list != ',') {
        bool is_range = *list == '[';
        size_t length = strcspn(list + is_range, is_range ? "-,]" : "[,");
        text_append(host, capacity, "%.*s", (int)length, list + is_range);
        list += is_range ? strcspn(list, "]") : length;
        list += is_range && *list;
    }
}

/* Slurm's cray_shasta plug-in speaks no PMI: Cray's own library bootstraps from the step's hosts and a port that Slurm
 * has reserved. Tutti does the same. */
static tutti_status use_cray_shasta(struct launcher *launcher)
{
    launcher->name = "Slurm's cray_shasta";
    tutti_status status = read_rank_and_size(launcher, "PALS_RANKID", "SLURM_STEP_NUM_TASKS", "PALS_APID");
    snprintf(launcher->job, sizeof launcher->job, "%s/%s", variable("PALS_APID"), variable("PMI_SHARED_SECRET"));
    launcher->is_one_host = is_number("SLURM_STEP_NUM_NODES", 1);
    if (status != TUTTI_OK || launcher->is_one_host)
        return status;
    if (launcher->rank == 0 && !is_number("PALS_NODEID", 0))
        return fail(TUTTI_ERR_SETTING, "under cray_shasta, rank 0 must be on the step's first host; use srun with "
                                       "--mpi=pmi2 or --mpi=pmix");
    read_first_host(variable("SLURM_STEP_NODELIST"), launcher->master_host, sizeof launcher->master_host);
    launcher->master_port = launcher->settings->master_port;
    if (launcher->master_port)
        return TUTTI_OK;
    if (!is_set("PMI_CONTROL_PORT"))
        return fail(TUTTI_ERR_SETTING, "Slurm's cray_shasta has reserved no port (PMI_CONTROL_PORT); set "
                                       "TUTTI_MASTER_PORT, or use srun with --mpi=pmi2 or --mpi=pmix");
    return read_number("PMI_CONTROL_PORT", "PALS_APID", 1, UINT16_MAX, &launcher->master_port);
}

/* Whether a PMI launcher runs between `tutti run` and this process. `tutti run` saves the PMI variables that it left in
 * TUTTI_OUTER_LAUNCHER, so any change is from an inner launcher. */
static bool has_inner_launcher(void)
{
    const char *note = TEXT("%s/%s/%s/%s", variable("PMI_RANK"), variable("PMI_SIZE"), variable("PMIX_NAMESPACE"),
                            is_set("PMI_SIZE") ? variable("PMI_FD") : "");
    return (is_set("PMI_SIZE") || is_set("PMIX_NAMESPACE")) && is_set("TUTTI_OUTER_LAUNCHER") &&
           strcmp(note, variable("TUTTI_OUTER_LAUNCHER")) != 0 && !is_set("TORCHELASTIC_RUN_ID");
}

/* Whether RANK and WORLD_SIZE were set inside the launcher that started `started` processes, as by torchrun under srun,
 * rather than inherited from outside it. Only a program that starts ranks itself sets LOCAL_WORLD_SIZE. */
static bool prefers_variables(int started, bool has_pmi)
{
    if (!is_set("RANK") || !is_set("WORLD_SIZE") || (has_pmi && has_inner_launcher()))
        return false;
    long size = strtol(variable("WORLD_SIZE"), NULL, 10);
    bool prefers = is_set("LOCAL_WORLD_SIZE") || size > started || (size == started && !has_pmi);
    if (size < started && (size == 1 || !prefers))
        log_line(LOG_WARN, "WORLD_SIZE is %ld, but a launcher started %d processes; %s", size, started,
                 prefers ? "each is a job of its own, since LOCAL_WORLD_SIZE is set too"
                         : "it is ignored, since LOCAL_WORLD_SIZE is not set");
    return prefers;
}

static tutti_status choose(struct launcher *launcher)
{
    bool has_pmi = is_set("PMI_FD"), has_pmix = is_set("PMIX_RANK") || is_set("PMIX_NAMESPACE");
    const struct size_variable *source = size_variables;
    while (source < size_variables + COUNT_OF(size_variables) - 1 && !is_set(source->variable))
        source++;
    int started = has_pmix; /* a lower bound */
    if (is_set(source->variable) && read_number(source->variable, "", 1, INT_MAX, &started) != TUTTI_OK)
        return TUTTI_ERR_SETTING;

    if (prefers_variables(started, has_pmi || has_pmix))
        return use_variables(launcher);
    /* If both protocols are present, prefer the inner launcher's to srun's. A PMI_FD without PMI_SIZE comes from `tutti
     * run`, and is meant for other MPI libraries. */
    if (has_pmix && (!has_pmi || !is_set("PMI_SIZE") || is_set("OMPI_COMM_WORLD_SIZE")))
        return use_pmix(launcher);
    if (has_pmi)
        return use_pmi(launcher);
    if (is_set("PALS_APID") && is_set("SLURM_STEP_NODELIST") && is_number("SLURM_STEP_NUM_TASKS", started) &&
        !is_set("PMI_PORT"))
        return use_cray_shasta(launcher);

    if (is_set("PMI_PORT"))
        return fail(TUTTI_ERR_SETTING, "the launcher offers PMI on a port (PMI_PORT), but Tutti needs PMI_FD; use "
                                       "Hydra's mpiexec without -pmi-port");
    if (started > 1)
        return fail(TUTTI_ERR_SETTING, "this is one of %d processes (%s), but cannot find the others: %s", started,
                    source->variable, source->advice);
    if (is_set("PMI_RANK") && !is_set("PMI_SIZE"))
        return fail(TUTTI_ERR_SETTING, "PMI_RANK is set, but PMI_FD and PMI_SIZE are not");
    if (is_set("RANK") || is_set("WORLD_SIZE"))
        return use_variables(launcher);
    if (is_set("PET_NNODES") && !is_number("PET_NNODES", 1)) /* as in a batch script, it may be meant */
        log_line(LOG_WARN,
                 "PET_NNODES is %.64s, but no launcher started this process, so it is a job of its own; "
                 "start it with `tutti run` or torchrun",
                 variable("PET_NNODES"));
    return TUTTI_OK;
}

tutti_status launcher_find(struct launcher *launcher, const struct settings *settings)
{
    *launcher = (struct launcher){settings, "no launcher", .size = 1};
    tutti_status status = choose(launcher);
    if (status == TUTTI_OK && !launcher->share_id)
        leave_job_if_child(launcher);
    return status;
}

/* ---- Another library's job ---- */

static int peek_rank(void)
{
    static const char *const names[] = {"RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "SLURM_PROCID"};
    int rank = -1;
    for (size_t i = 0; i < COUNT_OF(names) && rank < 0; i++)
        read_number(names[i], "", 0, TUTTI_MAX_RANKS - 1, &rank);
    return rank;
}

/* The innermost launcher decides. With MASTER_ADDR, several of Slurm's steps may make up one job. */
static bool peek_one_host(const char *master_host)
{
    static const char *const sizes[][2] = {{"LOCAL_WORLD_SIZE", "WORLD_SIZE"},
                                           {"OMPI_COMM_WORLD_LOCAL_SIZE", "OMPI_COMM_WORLD_SIZE"},
                                           {"MPI_LOCALNRANKS", "PMI_SIZE"}};
    if (text_find_word((const char *[]){"localhost", "127.0.0.1", "::1", "[::1]", NULL}, master_host) >= 0)
        return true;
    for (size_t i = 0; i < COUNT_OF(sizes); i++)
        if (is_set(sizes[i][0]))
            return is_number(sizes[i][1], (int)strtol(variable(sizes[i][0]), NULL, 10));
    return is_number("SLURM_JOB_NUM_NODES", 1) ||
           is_number(is_set("MASTER_ADDR") ? "WORLD_SIZE" : "SLURM_STEP_NUM_NODES", 1);
}

/* Open MPI and Hydra start their daemons in a step of Slurm's, which may lack the first host. */
static void peek_master(struct launcher *launcher)
{
    const char *host = variable("MASTER_ADDR"), *id = launcher->settings->comm_id, *colon = strrchr(id, ':');
    char *job = launcher->job;
    if (*host) {
        text_append(launcher->master_host, sizeof launcher->master_host, "%.*s", (int)strcspn(host, SPACES), host);
        text_append(job, sizeof launcher->job, "/%ld/%s", strtol(variable("MASTER_PORT"), NULL, 10),
                    variable("TORCHELASTIC_RUN_ID"));
    } else if (colon) {
        text_append(launcher->master_host, sizeof launcher->master_host, "%.*s", (int)(colon - id), id);
        text_append(job, sizeof launcher->job, "%s", colon);
    } else if (is_set("SLURM_JOB_ID")) {
        bool is_step = is_set("SLURM_STEP_NODELIST") && !is_set("OMPI_COMM_WORLD_SIZE") && !is_set("MPI_LOCALNRANKS");
        read_first_host(variable(is_step ? "SLURM_STEP_NODELIST" : "SLURM_JOB_NODELIST"), launcher->master_host,
                        sizeof launcher->master_host);
        text_append(job, sizeof launcher->job, "/%s.%s", variable("SLURM_JOB_ID"),
                    is_step ? variable("SLURM_STEP_ID") : "");
    }
}

/* Programs take the ports after MASTER_PORT too, so this one is above those that Linux hands out by default. */
void launcher_peek(struct launcher *launcher, const struct settings *settings)
{
    enum { FIRST_PORT = 61000, PORTS = UINT16_MAX - FIRST_PORT + 1 };
    *launcher = (struct launcher){settings, .rank = peek_rank(), .job = "observed"};
    peek_master(launcher);
    if (peek_one_host(launcher->master_host))
        *launcher->master_host = '\0';
    launcher->master_port =
        settings->master_port ? settings->master_port : FIRST_PORT + (int)(hash_text(0, launcher->job) % PORTS);
}

/* ---- The world ---- */

void launcher_note_joined(const struct launcher *launcher)
{
    claim_take(launcher->claim_key, launcher->is_claim_unique, launcher->share_id); /* PMI lasts until exit too */
    joined.pid = getpid();
    joined.rank = launcher->rank;
    joined.size = launcher->size;
}

void launcher_note_abort(int rank, int status)
{
    struct daemon daemon = joined.pid == getpid() ? daemon_find(joined.rank, joined.size) : (struct daemon){0};
    daemon_abort(&daemon, rank, status);
}

int launcher_guess_size(void)
{
    long most = 0;
    for (size_t i = 0; i <= COUNT_OF(size_variables); i++) {
        long size = strtol(variable(i ? size_variables[i - 1].variable : "WORLD_SIZE"), NULL, 10);
        most = size > most && size <= TUTTI_MAX_RANKS ? size : most;
    }
    return (int)most;
}

static bool has_unread_output(int fd)
{
    struct stat facts;
    int bytes = 0;
    return fstat(fd, &facts) == 0 && S_ISFIFO(facts.st_mode) && ioctl(fd, FIONREAD, &bytes) == 0 && bytes > 0;
}

/* A launcher that aborts may drop the output that it has yet to read, which says why. */
void tutti_launcher_abort(int status, const char *reason)
{
    static const double patience = 0.2;
    bool has_pmi = is_set("PMI_SIZE") || is_set("PMIX_RANK");
    for (double end = clock_now() + patience; has_pmi && clock_now() < end; usleep(1000))
        if (!has_unread_output(STDOUT_FILENO) && !has_unread_output(STDERR_FILENO))
            break;
    pmi_abort(status);
    pmix_abort(status, reason ? reason : "");
}

int tutti_launcher_appnum(void)
{
    int number = pmi_appnum();
    if (number < 0)
        number = pmix_appnum();
    if (number < 0 && is_set("TUTTI_APPNUM"))
        read_number("TUTTI_APPNUM", "", 0, INT_MAX, &number);
    return number < 0 && is_number("PMI_SIZE", 1) ? 0 : number; /* one rank does not connect */
}

void launcher_describe(fact_visitor *visit, void *context)
{
    visit(&(tutti_fact){"components", "pmi", "on", ""}, context);
    const char *version = pmix_version();
    visit(
        &(tutti_fact){"components", "pmix", version ? "on" : "off", TEXT("%s", version ? version : tutti_last_error())},
        context);
}
