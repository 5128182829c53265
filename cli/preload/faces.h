/* The libraries that Tutti can take the place of. `tutti run` and the library that it preloads share this table. */
#ifndef TUTTI_PRELOAD_FACES_H
#define TUTTI_PRELOAD_FACES_H

#include <stdbool.h>
#include <stddef.h>

/* LD_PRELOAD is split at spaces, and has no escape. So each library also exists in its folder under this prefix. That
 * name is unique to Tutti, so it can be preloaded without a path, through LD_LIBRARY_PATH. */
#define PRELOAD_PREFIX "tutti-"

/* AddressSanitizer refuses to come after any other library, in case that one replaces malloc(). Ours do not. */
#define ASAN_ANY_LINK_ORDER "verify_asan_link_order=0"

enum { MAX_LIBRARIES = 2 };

static const struct face {
    const char *name;                     /* of its folder in lib/tutti */
    const char *libraries[MAX_LIBRARIES]; /* by their sonames: the main one, and a companion or NULL */
    bool is_mpi;
} faces[] = {
    {"nccl", {"libnccl.so.2"}, false},
    {"mccl", {"libmccl.so.2"}, false},
    {"mpi", {"libmpi_abi.so.1"}, true},
    {"mpich", {"libmpi.so.12", "libmpich.so.12"}, true},
    {"openmpi", {"libmpi.so.40", "libmpi_mpifh.so.40"}, true},
};

#define each_face(face) for (const struct face *(face) = faces; (face) < faces + sizeof faces / sizeof *faces; (face)++)

#endif
