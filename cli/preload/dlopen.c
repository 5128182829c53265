/* Wraps dlopen(). If the library is an MPI, or needs one, Tutti's is loaded first. The loader then takes that one
 * wherever its soname is asked for, whatever the search paths say. */
#include "preload/preload.h"

#include <dlfcn.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

typedef void *dlopen_function(const char *name, int flags);

static dlopen_function *next_dlopen(void)
{
    static dlopen_function *_Atomic next;
    if (!next)
        next = (dlopen_function *)dlsym(RTLD_NEXT, "dlopen");
    return next;
}

static void load(const char *face, const char *library, int flags)
{
    if (is_loaded(library))
        return;
    char *folder = face_folder(face), *path = format("%s/%s", folder, library);
    if (!next_dlopen()(path, flags))
        refuse("cannot load Tutti's MPI: %s", dlerror());
    free(path);
    free(folder);
}

static void load_face(const struct face *face)
{
    load("mpi", "libtutti-commons.so", RTLD_LAZY | RTLD_GLOBAL);
    for (int i = 0; i < MOST_LIBRARIES && face->libraries[i]; i++)
        load(face->name, face->libraries[i], RTLD_LAZY | RTLD_LOCAL);
}

/* ---- What a dlopen() would load ---- */

/* In the order of the loader's own search, which is by breadth. */
struct library {
    struct library *next;
    const struct library *needed_by;
    char *path;
    struct elf elf;
};

struct search {
    Dl_serinfo *folders; /* the caller's run path, LD_LIBRARY_PATH and the system's folders */
    struct library *first, **end;
};

/* Takes over `path`. */
static bool try_path(struct search *search, const struct library *needed_by, char *path)
{
    struct elf elf;
    struct library *library = malloc(sizeof *library);
    bool is_sound = library && elf_open(&elf, path);
    if (is_sound && is_tuttis(&elf) && strcmp(file_name(path), "libmpi.so") == 0) {
        elf_close(&elf); /* that name says nothing of the ABI, so the MPI that the caller would have found decides */
        is_sound = false;
    }
    if (!is_sound) {
        free(library);
        free(path);
        return false;
    }
    *library = (struct library){NULL, needed_by, path, elf};
    *search->end = library;
    search->end = &library->next;
    return true;
}

/* The folder's first `length` bytes are one entry of the run path of `owner`. */
static char *path_in(const struct library *owner, const char *folder, int length, const char *name)
{
    int skipped = strncmp(folder, "$ORIGIN", 7) == 0 ? 7 : strncmp(folder, "${ORIGIN}", 9) == 0 ? 9 : 0;
    int origin = skipped ? (int)(file_name(owner->path) - owner->path) : 0;
    return format("%.*s%.*s/%s", origin, owner->path, length - skipped, folder + skipped, name);
}

static bool try_run_path(struct search *search, const struct library *needed_by, const struct library *owner,
                         ElfW(Sxword) tag, const char *name)
{
    for (const char *folder = elf_first(&owner->elf, tag); folder && *folder; folder += *folder == ':') {
        int length = (int)strcspn(folder, ":");
        if (try_path(search, needed_by, path_in(owner, folder, length, name)))
            return true;
        folder += length;
    }
    return false;
}

/* Adds the library to the search if it is found. It need not be exact: a face that is loaded in vain does no harm, and
 * `tutti run` stops an MPI that slips through. */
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

static Dl_serinfo *folders_of(const void *caller)
{
    Dl_serinfo size, *folders;
    struct link_map *map;
    if (!dladdr1(caller, &(Dl_info){0}, (void **)&map, RTLD_DL_LINKMAP)) /* code that was made at run time */
        map = _r_debug.r_map;
    if (dlinfo(map, RTLD_DI_SERINFOSIZE, &size) != 0 || !(folders = malloc(size.dls_size)))
        return NULL;
    memcpy(folders, &size, offsetof(Dl_serinfo, dls_serpath));
    dlinfo(map, RTLD_DI_SERINFO, folders);
    return folders;
}

/* Returns the face that `name` itself is, or else NULL after loading those that it needs. */
static const struct face *look_ahead(const char *name, const void *caller, bool loads, bool *is_found)
{
    struct search search = {folders_of(caller), NULL, &search.first};
    find(&search, NULL, name);
    const char *soname = search.first ? elf_first(&search.first->elf, DT_SONAME) : NULL;
    const struct face *own = soname ? mpi_face_of(soname) : NULL;
    *is_found = search.first;
    for (const struct library *library = search.first; library && loads && !own; library = library->next) {
        size_t cursor = 0;
        for (const char *needed; (needed = elf_next(&library->elf, DT_NEEDED, &cursor));) {
            const struct face *face = mpi_face_of(needed);
            if (face)
                load_face(face);
            else
                find(&search, library, needed);
        }
    }
    for (struct library *library = search.first, *next; library; library = next) {
        next = library->next;
        elf_close(&library->elf);
        free(library->path);
        free(library);
    }
    free(search.folders);
    return own;
}

/* The name to give the loader. */
__attribute__((noinline)) static const char *redirect(const char *name, int flags, const void *caller)
{
    if (!name)
        return name;
    int saved_errno = errno;
    bool loads = !(flags & RTLD_NOLOAD), is_unversioned = strcmp(name, "libmpi.so") == 0, is_found = true;
    const struct face *face = is_unversioned ? first_mpi(&(const char *){0}) : mpi_face_of(file_name(name));
    if (!face)
        face = look_ahead(name, caller, loads, &is_found);
    if (face && loads)
        load_face(face);
    errno = saved_errno;
    if (is_unversioned && !is_found)
        return "libmpi.so (of no installed MPI, so its ABI is not known)";
    return face ? face->libraries[0] : name;
}

/* The loader searches the run path of the library that the return address is in, so this must end in a tail call. */
__attribute__((visibility("default"))) void *dlopen(const char *file, int mode)
{
    const char *name = redirect(file, mode, __builtin_return_address(0));
    return next_dlopen()(name, mode);
}
