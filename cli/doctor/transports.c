/* Ping-pongs each transport in turn. A process's transports are fixed when it starts the library, and a fabric's
 * library may crash or hang, so each end is played by a new process that has that transport alone. */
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

enum { PLAYER_SECONDS = 25, MOST_NAMED = 4 };
static const char player_patience[] = "10";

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

/* A player sends one when it is ready, gets one with the id and its rank, and sends one when it is done. Its standard
 * input is the socket for both ways. */
struct word {
    tutti_id id;
    int rank;
    struct reading reading;
    char error[1024];
};

static bool say(int socket, const struct word *word)
{
    return send(socket, word, sizeof *word, MSG_NOSIGNAL) == sizeof *word;
}

static bool hear(int socket, struct word *word)
{
    return recv(socket, word, sizeof *word, 0) == sizeof *word;
}

/* ---- The player ---- */

static void check_carrier(const char *transport, struct word *word)
{
    json_t *sent = sum_counters(json_object(), "rail_sent_bytes", "link");
    if (strcmp(transport, "shm") != 0 && cli_json_number(sent, "tcp") > cli_json_number(sent, transport))
        snprintf(word->error, sizeof word->error, "the data went over tcp instead");
    json_decref(sent);
}

int player_main(const char *transport)
{
    struct word word = {0};
    tutti_comm *pair = NULL;
    signal(SIGALRM, SIG_DFL);
    alarm(PLAYER_SECONDS);
    setenv("TUTTI_TRANSPORTS", transport, true);
    setenv("TUTTI_TIMEOUT", player_patience, true);
    if (tutti_id_create(&word.id) != TUTTI_OK)
        snprintf(word.error, sizeof word.error, "%s", tutti_last_error());
    if (!say(STDIN_FILENO, &word))
        cli_usage_error("--play is for the processes that the doctor starts");
    if (!hear(STDIN_FILENO, &word))
        return CLI_FAILURE;
    if (tutti_comm_init(&pair, &word.id, word.rank, 2, NULL) != TUTTI_OK || ping_pong(pair, &word.reading) != TUTTI_OK)
        snprintf(word.error, sizeof word.error, "%s", tutti_last_error());
    else if (word.rank == 0)
        check_carrier(transport, &word);
    say(STDIN_FILENO, &word);
    tutti_comm_destroy(pair);
    return 0;
}

/* ---- The rank that starts it ---- */

struct player {
    pid_t pid;
    int socket;
    struct word word; /* its last */
};

static void start_player(struct player *player, const char *transport)
{
    char *const words[] = {"tutti", "doctor", "--play", (char *)transport, NULL};
    posix_spawn_file_actions_t actions;
    int ends[2] = {-1, -1}, error = socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) ? errno : 0;
    if (!error) {
        posix_spawn_file_actions_init(&actions);
        posix_spawn_file_actions_adddup2(&actions, ends[1], STDIN_FILENO);
        posix_spawn_file_actions_adddup2(&actions, STDERR_FILENO, STDOUT_FILENO);
        error = posix_spawn(&player->pid, "/proc/self/exe", &actions, NULL, words, environ);
        posix_spawn_file_actions_destroy(&actions);
        close(ends[1]);
    }
    player->socket = ends[0];
    if (error)
        snprintf(player->word.error, sizeof player->word.error, "cannot start a process: %s", strerror(error));
}

static int end_player(struct player *player)
{
    int status = 0;
    if (player->socket >= 0)
        close(player->socket);
    if (player->pid > 0)
        waitpid(player->pid, &status, 0);
    player->socket = -1;
    player->pid = 0;
    return status;
}

static void listen_to(struct player *player)
{
    struct word *word = &player->word;
    if (player->pid <= 0 || *word->error || hear(player->socket, word))
        return;
    int status = end_player(player), signal = WIFSIGNALED(status) ? WTERMSIG(status) : 0;
    if (signal == SIGALRM)
        snprintf(word->error, sizeof word->error, "the process that tried it hung for %d s", PLAYER_SECONDS);
    else if (signal)
        snprintf(word->error, sizeof word->error, "the process that tried it was killed by signal %d (%s)", signal,
                 strsignal(signal));
    else
        snprintf(word->error, sizeof word->error, "the process that tried it exited with status %d",
                 WEXITSTATUS(status));
}

/* Gives both ranks the last words of both players. */
static tutti_status exchange(tutti_comm *world, const int ranks[2], struct player players[2])
{
    tutti_status status = TUTTI_OK;
    for (int end = 0; end < 2; end++)
        listen_to(&players[end]);
    for (int end = 0; end < 2 && ranks[0] != ranks[1] && status == TUTTI_OK; end++) {
        struct word *word = &players[end].word;
        status = ranks[end] == tutti_comm_rank(world)
                     ? tutti_send(world, word, sizeof *word, TUTTI_UINT8, ranks[!end], 0, NULL)
                     : tutti_recv(world, word, sizeof *word, TUTTI_UINT8, ranks[end], 0, NULL, NULL);
    }
    return status;
}

/* The ranks may be the same. The first appends to `results`. */
static tutti_status play(tutti_comm *world, const char *transport, const int ranks[2], json_t *results)
{
    struct player players[2] = {{.socket = -1}, {.socket = -1}};
    const struct word *first = &players[0].word, *second = &players[1].word;
    for (int end = 0; end < 2; end++)
        if (ranks[end] == tutti_comm_rank(world))
            start_player(&players[end], transport);
    tutti_status status = exchange(world, ranks, players);
    if (status == TUTTI_OK && !*first->error && !*second->error) {
        for (int end = 0; end < 2; end++)
            if (players[end].pid > 0)
                say(players[end].socket, &(struct word){.id = first->id, .rank = end});
        status = exchange(world, ranks, players);
    }
    /* The end of a process is the cause of what its peer reports. */
    bool blames_second = !*first->error || strstr(second->error, "the process that");
    if (ranks[0] == tutti_comm_rank(world))
        json_array_append_new(results, json_pack("{si si sf sf so}", "from", ranks[blames_second && *second->error],
                                                 "to", ranks[!(blames_second && *second->error)], "latency",
                                                 isfinite(first->reading.latency) ? first->reading.latency : 0,
                                                 "bandwidth", first->reading.bandwidth, "error",
                                                 cli_json_string(blames_second ? second->error : first->error)));
    for (int end = 0; end < 2; end++)
        end_player(&players[end]);
    return status;
}

/* Each host's first two ranks, or its only one with itself. */
static tutti_status play_within_hosts(tutti_comm *world, const char *transport, const int *firsts, json_t *results)
{
    int rank = tutti_comm_rank(world), host = tutti_comm_host(world, rank), ranks[2] = {firsts[host], firsts[host]};
    for (int other = tutti_comm_size(world) - 1; other > ranks[0]; other--)
        ranks[1] = tutti_comm_host(world, other) == host ? other : ranks[1];
    return rank == ranks[0] || rank == ranks[1] ? play(world, transport, ranks, results) : TUTTI_OK;
}

/* Each even host with the next, where the last may be left with host 0. */
static tutti_status play_across_hosts(tutti_comm *world, const char *transport, const int *firsts, int hosts,
                                      json_t *results)
{
    tutti_status status = TUTTI_OK;
    for (int host = 0; host < hosts && status == TUTTI_OK; host += 2) {
        int ranks[2] = {firsts[host], firsts[(host + 1) % hosts]};
        if (tutti_comm_rank(world) == ranks[0] || tutti_comm_rank(world) == ranks[1])
            status = play(world, transport, ranks, results);
    }
    return status;
}

static void name_failure(json_t *findings, const struct transport *transport, const json_t *result,
                         const char *const *names, bool advises)
{
    const char *error = cli_json_text(result, "error"), *here = names[(int)cli_json_number(result, "from")],
               *there = names[(int)cli_json_number(result, "to")];
    bool is_within = strcmp(here, there) == 0;
    if (strstr(error, "TUTTI_PORT_RANGE"))
        find(findings, WARNING, "transport",
             advises ? "The doctor needs two more ports on each host than a job does." : "",
             "%s was not tried on %s: %s", transport->name, here, error);
    else
        find(findings, PROBLEM, "transport", advises ? transport->advice : "", "%s fails %s %s%s%s: %s",
             transport->name, is_within ? "on" : "between", here, is_within ? "" : " and ", is_within ? "" : there,
             error);
}

static void judge(json_t *findings, const struct transport *transport, const json_t *charts, const char *const *names,
                  bool is_across)
{
    int working = 0, failing = 0;
    double latency = 0, bandwidth = INFINITY;
    for (size_t rank = 0; rank < json_array_size(charts); rank++) {
        const json_t *result = json_array_get(json_array_get(charts, rank), 0);
        if (*cli_json_text(result, "error") && failing++ < MOST_NAMED)
            name_failure(findings, transport, result, names, failing == 1);
        if (!result || *cli_json_text(result, "error"))
            continue;
        working++;
        latency = fmax(latency, cli_json_number(result, "latency"));
        bandwidth = fmin(bandwidth, cli_json_number(result, "bandwidth"));
    }
    if (failing > MOST_NAMED)
        find(findings, WARNING, "transport", "", "and likewise for %d more pairs", failing - MOST_NAMED);
    char *pairs = working > 1 ? cli_format(", at worst of %d pairs", working) : NULL;
    if (working)
        find(findings, FINE, "transport", "", "%s has %.3g Gbit/s and %.*f us %s%s", transport->name, gbits(bandwidth),
             latency < 10e-6, latency * 1e6, is_across ? "between hosts" : "within a host", pairs ? pairs : "");
    free(pairs);
}

tutti_status examine_transports(json_t *findings, const json_t *facts, const char *const *host_names, tutti_comm *world)
{
    uint8_t is_on[CLI_COUNT(transports)];
    for (size_t i = 0; i < CLI_COUNT(transports); i++)
        is_on[i] = strcmp(cli_json_text(facts, transports[i].name), "on") == 0;
    tutti_status status = tutti_allreduce(world, is_on, is_on, sizeof is_on, TUTTI_UINT8, TUTTI_MIN, NULL);
    tutti_comm_set_timeout(world, 4 * PLAYER_SECONDS); /* a rank may wait for two players that hang, in turn */

    int hosts, *firsts = find_firsts(world, &hosts);
    for (size_t i = 0; i < CLI_COUNT(transports) && status == TUTTI_OK; i++) {
        if (!is_on[i])
            continue;
        const char *name = transports[i].name;
        bool is_across = hosts > 1 && strcmp(name, "shm") != 0;
        json_t *results = json_array(), *charts = json_array();
        status = is_across ? play_across_hosts(world, name, firsts, hosts, results)
                           : play_within_hosts(world, name, firsts, results);
        if (status == TUTTI_OK && (status = gather_json(world, results, charts)) == TUTTI_OK)
            status = tutti_barrier(world, NULL);
        judge(findings, &transports[i], charts, host_names, is_across);
        json_decref(charts);
        json_decref(results);
    }
    free(firsts);
    return status;
}
