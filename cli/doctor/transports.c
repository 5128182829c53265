/* Ping-pongs over each transport in turn. A process's transports are fixed when it starts the library, and a fabric's
 * library may crash or hang. So each end is a new process, called a probe, that has only that transport. */
#include "doctor.h"

#include <errno.h>
#include <math.h>
#include <signal.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

enum { PROBE_SECONDS = 25, MAX_NAMED = 4 };
static const char probe_timeout[] = "10";

static const struct transport {
    const char *name, *advice;
} transports[] = {
    {"shm", "Ranks of a host need Unix sockets and memfd_create; check the container's filter, or leave shm out of "
            "TUTTI_TRANSPORTS."},
    {"tcp", "Check routes and firewalls, or choose another network with TUTTI_SOCKET_IFNAME."},
    {"ofi", "FI_LOG_LEVEL=warn and fi_pingpong tell more. Check the ports and `ulimit -l`, or leave ofi out of "
            "TUTTI_TRANSPORTS."},
    {"ucx", "UCX_LOG_LEVEL=info and ucx_perftest tell more. Check the ports and `ulimit -l`, or leave ucx out of "
            "TUTTI_TRANSPORTS."},
};

/* A probe talks to its parent through a socket on its standard input. It sends a message with a new id, receives a
 * message with the pair's id and its rank, and sends a message with the result. */
struct message {
    tutti_id id;
    int rank;
    struct measurement measurement;
    char error[1024];
};

static bool send_message(int socket, const struct message *message)
{
    return send(socket, message, sizeof *message, MSG_NOSIGNAL) == sizeof *message;
}

static bool receive_message(int socket, struct message *message)
{
    return recv(socket, message, sizeof *message, 0) == sizeof *message;
}

/* ---- The probe ---- */

static void check_transport_used(const char *transport, struct message *message)
{
    json_t *sent = sum_counters(json_object(), "rail_sent_bytes", "link");
    if (strcmp(transport, "shm") != 0 && cli_json_number(sent, "tcp") > cli_json_number(sent, transport))
        snprintf(message->error, sizeof message->error, "the data went over tcp instead");
    json_decref(sent);
}

int probe_main(const char *transport)
{
    struct message message = {0};
    tutti_comm *pair = NULL;
    signal(SIGALRM, SIG_DFL);
    alarm(PROBE_SECONDS);
    setenv("TUTTI_TRANSPORTS", transport, true);
    setenv("TUTTI_TIMEOUT", probe_timeout, true);
    if (tutti_id_create(&message.id) != TUTTI_OK)
        snprintf(message.error, sizeof message.error, "%s", tutti_last_error());
    if (!send_message(STDIN_FILENO, &message))
        cli_usage_error("--probe is for the processes that the doctor starts");
    if (!receive_message(STDIN_FILENO, &message))
        return CLI_FAILURE;
    if (tutti_comm_init(&pair, &message.id, message.rank, 2, NULL) != TUTTI_OK ||
        ping_pong(pair, &message.measurement) != TUTTI_OK)
        snprintf(message.error, sizeof message.error, "%s", tutti_last_error());
    else if (message.rank == 0)
        check_transport_used(transport, &message);
    send_message(STDIN_FILENO, &message);
    tutti_comm_destroy(pair);
    return 0;
}

/* ---- The probe's parent ---- */

struct probe {
    pid_t pid;
    int socket;
    struct message message; /* the last one received */
};

static void start_probe(struct probe *probe, const char *transport)
{
    char *const argv[] = {"tutti", "doctor", "--probe", (char *)transport, NULL};
    posix_spawn_file_actions_t actions;
    int ends[2] = {-1, -1}, error = socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) ? errno : 0;
    if (!error) {
        posix_spawn_file_actions_init(&actions);
        posix_spawn_file_actions_adddup2(&actions, ends[1], STDIN_FILENO);
        posix_spawn_file_actions_adddup2(&actions, STDERR_FILENO, STDOUT_FILENO);
        error = posix_spawn(&probe->pid, "/proc/self/exe", &actions, NULL, argv, environ);
        posix_spawn_file_actions_destroy(&actions);
        close(ends[1]);
    }
    probe->socket = ends[0];
    if (error)
        snprintf(probe->message.error, sizeof probe->message.error, "cannot start a process: %s", strerror(error));
}

static int reap_probe(struct probe *probe)
{
    int status = 0;
    if (probe->socket >= 0)
        close(probe->socket);
    if (probe->pid > 0)
        waitpid(probe->pid, &status, 0);
    probe->socket = -1;
    probe->pid = 0;
    return status;
}

static void receive_from_probe(struct probe *probe)
{
    struct message *message = &probe->message;
    if (probe->pid <= 0 || *message->error || receive_message(probe->socket, message))
        return;
    int status = reap_probe(probe), signal = WIFSIGNALED(status) ? WTERMSIG(status) : 0;
    if (signal == SIGALRM)
        snprintf(message->error, sizeof message->error, "the process that tried it hung for %d s", PROBE_SECONDS);
    else if (signal)
        snprintf(message->error, sizeof message->error, "the process that tried it was killed by signal %d (%s)",
                 signal, strsignal(signal));
    else
        snprintf(message->error, sizeof message->error, "the process that tried it exited with status %d",
                 WEXITSTATUS(status));
}

/* Receives a message from each local probe, and gives both ranks the messages of both probes. */
static tutti_status exchange_messages(tutti_comm *world, const int ranks[2], struct probe probes[2])
{
    tutti_status status = TUTTI_OK;
    for (int end = 0; end < 2; end++)
        receive_from_probe(&probes[end]);
    for (int end = 0; end < 2 && ranks[0] != ranks[1] && status == TUTTI_OK; end++) {
        struct message *message = &probes[end].message;
        status = ranks[end] == tutti_comm_rank(world)
                     ? tutti_send(world, message, sizeof *message, TUTTI_UINT8, ranks[!end], 0, NULL)
                     : tutti_recv(world, message, sizeof *message, TUTTI_UINT8, ranks[end], 0, NULL, NULL);
    }
    return status;
}

/* Each of the two ranks, which may be the same, starts a probe. ranks[0] appends the result to `results`. */
static tutti_status probe_pair(tutti_comm *world, const char *transport, const int ranks[2], json_t *results)
{
    struct probe probes[2] = {{.socket = -1}, {.socket = -1}};
    const struct message *first = &probes[0].message, *second = &probes[1].message;
    for (int end = 0; end < 2; end++)
        if (ranks[end] == tutti_comm_rank(world))
            start_probe(&probes[end], transport);
    tutti_status status = exchange_messages(world, ranks, probes);
    if (status == TUTTI_OK && !*first->error && !*second->error) {
        for (int end = 0; end < 2; end++)
            if (probes[end].pid > 0)
                send_message(probes[end].socket, &(struct message){.id = first->id, .rank = end});
        status = exchange_messages(world, ranks, probes);
    }
    /* If a probe died, report that rather than the error which its death caused in the other probe. */
    bool blames_second = !*first->error || strstr(second->error, "the process that");
    if (ranks[0] == tutti_comm_rank(world))
        json_array_append_new(results, json_pack("{si si sf sf so}", "from", ranks[blames_second && *second->error],
                                                 "to", ranks[!(blames_second && *second->error)], "latency",
                                                 isfinite(first->measurement.latency) ? first->measurement.latency : 0,
                                                 "bandwidth", first->measurement.bandwidth, "error",
                                                 cli_json_string(blames_second ? second->error : first->error)));
    for (int end = 0; end < 2; end++)
        reap_probe(&probes[end]);
    return status;
}

/* Pairs each host's two lowest ranks, or its only rank with itself. */
static tutti_status probe_within_hosts(tutti_comm *world, const char *transport, const int *leaders, json_t *results)
{
    int rank = tutti_comm_rank(world), host = tutti_comm_host(world, rank), ranks[2] = {leaders[host], leaders[host]};
    for (int other = tutti_comm_size(world) - 1; other > ranks[0]; other--)
        ranks[1] = tutti_comm_host(world, other) == host ? other : ranks[1];
    return rank == ranks[0] || rank == ranks[1] ? probe_pair(world, transport, ranks, results) : TUTTI_OK;
}

/* Pairs each even host with the next. With an odd number of hosts, the last is paired with host 0. */
static tutti_status probe_across_hosts(tutti_comm *world, const char *transport, const int *leaders, int hosts,
                                       json_t *results)
{
    tutti_status status = TUTTI_OK;
    for (int host = 0; host < hosts && status == TUTTI_OK; host += 2) {
        int ranks[2] = {leaders[host], leaders[(host + 1) % hosts]};
        if (tutti_comm_rank(world) == ranks[0] || tutti_comm_rank(world) == ranks[1])
            status = probe_pair(world, transport, ranks, results);
    }
    return status;
}

static void report_failure(json_t *findings, const struct transport *transport, const json_t *result,
                           const char *const *names, bool advises)
{
    const char *error = cli_json_text(result, "error"), *here = names[(int)cli_json_number(result, "from")],
               *there = names[(int)cli_json_number(result, "to")];
    bool is_within = strcmp(here, there) == 0;
    if (strstr(error, "TUTTI_PORT_RANGE"))
        add_finding(findings, LEVEL_WARNING, "transport",
                    advises ? "The doctor needs two more ports on each host than a job does." : "",
                    "%s was not tried on %s: %s", transport->name, here, error);
    else
        add_finding(findings, LEVEL_PROBLEM, "transport", advises ? transport->advice : "", "%s fails %s %s%s%s: %s",
                    transport->name, is_within ? "on" : "between", here, is_within ? "" : " and ",
                    is_within ? "" : there, error);
}

static void report_results(json_t *findings, const struct transport *transport, const json_t *reports,
                           const char *const *names, bool is_across)
{
    int working = 0, failing = 0;
    double latency = 0, bandwidth = INFINITY;
    for (size_t rank = 0; rank < json_array_size(reports); rank++) {
        const json_t *result = json_array_get(json_array_get(reports, rank), 0);
        if (*cli_json_text(result, "error") && failing++ < MAX_NAMED)
            report_failure(findings, transport, result, names, failing == 1);
        if (!result || *cli_json_text(result, "error"))
            continue;
        working++;
        latency = fmax(latency, cli_json_number(result, "latency"));
        bandwidth = fmin(bandwidth, cli_json_number(result, "bandwidth"));
    }
    if (failing > MAX_NAMED)
        add_finding(findings, LEVEL_WARNING, "transport", "", "and likewise for %d more pairs", failing - MAX_NAMED);
    char *pairs = working > 1 ? cli_format(", at worst of %d pairs", working) : NULL;
    if (working)
        add_finding(findings, LEVEL_OK, "transport", "", "%s has %.3g Gbit/s and %.*f us %s%s", transport->name,
                    gbits(bandwidth), latency < 10e-6, latency * 1e6, is_across ? "between hosts" : "within a host",
                    pairs ? pairs : "");
    free(pairs);
}

tutti_status check_transports(json_t *findings, const json_t *facts, const char *const *host_names, tutti_comm *world)
{
    uint8_t is_on[CLI_COUNT(transports)];
    for (size_t i = 0; i < CLI_COUNT(transports); i++)
        is_on[i] = strcmp(cli_json_text(facts, transports[i].name), "on") == 0;
    tutti_status status = tutti_allreduce(world, is_on, is_on, sizeof is_on, TUTTI_UINT8, TUTTI_MIN, NULL);
    tutti_comm_set_timeout(world, 4 * PROBE_SECONDS); /* a rank may wait for two hung probes in turn */

    int hosts, *leaders = find_node_leaders(world, &hosts);
    for (size_t i = 0; i < CLI_COUNT(transports) && status == TUTTI_OK; i++) {
        if (!is_on[i])
            continue;
        const char *name = transports[i].name;
        bool is_across = hosts > 1 && strcmp(name, "shm") != 0;
        json_t *results = json_array(), *reports = json_array();
        status = is_across ? probe_across_hosts(world, name, leaders, hosts, results)
                           : probe_within_hosts(world, name, leaders, results);
        if (status == TUTTI_OK && (status = gather_json(world, results, reports)) == TUTTI_OK)
            status = tutti_barrier(world, NULL);
        report_results(findings, &transports[i], reports, host_names, is_across);
        json_decref(reports);
        json_decref(results);
    }
    free(leaders);
    return status;
}
