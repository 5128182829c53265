/* What the subcommands of `tutti` share. */
#ifndef TUTTI_CLI_H
#define TUTTI_CLI_H

#include <stdbool.h>
#include <stddef.h>

#define CLI_PRINTF __attribute__((format(printf, 1, 2)))
#define CLI_SPACE " \t\r\n"
#define CLI_COUNT(array) (sizeof(array) / sizeof *(array))

enum { CLI_FAILURE = 1, CLI_USAGE = 2 }; /* exit statuses */

/* Sets the words that errors start with. Both strings must stay valid, and `command` may be NULL. */
void cli_set_error_prefix(const char *name, const char *command);

/* Each prints "tutti COMMAND: message" as one line of standard error, with control characters made harmless. */
void cli_error(const char *format, ...) CLI_PRINTF;
_Noreturn void cli_fail(const char *format, ...) CLI_PRINTF;        /* exits with CLI_FAILURE */
_Noreturn void cli_usage_error(const char *format, ...) CLI_PRINTF; /* exits with CLI_USAGE */

/* Fails if any of standard output has been lost. */
void cli_flush(void);

/* The usage error for a `word` that is no known `kind` ("option"), with the nearest real name if one is close.
 * The names are the first member of each of the `count` rows of a table. */
_Noreturn void cli_unknown(const char *kind, const char *word, const void *rows, size_t count, size_t row_size);
#define CLI_UNKNOWN(kind, word, table) cli_unknown(kind, word, table, CLI_COUNT(table), sizeof *(table))

/* The decimal number in `text`, or a usage error that names `what` ("-n") and the range. */
long long cli_parse_integer(const char *what, const char *text, long long min, long long max);

/* Likewise for a size in bytes. K, KB and KiB all mean 1024, as they do to nccl-tests. */
size_t cli_parse_size(const char *what, const char *text);

/* Whether `text` is `word`, apart from letter case and surrounding space. */
bool cli_is_word(const char *text, const char *word);

/* Whether `text` is `word` or its first two letters or more, apart from letter case and surrounding space. */
bool cli_abbreviates(const char *text, const char *word);

const char *cli_host_name(void);

/* Replaces each control character, so that a terminal shows the text and does not obey it. Returns `text`. */
char *cli_make_printable(char *text);

/* These exit when memory runs out. The caller frees the result. */
void *cli_alloc(size_t count, size_t size); /* zeroed */
void *cli_realloc(void *memory, size_t count, size_t size);
char *cli_format(const char *format, ...) CLI_PRINTF;

/* An argument vector that grows. It does not copy its words. */
struct cli_words {
    char **items; /* ends with NULL */
    int count;
};

void cli_words_add(struct cli_words *words, const char *word);

/* The monotonic clock, in seconds and in milliseconds. */
double cli_now(void);
long long cli_now_ms(void);

/* JSON must be UTF-8, so in a text that is not, each byte past ASCII becomes '?'. */
struct json_t *cli_json_string(const char *text);

/* Access to an object's members. cli_json_member() creates a missing member; for the others it counts as 0 or "". */
struct json_t *cli_json_member(struct json_t *object, const char *key, struct json_t *(*create)(void));
double cli_json_number(const struct json_t *object, const char *key);
const char *cli_json_text(const struct json_t *object, const char *key);
void cli_json_add(struct json_t *object, const char *key, double amount);

/* The value of a counter's label, or "". */
struct tutti_counter;
const char *cli_label(const struct tutti_counter *counter, const char *name);

/* The subcommands. argv[0] is the subcommand's name, and the result is the exit status. */
int doctor_main(int argc, char **argv);
int info_main(int argc, char **argv);
int mpirun_main(int argc, char **argv); /* also under the names mpirun and mpiexec */
int perf_main(int argc, char **argv);   /* argv[0] may also be a program such as all_reduce_perf */
int plan_main(int argc, char **argv);   /* `tutti info --plan` */
int run_main(int argc, char **argv);
int spawn_main(int argc, char **argv);
int spawned_main(int argc, char **argv);
int status_main(int argc, char **argv);
int top_main(int argc, char **argv);

#endif
