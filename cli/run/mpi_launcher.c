/* `tutti run --hostfile`: rewrites the hostfile for Hydra or Open MPI's launcher, whichever is installed, and execs
 * that launcher. */
#include "hostfile.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <tutti.h>
#include <unistd.h>

enum dialect { HYDRA, OPEN_MPI };

static struct cli_words command; /* lasts until exec */

static void write_setting(FILE *file, const struct host *host, enum key key, const char *name, bool is_supported)
{
    if (host->values[key] && is_supported)
        fprintf(file, " %s=%s", name, host->values[key]);
    else if (host->values[key])
        cli_error("%s=%s is ignored for %s: %s has no such setting", name, host->values[key], host->name,
                  command.items[0]);
}

/* The file has no name, and lasts as long as the launcher that inherits it. */
static const char *write_hosts(struct hosts hosts, enum dialect dialect)
{
    int fd = memfd_create("hostfile", 0);
    FILE *file = fd < 0 ? NULL : fdopen(fd, "w");
    for (const struct host *host = hosts.first; file && host < hosts.end; host++) {
        if (dialect == HYDRA)
            fprintf(file, "%s:%d", host->name, host->slots);
        else
            fprintf(file, "%s slots=%d", host->name, host->slots);
        if (dialect == OPEN_MPI && host->max_slots)
            fprintf(file, " max_slots=%d", host->max_slots);
        write_setting(file, host, USER, dialect == HYDRA ? "user" : "username", true);
        write_setting(file, host, PORT, "port", dialect == OPEN_MPI);
        write_setting(file, host, IFHN, "ifhn", false); /* old hostfiles have it, but Hydra 4 refuses it */
        write_setting(file, host, BINDING, "binding", dialect == HYDRA);
        fputc('\n', file);
    }
    if (!file || fflush(file) != 0)
        cli_fail("cannot write the list of hosts: %m");
    return cli_format("/proc/self/fd/%d", fd);
}

static void add_pair(const char *flag, const char *value)
{
    cli_words_add(&command, flag);
    cli_words_add(&command, value);
}

/* Starts the command with the first launcher in PATH. A bare `mpirun` may belong to any MPI, even to Tutti, so it
 * counts only with ompi_info beside it. */
static enum dialect add_launcher(void)
{
    static const struct {
        const char *name, *companion;
        enum dialect dialect;
    } launchers[] = {
        {"mpiexec.hydra", "mpiexec.hydra", HYDRA},
        {"mpirun.openmpi", "mpirun.openmpi", OPEN_MPI},
        {"mpirun", "ompi_info", OPEN_MPI},
    };
    const char *path = getenv("PATH");
    char *folders = cli_format("%s", path ? path : "/usr/bin");
    for (char *state, *folder = strtok_r(folders, ":", &state); folder; folder = strtok_r(NULL, ":", &state)) {
        for (size_t i = 0; i < CLI_COUNT(launchers); i++) {
            if (environment_is_program(folder, launchers[i].name) &&
                environment_is_program(folder, launchers[i].companion)) {
                cli_words_add(&command, cli_format("%s/%s", folder, launchers[i].name));
                free(folders);
                return launchers[i].dialect;
            }
        }
    }
    free(folders);
    cli_fail("--hostfile needs Hydra's or Open MPI's launcher, and neither is in PATH: install the package mpich or "
             "openmpi-bin, or start each host with --nnodes");
}

static void add_hydra_options(const struct options *options, struct hosts hosts)
{
    add_pair("-f", write_hosts(hosts, HYDRA));
    cli_words_add(&command, "-genvall");
    if (options->tolerance == TOLERANCE_ULFM)
        cli_words_add(&command, "-disable-auto-cleanup");
    if (options->tag)
        add_pair("-prepend-pattern", "[%r] ");
    if (options->binding != BIND_SHARE)
        add_pair("-bind-to", options->binding == BIND_CORE ? "core" : "none");
}

static void add_open_mpi_options(const struct options *options, struct hosts hosts)
{
    add_pair("--hostfile", write_hosts(hosts, OPEN_MPI));
    cli_words_add(&command, "--oversubscribe");
    cli_words_add(&command, "--allow-run-as-root");
    if (options->tolerance == TOLERANCE_ULFM) /* Open MPI 4 has no --with-ft */
        cli_words_add(&command, "--enable-recovery");
    if (options->tag)
        cli_words_add(&command, "--tag-output");
    if (options->binding != BIND_SHARE)
        add_pair("--bind-to", options->binding == BIND_CORE ? "core:overload-allowed" : "none");
}

/* Open MPI forwards only the variables named for each program. Their values stay off the command line. */
static void add_open_mpi_settings(const struct options *options)
{
    for (char **name = options->forwarded; name && *name; name++)
        add_pair("-x", *name);
    static const char *const prefixes[] = {"TUTTI_", "NCCL_", "MCCL_", "MASTER_ADDR=", "MASTER_PORT="};
    for (char **entry = environ; *entry; entry++)
        for (size_t i = 0; i < CLI_COUNT(prefixes); i++)
            if (strncmp(*entry, prefixes[i], strlen(prefixes[i])) == 0)
                add_pair("-x", cli_format("%.*s", (int)strcspn(*entry, "="), *entry));
}

void mpi_launcher_exec(const struct options *options)
{
    struct hosts hosts = hostfile_read(options);
    int slots = 0, max_ranks = 0;
    for (const struct host *host = hosts.first; host < hosts.end; host++) {
        slots += host->slots;
        max_ranks += host->max_slots ? host->max_slots : TUTTI_MAX_HOST_RANKS;
    }
    if (!options->programs[0].ranks)
        options->programs[0].ranks = slots;
    if (options_total_ranks(options) > max_ranks)
        cli_usage_error("%d ranks are too many for the hosts of %s, which take %d at most",
                        options_total_ranks(options), options->hostfile, max_ranks);

    environment_clear_rank(); /* the library would prefer these to the launcher's variables */
    jax_clear_rank();
    enum dialect dialect = add_launcher();
    (dialect == HYDRA ? add_hydra_options : add_open_mpi_options)(options, hosts);
    for (int i = 0; i < options->program_count; i++) {
        if (i > 0)
            cli_words_add(&command, ":");
        if (dialect == OPEN_MPI)
            add_open_mpi_settings(options);
        add_pair("-n", cli_format("%d", options->programs[i].ranks));
        if (options->faces || !options->keeps_mpi) /* in each rank, not in the launcher */
            add_pair(environment_own_path(), "run");
        if (options->faces)
            cli_words_add(&command, cli_format("--as=%s", options->faces));
        if (!options->keeps_mpi)
            cli_words_add(&command, "--as=mpi");
        for (char **word = options->programs[i].argv; *word; word++)
            cli_words_add(&command, *word);
    }
    execv(command.items[0], command.items);
    exit(job_explain_exec_error(command.items[0], errno));
}
