/* Writes a snapshot as a Chrome trace. Each rank has one track for its collectives and one for its messages. */
#include "diag/report.h"

#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

struct track {
    FILE *file;
    size_t process, thread;
    double origin; /* added to the process's clock to give the trace's */
};

static void write_string(FILE *file, const char *text)
{
    fputc('"', file);
    for (; *text; text++) {
        if (*text == '"' || *text == '\\' || (unsigned char)*text < ' ')
            fprintf(file, "\\u%04x", *text);
        else
            fputc(*text, file);
    }
    fputc('"', file);
}

/* Avoids "%f", whose decimal point depends on the program's locale. */
static void write_microseconds(FILE *file, const char *key, double seconds)
{
    long long nanoseconds = llround(fmin(fmax(seconds, 0), 1e9) * 1e9);
    fprintf(file, ",\"%s\":%lld.%03lld", key, nanoseconds / 1000, nanoseconds % 1000);
}

static void open_event(const struct track *track, char phase, const char *name)
{
    fprintf(track->file, ",\n{\"ph\":\"%c\",\"pid\":%zu,\"tid\":%zu,\"name\":", phase, track->process, track->thread);
    write_string(track->file, name);
}

static void close_event(const struct track *track, const char *key, const char *value, const char *more)
{
    fprintf(track->file, ",\"args\":{\"%s\":", key);
    write_string(track->file, value);
    fprintf(track->file, "%s}}", more);
}

static void write_name(const struct track *track, const char *what, const char *name)
{
    open_event(track, 'M', what);
    close_event(track, "name", name, "");
}

static void write_span(const struct track *track, const char *name, double start, double end, const char *key,
                       const char *value, const char *more)
{
    open_event(track, 'X', name);
    write_microseconds(track->file, "ts", start + track->origin);
    write_microseconds(track->file, "dur", end - start);
    close_event(track, key, value, more);
}

static double first_time(const struct call_record *records, uint32_t count, double otherwise)
{
    for (uint32_t i = 0; i < count; i++)
        if (records[i].is_timed)
            return records[i].start;
    return otherwise;
}

/* An untimed call is drawn right after the previous call, and spans on a track must not overlap. Returns their end. */
static double write_records(const struct track *track, const struct rank_status *status,
                            const struct call_record *records, uint32_t count, uint64_t number)
{
    static const double min_duration = 20e-9;
    double now = status->report->now, next = first_time(records, count, now) - count * min_duration;
    for (const struct call_record *record = records; record<records + count; record++, number += number> 0) {
        char arguments[256] = "", more[128] = "";
        bool is_pending = number > status->finished;
        double start = record->is_timed ? fmax(next, record->start) : next;
        next = fmax(start + min_duration, is_pending ? now : record->end);
        text_append_arguments(arguments, sizeof arguments, record, NULL);
        if (number)
            text_append(more, sizeof more, ",\"number\":%" PRIu64 ",\"finished\":%s", number,
                        is_pending ? "false" : "true");
        text_append(more, sizeof more, ",\"timed\":%s", record->is_timed ? "true" : "false");
        write_span(track, record_name(record), start, next, "arguments", arguments, more);
    }
    return next;
}

static void name_track(struct track *track, const struct rank_status *status, const char *suffix)
{
    track->thread++;
    write_name(track, "thread_name",
               TEXT("%s of \"%s\"%s", RANK_TEXT(status->rank, status->global_rank), status->name, suffix));
}

static void write_status(struct track *track, const struct rank_status *status, double end)
{
    name_track(track, status, "");
    write_records(track, status, status->collectives, status->collective_count,
                  status->last_collective - status->collective_count + 1);
    if (status->presence != PRESENT)
        write_span(track, status->presence == GONE ? "gone" : "silent", end - track->origin, end - track->origin + 1e-6,
                   "note", status->note, "");

    const struct wait *wait = &status->waits[WAIT_MESSAGE];
    if (!status->message_count && wait->seconds == 0)
        return;
    name_track(track, status, ", messages");
    double last = write_records(track, status, status->messages, status->message_count, 0), now = status->report->now;
    char arguments[256] = "";
    text_append_arguments(arguments, sizeof arguments, &wait->record, NULL);
    if (wait->seconds > 0)
        write_span(track, "waiting", fmax(status->message_count ? last : 0, now - wait->seconds), now, "arguments",
                   arguments, "");
}

static void write_snapshot(FILE *file, const struct snapshot *snapshot, const char *verdict)
{
    double start = INFINITY, end = 0;
    snapshot_for_each(status, snapshot) {
        const struct report *report = status->report;
        if (report->now == 0)
            continue;
        double first = fmin(first_time(status->collectives, status->collective_count, report->now),
                            first_time(status->messages, status->message_count, report->now));
        start = fmin(start, fmin(first, report->now - status->waits[WAIT_MESSAGE].seconds) + report->epoch - 1e-5);
        end = fmax(end, report->now + report->epoch);
    }
    start = fmin(start, end);

    struct track track = {file, 1, 1};
    fputs("{\"displayTimeUnit\":\"ns\",\"traceEvents\":[\n"
          "{\"ph\":\"M\",\"pid\":1,\"tid\":1,\"name\":\"process_name\",\"args\":{\"name\":\"verdict\"}}",
          file);
    write_span(&track, verdict, 0, end - start, "verdict", verdict, "");
    for (size_t i = 0; i < snapshot->count; i++) {
        const struct report *report = snapshot->reports[i];
        track.process = ++track.thread; /* viewers expect pids and tids from one series, as in Linux */
        track.origin = report->now == 0 ? 0 : report->epoch - start;
        write_name(&track, "process_name",
                   TEXT("%s%s(host %s, pid %d)", report->program, *report->program ? " " : "", report->id.host,
                        report->id.pid));
        for (uint32_t status = 0; status < report->rank_count; status++)
            write_status(&track, &report->ranks[status], end - start);
    }
    fputs("\n]}\n", file);
}

/* A regular file is replaced by rename(): ranks may write at once, and in a shared folder `path` may be another user's
 * symbolic link. A device is written directly. */
tutti_status trace_write(const struct snapshot *snapshot, const char *verdict, const char *path)
{
    char temporary[PATH_MAX + 8];
    struct stat old;
    bool is_special = strncmp(path, "/dev/", 5) == 0 && strncmp(path, "/dev/shm/", 9) != 0 && stat(path, &old) == 0 &&
                      (!S_ISREG(old.st_mode) || strcmp(path, "/dev/stdout") == 0);
    snprintf(temporary, sizeof temporary, "%s.XXXXXX", path);
    int fd = is_special ? open(path, O_WRONLY | O_APPEND | O_CLOEXEC) : mkostemp(temporary, O_CLOEXEC);
    FILE *file = fd < 0 ? NULL : fdopen(fd, "w");
    if (file) {
        write_snapshot(file, snapshot, verdict);
        if (!(ferror(file) | fclose(file)) && (is_special || rename(temporary, path) == 0))
            return TUTTI_OK;
    }
    fail(TUTTI_ERR_SYSTEM, "cannot write the trace %s: %m", path);
    if (fd >= 0 && !file)
        close(fd);
    if (fd >= 0 && !is_special)
        unlink(temporary);
    return TUTTI_ERR_SYSTEM;
}
