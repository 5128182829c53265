/* PMI-1: each request is a line of KEY=VALUE words on an inherited socket, and so is its reply. */
#include "boot/launcher.h"

#include "boot/peer_info.h"

#include <errno.h>
#include <fcntl.h>
#include <math.h>
#include <poll.h>
#include <sodium.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

enum { LINE_BYTES = 1024 /* Slurm's limit */, WORD_BYTES = 2 * sizeof(tutti_id) + 1 };

static const double finalize_seconds = 5;

static struct {
    pid_t owner; /* the process that connected; 0 before that */
    int fd, rank, size;
    double stall, timeout; /* from the settings */
    struct daemon daemon;
    bool is_one_host;
    unsigned round;
    atomic_bool reply_due; /* stays set after a failure, when replies no longer pair with requests */
    char kvsname[WORD_BYTES];
    char reply[LINE_BYTES];
} pmi;

/* Copies the value of the reply's word that starts with `key`, such as "rc=". */
static bool find_value(const char *key, char value[WORD_BYTES])
{
    for (const char *word = pmi.reply; *word; word += strspn(word, " ")) {
        size_t length = strcspn(word, " ");
        if (strncmp(word, key, strlen(key)) == 0)
            return snprintf(value, WORD_BYTES, "%.*s", (int)(length - strlen(key)), word + strlen(key)) < WORD_BYTES;
        word += length;
    }
    return false;
}

tutti_status pmi_wait(int fd, double seconds, int rank, double stall, struct daemon *daemon)
{
    double limit = seconds ? seconds : INFINITY, waited = 0;
    for (bool must_warn = rank < 2 && stall; waited < limit;) {
        double start = clock_now(), step = fmin(limit - waited, 0.25);
        if (poll(&(struct pollfd){fd, POLLIN, 0}, 1, (int)ceil(step * 1e3)) > 0)
            return TUTTI_OK;
        if (daemon_check_ranks(daemon, false) != TUTTI_OK)
            return TUTTI_ERR_LOST;
        waited += fmin(clock_now() - start, 1); /* in the rest of a longer poll, this process was stopped */
        if (must_warn && waited >= stall) {
            log_line(LOG_WARN,
                     "init: after %g s, not every rank has started Tutti, and the launcher does not say which", stall);
            must_warn = false;
        }
    }
    return TUTTI_ERR_TIMEOUT;
}

static tutti_status read_reply(double seconds)
{
    for (size_t used = 0; used < sizeof pmi.reply;) {
        tutti_status status = pmi_wait(pmi.fd, seconds, pmi.rank, pmi.stall, &pmi.daemon);
        if (status != TUTTI_OK)
            return status == TUTTI_ERR_TIMEOUT ? fail(status, "none came within %g s", seconds) : status;
        ssize_t got = recv(pmi.fd, pmi.reply + used, sizeof pmi.reply - used, MSG_DONTWAIT);
        if (got < 0 && (errno == EAGAIN || errno == EINTR))
            continue;
        if (got <= 0)
            return fail(TUTTI_ERR_LOST, "it closed the connection");
        used += (size_t)got;
        if (pmi.reply[used - 1] == '\n') {
            pmi.reply[used - 1] = '\0';
            return TUTTI_OK;
        }
    }
    return fail(TUTTI_ERR_SYSTEM, "it sent a line of more than %d bytes", LINE_BYTES);
}

/* Sends a request, and checks that the reply's cmd is `expected`. Errors quote only the request's first word, since the
 * rest may hold the id's key. */
static tutti_status exchange(const char *expected, double seconds, char *line)
{
    char value[WORD_BYTES];
    ssize_t length = (ssize_t)strlen(line);
    tutti_status status;
    if (atomic_exchange(&pmi.reply_due, true))
        status = fail(TUTTI_ERR_USAGE, "an earlier request still has none");
    else if (TEMP_FAILURE_RETRY(send(pmi.fd, line, (size_t)length, MSG_NOSIGNAL)) != length)
        status = fail(TUTTI_ERR_LOST, "%m");
    else
        status = read_reply(seconds);
    line[strcspn(line, " \n")] = '\0';
    if (status != TUTTI_OK)
        return fail(status, "no reply from the launcher to PMI's %s: %s", line, tutti_last_error());

    if (!find_value("cmd=", value) || strcmp(value, expected) != 0)
        return fail(TUTTI_ERR_SYSTEM, "the launcher answered PMI's %s with \"%.40s\"", line, pmi.reply);
    atomic_store(&pmi.reply_due, false);
    if (find_value("rc=", value) && strcmp(value, "0") != 0) /* many replies have no rc */
        return fail(TUTTI_ERR_SYSTEM, "the launcher refused PMI's %s with rc=%s", line, value);
    return TUTTI_OK;
}

PRINTF_LIKE(3) static tutti_status request(const char *expected, double seconds, const char *format, ...)
{
    char line[LINE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    return exchange(expected, seconds, line);
}

static tutti_status barrier(double seconds)
{
    pmi.daemon = daemon_find(pmi.rank, pmi.size);
    tutti_status status = request("barrier_out", seconds, "cmd=barrier_in\n");
    pmi.daemon.pid = 0; /* after the barrier, ranks may rightly exit */
    return status == TUTTI_ERR_TIMEOUT || pmi.daemon.has_lost_rank
               ? fail(status, "not every rank has started Tutti: %s", tutti_last_error())
               : status;
}

static tutti_status share_id(tutti_id *id, double seconds)
{
    char hex[WORD_BYTES];
    unsigned round = pmi.round++; /* a key cannot be written twice */
    tutti_status status = TUTTI_OK;
    if (pmi.rank == 0)
        status = request("put_result", seconds, "cmd=put kvsname=%s key=tutti-%u value=%s\n", pmi.kvsname, round,
                         sodium_bin2hex(hex, sizeof hex, (const unsigned char *)id->bytes, sizeof *id));
    if (status == TUTTI_OK)
        status = barrier(seconds);
    if (status != TUTTI_OK || pmi.rank == 0)
        return status;

    size_t bytes = 0;
    status = request("get_result", seconds, "cmd=get kvsname=%s key=tutti-%u\n", pmi.kvsname, round);
    if (status == TUTTI_OK && find_value("value=", hex))
        sodium_hex2bin((unsigned char *)id->bytes, sizeof *id, hex, strlen(hex), NULL, &bytes, NULL);
    if (status == TUTTI_OK && bytes != sizeof *id)
        return fail(TUTTI_ERR_SYSTEM, "the launcher's PMI store gave a damaged copy of rank 0's id");
    return status;
}

/* A wrapper may have put each rank in its own network namespace, where PMI_FD still works. Such ranks cannot reach each
 * other's Unix sockets, though the launcher says that they share a host. Only rank 0 learns the result. */
static tutti_status compare_networks(void)
{
    struct stat network = {0};
    char own[WORD_BYTES], theirs[WORD_BYTES];
    stat("/proc/self/ns/net", &network);
    snprintf(own, sizeof own, "%jx-%jx", (uintmax_t)machine_id(), (uintmax_t)network.st_ino);
    tutti_status status = request("put_result", pmi.timeout, "cmd=put kvsname=%s key=tutti-net-%d value=%s\n",
                                  pmi.kvsname, pmi.rank, own);
    if (status == TUTTI_OK)
        status = barrier(pmi.timeout);
    pmi.is_one_host = pmi.rank == 0;
    for (int rank = 1; status == TUTTI_OK && pmi.is_one_host && rank < pmi.size; rank++) {
        status = request("get_result", pmi.timeout, "cmd=get kvsname=%s key=tutti-net-%d\n", pmi.kvsname, rank);
        pmi.is_one_host = find_value("value=", theirs) && strcmp(own, theirs) == 0;
    }
    return status;
}

static void finalize(int exit_status, void *unused)
{
    (void)unused;
    if (exit_status == 0 && pmi.owner == getpid())
        request("finalize_ack", finalize_seconds, "cmd=finalize\n");
    else if (pmi.daemon.has_lost_rank)
        pmi_abort(exit_status);
}

int pmi_appnum(void)
{
    char value[WORD_BYTES];
    bool is_given = pmi.owner == getpid() && request("appnum", pmi.timeout, "cmd=get_appnum\n") == TUTTI_OK &&
                    find_value("appnum=", value);
    return is_given ? (int)strtol(value, NULL, 10) : -1;
}

/* It has no reply. */
void pmi_abort(int status)
{
    const char *line = TEXT("cmd=abort exitcode=%d\n", status);
    if (pmi.owner == getpid())
        TEMP_FAILURE_RETRY(send(pmi.fd, line, strlen(line), MSG_NOSIGNAL));
}

static tutti_status connect_on(int fd)
{
    /* Use a duplicate, since another MPI library may close `fd`. Child programs must inherit neither descriptor. */
    if (getsockopt(fd, SOL_SOCKET, SO_TYPE, &(int){0}, &(socklen_t){sizeof(int)}) != 0 ||
        fcntl(fd, F_SETFD, FD_CLOEXEC) != 0 || (pmi.fd = fcntl(fd, F_DUPFD_CLOEXEC, STDERR_FILENO + 1)) < 0)
        return fail(TUTTI_ERR_SETTING,
                    "cannot talk to the launcher on PMI_FD=%d: %m; whatever runs between the two must pass that "
                    "descriptor on",
                    fd);

    tutti_status status = request("response_to_init", pmi.timeout, "cmd=init pmi_version=1 pmi_subversion=1\n");
    if (status == TUTTI_OK)
        status = request("my_kvsname", pmi.timeout, "cmd=get_my_kvsname\n");
    if (status == TUTTI_OK && !find_value("kvsname=", pmi.kvsname))
        status = fail(TUTTI_ERR_SYSTEM, "the launcher did not name its PMI store: \"%.40s\"", pmi.reply);
    if (status != TUTTI_OK) {
        close(pmi.fd);
        return status;
    }
    pmi.owner = getpid();
    on_exit(finalize, NULL);
    return TUTTI_OK;
}

tutti_status pmi_open(struct launcher *launcher, int fd)
{
    pmi.rank = launcher->rank;
    pmi.size = launcher->size;
    pmi.stall = launcher->settings->stall;
    pmi.timeout = launcher->settings->timeout;
    launcher->share_id = share_id;
    if (pmi.owner && pmi.owner != getpid())
        return fail(TUTTI_ERR_USAGE, "this process was forked from a rank, and is not one of the launcher's");
    tutti_status status = TUTTI_OK;
    if (!pmi.owner && (status = connect_on(fd)) == TUTTI_OK && launcher->is_one_host)
        status = compare_networks();
    launcher->is_one_host = pmi.is_one_host;
    return status;
}

/* ---- Hydra's spawn ---- */

#define PARENT_KEY "tutti-parent-port"

enum { SPAWN_BYTES = 60000, SPAWN_WORDS = 900 }; /* Hydra reads a request into 64 KiB, and up to 1,000 words */

/* A job of one rank has not connected yet. */
static tutti_status connect_late(struct launcher *launcher)
{
    return pmi.owner == getpid() ? TUTTI_OK : pmi_open(launcher, launcher->pmi_fd);
}

/* Each program is a block of lines, and only the last block has a reply. Returns the number of words. */
static int append_program(char *text, const tutti_program *program, int number, int count, const char *port)
{
    const char *keys[][2] = {{"host", program->hosts}, {"hostfile", program->hostfile}};
    int words = 0, key_count = 0;
    text_append(text, SPAWN_BYTES, "mcmd=spawn\nnprocs=%d\nexecname=%s\ntotspawns=%d\nspawnssofar=%d\n", program->count,
                *program->argv, count, number);
    while (program->argv[words + 1])
        words++;
    text_append(text, SPAWN_BYTES, "argcnt=%d\n", words);
    for (int word = 1; word <= words; word++)
        text_append(text, SPAWN_BYTES, "arg%d=%s\n", word, program->argv[word]);
    text_append(text, SPAWN_BYTES, "preput_num=1\npreput_key_0=" PARENT_KEY "\npreput_val_0=%s\ninfo_num=%d\n", port,
                !!program->hosts + !!program->hostfile);
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        if (!keys[i][1])
            continue;
        text_append(text, SPAWN_BYTES, "info_key_%d=%s\ninfo_val_%d=%.*s\n", key_count, keys[i][0], key_count,
                    (int)strcspn(keys[i][1], "\r\n"), keys[i][1]);
        key_count++;
    }
    text_append(text, SPAWN_BYTES, "endcmd\n");
    return words;
}

static tutti_status spawn(struct launcher *launcher, const tutti_program *programs, int count, const char *port)
{
    char *text = calloc(1, SPAWN_BYTES);
    tutti_status status = text ? connect_late(launcher) : fail(TUTTI_ERR_MEMORY, "out of memory");
    int words = 0;
    for (int i = 0; status == TUTTI_OK && i < count; i++)
        words += append_program(text, &programs[i], i + 1, count, port);
    if (status == TUTTI_OK && (words > SPAWN_WORDS || strlen(text) == SPAWN_BYTES - 1))
        status = fail(TUTTI_ERR_ARGUMENT, "Hydra takes at most %d arguments and %d bytes", SPAWN_WORDS, SPAWN_BYTES);
    if (status == TUTTI_OK)
        status = exchange("spawn_result", pmi.timeout, text);
    free(text);
    return status;
}

static tutti_status parent_port(struct launcher *launcher, char name[TUTTI_PORT_NAME_BYTES])
{
    char value[WORD_BYTES];
    tutti_status status;
    if (!getenv("PMI_SPAWNED") || *name)
        return TUTTI_OK;
    if ((status = connect_late(launcher)) ||
        (status = request("get_result", pmi.timeout, "cmd=get kvsname=%s key=" PARENT_KEY "\n", pmi.kvsname)))
        return status;
    if (!find_value("value=", value) || strlen(value) >= TUTTI_PORT_NAME_BYTES)
        return fail(TUTTI_ERR_SYSTEM, "the launcher's PMI store gave a damaged copy of the parent's port");
    memcpy(name, value, strlen(value) + 1);
    return TUTTI_OK;
}

static int universe_size(struct launcher *launcher)
{
    char value[WORD_BYTES];
    bool is_given = connect_late(launcher) == TUTTI_OK &&
                    request("universe_size", pmi.timeout, "cmd=get_universe_size\n") == TUTTI_OK &&
                    find_value("size=", value);
    return is_given ? (int)strtol(value, NULL, 10) : 0;
}

const struct spawner hydra_spawner = {spawn, parent_port, universe_size};
