#include "boot/connector.h"

#include "boot/peer_info.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

static const double stagger_seconds = 0.1; /* between the first tries of successive paths */
static const double first_retry = 0.002, slowest_retry = 0.25;
static const double timeout_seconds = 4.5;      /* before a target whose paths all fail is unreachable */
static const double denied_timeout_seconds = 1; /* for another path to reach the right root, after a denial */
static const double longest_gap = 1;            /* between two turns, that counts toward those timeouts */

/* After the trusted path is refused, the others get this many tries. An exit must be known within a second. */
enum { RECHECKS = 5 };
static const double recheck_seconds = 0.1;

struct path {
    struct connector *connector;
    struct in6_addr ip;
    bool local, trusted;
    struct conn *conn;
    double due; /* the time of the next try */
    int failures;
    enum conn_error reason;
    int error;
};

struct connector {
    struct engine *engine;
    struct connect_target target;
    const struct key *key;
    enum conn_purpose purpose;
    connect_handler *handler;
    void *owner;
    struct timer timer, recheck_timer;
    double deadline, last_turn;
    int rechecks;         /* begun so far; RECHECKS + 1 once the last is over */
    bool blames_key_file; /* stays set, since the target may give up and then only refuse */
    bool is_behind_nat;   /* the target is, and has never answered: a refusal may be its host's, and no exit */

    bool has_only_own_addresses; /* all that the target advertises are this host's too */
    int path_count;
    struct path paths[ADDRESSES_MAX + 4];
};

static void stop(struct connector *connector)
{
    timer_cancel(&connector->timer);
    timer_cancel(&connector->recheck_timer);
    for (struct path *path = connector->paths; path < connector->paths + connector->path_count; path++) {
        conn_close(path->conn);
        path->conn = NULL;
    }
}

static void finish(struct connector *connector, enum connect_result result, struct conn *conn)
{
    stop(connector);
    connector->handler(connector->owner, result, conn);
}

static bool has_no_listener(const struct path *path)
{
    return path->failures && (path->reason == CONN_REFUSED || path->reason == CONN_WRONG_PROCESS);
}

static bool is_denied(const struct path *path)
{
    return path->failures && (path->reason == CONN_DENIED || path->reason == CONN_OTHER_FILE ||
                              path->reason == CONN_OTHER_USER || path->reason == CONN_OTHER_VERSION);
}

/* The kernel at the other end has accepted the connection, so the process there may only be stopped. */
static bool awaits_answer(const struct path *path)
{
    return path->conn && path->conn->connected;
}

/* Here CONNECT_OPEN means: keep trying. */
static enum connect_result evaluate(const struct connector *connector)
{
    bool none_listens = true, all_failed = true, is_rechecking = false;
    bool denied = false, may_admit = false, starved = false;
    for (const struct path *path = connector->paths; path < connector->paths + connector->path_count; path++) {
        bool no_listener = has_no_listener(path);
        if (no_listener && path->trusted && path->reason == CONN_WRONG_PROCESS)
            return CONNECT_GONE;
        if (path->reason == CONN_OTHER_USER && connector->target.process)
            return CONNECT_DENIED; /* do not fall back on TCP, which cannot check the user */
        is_rechecking |= !no_listener && (connector->rechecks <= RECHECKS || awaits_answer(path));
        none_listens &= no_listener;
        all_failed &= path->failures > 1 && !(awaits_answer(path) && !no_listener);
        denied |= is_denied(path);
        starved |= path->reason == CONN_STARVED;
        may_admit |= awaits_answer(path) && !is_denied(path) && path->reason != CONN_WRONG_PROCESS;
    }
    bool overdue = clock_now() > connector->deadline;
    if (!connector->target.process)
        return denied && overdue && !may_admit ? CONNECT_DENIED : CONNECT_OPEN;
    if ((none_listens && !connector->is_behind_nat) || (connector->rechecks && !is_rechecking))
        return CONNECT_GONE;
    if (!overdue || !all_failed)
        return CONNECT_OPEN;
    return denied ? CONNECT_DENIED : starved ? CONNECT_STARVED : CONNECT_UNREACHABLE;
}

/* Returns the time. try_paths() runs at least every slowest_retry, so a far longer gap is a pause of this process. No
 * path was tried in that pause, so the deadline is put off by it. */
static double begin_turn(struct connector *connector)
{
    double now = clock_now();
    connector->deadline += fmax(0, now - connector->last_turn - longest_gap);
    return connector->last_turn = now;
}

static void try_paths(struct timer *timer);

static void proceed(struct connector *connector)
{
    begin_turn(connector);
    enum connect_result result = evaluate(connector);
    if (result == CONNECT_OPEN)
        try_paths(&connector->timer);
    else
        finish(connector, result, NULL);
}

/* A refusal on the trusted path means that the process has exited, unless another path still reaches it. Those paths
 * may just have healed, so forget their failures, and reconnect rather than wait for the kernel's next SYN. */
static void recheck(struct timer *timer)
{
    struct connector *connector = container_of(timer, struct connector, recheck_timer);
    if (++connector->rechecks <= RECHECKS) {
        for (struct path *path = connector->paths; path < connector->paths + connector->path_count; path++) {
            if (path->trusted || path->local || awaits_answer(path))
                continue;
            conn_close(path->conn);
            path->conn = NULL;
            path->due = 0;
            if (connector->rechecks == 1)
                path->failures = 0;
        }
        timer_set(connector->engine, timer, recheck_seconds, recheck);
    }
    proceed(connector);
}

static void on_conn(struct conn *conn, void *message, size_t bytes)
{
    (void)bytes;
    struct path *path = conn->owner;
    struct connector *connector = path->connector;
    path->conn = NULL;
    if (message) {
        finish(connector, CONNECT_OPEN, conn);
        return;
    }
    double now = begin_turn(connector);
    path->due = now + fmin(ldexp(first_retry, path->failures), slowest_retry);
    if (!connector->target.process && connector->paths[0].local)
        path->due = connector->paths[0].due; /* so a root on this host is found by its Unix socket first */
    bool was_denied = is_denied(path);
    path->reason = conn->reason;
    path->error = conn->error;
    connector->blames_key_file |= conn->reason == CONN_OTHER_FILE;
    if (conn->reason == CONN_DROPPED || (!connector->target.process && conn->reason == CONN_REFUSED && !path->failures))
        connector->deadline = now + timeout_seconds;
    if (path->failures++ == 0 && path + 1 < connector->paths + connector->path_count && !path[1].failures)
        path[1].due = now;
    if (!connector->target.process && is_denied(path) && !was_denied)
        connector->deadline = fmax(connector->deadline, now + denied_timeout_seconds);
    conn_close(conn);
    if (path->trusted && path->reason == CONN_REFUSED && !connector->rechecks)
        recheck(&connector->recheck_timer);
    else
        proceed(connector);
}

static void try_path(struct connector *connector, struct path *path)
{
    union socket_address address;
    socklen_t length = path->local ? unix_address(connector->target.local_name, &address.local)
                                   : address_to_socket(&path->ip, connector->target.addresses.port, &address);
    struct conn_params params = {&address.any, length, connector->key, connector->purpose, connector->target.process,
                                 NULL};
    path->conn = conn_connect(connector->engine, &params, on_conn, path);
    path->due = clock_now() + slowest_retry;
}

static void try_paths(struct timer *timer)
{
    struct connector *connector = container_of(timer, struct connector, timer);
    double now = begin_turn(connector), next = now + slowest_retry;
    for (struct path *path = connector->paths; path < connector->paths + connector->path_count; path++) {
        if (!path->conn && path->due <= now)
            try_path(connector, path);
        if (!path->conn && path->due < next)
            next = path->due;
        bool has_listener = path->conn && path->conn->error != ECONNREFUSED; /* AF_UNIX fails at once */
        if (path->local && (!path->failures || path->reason == CONN_DROPPED || has_listener))
            break; /* no TCP while the Unix socket may work, or the peer would not get shared memory */
    }
    timer_set(connector->engine, timer, next - now, try_paths);
}

static void add_path(struct connector *connector, const struct in6_addr *ip, bool trusted)
{
    for (int i = 0; ip && i < connector->path_count; i++)
        if (!connector->paths[i].local && memcmp(&connector->paths[i].ip, ip, sizeof *ip) == 0)
            return;
    connector->paths[connector->path_count] = (struct path){
        .connector = connector,
        .ip = ip ? *ip : in6addr_any,
        .local = !ip,
        .trusted = trusted,
        .due = clock_now() + stagger_seconds * connector->path_count,
    };
    connector->path_count++;
}

/* The public address is tried only if ports can have been published there, or if no other leads off this host. It may
 * otherwise be a gateway or a load balancer, whose silence would hide an exit. */
static void add_public_path(struct connector *connector, const struct connect_target *target)
{
    const struct addresses *own = &connector->engine->self->addresses;
    const struct in6_addr *ip = &target->addresses.ips[PUBLIC_ADDRESS];
    bool is_same_host = own->has_public && IN6_ARE_ADDR_EQUAL(&own->ips[PUBLIC_ADDRESS], ip);
    if (!target->addresses.has_public || is_same_host ||
        !(connector->engine->settings.port_range.first || connector->has_only_own_addresses))
        return;
    add_path(connector, ip, false);
    connector->is_behind_nat = !target->trusted;
}

static void add_network_paths(struct connector *connector, const struct connect_target *target)
{
    enum address_locality locality[ADDRESSES_MAX];
    struct in6_addr loopback = addresses_locality(connector->engine, &target->addresses, locality);
    if (target->trusted)
        add_path(connector, target->trusted, true);
    if (target->loopback || !target->addresses.count)
        add_path(connector, &loopback, false);

    /* For a known process, skip this host's own addresses, like docker0's: they lead where loopback does. */
    for (int wanted = target->process ? ADDRESS_ON_SUBNET : ADDRESS_OWN; wanted >= ADDRESS_ROUTED; wanted--)
        for (int i = 0; i < target->addresses.count; i++)
            if ((int)locality[i] == wanted)
                add_path(connector, &target->addresses.ips[i], false);
    connector->has_only_own_addresses = target->process && target->addresses.count;
    for (int i = 0; i < target->addresses.count; i++)
        connector->has_only_own_addresses &= locality[i] == ADDRESS_OWN;
    add_public_path(connector, target);
    if (!connector->path_count)
        add_path(connector, &loopback, false);
}

struct connector *connector_start(struct engine *engine, const struct connect_target *target, const struct key *key,
                                  enum conn_purpose purpose, connect_handler *handler, void *owner)
{
    struct connector *connector = malloc(sizeof *connector);
    if (!connector)
        return NULL;
    double now = clock_now();
    *connector = (struct connector){
        engine, *target, key, purpose, handler, owner, .deadline = now + timeout_seconds, .last_turn = now};
    if (target->local_name)
        add_path(connector, NULL, false);
    if (target->addresses.port || !target->local_name)
        add_network_paths(connector, target);
    try_paths(&connector->timer);
    return connector;
}

bool connector_is_accepted(const struct connector *connector)
{
    for (const struct path *path = connector->paths; path < connector->paths + connector->path_count; path++)
        if (awaits_answer(path) && !has_no_listener(path) && !is_denied(path))
            return true;
    return false;
}

void connector_describe(const struct connector *connector, char *text, size_t capacity)
{
    static const char *const reasons[] = {
        [CONN_REFUSED] = "refused",
        [CONN_WRONG_PROCESS] = "another process answers",
        [CONN_DENIED] = "it has another secret, so it is another job's, or TUTTI_SECRET differs",
        [CONN_OTHER_FILE] = "it answers, but no key is proved",
        [CONN_OTHER_USER] = "it is another user's process, and the two have no TUTTI_SECRET",
        [CONN_OTHER_VERSION] = "it runs a version of Tutti that cannot talk to this one",
        [CONN_DROPPED] = "closed with no answer",
    };
    for (const struct path *path = connector->paths; path < connector->paths + connector->path_count; path++) {
        char address[ADDRESS_TEXT_BYTES];
        text_append(text, capacity, "%s%s: ", path == connector->paths ? "tried " : "; ",
                    path->local ? "its local socket"
                                : address_text(&path->ip, connector->target.addresses.port, address));
        errno = path->error;
        if (!path->failures)
            text_append(text, capacity, "%s", path->conn ? "no answer" : "not yet");
        else if (path->reason == CONN_UNREACHABLE || path->reason == CONN_STARVED)
            text_append(text, capacity, "%m");
        else
            text_append(text, capacity, "%s", reasons[path->reason]);
    }
    if (!connector->target.process && !connector->target.addresses.port)
        text_append(text, capacity, ", as it also would if its user or TUTTI_SECRET differed");
    if (connector->blames_key_file) {
        text_append(text, capacity, ": ");
        key_describe_file(connector->engine, text, capacity);
    }
    char ip[INET6_ADDRSTRLEN];
    address_ip_text(connector->target.addresses.ips, ip);
    if (connector->target.process && addresses_are_loopback(&connector->target.addresses))
        text_append(text, capacity, "; its SOCKET_IFNAME setting names only loopback, which no other host can reach");
    else if (connector->is_behind_nat)
        text_append(text, capacity,
                    "; it is at %s behind NAT, as in a container, so set TUTTI_PORT_RANGE and publish those ports", ip);
    else if (connector->has_only_own_addresses && connector->purpose == CONN_BOOTSTRAP)
        text_append(text, capacity,
                    "; its address, %s, is this host's too: a container on another host needs TUTTI_PUBLIC_ADDRESS",
                    ip);
}

void connector_destroy(struct connector *connector)
{
    if (connector)
        stop(connector);
    free(connector);
}
