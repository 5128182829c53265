/* `mpirun` and `mpiexec`: reads the command line of Open MPI's launcher or Hydra, and runs the job as `tutti run` does.
 */
#include "mpirun.h"

#include "hostfile.h"
#include "text_file.h"

#include <stdlib.h>
#include <string.h>
#include <tutti.h>
#include <unistd.h>

enum { MAX_PROGRAMS = 16384 };

/* What only mpirun knows of a program. */
struct context {
    struct cli_words settings, command;
    char *folder, *search_path;
};

static struct options options = {.nodes = 1, .is_mpirun = true};
static struct context *contexts;
static struct layout layout;
static struct cli_words kept; /* words that the options point into */
static const char *default_hostfile, *program_file;
static bool has_host_list, has_hostfile, has_time_limit, shows_hosts, ignores_allocation;

static char *keep(char *word)
{
    cli_words_add(&kept, word);
    return word;
}

/* ---- Flags ---- */

static void apply(const struct use *use);
static char **parse_flag(char **words);

/* Applies a word in the value of --mca, --output or the like. One that takes no value may still be given as false. */
static void apply_word(const struct flag *flag, const char *name, char *value)
{
    bool takes_value = flags_value_count(flag) > 0;
    if (takes_value && (!value || !*value))
        cli_usage_error("%s needs %s", name, flag->values);
    bool is_off = !takes_value && value && (cli_is_word(value, "0") || *value == 'f' || *value == 'F');
    if (!is_off || flag->action == REFUSE)
        apply(&(struct use){flag, name, takes_value ? value : "", ""});
}

static void apply_words(const struct use *use)
{
    for (char *rest = use->value, *value; (value = strsep(&rest, ","));) {
        char *qualifiers = value + strcspn(value, ":="); /* after a word with no value, they are more words */
        if (*qualifiers == ':') {
            *qualifiers = '\0';
            apply_words(&(struct use){use->flag, use->name, qualifiers + 1, ""});
        }
        const char *word = strsep(&value, "=");
        const struct flag *flag = flags_find_word(use->flag, word);
        if (!flag)
            cli_usage_error("%s has no '%s'; see 'mpirun --help'", use->name, word);
        apply_word(flag, keep(cli_format("%s %s", use->name, word)), value);
    }
}

static void pass_to_launcher(enum dialect dialect, const struct use *use)
{
    struct cli_words *words = &options.launcher_flags[dialect];
    if (*use->name != '-')
        cli_words_add(words, "--mca");
    cli_words_add(words, use->name);
    if (*use->value)
        cli_words_add(words, use->value);
}

/* A copy of the word, less a pair of quotes that ends it, as in NAME="VALUE". */
static char *without_quotes(const char *word)
{
    const char *first = strchr(word, '"'), *last = word + strlen(word) - 1;
    if (!first || first == last || *last != '"')
        return cli_format("%s", word);
    return cli_format("%.*s%.*s", (int)(first - word), word, (int)(last - first - 1), first + 1);
}

/* A line has flags, or else a parameter as NAME = VALUE. */
static void apply_flag_file(const char *path)
{
    static bool is_reading;
    struct text_file file = {"file of flags", path, .has_c_comments = false};
    if (is_reading)
        cli_usage_error("a file of flags cannot name another, such as %s", path);
    is_reading = true;
    for (char *line; (line = text_file_next(&file));) {
        struct cli_words words = {0};
        for (char *word; (word = text_file_word(&line, "="));)
            cli_words_add(&words, keep(without_quotes(word)));
        for (char **next = words.items; next && *next;) {
            char *value = *next, *name = **next == '-' ? NULL : strsep(&value, "=");
            if (name && !value)
                cli_usage_error("%s: '%s' is neither a flag nor NAME = VALUE", file.where, name);
            if (name)
                parse_flag((char *[]){"--mca", name, value, NULL});
            next = name ? next + 1 : parse_flag(next);
        }
        free(words.items);
    }
    is_reading = false;
}

static void report_pid(const char *path)
{
    FILE *file = strcmp(path, "-") == 0 ? stdout : strcmp(path, "+") == 0 ? stderr : fopen(path, "we");
    if (!file || fprintf(file, "%d\n", getpid()) < 0 || fflush(file) != 0)
        cli_fail("--report-pid %s: %m", path);
    if (file != stdout && file != stderr)
        fclose(file);
}

static int parse_input(const char *text)
{
    if (cli_is_word(text, "all"))
        cli_usage_error("--stdin all is not supported: let each rank open the file, as in sh -c 'exec PROGRAM <FILE'");
    return cli_is_word(text, "none") ? NO_RANK : (int)cli_parse_integer("--stdin", text, 0, TUTTI_MAX_RANKS - 1);
}

static int parse_sort(const struct use *use)
{
    if (!cli_is_word(use->value, "ascending") && !cli_is_word(use->value, "descending"))
        cli_usage_error("%s must be ascending or descending, not '%s'", use->name, use->value);
    return cli_is_word(use->value, "ascending") ? 1 : -1;
}

static void apply_to_job(const struct use *use, struct program *program, struct context *context)
{
    const char *name = use->name;
    char *value = use->value;
    const struct flag *parameter;
    switch (use->flag->action) {
    case SAME_AS: parse_flag((char *[]){keep(flags_substitute(use->flag, value)), NULL}); break;
    case SUBFLAGS: apply_words(use); break;
    case MCA:
        if ((parameter = flags_find_word(use->flag, value)))
            apply_word(parameter, value, use->second);
        break;
    case RANKS: program->ranks = (int)cli_parse_integer(name, value, 1, TUTTI_MAX_RANKS); break;
    case PER_HOST: layout.per_host = (int)cli_parse_integer(name, value, 1, TUTTI_MAX_HOST_RANKS); break;
    case HOSTS:
        has_host_list = true;
        hostfile_read_list(name, value);
        break;
    case HOSTFILE:
        has_hostfile = true;
        hostfile_read(value);
        break;
    case DEFAULT_HOSTFILE: default_hostfile = value; break;
    case ALLOCATION: ignores_allocation = !cli_is_word(value, "slurm"); break;
    case ORDER_HOSTS: layout.sort = parse_sort(use); break;
    case MAPPER:
        if (cli_is_word(value, "seq"))
            parse_flag((char *[]){"--map-by=seq", NULL});
        break;
    case RANK_MAP: layout.rank_map = value; break;
    case RANKFILE:
        options.policy.uses_rankfile = true;
        options.policy.file = value;
        break;
    case PROGRAM_FILE: program_file = value; break;
    case FLAG_FILES:
        while (value)
            apply_flag_file(strsep(&value, ","));
        break;
    case FOLDER: context->folder = value; break;
    case SEARCH_PATH: context->search_path = value; break;
    case PROGRAM_NAME: program->name = value; break;
    case SHOW_HOSTS: shows_hosts = true; break;
    case SHOW_MAP: options.shows_map = true; break;
    case DRY_RUN: options.is_dry_run = true; break;
    case REPORT_PID: report_pid(value); break;
    case INPUT: options.input_rank = parse_input(value); break;
    case STACK_TRACES: options.shows_stacks = true; break;
    case TIMEOUT:
        has_time_limit = true;
        options.time_limit = options_parse_time_limit(name, value);
        break;
    case WITH_FT: options.tolerance = options_parse_tolerance(value); break;
    case AS: options_add_face(&options, value); break;
    case FOR_HYDRA: pass_to_launcher(HYDRA, use); break;
    case FOR_OPEN_MPI: pass_to_launcher(OPEN_MPI, use); break;
    case IGNORE: break;
    case REFUSE: cli_usage_error("%s is not supported: %s", name, use->flag->text);
    case VERSION: printf("mpirun (Tutti) %s\n", tutti_version()); exit(0);
    case HELP: flags_print_help(); exit(0);
    default: abort();
    }
}

/* Repeats a flag for the ranks of other hosts, under its first name. */
static void repeat_for_ranks(const struct use *use)
{
    char *name = cli_format("%.*s", (int)strcspn(use->flag->names, " "), use->flag->names);
    bool is_parameter = strncmp(name, "--mca=", 6) == 0;
    cli_words_add(&options.rank_flags, *use->value ? cli_format("%s=%s", name, use->value) : cli_format("%s", name));
    if (is_parameter)
        cli_words_add(&options.rank_flags, "1");
    free(name);
}

static void apply(const struct use *use)
{
    struct program *program = &options.programs[options.program_count - 1];
    struct context *context = &contexts[options.program_count - 1];
    if (use->flag->action >= FIRST_OF_RANK) {
        repeat_for_ranks(use);
        mpirun_apply_to_rank(&options, use);
    } else if (use->flag->action >= FIRST_OF_ENVIRONMENT) {
        mpirun_apply_environment(&options, program, &context->settings, use);
    } else {
        apply_to_job(use, program, context);
    }
}

/* Parses one flag, and returns the words after it. */
static char **parse_flag(char **words)
{
    char *value = keep(cli_format("%s", *words++)), *name = strsep(&value, "=");
    const struct flag *flag = flags_find(name);
    int count = flags_value_count(flag);
    if (value && !count && flag->action != REFUSE)
        cli_usage_error("%s takes no value", name);
    if (!value && count && *words)
        value = *words++;
    bool is_whole = (flag->action == SET || flag->action == SET_ALL) && value && strchr(value, '=');
    bool has_second = count == 2 && !is_whole;
    if (count && (!value || !*value || (has_second && !*words)))
        cli_usage_error("%s needs %s", name, flag->values);
    apply(&(struct use){flag, name, value ? value : keep(cli_format("%s", "")), has_second ? *words : ""});
    return words + has_second;
}

/* ---- Programs ---- */

/* The words of a file for -configfile, with ":" between its lines. A line that ends in a backslash goes on. */
static char **read_program_file(const char *path)
{
    static struct cli_words words;
    struct text_file file = {"file of programs", path, .has_c_comments = false};
    bool is_new = false;
    for (char *line; (line = text_file_next(&file));) {
        for (char *word; (word = text_file_word(&line, ""));) {
            size_t length = strlen(word);
            bool goes_on = word[length - 1] == '\\' && cli_is_word(line, ""), is_colon = strcmp(word, ":") == 0;
            if (length > goes_on && !is_colon) {
                if (is_new && words.count)
                    cli_words_add(&words, ":");
                cli_words_add(&words, cli_format("%.*s", (int)(length - goes_on), word));
                is_new = false;
            }
            is_new |= is_colon || (!goes_on && cli_is_word(line, ""));
        }
    }
    if (!words.count)
        cli_usage_error("%s names no program", path);
    return words.items;
}

static char **parse_flags(char **words)
{
    static bool has_read_file;
    while (*words && (*words)[0] == '-' && strcmp(*words, "--") != 0)
        words = parse_flag(words);
    if (!program_file)
        return words + (*words && strcmp(*words, "--") == 0);
    if (*words || has_read_file)
        cli_usage_error("%s names the programs, so no program or other such file can follow", program_file);
    has_read_file = true;
    words = read_program_file(program_file);
    program_file = NULL;
    return parse_flags(words);
}

/* Parses one program with its flags and arguments. Returns the words after its ':', or NULL if it is the last. */
static char **parse_program(char **words)
{
    if (options.program_count == MAX_PROGRAMS)
        cli_usage_error("too many programs: the limit is %d", MAX_PROGRAMS);
    struct program *program = &options.programs[options.program_count++];
    program->first_line = hostfile_hosts().line_count;
    words = program->argv = parse_flags(words);
    program->end_line = hostfile_hosts().line_count;
    while (*words && strcmp(*words, ":") != 0)
        words++;
    if (words == program->argv)
        cli_usage_error("no program to run; see 'mpirun --help'");
    if (!*words)
        return NULL;
    *words = NULL;
    return words + 1;
}

/* The path of `program` in the first of the folders that has it, or NULL. */
static char *search(const char *list, const char *program)
{
    char *folders = cli_format("%s", list), *path = NULL;
    for (char *rest = folders, *folder; !path && (folder = strsep(&rest, ":"));)
        if (environment_is_program(folder, program))
            path = keep(cli_format("%s/%s", folder, program));
    free(folders);
    return path;
}

/* MPICH's and Open MPI's launchers also look for a program in the folder where it starts. */
static char *locate(char *program, const char *search_path, const char *folder)
{
    const char *path = getenv("PATH");
    if (strchr(program, '/'))
        return program;
    char *found = search_path ? search(search_path, program) : NULL;
    if (found || !environment_is_program(folder, program) || search(path ? path : "/usr/bin", program))
        return found ? found : program;
    return keep(cli_format("./%s", program));
}

/* A single program inherits its folder and settings from this process. With several programs, each is wrapped in
 * env(1). */
static void prepare_program(struct program *program, struct context *context)
{
    bool is_alone = options.program_count == 1;
    const char *folder = context->folder;
    if (folder && (is_alone ? chdir(folder) : access(folder, X_OK)) != 0)
        cli_usage_error("-wdir %s: %m", folder);
    if (folder && is_alone)
        setenv("PWD", keep(realpath(".", NULL)), 1);
    if (!is_alone && (folder || context->settings.count))
        cli_words_add(&context->command, "env");
    if (!is_alone && folder)
        cli_words_add(&context->command, cli_format("--chdir=%s", folder));
    for (int i = 0; i < context->settings.count; i++) {
        if (is_alone)
            mpirun_export(&options, context->settings.items[i]);
        else
            cli_words_add(&context->command, context->settings.items[i]);
    }
    cli_words_add(&context->command,
                  locate(program->argv[0], context->search_path, folder && !is_alone ? folder : "."));
    for (char **word = program->argv + 1; *word; word++)
        cli_words_add(&context->command, *word);
    program->name = program->name ? program->name : program->argv[0];
    program->argv = context->command.items;
}

/* ---- The job ---- */

static void apply_defaults(void)
{
    const char *limit = getenv("MPIEXEC_TIMEOUT"), *hostfile = getenv("HYDRA_HOST_FILE");
    if (!has_time_limit && limit && !cli_is_word(limit, ""))
        options.time_limit = options_parse_time_limit("MPIEXEC_TIMEOUT", limit);
    if (has_host_list && has_hostfile)
        cli_usage_error("-host and -hostfile cannot be used together");
    if (!hostfile_hosts().count && (default_hostfile || (hostfile && *hostfile)))
        hostfile_read(default_hostfile ? default_hostfile : hostfile);
    bool names_hosts = options.policy.map_order == ORDER_SEQUENCE && options.policy.file;
    if (!hostfile_hosts().count && !names_hosts && !ignores_allocation)
        slurm_read_allocation();
    for (int i = 0; i < options.program_count; i++)
        if (options.program_count > 1 && !options.programs[i].ranks)
            options.programs[i].ranks = 1;
    bool has_files = options.style.files[STDOUT_FILENO] || options.style.files[STDERR_FILENO];
    if (has_files && !(options.style.folder = getcwd(NULL, 0)))
        cli_fail("cannot find the current folder: %m");
}

static void show_hosts(void)
{
    struct hosts hosts = hostfile_hosts();
    for (int i = 0; i < hosts.count; i++)
        printf("%s: %d slot%s\n", hosts.items[i].name, hosts.items[i].slots, hosts.items[i].slots == 1 ? "" : "s");
    cli_flush();
}

int mpirun_main(int argc, char **argv)
{
    (void)argc;
    options.programs = cli_alloc(MAX_PROGRAMS, sizeof *options.programs);
    contexts = cli_alloc(MAX_PROGRAMS, sizeof *contexts);
    for (char **words = argv + 1; words;)
        words = parse_program(words);
    mpirun_exec_if_rank(&options);

    apply_defaults();
    options.hostfile = "the job"; /* until the layout shows that it stays on this host */
    layout.counts_slots = shows_hosts || mpirun_universe_needs_slots();
    if (layout_make(&options, &layout))
        options.hostfile = NULL;
    if (options.input_rank >= options_total_ranks(&options))
        cli_usage_error("--stdin %d: the job has no such rank", options.input_rank);
    if (shows_hosts)
        show_hosts();
    for (int i = 0; i < options.program_count; i++)
        prepare_program(&options.programs[i], &contexts[i]);
    mpirun_finish_environment(&options, hostfile_slots());
    return run_with(&options);
}
