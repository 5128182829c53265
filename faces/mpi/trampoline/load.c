/* Loads the standard ABI's library at the first call, and not as a dependency, for two reasons:
 *
 * - Every program that imports JAX loads this library. If it has no use for it, it must not get an MPI whose ABI a
 *   later dlopen("libmpi.so") would then be given.
 * - MPItrampoline loads with RTLD_DEEPBIND, which holds for dependencies too. Under a preloaded allocator, Tutti would
 *   give libc's free() what strdup() had from that allocator. */
#include "trampoline/trampoline.h"

#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tutti.h>
#include <unistd.h>

/* MPItrampoline 5.5's interface. Earlier ones of the same major version accept it. */
const int mpiabi_version_major = 2, mpiabi_version_minor = 10, mpiabi_version_patch = 0;
const int mpiwrapper_version_major = TUTTI_VERSION_MAJOR, mpiwrapper_version_minor = TUTTI_VERSION_MINOR,
          mpiwrapper_version_patch = TUTTI_VERSION_PATCH;

/* An MPItrampoline without Fortran calls this all the same. One with Fortran needs names that this library lacks. */
void mpiwrapper_export_fortran_constants_(void)
{
}

static char library[PATH_MAX + sizeof STANDARD_LIBRARY];

/* By its whole path, since LD_LIBRARY_PATH may have another MPI. It is found now, before the program can leave the
 * folder from which a relative MPITRAMPOLINE_LIB starts. */
__attribute__((constructor)) static void find_library(void)
{
    Dl_info own;
    char *slash = dladdr(library, &own) && realpath(own.dli_fname, library) ? strrchr(library, '/') : NULL;
    memcpy(slash ? slash + 1 : library, STANDARD_LIBRARY, sizeof STANDARD_LIBRARY);
}

void *standard_function(void *_Atomic *cache, const char *name)
{
    void *function = *cache;
    if (function)
        return function;
    void *handle = dlopen(library, RTLD_LAZY | RTLD_LOCAL);
    if (!handle || !(function = dlsym(handle, name))) {
        dprintf(STDERR_FILENO, "tutti: %s: cannot load Tutti's MPI: %s\n", name, dlerror());
        _exit(127); /* as the loader does */
    }
    *cache = function;
    return function;
}
