#include "cli.h"

#include <ctype.h>
#include <errno.h>
#include <limits.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <time.h>
#include <tutti.h>
#include <unistd.h>

static const char *program = "tutti";
static const char *subcommand; /* the subcommand's name, once it is known */

void cli_set_error_prefix(const char *name, const char *command)
{
    program = name;
    subcommand = command;
}

char *cli_make_printable(char *text)
{
    for (unsigned char *at = (unsigned char *)text; *at; at++) {
        if (at[0] == 0xc2 && at[1] >= 0x80 && at[1] < 0xa0) /* the C1 controls, in UTF-8 */
            at[0] = at[1] = '?';
        else if (*at < ' ' || *at == 0x7f)
            *at = '?';
    }
    return text;
}

__attribute__((format(printf, 1, 0))) static void print_error(const char *format, va_list arguments)
{
    char message[2048];
    vsnprintf(message, sizeof message, format, arguments);
    fprintf(stderr, "%s%s%s: %s\n", program, subcommand ? " " : "", subcommand ? subcommand : "",
            cli_make_printable(message));
}

void cli_error(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    print_error(format, arguments);
    va_end(arguments);
}

void cli_fail(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    print_error(format, arguments);
    va_end(arguments);
    exit(CLI_FAILURE);
}

void cli_usage_error(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    print_error(format, arguments);
    va_end(arguments);
    exit(CLI_USAGE);
}

void cli_flush(void)
{
    if (fflush(stdout) || ferror(stdout))
        cli_fail("cannot write to standard output");
}

static size_t smaller(size_t a, size_t b)
{
    return a < b ? a : b;
}

/* Levenshtein's distance over the start of each word, ignoring letter case and leading dashes. */
static size_t edit_distance(const char *a, const char *b)
{
    size_t row[64];
    a += strspn(a, "-");
    b += strspn(b, "-");
    size_t length = strnlen(b, CLI_COUNT(row) - 1);
    for (size_t j = 0; j <= length; j++)
        row[j] = j;
    for (; *a; a++) {
        size_t diagonal = row[0]++;
        for (size_t j = 1; j <= length; j++) {
            size_t replaced = diagonal + (tolower((unsigned char)*a) != tolower((unsigned char)b[j - 1]));
            diagonal = row[j];
            row[j] = smaller(replaced, smaller(row[j], row[j - 1]) + 1);
        }
    }
    return row[length];
}

void cli_unknown(const char *kind, const char *word, const void *rows, size_t count, size_t row_size)
{
    const char *nearest = NULL;
    size_t least = smaller(3, strlen(word + strspn(word, "-"))); /* further off than this, a hint only misleads */
    for (size_t i = 0; i < count; i++) {
        const char *name = *(const char *const *)((const char *)rows + i * row_size);
        size_t distance = name ? edit_distance(word, name) : least;
        if (distance < least) {
            least = distance;
            nearest = name;
        }
    }
    if (nearest)
        cli_usage_error("unknown %s '%s'; did you mean '%s'?", kind, word, nearest);
    cli_usage_error("unknown %s '%s'; see '%s%s%s --help'", kind, word, program, subcommand ? " " : "",
                    subcommand ? subcommand : "");
}

long long cli_parse_integer(const char *what, const char *text, long long min, long long max)
{
    char *end;
    errno = 0;
    long long value = strtoll(text, &end, 10);
    if (errno || end == text || !cli_is_word(end, "") || value < min || value > max)
        cli_usage_error("%s must be a whole number from %lld to %lld, not '%s'", what, min, max, text);
    return value;
}

bool cli_is_word(const char *text, const char *word)
{
    text += strspn(text, CLI_SPACE);
    size_t length = strlen(word);
    return strncasecmp(text, word, length) == 0 && !text[length + strspn(text + length, CLI_SPACE)];
}

bool cli_abbreviates(const char *text, const char *word)
{
    text += strspn(text, CLI_SPACE);
    size_t length = strcspn(text, CLI_SPACE);
    return length >= 2 && strncasecmp(text, word, length) == 0 && cli_is_word(text + length, "");
}

const char *cli_host_name(void)
{
    static char name[HOST_NAME_MAX + 1];
    if (!*name)
        gethostname(name, sizeof name - 1);
    return name;
}

size_t cli_parse_size(const char *what, const char *text)
{
    static const char prefixes[] = "kmgt";
    char *unit;
    double size = strtod(text, &unit);
    bool has_number = unit != text;
    unit += strspn(unit, CLI_SPACE);
    const char *prefix = *unit ? strchr(prefixes, tolower((unsigned char)*unit)) : NULL;
    if (prefix) {
        size = ldexp(size, 10 * (int)(prefix - prefixes + 1));
        unit += tolower((unsigned char)unit[1]) == 'i' ? 2 : 1;
    }
    if (!has_number || !(cli_is_word(unit, "") || cli_is_word(unit, "b")) || !(size >= 0 && size <= 0x1p50))
        cli_usage_error("%s must be a size such as 8, 64K, 1.5M or 1GiB, from 0 to 1024T, not '%s'", what, text);
    return (size_t)size;
}

static void *check_alloc(void *memory)
{
    if (!memory)
        cli_fail("out of memory");
    return memory;
}

void *cli_alloc(size_t count, size_t size)
{
    return check_alloc(calloc(count ? count : 1, size));
}

void *cli_realloc(void *memory, size_t count, size_t size)
{
    return check_alloc(reallocarray(memory, count ? count : 1, size));
}

char *cli_format(const char *format, ...)
{
    char *text;
    va_list arguments;
    va_start(arguments, format);
    int length = vasprintf(&text, format, arguments);
    va_end(arguments);
    return check_alloc(length < 0 ? NULL : text);
}

void cli_words_add(struct cli_words *words, const char *word)
{
    words->items = cli_realloc(words->items, (size_t)words->count + 2, sizeof *words->items);
    words->items[words->count++] = (char *)word;
    words->items[words->count] = NULL;
}

const char *cli_label(const tutti_counter *counter, const char *name)
{
    for (int i = 0; i < counter->label_count; i++)
        if (strcmp(counter->labels[i].name, name) == 0)
            return counter->labels[i].value;
    return "";
}

double cli_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

long long cli_now_ms(void)
{
    return (long long)(cli_now() * 1000);
}
