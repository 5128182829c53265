/* The environment's settings. Each is one row of the table in settings.c, which also feeds `tutti info`. */
#ifndef BASE_SETTINGS_H
#define BASE_SETTINGS_H

#include "base/base.h"

enum { SETTING_TEXT_BYTES = TUTTI_SETTING_BYTES };
enum { TRANSPORT_SHM = 1, TRANSPORT_TCP = 2, TRANSPORT_OFI = 4, TRANSPORT_UCX = 8 };
enum { TRANSPORT_FABRICS = TRANSPORT_OFI | TRANSPORT_UCX };

#define NETWORK_TRANSPORTS "tcp,ofi,ucx"

#define ALGORITHMS(X)                 \
    X(ALGORITHM_AUTO, "auto")         \
    X(ALGORITHM_RING, "ring")         \
    X(ALGORITHM_TREE, "tree")         \
    X(ALGORITHM_RD, "rd")             \
    X(ALGORITHM_HD, "hd")             \
    X(ALGORITHM_NHR, "nhr")           \
    X(ALGORITHM_MESH, "mesh")         \
    X(ALGORITHM_BINOMIAL, "binomial") \
    X(ALGORITHM_PIPELINE, "pipeline") \
    X(ALGORITHM_BRUCK, "bruck")       \
    X(ALGORITHM_PAIRWISE, "pairwise") \
    X(ALGORITHM_AGGREGATE, "aggregate")

enum algorithm { ALGORITHMS(TUTTI_ENUMERATOR) ALGORITHM_COUNT };

struct port_range {
    int first, last; /* both 0 for any port */
};

struct settings {
    unsigned transports;
    int kernels;           /* 0 for the fastest, or an index into settings_kernel_names */
    int device;            /* 0 for any, or 1 + the only vendor that may be used */
    double device_staging; /* MiB */
    int device_blocks;
    bool single_copy;
    bool reproducible;
    bool quorum;
    unsigned algorithms; /* a bit for each that is asked for */
    double latency;      /* microseconds; 0 if it is not set */
    double bandwidth;    /* Gbit/s; 0 if it is not set */
    double timeout;      /* seconds; 0 for never */
    double stall;        /* seconds; 0 for never */
    char trace[SETTING_TEXT_BYTES];
    int debug; /* an enum log_level */
    char debug_file[SETTING_TEXT_BYTES];
    char socket_ifname[SETTING_TEXT_BYTES];
    int flows; /* 0 to let each route decide */
    char ib_hca[SETTING_TEXT_BYTES];
    int ib_gid_index; /* -1 leaves the choice to libfabric or UCX */
    struct port_range port_range;
    char public_address[SETTING_TEXT_BYTES];
    int master_port;                 /* 0 if not set */
    char secret[SETTING_TEXT_BYTES]; /* "" if `tutti run` made it up */
    char host_id[SETTING_TEXT_BYTES];
    char switch_path[SETTING_TEXT_BYTES];
    char topology_file[SETTING_TEXT_BYTES];
    char comm_id[SETTING_TEXT_BYTES];
    int nccl_version;
    int with_ft;                          /* only checked here: the MPI face reads its text */
    char name_folder[SETTING_TEXT_BYTES]; /* likewise */
    char as[SETTING_TEXT_BYTES];          /* likewise, for the Python package */
};

extern const char *const settings_kernel_names[];
extern const char *const settings_device_names[];
extern const char *const settings_algorithm_names[];

/* Reads the environment. A bad value leaves the default in place, and fails the call. The process's first call warns of
 * unknown names, and configures the log even without `sets_log`. */
tutti_status settings_read(struct settings *into, bool sets_log);

/* The same for an engine that only observes NCCL. It takes no NIC, and no variable of NCCL's that would make it write
 * to NCCL's files or keep quiet. */
void settings_read_for_observer(struct settings *into);

/* From now on, `text` stands for the environment's value. A text that is invalid is refused. */
tutti_status settings_override(const char *name, const char *text);

/* Whether `tutti run` generated this value of TUTTI_SECRET. Such a secret guards only that run's world. */
bool settings_secret_is_made_up(const char *secret);

/* The variable that gives a setting its value: its own name, or an alias. */
const char *settings_source(const char *name);

/* Reads only TUTTI_DEVICE. *only becomes a tutti_vendor, or -1 for any. */
tutti_status settings_read_device(int *only);

void settings_describe(fact_visitor *visit, void *context);

/* ---- aliases.c: NCCL_ and MCCL_ variables as other names of settings ---- */

/* Copies the value that an alias gives `setting`, sets *source to the alias, and returns the length; or returns 0. */
size_t aliases_read(const char *setting, char value[SETTING_TEXT_BYTES], const char **source);

/* Both report each NCCL_ or MCCL_ variable that is set: its effect, or why it has none. aliases_log() does so once. */
void aliases_describe(fact_visitor *visit, void *context);
void aliases_log(void);

#endif
