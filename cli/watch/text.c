/* The width of text on a terminal. */
#include "watch.h"

#include <limits.h>
#include <string.h>
#include <wchar.h>

size_t watch_text_fit(const char *text, int *columns)
{
    size_t bytes = 0, end = strcspn(text, "\n");
    int used = 0;
    while (bytes < end) {
        wchar_t character;
        size_t length = mbrtowc(&character, text + bytes, end - bytes, &(mbstate_t){0});
        int width = length <= end && wcwidth(character) >= 0 ? wcwidth(character) : 1;
        if (used + width > *columns)
            break;
        used += width;
        bytes += length <= end ? length : 1;
    }
    *columns = used;
    return bytes;
}

int watch_text_width(const char *text)
{
    int columns = INT_MAX;
    watch_text_fit(text, &columns);
    return columns;
}
