/* A section that is not contiguous goes to MPI as a copy, which lasts for as long as the operation does. The
 * compiler's own copy would be gone when a nonblocking call returns. */
#include "fortran/sections.h"
#include "fortran/fortran.h"

#include <stdio.h>
#include <string.h>

struct section {
    struct section *next;
    char *base;
    int rank;
    CFI_dim_t dimensions[CFI_MAX_RANK];
    size_t run_bytes, bytes; /* the size of a contiguous run, whose dimensions `dimensions` omits; the total size */

    /* Only bytes in which `copy` differs from `original` are written back, since another operation may have received
     * into the rest meanwhile. */
    char *copy, *original; /* `original` is NULL if MPI only reads the section */
};

/* Returns the first dimension that has gaps, or the rank if none has. *run_bytes covers those before it. */
static int first_with_gaps(const CFI_cdesc_t *buffer, size_t *run_bytes)
{
    *run_bytes = buffer->elem_len;
    for (int i = 0; i < buffer->rank; i++)
        if (buffer->dim[i].extent <= 0) /* empty, or of assumed size */
            return buffer->rank;
    int i = 0;
    for (; i < buffer->rank && (buffer->dim[i].extent == 1 || buffer->dim[i].sm == (CFI_index_t)*run_bytes); i++)
        *run_bytes *= (size_t)buffer->dim[i].extent;
    return i;
}

/* Visits the runs of the first `rank` dimensions, and returns the offset in the copy after them. */
static size_t walk(const struct section *section, int rank, char *place, size_t offset,
                   void (*visit)(const struct section *section, char *place, size_t offset))
{
    if (rank == 0) {
        visit(section, place, offset);
        return offset + section->run_bytes;
    }
    const CFI_dim_t *dimension = &section->dimensions[rank - 1];
    for (CFI_index_t i = 0; i < dimension->extent; i++)
        offset = walk(section, rank - 1, place + i * dimension->sm, offset, visit);
    return offset;
}

static void load_run(const struct section *section, char *place, size_t offset)
{
    memcpy(section->copy + offset, place, section->run_bytes);
}

static void store_run(const struct section *section, char *place, size_t offset)
{
    const char *copy = section->copy + offset, *original = section->original + offset;
    for (size_t i = 0; i < section->run_bytes; i++)
        if (copy[i] != original[i])
            place[i] = copy[i];
}

static void load(const struct section *section)
{
    walk(section, section->rank, section->base, 0, load_run);
    if (section->original)
        memcpy(section->original, section->copy, section->bytes);
}

void *section_open(struct section **list, const CFI_cdesc_t *buffer, bool is_written)
{
    size_t run_bytes;
    int first = first_with_gaps(buffer, &run_bytes);
    if (first == buffer->rank)
        return buffer->base_addr;

    struct section *section = fortran_allocate(1, sizeof *section);
    *section = (struct section){.next = *list, .base = buffer->base_addr, .run_bytes = run_bytes, .bytes = run_bytes};
    for (int i = first; i < buffer->rank; i++) {
        section->dimensions[section->rank++] = buffer->dim[i];
        section->bytes *= (size_t)buffer->dim[i].extent;
    }
    section->copy = fortran_allocate(section->bytes, 1);
    section->original = is_written ? fortran_allocate(section->bytes, 1) : NULL;
    load(section);
    *list = section;
    return section->copy;
}

bool section_refuse(const CFI_cdesc_t *buffer, const char *function, const char *argument, int *ierror)
{
    if (first_with_gaps(buffer, &(size_t){0}) == buffer->rank)
        return false;
    char cause[64];
    snprintf(cause, sizeof cause, "%s is an array section that is not contiguous", argument);
    report(ierror, PMPII_Error_raise(function, MPI_ERR_BUFFER, cause));
    return true;
}

static void on_event(enum MPII_Request_event event, void *list)
{
    for (struct section *section = list, *next; section; section = next) {
        next = section->next;
        if (event == MPII_REQUEST_STARTS) {
            load(section);
        } else if (event == MPII_REQUEST_DESTROYED) {
            free(section->copy);
            free(section->original);
            free(section);
        } else if (section->original) {
            walk(section, section->rank, section->base, 0, store_run);
        }
    }
}

void sections_close(struct section *list)
{
    on_event(MPII_REQUEST_COMPLETE, list);
    on_event(MPII_REQUEST_DESTROYED, list);
}

void sections_close_with_request(struct section *list, int request)
{
    bool is_written = false;
    for (const struct section *section = list; section; section = section->next)
        is_written |= section->original != NULL;
    PMPII_Request_set_hook(PMPI_Request_fromint(request), on_event, list, is_written);
}

int sections_close_with_window(struct section *list, int win, int error)
{
    error = error ? error : PMPII_Win_complete_origins(PMPI_Win_fromint(win));
    sections_close(list);
    return error;
}

/* MPI_SIZEOF, which only a descriptor can answer. */
void mpi_sizeof_f08ts(const CFI_cdesc_t *variable, int *size, int *ierror);
void mpi_sizeof_f08ts(const CFI_cdesc_t *variable, int *size, int *ierror)
{
    *size = (int)variable->elem_len;
    report(ierror, MPI_SUCCESS);
}
