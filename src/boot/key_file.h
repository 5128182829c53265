/* The user's key file: random text that is made on first use, and that hosts with one home folder therefore share. */
#ifndef BOOT_KEY_FILE_H
#define BOOT_KEY_FILE_H

#include "base/base.h"

#include <limits.h>

struct key_file {
    bool is_read;
    unsigned char digest[32]; /* of its text */
    char path[PATH_MAX];
    char error[ERROR_BYTES]; /* why it could not be read */
};

/* Makes the file if there is none. Any number of processes may do so at once, on any hosts. */
bool key_file_read(struct key_file *file);

#endif
