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
