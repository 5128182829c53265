/* Hydra's patterns, and the files that they name. Beside its %r, %h, %g and %t, there are %R for a rank with as many
 * digits as the job's size, which is how Open MPI names folders, and %T for the date and time. */
#include "run.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

static double started_at;

/* The first of the `letters` that follows a %, or 0. */
static char find_field(const char *pattern, const char *letters)
{
    for (const char *at = pattern; (at = strchr(at, '%')) && at[1]; at += 2)
        if (strchr(letters, at[1]))
            return at[1];
    return 0;
}

void pattern_check(const char *flag, const char *pattern)
{
    started_at = cli_now();
    for (const char *at = pattern; (at = strchr(at, '%')); at += 2)
        if (!at[1] || !strchr("rRhgtT%", at[1]))
            cli_usage_error("%s %s: after %% comes r for the rank, h for its host, t for the seconds, or %%", flag,
                            pattern);
}

char *pattern_quote(const char *text)
{
    char *pattern = cli_alloc(2 * strlen(text) + 1, 1), *end = pattern;
    for (; *text; *end++ = *text++)
        if (*text == '%')
            *end++ = '%';
    return pattern;
}

static void expand_field(char *text, size_t capacity, char letter, struct origin origin)
{
    time_t now = time(NULL);
    switch (letter) {
    case 'r': snprintf(text, capacity, "%d", origin.rank); break;
    case 'R': snprintf(text, capacity, "%0*d", snprintf(NULL, 0, "%d", origin.size), origin.rank); break;
    case 'h': snprintf(text, capacity, "%s", origin.host); break;
    case 'g': snprintf(text, capacity, "0"); break;
    case 't': snprintf(text, capacity, "%d", (int)(cli_now() - started_at)); break;
    case 'T': text[strftime(text, capacity, "%F %T", localtime_r(&now, &(struct tm){0}))] = '\0'; break;
    default: snprintf(text, capacity, "%c", letter);
    }
}

size_t pattern_expand(char *text, size_t capacity, const char *pattern, struct origin origin)
{
    size_t length = 0;
    for (; *pattern && length + 1 < capacity; pattern++) {
        if (*pattern == '%') {
            expand_field(text + length, capacity - length, *++pattern, origin);
            length += strlen(text + length);
        } else {
            text[length++] = *pattern;
        }
    }
    text[length] = '\0';
    return length;
}

/* A path that is cut is still too long to be opened. */
static void make_path(char path[PATH_MAX + 1], const struct style *style, int target, struct origin origin)
{
    const char *pattern = style->files[target];
    size_t length = *pattern == '/' ? 0 : (size_t)snprintf(path, PATH_MAX + 1, "%.*s/", PATH_MAX - 1, style->folder);
    pattern_expand(path + length, PATH_MAX + 1 - length, pattern, origin);
}

int pattern_open_file(const struct style *style, int target, struct origin origin)
{
    char path[PATH_MAX + 1];
    make_path(path, style, target, origin);
    int flags = O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC | (find_field(style->files[target], "rR") ? O_TRUNC : 0);
    int fd = open(path, flags, 0666);
    if (fd < 0 && errno == ENOENT) {
        for (char *slash = path; (slash = strchr(slash + 1, '/')); *slash = '/') {
            *slash = '\0';
            mkdir(path, 0777); /* if this fails, so does the open() */
        }
        fd = open(path, flags, 0666);
    }
    int error = errno;
    if (fd < 0)
        cli_error("cannot open '%s' for the output of rank %d: %m", path, origin.rank);
    errno = error;
    return fd;
}

void pattern_empty_shared_files(const struct style *style, const char *host)
{
    for (int target = STDOUT_FILENO; target <= STDERR_FILENO; target++) {
        if (!style->files[target] || find_field(style->files[target], "rR"))
            continue;
        char path[PATH_MAX + 1];
        make_path(path, style, target, (struct origin){.host = host});
        if (truncate(path, 0) != 0 && errno != ENOENT && errno != EINVAL) /* EINVAL: a device or a pipe */
            cli_fail("cannot write the job's output to '%s': %m", path);
    }
}
