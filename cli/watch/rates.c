/* One frame of `tutti top`: what the counters have gained since the last, summed into tables. */
#include "watch.h"

#include <jansson.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { CALLS, BYTES, WAITING, AWAITED, FIGURES };
enum { SENT = CALLS, RECEIVED = BYTES };
enum { MOVED, COPIED, REGISTRATIONS, RESETS };
enum { OPERATIONS, RANKS, LINKS, RAILS, NICS, TABLES };
enum { MAX_CELLS = 4, MIN_ROWS = 3 };

struct row {
    char *cells[MAX_CELLS];  /* the text columns, which identify the row */
    double figures[FIGURES]; /* rates, per second */
    int members;
    int global_rank; /* in a row of one rank, as in tutti_rank_state */
    double weight;   /* if the screen is small, the rows with the highest weight are shown */
    size_t order;
};

struct table {
    json_t *index; /* {key: index in rows} */
    struct row *rows;
    size_t count;
};

struct totals {
    struct frame *frame;
    struct table tables[TABLES];
};

/* Finds or adds a row. No label contains a newline, so joining labels with newlines gives a unique key. */
static struct row *find_row(struct table *table, const char *first, const char *second, const char *third)
{
    char *key = cli_format("%s\n%s\n%s", first, second, third);
    json_t *order = json_object_get(table->index, key);
    if (!order) {
        if ((table->count & (table->count - 1)) == 0)
            table->rows = cli_realloc(table->rows, 2 * table->count + 1, sizeof *table->rows);
        table->rows[table->count] = (struct row){.order = table->count};
        json_object_set_new(table->index, key, order = json_integer((json_int_t)table->count++));
    }
    free(key);
    return &table->rows[json_integer_value(order)];
}

static struct row *name_row(struct row *row, const char *const cells[MAX_CELLS])
{
    for (int i = 0; i < MAX_CELLS && cells[i] && !row->cells[i]; i++)
        row->cells[i] = cli_format("%s", cells[i]);
    return row;
}

/* The counter's gain per second since the last frame. A new counter of a known process started from 0. For a new
 * process the rate is unknown, and counts as 0. */
static double counter_rate(struct frame *frame, const tutti_counter *counter)
{
    char *process = cli_format("%s\n%s", cli_label(counter, "host"), cli_label(counter, "pid"));
    char *key = cli_format("%s", counter->name);
    for (int i = 0; i < counter->label_count; i++) {
        char *shorter = key;
        if (strcmp(counter->labels[i].name, "comm") == 0) /* a communicator may be renamed */
            continue;
        key = cli_format("%s\n%s", shorter, counter->labels[i].value);
        free(shorter);
    }
    double gain = counter->value - json_real_value(json_object_get(frame->before, key));
    bool is_known = json_object_get(frame->before, process);
    json_object_set_new(frame->after, key, json_real(counter->value));
    json_object_set_new(frame->after, process, json_true());
    free(key);
    free(process);
    return is_known ? fmax(gain, 0) / frame->seconds : 0;
}

static void add_nic_counter(struct table *nics, const tutti_counter *counter, double rate)
{
    static const char *const names[FIGURES] = {"nic_bytes", "nic_copied_bytes", "nic_registrations", "nic_resets"};
    const char *cells[MAX_CELLS] = {cli_label(counter, "link"), cli_label(counter, "host"), cli_label(counter, "nic")};
    struct row *row = name_row(find_row(nics, cells[0], cells[1], cells[2]), cells);
    for (int figure = 0; figure < FIGURES; figure++)
        row->figures[figure] += strcmp(counter->name, names[figure]) == 0 ? rate : 0;
    row->weight += rate;
}

static void add_counter(const tutti_counter *counter, void *context)
{
    struct totals *totals = context;
    double rate = counter_rate(totals->frame, counter);
    const char *name = counter->name, *id = cli_label(counter, "comm_id"), *host = cli_label(counter, "host");
    if (rate == 0 || strcmp(name, "link_round_trips") == 0)
        return;
    if (*cli_label(counter, "nic")) {
        add_nic_counter(&totals->tables[NICS], counter, rate);
        return;
    }
    if (*cli_label(counter, "interface")) {
        struct row *row =
            find_row(&totals->tables[RAILS], cli_label(counter, "link"), host, cli_label(counter, "interface"));
        row->figures[SENT] += strcmp(name, "rail_sent_bytes") == 0 ? rate : 0;
        row->figures[RECEIVED] += strcmp(name, "rail_received_bytes") == 0 ? rate : 0;
        return;
    }
    if (*cli_label(counter, "link")) {
        const char *link = cli_label(counter, "link"),
                   *peer = *cli_label(counter, "peer_host") ? cli_label(counter, "peer_host") : host;
        struct row *row =
            name_row(find_row(&totals->tables[LINKS], link, host, peer), (const char *[MAX_CELLS]){link, host, peer});
        row->figures[SENT] += strcmp(name, "link_received_bytes") != 0 ? rate : 0;
        row->figures[RECEIVED] += strcmp(name, "link_sent_bytes") != 0 ? rate : 0;
        row->weight += rate;
        return;
    }
    int figure = strcmp(name, "calls") == 0 ? CALLS : strcmp(name, "bytes") == 0 ? BYTES : WAITING;
    find_row(&totals->tables[RANKS], id, cli_label(counter, "rank"), "")->figures[figure] += rate;
    if (figure == WAITING) {
        find_row(&totals->tables[RANKS], id, cli_label(counter, "awaited"), "")->figures[AWAITED] += rate;
        return;
    }
    const char *operation = cli_label(counter, "operation");
    struct row *row = find_row(&totals->tables[OPERATIONS], id, operation, "");
    name_row(row, (const char *[MAX_CELLS]){cli_label(counter, "comm"), operation})->figures[figure] += rate;
    row->members += figure == CALLS;
    row->weight += rate;
}

static struct row *find_rank(struct table *ranks, const tutti_rank_state *state)
{
    char id[16], rank[16], pid[16];
    snprintf(id, sizeof id, "%08x", state->comm_id);
    snprintf(rank, sizeof rank, "%d", state->rank);
    snprintf(pid, sizeof pid, "%d", state->pid);
    struct row *row = find_row(ranks, id, rank, "");
    row->members = state->size;
    row->global_rank = state->global_rank;
    return name_row(row, (const char *[MAX_CELLS]){state->comm, rank, state->host, pid});
}

/* In a ring, every rank is waited for by its neighbour. The straggler is the rank that is waited for but does not wait
 * itself. */
static double straggler_score(const struct row *row)
{
    return row->figures[AWAITED] - row->figures[WAITING];
}

static double share_awaited(const struct row *row)
{
    return 100 * fmin(1, row->figures[AWAITED] / fmax(1, row->members - 1));
}

/* ---- Printing ---- */

static void print_amount(FILE *stream, double amount, const char *unit)
{
    static const char *const prefixes[] = {"", "k", "M", "G", "T"};
    size_t power = 0;
    for (; amount >= 999.5 && power + 1 < CLI_COUNT(prefixes); power++)
        amount /= 1000;
    char *suffix = cli_format("%s%s", prefixes[power], unit);
    fprintf(stream, "  %5.*f %-*s", amount < 9.995 ? 2 : amount < 99.95, amount, (int)strlen(unit) + 1, suffix);
    free(suffix);
}

static int by_weight(const void *left, const void *right)
{
    const struct row *a = left, *b = right;
    return (a->weight < b->weight) - (a->weight > b->weight);
}

static int by_order(const void *left, const void *right)
{
    const struct row *a = left, *b = right;
    return (a->order > b->order) - (a->order < b->order);
}

static void print_cells(FILE *stream, const char *const *cells, const int *widths)
{
    for (int i = 0; i < MAX_CELLS && cells[i]; i++)
        fprintf(stream, "%s%s%*s", i ? "  " : "", cells[i], widths[i] - watch_text_width(cells[i]), "");
}

static void print_table(FILE *stream, struct table *table, int kind, size_t max_rows)
{
    static const char *const cells[TABLES][MAX_CELLS] = {{"COMMUNICATOR", "OPERATION"},
                                                         {"COMMUNICATOR", "RANK", "HOST", "PID"},
                                                         {"LINK", "HOST", "PEER"},
                                                         {"LINK", "HOST", "RAIL", "STATE"},
                                                         {"LINK", "HOST", "NIC"}};
    static const char *const figures[TABLES] = {"  CALLS/RANK  DATA/RANK ", "      CALLS       DATA    WAITS  AWAITED",
                                                "       SENT     RECEIVED", "       SENT     RECEIVED",
                                                "       DATA       COPIED  REGISTERS     RESETS"};
    int widths[MAX_CELLS] = {0};
    size_t count = 0;
    if (!table->count)
        return;
    qsort(table->rows, table->count, sizeof *table->rows, by_weight);
    while (count < table->count && table->rows[count].weight > 0)
        count++;
    size_t shown = count > max_rows ? max_rows - 1 : count;
    qsort(table->rows, shown, sizeof *table->rows, by_order);
    for (int i = 0; i < MAX_CELLS && cells[kind][i]; i++) {
        widths[i] = watch_text_width(cells[kind][i]);
        for (struct row *row = table->rows; row < table->rows + shown; row++)
            widths[i] = watch_text_width(row->cells[i]) > widths[i] ? watch_text_width(row->cells[i]) : widths[i];
    }
    if (!shown)
        return;
    fputc('\n', stream);
    print_cells(stream, cells[kind], widths);
    fprintf(stream, "%s\n", figures[kind]);
    for (struct row *row = table->rows; row < table->rows + shown; row++) {
        double divisor = kind == OPERATIONS ? fmax(1, row->members) : 1;
        print_cells(stream, (const char *const *)row->cells, widths);
        print_amount(stream, row->figures[0] / divisor, kind >= LINKS ? "B/s" : "/s");
        print_amount(stream, row->figures[1] / divisor, "B/s");
        if (kind == RANKS)
            fprintf(stream, "  %4.0f%%  %6.0f%%", 100 * fmin(1, row->figures[WAITING]), share_awaited(row));
        for (int figure = REGISTRATIONS; kind == NICS && figure <= RESETS; figure++)
            print_amount(stream, row->figures[figure], "/s");
        fputc('\n', stream);
    }
    if (shown < count)
        fprintf(stream, "and %zu more\n", count - shown);
}

static void weigh_ranks(FILE *stream, struct table *ranks)
{
    static const double min_score = 0.05;
    const struct row *straggler = NULL;
    for (struct row *row = ranks->rows; row < ranks->rows + ranks->count; row++) {
        bool is_active = row->figures[CALLS] + row->figures[WAITING] + row->figures[AWAITED] > 0;
        row->weight = is_active && row->cells[0] ? exp(fmax(-9, fmin(straggler_score(row), 9))) : 0;
        if (row->weight > 0 && straggler_score(row) > (straggler ? straggler_score(straggler) : min_score))
            straggler = row;
    }
    if (!straggler) {
        fputs("most waited for: no rank stands out\n", stream);
        return;
    }
    fprintf(stream, "most waited for: rank %s of \"%s\" (", straggler->cells[1], straggler->cells[0]);
    if (straggler->global_rank >= 0)
        fprintf(stream, "global rank %d, ", straggler->global_rank);
    fprintf(stream, "host %s, pid %s)\n", straggler->cells[2], straggler->cells[3]);
}

/* Rails that are down get the highest weight, and then the busiest. */
static void weigh_rails(struct table *table, const json_t *rails)
{
    for (size_t i = 0; i < json_array_size(rails); i++) {
        const json_t *rail = json_array_get(rails, i);
        const char *cells[MAX_CELLS] = {cli_json_text(rail, "link"), cli_json_text(rail, "host"),
                                        cli_json_text(rail, "interface"), cli_json_text(rail, "state")};
        struct row *row = name_row(find_row(table, cells[0], cells[1], cells[2]), cells);
        double traffic = row->figures[SENT] + row->figures[RECEIVED];
        row->weight = (strcmp(cells[3], "down") == 0) + (1 + traffic) / (2 + traffic);
        row->order = i;
    }
}

static void free_table(struct table *table)
{
    for (size_t i = 0; i < table->count * MAX_CELLS; i++)
        free(table->rows[i / MAX_CELLS].cells[i % MAX_CELLS]);
    free(table->rows);
    json_decref(table->index);
}

void frame_add_job(const tutti_job *job, void *context)
{
    enum { FIXED_LINES = 3 + 2 * RAILS + 1 };
    struct frame *frame = context;
    struct totals totals = {.frame = frame};
    for (int kind = 0; kind < TABLES; kind++)
        totals.tables[kind].index = json_object();
    for (size_t i = 0; i < job->rank_count; i++)
        find_rank(&totals.tables[RANKS], &job->ranks[i]);
    tutti_job_counters_each(job, add_counter, &totals);
    json_t *rails = rails_of_job(job);
    bool has_several_rails = json_array_size(rails) > (size_t)watch_count_hosts(job);

    fputs(ftell(frame->stream) ? "\n" : "", frame->stream);
    watch_print_heading(frame->stream, job);
    double room = frame->lines_a_job - FIXED_LINES - rails_print_faults(frame->stream, rails, false);
    weigh_ranks(frame->stream, &totals.tables[RANKS]);
    if (has_several_rails) /* with one rail a host, the table of links shows the same */
        weigh_rails(&totals.tables[RAILS], rails);
    bool has_nics = totals.tables[NICS].count;
    size_t side_rows = (size_t)fmax(MIN_ROWS, room / (4 + has_several_rails + has_nics));
    room -= fmin((double)side_rows, (double)totals.tables[OPERATIONS].count) +
            fmin((double)side_rows, (double)totals.tables[LINKS].count) +
            (has_several_rails ? 2 + fmin((double)side_rows, (double)totals.tables[RAILS].count) : 0) +
            (has_nics ? 2 + fmin((double)side_rows, (double)totals.tables[NICS].count) : 0);
    for (int kind = 0; kind < TABLES; kind++) {
        print_table(frame->stream, &totals.tables[kind], kind,
                    kind == RANKS ? (size_t)fmax(MIN_ROWS, room) : side_rows);
        free_table(&totals.tables[kind]);
    }
    json_decref(rails);
}
