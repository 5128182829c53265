/* Lets jax.distributed.initialize() find the job with no arguments.
 *
 * JAX takes its rank from no variable of its own, only from those of the launchers that it knows. Open MPI's are the
 * first that it tries. Other programs change their ways when they see those, so they are set only in a job that asks
 * for JAX's MPI collectives. */
#include "run.h"

#include <stdlib.h>
#include <string.h>

/* Given a coordinator, JAX only asks whether this is set. Its value is the prefix and the address that Tutti chose. */
#define URI "OMPI_MCA_orte_hnp_uri"
#define URI_PREFIX "tutti;"

static const struct {
    const char *name, *source;
} copies[] = {
    {"OMPI_COMM_WORLD_SIZE", "WORLD_SIZE"},
    {"OMPI_COMM_WORLD_RANK", "RANK"},
    {"OMPI_COMM_WORLD_LOCAL_RANK", "LOCAL_RANK"},
};

bool jax_wants_mpi(void)
{
    const char *collectives = getenv("JAX_CPU_COLLECTIVES_IMPLEMENTATION");
    return collectives && strcmp(collectives, "mpi") == 0;
}

void jax_set_rank(const struct options *options)
{
    jax_clear_rank();
    if (!jax_wants_mpi() || options->keeps_mpi) /* a real Open MPI would be misled */
        return;
    for (size_t i = 0; i < CLI_COUNT(copies); i++)
        environment_set(copies[i].name, getenv(copies[i].source));

    const char *host = getenv("MASTER_ADDR"), *port = getenv("JAX_COORDINATOR_PORT");
    port = port && *port ? port : getenv("MASTER_PORT");
    bool is_ipv6 = options->master_host && strchr(options->master_host, ':');
    char *uri = is_ipv6 ? cli_format(URI_PREFIX "[%s]:%s", host, port) : cli_format(URI_PREFIX "%s:%s", host, port);
    environment_set(URI, uri);
    environment_set_default("JAX_COORDINATOR_ADDRESS", uri + strlen(URI_PREFIX));
    free(uri);
}

void jax_clear_rank(void)
{
    const char *uri = getenv(URI), *address = getenv("JAX_COORDINATOR_ADDRESS");
    if (!uri || strncmp(uri, URI_PREFIX, strlen(URI_PREFIX)) != 0)
        return;
    if (address && strcmp(address, uri + strlen(URI_PREFIX)) == 0)
        unsetenv("JAX_COORDINATOR_ADDRESS");
    unsetenv(URI);
    for (size_t i = 0; i < CLI_COUNT(copies); i++)
        unsetenv(copies[i].name);
}
