/* Reads Open MPI's rank file, whose lines are "rank N=HOST slot=LIST". Each host reads the lists of its own ranks. */
#include "hostfile.h"
#include "mpirun.h"
#include "text_file.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <tutti.h>

struct entries {
    int *hosts;
    char **slots; /* NULL for a rank that has no line */
    int count;
};

static int parse_number(const struct text_file *file, const char *name, const char *text, int most)
{
    char what[sizeof file->where + 32];
    snprintf(what, sizeof what, "%s: %s", file->where, name);
    return (int)cli_parse_integer(what, text, 0, most);
}

/* "+n2" is the third of the `listed` hosts. */
static int parse_host(const struct text_file *file, const char *name, int listed)
{
    if (name[0] != '+' || tolower((unsigned char)name[1]) != 'n')
        return hostfile_index(file->where, name);
    if (!listed)
        cli_usage_error("%s: %s needs a list of hosts: add -host or -hostfile", file->where, name);
    return parse_number(file, "the number after +n", name + 2, listed - 1);
}

static char *parse_slot(const struct text_file *file, char *word)
{
    if (!word)
        return cli_format("*");
    const char *key = strsep(&word, "=");
    if (!word || (strcasecmp(key, "slot") != 0 && strcasecmp(key, "slots") != 0))
        cli_usage_error("%s: expected slot=LIST, not '%s'", file->where, key);
    if (!*word || word[strspn(word, "0123456789*,-:;")])
        cli_usage_error("%s: the slot '%s' is not like 2, 0-3, 1:0-2 or 0:*;1:0", file->where, word);
    return cli_format("%s", word);
}

static void parse_line(struct entries *entries, const struct text_file *file, char *rest, int listed)
{
    static const char joiners[] = "=:,;-";
    const char *first = text_file_word(&rest, joiners);
    if (!first)
        return;
    char *host = text_file_word(&rest, joiners);
    if (strcasecmp(first, "rank") != 0 || !host || !strchr(host, '='))
        cli_usage_error("%s: expected a line like 'rank 0=HOST slot=0-3'", file->where);
    int rank = parse_number(file, "the rank", strsep(&host, "="), TUTTI_MAX_RANKS - 1);
    if (rank >= entries->count) {
        entries->hosts = cli_realloc(entries->hosts, (size_t)rank + 1, sizeof *entries->hosts);
        entries->slots = cli_realloc(entries->slots, (size_t)rank + 1, sizeof *entries->slots);
        while (entries->count <= rank)
            entries->slots[entries->count++] = NULL;
    }
    if (entries->slots[rank])
        cli_usage_error("%s: rank %d has a line already", file->where, rank);
    entries->hosts[rank] = parse_host(file, host, listed);
    entries->slots[rank] = parse_slot(file, text_file_word(&rest, joiners));
    const char *extra = text_file_word(&rest, joiners);
    if (extra)
        cli_usage_error("%s: unexpected '%s'; each rank needs a line of its own", file->where, extra);
}

int *rankfile_read(struct policy *policy, int *ranks)
{
    static struct entries entries;
    struct text_file file = {"rank file", policy->file, .has_c_comments = true};
    int listed = hostfile_hosts().count;
    for (char *line; (line = text_file_next(&file));)
        parse_line(&entries, &file, line, listed);
    if (!*ranks)
        *ranks = entries.count ? entries.count : 1;
    for (int rank = 0; rank < *ranks; rank++)
        if (rank >= entries.count || !entries.slots[rank])
            cli_usage_error("%s has no line for rank %d", policy->file, rank);
    policy->slots = (struct cli_words){entries.slots, *ranks};
    return entries.hosts;
}
