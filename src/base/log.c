#include "base/base.h"

#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { LINE_BYTES = 2 * ERROR_BYTES };

struct pending_line {
    struct pending_line *next;
    char text[LINE_BYTES];
};

THREAD_LOCAL bool holds_engine_lock;
static _Atomic enum log_level threshold = LOG_WARN;
static char *_Atomic file_path;              /* NULL for standard error */
static struct pending_line *_Atomic pending; /* from log_later(), newest first */

/* The old path is leaked, since another thread may be using it. */
void log_configure(enum log_level level, const char *path)
{
    const char *current = file_path;
    threshold = level;
    if (strcmp(current ? current : "", path) != 0)
        file_path = *path ? strdup(path) : NULL;
}

static void write_line(const char *text)
{
    static atomic_bool has_complained;
    const char *path = file_path;
    char host[256] = "";
    gethostname(host, sizeof host - 1);
    int file = path ? open(path, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0666) : -1;
    if (file < 0 && path && !atomic_exchange(&has_complained, true))
        dprintf(STDERR_FILENO, "tutti %s:%d: warning: cannot write the log to %s: %m\n", host, getpid(), path);
    dprintf(file < 0 ? STDERR_FILENO : file, "tutti %s:%d: %s\n", host, getpid(), text);
    if (file >= 0)
        close(file);
}

void log_flush(void)
{
    struct pending_line *earliest = NULL, *next;
    for (struct pending_line *line = atomic_exchange(&pending, NULL); line; earliest = line, line = next) {
        next = line->next;
        line->next = earliest;
    }
    for (; earliest; earliest = next) {
        next = earliest->next;
        write_line(earliest->text);
        free(earliest);
    }
}

void log_message(bool is_deferred, enum log_level level, const char *format, ...)
{
    assert(is_deferred || !holds_engine_lock);
    if (level > threshold)
        return;
    char text[LINE_BYTES], *end = stpcpy(text, level == LOG_WARN ? "warning: " : "");
    int saved_errno = errno;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(end, LINE_BYTES - (size_t)(end - text), format, arguments);
    va_end(arguments);
    text_sanitize(text);
    struct pending_line *line;
    if (!is_deferred) {
        log_flush();
        write_line(text);
    } else if ((line = malloc(sizeof *line))) {
        memcpy(line->text, text, sizeof text);
        for (line->next = pending; !atomic_compare_exchange_weak(&pending, &line->next, line);)
            continue;
    }
    errno = saved_errno;
}
