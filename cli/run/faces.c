/* Puts Tutti's faces in the place of other libraries, for the ranks, and stops an MPI that cannot be replaced. */
#include "preload/faces.h"
#include "run.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    TRAP_FD = 100
}; /* the least number: if a child closes so high a descriptor, it is unlikely to reuse the number */

static int trap = -1;

static char *folder_of(const char *face)
{
    char *own = environment_own_path();
    const char *bin = memrchr(own, '/', (size_t)(strrchr(own, '/') - own));
    char *folder = cli_format("%.*s/lib/tutti/%s", bin ? (int)(bin - own) : 0, own, face);
    if (strpbrk(folder, ":;")) /* ld.so splits its lists at these, and has no escape */
        cli_fail("the loader cannot take a path with ':' or ';' (%s)", folder);
    free(own);
    return folder;
}

static void prepend_library_path(const char *face)
{
    char *folder = folder_of(face);
    environment_prepend("LD_LIBRARY_PATH", folder);
    free(folder);
}

/* A program's DT_RPATH beats LD_LIBRARY_PATH, but not LD_PRELOAD. LD_PRELOAD cannot hold a path with a space, so for
 * such a path it gets `name`, which LD_LIBRARY_PATH resolves. */
static void preload(const char *face, const char *file, const char *name)
{
    char *folder = folder_of(face), *path = cli_format("%s/%s", folder, file);
    if (access(path, R_OK) != 0)
        cli_fail("this installation does not have that face (%s: %m)", path);
    environment_prepend("LD_PRELOAD", strchr(path, ' ') ? name : path);
    free(path);
    free(folder);
}

static void allow_asan_after_preload(void)
{
    const char *options = getenv("ASAN_OPTIONS");
    if (!options || !strstr(options, ASAN_ANY_LINK_ORDER))
        environment_prepend("ASAN_OPTIONS", ASAN_ANY_LINK_ORDER);
}

/* MPItrampoline loads no MPI by its soname, only the library that this variable names. One that was built with Fortran
 * would refuse Tutti's, so only JAX's is given it. */
static void offer_to_trampoline(void)
{
    if (!variables_are_for_jax())
        return;
    char *folder = folder_of("mpi"), *path = cli_format("%s/libtutti_trampoline.so.2", folder);
    environment_set_default("MPITRAMPOLINE_LIB", path);
    free(path);
    free(folder);
}

static void replace_any_mpi(void)
{
    each_face(face)
        if (face->is_mpi)
            prepend_library_path(face->name);
    preload("mpi", "libtutti-preload.so", "libtutti-preload.so");
    offer_to_trampoline();
}

static void replace(const char *name)
{
    each_face(face) {
        if (strcasecmp(name, face->name) != 0)
            continue;
        prepend_library_path(face->name);
        for (int i = 0; i < MAX_LIBRARIES && face->libraries[i]; i++) {
            char *unique = cli_format(PRELOAD_PREFIX "%s", face->libraries[i]);
            preload(face->name, i ? unique : face->libraries[i],
                    unique); /* a companion's soname is only in its prefixed file */
            free(unique);
        }
        return;
    }
    cli_usage_error("--as must be nccl, mccl, mpi, mpich, openmpi or gloo, not '%s'", name);
}

/* An MPI that Tutti has not replaced would find no launcher, and silently run each rank as a job of its own. Make it
 * fail instead: MPICH and its derivatives get a file as PMI_FD, which never answers, and Open MPI gets a PML that does
 * not exist and that file for its errors. Either way the file grows, which faces_other_mpi_started() sees. With
 * `keeps_pmi`, a real launcher's PMI_FD stays. */
static void set_trap(bool keeps_pmi)
{
    int fd = memfd_create("no-launcher", MFD_CLOEXEC);
    if (fd < 0 || fcntl(fd, F_SETFL, O_APPEND) != 0)
        cli_fail("cannot open a file: %m");
    if ((trap = fcntl(fd, F_DUPFD, TRAP_FD)) < 0 && (trap = dup(fd)) < 0) /* the limit on descriptors may be lower */
        cli_fail("cannot open a file: %m");
    close(fd);
    if (!keeps_pmi)
        environment_set_number("PMI_FD", trap);
    environment_set("OMPI_MCA_pml", "tutti-cannot-replace-this-library");
}

bool faces_other_mpi_started(void)
{
    struct stat status;
    return trap >= 0 && fstat(trap, &status) == 0 && status.st_size > 0;
}

void faces_set(const struct options *options, bool is_launcher)
{
    bool replaces_mpi = is_launcher && !options->keeps_mpi, preloads = false;
    char *list = cli_format("%s", options->faces ? options->faces : "");
    for (char *rest = options->faces ? list : NULL; rest;) {
        const char *name = strsep(&rest, ",");
        if (strcasecmp(name, "mpi") == 0) {
            replaces_mpi = true;
        } else if (strcasecmp(name, "gloo") == 0) { /* Gloo is inside torch, so the Python package replaces it */
            environment_set("TUTTI_AS", "gloo");
        } else {
            replace(name);
            preloads = true;
        }
    }
    free(list);
    if (replaces_mpi)
        replace_any_mpi();
    if (replaces_mpi || preloads)
        allow_asan_after_preload();
    if (replaces_mpi && (!is_launcher || options_total_ranks(options) * options->nodes > 1))
        set_trap(!is_launcher && getenv("PMI_FD"));
    if (trap >= 0 && is_launcher)
        environment_set_number("OPAL_OUTPUT_STDERR_FD", trap);
}
