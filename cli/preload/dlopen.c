/* Wraps dlopen(). If the library is an MPI, or needs one, Tutti's is loaded first. The loader then takes that one
 * wherever its soname is asked for, whatever the search paths say. */
#include "preload/preload.h"

#include <dlfcn.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#define UNVERSIONED "libmpi.so" /* every ABI has this name */

typedef void *dlopen_function(const char *name, int flags);

static dlopen_function *next_dlopen(void)
{
    static dlopen_function *_Atomic next;
    if (!next)
        next = (dlopen_function *)dlsym(RTLD_NEXT, "dlopen");
    return next;
}

static void load(const char *face, const char *prefix, const char *library, int flags)
{
    if (is_loaded(library))
        return;
    char *folder = face_folder(face), *path = format("%s/%s%s", folder, prefix, library);
    if (!next_dlopen()(path, flags))
        fatal("cannot load Tutti's MPI: %s", dlerror());
    free(path);
    free(folder);
}

static void load_face(const struct face *face)
{
    load("mpi", "", "libtutti-commons.so", RTLD_LAZY | RTLD_GLOBAL);
    for (int i = 0; i < MAX_LIBRARIES && face->libraries[i]; i++)
        load(face->name, PRELOAD_PREFIX, face->libraries[i], RTLD_LAZY | RTLD_LOCAL);
}

/* ---- What a dlopen() would load ---- */

/* A list entry. The list is in the loader's own search order, which is breadth first. */
struct library {
    struct library *next;
    const struct library *needed_by;
    char *path;
    struct elf elf;
};

struct search {
    Dl_serinfo *folders; /* the caller's run path, LD_LIBRARY_PATH and the system's folders */
    bool skips_tutti;
    struct library *first, **end;
};

/* Appends the library at `path` to the search, if it is valid. Takes ownership of `path`. */
static bool try_path(struct search *search, const struct library *needed_by, char *path)
{
    struct elf elf;
    struct library *library = malloc(sizeof *library);
    bool is_valid = library && elf_open(&elf, path);
    if (is_valid && search->skips_tutti && is_tutti_library(&elf)) {
        elf_close(&elf);
        is_valid = false;
    }
    if (!is_valid) {
        free(library);
        free(path);
        return false;
    }
    *library = (struct library){NULL, needed_by, path, elf};
    *search->end = library;
    search->end = &library->next;
    return true;
}

/* The first `length` bytes of `path`, with the folder of the file `owner` in place of a leading $ORIGIN. */
static char *expand(const char *path, size_t length, const char *owner)
{
    int skipped = strncmp(path, "$ORIGIN", 7) == 0 ? 7 : strncmp(path, "${ORIGIN}", 9) == 0 ? 9 : 0;
    int origin = skipped ? (int)(file_name(owner) - owner) : 0;
    return format("%.*s%.*s", origin, owner, (int)length - skipped, path + skipped);
}

static bool try_run_path(struct search *search, const struct library *needed_by, const struct library *owner,
                         ElfW(Sxword) tag, const char *name)
{
    bool is_found = false;
    for (const char *rest = elf_first(&owner->elf, tag); rest && *rest && !is_found; rest += *rest == ':') {
        size_t length = strcspn(rest, ":");
        char *folder = expand(rest, length, owner->path);
        is_found = try_path(search, needed_by, format("%s/%s", folder, name));
        free(folder);
        rest += length;
    }
    return is_found;
}

/* Adds the library to the search if it is found. Unlike the loader, this does not read ld.so.cache: a library that is
 * found only there rarely has a run path, and `tutti run` stops any MPI that is missed. */
static void find(struct search *search, const struct library *needed_by, const char *name)
{
    for (const struct library *library = search->first; library; library = library->next)
        if (strcmp(file_name(library->path), file_name(name)) == 0)
            return;
    if (strchr(name, '/')) {
        try_path(search, needed_by, format("%s", name));
        return;
    }
    if (is_loaded(name) || (needed_by && try_run_path(search, needed_by, needed_by, DT_RUNPATH, name)))
        return;
    for (const struct library *owner = needed_by; owner; owner = owner->needed_by)
        if (try_run_path(search, needed_by, owner, DT_RPATH, name))
            return;
    for (unsigned i = 0; search->folders && i < search->folders->dls_cnt; i++)
        if (try_path(search, needed_by, format("%s/%s", search->folders->dls_serpath[i].dls_name, name)))
            return;
}

static Dl_serinfo *folders_of(struct link_map *map)
{
    Dl_serinfo size, *folders;
    if (dlinfo(map, RTLD_DI_SERINFOSIZE, &size) != 0 || !(folders = malloc(size.dls_size)))
        return NULL;
    memcpy(folders, &size, offsetof(Dl_serinfo, dls_serpath));
    dlinfo(map, RTLD_DI_SERINFO, folders);
    return folders;
}

/* Finds the library that the code at `caller` gets for that name. search->first is NULL if there is none. */
static void search_open(struct search *search, const char *name, const void *caller, bool skips_tutti)
{
    struct link_map *map;
    if (!dladdr1(caller, &(Dl_info){0}, (void **)&map, RTLD_DL_LINKMAP)) /* code that was made at run time */
        map = _r_debug.r_map;
    *search = (struct search){folders_of(map), skips_tutti, NULL, &search->first};
    char *program = *name == '$' && !*map->l_name ? realpath("/proc/self/exe", NULL) : NULL;
    char *path = expand(name, strlen(name), program ? program : map->l_name);
    find(search, NULL, path);
    free(path);
    free(program);
}

static void search_close(struct search *search)
{
    for (struct library *library = search->first, *next; library; library = next) {
        next = library->next;
        elf_close(&library->elf);
        free(library->path);
        free(library);
    }
    free(search->folders);
}

static void load_needed_faces(struct search *search)
{
    for (const struct library *library = search->first; library; library = library->next) {
        size_t cursor = 0;
        for (const char *needed; (needed = elf_next(&library->elf, DT_NEEDED, &cursor));) {
            const struct face *face = mpi_face_of(needed, NULL);
            if (face)
                load_face(face);
            else
                find(search, library, needed);
        }
    }
}

/* ---- What to load instead ---- */

/* If `name` resolves to an MPI library, returns the matching face. Otherwise, if `loads`, loads the faces of the MPIs
 * that the library depends on. */
static const struct face *inspect_library(const char *name, const void *caller, bool loads, const char **library)
{
    struct search search;
    search_open(&search, name, caller, strcmp(name, UNVERSIONED) == 0);
    const char *soname = search.first ? elf_first(&search.first->elf, DT_SONAME) : NULL;
    const struct face *face = soname ? mpi_face_of(soname, library) : NULL;
    if (!face && loads)
        load_needed_faces(&search);
    search_close(&search);
    return face;
}

/* The name to give the loader. */
__attribute__((noinline)) static const char *redirect(const char *name, int flags, const void *caller)
{
    bool loads = !(flags & RTLD_NOLOAD);
    const char *library = name;
    const struct face *face = mpi_face_of(name, &library);
    if (strcmp(name, UNVERSIONED) == 0) {
        /* Every face in LD_LIBRARY_PATH has a libmpi.so, so the loader could pick the wrong ABI. Use the ABI of the MPI
         * that is already loaded, or else of the MPI that the caller would find without Tutti. With neither, the call
         * must fail as if the file did not exist. */
        face = first_mpi(&(const char *){0});
        library = face ? face->libraries[0] : UNVERSIONED ".unknown";
    }
    if (!face)
        face = inspect_library(name, caller, loads, &library);
    if (face && loads)
        load_face(face);
    return library;
}

/* The loader searches the run path of the library that the return address is in, so this must end in a tail call. */
__attribute__((visibility("default"))) void *dlopen(const char *file, int mode)
{
    int saved_errno = errno;
    const char *name = file ? redirect(file, mode, __builtin_return_address(0)) : NULL;
    errno = saved_errno;
    return next_dlopen()(name, mode);
}
