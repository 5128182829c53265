/* Reads the hosts of the Slurm allocation that mpirun runs in, as Hydra and Open MPI's launcher do. */
#include "hostfile.h"
#include "mpirun.h"

#include <ctype.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <tutti.h>

#define NODES "SLURM_JOB_NODELIST"
#define TASKS "SLURM_TASKS_PER_NODE"

/* A list like "4(x2),3", which gives each node its slots. */
struct tasks {
    const char *at;
    long slots, left;
};

static _Noreturn void refuse(const char *name)
{
    cli_usage_error("cannot read Slurm's allocation from %s, which is '%.200s'; give -hostfile", name, getenv(name));
}

static long read_number(const char **at, const char *name)
{
    char *end;
    if (!isdigit((unsigned char)**at))
        refuse(name);
    long number = strtol(*at, &end, 10);
    if (number > INT_MAX)
        refuse(name);
    *at = end;
    return number;
}

static void add_node(const char *name, struct tasks *tasks)
{
    if (!tasks->left) {
        tasks->slots = read_number(&tasks->at, TASKS);
        tasks->left = 1;
        if (strncmp(tasks->at, "(x", 2) == 0) {
            tasks->at += 2;
            if (!(tasks->left = read_number(&tasks->at, TASKS)) || *tasks->at++ != ')')
                refuse(TASKS);
        }
        tasks->at += *tasks->at == ',';
    }
    tasks->left--;
    char *line = cli_format("%s:%ld", name, tasks->slots);
    hostfile_read_list(NODES, line);
    free(line);
}

/* Adds the nodes of a name like "r[1-2]n[01-04,09]", of which `start` is already expanded. Returns the name's end. */
static const char *expand(const char *start, const char *at, struct tasks *tasks)
{
    int length = (int)strcspn(at, "[,");
    char *stem = cli_format("%s%.*s", start, length, at);
    const char *end = at += length, *close = *at == '[' ? strchr(at, ']') : at;
    if (!close)
        refuse(NODES);
    if (*at != '[')
        add_node(stem, tasks);
    while (at < close) {
        const char *digits = ++at;
        long first = read_number(&at, NODES), last = first;
        int width = (int)(at - digits);
        if (*at == '-') {
            at++;
            last = read_number(&at, NODES);
        }
        if (last < first || (*at != ',' && at != close))
            refuse(NODES);
        for (long number = first; number <= last; number++) {
            char *longer = cli_format("%s%0*ld", stem, width, number);
            end = expand(longer, close + 1, tasks);
            free(longer);
        }
    }
    free(stem);
    return end;
}

void slurm_read_allocation(void)
{
    const char *nodes = getenv(NODES), *step = getenv("SLURM_STEP_ID");
    struct tasks tasks = {.at = getenv(TASKS)};
    bool is_sallocs_shell = step && strtoll(step, NULL, 10) > INT_MAX && !getenv("RANK"); /* a step with a special id */
    if (!nodes || !*nodes || !tasks.at || (environment_has_launcher() && !is_sallocs_shell))
        return;
    do
        nodes = expand("", nodes, &tasks);
    while (*nodes++);
}
