/* If the loader has found another MPI for the program, starts the program again with Tutti's preloaded. */
#include "preload/preload.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/stat.h>
#include <unistd.h>

/* A restart appends MARKER, LD_LIBRARY_PATH and LD_PRELOAD to the environment; the loader obeys the last entry of each
 * name. undo_restart() removes all three, so the program and its children see the original environment. */
#define MARKER "TUTTI_RESTARTED=1"
enum { ADDED = 3 };

static size_t count_of(char **words)
{
    size_t count = 0;
    while (words[count])
        count++;
    return count;
}

static char *prepend(const char *name, const char *entry)
{
    const char *rest = getenv(name);
    return format("%s=%s%s%s", name, entry, rest && *rest ? ":" : "", rest ? rest : "");
}

/* Returns whether this process has been restarted, and if so removes the variables that restart() added. */
static bool undo_restart(void)
{
    char **marker = environ;
    while (marker && *marker && strcmp(*marker, MARKER) != 0)
        marker++;
    if (!marker || count_of(marker) < ADDED)
        return false;
    size_t later = count_of(marker + ADDED); /* variables that other constructors have added */
    memmove(marker, marker + ADDED, later * sizeof *marker);
    memset(marker + later, 0, ADDED * sizeof *marker);
    return true;
}

/* The arguments of execve(). If the program was started as `ld.so PROGRAM`, main()'s arguments lack the first few. */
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
    fatal("cannot read /proc/self/cmdline to start the program on Tutti's MPI: %m");
}

/* The path that was given to execve(), which keeps the process's name. For a script, its interpreter's path. */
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
        fatal("out of memory");
    const char *companion = face->libraries[1];
    char *libraries = format(PRELOAD_PREFIX "%s%s%s", face->libraries[0], companion ? ":" PRELOAD_PREFIX : "",
                             companion ? companion : "");
    memcpy(longer, environment, count * sizeof *longer);
    longer[count] = MARKER;
    longer[count + 1] = prepend("LD_LIBRARY_PATH", face_folder(face->name));
    longer[count + 2] = prepend("LD_PRELOAD", libraries);
    execve(own_executable(), original_arguments(), longer);
    fatal("cannot start the program again, on Tutti's MPI: %m");
}

static bool is_foreign(const char *path)
{
    struct elf elf;
    if (!elf_open(&elf, path))
        return true;
    bool is_ours = is_tutti_library(&elf);
    elf_close(&elf);
    return !is_ours;
}

/* The other libraries' constructors have run by now, and run again after a restart. Running before them is not safe: a
 * sanitizer's strcmp() crashes until the sanitizer's constructor has run. `environment` lacks the variables that those
 * constructors have added. */
__attribute__((constructor)) static void choose_mpi(int argc, char **argv, char **environment)
{
    (void)argc;
    bool is_restarted = undo_restart();
    const char *path;
    const struct face *face = first_mpi(&path);
    if (!face || !is_foreign(path))
        return;
    if (is_restarted)
        fatal("%s needs %s, and Tutti's could not be preloaded from %s", argv[0], path, face_folder(face->name));
    const char *preloaded = getenv("LD_PRELOAD");
    if (preloaded && strstr(preloaded, "vgpreload_core")) /* a restart would leave Valgrind behind */
        fatal("%s has its own path to %s; under Valgrind, add `--as %s` to replace that", argv[0], path, face->name);
    restart(face, environment);
}

/* The same as `tutti run` puts in ASAN_OPTIONS, for a program whose script replaces that. */
__attribute__((visibility("default"))) const char *__asan_default_options(void);
const char *__asan_default_options(void)
{
    return ASAN_ANY_LINK_ORDER;
}
