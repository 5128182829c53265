/* libtutti-preload.so gives each process of a job Tutti's MPI, in the ABI that the process was built for.
 *
 * The MPI faces are first in LD_LIBRARY_PATH, which serves most programs. This library is for the rest: a DT_RPATH, a
 * script that changes that variable, and dlopen() of a path. It exports no MPI function, and loads a face only when one
 * is asked for. */
#ifndef TUTTI_PRELOAD_H
#define TUTTI_PRELOAD_H

#include <link.h>
#include <stddef.h>

#include "preload/faces.h"

/* ---- elf.c: a shared library's file ---- */

struct elf {
    const char *bytes;
    size_t size;
    const ElfW(Dyn) * dynamic;
    size_t dynamic_count;
    const char *strings;
    size_t strings_size;
};

/* Returns false unless the file is a valid library for this machine. */
bool elf_open(struct elf *elf, const char *path);
void elf_close(struct elf *elf);

/* The string of the next entry with that tag, or NULL. *cursor starts at 0. */
const char *elf_next(const struct elf *elf, ElfW(Sxword) tag, size_t *cursor);
const char *elf_first(const struct elf *elf, ElfW(Sxword) tag);

/* ---- loaded.c: what the process has ---- */

/* The face that has an MPI library of that soname, or NULL. Unless `library` is NULL, *library gets the soname as a
 * static string. */
const struct face *mpi_face_of(const char *soname, const char **library);

const char *file_name(const char *path);

bool is_loaded(const char *soname);
bool is_tutti_library(const struct elf *elf);

/* The face for the ABI of the first MPI that was loaded, or NULL. *path gets that library's path, whether or not it is
 * Tutti's. */
const struct face *first_mpi(const char **path);

char *face_folder(const char *face); /* the caller frees it */

/* Prints the cause, and ends the process. */
_Noreturn void fatal(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Ends the process if there is no memory. The caller frees the result. */
char *format(const char *format, ...) __attribute__((format(printf, 1, 2), returns_nonnull));

#endif
