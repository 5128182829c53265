/* What the ranks inherit: the job's variables, its ports and secret, and room for descriptors. */
#include "run.h"

#include <netinet/in.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <tutti.h>
#include <unistd.h>

static bool is_set(const char *name)
{
    const char *value = getenv(name);
    return value && *value;
}

void environment_set(const char *name, const char *value)
{
    if (setenv(name, value, 1) != 0)
        cli_fail("cannot set %s: %m", name);
}

void environment_set_default(const char *name, const char *value)
{
    if (!is_set(name))
        environment_set(name, value);
}

void environment_set_number(const char *name, int value)
{
    char text[16];
    snprintf(text, sizeof text, "%d", value);
    environment_set(name, text);
}

void environment_prepend(const char *name, const char *entry)
{
    char *list = is_set(name) ? cli_format("%s:%s", entry, getenv(name)) : cli_format("%s", entry);
    environment_set(name, list);
    free(list);
}

bool environment_is_program(const char *folder, const char *name)
{
    char *path = cli_format("%s/%s", folder, name);
    bool found = access(path, X_OK) == 0;
    free(path);
    return found;
}

char *environment_own_path(void)
{
    char *path = realpath("/proc/self/exe", NULL);
    if (!path)
        cli_fail("cannot find this installation: /proc/self/exe: %m");
    return path;
}

bool environment_has_launcher(void)
{
    /* Not SLURM_PROCID, which a batch script has too. */
    return is_set("PMI_RANK") || is_set("PMI_ID") || is_set("PMIX_RANK") || is_set("SLURM_STEP_ID") ||
           (is_set("RANK") && is_set("WORLD_SIZE"));
}

/* Its value is NAME=VALUE for each, with spaces between them. */
#define ADDED "TUTTI_ADDED_VARIABLES"

static bool has_value(const char *name, const char *value)
{
    const char *current = getenv(name);
    return current && strcmp(current, value) == 0;
}

void environment_add(const char *name, const char *value)
{
    if (has_value(name, value))
        return;
    char *list = is_set(ADDED) ? cli_format("%s %s=%s", getenv(ADDED), name, value) : cli_format("%s=%s", name, value);
    environment_set(ADDED, list);
    environment_set(name, value);
    free(list);
}

/* A variable with another value has since been set by the user, or by another launcher. */
void environment_clear_added(void)
{
    char *list = cli_format("%s", is_set(ADDED) ? getenv(ADDED) : "");
    for (char *rest = list, *value; (value = strsep(&rest, " "));) {
        const char *name = strsep(&value, "=");
        if (value && has_value(name, value))
            unsetenv(name);
    }
    free(list);
    unsetenv(ADDED);
}

void environment_clear_rank(void)
{
    static const char *const names[] = {"RANK",       "WORLD_SIZE",      "LOCAL_RANK",       "LOCAL_WORLD_SIZE",
                                        "GROUP_RANK", "TUTTI_RESPAWNED", "TUTTI_PARENT_PORT"};
    const char *secret = getenv("TUTTI_SECRET");
    if (secret && strncmp(secret, TUTTI_MADE_UP_SECRET, strlen(TUTTI_MADE_UP_SECRET)) == 0)
        unsetenv("TUTTI_SECRET");
    for (size_t i = 0; i < CLI_COUNT(names); i++)
        unsetenv(names[i]);
    environment_clear_added();
}

/* The socket stays open and never listens, so the kernel gives its port to nobody else while a rank can still bind it
 * with SO_REUSEADDR. That option is set last: with it, bind() may pick a port that another job has reserved. */
static int reserve_port(void)
{
    struct sockaddr_in address = {.sin_family = AF_INET};
    socklen_t length = sizeof address;
    int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (fd < 0 || bind(fd, (struct sockaddr *)&address, length) != 0 ||
        getsockname(fd, (struct sockaddr *)&address, &length) != 0 ||
        setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) != 0)
        cli_fail("cannot reserve a port for the job: %m");
    return ntohs(address.sin_port);
}

static void generate_secret(void)
{
    uint8_t bytes[23]; /* 64 characters in all */
    char text[sizeof TUTTI_MADE_UP_SECRET + 2 * sizeof bytes] = TUTTI_MADE_UP_SECRET;
    if (getrandom(bytes, sizeof bytes, 0) != sizeof bytes)
        cli_fail("cannot make the job's secret: %m");
    for (size_t i = 0; i < sizeof bytes; i++)
        snprintf(text + strlen(text), 3, "%02x", bytes[i]);
    environment_set("TUTTI_SECRET", text);
}

/* The keeper holds two descriptors for each rank, and a rank holds a few for each peer. Raise the soft limit by that
 * much. */
static void raise_descriptor_limit(int ranks, int world_size)
{
    struct rlimit limit;
    rlim_t needed = 2 * (rlim_t)ranks + 24;
    getrlimit(RLIMIT_NOFILE, &limit);
    if (limit.rlim_max < needed)
        cli_fail("%d ranks need %ju open files, but the hard limit (ulimit -Hn) is %ju", ranks, (uintmax_t)needed,
                 (uintmax_t)limit.rlim_max);
    rlim_t wanted = limit.rlim_cur + 4 * (rlim_t)world_size;
    limit.rlim_cur = wanted < limit.rlim_max ? wanted : limit.rlim_max;
    setrlimit(RLIMIT_NOFILE, &limit);
}

/* If a rank's library sees other values than these, the rank has started a launcher of its own. Under mpirun, that
 * launcher may give the same rank and size, but not the same descriptor. */
void environment_record_launcher(void)
{
    const char *rank = getenv("PMI_RANK"), *size = getenv("PMI_SIZE"), *job = getenv("PMIX_NAMESPACE");
    const char *fd = is_set("PMI_SIZE") ? getenv("PMI_FD") : NULL;
    char *note = cli_format("%s/%s/%s/%s", rank ? rank : "", size ? size : "", job ? job : "", fd ? fd : "");
    environment_set("TUTTI_OUTER_LAUNCHER", note);
    free(note);
}

void environment_set_job(const struct options *options)
{
    int ranks = options_total_ranks(options);
    raise_descriptor_limit(ranks, ranks * options->nodes);
    environment_clear_rank();
    environment_set_number("WORLD_SIZE", ranks * options->nodes);
    environment_set_number("LOCAL_WORLD_SIZE", ranks);
    environment_set_number("GROUP_RANK", options->node_rank);
    if (options->master_host) {
        environment_set("MASTER_ADDR", options->master_host);
        environment_set_number("MASTER_PORT", options->master_port);
        if (!is_set("TUTTI_MASTER_PORT"))
            environment_set_number("TUTTI_MASTER_PORT", options->master_port + 1);
    } else {
        environment_set("MASTER_ADDR", "127.0.0.1");
        environment_set_number("MASTER_PORT", reserve_port());
        environment_set_number("TUTTI_MASTER_PORT", reserve_port());
    }
    if (options->nodes == 1 && !is_set("TUTTI_SECRET"))
        generate_secret();
}
