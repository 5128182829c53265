/* The state of a job's rails. The counters have a rail for each pair of processes, here called a path. Users think of
 * one rail for each interface of a host, so the paths are summed by interface. */
#include "watch.h"

#include <jansson.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_LINES = 4, MAX_PEERS = 3 };

/* `totals` is {key: {link, host, interface, byte counts, "paths": {key: {peer_host, failures, recoveries}}}}. */
static void add_counter(const tutti_counter *counter, void *totals)
{
    const char *link = cli_label(counter, "link"), *host = cli_label(counter, "host"),
               *interface = cli_label(counter, "interface"), *peer = cli_label(counter, "peer_host");
    if (!*interface)
        return;
    char *key = cli_format("%s\n%s\n%s", link, host, interface);
    json_t *total = cli_json_member(totals, key, json_object);
    free(key);
    if (!json_object_size(total))
        json_object_update_new(
            total, json_pack("{ss ss ss s{}}", "link", link, "host", host, "interface", interface, "paths"));
    cli_json_add(total, counter->name, counter->value);
    if (counter->value == 0 || strstr(counter->name, "_bytes"))
        return;
    key = cli_format("%s\n%s\n%s\n%s", cli_label(counter, "pid"), peer, cli_label(counter, "peer_pid"),
                     cli_label(counter, "far_end"));
    json_t *path = cli_json_member(json_object_get(total, "paths"), key, json_object);
    free(key);
    json_object_set_new(path, "peer_host", json_string(peer));
    cli_json_add(path, counter->name, counter->value);
}

/* Returns an array of the object's keys, and frees the object. */
static json_t *keys_of(json_t *object)
{
    json_t *keys = json_array();
    for (void *at = json_object_iter(object); at; at = json_object_iter_next(object, at))
        json_array_append_new(keys, json_string(json_object_iter_key(at)));
    json_decref(object);
    return keys;
}

/* One cut cable fails the paths of many processes, so a rail's failure count is the maximum over its paths, not the
 * sum. */
static json_t *summarize_rail(const json_t *total)
{
    json_t *paths = json_object_get(total, "paths"), *down = json_object(), *rejoined = json_object();
    double most_failures = 0;
    for (void *at = json_object_iter(paths); at; at = json_object_iter_next(paths, at)) {
        const json_t *path = json_object_iter_value(at);
        double failures = cli_json_number(path, "rail_failures");
        json_object_set_new(failures > cli_json_number(path, "rail_recoveries") ? down : rejoined,
                            cli_json_text(path, "peer_host"), json_true());
        most_failures = fmax(most_failures, failures);
    }
    for (void *at = json_object_iter(down); at; at = json_object_iter_next(down, at))
        json_object_del(rejoined, json_object_iter_key(at));
    const char *state = json_object_size(down) ? "peer down" : "up"; /* mark_at_fault() may change it */
    return json_pack("{ss ss ss ss so so sI sI sI}", "link", cli_json_text(total, "link"), "host",
                     cli_json_text(total, "host"), "interface", cli_json_text(total, "interface"), "state", state,
                     "down_to", keys_of(down), "rejoined_to", keys_of(rejoined), "failures", (json_int_t)most_failures,
                     "sent_bytes", (json_int_t)cli_json_number(total, "rail_sent_bytes"), "received_bytes",
                     (json_int_t)cli_json_number(total, "rail_received_bytes"));
}

static const char *peer_at(const json_t *peers, size_t index)
{
    return json_string_value(json_array_get(peers, index));
}

/* Returns {host: {peer: n}}. Of the host's rails whose `list` has that peer, n is the length of the longest list. */
static json_t *count_affected_peers(const json_t *rails, const char *list)
{
    json_t *affected = json_object();
    for (size_t i = 0; i < json_array_size(rails); i++) {
        const json_t *rail = json_array_get(rails, i), *peers = json_object_get(rail, list);
        json_t *by_peer = cli_json_member(affected, cli_json_text(rail, "host"), json_object);
        for (size_t j = 0; j < json_array_size(peers); j++)
            json_object_set_new(
                by_peer, peer_at(peers, j),
                json_real(fmax(cli_json_number(by_peer, peer_at(peers, j)), (double)json_array_size(peers))));
    }
    return affected;
}

/* A dead NIC loses all its peers, while each of those peers loses only the NIC's host. So a rail is at fault if it has
 * lost at least as many peers as the rail at one of its far ends. */
static bool is_at_fault(const json_t *rail, const json_t *peers, const json_t *affected)
{
    for (size_t i = 0; i < json_array_size(peers); i++)
        if (cli_json_number(json_object_get(affected, peer_at(peers, i)), cli_json_text(rail, "host")) <=
            (double)json_array_size(peers))
            return true;
    return false;
}

static void mark_at_fault(json_t *rails, const char *state, const char *list)
{
    json_t *affected = count_affected_peers(rails, list);
    for (size_t i = 0; i < json_array_size(rails); i++) {
        json_t *rail = json_array_get(rails, i);
        if (is_at_fault(rail, json_object_get(rail, list), affected))
            json_object_set_new(rail, "state", json_string(state));
    }
    json_decref(affected);
}

json_t *rails_of_job(const tutti_job *job)
{
    json_t *totals = json_object(), *rails = json_array();
    tutti_job_counters_each(job, add_counter, totals);
    for (void *at = json_object_iter(totals); at; at = json_object_iter_next(totals, at))
        json_array_append_new(rails, summarize_rail(json_object_iter_value(at)));
    json_decref(totals);
    mark_at_fault(rails, "rejoined", "rejoined_to");
    mark_at_fault(rails, "down", "down_to");
    return rails;
}

/* ---- Printing ---- */

static void print_fault(FILE *stream, const char *state, const json_t *rail, const json_t *peers)
{
    size_t count = json_array_size(peers);
    fprintf(stream, "rail %s: %s of %s (%s), to", state, cli_json_text(rail, "interface"), cli_json_text(rail, "host"),
            cli_json_text(rail, "link"));
    for (size_t i = 0; i < count && i < MAX_PEERS; i++)
        fprintf(stream, "%s %s", i ? "," : "", peer_at(peers, i));
    if (count > MAX_PEERS)
        fprintf(stream, " and %zu more", count - MAX_PEERS);
    if (cli_json_number(rail, "failures") > 1)
        fprintf(stream, "; it has failed %.0f times", cli_json_number(rail, "failures"));
    fputc('\n', stream);
}

static int print_faults(FILE *stream, const json_t *rails, const char *state, const char *list, bool shows_all)
{
    int count = 0;
    for (size_t i = 0; i < json_array_size(rails); i++) {
        const json_t *rail = json_array_get(rails, i), *peers = json_object_get(rail, list);
        bool is_shown = shows_all ? json_array_size(peers) > 0 : strcmp(cli_json_text(rail, "state"), state) == 0;
        if (is_shown && (++count <= MAX_LINES || shows_all))
            print_fault(stream, state, rail, peers);
    }
    if (shows_all || count <= MAX_LINES)
        return count;
    fprintf(stream, "rail %s: %d more, which `tutti status --all` shows\n", state, count - MAX_LINES);
    return MAX_LINES + 1;
}

int rails_print_faults(FILE *stream, const json_t *rails, bool shows_all)
{
    int lines = print_faults(stream, rails, "down", "down_to", shows_all);
    return lines + print_faults(stream, rails, "rejoined", "rejoined_to", shows_all);
}
