/* The flags and environment variables of nccl-tests. */
#include "cli.h"
#include "perf.h"

#include <getopt.h>
#include <limits.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define FIELD(name) offsetof(struct perf_options, name)

enum kind { NUMBER, SIZE, TYPE, OPERATOR, ROOT, PATH, HELP, UNSUPPORTED };
enum { NO_LETTER = 2 }; /* getopt_long() gives it for the flag that has only a long name */

static const struct flag {
    const char *name;
    char letter;
    enum kind kind;
    size_t field;
    int min, max; /* an unsupported flag accepts only `min`, its default */
    const char *help;
} flags[] = {
    {"--nthreads", 't', NUMBER, FIELD(threads), 1, TUTTI_MAX_HOST_RANKS, "threads in each process (1)"},
    {"--ngpus", 'g', NUMBER, FIELD(thread_ranks), 1, TUTTI_MAX_HOST_RANKS, "ranks that each thread drives (1)"},
    {"--minbytes", 'b', SIZE, FIELD(min_bytes), 0, 0, "first size, such as 8, 64K or 1GiB (32M)"},
    {"--maxbytes", 'e', SIZE, FIELD(max_bytes), 0, 0, "last size (32M)"},
    {"--stepbytes", 'i', SIZE, FIELD(step_bytes), 0, 0, "step between sizes (1M)"},
    {"--stepfactor", 'f', NUMBER, FIELD(step_factor), 1, INT_MAX, "factor between sizes, in place of the step"},
    {"--datatype", 'd', TYPE, FIELD(type), 0, 0, "a type, or all (float)"},
    {"--op", 'o', OPERATOR, FIELD(operator_), 0, 0, "an operator, or all (sum)"},
    {"--root", 'r', ROOT, FIELD(root), PERF_ALL, TUTTI_MAX_RANKS - 1, "a rank, or all (0)"},
    {"--iters", 'n', NUMBER, FIELD(iterations), 1, INT_MAX, "timed iterations (20)"},
    {"--warmup_iters", 'w', NUMBER, FIELD(warmups), 0, INT_MAX, "untimed calls of each size, at the start (1)"},
    {"--agg_iters", 'm', NUMBER, FIELD(aggregated), 1, 65536, "calls in each iteration, as one group (1)"},
    {"--run_cycles", 'N', NUMBER, FIELD(cycles), 0, INT_MAX, "passes over the sizes; 0: without end (1)"},
    {"--check", 'c', NUMBER, FIELD(checks), 0, INT_MAX, "checked calls after each timing (1)"},
    {"--average", 'a', NUMBER, FIELD(average), 0, 3, "time shown: 0 rank 0's, 1 mean, 2 min, 3 max (1)"},
    {"--blocking", 'z', NUMBER, FIELD(blocking), 0, 3, "barriers: 1 timed, a call; 3 untimed, an iteration (0)"},
    {"--unalign", 'u', NUMBER, FIELD(unalign), 0, 1 << 20, "elements by which to shift the buffers (0)"},
    {"--timeout", 'T', NUMBER, FIELD(timeout), 0, INT_MAX, "seconds that a call may stall (TUTTI_TIMEOUT)"},
    {"--report_timestamps", 'S', NUMBER, FIELD(timestamps), 0, 1, "1: end each row with the time of day (0)"},
    {"--report_cputime", 'C', NUMBER, FIELD(cpu_time), 0, 1, "1: time the calls, but not a device's work (0)"},
    {"--parallel_init", 'p', NUMBER, FIELD(parallel_init), 0, 1, "no effect: threads always join in parallel"},
    {"--local_register", 'R', NUMBER, FIELD(registered), 0, 2, "1 or 2: host buffers from tutti_mem_alloc() (0)"},
    {"--output_file", 'J', PATH, FIELD(json_path), 0, 0, "also write the results to this file, as JSON"},
    {"--plot", NO_LETTER, PATH, FIELD(plot_path), 0, 0, "also draw time against size in this file, as SVG"},
    {"--help", 'h', HELP, 0, 0, 0, "show this"},
    {"--cudagraph", 'G', UNSUPPORTED, 0, 0, 0, "CUDA graphs"},
    {"--stream_null", 'y', UNSUPPORTED, 0, 0, 0, "CUDA's null stream"},
    {"--cta_policy", 'x', UNSUPPORTED, 0, 0, 0, "thread blocks"},
    {"--device_implementation", 'D', UNSUPPORTED, 0, 0, 0, "device kernels"},
    {"--device_cta_count", 'V', UNSUPPORTED, 0, 16, 0, "thread blocks"},
    {"--memory", 'M', UNSUPPORTED, 0, 0, 0, "a report of device memory"},
    {"--per_iter_timing", 'I', UNSUPPORTED, 0, 0, 0, "CUDA events"},
    {"--per_iter_skip", 'K', UNSUPPORTED, 0, 0, 0, "CUDA events"},
};

static _Noreturn void help(void)
{
    printf("Usage: tutti perf OPERATION [OPTION VALUE]...\n\n"
           "Times and checks an operation, alone (-g, -t), under a launcher, or both.\n\nOperations:");
    perf_operation_list();
    printf("\nTypes:");
    for (int i = 0; i < PERF_TYPES; i++)
        printf("%s%s", i % 10 ? " " : "\n  ", perf_types[i].name);
    printf("\nOperators:\n ");
    for (int i = 0; i < PERF_OPERATORS; i++)
        printf(" %s", perf_operators[i].name);
    printf("\n\nOptions, as in nccl-tests, with their defaults:\n");
    for (size_t i = 0; i < CLI_COUNT(flags); i++)
        if (flags[i].letter == NO_LETTER)
            printf("     %-20s%s\n", flags[i].name, flags[i].help);
        else if (flags[i].kind != UNSUPPORTED)
            printf("  -%c %-20s%s\n", flags[i].letter, flags[i].name, flags[i].help);
    exit(0);
}

static int parse_type(const char *text)
{
    for (int i = 0; i < PERF_TYPES; i++)
        if (cli_is_word(text, perf_types[i].name) || cli_is_word(text, tutti_type_name(perf_types[i].engine)))
            return i;
    CLI_UNKNOWN("type", text, perf_types);
}

static int parse_operator(const char *text)
{
    for (int i = 0; i < PERF_OPERATORS; i++)
        if (cli_is_word(text, perf_operators[i].name))
            return i;
    CLI_UNKNOWN("operator", text, perf_operators);
}

static void apply_flag(struct perf_options *options, const struct flag *flag, const char *text)
{
    char what[64];
    snprintf(what, sizeof what, "-%c (%s)", flag->letter, flag->name);
    void *field = (char *)options + flag->field;
    int *number = field;
    switch (flag->kind) {
    case NUMBER: *number = (int)cli_parse_integer(what, text, flag->min, flag->max); break;
    case SIZE: *(size_t *)field = cli_parse_size(what, text); break;
    case TYPE: *number = cli_is_word(text, "all") ? PERF_ALL : parse_type(text); break;
    case OPERATOR: *number = cli_is_word(text, "all") ? PERF_ALL : parse_operator(text); break;
    case ROOT:
        *number = cli_is_word(text, "all") ? PERF_ALL : (int)cli_parse_integer(what, text, flag->min, flag->max);
        break;
    case PATH: *(const char **)field = text; break;
    case HELP: help();
    case UNSUPPORTED:
        if (cli_parse_integer(what, text, 0, INT_MAX) != flag->min)
            cli_usage_error("%s is not supported: this command does not use %s", what, flag->help);
    }
}

static const struct flag *flag_of(int letter)
{
    for (size_t i = 0; i < CLI_COUNT(flags); i++)
        if (flags[i].letter == letter)
            return &flags[i];
    return NULL;
}

static void parse_flags(struct perf_options *options, int argc, char **argv)
{
    struct option longs[CLI_COUNT(flags) + 1] = {0};
    char shorts[2 * CLI_COUNT(flags) + 3] = "-:",
                                       *end = shorts + 2; /* getopt gives 1 for a non-option, ':' for a missing value */
    for (size_t i = 0; i < CLI_COUNT(flags); i++) {
        bool has_value = flags[i].kind != HELP;
        longs[i] =
            (struct option){flags[i].name + 2, has_value ? required_argument : no_argument, NULL, flags[i].letter};
        if (flags[i].letter == NO_LETTER)
            continue;
        *end++ = flags[i].letter;
        if (has_value)
            *end++ = ':';
    }
    for (int letter; (letter = getopt_long(argc, argv, shorts, longs, NULL)) != -1;) {
        const struct flag *flag = flag_of(letter);
        char *word = argv[optind - 1];
        if (flag)
            apply_flag(options, flag, optarg);
        else if (letter == ':')
            cli_usage_error("%s needs a value", word);
        else if (letter == '?')
            CLI_UNKNOWN("option", optopt ? ((char[]){'-', (char)optopt, 0}) : strtok(word, "="), flags);
        else if (!options->operation)
            options->operation = perf_operation_find(word);
        else if (!cli_is_word(word, ""))
            cli_usage_error("unexpected argument '%s'", word);
    }
    if (optind < argc)
        cli_usage_error("unexpected argument '%s'", argv[optind]);
}

static const char *variable(const char *name)
{
    const char *text = getenv(name);
    return text && !cli_is_word(text, "") ? text + strspn(text, CLI_SPACE) : NULL;
}

static void parse_split(struct perf_options *options)
{
    static const char *const words[] = {"&", "|", "%", "/", "and", "or", "mod", "div"};
    const char *mask = variable("NCCL_TESTS_SPLIT_MASK"), *text = mask ? mask : variable("NCCL_TESTS_SPLIT");
    if (!text)
        return;
    const char *digits = mask;
    for (size_t i = 0; i < CLI_COUNT(words) && !digits; i++) {
        if (strncasecmp(text, words[i], strlen(words[i])) == 0) {
            options->split = *words[i % 4];
            digits = text + strlen(words[i]) + strspn(text + strlen(words[i]), CLI_SPACE);
        }
    }
    char *end = NULL;
    long operand = -1;
    if (digits)
        operand = strncasecmp(digits, "0b", 2) == 0 ? strtol(digits + 2, &end, 2) : strtol(digits, &end, mask ? 16 : 0);
    bool divides = options->split == '%' || options->split == '/';
    if (operand < divides || operand > INT_MAX || end == digits || !cli_is_word(end, ""))
        cli_usage_error("NCCL_TESTS_SPLIT%s must be like %s, not '%s'", mask ? "_MASK" : "",
                        mask ? "0x7" : "'AND 0x7', 'OR 7', 'MOD 8' or 'DIV 8'", text);
    options->split_operand = (int)operand;
}

static void parse_min_bandwidth(struct perf_options *options)
{
    const char *text = variable("NCCL_TESTS_MIN_BW");
    char *end;
    options->min_bandwidth = text ? strtod(text, &end) : -1;
    if (text && (end == text || !cli_is_word(end, "") || !isfinite(options->min_bandwidth)))
        cli_usage_error("NCCL_TESTS_MIN_BW must be a number of GB/s, not '%s'", text);
}

static void check_plot(const struct perf_options *options)
{
    const struct perf_operation *operation = options->operation;
    if (operation->source == FROM_NONE)
        cli_usage_error("--plot draws time against size, and %s has no size", operation->name);
    if (options->type == PERF_ALL || (options->operator_ == PERF_ALL && operation->traits & REDUCES) ||
        (options->root == PERF_ALL && perf_operation_has_root(operation)))
        cli_usage_error("--plot draws one type, operator and root, so -d, -o and -r cannot be 'all'");
    if (options->cycles == 0)
        cli_usage_error("--plot draws when the run ends, and with -N 0 it never does");
}

void perf_options_parse(struct perf_options *options, int argc, char **argv)
{
    *options = (struct perf_options){
        .operation = strcmp(argv[0], "perf") ? perf_operation_find(basename(argv[0])) : NULL,
        .threads = 1,
        .thread_ranks = 1,
        .min_bytes = 32 << 20,
        .max_bytes = 32 << 20,
        .step_bytes = 1 << 20,
        .step_factor = 1,
        .type = parse_type("float"),
        .operator_ = parse_operator("sum"),
        .iterations = 20,
        .warmups = 1,
        .aggregated = 1,
        .cycles = 1,
        .checks = 1,
        .average = 1,
        .split = '&',
    };
    parse_flags(options, argc, argv);
    parse_split(options);
    parse_min_bandwidth(options);
    if (!options->operation)
        cli_usage_error(
            "name an operation, as in 'tutti perf allreduce -g 2 -b 8 -e 1M -f 8'; see 'tutti perf --help'");
    if (options->min_bytes > options->max_bytes)
        cli_usage_error("-b (%zu bytes) is more than -e (%zu bytes); each is 32M unless given", options->min_bytes,
                        options->max_bytes);
    if (options->step_factor == 1 && options->step_bytes == 0)
        cli_usage_error("-i (--stepbytes) must be at least 1 byte");
    if (options->threads * options->thread_ranks > TUTTI_MAX_HOST_RANKS)
        cli_usage_error("-t times -g is %d ranks, and a host takes at most %d",
                        options->threads * options->thread_ranks, TUTTI_MAX_HOST_RANKS);
    if (options->operation->traits & REDUCES && options->operator_ != PERF_ALL && options->type != PERF_ALL &&
        perf_operators[options->operator_].integers_only && perf_types[options->type].exponent_bits)
        cli_usage_error("-o %s takes integers, and the type is %s; try -d int32",
                        perf_operators[options->operator_].name, perf_types[options->type].name);
    if (options->plot_path)
        check_plot(options);
    if (options->operation->source == FROM_NONE) { /* one row, with nothing to check */
        options->min_bytes = options->max_bytes = 0;
        options->type = options->checks = 0;
    }
}
