/* Turns a command of MPI_Comm_spawn and its info keys into what a launcher starts:
 *
 *     tutti spawned +APPNUM +FOLDER +VARIABLES +PROGRAM +ARGUMENT...
 *
 * Each launcher gives its own meanings to some arguments, such as ":", and PMI cannot carry all bytes. So each word has
 * a '+' in front and is percent-encoded, and cli/run/spawn.c undoes that on the process's own host. */
#include "dynamic/dynamic.h"

#include <ctype.h>
#include <dlfcn.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

enum { FIRST_ARGUMENT = 6 };

static char *encode(const char *text)
{
    char *word = allocate(3 * strlen(text) + 2, 1), *end = stpcpy(word, "+");
    for (const unsigned char *byte = (const void *)text; *byte; byte++)
        end += sprintf(end, (isascii(*byte) && isalnum(*byte)) || strchr("/._-", *byte) ? "%c" : "%%%02x", *byte);
    return word;
}

/* ---- Paths ---- */

static bool resolve(char path[PATH_MAX], const char *folder, const char *name)
{
    bool is_absolute = *name == '/';
    return snprintf(path, PATH_MAX, "%s%s%s", is_absolute ? "" : folder, is_absolute ? "" : "/", name) < PATH_MAX;
}

static bool is_program(char path[PATH_MAX], const char *folder, const char *name)
{
    struct stat facts;
    return resolve(path, folder, name) && stat(path, &facts) == 0 && S_ISREG(facts.st_mode) && access(path, X_OK) == 0;
}

/* `list` has folders with colons between them, and may be NULL. */
static bool search(char path[PATH_MAX], const char *list, const char *here, const char *name)
{
    char *copy = text_duplicate(list ? list : ""), folder[PATH_MAX];
    bool is_found = false;
    for (char *rest, *item = strtok_r(copy, ":", &rest); item && !is_found; item = strtok_r(NULL, ":", &rest))
        is_found = resolve(folder, here, item) && is_program(path, folder, name);
    free(copy);
    return is_found;
}

static bool find_program(char path[PATH_MAX], const char *name, const struct info *info, const char *folder,
                         const char *here)
{
    return search(path, info_value(info, "path"), here, name) ||
           (!strchr(name, '/') && search(path, getenv("PATH"), here, name)) || is_program(path, folder, name) ||
           is_program(path, here, name);
}

static char library[PATH_MAX];

/* The loader's name for this library may be relative to a folder that the program will leave. */
__attribute__((constructor)) static void find_library(void)
{
    Dl_info self;
    if (!dladdr(library, &self) || !realpath(self.dli_fname, library))
        *library = '\0';
}

static int find_tutti(char path[PATH_MAX])
{
    char relative[PATH_MAX + sizeof "/../../../bin/tutti"];
    const char *slash = strrchr(library, '/');
    snprintf(relative, sizeof relative, "%.*s/../../../bin/tutti", slash ? (int)(slash - library) : 0, library);
    return realpath(relative, path) ? MPI_SUCCESS : fail(MPI_ERR_SPAWN, "cannot find %s: %m", relative);
}

/* ---- Info keys ---- */

/* The most processes up to `maxprocs` that a list like "1,2:10:2" allows; 0 if none, and -1 if it is no such list. */
static int most_allowed(const char *soft, int maxprocs)
{
    long most = 0;
    for (char *rest = (char *)soft, separator = ','; separator == ',';) {
        long triplet[3] = {0, 0, 1};
        int count = 0;
        do {
            const char *start = rest;
            triplet[count] = strtol(start, &rest, 10);
            if (rest == start || triplet[count] > INT_MAX || triplet[count] < -INT_MAX)
                return -1;
            rest += strspn(rest, " \t\r\n");
        } while ((separator = *rest++) == ':' && ++count < 3);
        long first = triplet[0], last = count ? triplet[1] : first, step = labs(triplet[2]);
        if (!step || (separator && separator != ','))
            return -1;
        long top = MIN(MAX(first, last), maxprocs), allowed = top - ((top - first) % step + step) % step;
        if (allowed >= MIN(first, last))
            most = MAX(most, allowed);
    }
    return (int)most;
}

static int count_processes(int *count, int maxprocs, const struct info *info)
{
    const char *soft = info_value(info, "soft");
    if (maxprocs < 0)
        return fail_negative(MPI_ERR_ARG, "maxprocs", maxprocs);
    if ((*count = soft ? most_allowed(soft, maxprocs) : maxprocs) < 0)
        return fail(MPI_ERR_INFO_VALUE, "the info key soft is '%.*s', but must be a list like 1,2:10:2",
                    UP_TO(200, soft));
    return MPI_SUCCESS;
}

int command_prepare(tutti_program *program, int appnum, const char *command, char **argv, int maxprocs,
                    const struct info *info)
{
    char here[PATH_MAX], folder[PATH_MAX], path[PATH_MAX], tutti[PATH_MAX], number[16];
    const char *wdir = info_value(info, "wdir"), *variables = info_value(info, "env");
    *program = (tutti_program){.hosts = info_value(info, "host"), .hostfile = info_value(info, "hostfile")};
    program->hosts = program->hosts ? program->hosts : info_value(info, "hosts");
    bool may_be_remote = program->hosts || program->hostfile;
    if (!command)
        return fail_null("command");
    TRY(count_processes(&program->count, maxprocs, info));
    TRY(find_tutti(tutti));
    if (!getcwd(here, sizeof here))
        return fail(MPI_ERR_SPAWN, "cannot find the working folder: %m");
    if (!resolve(folder, here, wdir ? wdir : here) || (!may_be_remote && access(folder, X_OK) != 0))
        return fail(MPI_ERR_SPAWN, "cannot enter the folder '%.*s': %m", UP_TO(300, folder));
    bool is_found = find_program(path, command, info, folder, here);
    if (!is_found && !may_be_remote)
        return fail(MPI_ERR_SPAWN, "cannot run '%.*s': there is no executable file of that name%s", UP_TO(300, command),
                    strchr(command, '/') ? "" : " in PATH or in the working folder");

    size_t count = 0;
    while (argv && argv[count])
        count++;
    snprintf(number, sizeof number, "%d", appnum);
    char *head[FIRST_ARGUMENT] = {
        text_duplicate(tutti), text_duplicate("spawned"),          encode(number),
        encode(folder),        encode(variables ? variables : ""), encode(is_found ? path : command)};
    program->argv = memcpy(allocate(FIRST_ARGUMENT + count + 1, sizeof(char *)), head, sizeof head);
    for (size_t i = 0; i < count; i++)
        program->argv[FIRST_ARGUMENT + i] = encode(argv[i]);
    return MPI_SUCCESS;
}

const char *command_name(const tutti_program *program)
{
    return program->argv[FIRST_ARGUMENT - 1] + strlen("+");
}

void command_free(tutti_program *program)
{
    for (char **word = program->argv; word && *word; word++)
        free(*word);
    free(program->argv);
}
