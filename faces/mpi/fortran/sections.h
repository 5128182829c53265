/* Choice buffers that come as descriptors, and may be array sections that are not contiguous. */
#ifndef TUTTI_MPI_FORTRAN_SECTIONS_H
#define TUTTI_MPI_FORTRAN_SECTIONS_H

#include <ISO_Fortran_binding.h>
#include <stdbool.h>

#pragma GCC visibility push(hidden)

struct section; /* the copies that one call has made, as a list */

/* The buffer's address if it is contiguous. Otherwise that of a copy, which is added to the list. */
void *section_open(struct section **list, const CFI_cdesc_t *buffer, bool is_written);

/* For a buffer that cannot be copied. Raises an error, and returns true, unless it is contiguous. */
bool section_refuse(const CFI_cdesc_t *buffer, const char *function, const char *argument, int *ierror);

/* Each gives the program what MPI has written, and frees the list: now, when the request is done with it, or once the
 * window's operations are complete here. The last returns `error`, or else its own. */
void sections_close(struct section *list);
void sections_close_with_request(struct section *list, int request);
int sections_close_with_window(struct section *list, int win, int error);

#pragma GCC visibility pop

#endif
