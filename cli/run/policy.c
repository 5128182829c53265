/* Reads the values of --map-by, --rank-by and --bind-to, as Open MPI 4, Open MPI 5 and Hydra spell them. */
#include "placement.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <tutti.h>

enum { MAX_INDEX = PLAN_MASK_SETS * CPU_SETSIZE - 1 };

#define LEVELS "hwthread, core, l1cache to l5cache, die, numa, socket or package"

/* A value is fields with colons between them. */
struct fields {
    const char *flag, *text; /* for messages */
    char *rest;
};

static const char *next_field(struct fields *fields)
{
    char *field = fields->rest ? strsep(&fields->rest, ":") : "";
    return field + strspn(field, CLI_SPACE);
}

static int parse_count(const struct fields *fields, const char *text)
{
    char *what = cli_format("the number in %s %s", fields->flag, fields->text);
    int count = (int)cli_parse_integer(what, text, 1, TUTTI_MAX_HOST_RANKS);
    free(what);
    return count;
}

/* The text after "NAME=", or NULL if the field is something else. */
static const char *value_of(const char *field, const char *name)
{
    size_t length = strlen(name);
    return strncasecmp(field, name, length) == 0 && field[length] == '=' ? field + length + 1 : NULL;
}

static bool parse_level(const struct fields *fields, const char *field, struct level *level)
{
    static const struct {
        const char *name;
        hwloc_obj_type_t type;
    } names[] = {
        {"hwthread", HWLOC_OBJ_PU},
        {"core", HWLOC_OBJ_CORE},
        {"socket", HWLOC_OBJ_PACKAGE},
        {"package", HWLOC_OBJ_PACKAGE},
        {"numanode", HWLOC_OBJ_NUMANODE},
        {"board", HWLOC_OBJ_MACHINE},
        {"machine", HWLOC_OBJ_MACHINE},
        {"node", HWLOC_OBJ_MACHINE},
#if HWLOC_API_VERSION >= 0x20100
        {"die", HWLOC_OBJ_DIE},
#endif
    };
    static const char *const devices[] = {"gpu", "ib", "en", "eth", "hfi", "hsn", "pci", "dist"};
    for (size_t i = 0; i < CLI_COUNT(names); i++) {
        if (cli_abbreviates(field, names[i].name)) {
            *level = (struct level){names[i].type, 1};
            return true;
        }
    }
    for (size_t i = 0; i < CLI_COUNT(devices); i++)
        if (strncasecmp(field, devices[i], strlen(devices[i])) == 0)
            cli_usage_error("%s %s: ranks cannot be placed by a device; use numa, or a rank file", fields->flag,
                            fields->text);
    hwloc_obj_type_t cache;
    if (hwloc_type_sscanf(field, &cache, NULL, 0) != 0 || !hwloc_obj_type_is_cache(cache))
        return false;
    *level = (struct level){cache, 1};
    return true;
}

static void parse_mapping_qualifier(struct policy *policy, const struct fields *fields, const char *field)
{
    if (isdigit((unsigned char)*field) && policy->map.count && !policy->per_object)
        policy->map.count = parse_count(fields, field);
    else if (value_of(field, "pe"))
        policy->cpus_per_rank = parse_count(fields, value_of(field, "pe"));
    else if (value_of(field, "pe-list"))
        policy->cpu_set = value_of(field, "pe-list");
    else if (value_of(field, "file"))
        policy->file = value_of(field, "file");
    else if (cli_abbreviates(field, "span"))
        policy->map_order = ORDER_SPAN;
    else if (cli_abbreviates(field, "oversubscribe"))
        policy->oversubscription = OVERSUBSCRIBE_YES;
    else if (cli_abbreviates(field, "nooversubscribe"))
        policy->oversubscription = OVERSUBSCRIBE_NO;
    else if (cli_abbreviates(field, "nolocal"))
        policy->skips_this_host = true;
    else if (cli_abbreviates(field, "hwtcpus") || cli_abbreviates(field, "corecpus"))
        policy->counts_threads = cli_abbreviates(field, "hwtcpus");
    else if (cli_abbreviates(field, "ordered"))
        policy->binding = BIND_ORDERED;
    else if (*field && !cli_abbreviates(field, "inherit") && !cli_abbreviates(field, "noinherit"))
        cli_usage_error("--map-by %s: unknown qualifier '%s'; there are PE=N, span, oversubscribe, nooversubscribe, "
                        "nolocal, hwtcpus, corecpus, ordered and file=FILE",
                        fields->text, field);
}

static void parse_mapping_qualifiers(struct policy *policy, const struct fields *fields, char *field)
{
    if (value_of(field, "pe-list") || value_of(field, "file")) {
        parse_mapping_qualifier(policy, fields, field);
        return;
    }
    while (field) /* Open MPI 4 puts commas between them */
        parse_mapping_qualifier(policy, fields, strsep(&field, ","));
}

/* The policy keeps pointers into the fields, so they are never freed. */
static struct fields split(const char *flag, const char *text)
{
    static struct cli_words copies;
    cli_words_add(&copies, cli_format("%s", text));
    return (struct fields){flag, text, copies.items[copies.count - 1]};
}

void policy_parse_mapping(struct policy *policy, const char *text)
{
    struct fields fields = split("--map-by", text);
    const char *field = next_field(&fields);
    if (cli_abbreviates(field, "ppr")) {
        policy->per_object = parse_count(&fields, next_field(&fields));
        if (!parse_level(&fields, next_field(&fields), &policy->map))
            cli_usage_error("--map-by %s must end in node, " LEVELS, text);
    } else if (cli_abbreviates(field, "slot")) {
        policy->map_order = ORDER_SLOT;
    } else if (cli_abbreviates(field, "node")) {
        policy->map_order = ORDER_NODE;
    } else if (cli_abbreviates(field, "sequential")) {
        policy->map_order = ORDER_SEQUENCE;
    } else if (cli_abbreviates(field, "rankfile")) {
        policy->uses_rankfile = true;
    } else if (!*field || strchr(field, '=')) {
        parse_mapping_qualifier(policy, &fields, field);
    } else if (!parse_level(&fields, field, &policy->map)) {
        cli_usage_error("--map-by must be slot, node, seq, rankfile, ppr:N:LEVEL, pe-list=CPUS, " LEVELS ", not '%s'",
                        text);
    }
    while (fields.rest)
        parse_mapping_qualifiers(policy, &fields, strsep(&fields.rest, ":"));
    policy->counts_threads |= policy->map.count && policy->map.type == HWLOC_OBJ_PU;
}

void policy_parse_ranking(struct policy *policy, const char *text)
{
    struct fields fields = split("--rank-by", text);
    const char *field = next_field(&fields);
    policy->rank_order = ORDER_SLOT;
    if (cli_abbreviates(field, "node"))
        policy->rank_order = ORDER_NODE;
    else if (cli_abbreviates(field, "span"))
        policy->rank_order = ORDER_SPAN;
    else if (cli_abbreviates(field, "fill") || cli_abbreviates(field, "core") || cli_abbreviates(field, "hwthread"))
        policy->fills = true;
    else if (!cli_abbreviates(field, "slot") && !parse_level(&fields, field, &policy->rank))
        cli_usage_error("--rank-by must be slot, node, fill, span, " LEVELS ", not '%s'", text);
    while (fields.rest) {
        field = next_field(&fields);
        if (cli_abbreviates(field, "span"))
            policy->rank_order = ORDER_SPAN;
        else if (cli_abbreviates(field, "fill"))
            policy->fills = true;
        else
            cli_usage_error("--rank-by %s: unknown qualifier '%s'; there are span and fill", text, field);
    }
}

void policy_parse_binding(struct policy *policy, const char *text)
{
    struct fields fields = split("--bind-to", text);
    const char *field = next_field(&fields);
    if (cli_is_word(field, "none")) {
        policy->binding = BIND_NONE;
    } else if (cli_is_word(field, "rr") || cli_is_word(field, "user")) {
        policy->binding = BIND_PROCESSORS;
        policy->processors = cli_is_word(field, "user") ? next_field(&fields) : NULL;
    } else if (cli_is_word(field, "cpu-list") || cli_is_word(field, "cpulist")) {
        policy->binding = BIND_CPU_SET;
    } else if (parse_level(&fields, field, &policy->bind)) {
        policy->binding = BIND_LEVEL;
        policy->counts_threads |= policy->bind.type == HWLOC_OBJ_PU;
    } else if (*field) {
        cli_usage_error("--bind-to must be none, rr, user:LIST, cpu-list, " LEVELS ", not '%s'", text);
    }
    while (fields.rest) {
        field = strsep(&fields.rest, ":,");
        if (isdigit((unsigned char)*field) && policy->binding == BIND_LEVEL)
            policy->bind.count = parse_count(&fields, field);
        else if (cli_abbreviates(field, "ordered") && policy->binding == BIND_CPU_SET)
            policy->binding = BIND_ORDERED;
        else if (cli_abbreviates(field, "overload-allowed"))
            policy->oversubscription = policy->oversubscription ? policy->oversubscription : OVERSUBSCRIBE_YES;
        else if (!cli_abbreviates(field, "if-supported"))
            cli_usage_error("--bind-to %s: unknown qualifier '%s'; there are a count, overload-allowed, if-supported "
                            "and, after cpu-list, ordered",
                            text, field);
    }
}

static bool read_index(const char **text, int *index)
{
    char *end;
    long value = strtol(*text, &end, 10);
    if (!isdigit((unsigned char)(*text)[strspn(*text, CLI_SPACE)]) || value > MAX_INDEX)
        return false;
    *text = end + strspn(end, CLI_SPACE);
    *index = (int)value;
    return true;
}

bool policy_read_range(const char **text, int *first, int *last)
{
    if (!read_index(text, first))
        return false;
    *last = *first;
    if (**text != '-')
        return true;
    ++*text;
    return read_index(text, last) && *last >= *first;
}
