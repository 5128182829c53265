/* Published names. Each is a symbolic link whose text is the port's name, in a folder that only this user can enter,
 * since a port's name has its key. So no server is needed, and hosts that share the folder see the same names. */
#include "dynamic/dynamic.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

enum { LINK_NAME_BYTES = 64 };

struct published {
    struct published *next;
    char *service, *port;
};

static struct published *newest; /* under face_lock() */

/* The link for a service. `folder` is open. */
struct entry {
    int folder;
    char name[LINK_NAME_BYTES];
};

/* With no setting, the scope keeps one job from finding the server of another that runs the same program. */
static void name_link(struct entry *entry, const char *service, bool is_shared)
{
    uint64_t hash = 14695981039346656037U; /* FNV-1a */
    while (*service)
        hash = (hash ^ (unsigned char)*service++) * 1099511628211U;
    snprintf(entry->name, sizeof entry->name, "%llx-%jx", is_shared ? 0 : process.name_scope, (uintmax_t)hash);
}

/* Opening the folder also has an NFS client look whether another host has changed it. */
static int entry_open(struct entry *entry, const char *service)
{
    char setting[TUTTI_SETTING_BYTES], path[PATH_MAX];
    *entry = (struct entry){.folder = -1};
    if (!process.world)
        return require_phase(RUNNING);
    TRY(engine_result(tutti_setting("TUTTI_NAME_FOLDER", setting)));
    const char *base = *setting ? setting : getenv("HOME");
    if (!base)
        return fail(MPI_ERR_OTHER, "HOME is not set, so set TUTTI_NAME_FOLDER to a folder for published names");
    snprintf(path, sizeof path, "%s/.tutti-names-%u", base, geteuid());
    name_link(entry, service, *setting);
    mkdir(path, S_IRWXU);
    int cause = errno;
    struct stat facts;
    if ((entry->folder = open(path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC)) < 0)
        return fail(MPI_ERR_OTHER, "cannot keep names in %s (TUTTI_NAME_FOLDER chooses another place): %s", path,
                    strerror(errno == ENOENT ? cause : errno));
    if (fstat(entry->folder, &facts) == 0 && facts.st_uid == geteuid() && !(facts.st_mode & (S_IRWXG | S_IRWXO)))
        return MPI_SUCCESS;
    close(entry->folder);
    return fail(MPI_ERR_OTHER, "%s is refused, since it belongs or is open to other users", path);
}

static bool entry_read(const struct entry *entry, char port[MPI_MAX_PORT_NAME])
{
    ssize_t length = readlinkat(entry->folder, entry->name, port, MPI_MAX_PORT_NAME - 1);
    if (length >= 0)
        port[length] = '\0';
    return length >= 0;
}

/* It replaces an earlier port, which a job that was killed may have left behind. */
int mpi_publish_name(const char *service_name, struct info *info, const char *port_name)
{
    (void)info;
    if (!*port_name || strlen(port_name) >= MPI_MAX_PORT_NAME)
        return fail(MPI_ERR_PORT, "port_name must have 1 to %d bytes", MPI_MAX_PORT_NAME - 1);
    struct entry entry;
    TRY(entry_open(&entry, service_name));
    char draft[LINK_NAME_BYTES];
    snprintf(draft, sizeof draft, "new-%llx-%d", tutti_comm_process(process.world, process.rank), gettid());
    int error = MPI_SUCCESS;
    if (symlinkat(port_name, entry.folder, draft) != 0 || renameat(entry.folder, draft, entry.folder, entry.name) != 0)
        error = fail(MPI_ERR_SERVICE, "cannot publish '%.*s': %m", UP_TO(200, service_name));
    close(entry.folder);
    TRY(error);
    struct published *published = allocate(1, sizeof *published);
    *published = (struct published){NULL, text_duplicate(service_name), text_duplicate(port_name)};
    face_lock();
    published->next = newest;
    newest = published;
    face_unlock();
    return MPI_SUCCESS;
}

static void forget(const char *service, const char *port)
{
    face_lock();
    struct published **link = &newest;
    while (*link && (strcmp((*link)->service, service) != 0 || strcmp((*link)->port, port) != 0))
        link = &(*link)->next;
    struct published *found = *link;
    if (found)
        *link = found->next;
    face_unlock();
    if (found) {
        free(found->service);
        free(found->port);
        free(found);
    }
}

static int remove_link(const char *service, const char *port)
{
    struct entry entry;
    char found[MPI_MAX_PORT_NAME];
    TRY(entry_open(&entry, service));
    int error = MPI_SUCCESS;
    if (!entry_read(&entry, found) || strcmp(found, port) != 0)
        error = fail(MPI_ERR_SERVICE, "'%.*s' is not published with that port", UP_TO(200, service));
    else if (unlinkat(entry.folder, entry.name, 0) != 0)
        error = fail(MPI_ERR_SERVICE, "cannot unpublish '%.*s': %m", UP_TO(200, service));
    close(entry.folder);
    return error;
}

int mpi_unpublish_name(const char *service_name, struct info *info, const char *port_name)
{
    (void)info;
    int error = remove_link(service_name, port_name);
    forget(service_name, port_name);
    return error;
}

void names_unpublish_all(void)
{
    while (newest)
        mpi_unpublish_name(newest->service, NULL, newest->port);
}

int mpi_lookup_name(const char *service_name, struct info *info, char *port_name)
{
    (void)info;
    struct entry entry;
    TRY(entry_open(&entry, service_name));
    bool is_found = entry_read(&entry, port_name);
    close(entry.folder);
    if (!is_found)
        return fail(MPI_ERR_NAME,
                    "'%.*s' is not published. Jobs that were started apart, and hosts with no common home folder, "
                    "share names through TUTTI_NAME_FOLDER",
                    UP_TO(200, service_name));
    return MPI_SUCCESS;
}
