#include "boot/key.h"

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <pwd.h>
#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { RANDOM_BYTES = 32, SHORTEST_TEXT = 16, LONGEST_FILE = 4096 };

/* By the XDG specification, a relative path counts as none. */
static const char *folder_in(const char *variable)
{
    const char *folder = getenv(variable);
    return folder && *folder == '/' ? folder : NULL;
}

/* A daemon that starts ranks may have cleared HOME. */
static void find_home(char home[PATH_MAX])
{
    struct passwd entry, *user = NULL;
    char buffer[4096];
    const char *given = folder_in("HOME");
    if (!given)
        getpwuid_r(geteuid(), &entry, buffer, sizeof buffer, &user);
    snprintf(home, PATH_MAX, "%s", given ? given : user ? user->pw_dir : "");
}

static tutti_status find_path(char path[PATH_MAX], const char *home)
{
    const char *config = folder_in("XDG_CONFIG_HOME");
    if (!config && !*home)
        return fail(TUTTI_ERR_SETTING, "there is no key file, since user %u has no home folder", geteuid());
    if (snprintf(path, PATH_MAX, config ? "%s/tutti/key" : "%s/.config/tutti/key", config ? config : home) >= PATH_MAX)
        return fail(TUTTI_ERR_SETTING, "there is no key file, since its path would be too long");
    return TUTTI_OK;
}

/* Under sudo, files that root creates in a user's home folder must stay usable by that user. */
static void chown_to_home_owner(const char *path, const char *home)
{
    struct stat folder;
    if (geteuid() == 0 && stat(home, &folder) == 0 && lchown(path, folder.st_uid, folder.st_gid) != 0)
        log_line(LOG_INFO, "%s stays root's: %m", path);
}

/* Writes a temporary file and link()s it into place, so that no process reads half a file. link() never replaces
 * another process's file and, unlike O_EXCL, is atomic on every NFS. EEXIST is success: either another process won, or
 * NFS has retransmitted this link(). */
static tutti_status create(const char *path, const char *home)
{
    char temporary[PATH_MAX + sizeof ".XXXXXX"], text[2 * RANDOM_BYTES + 1];
    unsigned char random[RANDOM_BYTES];
    randombytes_buf(random, sizeof random);
    sodium_bin2hex(text, sizeof text, random, sizeof random);
    text[sizeof text - 1] = '\n';

    snprintf(temporary, sizeof temporary, "%s.XXXXXX", path);
    int error = 0;
    for (char *slash = temporary; !error && (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = '\0';
        if (access(temporary, F_OK) == 0) /* on NFS, mkdir() of an existing folder may give EACCES */
            continue;
        if (mkdir(temporary, S_IRWXU) == 0)
            chown_to_home_owner(temporary, home);
        else if (errno != EEXIST)
            error = errno;
    }
    int fd = error ? -1 : mkostemp(temporary, O_CLOEXEC);
    if (fd >= 0) {
        chown_to_home_owner(temporary, home);
        errno = ENOSPC; /* for a short write, which sets no errno */
        if (write(fd, text, sizeof text) != sizeof text || fsync(fd) != 0 || link(temporary, path) != 0)
            error = errno == EEXIST ? 0 : errno;
        close(fd); /* before unlink(), or NFS would keep the file under a hidden name */
        unlink(temporary);
    } else if (!error) {
        error = errno;
    }
    errno = error;
    return error ? fail(TUTTI_ERR_SYSTEM, "the key file %s cannot be made: %m", path) : TUTTI_OK;
}

/* Checks the owner, since root could read a file that another user has planted. The home folder's owner is accepted
 * too, since NFS may map this user to another uid. */
static bool is_own(const struct stat *file, const char *home)
{
    struct stat folder;
    return file->st_uid == geteuid() || (stat(home, &folder) == 0 && folder.st_uid == file->st_uid);
}

static tutti_status digest_text(struct key_file *file, int fd, const char *home)
{
    struct stat status;
    unsigned char text[LONGEST_FILE + 1], *start = text;
    ssize_t length = fd < 0 || fstat(fd, &status) != 0 ? -1 : read(fd, text, sizeof text);
    if (length < 0)
        return fail(TUTTI_ERR_SYSTEM, "the key file %s cannot be read: %m", file->path);
    if (status.st_mode & (S_IRWXG | S_IRWXO))
        return fail(TUTTI_ERR_SETTING,
                    "the key file %s is refused, since it is open to other users (mode %03o); delete it, and the next "
                    "job makes a new one",
                    file->path, status.st_mode & ACCESSPERMS);
    if (!is_own(&status, home))
        return fail(TUTTI_ERR_SETTING, "the key file %s is refused, since it belongs to user %u", file->path,
                    status.st_uid);

    unsigned char *end = text + length;
    while (start < end && isspace(*start))
        start++;
    while (start < end && isspace(end[-1]))
        end--;
    if (end - start < SHORTEST_TEXT || length > LONGEST_FILE)
        return fail(TUTTI_ERR_SETTING,
                    "the key file %s must hold %d to %d characters; delete it, and the next job makes a new one",
                    file->path, SHORTEST_TEXT, LONGEST_FILE);
    crypto_generichash(file->digest, sizeof file->digest, start, (size_t)(end - start), NULL, 0);
    sodium_memzero(text, sizeof text);
    return TUTTI_OK;
}

tutti_status key_file_read(struct key_file *file)
{
    char home[PATH_MAX];
    find_home(home);
    tutti_status status = find_path(file->path, home);
    if (status == TUTTI_OK && access(file->path, F_OK) != 0 && errno == ENOENT)
        status = create(file->path, home);
    if (status != TUTTI_OK)
        return status;
    int fd = open(file->path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); /* a named pipe must not block the service thread */
    status = digest_text(file, fd, home);
    if (fd >= 0)
        close(fd);
    return status;
}
