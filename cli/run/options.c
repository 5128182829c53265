/* Reads the command line of `tutti run`. */
#include "run.h"

#include <ctype.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tutti.h>

enum { UNSET = -1, HELP_COLUMN = 24 };

enum flag_id {
    RANKS,
    BIND,
    TAG,
    KEEP_GOING,
    WITH_FT,
    RESPAWN,
    GRACE,
    TIMEOUT,
    AS,
    KEEP_MPI,
    NNODES,
    NODE_RANK,
    MASTER,
    HOSTFILE,
    HELP
};

static const struct flag {
    const char *name;
    const char *value; /* its name in the help, or NULL if it takes none */
    const char *help;
} flags[] = {
    [RANKS] = {"-n", "N", "ranks of this program (default: one a core, or 1 each for several programs)"},
    [BIND] = {"--bind", "none|core", "no binding, or one core a rank (default: share the cores out, if enough)"},
    [TAG] = {"--tag", NULL, "start each line of output with its rank"},
    [KEEP_GOING] = {"--keep-going", NULL, "leave the other ranks running when one fails"},
    [WITH_FT] = {"--with-ft", "ulfm|no", "let an MPI program go on, and succeed, after a rank is killed"},
    [RESPAWN] = {"--respawn", NULL, "start a failed rank again, at most 10 times a minute"},
    [GRACE] = {"--grace", "SECONDS",
               "time that ranks have to exit after a signal (default: 10, but any after SIGTERM)"},
    [TIMEOUT] = {"--timeout", "SECONDS", "end the job after that long, and show what its ranks wait for"},
    [AS] = {"--as", "nccl|mccl|mpi|mpich|openmpi|gloo", "swap Tutti in for that library (MPI: under another launcher)"},
    [KEEP_MPI] = {"--keep-mpi", NULL, "leave a prebuilt program the MPI that it was built with"},
    [NNODES] = {"--nnodes", "N", "number of hosts, each of which runs this command with the same -n"},
    [NODE_RANK] = {"--node-rank", "I", "which of them this is, from 0"},
    [MASTER] = {"--master", "HOST:PORT", "the address of node 0; bootstrap uses the next port"},
    [HOSTFILE] = {"--hostfile", "FILE", "start -n ranks in all on these hosts, through Hydra or Open MPI"},
    [HELP] = {"--help", NULL, "show this help"},
};

static _Noreturn void print_help(void)
{
    puts("Usage: tutti run [OPTION...] PROGRAM [ARGUMENT...] [: [-n N] PROGRAM [ARGUMENT...]]...\n\n"
         "Starts the ranks of a job. The first one to fail ends the job, with its status.\n\nOptions:");
    for (const struct flag *flag = flags; flag < flags + CLI_COUNT(flags); flag++) {
        int column = printf("  %s %s", flag->name, flag->value ? flag->value : "");
        bool fits = column < HELP_COLUMN;
        printf("%s%*s%s\n", fits ? "" : "\n", HELP_COLUMN - (fits ? column : 0), "", flag->help);
    }
    exit(0);
}

static void parse_binding(struct policy *policy, const char *text)
{
    if (strcasecmp(text, "none") != 0 && strcasecmp(text, "core") != 0)
        cli_usage_error("--bind must be none or core, not '%s'; `tutti mpirun` has more", text);
    policy_parse_binding(policy, text);
}

int options_parse_time_limit(const char *what, const char *text)
{
    static const int next_unit[] = {60, 60, 24, 1}; /* seconds, minutes, hours, days */
    char *fields = cli_format("%s", text), *colon;
    long long seconds = 0, unit = 1;
    for (size_t i = 0; i + 1 < CLI_COUNT(next_unit) && (colon = strrchr(fields, ':')); unit *= next_unit[i++]) {
        seconds += unit * cli_parse_integer(what, colon + 1, 0, INT_MAX);
        *colon = '\0';
    }
    seconds += unit * cli_parse_integer(what, fields, unit == 1 ? -1 : 0, INT_MAX); /* Hydra's -1 is no limit */
    free(fields);
    return seconds < 0 ? 0 : seconds > INT_MAX ? INT_MAX : (int)seconds;
}

void options_add_face(struct options *options, const char *name)
{
    char *faces = options->faces;
    options->faces = faces ? cli_format("%s,%s", faces, name) : cli_format("%s", name);
    free(faces);
}

/* Takes the words that Open MPI's launcher takes. */
enum tolerance options_parse_tolerance(const char *text)
{
    static const char *const on[] = {"ulfm", "mpi", "yes", "true", "1"}, *const off[] = {"no", "false", "0"};
    for (size_t i = 0; i < CLI_COUNT(on); i++)
        if (strcasecmp(text, on[i]) == 0)
            return TOLERANCE_ULFM;
    for (size_t i = 0; i < CLI_COUNT(off); i++)
        if (strcasecmp(text, off[i]) == 0)
            return TOLERANCE_OFF;
    cli_usage_error("--with-ft must be ulfm or no, not '%s'", text);
}

static void parse_master(struct options *options, const char *text)
{
    bool bracketed = text[0] == '[';
    const char *host = text + bracketed;
    int length = (int)strcspn(host, bracketed ? "] \t" : ": \t");
    const char *colon = host + length + (bracketed && host[length] == ']');
    if (length == 0 || *colon != ':' || strchr(colon + 1, ':'))
        cli_usage_error("--master must be HOST:PORT, or [ADDRESS]:PORT for IPv6, not '%s'", text);
    options->master_port = (int)cli_parse_integer("the port of --master", colon + 1, 1, 65534);
    free(options->master_host);
    options->master_host = cli_format("%.*s", length, host);
}

static void apply(struct options *options, struct program *program, enum flag_id id, const char *value)
{
    const char *name = flags[id].name;
    switch (id) {
    case RANKS: program->ranks = (int)cli_parse_integer(name, value, 1, TUTTI_MAX_RANKS); break;
    case BIND: parse_binding(&options->policy, value); break;
    case TAG: options->style.tags = true; break;
    case KEEP_GOING: options->keep_going = true; break;
    case WITH_FT: options->tolerance = options_parse_tolerance(value); break;
    case KEEP_MPI: options->keeps_mpi = true; break;
    case RESPAWN: options->respawn = true; break;
    case GRACE: options->grace = (int)cli_parse_integer(name, value, 1, 86400); break;
    case NNODES: options->nodes = (int)cli_parse_integer(name, value, 1, TUTTI_MAX_RANKS); break;
    case NODE_RANK: options->node_rank = (int)cli_parse_integer(name, value, 0, TUTTI_MAX_RANKS - 1); break;
    case MASTER: parse_master(options, value); break;
    case HOSTFILE: options->hostfile = value; break;
    case TIMEOUT: options->time_limit = options_parse_time_limit(name, value); break;
    case AS: options_add_face(options, value); break;
    case HELP: print_help();
    }
}

/* Parses one option, written as `--name value`, `--name=value` or `-n4`, and returns the words after it. */
static char **parse_option(struct options *options, struct program *program, char **words)
{
    char *word = *words++;
    if (strcmp(word, "-h") == 0)
        print_help();
    size_t length = word[1] == 'n' && word[2] >= '0' && word[2] <= '9' ? 2 : strcspn(word, "=");
    const char *value = word[length] ? word + length + (word[length] == '=') : NULL;
    for (size_t id = 0; id < CLI_COUNT(flags); id++) {
        const struct flag *flag = &flags[id];
        if (strlen(flag->name) != length || strncmp(word, flag->name, length) != 0)
            continue;
        if (!flag->value && value)
            cli_usage_error("%s takes no value", flag->name);
        if (!value)
            value = flag->value && *words ? *words++ : "";
        if (flag->value && !*value)
            cli_usage_error("%s needs a value: %s", flag->name, flag->value);
        apply(options, program, (enum flag_id)id, value);
        return words;
    }
    word[length] = '\0';
    CLI_UNKNOWN("option", word, flags);
}

/* Parses one program with its options and arguments. Returns the words after its ':', or NULL if it is the last. */
static char **parse_program(struct options *options, char **words)
{
    struct program *program = &options->programs[options->program_count++];
    while (*words && (*words)[0] == '-' && strcmp(*words, "--") != 0)
        words = parse_option(options, program, words);
    if (*words && strcmp(*words, "--") == 0)
        words++;
    if (!*words || strcmp(*words, ":") == 0)
        cli_usage_error("no program to run%s; see 'tutti run --help'", options->program_count > 1 ? " after ':'" : "");
    program->argv = words;
    while (*words && strcmp(*words, ":") != 0)
        words++;
    if (!*words)
        return NULL;
    *words = NULL;
    return words + 1;
}

int options_total_ranks(const struct options *options)
{
    long long total = 0;
    for (int i = 0; i < options->program_count; i++)
        total += options->programs[i].ranks;
    if (!options->hostfile && total > TUTTI_MAX_HOST_RANKS)
        cli_usage_error("%lld ranks are too many for one host: the limit is %d", total, TUTTI_MAX_HOST_RANKS);
    if (total * options->nodes > TUTTI_MAX_RANKS)
        cli_usage_error("%lld ranks are too many: the limit is %d", total * options->nodes, TUTTI_MAX_RANKS);
    return (int)total;
}

static void refuse_with_hostfile(bool given, enum flag_id id)
{
    if (given)
        cli_usage_error("%s cannot be used with --hostfile, which leaves the job to another launcher", flags[id].name);
}

static void check_combination(const struct options *options)
{
    if (options->hostfile) {
        refuse_with_hostfile(options->keep_going, KEEP_GOING);
        refuse_with_hostfile(options->respawn, RESPAWN);
        refuse_with_hostfile(options->grace, GRACE);
        refuse_with_hostfile(options->nodes > 1, NNODES);
        refuse_with_hostfile(options->node_rank != UNSET, NODE_RANK);
        refuse_with_hostfile(options->master_host, MASTER);
    }
    if (options->respawn && options->tolerance == TOLERANCE_ULFM)
        cli_usage_error("--respawn cannot be used with --with-ft: an MPI job takes in no new rank");
    if (options->nodes > 1 && options->node_rank == UNSET)
        cli_usage_error("--nnodes %d needs --node-rank, from 0 to %d", options->nodes, options->nodes - 1);
    if (options->nodes > 1 && !options->master_host)
        cli_usage_error("--nnodes %d needs --master HOST:PORT, the address of node 0", options->nodes);
    if (options->node_rank >= options->nodes)
        cli_usage_error("--node-rank %d must be less than --nnodes, which is %d", options->node_rank, options->nodes);
}

/* Kubeflow describes a job only in the variables from which torchrun takes its options. They count unless an option
 * names the hosts. */
static void apply_torchrun_variables(struct options *options)
{
    const char *nodes = getenv("PET_NNODES"), *node_rank = getenv("PET_NODE_RANK"), *host = getenv("PET_MASTER_ADDR");
    const char *port = getenv("PET_MASTER_PORT"), *ranks = getenv("PET_NPROC_PER_NODE");
    if (!nodes || !*nodes || options->nodes != UNSET || options->hostfile)
        return;
    options->nodes = (int)cli_parse_integer("PET_NNODES", nodes, 1, TUTTI_MAX_RANKS);
    if (ranks && isdigit((unsigned char)*ranks) && options->program_count == 1 && !options->programs->ranks)
        options->programs->ranks = (int)cli_parse_integer("PET_NPROC_PER_NODE", ranks, 1, TUTTI_MAX_RANKS);
    if (options->nodes > 1 && node_rank && options->node_rank == UNSET)
        options->node_rank = (int)cli_parse_integer("PET_NODE_RANK", node_rank, 0, options->nodes - 1);
    if (options->nodes > 1 && host && *host && port && !options->master_host) {
        options->master_host = cli_format("%s", host);
        options->master_port = (int)cli_parse_integer("PET_MASTER_PORT", port, 1, 65534);
    }
}

void options_parse(struct options *options, int argc, char **argv, bool follows_kubeflow)
{
    *options = (struct options){.nodes = UNSET, .node_rank = UNSET};
    options->programs = cli_alloc((size_t)argc, sizeof *options->programs);
    for (char **words = argv + 1; words;)
        words = parse_program(options, words);
    if (follows_kubeflow)
        apply_torchrun_variables(options);
    if (options->nodes == UNSET)
        options->nodes = 1;
    check_combination(options);

    if (options->node_rank == UNSET)
        options->node_rank = 0;
    for (int i = 0; i < options->program_count; i++)
        if (options->program_count > 1 && !options->programs[i].ranks)
            options->programs[i].ranks = 1;
}
