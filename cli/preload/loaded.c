/* Which libraries the process has, and where Tutti's are. */
#include "preload/preload.h"

#include <dlfcn.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

void fatal(const char *format, ...)
{
    char cause[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    dprintf(STDERR_FILENO, "tutti: %s\n", cause);
    _exit(127); /* as the loader does */
}

char *format(const char *format, ...)
{
    char *text;
    va_list arguments;
    va_start(arguments, format);
    if (vasprintf(&text, format, arguments) < 0)
        fatal("out of memory");
    va_end(arguments);
    return text;
}

const struct face *mpi_face_of(const char *soname, const char **library)
{
    each_face(face) {
        for (int i = 0; face->is_mpi && i < MAX_LIBRARIES && face->libraries[i]; i++) {
            if (strcmp(soname, face->libraries[i]) != 0)
                continue;
            if (library)
                *library = face->libraries[i];
            return face;
        }
    }
    return NULL;
}

const char *file_name(const char *path)
{
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

/* A library that was loaded as a dependency has its soname as its file name, apart from PRELOAD_PREFIX. */
static const char *soname_of(const struct dl_phdr_info *library)
{
    const char *name = file_name(library->dlpi_name);
    return strncmp(name, PRELOAD_PREFIX, strlen(PRELOAD_PREFIX)) == 0 ? name + strlen(PRELOAD_PREFIX) : name;
}

static int has_soname(struct dl_phdr_info *library, size_t size, void *soname)
{
    (void)size;
    return strcmp(soname_of(library), soname) == 0;
}

bool is_loaded(const char *soname)
{
    return dl_iterate_phdr(has_soname, (void *)soname);
}

/* Whether the library needs libtutti, and so is a face of some installation of Tutti. */
bool is_tutti_library(const struct elf *elf)
{
    size_t cursor = 0;
    for (const char *needed; (needed = elf_next(elf, DT_NEEDED, &cursor));)
        if (strncmp(needed, "libtutti.so", strlen("libtutti.so")) == 0)
            return true;
    return false;
}

struct found {
    const struct face *face;
    const char *path;
};

static int match_mpi(struct dl_phdr_info *library, size_t size, void *result)
{
    (void)size;
    struct found *found = result;
    *found = (struct found){mpi_face_of(soname_of(library), NULL), library->dlpi_name};
    return found->face != NULL;
}

const struct face *first_mpi(const char **path)
{
    struct found found = {0};
    dl_iterate_phdr(match_mpi, &found);
    *path = found.path;
    return found.face;
}

/* This library is in lib/tutti/mpi, and the other faces' folders are beside that. */
char *face_folder(const char *face)
{
    Dl_info own;
    dladdr(faces, &own);
    const char *slash = memrchr(own.dli_fname, '/', (size_t)(file_name(own.dli_fname) - 1 - own.dli_fname));
    return format("%.*s/%s", slash ? (int)(slash - own.dli_fname) : 0, own.dli_fname, face);
}
