/* Collects and prints what the checks find. */
#include "doctor.h"

#include <stdarg.h>

static int counts[LEVEL_PROBLEM + 1];

void add_finding(json_t *findings, enum level level, const char *topic, const char *advice, const char *format, ...)
{
    char text[2048];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    json_array_append_new(findings,
                          json_pack("[isos]", level, topic, cli_json_string(cli_make_printable(text)), advice));
}

void print_finding(json_t *finding, const char *where)
{
    static const char *const levels[] = {"ok", "warning", "PROBLEM"};
    const char *topic, *text, *advice;
    int level;
    if (json_unpack(finding, "[isss]", &level, &topic, &text, &advice) != 0 || level < LEVEL_OK ||
        level > LEVEL_PROBLEM)
        return;
    counts[level]++;
    printf("%-8s %-12s %s%s%s\n", levels[level], topic, where, *where ? ": " : "", text);
    if (*advice)
        printf("%22s%s\n", "", advice);
    fflush(stdout);
}

void print_findings(json_t *findings)
{
    for (size_t i = 0; i < json_array_size(findings); i++)
        print_finding(json_array_get(findings, i), "");
    json_array_clear(findings);
}

int count_printed(enum level level)
{
    return counts[level];
}
