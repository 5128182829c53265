/* Lets jax.distributed.initialize() find the job with no arguments.
 *
 * JAX takes its rank from no variable of its own, only from those of the launchers that it knows. Open MPI's are the
 * first that it tries. Other programs change their ways when they see those, so they are set only in a job that asks
 * for JAX's MPI collectives. */
#include "run.h"

#include <stdlib.h>
#include <string.h>

static bool is_wanted(const struct options *options)
{
    const char *collectives = getenv("JAX_CPU_COLLECTIVES_IMPLEMENTATION");
    return collectives && strcmp(collectives, "mpi") == 0 && !options->keeps_mpi; /* a real Open MPI would be misled */
}

void jax_set_rank(const struct options *options)
{
    if (!is_wanted(options))
        return;
    environment_set("OMPI_MCA_orte_hnp_uri", "tutti"); /* given a coordinator, JAX only asks whether this is set */
    environment_set("OMPI_COMM_WORLD_SIZE", getenv("WORLD_SIZE"));
    environment_set("OMPI_COMM_WORLD_RANK", getenv("RANK"));
    environment_set("OMPI_COMM_WORLD_LOCAL_RANK", getenv("LOCAL_RANK"));

    const char *host = getenv("MASTER_ADDR"), *port = getenv("MASTER_PORT");
    bool is_ipv6 = options->master_host && strchr(options->master_host, ':');
    char *address = is_ipv6 ? cli_format("[%s]:%s", host, port) : cli_format("%s:%s", host, port);
    environment_set_default("JAX_COORDINATOR_ADDRESS", address);
    free(address);
}
