/* The two commands that MPI_Comm_spawn runs, and users do not. `tutti spawn` is an mpirun whose parent is a rank of
 * another job. `tutti spawned` starts one process, under any launcher: see faces/mpi/dynamic/command.c. */
#include "run.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

/* ---- tutti spawn ---- */

/* The children get no more of the spawner's descriptors than its own launcher would give them. */
static void close_inherited(void)
{
    DIR *folder = opendir("/proc/self/fd");
    if (!folder)
        cli_fail("cannot list the open files: /proc/self/fd: %m");
    for (const struct dirent *entry; (entry = readdir(folder));) {
        int fd = (int)strtol(entry->d_name, NULL, 10);
        if (fd > STDERR_FILENO && fd != dirfd(folder))
            close(fd);
    }
    closedir(folder);
}

/* A launcher may have bound the spawner to one core, which its children must not all share. They get the cores of the
 * process that started the spawner. */
static void leave_spawners_cores(pid_t spawner)
{
    cpu_set_t mask[PLAN_MASK_SETS];
    pid_t launcher = environment_has_launcher() ? launcher_parent_of(spawner) : 0;
    if (launcher && sched_getaffinity(launcher, sizeof mask, mask) == 0)
        sched_setaffinity(0, sizeof mask, mask);
}

int spawn_main(int argc, char **argv)
{
    /* With fault tolerance, the children are meant to outlive any one rank. */
    bool tolerates_faults = argc > 2 && strcmp(argv[2], "ulfm") == 0;
    if (!tolerates_faults)
        prctl(PR_SET_PDEATHSIG, SIGKILL);
    signal(SIGPIPE, SIG_DFL); /* Python ignores it, and that would pass to every child */
    close_inherited();
    leave_spawners_cores(getppid());
    unsetenv("MPIEXEC_TIMEOUT"); /* these were meant for the parents' launcher */
    unsetenv("HYDRA_HOST_FILE");

    static struct cli_words words;
    for (const char *const *word = (const char *[]){argv[0], "--oversubscribe", "--bind-to=none", "-rmk=user", NULL};
         *word; word++)
        cli_words_add(&words, *word);
    for (int i = 1; i < argc; i++)
        cli_words_add(&words, argv[i]);
    return mpirun_main(words.count, words.items);
}

/* ---- tutti spawned ---- */

/* In place. */
static char *decode(char *word)
{
    if (*word != '+')
        cli_usage_error("this command is for MPI_Comm_spawn alone");
    char *end = word;
    for (const char *next = word + 1; *next; next++) {
        bool is_escape = *next == '%' && next[1] && next[2];
        *end++ = (char)(is_escape ? strtol((char[]){next[1], next[2], '\0'}, NULL, 16) : *next);
        next += is_escape ? 2 : 0;
    }
    *end = '\0';
    return word;
}

int spawned_main(int argc, char **argv)
{
    enum { APPNUM = 1, FOLDER, VARIABLES, PROGRAM };
    if (argc <= PROGRAM)
        cli_usage_error("this command is for MPI_Comm_spawn alone");
    for (int i = 1; i < argc; i++)
        decode(argv[i]);
    if (chdir(argv[FOLDER]) != 0)
        cli_fail("cannot enter the folder '%s': %m", argv[FOLDER]);
    environment_set("PWD", argv[FOLDER]);
    environment_set("TUTTI_APPNUM", argv[APPNUM]);
    for (char *rest, *line = strtok_r(argv[VARIABLES], "\r\n", &rest); line; line = strtok_r(NULL, "\r\n", &rest))
        if (*line == '=' || !strchr(line, '=') || putenv(line) != 0)
            cli_fail("the info key env has the line '%s', which is not NAME=VALUE", line);

    /* Launchers clear the second name, so that a job which a child starts does not count as spawned. */
    const char *port = getenv("TUTTI_SPAWN_PORT");
    if (port)
        environment_set("TUTTI_PARENT_PORT", port);
    unsetenv("TUTTI_SPAWN_PORT");

    const char *preloaded = getenv("LD_PRELOAD");
    if (!preloaded || !strstr(preloaded, "libtutti-preload.so"))
        faces_set(&(struct options){.faces = "mpi"}, false);
    execvp(argv[PROGRAM], argv + PROGRAM);
    return job_explain_exec_error(argv[PROGRAM], errno);
}
