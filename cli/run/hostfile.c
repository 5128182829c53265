/* Reads a hostfile, in Hydra's format or Open MPI's. */
#include "hostfile.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tutti.h>
#include <unistd.h>

enum { MAX_HOSTS = 16384, MAX_LINE = 4096, MAX_NAME = 255 };

#define SPACES " \t\v\f"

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
static int host_count;
static char where[512]; /* "FILE:LINE", for messages */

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

/* Cuts the next word off `*rest`. Spaces around '=' and ':' do not separate words. */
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
    hosts = cli_alloc(MAX_HOSTS, sizeof *hosts);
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

struct hosts hostfile_read(const struct options *options)
{
    if (!hosts)
        read_hosts(options);
    return (struct hosts){hosts, hosts + host_count};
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
