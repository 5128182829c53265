/* The flags of `mpirun`. One table serves the parser, the help and, through the help, docs/mpirun.md. */
#ifndef TUTTI_FLAGS_H
#define TUTTI_FLAGS_H

#include <stdbool.h>

enum action {
    /* Rows that start a section of the help */
    HEADING,

    /* Flags that are other flags */
    SAME_AS,
    SUBFLAGS,
    MCA,

    /* Hosts and programs */
    RANKS,
    PER_HOST,
    HOSTS,
    HOSTFILE,
    DEFAULT_HOSTFILE,
    ALLOCATION,
    ORDER_HOSTS,
    MAPPER,
    RANK_MAP,
    RANKFILE,
    PROGRAM_FILE,
    FLAG_FILES,
    FOLDER,
    SEARCH_PATH,
    PROGRAM_NAME,
    SHOW_HOSTS,
    SHOW_MAP,
    DRY_RUN,
    REPORT_PID,
    INPUT,
    TIMEOUT,
    STACK_TRACES,
    WITH_FT,
    AS,
    FOR_HYDRA,
    FOR_OPEN_MPI,
    IGNORE,
    REFUSE,
    VERSION,
    HELP,

    /* The environment */
    EXPORT,
    FIRST_OF_ENVIRONMENT = EXPORT,
    EXPORT_LIST,
    SET_ALL,
    SET,
    UNSET,
    PREPEND,
    APPEND,
    PASS_ALL,
    PASS_LIST,
    PROGRAM_PASS_ALL,
    PROGRAM_PASS_LIST,
    INTERFACES,
    NOT_INTERFACES,
    UNIVERSE,

    /* Across hosts, these are repeated to each rank, which applies them */
    MAP,
    FIRST_OF_RANK = MAP,
    RANK_BY,
    BIND,
    ONLY_CPUS,
    PHYSICAL,
    MEMORY,
    GPUS,
    REPORT_BINDINGS,
    TAG,
    PREFIX,
    TIMESTAMP,
    MERGE,
    ONLY_RANK,
    OUTPUT_PATTERN,
    ERROR_PATTERN,
    OUTPUT_FILE,
    OUTPUT_FOLDER,
    NO_COPY,
    KEEP_MPI,

    /* What mpirun tells itself there */
    UNDER,
    START_FOLDER,
    HOST_OF_RANKS,
    SLOTS_OF_RANKS,
};

struct flag {
    const char *names;  /* with spaces between them. "--output=tag" is the word `tag` in the value of --output */
    const char *values; /* a word for each */
    enum action action;
    const char *text; /* the help; for SAME_AS the other flag, with $ for the value; for REFUSE the advice */
};

/* Finds a flag, which may have one dash or two. Exits if there is none. */
const struct flag *flags_find(const char *word);

/* Finds the row for a word in the value of `parent`, or returns NULL. */
const struct flag *flags_find_word(const struct flag *parent, const char *word);

/* What a SAME_AS flag stands for, as "NAME=VALUE". The caller frees it. */
char *flags_substitute(const struct flag *flag, const char *value);

int flags_value_count(const struct flag *flag);
void flags_print_help(void);

#endif
