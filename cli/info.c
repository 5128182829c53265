/* `tutti info`: prints the components, topology and settings that tutti_describe() reports. */
#include "cli.h"

#include <jansson.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tutti.h>

enum { LINE_WIDTH = 80, NOTE_COLUMN = 6 };

static const char usage[] = "Usage: tutti info [--json]\n"
                            "       tutti info --plan ...  (see tutti info --plan --help)\n\n"
                            "Shows the version, the components and why any is off, the chosen kernels, this\n"
                            "host's topology, and each setting. The status is 1 if a setting is invalid.\n";

/* The facts are {section: {name: {"value": text, "note": text}}}. Jansson keeps their order. */
static void collect(const tutti_fact *fact, void *facts)
{
    json_object_set_new(
        cli_json_member(facts, fact->section, json_object), fact->name,
        json_pack("{so so}", "value", cli_json_string(fact->value), "note", cli_json_string(fact->note)));
}

/* Prints the text from `column` on, and wraps it at spaces onto lines that are indented to `column`. */
static void print_wrapped(const json_t *string, int column)
{
    char *text = cli_make_printable(cli_format("%s", json_string_value(string))), *rest = text;
    size_t room = column < LINE_WIDTH / 2 ? (size_t)(LINE_WIDTH - column) : LINE_WIDTH / 2;
    while (strlen(rest) > room) {
        char *space = memrchr(rest, ' ', room + 1);
        if (!space && !(space = strchr(rest, ' ')))
            break;
        printf("%.*s\n%*s", (int)(space - rest), rest, column, "");
        rest = space + 1;
    }
    puts(rest);
    free(text);
}

static void print_section(json_t *section)
{
    size_t width = 0;
    for (void *at = json_object_iter(section); at; at = json_object_iter_next(section, at))
        width = strlen(json_object_iter_key(at)) > width ? strlen(json_object_iter_key(at)) : width;
    for (void *at = json_object_iter(section); at; at = json_object_iter_next(section, at)) {
        const json_t *fact = json_object_iter_value(at);
        const json_t *value = json_object_get(fact, "value"), *note = json_object_get(fact, "note");
        int column = printf("  %-*s  ", (int)width, json_object_iter_key(at));
        if (json_string_length(value))
            print_wrapped(value, column);
        else
            puts("(empty)");
        if (json_string_length(note))
            print_wrapped(note, printf("%*s", NOTE_COLUMN, ""));
    }
}

static void print_facts(json_t *facts)
{
    for (void *at = json_object_iter(facts); at; at = json_object_iter_next(facts, at)) {
        printf("%s%s\n", at == json_object_iter(facts) ? "" : "\n", json_object_iter_key(at));
        print_section(json_object_iter_value(at));
    }
}

int info_main(int argc, char **argv)
{
    static const char *const options[] = {"--json", "--plan", "--help"};
    bool as_json = false;
    for (int i = 1; i < argc; i++)
        if (strcmp(argv[i], "--plan") == 0)
            return plan_main(argc, argv);
    for (int i = 1; i < argc; i++) {
        if (strcmp(argv[i], "--help") == 0 || strcmp(argv[i], "-h") == 0)
            return fputs(usage, stdout) < 0;
        if (strcmp(argv[i], "--json") != 0)
            CLI_UNKNOWN("option", argv[i], options);
        as_json = true;
    }
    json_t *facts = json_object();
    tutti_status status = tutti_describe(collect, facts);
    if (as_json) {
        json_object_set_new(facts, "error", status == TUTTI_OK ? json_null() : cli_json_string(tutti_last_error()));
        json_dumpf(facts, stdout, JSON_INDENT(2) | JSON_ENSURE_ASCII);
        putchar('\n');
    } else {
        print_facts(facts);
    }
    json_decref(facts);
    cli_flush();
    if (status != TUTTI_OK)
        cli_fail("%s", tutti_last_error());
    return 0;
}
