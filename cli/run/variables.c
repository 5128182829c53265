/* Tells a rank its place under the names that Open MPI's launcher and Hydra use. Job scripts read those, and JAX takes
 * its rank from nothing else. Some programs change their ways when they see them, so `tutti run` sets them only for
 * JAX. A real MPI would be misled, so --keep-mpi sets none. */
#include "run.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* In the order of struct seat. */
static const char *const names[][4] = {
    [HYDRA] = {"PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"},
    [OPEN_MPI] = {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK",
                  "OMPI_COMM_WORLD_LOCAL_SIZE"},
};

static int read_number(const char *name, int least, int most)
{
    const char *text = getenv(name);
    return (int)cli_parse_integer(name, text ? text : "", least, most);
}

struct seat variables_read(enum dialect dialect)
{
    int size = read_number(names[dialect][1], 1, INT_MAX), local_size = read_number(names[dialect][3], 1, size);
    return (struct seat){read_number(names[dialect][0], 0, size - 1), size,
                         read_number(names[dialect][2], 0, local_size - 1), local_size};
}

static void add_number(const char *name, int number)
{
    char text[16];
    snprintf(text, sizeof text, "%d", number);
    environment_add(name, text);
}

static void add_family(enum dialect dialect, struct seat seat)
{
    const int values[] = {seat.rank, seat.size, seat.local_rank, seat.local_size};
    for (size_t i = 0; i < CLI_COUNT(values); i++)
        add_number(names[dialect][i], values[i]);
    if (dialect == OPEN_MPI)
        add_number("OMPI_COMM_WORLD_NODE_RANK", seat.local_rank);
}

bool variables_are_for_jax(void)
{
    const char *collectives = getenv("JAX_CPU_COLLECTIVES_IMPLEMENTATION");
    return collectives && strcmp(collectives, "mpi") == 0;
}

/* Lets jax.distributed.initialize() find the job with no arguments. Given a coordinator, JAX only asks whether Open
 * MPI's URI is set. */
static void add_jax_coordinator(const struct options *options)
{
    const char *host = getenv("MASTER_ADDR"), *port = getenv("JAX_COORDINATOR_PORT");
    const char *given = getenv("JAX_COORDINATOR_ADDRESS");
    port = port && *port ? port : getenv("MASTER_PORT");
    bool is_ipv6 = options->master_host && strchr(options->master_host, ':');
    char *address = is_ipv6 ? cli_format("[%s]:%s", host, port) : cli_format("%s:%s", host, port);
    environment_add("OMPI_MCA_orte_hnp_uri", "tutti");
    if (!given || !*given)
        environment_add("JAX_COORDINATOR_ADDRESS", address);
    free(address);
}

/* Gives the rank its part of the devices that the job was given, or else of all. A part past the end is empty. */
static void choose_gpus(int count, int local_rank)
{
    static const char *given;
    static bool is_read;
    if (!is_read)
        given = getenv("CUDA_VISIBLE_DEVICES"); /* setenv() frees no value */
    is_read = true;
    char *list = NULL;
    size_t size;
    FILE *stream = open_memstream(&list, &size);
    if (!stream)
        cli_fail("out of memory");
    const char *at = given;
    for (int i = 0, first = local_rank * count; i < first + count && (!given || *at); i++) {
        int length = given ? (int)strcspn(at, ",") : 0;
        if (i >= first && given)
            fprintf(stream, "%s%.*s", i > first ? "," : "", length, at);
        else if (i >= first)
            fprintf(stream, "%s%d", i > first ? "," : "", i);
        if (given)
            at += length + (at[length] == ',');
    }
    fclose(stream);
    environment_set("CUDA_VISIBLE_DEVICES", list);
    free(list);
}

void variables_set(const struct options *options, struct seat seat, bool is_launcher)
{
    environment_clear_added(); /* the previous rank's */
    bool is_for_jax = is_launcher && !options->keeps_mpi && variables_are_for_jax();
    bool is_mpirun = options->is_mpirun && !options->keeps_mpi;
    if (is_mpirun)
        add_family(HYDRA, seat);
    if (is_mpirun || is_for_jax)
        add_family(OPEN_MPI, seat);
    if (is_for_jax)
        add_jax_coordinator(options);
    if (options->gpus_per_rank)
        choose_gpus(options->gpus_per_rank, seat.local_rank);
    if (is_launcher)
        environment_record_launcher();
}
