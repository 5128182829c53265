#include "diag/internal.h"

#include <inttypes.h>
#include <math.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#define NAME_FORMAT "tutti-watch-%u-%d-%" PRIx64 /* user, pid, process */

enum { VERSION = WIRE_VERSION << 16 | sizeof(struct rank_status), BATCH_SIZE = 256 };
static const double margin_seconds = 0.4;

struct monitor_request {
    uint32_t version, serial;
    struct report_options options;
    double timeout;
};

static struct datagram_peer address_of(const struct process_id *id)
{
    struct datagram_peer address = {.name.sun_family = AF_UNIX};
    int length = snprintf(address.name.sun_path + 1, sizeof address.name.sun_path - 1, NAME_FORMAT, getuid(), id->pid,
                          id->process);
    address.length = (socklen_t)offsetof(struct sockaddr_un, sun_path) + 1 + (socklen_t)length;
    return address;
}

static int open_socket(void)
{
    int fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd >= 0)
        setsockopt(fd, SOL_SOCKET, SO_PASSCRED, &(int){1}, sizeof(int)); /* receive() needs the sender's uid */
    return fd;
}

/* Whether a datagram of exactly `bytes` has come from this user. */
static bool receive(int fd, void *data, size_t bytes, struct datagram_peer *sender, int *file)
{
    return recv_with_fd(fd, data, bytes, file, sender) == (ssize_t)bytes && sender->uid == getuid();
}

/* ---- Answering ---- */

/* Releases the lock while it writes. Only the service thread uses the socket. */
static void send_reports(struct engine *engine, const struct datagram_peer *client, const struct report *const *reports,
                         size_t count)
{
    engine_unlock(engine);
    int file = memfd_create("tutti-reports", MFD_CLOEXEC);
    bool is_whole = file >= 0;
    for (size_t i = 0; is_whole && i < count; i++)
        is_whole = write(file, reports[i], reports[i]->bytes) == (ssize_t)reports[i]->bytes;
    if (is_whole)
        send_with_fd(engine->diag->monitor_socket.fd, &(uint32_t){VERSION}, sizeof(uint32_t), file, client);
    if (file >= 0)
        close(file);
    engine_lock(engine);
}

/* Only the service thread uses `pending`. */
static void answer(void *owner, struct snapshot *snapshot)
{
    struct monitor_query *pending = owner;
    pending->query = NULL;
    send_reports(pending->engine, &pending->client, (const struct report *const *)snapshot->reports, snapshot->count);
    engine_unlock(pending->engine); /* a large job has thousands */
    snapshot_free(snapshot);
    engine_lock(pending->engine);
}

static void answer_with_stacks(struct engine *engine, const void *client, const struct report *stacks)
{
    send_reports(engine, client, &stacks, 1);
}

/* A request that names a communicator starts a query of its ranks. It is dropped if too many are under way. */
static void on_request(struct descriptor *socket, uint32_t events)
{
    (void)events;
    struct monitor_request request;
    struct monitor_query direct = {socket->engine};
    if (!receive(socket->fd, &request, sizeof request, &direct.client, NULL) || request.version != VERSION)
        return;
    struct diag_comm *comm = diag_comm_find(socket->engine, request.serial);
    for (int i = 0; comm && comm->id && i < MAX_MONITOR_QUERIES; i++) {
        struct monitor_query *pending = &socket->engine->diag->monitor_queries[i];
        if (pending->query)
            continue;
        *pending = direct;
        pending->query =
            query_start(comm, &request.options, QUERY_USER, fmax(0, fmin(request.timeout, 10)), answer, pending);
        return;
    }
    if (stacks_are_asked_of(&request.options.stacks, socket->engine->self->process)) {
        stack_reader_start(socket->engine, &request.options.stacks, random_word(), answer_with_stacks, &direct.client,
                           sizeof direct.client);
        return;
    }
    struct snapshot own = {0};
    snapshot_add(&own, report_create(socket->engine, &request.options));
    answer(&direct, &own);
}

tutti_status monitor_open(struct engine *engine)
{
    struct process_id own = process_id_of(engine->self);
    struct datagram_peer address = address_of(&own);
    if (!descriptor_open(engine, &engine->diag->monitor_socket, open_socket()) ||
        bind(engine->diag->monitor_socket.fd, (struct sockaddr *)&address.name, address.length) != 0 ||
        !descriptor_watch(&engine->diag->monitor_socket, LOOP_CONTROL, EPOLLIN, on_request))
        return fail(TUTTI_ERR_SYSTEM, "cannot open a Unix socket: %m");
    return TUTTI_OK;
}

void monitor_close(struct engine *engine)
{
    descriptor_close(&engine->diag->monitor_socket);
    for (int i = 0; i < MAX_MONITOR_QUERIES; i++)
        query_cancel(engine->diag->monitor_queries[i].query);
}

/* ---- Querying ---- */

static bool read_name(const char *line, struct process_id *id)
{
    char prefix[32], *end;
    int length = snprintf(prefix, sizeof prefix, " @tutti-watch-%u-", getuid());
    const char *name = strstr(line, prefix);
    if (!name)
        return false;
    id->pid = (int32_t)strtol(name + length, &end, 10);
    id->process = *end == '-' ? strtoull(end + 1, NULL, 16) : 0;
    id->pid_space = own_pid_space();
    gethostname(id->host, sizeof id->host - 1);
    text_sanitize(id->host);
    return id->process;
}

tutti_status monitors_find(struct monitor_target **targets, size_t *count)
{
    FILE *sockets = fopen("/proc/net/unix", "re");
    if (!sockets)
        return fail(TUTTI_ERR_SYSTEM, "cannot list this host's sockets in /proc/net/unix: %m");
    size_t bytes = 0;
    FILE *list = open_memstream((char **)targets, &bytes);
    for (char line[512]; list && fgets(line, sizeof line, sockets);) {
        struct monitor_target found = {0};
        if (read_name(line, &found.id))
            fwrite(&found, sizeof found, 1, list);
    }
    fclose(sockets);
    if (!list || fclose(list) != 0)
        return fail(TUTTI_ERR_MEMORY, "out of memory");
    *count = bytes / sizeof **targets;
    return TUTTI_OK;
}

static void read_reports(int file, struct snapshot *snapshot)
{
    struct stat facts;
    size_t size = fstat(file, &facts) == 0 ? (size_t)facts.st_size : 0;
    char *all = malloc(size + 1);
    uint64_t bytes;
    if (!all || pread(file, all, size, 0) != (ssize_t)size)
        size = 0;
    for (size_t at = 0; size - at >= sizeof(struct report); at += bytes) {
        memcpy(&bytes, all + at, sizeof bytes);
        if (bytes < sizeof(struct report) || bytes > size - at)
            break;
        snapshot_add(snapshot, report_parse(all + at, bytes));
    }
    free(all);
}

static void receive_answer(int fd, struct snapshot *snapshot)
{
    struct datagram_peer sender = {0};
    uint32_t version;
    int file = -1;
    if (receive(fd, &version, sizeof version, &sender, &file) && version == VERSION && file >= 0)
        read_reports(file, snapshot);
    if (file >= 0)
        close(file);
}

static void close_client(struct pollfd *call)
{
    if (call->fd >= 0)
        close(call->fd);
    call->fd = -1;
}

static bool is_listening(const struct process_id *id)
{
    struct datagram_peer address = address_of(id);
    struct pollfd call = {open_socket()};
    bool is_there = connect(call.fd, (struct sockaddr *)&address.name, address.length) == 0;
    close_client(&call);
    return is_there;
}

/* Each target gets its own socket, since the kernel queues only a few datagrams for an unconnected socket. */
static tutti_status query_batch(struct monitor_target *targets, size_t count, const struct report_options *options,
                                double timeout)
{
    struct pollfd calls[BATCH_SIZE];
    tutti_status status = TUTTI_OK;
    size_t waiting = 0;
    for (size_t i = 0; i < count; i++) {
        struct datagram_peer address = address_of(&targets[i].id);
        struct monitor_request request = {VERSION, targets[i].serial, *options, timeout};
        if ((calls[i] = (struct pollfd){open_socket(), POLLIN, 0}).fd < 0)
            status = fail(TUTTI_ERR_SYSTEM, "cannot open a Unix socket: %m");
        else if (presence_of_silent(&targets[i].id) != STOPPED &&
                 bind(calls[i].fd, &(struct sockaddr){AF_UNIX}, sizeof(sa_family_t)) == 0 && /* autobind */
                 connect(calls[i].fd, (struct sockaddr *)&address.name, address.length) == 0 &&
                 send(calls[i].fd, &request, sizeof request, MSG_NOSIGNAL) == sizeof request)
            waiting++;
        else
            close_client(&calls[i]);
    }
    double deadline = clock_now() + timeout + margin_seconds + stack_seconds(&options->stacks);
    while (waiting && clock_now() < deadline) {
        int ready = poll(calls, count, (int)fmax(0, ceil((deadline - clock_now()) * 1e3)));
        for (size_t i = 0; ready > 0 && i < count; i++) {
            if (!calls[i].revents)
                continue;
            receive_answer(calls[i].fd, &targets[i].answer);
            close_client(&calls[i]);
            waiting--;
        }
    }
    for (size_t i = 0; i < count; i++) {
        close_client(&calls[i]);
        targets[i].is_silent = !targets[i].answer.count && is_listening(&targets[i].id);
    }
    return status;
}

tutti_status monitors_query(struct monitor_target *targets, size_t count, const struct report_options *options,
                            double timeout)
{
    tutti_status status = TUTTI_OK;
    for (size_t done = 0; done < count && status == TUTTI_OK; done += BATCH_SIZE)
        status = query_batch(targets + done, min_size(count - done, BATCH_SIZE), options, timeout);
    return status;
}
