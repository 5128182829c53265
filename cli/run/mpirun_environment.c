/* The flags of `mpirun` that set variables. The ranks on this host inherit them, and other hosts get them by name. */
#include "mpirun.h"

#include <fnmatch.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define UNIVERSE_SIZE "MPIEXEC_UNIVERSE_SIZE"

static struct passing passing; /* of each program that has none of its own */

/* Adds the names of the variables that match, or the pattern itself if it has no wildcard. */
static void add_matches(struct cli_words *names, const char *pattern)
{
    if (!strpbrk(pattern, "*?")) {
        cli_words_add(names, cli_format("%s", pattern));
        return;
    }
    for (char **entry = environ; *entry; entry++) {
        char *name = cli_format("%.*s", (int)strcspn(*entry, "="), *entry);
        if (fnmatch(pattern, name, 0) == 0)
            cli_words_add(names, name);
        else
            free(name);
    }
}

void mpirun_export(struct options *options, const char *setting)
{
    size_t length = strcspn(setting, "=");
    if (!length)
        cli_usage_error("'%s' does not name a variable", setting);
    char *name = cli_format("%.*s", (int)length, setting);
    if (setting[length])
        environment_set(name, setting + length + 1);
    add_matches(&options->forwarded, name);
    free(name);
}

/* Open MPI's users give each program its own value with -x, as for CUDA_VISIBLE_DEVICES. */
static void export_from(struct options *options, struct cli_words *settings, char *setting)
{
    if (options->program_count > 1 && *setting != '=' && strchr(setting, '='))
        cli_words_add(settings, setting);
    else
        mpirun_export(options, setting);
}

static void export_pair(struct options *options, const char *name, const char *value)
{
    char *setting = cli_format("%s=%s", name, value);
    mpirun_export(options, setting);
    free(setting);
}

static void unset(const char *pattern)
{
    struct cli_words names = {0};
    add_matches(&names, pattern);
    for (int i = 0; i < names.count; i++) {
        unsetenv(names.items[i]);
        free(names.items[i]);
    }
    free(names.items);
}

static void extend(struct options *options, const struct use *use)
{
    char *bracket = strchr(use->value, '[');
    if (!bracket || strlen(bracket) != 3 || bracket[2] != ']')
        cli_usage_error("%s needs a name and its separator, like PATH[:], not '%s'", use->name, use->value);
    *bracket = '\0';
    const char *old = getenv(use->value);
    bool appends = use->flag->action == APPEND;
    char *value = !old || !*old
                      ? cli_format("%s", use->second)
                      : cli_format("%s%c%s", appends ? old : use->second, bracket[1], appends ? use->second : old);
    export_pair(options, use->value, value);
    free(value);
}

static void pass_named(struct passing *chosen, char *list)
{
    chosen->kind = PASSES_NAMED;
    for (char *state, *name = strtok_r(list, ", ", &state); name; name = strtok_r(NULL, ", ", &state))
        cli_words_add(&chosen->names, name);
}

static void choose_interfaces(struct options *options, const struct use *use)
{
    char *list = cli_format("%s=%s", use->flag->action == NOT_INTERFACES ? "^" : "", use->value);
    export_pair(options, "TUTTI_SOCKET_IFNAME", list);
    free(list);
}

void mpirun_apply_environment(struct options *options, struct program *program, struct cli_words *settings,
                              const struct use *use)
{
    bool is_whole = strchr(use->value, '='); /* -genv NAME=VALUE */
    switch (use->flag->action) {
    case EXPORT: export_from(options, settings, use->value); break;
    case EXPORT_LIST:
        for (char *state, *item = strtok_r(use->value, ";", &state); item; item = strtok_r(NULL, ";", &state))
            mpirun_export(options, item);
        break;
    case SET_ALL: is_whole ? mpirun_export(options, use->value) : export_pair(options, use->value, use->second); break;
    case SET: cli_words_add(settings, is_whole ? use->value : cli_format("%s=%s", use->value, use->second)); break;
    case UNSET: unset(use->value); break;
    case PREPEND:
    case APPEND: extend(options, use); break;
    case PASS_ALL: passing.kind = PASSES_ALL; break;
    case PASS_LIST: pass_named(&passing, use->value); break;
    case PROGRAM_PASS_ALL: program->passing.kind = PASSES_ALL; break;
    case PROGRAM_PASS_LIST: pass_named(&program->passing, use->value); break;
    case INTERFACES:
    case NOT_INTERFACES: choose_interfaces(options, use); break;
    case UNIVERSE: environment_set(UNIVERSE_SIZE, use->value); break;
    default: abort();
    }
}

bool mpirun_universe_needs_slots(void)
{
    const char *size = getenv(UNIVERSE_SIZE);
    return size && cli_is_word(size, "system");
}

/* The ranks get a number, or nothing. */
static void set_universe(struct options *options, int slots)
{
    const char *size = getenv(UNIVERSE_SIZE);
    if (!size || cli_is_word(size, "") || cli_is_word(size, "infinite")) {
        unsetenv(UNIVERSE_SIZE);
        return;
    }
    if (!mpirun_universe_needs_slots())
        slots = (int)cli_parse_integer("-usize or " UNIVERSE_SIZE, size, 0, INT_MAX);
    environment_set_number(UNIVERSE_SIZE, slots);
    mpirun_export(options, UNIVERSE_SIZE);
}

void mpirun_finish_environment(struct options *options, int slots)
{
    set_universe(options, slots);
    for (int i = 0; i < options->program_count; i++)
        if (options->programs[i].passing.kind == PASSES_DEFAULT)
            options->programs[i].passing = passing;
}
