/* From errno to an error with MPI's class and the path. */
#include "file.h"

#include <errno.h>

static int class_of_errno(void)
{
    switch (errno) {
    case ENOENT: return MPI_ERR_NO_SUCH_FILE;
    case EEXIST: return MPI_ERR_FILE_EXISTS;
    case EACCES:
    case EPERM: return MPI_ERR_ACCESS;
    case EROFS: return MPI_ERR_READ_ONLY;
    case ENOSPC: return MPI_ERR_NO_SPACE;
    case EDQUOT: return MPI_ERR_QUOTA;
    case EBUSY:
    case ETXTBSY: return MPI_ERR_FILE_IN_USE;
    case EISDIR:
    case ELOOP:
    case ENAMETOOLONG:
    case ENOTDIR: return MPI_ERR_BAD_FILE;
    case ENOMEM: return MPI_ERR_NO_MEM;
    default: return MPI_ERR_IO;
    }
}

int fail_system(const char *action, const char *path)
{
    enum { LONGEST = MIN(300, MPI_MAX_ERROR_STRING - 150) }; /* so that the reason fits in an error string */
    size_t length = strlen(path);
    const char *shown = path + length - MIN(length, LONGEST);
    while (shown > path && is_inside_character(*shown))
        shown++;
    return fail(class_of_errno(), "cannot %s '%s%s': %m", action, shown > path ? "..." : "", shown);
}
