/* What the subcommands that write JSON share. */
#include "cli.h"

#include <jansson.h>
#include <stdlib.h>

json_t *cli_json_string(const char *text)
{
    json_t *string = json_string(text);
    if (string)
        return string;
    char *ascii = cli_format("%s", text);
    for (char *at = ascii; *at; at++)
        if (*at & 0x80)
            *at = '?';
    string = json_string(ascii);
    free(ascii);
    return string;
}

json_t *cli_json_member(json_t *object, const char *key, json_t *(*create)(void))
{
    if (!json_object_get(object, key))
        json_object_set_new_nocheck(object, key, create());
    return json_object_get(object, key);
}

double cli_json_number(const json_t *object, const char *key)
{
    return json_number_value(json_object_get(object, key));
}

const char *cli_json_text(const json_t *object, const char *key)
{
    const char *text = json_string_value(json_object_get(object, key));
    return text ? text : "";
}

void cli_json_add(json_t *object, const char *key, double amount)
{
    json_object_set_new(object, key, json_real(cli_json_number(object, key) + amount));
}
