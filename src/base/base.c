#include "base/base.h"

#include <ctype.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

/* The last error is on the heap to keep thread-local storage small. With any THREAD_LOCAL variable, all of that storage
 * must fit the few hundred bytes that glibc reserves for libraries loaded by dlopen(), as Python loads Tutti. */
static pthread_key_t last_error;

static __attribute__((constructor)) void create_last_error(void)
{
    pthread_key_create(&last_error, free);
}

/* Ends a text that fills `capacity` in "...", after a whole UTF-8 character. */
static void mark_cut(char *text, size_t capacity)
{
    char *end = text + capacity - sizeof "...";
    while (end > text && (*end & 0xc0) == 0x80)
        end--;
    memcpy(end, "...", sizeof "...");
}

void last_error_set(const char *format, ...)
{
    char text[ERROR_BYTES];
    va_list arguments;
    va_start(arguments, format);
    if (vsnprintf(text, sizeof text, format, arguments) >= (int)sizeof text)
        mark_cut(text, sizeof text);
    va_end(arguments);
    text_sanitize(text);
    char *buffer = pthread_getspecific(last_error);
    if (!buffer && (buffer = malloc(sizeof text)))
        pthread_setspecific(last_error, buffer);
    if (buffer)
        memcpy(buffer, text, sizeof text);
}

const char *tutti_last_error(void)
{
    const char *buffer = pthread_getspecific(last_error);
    return buffer ? buffer : "";
}

const char *tutti_status_text(tutti_status status)
{
#define STATUS_TEXT(name, text) text,
    static const char *const texts[] = {TUTTI_STATUSES(STATUS_TEXT)};
    return (size_t)status < COUNT_OF(texts) ? texts[status] : "unknown status";
}

const char *tutti_version(void)
{
#define QUOTE(major, minor, patch) #major "." #minor "." #patch
#define VERSION_TEXT(major, minor, patch) QUOTE(major, minor, patch)
    return VERSION_TEXT(TUTTI_VERSION_MAJOR, TUTTI_VERSION_MINOR, TUTTI_VERSION_PATCH);
}

char *text_append(char *text, size_t capacity, const char *format, ...)
{
    size_t used = strlen(text);
    va_list arguments;
    va_start(arguments, format);
    if (used + (size_t)vsnprintf(text + used, capacity - used, format, arguments) >= capacity)
        mark_cut(text, capacity);
    va_end(arguments);
    return text;
}

/* The length of the character at `c`; 0 if it is a control character or not UTF-8. */
static int printable_length(const unsigned char *c)
{
    static const unsigned least[] = {0, 0, 0xa0, 0x800, 0x10000}; /* 0x80 to 0x9f are control characters too */
    if (*c < 0xc0 || *c >= 0xf8)
        return *c >= ' ' && *c < 0x7f;
    int length = *c < 0xe0 ? 2 : *c < 0xf0 ? 3 : 4;
    unsigned code = *c & (0x7fU >> length);
    for (int i = 1; i < length; i++) {
        if ((c[i] & 0xc0) != 0x80)
            return 0;
        code = code << 6 | (c[i] & 0x3f);
    }
    return code >= least[length] && code <= 0x10ffff && (code < 0xd800 || code > 0xdfff) ? length : 0;
}

void text_sanitize(char *text)
{
    while (*text) {
        int length = printable_length((unsigned char *)text);
        if (!length)
            *text++ = '?';
        text += length;
    }
}

double clock_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

int text_find_word(const char *const *words, const char *word)
{
    for (int i = 0; words[i]; i++)
        if (strcasecmp(words[i], word) == 0)
            return i;
    return -1;
}

size_t text_copy_trimmed(char value[TUTTI_SETTING_BYTES], const char *text)
{
    while (isspace((unsigned char)*text))
        text++;
    size_t length = strlen(text);
    while (length && isspace((unsigned char)text[length - 1]))
        length--;
    snprintf(value, TUTTI_SETTING_BYTES, "%.*s", (int)min_size(length, TUTTI_SETTING_BYTES), text);
    return length;
}

size_t variable_read(const char *name, char value[TUTTI_SETTING_BYTES])
{
    const char *text = getenv(name);
    return text_copy_trimmed(value, text ? text : "");
}
