/* `tutti run --hostfile`, and `mpirun` with other hosts: rewrites the list of hosts for Hydra or Open MPI's launcher,
 * whichever is installed, and execs that launcher. */
#include "hostfile.h"

#include <assert.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <tutti.h>
#include <unistd.h>

enum { MAX_LIST_BYTES = 100000 }; /* of one argument; Linux allows 128 KiB */

static struct cli_words command; /* lasts until exec */

static void write_setting(FILE *file, const struct host *host, enum key key, const char *name, bool is_supported)
{
    if (host->values[key] && is_supported)
        fprintf(file, " %s=%s", name, host->values[key]);
    else if (host->values[key])
        cli_error("%s=%s is ignored for %s: %s has no such setting", name, host->values[key], host->name,
                  command.items[0]);
}

static void write_host(FILE *file, const struct host *host, int slots, enum dialect dialect)
{
    fprintf(file, dialect == HYDRA ? "%s:%d" : "%s slots=%d", host->name, slots);
    if (dialect == OPEN_MPI && host->max_slots)
        fprintf(file, " max_slots=%d", host->max_slots);
    write_setting(file, host, USER, dialect == HYDRA ? "user" : "username", true);
    write_setting(file, host, PORT, "port", dialect == OPEN_MPI);
    write_setting(file, host, IFHN, "ifhn", false); /* old hostfiles have it, but Hydra 4 refuses it */
    write_setting(file, host, BINDING, "binding", dialect == HYDRA);
    fputc('\n', file);
}

/* ---- mpirun's own order of ranks ---- */

/* The fewest ranks whose hosts, repeated, are those of all ranks. Hydra starts its list again by itself. */
static int find_period(const int *host_of, int ranks)
{
    int *border = cli_alloc((size_t)ranks, sizeof *border); /* Knuth, Morris and Pratt's table */
    for (int i = 1, length = 0; i < ranks; i++) {
        while (length && host_of[i] != host_of[length])
            length = border[length - 1];
        border[i] = length += host_of[i] == host_of[length];
    }
    int period = ranks - border[ranks - 1];
    free(border);
    return period;
}

/* Whether each host's ranks are one block. */
static bool has_blocks(const int *host_of, int ranks)
{
    bool *is_seen = cli_alloc((size_t)hostfile_hosts().count, sizeof *is_seen), has = true;
    for (int rank = 0; rank < ranks; is_seen[host_of[rank++]] = true)
        has &= !is_seen[host_of[rank]] || host_of[rank] == host_of[rank - 1];
    free(is_seen);
    return has;
}

/* How many ranks Hydra's list describes. */
static int listed_ranks(const struct options *options)
{
    int ranks = options_total_ranks(options);
    return has_blocks(options->host_of, ranks) ? ranks : find_period(options->host_of, ranks);
}

static bool has_setting(enum key key)
{
    struct hosts hosts = hostfile_hosts();
    bool has = false;
    for (int i = 0; i < hosts.count; i++)
        has |= hosts.items[i].values[key] != NULL;
    return has;
}

/* From a hostfile, Open MPI gives each host one block of ranks, and version 4 puts this host first. Any other order
 * takes its sequential mapper, whose file has no room for settings. */
static bool uses_sequence(const struct options *options)
{
    if (!options->host_of)
        return false;
    struct hosts hosts = hostfile_hosts();
    bool is_needed = !has_blocks(options->host_of, options_total_ranks(options));
    if (has_setting(USER) || has_setting(PORT)) {
        if (is_needed)
            cli_usage_error("with this order of ranks, Open MPI's launcher takes no user or port; put them in "
                            "~/.ssh/config");
        return false;
    }
    for (int i = 0; i < hosts.count; i++)
        is_needed |= i != options->host_of[0] && hostfile_is_this_host(&hosts.items[i]);
    return is_needed || options->policy.uses_rankfile;
}

/* Each rank's host, and then the host of each slot that is left, where MPI_Comm_spawn may start more. Returns how many.
 */
static int list_slots(const struct options *options, int **host_of)
{
    struct hosts hosts = hostfile_hosts();
    int ranks = options_total_ranks(options), count = ranks, last = options->host_of[ranks - 1];
    int *used = cli_alloc((size_t)hosts.count, sizeof *used);
    *host_of = memcpy(cli_alloc((size_t)ranks, sizeof **host_of), options->host_of, (size_t)ranks * sizeof **host_of);
    for (int rank = 0; rank < ranks; rank++)
        used[options->host_of[rank]]++;
    for (int i = 0; i < hosts.count; i++) {
        int host = (last + i) % hosts.count, left = hosts.items[host].slots - used[host];
        bool is_skipped = options->policy.skips_this_host && hostfile_is_this_host(&hosts.items[host]);
        if (left <= 0 || is_skipped || (used[host] && host != last)) /* a second block would be a second daemon */
            continue;
        *host_of = cli_realloc(*host_of, (size_t)count + (size_t)left, sizeof **host_of);
        while (left--)
            (*host_of)[count++] = host;
    }
    free(used);
    return count;
}

static void write_layout(FILE *file, const struct options *options, enum dialect dialect)
{
    const struct host *hosts = hostfile_hosts().items;
    int *host_of, count = list_slots(options, &host_of);
    bool is_sequence = dialect == OPEN_MPI && uses_sequence(options);
    if (!is_sequence && listed_ranks(options) < options_total_ranks(options))
        count = listed_ranks(options);
    for (int first = 0, end = 1; first < count; first = end++) {
        while (!is_sequence && end < count && host_of[end] == host_of[first])
            end++;
        if (is_sequence)
            fprintf(file, "%s\n", hosts[host_of[first]].name);
        else
            write_host(file, &hosts[host_of[first]], end - first, dialect);
    }
    free(host_of);
}

/* The file has no name, and lasts as long as the launcher that inherits it. */
static const char *write_hosts(const struct options *options, enum dialect dialect)
{
    struct hosts hosts = hostfile_hosts();
    int fd = memfd_create("hostfile", 0);
    FILE *file = fd < 0 ? NULL : fdopen(fd, "w");
    if (!file)
        cli_fail("cannot write the list of hosts: %m");
    if (options->host_of)
        write_layout(file, options, dialect);
    for (int i = 0; !options->host_of && i < hosts.count; i++)
        write_host(file, &hosts.items[i], hosts.items[i].slots, dialect);
    if (fflush(file) != 0)
        cli_fail("cannot write the list of hosts: %m");
    return cli_format("/proc/self/fd/%d", fd);
}

/* A flag whose value has an item for each of the first `ranks`: its host, or with no `host_of`, its slot. */
static const char *make_list(const char *flag, int ranks, char *const *slots, const int *host_of)
{
    char *text = NULL;
    size_t size;
    FILE *stream = open_memstream(&text, &size);
    if (!stream)
        cli_fail("out of memory");
    fprintf(stream, "%s", flag);
    for (int rank = 0; rank < ranks; rank++) {
        if (!host_of)
            fprintf(stream, "%c%s", rank ? '/' : '=', slots[rank]);
        else
            fprintf(stream, "%c%d", rank ? ',' : '=', host_of[rank]);
    }
    fclose(stream);
    if (size > MAX_LIST_BYTES)
        cli_usage_error("the places of %d ranks take %zu bytes to describe, and the limit is %d; use --map-by", ranks,
                        size, MAX_LIST_BYTES);
    return text;
}

/* ---- The command ---- */

static void add_pair(const char *flag, const char *value)
{
    cli_words_add(&command, flag);
    cli_words_add(&command, value);
}

static void add_all(const struct cli_words *words)
{
    for (int i = 0; i < words->count; i++)
        cli_words_add(&command, words->items[i]);
}

/* Starts the command with the first launcher in PATH whose dialect is `wanted`, if there is one. A bare `mpirun` may
 * belong to any MPI, even to Tutti, so it counts only with ompi_info beside it. */
static bool find_launcher(const bool *wanted, enum dialect *dialect)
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
            if (wanted[launchers[i].dialect] && environment_is_program(folder, launchers[i].name) &&
                environment_is_program(folder, launchers[i].companion)) {
                cli_words_add(&command, cli_format("%s/%s", folder, launchers[i].name));
                free(folders);
                *dialect = launchers[i].dialect;
                return true;
            }
        }
    }
    free(folders);
    return false;
}

/* A launcher whose own flags were given comes before the other. */
static enum dialect add_launcher(const struct options *options)
{
    enum dialect dialect;
    bool preferred[] = {[HYDRA] = options->launcher_flags[HYDRA].count,
                        [OPEN_MPI] = options->launcher_flags[OPEN_MPI].count || options->input_rank > 0};
    if (!find_launcher(preferred, &dialect) && !find_launcher((bool[]){true, true}, &dialect))
        cli_fail(
            "other hosts need Hydra's or Open MPI's launcher, and neither is in PATH: install the package mpich or "
            "openmpi-bin, or start each host with `tutti run --nnodes`");
    const struct cli_words *others = &options->launcher_flags[dialect == HYDRA ? OPEN_MPI : HYDRA];
    if (others->count)
        cli_error("%s %s has no effect: other hosts are reached through %s", others->items[0],
                  others->count > 1 ? others->items[1] : "", command.items[0]);
    return dialect;
}

/* Whether each rank starts through `tutti mpirun`, which binds it. */
static bool ranks_apply_flags(const struct options *options)
{
    return options->is_mpirun && (options->faces || options->shows_map || options->policy.uses_rankfile ||
                                  options->rank_flags.count > options->keeps_mpi || !options->keeps_mpi);
}

static bool launcher_tags(const struct options *options)
{
    return options->style.tags && !output_needs_filter(&options->style);
}

static void add_hydra_options(const struct options *options)
{
    add_pair("-f", write_hosts(options, HYDRA));
    unsetenv("HYDRA_ENV"); /* so it sends all variables. With -genvall, Hydra 5 fails at the first spawn */
    if (options->tolerance == TOLERANCE_ULFM)
        cli_words_add(&command, "-disable-auto-cleanup");
    if (launcher_tags(options))
        add_pair("-prepend-pattern", "[%r] ");
    if (!options->is_mpirun && options->policy.binding != BIND_DEFAULT)
        add_pair("-bind-to", options->policy.binding == BIND_NONE ? "none" : "core");
    if (options->input_rank > 0)
        cli_usage_error("--stdin %d needs Open MPI's launcher: Hydra gives input only to rank 0", options->input_rank);
}

static void add_open_mpi_options(const struct options *options)
{
    add_pair(uses_sequence(options) ? "--default-hostfile" : "--hostfile", write_hosts(options, OPEN_MPI));
    if (uses_sequence(options))
        add_pair("--map-by", "seq");
    /* With this, Open MPI 5 would put spawned processes on the first host, and not in the slots that are left. */
    if (!options->host_of || options->policy.oversubscription == OVERSUBSCRIBE_YES ||
        options_total_ranks(options) >= hostfile_slots())
        cli_words_add(&command, "--oversubscribe");
    cli_words_add(&command, "--allow-run-as-root");
    if (options->tolerance == TOLERANCE_ULFM) /* Open MPI 4 has no --with-ft */
        cli_words_add(&command, "--enable-recovery");
    if (launcher_tags(options))
        cli_words_add(&command, "--tag-output");
    if (ranks_apply_flags(options) || options->policy.binding == BIND_NONE)
        add_pair("--bind-to", "none");
    else if (options->policy.binding != BIND_DEFAULT)
        add_pair("--bind-to", "core:overload-allowed");
    if (options->input_rank > 0)
        add_pair("--stdin", cli_format("%d", options->input_rank));
}

static bool has_prefix(const char *entry, const char *const *prefixes)
{
    while (*prefixes && strncmp(entry, *prefixes, strlen(*prefixes)) != 0)
        prefixes++;
    return *prefixes;
}

/* Names the variables that a program's ranks get, unless Hydra sends all. Their values stay off the command line. */
static void add_variables(const struct options *options, const struct passing *passing, enum dialect dialect)
{
    static const char *const settings[] = {"TUTTI_", "NCCL_", "MCCL_", "MASTER_ADDR=", "MASTER_PORT=", NULL};
    static const char *const of_one_host[] = {"PMI", "OMPI_", "HOSTNAME=", "SSH_", "DISPLAY=", "_=", NULL};
    if (dialect == HYDRA && passing->kind != PASSES_NAMED)
        return;
    const char *flag = dialect == HYDRA ? "-envlist" : "-x";
    struct cli_words names = {0};
    for (int i = 0; i < options->forwarded.count; i++)
        cli_words_add(&names, options->forwarded.items[i]);
    for (int i = 0; i < passing->names.count; i++)
        cli_words_add(&names, passing->names.items[i]);
    for (char **entry = environ; *entry; entry++)
        if (has_prefix(*entry, settings) || (passing->kind == PASSES_ALL && !has_prefix(*entry, of_one_host)))
            cli_words_add(&names, cli_format("%.*s", (int)strcspn(*entry, "="), *entry));
    char *list = NULL;
    for (int i = 0; i < names.count; i++) {
        if (!getenv(names.items[i]))
            continue;
        if (dialect == OPEN_MPI) {
            add_pair(flag, names.items[i]);
            continue;
        }
        char *before = list;
        list = before ? cli_format("%s,%s", before, names.items[i]) : cli_format("%s", names.items[i]);
        free(before);
    }
    if (list)
        add_pair(flag, list);
    else if (dialect == HYDRA)
        cli_words_add(&command, "-envnone");
    free(names.items);
}

static bool asks_for_place(const struct policy *policy)
{
    return policy->binding != BIND_DEFAULT || policy->map.count || policy->cpus_per_rank || policy->cpu_set ||
           policy->uses_rankfile;
}

static void add_rank_flags(const struct options *options, enum dialect dialect)
{
    assert(options->host_of);
    const struct cli_words *slots = &options->policy.slots;
    cli_words_add(&command, dialect == HYDRA ? "--under=hydra" : "--under=openmpi");
    add_all(&options->rank_flags);
    if (dialect == HYDRA && has_setting(BINDING) && !asks_for_place(&options->policy))
        cli_words_add(&command, "--bind-to=none"); /* Hydra binds as its hostfile says */
    if (options->shows_map)
        cli_words_add(&command, "--report-bindings");
    if (options->style.folder)
        cli_words_add(&command, cli_format("--start-folder=%s", options->style.folder));
    if (slots->count)
        cli_words_add(&command, make_list("--slots-of-ranks", slots->count, slots->items, NULL));
    if (dialect == HYDRA && !has_blocks(options->host_of, listed_ranks(options)))
        cli_words_add(&command, make_list("--host-of-ranks", listed_ranks(options), NULL, options->host_of));
}

static void add_program(const struct options *options, const struct program *program, enum dialect dialect)
{
    add_variables(options, &program->passing, dialect);
    add_pair("-n", cli_format("%d", program->ranks));
    if (ranks_apply_flags(options)) {
        add_pair(environment_own_path(), "mpirun");
        add_rank_flags(options, dialect);
    } else if (options->faces || !options->keeps_mpi) { /* in each rank, not in the launcher */
        add_pair(environment_own_path(), "run");
    }
    if (options->faces)
        cli_words_add(&command, cli_format("--as=%s", options->faces));
    if (!options->keeps_mpi)
        cli_words_add(&command, "--as=mpi");
    for (char **word = program->argv; *word; word++)
        cli_words_add(&command, *word);
}

/* For `tutti run`, which leaves the order of ranks to the launcher. */
static void read_hosts(const struct options *options)
{
    hostfile_read(options->hostfile);
    struct hosts hosts = hostfile_hosts();
    int max_ranks = 0;
    for (const struct host *host = hosts.items; host < hosts.items + hosts.count; host++)
        max_ranks += host->max_slots ? host->max_slots : TUTTI_MAX_HOST_RANKS;
    if (!options->programs[0].ranks)
        options->programs[0].ranks = hostfile_slots();
    if (options_total_ranks(options) > max_ranks)
        cli_usage_error("%d ranks are too many for the hosts of %s, which take %d at most",
                        options_total_ranks(options), options->hostfile, max_ranks);
}

void mpi_launcher_exec(const struct options *options)
{
    if (!options->host_of)
        read_hosts(options);
    struct hosts hosts = hostfile_hosts();
    for (int rank = 0, ranks = options_total_ranks(options); options->host_of && options->shows_map && rank < ranks;
         rank++)
        printf("rank %d on %s\n", rank, hosts.items[options->host_of[rank]].name);
    cli_flush();
    if (options->is_dry_run)
        exit(0);
    for (int i = 0; i < hosts.count; i++)
        pattern_empty_shared_files(&options->style, hosts.items[i].name);

    environment_clear_rank(); /* the library would prefer these to the launcher's variables */
    if (options->is_mpirun || options->time_limit)
        unsetenv("MPIEXEC_TIMEOUT"); /* the launcher would end the job before the ranks are asked what they wait for */
    if (options->input_rank == NO_RANK && dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO) < 0)
        cli_fail("cannot open /dev/null: %m");
    enum dialect dialect = add_launcher(options);
    (dialect == HYDRA ? add_hydra_options : add_open_mpi_options)(options);
    add_all(&options->launcher_flags[dialect]);
    for (int i = 0; i < options->program_count; i++) {
        if (i > 0)
            cli_words_add(&command, ":");
        add_program(options, &options->programs[i], dialect);
    }
    /* Hydra only passes SIGTERM on, but its proxies kill the ranks once it is dead. Open MPI's launcher kills them
     * itself. */
    if (options->time_limit)
        time_limit_start(options, dialect == HYDRA ? 2 : 10);
    execv(command.items[0], command.items);
    exit(job_explain_exec_error(command.items[0], errno));
}
