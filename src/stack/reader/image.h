/* The little of an ELF file that must be read without elfutils. Addresses are the file's own. */
#ifndef STACK_READER_IMAGE_H
#define STACK_READER_IMAGE_H

#include "base/base.h"

struct image {
    const char *bytes;
    size_t length; /* 0 if it is no ELF file; it then has no symbols */
};

void image_open(struct image *image, int file);

/* The address of the executable mapping that starts at this offset in the file. */
uint64_t image_code_address(const struct image *image, uint64_t offset);

uint64_t image_find_export(const struct image *image, const char *name);      /* or 0 */
const char *image_function_name(const struct image *image, uint64_t address); /* or NULL */

/* Whether it is in one of the linker's stubs, which only jump to a function of another module. */
bool image_is_in_plt(const struct image *image, uint64_t address);

/* The start of the function that has this address, and that of the next. Even a stripped file lists them. */
bool image_function_range(const struct image *image, uint64_t address, uint64_t *start, uint64_t *end);

#endif
