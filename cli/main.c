/* The `tutti` command: finds the subcommand, by its first argument or by the name that it was called by. */
#include "cli.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <tutti.h>

static int help_main(int argc, char **argv);

static const struct command {
    const char *name;
    int (*main)(int argc, char **argv);
    const char *summary;
} commands[] = {
    {"run", run_main, "start the ranks of a job"},
    {"mpirun", mpirun_main, "the same, with the flags of Open MPI's launcher or Hydra"},
    {"perf", perf_main, "measure a collective, and check its results"},
    {"info", info_main, "show the version, components, topology and settings"},
    {"status", status_main, "ask running jobs what each rank is doing, and who is at fault"},
    {"top", top_main, "show their calls and bytes a second"},
    {"doctor", doctor_main, "check hosts, settings and the network before a job"},
    {"help", help_main, "show this list, or a command's options"},
};

static void print_commands(FILE *stream)
{
    fputs("Usage: tutti COMMAND [ARGUMENT...]\n       tutti --version\n\nCommands:\n", stream);
    for (size_t i = 0; i < CLI_COUNT(commands); i++)
        fprintf(stream, "  %-8s%s\n", commands[i].name, commands[i].summary);
}

static int dispatch(const char *name, int argc, char **argv)
{
    for (size_t i = 0; i < CLI_COUNT(commands); i++) {
        if (strcmp(name, commands[i].name) == 0) {
            cli_set_error_prefix("tutti", name);
            return commands[i].main(argc, argv);
        }
    }
    cli_set_error_prefix("tutti", NULL);
    CLI_UNKNOWN("command", name, commands);
}

static int help_main(int argc, char **argv)
{
    if (argc > 1 && argv[1][0] != '-')
        return dispatch(argv[1], 2, (char *[]){argv[1], "--help", NULL});
    print_commands(stdout);
    return 0;
}

int main(int argc, char **argv)
{
    if (strcmp(program_invocation_short_name, "mpirun") == 0 || strcmp(program_invocation_short_name, "mpiexec") == 0) {
        cli_set_error_prefix(program_invocation_short_name, NULL);
        return mpirun_main(argc, argv);
    }
    const char *suffix = strrchr(program_invocation_short_name, '_');
    if (suffix && strcmp(suffix, "_perf") == 0) {
        cli_set_error_prefix(program_invocation_short_name, NULL);
        return perf_main(argc, argv);
    }
    if (argc < 2) {
        print_commands(stderr);
        return CLI_USAGE;
    }
    if (strcmp(argv[1], "--help") == 0 || strcmp(argv[1], "-h") == 0)
        return help_main(argc - 1, argv + 1);
    if (strcmp(argv[1], "--version") == 0) {
        printf("tutti %d.%d.%d\n", TUTTI_VERSION_MAJOR, TUTTI_VERSION_MINOR, TUTTI_VERSION_PATCH);
        return 0;
    }
    if (strcmp(argv[1], "spawn") == 0 || strcmp(argv[1], "spawned") == 0) { /* not for users, so not in the list */
        cli_set_error_prefix("tutti", "spawn");
        return (strcmp(argv[1], "spawn") == 0 ? spawn_main : spawned_main)(argc - 1, argv + 1);
    }
    return dispatch(argv[1], argc - 1, argv + 1);
}
