/* Choice buffers that come as descriptors, and may be array sections that are not contiguous. */
#ifndef TUTTI_MPI_FORTRAN_SECTIONS_H
#define TUTTI_MPI_FORTRAN_SECTIONS_H

#include <ISO_Fortran_binding.h>
#include <stdbool.h>

#pragma GCC visibility push(hidden)

struct section; /* the copies that one call has made, as a list */

/* The buffer's address if it is contiguous. Otherwise that of a copy, which is added to the list. */
void *section_open(struct section **list, const CFI_cdesc_t *buffer, bool is_written);

/* For a buffer whose address MPI keeps, so that a copy will not do. If it is not contiguous, raises an error and
 * returns true. */
bool section_refuse(const CFI_cdesc_t *buffer, const char *function, const char *argument, int *ierror);

/* Each copies back what MPI has written, and frees the list: at once, when the request completes, or when the
 * window's operations are locally complete. sections_close_with_window() returns `error`, or else its own. */
void sections_close(struct section *list);
void sections_close_with_request(struct section *list, int request);
int sections_close_with_window(struct section *list, int win, int error);

#pragma GCC visibility pop

#endif
