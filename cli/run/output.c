/* Merges the ranks' output in whole lines. Each destination has a thread that reads the ranks' pipes and blocks when it
 * writes, so a slow reader holds back the ranks that print, and never the keeper's loop. */
#include "run.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <pty.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/queue.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    CHUNK = 1 << 16,
    HELD_BYTES = 16 << 20,     /* of unfinished lines, shared evenly among the ranks */
    LONG_LINE_MS = 2000,       /* how long other streams wait for the rest of a line that outgrew its share */
    LONG_LINE_BYTES = 1 << 30, /* the most bytes of that line that they wait for */
    SHOW_AFTER_MS = 100,       /* for a prompt or a progress bar, which will get no newline */
    TAG_BYTES = 512,
    PROMPT_BYTES = 256, /* a write this short was flushed on purpose, not because a buffer was full */
};

/* One rank's standard output or error. */
struct stream {
    int fd;
    int rank;       /* NO_RANK for the keeper's notes */
    int file;       /* gets its text, unless it is -1 */
    char file_last; /* the last byte written there */
    bool is_hidden; /* the sink does not get its text */
    bool may_prompt;
    char *held; /* the start of a line */
    size_t held_length;
    bool urgent;                /* what is held is a prompt or a progress bar */
    bool cut;                   /* its unfinished line was ended, to let another stream write */
    TAILQ_ENTRY(stream) holder; /* linked while it holds something */
};

/* The launcher's standard output or error, or both if they are one file. */
struct sink {
    int fd, epoll;
    bool terminal;
    int notes; /* the pipe for output_note(); closing it ends the thread */
    struct stream *notes_stream;
    pthread_t thread;
    TAILQ_HEAD(, stream) holders;
    long long show_at;         /* when to show what is urgent, or 0 */
    struct stream *line_owner; /* the open stream whose unfinished line was written last, or NULL */
    char last;                 /* the last byte written */
    int error;                 /* of the first write that failed */
    size_t pending, written;
    char input[CHUNK], output[CHUNK];
};

static struct sink sinks[2], *sink_of[STDERR_FILENO + 1];
static size_t hold_limit;
static bool single_rank;
static const struct style *style;
static char *tag_pattern;     /* "" for no tags */
static struct origin origin;  /* of every stream, apart from the rank */
static atomic_int file_error; /* of a write to a stream's file */

static void sink_flush(struct sink *sink)
{
    for (size_t done = 0; done < sink->pending && !sink->error;) {
        ssize_t length = write(sink->fd, sink->output + done, sink->pending - done);
        if (length >= 0)
            done += (size_t)length;
        else if (errno == EAGAIN)
            poll(&(struct pollfd){.fd = sink->fd, .events = POLLOUT}, 1, -1);
        else if (errno != EINTR)
            sink->error = errno;
    }
    sink->written += sink->pending;
    sink->pending = 0;
}

static void sink_put(struct sink *sink, const char *text, size_t length)
{
    while (length > 0) {
        size_t part = length < CHUNK - sink->pending ? length : CHUNK - sink->pending;
        memcpy(sink->output + sink->pending, text, part);
        sink->last = text[part - 1];
        sink->pending += part;
        text += part;
        length -= part;
        if (sink->pending == CHUNK)
            sink_flush(sink);
    }
}

static void sink_end_line(struct sink *sink)
{
    if (sink->last != '\n')
        sink_put(sink, "\n", 1);
    if (sink->line_owner)
        sink->line_owner->cut = true;
    sink->line_owner = NULL;
}

static size_t make_tag(const struct stream *stream, char tag[TAG_BYTES])
{
    struct origin own = {stream->rank, origin.size, origin.host};
    return stream->rank == NO_RANK ? 0 : pattern_expand(tag, TAG_BYTES, tag_pattern, own);
}

/* Ranks may share a file, so a line and its tag take one write. A write to a file is short only if the disk is full. */
static void write_file(struct stream *stream, const char *text, size_t length)
{
    char tag[TAG_BYTES];
    size_t tag_length = make_tag(stream, tag);
    while (length > 0) {
        const char *newline = tag_length ? memchr(text, '\n', length) : NULL;
        size_t part = newline ? (size_t)(newline + 1 - text) : length;
        struct iovec parts[] = {{tag, stream->file_last == '\n' ? tag_length : 0}, {(char *)text, part}};
        ssize_t written = writev(stream->file, parts, CLI_COUNT(parts));
        if (written != (ssize_t)(parts[0].iov_len + part))
            file_error = written < 0 ? errno : ENOSPC;
        stream->file_last = text[part - 1];
        text += part;
        length -= part;
    }
}

/* Writes a stream's text, after ending any other stream's unfinished line. The tag is repeated after a carriage return,
 * since the text that follows overwrites it. */
static void emit(struct sink *sink, struct stream *stream, const char *text, size_t length)
{
    if (stream->file >= 0)
        write_file(stream, text, length);
    if (stream->is_hidden)
        return;
    const char *end = text + length;
    if (text < end && stream->cut) {
        text += *text == '\n';
        stream->cut = false;
    }
    if (text == end)
        return;
    if (sink->line_owner != stream)
        sink_end_line(sink);
    char tag[TAG_BYTES];
    size_t tag_length = make_tag(stream, tag);
    while (text < end) {
        const char *next = tag_length ? text + 1 : end;
        while (next < end && next[-1] != '\n' && next[-1] != '\r')
            next++;
        if (sink->last == '\n' || (sink->last == '\r' && *text != '\n' && *text != '\r'))
            sink_put(sink, tag, tag_length);
        sink_put(sink, text, (size_t)(next - text));
        text = next;
    }
    sink->line_owner = sink->last == '\n' ? NULL : stream;
}

static void emit_held(struct sink *sink, struct stream *stream)
{
    if (!stream->held)
        return;
    emit(sink, stream, stream->held, stream->held_length);
    TAILQ_REMOVE(&sink->holders, stream, holder);
    free(stream->held);
    stream->held = NULL;
    stream->held_length = 0;
    stream->urgent = false;
}

static void hold(struct sink *sink, struct stream *stream, const char *text, size_t length, bool urgent)
{
    if (!stream->held)
        TAILQ_INSERT_TAIL(&sink->holders, stream, holder);
    stream->held = cli_realloc(stream->held, stream->held_length + length, 1);
    memcpy(stream->held + stream->held_length, text, length);
    stream->held_length += length;
    stream->urgent |= urgent;
    if (urgent && !sink->show_at)
        sink->show_at = cli_now_ms() + SHOW_AFTER_MS;
}

static void show_held(struct sink *sink, bool all)
{
    for (struct stream *stream = TAILQ_FIRST(&sink->holders), *next; stream; stream = next) {
        next = TAILQ_NEXT(stream, holder);
        if (all || stream->urgent)
            emit_held(sink, stream);
    }
    sink->show_at = 0;
}

static void stream_free(struct stream *stream)
{
    if (stream->file >= 0 && close(stream->file) != 0)
        file_error = errno;
    free(stream);
}

static void stream_close(struct sink *sink, struct stream *stream)
{
    emit_held(sink, stream);
    if (sink->line_owner == stream)
        sink->line_owner = NULL;
    if (sink->notes_stream == stream)
        sink->notes_stream = NULL;
    epoll_ctl(sink->epoll, EPOLL_CTL_DEL, stream->fd, NULL); /* close() is not enough while a new child has a copy */
    close(stream->fd);
    stream_free(stream);
}

/* Handles one read(). Returns false at end of file, which a pseudo-terminal reports as an error. */
static bool stream_read(struct sink *sink, struct stream *stream)
{
    ssize_t length = read(stream->fd, sink->input, CHUNK);
    if (length <= 0)
        return length < 0 && (errno == EAGAIN || errno == EINTR);
    const char *newline = memrchr(sink->input, '\n', (size_t)length);
    size_t ready = newline ? (size_t)(newline + 1 - sink->input) : sink->line_owner == stream ? (size_t)length : 0;
    size_t rest = (size_t)length - ready;
    if (ready) {
        emit_held(sink, stream);
        emit(sink, stream, sink->input, ready);
    }
    if (rest)
        hold(sink, stream, sink->input + ready, rest,
             memchr(sink->input + ready, '\r', rest) || (stream->may_prompt && length < PROMPT_BYTES));
    return true;
}

/* A line that is too long to buffer is written as it comes, while the other streams wait. The wait is bounded, since
 * the line's rank may be waiting for a rank whose pipe is full. Time spent on a slow reader does not count. */
static bool stream_finish_long_line(struct sink *sink, struct stream *stream)
{
    size_t before = sink->written;
    long long left = LONG_LINE_MS;
    emit_held(sink, stream);
    while (sink->line_owner == stream && left > 0 && sink->written - before < LONG_LINE_BYTES && !sink->error) {
        long long start = cli_now_ms();
        int ready = poll(&(struct pollfd){.fd = stream->fd, .events = POLLIN}, 1, (int)left);
        left -= cli_now_ms() - start;
        if (ready > 0 && !stream_read(sink, stream))
            return false;
    }
    return true;
}

/* Once writing to the sink has failed, the rank's pipe is closed, so the rank gets the SIGPIPE that it would get from a
 * closed reader. */
static void stream_handle(struct sink *sink, struct stream *stream)
{
    bool open = stream_read(sink, stream);
    if (open && stream->held_length > hold_limit)
        open = stream_finish_long_line(sink, stream);
    if (!open || (sink->error && stream != sink->notes_stream))
        stream_close(sink, stream);
}

/* At the end, the thread drains the pipes but does not wait for end of file: a process outside the job may hold a pipe
 * open. */
static void *sink_thread(void *argument)
{
    struct sink *sink = argument;
    for (;;) {
        struct epoll_event events[64];
        bool finishing = !sink->notes_stream;
        int count = epoll_wait(sink->epoll, events, CLI_COUNT(events),
                               finishing       ? 0
                               : sink->show_at ? SHOW_AFTER_MS
                                               : -1);
        for (int i = 0; i < count; i++)
            stream_handle(sink, events[i].data.ptr);
        bool finished = finishing && count == 0;
        if (finished || (sink->show_at && cli_now_ms() >= sink->show_at))
            show_held(sink, finished);
        if (finished && *tag_pattern)
            sink_end_line(sink);
        sink_flush(sink);
        if (finished)
            return NULL;
    }
}

/* Programs flush each line and draw progress bars only on a terminal, so they get one if the launcher has one. */
static bool open_terminal(int fd, int ends[2])
{
    struct winsize size;
    struct termios modes;
    if (ioctl(fd, TIOCGWINSZ, &size) != 0 || tcgetattr(fd, &modes) != 0)
        return false;
    modes.c_oflag &= ~(tcflag_t)OPOST; /* the real terminal does that */
    if (openpty(&ends[0], &ends[1], NULL, &modes, &size) != 0)
        return false;
    fcntl(ends[0], F_SETFD, FD_CLOEXEC);
    fcntl(ends[1], F_SETFD, FD_CLOEXEC);
    return true;
}

static bool open_ends(int target, bool terminal, int ends[2])
{
    return (terminal && open_terminal(target, ends)) || pipe2(ends, O_CLOEXEC) == 0;
}

/* Gives `stream` to the sink's thread. */
static bool stream_add(struct sink *sink, struct stream *stream, int fd)
{
    stream->fd = fd;
    fcntl(fd, F_SETFL, O_NONBLOCK);
    return epoll_ctl(sink->epoll, EPOLL_CTL_ADD, fd, &(struct epoll_event){EPOLLIN, {.ptr = stream}}) == 0;
}

/* Returns the end to write to. */
static int stream_open(struct sink *sink, struct stream *stream, bool terminal)
{
    int ends[2];
    if (open_ends(sink->fd, terminal, ends)) {
        if (stream_add(sink, stream, ends[0]))
            return ends[1];
        close(ends[0]);
        close(ends[1]);
    }
    stream_free(stream);
    return -1;
}

/* Returns NULL if its file cannot be opened. */
static struct stream *stream_create(int target, int rank)
{
    int file =
        style->files[target] ? pattern_open_file(style, target, (struct origin){rank, origin.size, origin.host}) : -1;
    if (style->files[target] && file < 0)
        return NULL;
    struct stream *stream = cli_alloc(1, sizeof *stream);
    *stream = (struct stream){.rank = rank, .file = file, .file_last = '\n'};
    stream->is_hidden = (file >= 0 && !style->copies) || (style->shows_one && rank != style->shown_rank);
    return stream;
}

int output_open(int target, int rank, bool may_prompt)
{
    target = style->merges ? STDOUT_FILENO : target;
    struct sink *sink = sink_of[target];
    struct stream *stream = stream_create(target, rank);
    if (!stream)
        return -1;
    stream->may_prompt = may_prompt && (single_rank || sink->terminal || isatty(STDIN_FILENO));
    return stream_open(sink, stream, sink->terminal && !stream->is_hidden);
}

static struct sink *sink_start(struct sink *sink, int fd)
{
    sink->fd = fd;
    sink->terminal = isatty(fd);
    sink->last = '\n';
    TAILQ_INIT(&sink->holders);
    sink->notes_stream = cli_alloc(1, sizeof *sink->notes_stream);
    *sink->notes_stream = (struct stream){.rank = NO_RANK, .file = -1};
    if ((sink->epoll = epoll_create1(EPOLL_CLOEXEC)) < 0 ||
        (sink->notes = stream_open(sink, sink->notes_stream, false)) < 0 ||
        (errno = pthread_create(&sink->thread, NULL, sink_thread, sink)) != 0)
        cli_fail("cannot start to forward output: %m");
    fcntl(sink->notes, F_SETFL, O_NONBLOCK);
    return sink;
}

static void set_style(const struct style *chosen, int world_size)
{
    style = chosen;
    origin = (struct origin){.size = world_size, .host = cli_host_name()};
    tag_pattern = cli_format("%s%s", style->has_timestamps ? "%T " : "",
                             style->prefix ? style->prefix
                             : style->tags ? "[%r] "
                                           : "");
}

static void start_sinks(int ranks)
{
    struct stat out, err;
    bool same = fstat(STDOUT_FILENO, &out) == 0 && fstat(STDERR_FILENO, &err) == 0 && out.st_dev == err.st_dev &&
                out.st_ino == err.st_ino;
    hold_limit = HELD_BYTES / (size_t)ranks;
    single_rank = ranks == 1;
    sink_of[STDOUT_FILENO] = sink_start(&sinks[0], STDOUT_FILENO);
    sink_of[STDERR_FILENO] = same ? &sinks[0] : sink_start(&sinks[1], STDERR_FILENO);
}

void output_start(const struct style *chosen, int ranks, int world_size)
{
    set_style(chosen, world_size);
    start_sinks(ranks);
}

void output_note(const char *text)
{
    char *printable = cli_make_printable(cli_format("%s", text));
    dprintf(sink_of[STDERR_FILENO]->notes, "tutti run: %s\n", printable);
    free(printable);
}

static void sink_finish(struct sink *sink)
{
    close(sink->notes);
    pthread_join(sink->thread, NULL);
}

bool output_finish(const char *summary)
{
    struct sink *out = sink_of[STDOUT_FILENO], *err = sink_of[STDERR_FILENO];
    sink_finish(err); /* first, so that the summary is shown even if nobody reads the output */
    if (summary) {
        sink_end_line(err);
        sink_flush(err);
        cli_error("%s", summary);
    }
    if (out != err)
        sink_finish(out);
    int error = out->error && out->error != EPIPE ? out->error : file_error; /* a reader may close its pipe */
    if (error)
        cli_error("cannot write the job's output: %s", strerror(error));
    return !error;
}

/* ---- Under another launcher ---- */

bool output_needs_filter(const struct style *chosen)
{
    return chosen->prefix || chosen->has_timestamps || chosen->merges || chosen->shows_one ||
           chosen->files[STDOUT_FILENO] || chosen->files[STDERR_FILENO];
}

/* The launcher waits for the end of the output, so it waits for the filter too. Signals are meant for the rank, whose
 * last words the filter must still pass on. */
static _Noreturn void run_filter(struct stream *streams[2], int ends[2][2], int ranks)
{
    sigset_t all;
    sigfillset(&all);
    sigprocmask(SIG_BLOCK, &all, NULL);
    const char *pmi = getenv("PMI_FD"); /* Hydra learns of a death when this closes */
    if (pmi && strtol(pmi, NULL, 10) > STDERR_FILENO)
        close((int)strtol(pmi, NULL, 10));
    start_sinks(ranks);
    struct pollfd hangups[2];
    for (int i = 0; i < 2; i++) {
        close(ends[i][1]);
        hangups[i] = (struct pollfd){.fd = dup(ends[i][0])};
        stream_add(sink_of[style->merges ? STDOUT_FILENO : STDOUT_FILENO + i], streams[i], ends[i][0]);
    }
    for (int i = 0; i < 2; i++)
        poll(&hangups[i], 1, -1);
    _exit(!output_finish(NULL));
}

void output_start_filter(const struct style *chosen, struct seat seat)
{
    struct stream *streams[2];
    int ends[2][2], status;
    set_style(chosen, seat.size);
    for (int i = 0; i < 2; i++) {
        if (!(streams[i] = stream_create(style->merges ? STDOUT_FILENO : STDOUT_FILENO + i, seat.rank)))
            exit(CLI_FAILURE);
        if (!open_ends(STDOUT_FILENO + i, isatty(STDOUT_FILENO + i), ends[i]))
            cli_fail("cannot open a pipe: %m");
    }
    pid_t child = fork(); /* twice, so that the program finds no child that it did not start */
    if (child == 0 && (child = fork()) != 0)
        _exit(child < 0);
    if (child == 0)
        run_filter(streams, ends, seat.local_size);
    if (child < 0 || waitpid(child, &status, 0) != child || status != 0)
        cli_fail("cannot start a process for the output of rank %d", seat.rank);
    for (int i = 0; i < 2; i++) {
        dup2(ends[i][1], STDOUT_FILENO + i);
        stream_free(streams[i]);
    }
}
