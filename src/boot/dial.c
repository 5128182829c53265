#include "boot/dial.h"

#include "base/wait.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

static const double head_start = 0.1; /* of each path over the next */
static const double first_retry = 0.002, slowest_retry = 0.25;
static const double patience = 4.5;         /* with paths that all fail */
static const double patience_if_denied = 1; /* at a known address, for another path to lead to the right process */

/* Once a trusted path is refused, the others get this many fresh tries. An exit must still be known within a second. */
enum { APPEALS = 5 };
static const double appeal_seconds = 0.1;

struct path {
    struct dial *dial;
    struct in6_addr ip;
    bool local, trusted;
    struct wire *wire;
    double due; /* of its next try */
    int failures;
    enum wire_fault fault;
    int error;
};

struct dial {
    struct dial_target target;
    const struct key *key;
    enum wire_purpose purpose;
    dial_handler *handler;
    void *owner;
    struct timer timer, appeal_timer;
    double hopeful_until;
    int appeals; /* begun so far; one more than APPEALS once the last is over */
    int path_count;
    struct path paths[ADDRESSES_MAX + 4];
};

static void stop(struct dial *dial)
{
    timer_cancel(&dial->timer);
    timer_cancel(&dial->appeal_timer);
    for (struct path *path = dial->paths; path < dial->paths + dial->path_count; path++) {
        wire_close(path->wire);
        path->wire = NULL;
    }
}

static void finish(struct dial *dial, enum dial_result result, struct wire *wire)
{
    stop(dial);
    dial->handler(dial->owner, result, wire);
}

static bool is_vacant(const struct path *path)
{
    return path->failures && (path->fault == WIRE_REFUSED || path->fault == WIRE_STRANGER);
}

static bool is_denied(const struct path *path)
{
    return path->failures && (path->fault == WIRE_DENIED || path->fault == WIRE_OTHER_FILE ||
                              path->fault == WIRE_OTHER_USER || path->fault == WIRE_OTHER_VERSION);
}

/* DIAL_OPEN here means that it may yet open. */
static enum dial_result judge(const struct dial *dial)
{
    bool all_vacant = true, all_failed = true, denied = false, is_appealing = false;
    for (const struct path *path = dial->paths; path < dial->paths + dial->path_count; path++) {
        bool vacant = is_vacant(path);
        if (vacant && path->trusted && path->fault == WIRE_STRANGER)
            return DIAL_GONE;
        if (path->fault == WIRE_OTHER_USER && dial->target.process)
            return DIAL_DENIED; /* the network would hide whose it is */
        is_appealing |= !vacant && (dial->appeals <= APPEALS || (path->wire && path->wire->connected));
        all_vacant &= vacant;
        all_failed &= path->failures > 1 && !(path->wire && path->wire->connected && !vacant);
        denied |= is_denied(path);
    }
    bool overdue = clock_now() > dial->hopeful_until;
    if (!dial->target.process)
        return denied && overdue ? DIAL_DENIED : DIAL_OPEN;
    if (all_vacant || (dial->appeals && !is_appealing))
        return DIAL_GONE;
    return !overdue || !all_failed ? DIAL_OPEN : denied ? DIAL_DENIED : DIAL_UNREACHABLE;
}

static void try_paths(struct timer *timer);

static void proceed(struct dial *dial)
{
    enum dial_result result = judge(dial);
    if (result == DIAL_OPEN)
        try_paths(&dial->timer);
    else
        finish(dial, result, NULL);
}

/* The process has exited, unless it is only the trusted path that refuses. Any other that leads to it would show that.
 * Those may have healed just now, so earlier failures do not count, and the kernel's next SYN would come too late. */
static void appeal(struct timer *timer)
{
    struct dial *dial = container_of(timer, struct dial, appeal_timer);
    if (++dial->appeals <= APPEALS) {
        for (struct path *path = dial->paths; path < dial->paths + dial->path_count; path++) {
            if (path->trusted || path->local || (path->wire && path->wire->connected))
                continue;
            wire_close(path->wire);
            path->wire = NULL;
            path->due = 0;
            if (dial->appeals == 1)
                path->failures = 0;
        }
        timer_set(timer, appeal_seconds, appeal);
    }
    proceed(dial);
}

static void on_wire(struct wire *wire, void *message, size_t bytes)
{
    (void)bytes;
    struct path *path = wire->owner;
    struct dial *dial = path->dial;
    path->wire = NULL;
    if (message) {
        finish(dial, DIAL_OPEN, wire);
        return;
    }
    double now = clock_now(), pause = first_retry * (1 << (path->failures < 8 ? path->failures : 8));
    path->due = now + (pause < slowest_retry ? pause : slowest_retry);
    if (!dial->target.process && dial->paths[0].local)
        path->due = dial->paths[0].due; /* a root that opens on this host is then found by its Unix socket */
    bool was_denied = is_denied(path);
    path->fault = wire->fault;
    path->error = wire->error;
    if (wire->fault == WIRE_DROPPED || (!dial->target.process && wire->fault == WIRE_REFUSED && !path->failures))
        dial->hopeful_until = now + patience;
    if (path->failures++ == 0 && path + 1 < dial->paths + dial->path_count && !path[1].failures)
        path[1].due = now;
    if (!dial->target.process && is_denied(path) && !was_denied)
        dial->hopeful_until = fmax(dial->hopeful_until, now + patience_if_denied);
    wire_close(wire);
    if (path->trusted && path->fault == WIRE_REFUSED && !dial->appeals)
        appeal(&dial->appeal_timer);
    else
        proceed(dial);
}

static void try_path(struct dial *dial, struct path *path)
{
    union {
        union socket_address network;
        struct sockaddr_un local;
    } address;
    socklen_t length = path->local ? local_address(dial->target.local_name, &address.local)
                                   : address_to_socket(&path->ip, dial->target.addresses.port, &address.network);
    struct wire_call call = {&address.network.any, length, dial->key, dial->purpose, dial->target.process, NULL};
    path->wire = wire_connect(&call, on_wire, path);
    path->due = clock_now() + slowest_retry;
}

static void try_paths(struct timer *timer)
{
    struct dial *dial = container_of(timer, struct dial, timer);
    double now = clock_now(), next = now + slowest_retry;
    for (struct path *path = dial->paths; path < dial->paths + dial->path_count; path++) {
        if (!path->wire && path->due <= now)
            try_path(dial, path);
        if (!path->wire && path->due < next)
            next = path->due;
        bool has_listener = path->wire && path->wire->error != ECONNREFUSED; /* connect() tells at once, locally */
        if (path->local && (!path->failures || path->fault == WIRE_DROPPED || has_listener))
            break; /* shared memory must not lose a race to the network */
    }
    timer_set(timer, next - now, try_paths);
}

static void add_path(struct dial *dial, const struct in6_addr *ip, bool trusted)
{
    for (int i = 0; ip && i < dial->path_count; i++)
        if (!dial->paths[i].local && memcmp(&dial->paths[i].ip, ip, sizeof *ip) == 0)
            return;
    dial->paths[dial->path_count] = (struct path){
        .dial = dial,
        .ip = ip ? *ip : in6addr_any,
        .local = !ip,
        .trusted = trusted,
        .due = clock_now() + head_start * dial->path_count,
    };
    dial->path_count++;
}

static void add_network_paths(struct dial *dial, const struct dial_target *target)
{
    enum address_nearness nearness[ADDRESSES_MAX];
    struct in6_addr loopback = addresses_rate(&target->addresses, nearness);
    if (target->trusted)
        add_path(dial, target->trusted, true);
    if (target->loopback || !target->addresses.count)
        add_path(dial, &loopback, false);

    /* An address of our own leads where loopback does: every host's docker0 has the same. */
    for (int wanted = target->process ? ADDRESS_NEAR : ADDRESS_OWN; wanted >= ADDRESS_FAR; wanted--)
        for (int i = 0; i < target->addresses.count; i++)
            if ((int)nearness[i] == wanted)
                add_path(dial, &target->addresses.ips[i], false);
    if (!dial->path_count)
        add_path(dial, &loopback, false);
}

struct dial *dial_start(const struct dial_target *target, const struct key *key, enum wire_purpose purpose,
                        dial_handler *handler, void *owner)
{
    struct dial *dial = malloc(sizeof *dial);
    if (!dial)
        return NULL;
    *dial = (struct dial){*target, key, purpose, handler, owner, .hopeful_until = clock_now() + patience};
    if (target->local_name)
        add_path(dial, NULL, false);
    if (target->addresses.port || !target->local_name)
        add_network_paths(dial, target);
    try_paths(&dial->timer);
    return dial;
}

void dial_describe(const struct dial *dial, char *text, size_t capacity)
{
    static const char *const faults[] = {
        [WIRE_REFUSED] = "refused",
        [WIRE_STRANGER] = "another process answers",
        [WIRE_DENIED] = "it has another secret, so it is another job's, or TUTTI_SECRET differs",
        [WIRE_OTHER_FILE] = "it answers, but no key is proved",
        [WIRE_OTHER_USER] = "it is another user's process, and the two have no TUTTI_SECRET",
        [WIRE_OTHER_VERSION] = "it runs a version of Tutti that cannot talk to this one",
        [WIRE_DROPPED] = "closed with no answer",
    };
    bool blames_key_file = false;
    for (const struct path *path = dial->paths; path < dial->paths + dial->path_count; path++) {
        char address[ADDRESS_TEXT_BYTES];
        blames_key_file |= path->fault == WIRE_OTHER_FILE;
        text_append(text, capacity, "%s%s: ", path == dial->paths ? "tried " : "; ",
                    path->local ? "its local socket" : address_text(&path->ip, dial->target.addresses.port, address));
        errno = path->error;
        if (!path->failures)
            text_append(text, capacity, "%s", path->wire ? "no answer" : "not yet");
        else if (path->fault == WIRE_UNREACHABLE)
            text_append(text, capacity, "%m");
        else
            text_append(text, capacity, "%s", faults[path->fault]);
    }
    if (!dial->target.process && !dial->target.addresses.port)
        text_append(text, capacity, ", as it also would if its user or TUTTI_SECRET differed");
    if (blames_key_file) {
        text_append(text, capacity, ": ");
        key_describe_file(text, capacity);
    }
    if (dial->target.process && addresses_are_loopback(&dial->target.addresses))
        text_append(text, capacity, "; its SOCKET_IFNAME setting names only loopback, which no other host can reach");
}

void dial_destroy(struct dial *dial)
{
    if (dial)
        stop(dial);
    free(dial);
}
