/* Starting more processes through the launcher of this job, and telling them who asked for that. */
#include "boot/launcher.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER; /* PMI takes one request at a time */
static struct launcher own;                               /* all zero until there is a world */

void launcher_keep(const struct launcher *launcher)
{
    pthread_mutex_lock(&mutex);
    own = *launcher;
    pthread_mutex_unlock(&mutex);
}

int tutti_launcher_can_spawn(void)
{
    pthread_mutex_lock(&mutex);
    bool can_spawn = own.spawner;
    pthread_mutex_unlock(&mutex);
    return can_spawn;
}

tutti_status tutti_launcher_spawn(const tutti_program *programs, int count, const char *port)
{
    if (!programs || count < 1 || !port)
        return fail(TUTTI_ERR_ARGUMENT, "%s", port ? "there is no program" : "port is NULL");
    pthread_mutex_lock(&mutex);
    tutti_status status = own.spawner ? own.spawner->spawn(&own, programs, count, port)
                                      : fail(TUTTI_ERR_USAGE, "this job's launcher cannot start more processes");
    pthread_mutex_unlock(&mutex);
    return status;
}

tutti_status tutti_launcher_parent_port(char name[TUTTI_PORT_NAME_BYTES])
{
    if (!name)
        return fail(TUTTI_ERR_ARGUMENT, "name is NULL");
    const char *given = getenv("TUTTI_PARENT_PORT");
    snprintf(name, TUTTI_PORT_NAME_BYTES, "%s", given ? given : "");
    pthread_mutex_lock(&mutex);
    tutti_status status = own.spawner && own.spawner->parent_port ? own.spawner->parent_port(&own, name) : TUTTI_OK;
    pthread_mutex_unlock(&mutex);
    return status;
}

int tutti_launcher_universe_size(void)
{
    static const char *const variables[] = {"MPIEXEC_UNIVERSE_SIZE", "OMPI_UNIVERSE_SIZE"};
    long size = 0;
    for (size_t i = 0; i < COUNT_OF(variables) && size <= 0; i++) {
        const char *value = getenv(variables[i]);
        size = value ? strtol(value, NULL, 10) : 0;
    }
    pthread_mutex_lock(&mutex);
    if (size <= 0 && own.spawner && own.spawner->universe_size)
        size = own.spawner->universe_size(&own);
    pthread_mutex_unlock(&mutex);
    return size > 0 && size <= TUTTI_MAX_RANKS ? (int)size : 0;
}
