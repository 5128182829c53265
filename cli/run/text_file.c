#include "text_file.h"

#include "cli.h"

#include <string.h>

#define SPACES " \t\v\f"

/* Returns false at the end of the file. */
static bool read_line(struct text_file *file)
{
    size_t length = 0;
    int byte, previous = 0;
    for (bool skip = false; (byte = getc(file->stream)) != EOF && byte != '\n' && byte != '\r'; previous = byte) {
        if (byte == '\0')
            cli_usage_error("%s: this is not plain text; save it as ASCII or UTF-8", file->where);
        if (length == TEXT_FILE_MAX_LINE)
            cli_usage_error("%s: the line is longer than %d bytes", file->where, TEXT_FILE_MAX_LINE);
        bool opens = file->has_c_comments && !skip && !file->in_comment && previous == '/' && strchr("*/", byte);
        bool closes = file->in_comment && previous == '*' && byte == '/';
        if (opens)
            file->line[length - 1] = ' ';
        skip |= (opens && byte == '/') || (!file->in_comment && byte == '#');
        file->in_comment |= opens && byte == '*';
        file->line[length++] = (char)(skip || file->in_comment ? ' ' : byte);
        file->in_comment &= !closes;
        if (opens || closes)
            byte = 0;
    }
    int next = byte == '\r' ? getc(file->stream) : '\n';
    if (next != '\n')
        ungetc(next, file->stream);
    file->line[length] = '\0';
    return byte != EOF || length > 0;
}

char *text_file_next(struct text_file *file)
{
    static const char byte_order_mark[] = "\xef\xbb\xbf";
    if (!file->number)
        file->stream = fopen(file->path, "re");
    snprintf(file->where, sizeof file->where, "%.400s:%d", file->path, ++file->number);
    if (file->stream && read_line(file))
        return strncmp(file->line, byte_order_mark, 3) == 0 ? file->line + 3 : file->line;
    if (!file->stream || ferror(file->stream))
        cli_usage_error("cannot read the %s '%s': %m", file->kind, file->path);
    fclose(file->stream);
    if (file->in_comment)
        cli_usage_error("%s: a comment is not closed", file->path);
    return NULL;
}

char *text_file_word(char **rest, const char *joiners)
{
    char *word = *rest + strspn(*rest, SPACES), *from = word, *to = word;
    while (*from) {
        char *next = from + strspn(from, SPACES);
        if (next > from && (!*next || !(strchr(joiners, *next) || strchr(joiners, to[-1]))))
            break;
        *to++ = *next;
        from = next + 1;
    }
    *rest = from + (*from != '\0');
    *to = '\0';
    return *word ? word : NULL;
}
