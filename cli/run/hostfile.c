/* `tutti run --hostfile`: reads a hostfile in Hydra's or Open MPI's format, writes it again for whichever of their
 * launchers is installed, and becomes that launcher. */
#include "run.h"

#include <ctype.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <tutti.h>
#include <unistd.h>

enum { MAX_HOSTS = 16384, MAX_LINE = 4096, MAX_NAME = 255 };

#define SPACES " \t\v\f"

enum dialect { HYDRA, OPEN_MPI };

enum key { SLOTS, MAX_SLOTS, USER, PORT, IFHN, BINDING, KEY_COUNT };

static const struct key_name {
    const char *name; /* with '_' where either that or '-' may be written */
    enum key key;
} key_names[] = {
    {"slots", SLOTS},         {"cpu", SLOTS},         {"count", SLOTS},       {"max_slots", MAX_SLOTS},
    {"slots_max", MAX_SLOTS}, {"max_cpu", MAX_SLOTS}, {"cpu_max", MAX_SLOTS}, {"max_count", MAX_SLOTS},
    {"count_max", MAX_SLOTS}, {"user", USER},         {"username", USER},     {"user_name", USER},
    {"port", PORT},           {"ifhn", IFHN},         {"binding", BINDING},
};

struct host {
    const char *name;
    int slots, max_slots; /* the second is 0 for no limit */
    const char *values[KEY_COUNT];
};

/* All of this lasts until exec. */
static struct host *hosts;
static int host_count;
static const char **command;
static size_t command_length;
static char where[512]; /* "FILE:LINE", for messages */

/* Names go on to ssh's command line, and from there to a shell. */
static const char *check_word(const char *what, const char *word, const char *punctuation)
{
    bool valid = *word && *word != '-' && strlen(word) <= MAX_NAME;
    for (const char *at = word; *at; at++)
        valid &= isalnum((unsigned char)*at) || strchr(punctuation, *at);
    if (!valid)
        cli_usage_error("%s: '%s' is not a valid %s", where, word, what);
    return word;
}

static int parse_number(const char *name, const char *text, int max)
{
    char what[sizeof where + 32];
    snprintf(what, sizeof what, "%s: %s", where, name);
    return (int)cli_parse_integer(what, text, 1, max);
}

static void set_value(struct host *host, enum key key, const char *value)
{
    if (host->values[key] && strcmp(host->values[key], value) != 0)
        cli_usage_error("%s: both '%s' and '%s' are given for one setting of %s", where, host->values[key], value,
                        host->name);
    host->values[key] = value;
}

/* Cuts the next word off `*rest`. Spaces around '=' and ':' do not part words. */
static char *next_word(char **rest)
{
    char *word = *rest + strspn(*rest, SPACES), *from = word, *to = word;
    while (*from) {
        char *next = from + strspn(from, SPACES);
        if (next > from && (!*next || !(strchr("=:", *next) || strchr("=:", to[-1]))))
            break;
        *to++ = *next;
        from = next + 1;
    }
    *rest = from + (*from != '\0');
    *to = '\0';
    return *word ? word : NULL;
}

static void parse_setting(struct host *host, char *word)
{
    char *value = word, *name = strsep(&value, "=");
    if (!value)
        cli_usage_error("%s: expected a setting such as slots=4, not '%s'; each host needs a line of its own", where,
                        name);
    for (char *dash = name; (dash = strchr(dash, '-'));)
        *dash = '_';
    for (size_t i = 0; i < CLI_COUNT(key_names); i++) {
        if (strcasecmp(name, key_names[i].name) == 0) {
            set_value(host, key_names[i].key, check_word(key_names[i].name, value, "-_.,:+"));
            return;
        }
    }
    cli_usage_error("%s: unknown setting '%s'; there are slots, max_slots, user, port, ifhn and binding", where, name);
}

/* Lines for one host add up, since Open MPI refuses to be given a host's slots twice. */
static void add_host(const struct host *line)
{
    struct host *host = hosts;
    while (host < hosts + host_count && strcasecmp(host->name, line->name) != 0)
        host++;
    if (host == hosts + MAX_HOSTS)
        cli_usage_error("%s: too many hosts: the limit is %d", where, MAX_HOSTS);
    if (host == hosts + host_count)
        hosts[host_count++].name = cli_format("%s", line->name);
    host->slots += line->slots;
    host->max_slots += line->max_slots;
    if (host->slots > TUTTI_MAX_HOST_RANKS)
        cli_usage_error("%s: %s has more than %d slots", where, host->name, TUTTI_MAX_HOST_RANKS);
    if (host->max_slots && host->slots > host->max_slots)
        cli_usage_error("%s: %s has more slots than max_slots", where, host->name);
    for (int key = USER; key < KEY_COUNT; key++)
        if (line->values[key])
            set_value(host, (enum key)key, host->values[key] ? line->values[key] : cli_format("%s", line->values[key]));
}

/* [USER@]HOST[:SLOTS] [KEY=VALUE]... */
static void parse_line(char *rest)
{
    char *name = next_word(&rest);
    if (!name)
        return;
    struct host host = {0};
    if (strchr(name, '@'))
        host.values[USER] = check_word("user", strsep(&name, "@"), "-_.");
    if (strchr(name, ':') != strrchr(name, ':'))
        cli_usage_error("%s: '%s' is not HOST or HOST:SLOTS; give an IPv6 host by its name", where, name);
    host.name = check_word("host name", strsep(&name, ":"), "-_.");
    host.values[SLOTS] = name;
    for (char *word; (word = next_word(&rest));)
        parse_setting(&host, word);

    if (host.values[PORT])
        parse_number("port", host.values[PORT], 65535);
    if (host.values[MAX_SLOTS])
        host.slots = host.max_slots = parse_number("max_slots", host.values[MAX_SLOTS], TUTTI_MAX_HOST_RANKS);
    if (host.values[SLOTS] || !host.slots)
        host.slots = parse_number("slots", host.values[SLOTS] ? host.values[SLOTS] : "1", TUTTI_MAX_HOST_RANKS);
    add_host(&host);
}

/* Reads one line without its comments, which are #, // and C's own. Returns false at the end of the file. */
static bool read_line(FILE *file, char *line, bool *in_comment)
{
    size_t length = 0;
    int byte, previous = 0;
    for (bool skip = false; (byte = getc(file)) != EOF && byte != '\n' && byte != '\r'; previous = byte) {
        if (byte == '\0')
            cli_usage_error("%s: this is not plain text; save it as ASCII or UTF-8", where);
        if (length == MAX_LINE)
            cli_usage_error("%s: the line is longer than %d bytes", where, MAX_LINE);
        bool opens = !skip && !*in_comment && previous == '/' && (byte == '*' || byte == '/');
        bool closes = *in_comment && previous == '*' && byte == '/';
        if (opens)
            line[length - 1] = ' ';
        skip |= (opens && byte == '/') || (!*in_comment && byte == '#');
        *in_comment |= opens && byte == '*';
        line[length++] = (char)(skip || *in_comment ? ' ' : byte);
        *in_comment &= !closes;
        if (opens || closes)
            byte = 0;
    }
    int next = byte == '\r' ? getc(file) : '\n';
    if (next != '\n')
        ungetc(next, file);
    line[length] = '\0';
    return byte != EOF || length > 0;
}

static void read_hosts(const struct options *options)
{
    const char *path = options->hostfile;
    static const char byte_order_mark[] = "\xef\xbb\xbf";
    char line[MAX_LINE + 1];
    bool in_comment = false;
    FILE *file = fopen(path, "re");
    hosts = cli_allocate(MAX_HOSTS, sizeof *hosts);
    for (int number = 1; file; number++) {
        snprintf(where, sizeof where, "%.400s:%d", path, number);
        if (!read_line(file, line, &in_comment))
            break;
        parse_line(strncmp(line, byte_order_mark, 3) == 0 ? line + 3 : line);
    }
    if (!file || ferror(file))
        cli_usage_error("cannot read the hostfile '%s': %m", path);
    fclose(file);
    if (in_comment)
        cli_usage_error("%s: a comment is not closed", path);
    if (!host_count)
        cli_usage_error("%s names no host", path);
    for (int i = 0; i < host_count && options->host_slots; i++) {
        hosts[i].slots = options->host_slots;
        hosts[i].max_slots = 0;
    }
}

int hostfile_local_slots(const struct options *options)
{
    char own[MAX_NAME + 1] = "";
    gethostname(own, MAX_NAME);
    read_hosts(options);
    int slots = 0;
    for (const struct host *host = hosts; host < hosts + host_count; slots += host++->slots)
        if (strcasecmp(host->name, own) != 0 && strcasecmp(host->name, "localhost") != 0 &&
            strcmp(host->name, "127.0.0.1") != 0)
            return 0;
    return slots;
}

static void write_setting(FILE *file, const struct host *host, enum key key, const char *name, bool understood)
{
    if (host->values[key] && understood)
        fprintf(file, " %s=%s", name, host->values[key]);
    else if (host->values[key])
        cli_error("%s=%s is ignored for %s: %s has no such setting", name, host->values[key], host->name, command[0]);
}

/* The file has no name, and lasts as long as the launcher that inherits it. */
static const char *write_hosts(enum dialect dialect)
{
    int fd = memfd_create("hostfile", 0);
    FILE *file = fd < 0 ? NULL : fdopen(fd, "w");
    for (const struct host *host = hosts; file && host < hosts + host_count; host++) {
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

static void add(const char *word)
{
    command = cli_reallocate(command, command_length + 2, sizeof *command);
    command[command_length++] = word;
    command[command_length] = NULL;
}

static void add_pair(const char *flag, const char *value)
{
    add(flag);
    add(value);
}

/* Starts the command with the first launcher in PATH. A bare `mpirun` may be anybody's, even ours. */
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
                add(cli_format("%s/%s", folder, launchers[i].name));
                free(folders);
                return launchers[i].dialect;
            }
        }
    }
    free(folders);
    cli_fail("--hostfile needs Hydra's or Open MPI's launcher, and neither is in PATH: install the package mpich or "
             "openmpi-bin, or start each host with --nnodes");
}

static void add_hydra_options(const struct options *options)
{
    add_pair("-f", write_hosts(HYDRA));
    add("-genvall");
    if (options->tag)
        add_pair("-prepend-pattern", "[%r] ");
    if (options->binding != BIND_SHARE)
        add_pair("-bind-to", options->binding == BIND_CORE ? "core" : "none");
}

static void add_open_mpi_options(const struct options *options)
{
    add_pair("--hostfile", write_hosts(OPEN_MPI));
    add("--oversubscribe");
    add("--allow-run-as-root");
    if (options->tag)
        add("--tag-output");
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

void hostfile_hand_over(const struct options *options)
{
    if (!hosts)
        read_hosts(options);
    int slots = 0, room = 0;
    for (const struct host *host = hosts; host < hosts + host_count; host++) {
        slots += host->slots;
        room += host->max_slots ? host->max_slots : TUTTI_MAX_HOST_RANKS;
    }
    if (!options->programs[0].ranks)
        options->programs[0].ranks = slots;
    if (options_total_ranks(options) > room)
        cli_usage_error("%d ranks are too many for the hosts of %s, which take %d at most",
                        options_total_ranks(options), options->hostfile, room);

    environment_clear_rank(); /* the library would believe these rather than the launcher */
    enum dialect dialect = add_launcher();
    (dialect == HYDRA ? add_hydra_options : add_open_mpi_options)(options);
    for (int i = 0; i < options->program_count; i++) {
        if (i > 0)
            add(":");
        if (dialect == OPEN_MPI)
            add_open_mpi_settings(options);
        add_pair("-n", cli_format("%d", options->programs[i].ranks));
        if (options->faces) { /* in each rank, not in the launcher */
            add_pair(environment_own_path(), "run");
            add(cli_format("--as=%s", options->faces));
        }
        for (char **word = options->programs[i].argv; *word; word++)
            add(*word);
    }
    execv(command[0], (char *const *)command);
    exit(job_explain_exec_error(command[0], errno));
}
