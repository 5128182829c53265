/* Reads the files that users write for a launcher, a line at a time. */
#ifndef TUTTI_TEXT_FILE_H
#define TUTTI_TEXT_FILE_H

#include <stdbool.h>
#include <stdio.h>

enum { TEXT_FILE_MAX_LINE = 4096 };

struct text_file {
    const char *kind, *path; /* the kind is for messages: "hostfile" */
    bool has_c_comments;     /* // and C's own, beside # */
    char where[512];         /* "PATH:LINE" of the last line, for messages */

    FILE *stream;
    int number;
    bool in_comment;
    char line[TEXT_FILE_MAX_LINE + 1];
};

/* Returns the next line without its comments, or NULL at the end, where it closes the file. Exits on a mistake. */
char *text_file_next(struct text_file *file);

/* Cuts the next word off `*rest`, or returns NULL. Spaces around one of the `joiners` do not separate words. */
char *text_file_word(char **rest, const char *joiners);

#endif
