/* MPI_Comm_join. Each end writes a greeting and then a verdict to the socket, and reads exactly those of the other.
 *
 * Anybody may be at the other end of a socket, or read what crosses it. So the id is public: between hosts, the two
 * must also prove TUTTI_SECRET or the key file. */
#include "dynamic/dynamic.h"

#include <errno.h>
#include <poll.h>
#include <sys/socket.h>

enum { STALL_MILLISECONDS = 10000 };
static const double poll_seconds = 0.05;
static const char magic[16] = "Tutti's MPI join";

/* Both ends offer an id, and the one with the higher process is the client. */
struct greeting {
    char magic[sizeof magic];
    unsigned long long process;
    struct connection_offer offer;
};

/* The socket may be nonblocking. */
static int transfer(int fd, void *data, size_t bytes, bool sends)
{
    for (int patience = STALL_MILLISECONDS; bytes;) {
        ssize_t moved =
            sends ? send(fd, data, bytes, MSG_DONTWAIT | MSG_NOSIGNAL) : recv(fd, data, bytes, MSG_DONTWAIT);
        if (moved == 0)
            return fail(MPI_ERR_OTHER, "the other end has closed the socket");
        if (moved < 0 && errno != EAGAIN)
            return fail(errno == ENOTSOCK || errno == EBADF ? MPI_ERR_ARG : MPI_ERR_OTHER, "fd %d: %m", fd);
        if (moved > 0) {
            data = (char *)data + moved;
            bytes -= (size_t)moved;
        } else if (poll(&(struct pollfd){fd, sends ? POLLOUT : POLLIN}, 1, patience) == 0) {
            tutti_warn("MPI_Comm_join: after 10 s, the process at the socket's other end has not made the call");
            patience = -1;
        }
    }
    return MPI_SUCCESS;
}

static int greet(int fd, struct greeting *own, struct greeting *theirs)
{
    TRY(transfer(fd, own, sizeof *own, true));
    TRY(transfer(fd, theirs->magic, sizeof magic, false));
    if (memcmp(theirs->magic, magic, sizeof magic) != 0)
        return fail(MPI_ERR_OTHER, "the other end has sent other data, or does not run on Tutti");
    TRY(transfer(fd, (char *)theirs + sizeof magic, sizeof *theirs - sizeof magic, false));
    if (theirs->process == own->process)
        return fail(MPI_ERR_OTHER, "both ends of the socket are in this process");
    return MPI_SUCCESS;
}

static bool has_given_up(int fd)
{
    bool verdict = false;
    ssize_t got = recv(fd, &verdict, sizeof verdict, MSG_DONTWAIT | MSG_PEEK);
    return got < 0 ? errno != EAGAIN : !verdict;
}

/* The root of a bootstrap does not fail when it refuses a rank, so it learns of that through the socket. */
static int bootstrap(int fd, const tutti_id *id, bool is_client, tutti_comm **both)
{
    tutti_request *request;
    TRY(engine_result(tutti_id_check_public(id)));
    TRY(engine_result(tutti_comm_init(both, id, is_client, 2, &request)));
    tutti_status status;
    while ((status = tutti_wait_for(request, poll_seconds)) == TUTTI_PENDING)
        if (has_given_up(fd))
            tutti_comm_abort(*both, "the other end has failed to join; between hosts, the two need the same "
                                    "TUTTI_SECRET or key file");
    return engine_result(status);
}

static int exchange_verdicts(int fd, int error)
{
    unsigned char verdict = !error;
    int lost = transfer(fd, &verdict, 1, true);
    lost = lost ? lost : transfer(fd, &verdict, 1, false);
    return error     ? error
           : lost    ? lost
           : verdict ? MPI_SUCCESS
                     : fail(MPI_ERR_OTHER, "the other end has failed to join");
}

int mpi_comm_join(int fd, struct comm **intercomm)
{
    TRY(require_phase(RUNNING));
    struct comm *self = object_find(KIND_COMM, (uintptr_t)MPI_COMM_SELF);
    struct greeting own = {.process = tutti_comm_process(self->tutti, 0)}, theirs;
    memcpy(own.magic, magic, sizeof magic);
    TRY(connection_offer(&own.offer, self, true, TUTTI_ID_PUBLIC));
    tutti_comm *both = NULL;
    int error = greet(fd, &own, &theirs);
    bool is_client = !error && own.process > theirs.process;
    if (!error)
        error = exchange_verdicts(fd, bootstrap(fd, is_client ? &own.offer.id : &theirs.offer.id, is_client, &both));
    tutti_id_discard(&own.offer.id);
    if (!error)
        return connection_adopt(self, both, is_client, intercomm);
    tutti_comm_destroy(both);
    return error;
}
