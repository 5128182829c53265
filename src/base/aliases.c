#include "base/settings.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define SEPARATORS ", \t"

static const char not_understood[] = "the value is not one that NCCL knows";

static const char *translate_level(char value[SETTING_TEXT_BYTES])
{
    if (text_find_word((const char *[]){"abort", "error", NULL}, value) >= 0)
        snprintf(value, SETTING_TEXT_BYTES, "warn");
    return text_find_word((const char *[]){"none", "version", "warn", "info", "trace", NULL}, value) < 0
               ? not_understood
               : NULL;
}

static const char *translate_algorithms(char value[SETTING_TEXT_BYTES])
{
    /* MCCL's scripts name an algorithm by its index in this list. Tutti has only tree and ring. */
    static const char *const names[] = {"tree",    "ring", "collnetdirect", "collnetchain", "nvls", "nvlstree", "pat",
                                        "collnet", NULL};
#define NAME(enumerator, name) name,
    static const char *const own_names[] = {ALGORITHMS(NAME)};
    if (strpbrk(value, ":;"))
        return "Tutti takes one list for all operations";
    bool excludes = *value == '^', is_named[ALGORITHM_COUNT] = {0};
    for (char *rest, *word = strtok_r(value + excludes, SEPARATORS, &rest); word;
         word = strtok_r(NULL, SEPARATORS, &rest)) {
        int index = *word >= '0' && *word <= '6' && !word[1] ? *word - '0' : text_find_word(names, word);
        if (index < 0)
            return not_understood;
        is_named[ALGORITHM_TREE] |= index == 0;
        is_named[ALGORITHM_RING] |= index == 1;
    }
    if (!is_named[ALGORITHM_TREE] && !is_named[ALGORITHM_RING])
        return "of NCCL's algorithms, Tutti has Ring and Tree";
    *value = '\0';
    for (int i = ALGORITHM_AUTO + 1; i < ALGORITHM_COUNT; i++)
        if (is_named[i] != excludes)
            text_append(value, SETTING_TEXT_BYTES, "%s%s", *value ? "," : "", own_names[i]);
    return NULL;
}

#define NAMES(suffix) "MCCL_" suffix, "NCCL_" suffix

/* An MCCL_ name takes precedence over its NCCL_ name, and an earlier row over a later row. */
static const struct alias {
    const char *names[2];
    const char *setting;                                      /* NULL if Tutti has no equivalent */
    const char *(*translate)(char value[SETTING_TEXT_BYTES]); /* NULL if the value needs no change */
    const char *reason; /* why the alias has no effect; with `if_set`, why 0 has none */
    const char *if_set; /* for an alias that is 0 or 1: the setting's value for 1 */
} table[] = {
    {{NAMES("DEBUG")}, "TUTTI_DEBUG", translate_level},
    {{NAMES("DEBUG_FILE")}, "TUTTI_DEBUG_FILE"},
    {{NAMES("SOCKET_IFNAME")}, "TUTTI_SOCKET_IFNAME"},
    {{NAMES("COMM_ID")}, "TUTTI_COMM_ID"},
    {{NAMES("HOSTID")}, "TUTTI_HOSTID"},
    {{NAMES("ALGO")}, "TUTTI_ALGO", translate_algorithms},
    {{NAMES("ALGOS")}, "TUTTI_ALGO", translate_algorithms},
    {{NAMES("SHM_DISABLE")}, "TUTTI_TRANSPORTS", NULL, "shared memory is on by default", NETWORK_TRANSPORTS},
    {{NAMES("IB_DISABLE")}, "TUTTI_IB_HCA", NULL, "RDMA is on by default", "none"},
    {{NAMES("IB_HCA")}, "TUTTI_IB_HCA"},
    {{NAMES("IB_GID_INDEX")}, "TUTTI_IB_GID_INDEX"},
    {{NAMES("TOPO_DUMP_FILE")}, "TUTTI_TOPO_DUMP_FILE"},
    {{NAMES("PROTO")}, .reason = "Tutti has no LL or LL128, and picks its method by size"},
    {{NAMES("PROTOS")}, .reason = "Tutti has no LL or LL128, and picks its method by size"},
    {{NAMES("P2P_DISABLE")}, .reason = "GPUs use peer access wherever their driver allows it"},
    {{NAMES("NET_SHARED_BUFFERS")}, .reason = "all communicators always share a process's connections and buffers"},
    {{NAMES("NET_GDR_LEVEL")}, .reason = "Tutti does not use GPUDirect RDMA"},
    {{"MPIR_CVAR_ENABLE_FT", "MPICH_ENABLE_FT"}, "TUTTI_WITH_FT", NULL, "fault tolerance is off by default", "ulfm"},
};

/* Turns an alias's value into its setting's. Returns NULL, or why it has no effect. */
static const char *translate(const struct alias *alias, char value[SETTING_TEXT_BYTES])
{
    if (!alias->if_set)
        return alias->translate ? alias->translate(value) : alias->reason;
    if (strcmp(value, "1") != 0)
        return strcmp(value, "0") == 0 ? alias->reason : not_understood;
    snprintf(value, SETTING_TEXT_BYTES, "%s", alias->if_set);
    return NULL;
}

size_t aliases_read(const char *setting, char value[SETTING_TEXT_BYTES], const char **source)
{
    for (const struct alias *alias = table; alias < table + COUNT_OF(table); alias++) {
        if (!alias->setting || strcmp(alias->setting, setting) != 0)
            continue;
        for (size_t i = 0; i < COUNT_OF(alias->names); i++) {
            size_t length = variable_read(alias->names[i], value);
            if (length && !translate(alias, value)) {
                *source = alias->names[i];
                return length < SETTING_TEXT_BYTES ? strlen(value) : length;
            }
        }
    }
    *value = '\0';
    return 0;
}

static const struct alias *find_alias(const char *name)
{
    for (const struct alias *alias = table; alias < table + COUNT_OF(table); alias++)
        if (strcmp(name, alias->names[0]) == 0 || strcmp(name, alias->names[1]) == 0)
            return alias;
    return NULL;
}

/* Appends the effect of the variable `name`, which is set. Returns false if its value looks like a mistake. */
static bool describe_variable(const char *name, char note[ERROR_BYTES])
{
    const struct alias *alias = find_alias(name);
    char value[SETTING_TEXT_BYTES];
    variable_read(name, value);
    const char *reason = alias ? translate(alias, value) : "Tutti has no such setting";
    if (reason) {
        text_append(note, ERROR_BYTES, "has no effect: %s", reason);
        return reason != not_understood;
    }
    const char *source = alias->setting;
    if (!variable_read(source, value))
        aliases_read(source, value, &source);
    if (strcmp(source, name) == 0)
        text_append(note, ERROR_BYTES, "acts as %s=%s", alias->setting, value);
    else
        text_append(note, ERROR_BYTES, "has no effect: %s is set, and counts first", source);
    return true;
}

/* With a NULL `visit`, each fact is logged instead. */
void aliases_describe(fact_visitor *visit, void *context)
{
    for (char **variable = environ; *variable; variable++) {
        char name[64], value[SETTING_TEXT_BYTES], note[ERROR_BYTES] = "";
        snprintf(name, sizeof name, "%.*s", (int)strcspn(*variable, "="), *variable);
        if ((*name != 'N' && *name != 'M') || strncmp(name + 1, "CCL_", 4) != 0 || !variable_read(name, value))
            continue;
        bool is_valid = describe_variable(name, note);
        if (visit)
            visit(&(tutti_fact){"aliases", name, value, note}, context);
        else
            log_line(is_valid ? LOG_INFO : LOG_WARN, "%s=%s %s", name, value, note);
    }
}

void aliases_log(void)
{
    static atomic_bool is_logged;
    if (!atomic_exchange(&is_logged, true))
        aliases_describe(NULL, NULL);
}
