/* Reads a hostfile, in Hydra's format or Open MPI's. */
#include "hostfile.h"

#include "text_file.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tutti.h>

enum { MAX_HOSTS = 16384, MAX_NAME = 255 };

static const struct key_name {
    const char *name; /* with '_' where either that or '-' may be written */
    enum key key;
} key_names[] = {
    {"slots", SLOTS},         {"cpu", SLOTS},         {"count", SLOTS},       {"max_slots", MAX_SLOTS},
    {"slots_max", MAX_SLOTS}, {"max_cpu", MAX_SLOTS}, {"cpu_max", MAX_SLOTS}, {"max_count", MAX_SLOTS},
    {"count_max", MAX_SLOTS}, {"user", USER},         {"username", USER},     {"user_name", USER},
    {"port", PORT},           {"ifhn", IFHN},         {"binding", BINDING},
};

/* All of this lasts until exec. */
static struct host *hosts;
static struct host_line *lines;
static int host_count, line_count;
static char where[512]; /* "FILE:LINE" or a flag, for messages */

/* Rejects shell metacharacters and a leading dash, since these words reach the command line of ssh, and from there a
 * shell. */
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

static struct host *find_host(const char *name)
{
    if (!hosts)
        hosts = cli_alloc(MAX_HOSTS, sizeof *hosts);
    struct host *host = hosts;
    while (host < hosts + host_count && strcasecmp(host->name, name) != 0)
        host++;
    if (host == hosts + MAX_HOSTS)
        cli_usage_error("%s: too many hosts: the limit is %d", where, MAX_HOSTS);
    if (host == hosts + host_count)
        hosts[host_count++].name = cli_format("%s", name);
    return host;
}

/* Lines for one host add up, since Open MPI refuses to be given a host's slots twice. */
static void add_host(const struct host *line)
{
    struct host *host = find_host(line->name);
    if (line_count == TUTTI_MAX_RANKS)
        cli_usage_error("%s: too many lines: the limit is %d", where, TUTTI_MAX_RANKS);
    lines = cli_realloc(lines, (size_t)line_count + 1, sizeof *lines);
    lines[line_count++] = (struct host_line){(int)(host - hosts), line->slots};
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
    char *name = text_file_word(&rest, "=:");
    if (!name)
        return;
    struct host host = {0};
    if (strchr(name, '@'))
        host.values[USER] = check_word("user", strsep(&name, "@"), "-_.");
    if (strchr(name, ':') != strrchr(name, ':'))
        cli_usage_error("%s: '%s' is not HOST or HOST:SLOTS; give an IPv6 host by its name", where, name);
    host.name = check_word("host name", strsep(&name, ":"), "-_.");
    host.values[SLOTS] = name;
    for (char *word; (word = text_file_word(&rest, "=:"));)
        parse_setting(&host, word);

    if (host.values[PORT])
        parse_number("port", host.values[PORT], 65535);
    if (host.values[MAX_SLOTS])
        host.slots = host.max_slots = parse_number("max_slots", host.values[MAX_SLOTS], TUTTI_MAX_HOST_RANKS);
    if (host.values[SLOTS] || !host.slots)
        host.slots = parse_number("slots", host.values[SLOTS] ? host.values[SLOTS] : "1", TUTTI_MAX_HOST_RANKS);
    add_host(&host);
}

void hostfile_read(const char *path)
{
    struct text_file file = {"hostfile", path, .has_c_comments = true};
    int before = line_count;
    for (char *line; (line = text_file_next(&file));) {
        memcpy(where, file.where, sizeof where);
        parse_line(line);
    }
    if (line_count == before)
        cli_usage_error("%s names no host", path);
}

void hostfile_read_list(const char *flag, const char *list)
{
    char *copy = cli_format("%s", list), *rest = copy;
    int before = line_count;
    snprintf(where, sizeof where, "%s", flag);
    while (rest)
        parse_line(strsep(&rest, ",\r\n"));
    free(copy);
    if (line_count == before)
        cli_usage_error("%s names no host", flag);
}

int hostfile_index(const char *place, const char *name)
{
    snprintf(where, sizeof where, "%s", place);
    const char *at = strchr(name, '@');
    struct host *host = find_host(check_word("host name", at ? at + 1 : name, "-_."));
    if (at && !host->values[USER])
        host->values[USER] = check_word("user", cli_format("%.*s", (int)(at - name), name), "-_.");
    return (int)(host - hosts);
}

void hostfile_set_slots(int slots)
{
    for (int i = 0; i < host_count; i++) {
        hosts[i].slots = slots;
        hosts[i].max_slots = 0;
    }
}

int hostfile_slots(void)
{
    int slots = 0;
    for (int i = 0; i < host_count; i++)
        slots += hosts[i].slots;
    return slots;
}

struct hosts hostfile_hosts(void)
{
    return (struct hosts){hosts, host_count, lines, line_count};
}

bool hostfile_is_this_host(const struct host *host)
{
    const char *names[] = {cli_host_name(), "localhost", "127.0.0.1", getenv("SLURMD_NODENAME")};
    for (size_t i = 0; i < CLI_COUNT(names); i++)
        if (names[i] && strcasecmp(host->name, names[i]) == 0)
            return true;
    return false;
}
