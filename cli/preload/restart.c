/* If the loader has found another MPI for the program, starts the program again with Tutti's preloaded. */
#include "preload/preload.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/stat.h>
#include <unistd.h>

/* A restart puts this at the end of the environment, and after it two more lists for the loader, which obeys the last
 * of each name. They are taken off again, so that the program and its children have the environment that they had. */
#define MARKER "TUTTI_RESTARTED=1"
enum { ADDED = 3 };

static size_t count_of(char **words)
{
    size_t count = 0;
    while (words[count])
        count++;
    return count;
}

static const char *value_of(char **environment, const char *name)
{
    const char *value = "";
    for (size_t length = strlen(name); *environment; environment++)
        if (strncmp(*environment, name, length) == 0 && (*environment)[length] == '=')
            value = *environment + length + 1;
    return value;
}

static char *prepend(char **environment, const char *name, const char *entry)
{
    const char *rest = value_of(environment, name);
    return format("%s=%s%s%s", name, entry, *rest ? ":" : "", rest);
}

/* As the kernel got them. main()'s lack the first few if the program was started as `ld.so PROGRAM`. */
static char **original_arguments(void)
{
    FILE *file = fopen("/proc/self/cmdline", "re");
    char **words = NULL;
    for (size_t count = 0; file && (words = reallocarray(words, count + 1, sizeof *words)); count++) {
        words[count] = NULL;
        if (getdelim(&words[count], &(size_t){0}, '\0', file) < 0) {
            words[count] = NULL;
            return words;
        }
    }
    refuse("cannot read /proc/self/cmdline to start the program on Tutti's MPI: %m");
}

/* The path that was executed, which names the process, unless it was a script's. */
static const char *own_executable(void)
{
    const char *path = (const char *)getauxval(AT_EXECFN);
    struct stat given, running;
    if (stat(path, &given) == 0 && stat("/proc/self/exe", &running) == 0 && given.st_dev == running.st_dev &&
        given.st_ino == running.st_ino)
        return path;
    return (path = realpath("/proc/self/exe", NULL)) ? path : "/proc/self/exe";
}

static _Noreturn void restart(const struct face *face, char **environment)
{
    size_t count = count_of(environment);
    char **longer = calloc(count + ADDED + 1, sizeof *longer);
    if (!longer)
        refuse("out of memory");
    const char *companion = face->libraries[1];
    char *libraries = format(PRELOAD_PREFIX "%s%s%s", face->libraries[0], companion ? ":" PRELOAD_PREFIX : "",
                             companion ? companion : "");
    memcpy(longer, environment, count * sizeof *longer);
    longer[count] = MARKER;
    longer[count + 1] = prepend(environment, "LD_LIBRARY_PATH", face_folder(face->name));
    longer[count + 2] = prepend(environment, "LD_PRELOAD", libraries);
    execve(own_executable(), original_arguments(), longer);
    refuse("cannot start the program again, on Tutti's MPI: %m");
}

static bool is_foreign(const char *path)
{
    struct elf elf;
    if (!elf_open(&elf, path))
        return true;
    bool is_ours = is_tuttis(&elf);
    elf_close(&elf);
    return !is_ours;
}

/* It is linked with -z initfirst, so that no other library's constructor has its effects twice. So the C library has
 * not set `environ` yet either. */
__attribute__((constructor)) static void choose_mpi(int argc, char **argv, char **environment)
{
    (void)argc;
    size_t count = count_of(environment);
    bool is_restarted = count >= ADDED && strcmp(environment[count - ADDED], MARKER) == 0;
    if (is_restarted)
        memset(&environment[count - ADDED], 0, ADDED * sizeof *environment);

    const char *path;
    const struct face *face = first_mpi(&path);
    if (!face || !is_foreign(path))
        return;
    if (is_restarted)
        refuse("%s needs %s, and Tutti's could not be preloaded from %s", argv[0], path, face_folder(face->name));
    if (strstr(value_of(environment, "LD_PRELOAD"), "vgpreload_core")) /* a restart would leave Valgrind behind */
        refuse("%s has its own path to %s; under Valgrind, add `--as %s` to replace that", argv[0], path, face->name);
    restart(face, environment);
}
