/* `mpirun` and `mpiexec`: turns the everyday flags of MPICH's and Open MPI's launchers into those of `tutti run`. */
#include "run.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <tutti.h>
#include <unistd.h>

enum action {
    RANKS,
    PER_HOST,
    HOSTS,
    HOSTFILE,
    EXPORT,
    SET_ALL,
    SET,
    FOLDER,
    BIND,
    MAP,
    INTERFACE,
    MCA,
    WITH_FT,
    RECOVERY,
    TAG,
    AS,
    KEEP_MPI,
    IGNORE,
    VERSION,
    HELP
};

/* Each takes one dash or two. A row with no help is another name for the row above. */
static const struct flag {
    const char *name;
    enum action action;
    int value_count;
    const char *values, *help;
} flags[] = {
    {"-n", RANKS, 1, "N", "ranks of this program (default: one a core, or one for each slot of the hosts)"},
    {"-np", RANKS, 1, "N", NULL},
    {"-c", RANKS, 1, "N", NULL},
    {"-ppn", PER_HOST, 1, "N", "slots on each host"},
    {"-N", PER_HOST, 1, "N", NULL},
    {"-npernode", PER_HOST, 1, "N", NULL},
    {"-host", HOSTS, 1, "HOST[:SLOTS],...", "where to run"},
    {"-hosts", HOSTS, 1, "HOST[:SLOTS],...", NULL},
    {"-H", HOSTS, 1, "HOST[:SLOTS],...", NULL},
    {"-hostfile", HOSTFILE, 1, "FILE", "the same, from a file"},
    {"-machinefile", HOSTFILE, 1, "FILE", NULL},
    {"-f", HOSTFILE, 1, "FILE", NULL},
    {"-x", EXPORT, 1, "NAME[=VALUE]", "give all ranks this variable"},
    {"-genv", SET_ALL, 2, "NAME VALUE", "the same"},
    {"-env", SET, 2, "NAME VALUE", "the same, for this program"},
    {"-wdir", FOLDER, 1, "FOLDER", "where this program starts"},
    {"-wd", FOLDER, 1, "FOLDER", NULL},
    {"--bind-to", BIND, 1, "WHAT",
     "none, core or hwthread; a larger part gives the default, which shares the cores out"},
    {"--map-by", MAP, 1, "POLICY", "ppr:N:node is -ppn N; with any other, hosts are filled in order"},
    {"-iface", INTERFACE, 1, "NAME", "the network interface to use"},
    {"--mca", MCA, 2, "NAME VALUE",
     "btl_tcp_if_include and btl_tcp_if_exclude choose interfaces, and mpi_ft_enable is --with-ft; others have no "
     "effect"},
    {"--gmca", MCA, 2, "NAME VALUE", NULL},
    {"--with-ft", WITH_FT, 1, "ulfm|no", "let the program go on, and succeed, after a rank is killed"},
    {"-disable-auto-cleanup", RECOVERY, 0, "", "the same as --with-ft ulfm"},
    {"--enable-recovery", RECOVERY, 0, "", NULL},
    {"--tag-output", TAG, 0, "", "start each line of output with its rank"},
    {"-prepend-rank", TAG, 0, "", NULL},
    {"-l", TAG, 0, "", NULL},
    {"--as", AS, 1, "LIBRARY", "swap Tutti in for nccl, mccl or gloo too, as `tutti run --as` does"},
    {"--keep-mpi", KEEP_MPI, 0, "", "leave a prebuilt program the MPI that it was built with"},
    {"--oversubscribe", IGNORE, 0, "", "have no effect: they ask for what is always so"},
    {"--allow-run-as-root", IGNORE, 0, "", NULL},
    {"-genvall", IGNORE, 0, "", NULL},
    {"-envall", IGNORE, 0, "", NULL},
    {"--version", VERSION, 0, "", "show the version"},
    {"-V", VERSION, 0, "", NULL},
    {"--help", HELP, 0, "", "show this help"},
    {"-h", HELP, 0, "", NULL},
};

/* All of this lasts until the job ends. */
static struct cli_words command, forwarded;
static char *host_list, *hostfile;
static int per_host;

/* What applies to one program. */
static struct cli_words settings;
static char *folder;

static _Noreturn void print_help(void)
{
    puts("Usage: mpirun [OPTION...] PROGRAM [ARGUMENT...] [: [OPTION...] PROGRAM [ARGUMENT...]]...\n\n"
         "Starts the ranks of a job on Tutti, as `tutti run` does.\n\nOptions:");
    for (const struct flag *flag = flags; flag < flags + CLI_COUNT(flags);) {
        const struct flag *first = flag;
        do
            printf("%s%s", flag == first ? "  " : ", ", flag->name);
        while (++flag < flags + CLI_COUNT(flags) && !flag->help);
        printf("%s%s\n      %s\n", first->value_count ? " " : "", first->values, first->help);
    }
    exit(0);
}

/* Exports NAME=VALUE, or NAME with its current value, to all ranks. */
static void export(char *setting)
{
    size_t length = strcspn(setting, "=");
    if (!length || (setting[length] && putenv(setting) != 0))
        cli_usage_error("'%s' does not name a variable", setting);
    cli_words_add(&forwarded, cli_format("%.*s", (int)length, setting));
}

static void choose_interfaces(const char *name, const char *list, bool excludes)
{
    if (strchr(list, '/'))
        cli_usage_error("%s takes the names of interfaces, not a subnet such as '%s'", name, list);
    export(cli_format("TUTTI_SOCKET_IFNAME=%s=%s", excludes ? "^" : "", list));
}

static bool starts_with(const char *text, const char *word)
{
    return strncasecmp(text, word, strlen(word)) == 0;
}

static void choose_binding(const char *what)
{
    if (starts_with(what, "none"))
        cli_words_add(&command, "--bind=none");
    else if (starts_with(what, "core") || starts_with(what, "hwthread"))
        cli_words_add(&command, "--bind=core");
    else if (!starts_with(what, "socket") && !starts_with(what, "package") && !starts_with(what, "numa"))
        cli_usage_error("--bind-to must be none, hwthread, core, socket, package or numa, not '%s'", what);
}

static void choose_mapping(const char *policy)
{
    size_t digits = starts_with(policy, "ppr:") ? strcspn(policy + 4, ":") : 0;
    if (digits && starts_with(policy + 4 + digits, ":node"))
        per_host = (int)cli_parse_integer("ppr", cli_format("%.*s", (int)digits, policy + 4), 1, TUTTI_MAX_HOST_RANKS);
    else if (*policy != ':' && !starts_with(policy, "slot") && !starts_with(policy, "core"))
        cli_error("--map-by %s has no effect: ranks fill the hosts, and then the cores, in order", policy);
}

static void apply(const struct flag *flag, char *value, bool has_second, const char *second)
{
    switch (flag->action) {
    case RANKS:
        cli_words_add(&command, cli_format("-n=%lld", cli_parse_integer(flag->name, value, 1, TUTTI_MAX_RANKS)));
        break;
    case PER_HOST: per_host = (int)cli_parse_integer(flag->name, value, 1, TUTTI_MAX_HOST_RANKS); break;
    case HOSTS: host_list = host_list ? cli_format("%s,%s", host_list, value) : value; break;
    case HOSTFILE:
        if (!(hostfile = realpath(value, NULL))) /* before -wdir has its effect */
            hostfile = value;
        break;
    case EXPORT: export(value); break;
    case SET_ALL: export(has_second ? cli_format("%s=%s", value, second) : value); break;
    case SET: cli_words_add(&settings, has_second ? cli_format("%s=%s", value, second) : value); break;
    case FOLDER: folder = value; break;
    case BIND: choose_binding(value); break;
    case MAP: choose_mapping(value); break;
    case INTERFACE: choose_interfaces(flag->name, value, false); break;
    case MCA:
        if (strcmp(value, "btl_tcp_if_include") == 0 || strcmp(value, "btl_tcp_if_exclude") == 0)
            choose_interfaces(value, second, strstr(value, "exclude"));
        else if (strcmp(value, "mpi_ft_enable") == 0)
            cli_words_add(&command, cli_format("--with-ft=%s", second));
        break;
    case WITH_FT: cli_words_add(&command, cli_format("--with-ft=%s", value)); break;
    case RECOVERY: cli_words_add(&command, "--with-ft=ulfm"); break;
    case TAG: cli_words_add(&command, "--tag"); break;
    case AS: cli_words_add(&command, cli_format("--as=%s", value)); break;
    case KEEP_MPI: cli_words_add(&command, "--keep-mpi"); break;
    case IGNORE: break;
    case VERSION: printf("mpirun (Tutti) %s\n", tutti_version()); exit(0);
    case HELP: print_help();
    }
}

static const char *without_dashes(const char *word)
{
    return word + (word[1] == '-' ? 2 : 1);
}

/* Parses one option, and returns the words after it. */
static char **parse_option(char **words)
{
    char *value = *words++, *name = strsep(&value, "=");
    const struct flag *flag = flags;
    while (strcmp(without_dashes(name), without_dashes(flag->name)) != 0)
        if (++flag == flags + CLI_COUNT(flags))
            CLI_UNKNOWN("option", name, flags);
    if (value && !flag->value_count)
        cli_usage_error("%s takes no value", name);
    if (!value && flag->value_count && *words)
        value = *words++;
    bool is_whole = flag->action != MCA && value && strchr(value, '='); /* -genv NAME=VALUE */
    bool has_second = flag->value_count == 2 && !is_whole;
    if (flag->value_count && (!value || !*value || (has_second && !*words)))
        cli_usage_error("%s needs %s", name, flag->values);
    apply(flag, value ? value : "", has_second, has_second ? *words : "");
    return words + has_second;
}

/* A single program inherits its folder and settings from this process. With several programs, each is wrapped in
 * env(1). */
static void prepare_program(bool is_alone)
{
    if (folder && (is_alone ? chdir(folder) : access(folder, X_OK)) != 0)
        cli_usage_error("-wdir %s: %m", folder);
    if (folder && is_alone)
        setenv("PWD", realpath(".", NULL), 1);
    if (!is_alone && (folder || settings.count))
        cli_words_add(&command, "env");
    if (!is_alone && folder)
        cli_words_add(&command, cli_format("--chdir=%s", folder));
    for (int i = 0; i < settings.count; i++) {
        if (is_alone)
            export(settings.items[i]);
        else
            cli_words_add(&command, settings.items[i]);
    }
    settings.count = 0;
    folder = NULL;
}

/* MPICH's and Open MPI's launchers also look for a program in the current folder. */
static char *locate(char *program)
{
    if (strchr(program, '/') || !environment_is_program(".", program))
        return program;
    const char *path = getenv("PATH");
    char *folders = cli_format("%s", path ? path : "/usr/bin"), *rest = folders;
    bool in_path = false;
    while (rest && !in_path)
        in_path = environment_is_program(strsep(&rest, ":"), program);
    free(folders);
    return in_path ? program : cli_format("./%s", program);
}

/* Parses one program with its options and arguments, and returns the words after them. */
static char **parse_program(char **words, bool is_first)
{
    while (*words && (*words)[0] == '-' && strcmp(*words, "--") != 0)
        words = parse_option(words);
    words += *words && strcmp(*words, "--") == 0;
    char **end = words;
    while (*end && strcmp(*end, ":") != 0)
        end++;
    if (end == words)
        cli_usage_error("no program to run; see 'mpirun --help'");
    cli_words_add(&command, "--");
    prepare_program(is_first && !*end);
    cli_words_add(&command, locate(*words));
    while (++words < end)
        cli_words_add(&command, *words);
    return end;
}

/* A list of hosts is a hostfile with commas for newlines. */
static char *write_host_list(void)
{
    int fd = memfd_create("hosts", MFD_CLOEXEC);
    for (char *comma = host_list; (comma = strchr(comma, ','));)
        *comma = '\n';
    if (fd < 0 || dprintf(fd, "%s\n", host_list) < 0)
        cli_fail("cannot write the list of hosts: %m");
    return cli_format("/proc/self/fd/%d", fd);
}

int mpirun_main(int argc, char **argv)
{
    static struct options options;
    (void)argc;
    cli_words_add(&command, argv[0]);
    for (char **words = parse_program(argv + 1, true); *words; words = parse_program(words + 1, false))
        cli_words_add(&command, ":");
    if (host_list && hostfile)
        cli_usage_error("-host and -hostfile cannot be used together");

    options_parse(&options, command.count, command.items, false); /* -n counts the whole job here */
    options.hostfile = host_list ? write_host_list() : hostfile;
    options.forwarded = forwarded.items;
    options.host_slots = per_host;
    int slots = options.hostfile ? hostfile_local_slots(&options) : per_host;
    if (slots)
        options.hostfile = NULL;
    if (!options.programs[0].ranks)
        options.programs[0].ranks = slots;
    return run_with(&options);
}
