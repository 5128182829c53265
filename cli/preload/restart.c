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

static char *prepend(const char *name, const char *entry)
{
    const char *rest = getenv(name);
    return format("%s=%s%s%s", name, entry, rest && *rest ? ":" : "", rest ? rest : "");
}

/* Tells whether this is the second start, and if so takes off what the first has added. */
static bool undo_restart(void)
{
    char **marker = environ;
    while (marker && *marker && strcmp(*marker, MARKER) != 0)
        marker++;
    if (!marker || count_of(marker) < ADDED)
        return false;
    size_t later = count_of(marker + ADDED); /* which other constructors have set */
    memmove(marker, marker + ADDED, later * sizeof *marker);
    memset(marker + later, 0, ADDED * sizeof *marker);
    return true;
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
    longer[count + 1] = prepend("LD_LIBRARY_PATH", face_folder(face->name));
    longer[count + 2] = prepend("LD_PRELOAD", libraries);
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

/* The other libraries' constructors have run by now, and after a restart run again. Coming before them is not safe: a
 * sanitizer's strcmp() crashes until its own has run. `environment` lacks the variables that they have added. */
__attribute__((constructor)) static void choose_mpi(int argc, char **argv, char **environment)
{
    (void)argc;
    bool is_restarted = undo_restart();
    const char *path;
    const struct face *face = first_mpi(&path);
    if (!face || !is_foreign(path))
        return;
    if (is_restarted)
        refuse("%s needs %s, and Tutti's could not be preloaded from %s", argv[0], path, face_folder(face->name));
    const char *preloaded = getenv("LD_PRELOAD");
    if (preloaded && strstr(preloaded, "vgpreload_core")) /* a restart would leave Valgrind behind */
        refuse("%s has its own path to %s; under Valgrind, add `--as %s` to replace that", argv[0], path, face->name);
    restart(face, environment);
}

/* The same as `tutti run` puts in ASAN_OPTIONS, for a program whose script replaces that. */
__attribute__((visibility("default"))) const char *__asan_default_options(void);
const char *__asan_default_options(void)
{
    return ASAN_MAY_FOLLOW;
}
