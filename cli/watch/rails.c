/* The state of a job's rails. The counters have one rail for each pair of processes, and people think of one for each
 * interface of a host. */
#include "watch.h"

#include <jansson.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_LINES = 4, MOST_PEERS = 3 };

/* The tallies are {key: {link, host, interface, the bytes, "paths": {key: {peer_host, failures, recoveries}}}}. */
static void add_counter(const tutti_counter *counter, void *tallies)
{
    const char *link = cli_label(counter, "link"), *host = cli_label(counter, "host"),
               *interface = cli_label(counter, "interface"), *peer = cli_label(counter, "peer_host");
    if (!*interface)
        return;
    char *key = cli_format("%s\n%s\n%s", link, host, interface);
    json_t *tally = cli_json_member(tallies, key, json_object);
    free(key);
    if (!json_object_size(tally))
        json_object_update_new(
            tally, json_pack("{ss ss ss s{}}", "link", link, "host", host, "interface", interface, "paths"));
    cli_json_add(tally, counter->name, counter->value);
    if (counter->value == 0 || strstr(counter->name, "_bytes"))
        return;
    key = cli_format("%s\n%s\n%s\n%s", cli_label(counter, "pid"), peer, cli_label(counter, "peer_pid"),
                     cli_label(counter, "far_end"));
    json_t *path = cli_json_member(json_object_get(tally, "paths"), key, json_object);
    free(key);
    json_object_set_new(path, "peer_host", json_string(peer));
    cli_json_add(path, counter->name, counter->value);
}

/* Frees the object. */
static json_t *keys_of(json_t *object)
{
    json_t *keys = json_array();
    for (void *at = json_object_iter(object); at; at = json_object_iter_next(object, at))
        json_array_append_new(keys, json_string(json_object_iter_key(at)));
    json_decref(object);
    return keys;
}

/* One cut fails the paths of many processes, so the failures are those of the path that has had most. */
static json_t *sum_up(const json_t *tally)
{
    json_t *paths = json_object_get(tally, "paths"), *down = json_object(), *rejoined = json_object();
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
    const char *state = json_object_size(down) ? "peer down" : "up"; /* until blame() */
    return json_pack("{ss ss ss ss so so sI sI sI}", "link", cli_json_text(tally, "link"), "host",
                     cli_json_text(tally, "host"), "interface", cli_json_text(tally, "interface"), "state", state,
                     "down_to", keys_of(down), "rejoined_to", keys_of(rejoined), "failures", (json_int_t)most_failures,
                     "sent_bytes", (json_int_t)cli_json_number(tally, "rail_sent_bytes"), "received_bytes",
                     (json_int_t)cli_json_number(tally, "rail_received_bytes"));
}

static const char *peer_at(const json_t *peers, size_t place)
{
    return json_string_value(json_array_get(peers, place));
}

/* Gives {host: {peer: the most peers in the `list` of any of the host's rails that has this one}}. */
static json_t *measure_spreads(const json_t *rails, const char *list)
{
    json_t *spreads = json_object();
    for (size_t i = 0; i < json_array_size(rails); i++) {
        const json_t *rail = json_array_get(rails, i), *peers = json_object_get(rail, list);
        json_t *spread = cli_json_member(spreads, cli_json_text(rail, "host"), json_object);
        for (size_t j = 0; j < json_array_size(peers); j++)
            json_object_set_new(
                spread, peer_at(peers, j),
                json_real(fmax(cli_json_number(spread, peer_at(peers, j)), (double)json_array_size(peers))));
    }
    return spreads;
}

/* A dead port fails a rail on each host that it talks to. Those have lost one peer each, and the port has lost all. */
static bool is_to_blame(const json_t *rail, const json_t *peers, const json_t *spreads)
{
    for (size_t i = 0; i < json_array_size(peers); i++)
        if (cli_json_number(json_object_get(spreads, peer_at(peers, i)), cli_json_text(rail, "host")) <=
            (double)json_array_size(peers))
            return true;
    return false;
}

static void blame(json_t *rails, const char *state, const char *list)
{
    json_t *spreads = measure_spreads(rails, list);
    for (size_t i = 0; i < json_array_size(rails); i++) {
        json_t *rail = json_array_get(rails, i);
        if (is_to_blame(rail, json_object_get(rail, list), spreads))
            json_object_set_new(rail, "state", json_string(state));
    }
    json_decref(spreads);
}

json_t *rails_of_job(const tutti_job *job)
{
    json_t *tallies = json_object(), *rails = json_array();
    tutti_job_counters_each(job, add_counter, tallies);
    for (void *at = json_object_iter(tallies); at; at = json_object_iter_next(tallies, at))
        json_array_append_new(rails, sum_up(json_object_iter_value(at)));
    json_decref(tallies);
    blame(rails, "rejoined", "rejoined_to");
    blame(rails, "down", "down_to");
    return rails;
}

/* ---- Printing ---- */

static void print_fault(FILE *stream, const char *state, const json_t *rail, const json_t *peers)
{
    size_t count = json_array_size(peers);
    fprintf(stream, "rail %s: %s of %s (%s), to", state, cli_json_text(rail, "interface"), cli_json_text(rail, "host"),
            cli_json_text(rail, "link"));
    for (size_t i = 0; i < count && i < MOST_PEERS; i++)
        fprintf(stream, "%s %s", i ? "," : "", peer_at(peers, i));
    if (count > MOST_PEERS)
        fprintf(stream, " and %zu more", count - MOST_PEERS);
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
        if (is_shown && (++count <= MOST_LINES || shows_all))
            print_fault(stream, state, rail, peers);
    }
    if (shows_all || count <= MOST_LINES)
        return count;
    fprintf(stream, "rail %s: %d more, which `tutti status --all` shows\n", state, count - MOST_LINES);
    return MOST_LINES + 1;
}

int rails_print_faults(FILE *stream, const json_t *rails, bool shows_all)
{
    int lines = print_faults(stream, rails, "down", "down_to", shows_all);
    return lines + print_faults(stream, rails, "rejoined", "rejoined_to", shows_all);
}
