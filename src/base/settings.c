#include "base/settings.h"

#include <ctype.h>
#include <float.h>
#include <locale.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* How a value is written, which also fixes the type of its field: see parse(). */
enum syntax {
    CHOICE,
    CHOICES,
    SWITCH,
    NUMBER,
    POSITIVE,
    STAGING,
    BLOCK_COUNT,
    PORT,
    PORT_RANGE,
    FLOWS,
    GID_INDEX,
    VERSION,
    BACKEND,
    TEXT,
    SECRET,
    ADAPTERS,
    PATH,
    TRACE
};

struct setting {
    const char *name;
    size_t field;
    enum syntax syntax;
    const char *const *choices; /* ends in NULL */
    const char *default_value;
    const char *help;
};

const char *const settings_kernel_names[] = {"auto", "avx512", "avx2", "neon", "plain", NULL};
#define NAME(enumerator, name) name,
const char *const settings_algorithm_names[] = {ALGORITHMS(NAME) NULL};
const char *const settings_device_names[] = {"auto", TUTTI_VENDORS(NAME) NULL};
static const char *const transport_names[] = {"shm", "tcp", "ofi", "ucx", NULL};
static const char *const tolerance_names[] = {"no", "ulfm", NULL};
static const char *const level_names[] = {"none", "version", "warn", "info", "trace", NULL};
static const char *const switch_names[] = {"0", "1", "no", "yes", "off", "on", "false", "true", NULL};

static bool parse_choices(const char *const *choices, char *value, unsigned *field)
{
    unsigned chosen = 0;
    for (char *rest, *word = strtok_r(value, ", \t", &rest); word; word = strtok_r(NULL, ", \t", &rest)) {
        int choice = text_find_word(choices, word);
        if (choice < 0)
            return false;
        chosen |= 1U << choice;
    }
    if (chosen)
        *field = chosen;
    return chosen;
}

static bool parse_real(const char *value, double min, double max, double *field)
{
    char *end;
    locale_t plain = newlocale(LC_NUMERIC_MASK, "C", NULL); /* the program's locale may have a decimal comma */
    double number = strtod_l(value, &end, plain);
    freelocale(plain);
    bool is_valid = !*end && number >= min && number <= max;
    if (is_valid)
        *field = number;
    return is_valid;
}

static bool parse_int(const char *value, int min, int max, int *field)
{
    char *end;
    long number = strtol(value, &end, 10);
    bool is_valid = !end[strspn(end, " \t")] && number >= min && number <= max;
    if (is_valid)
        *field = (int)number;
    return is_valid;
}

static bool parse_port_range(char *value, struct port_range *field)
{
    struct port_range range;
    const char *first = strsep(&value, "-:"), *last = value ? value : first;
    bool is_valid =
        parse_int(first, 1, UINT16_MAX, &range.first) && parse_int(last, range.first, UINT16_MAX, &range.last);
    if (is_valid)
        *field = range;
    return is_valid;
}

static bool is_adapter_list(const char *value)
{
    for (const char *colon = value; (colon = strchr(colon + 1, ':'));)
        if (!isdigit((unsigned char)colon[1]))
            return false;
    return !strchr(value + 1, '^');
}

/* %h becomes the host's name and %p the process id. */
static void expand_path(const char *value, char field[SETTING_TEXT_BYTES])
{
    char host[256] = "";
    gethostname(host, sizeof host - 1);
    for (*field = '\0'; *value; value++) {
        if (value[0] == '%' && value[1] == 'h')
            text_append(field, SETTING_TEXT_BYTES, "%s", host), value++;
        else if (value[0] == '%' && value[1] == 'p')
            text_append(field, SETTING_TEXT_BYTES, "%d", getpid()), value++;
        else
            text_append(field, SETTING_TEXT_BYTES, "%c", *value);
    }
}

bool settings_secret_is_made_up(const char *secret)
{
    return strncmp(secret, TUTTI_MADE_UP_SECRET, strlen(TUTTI_MADE_UP_SECRET)) == 0;
}

static const char *store_text(const char *text, char field[SETTING_TEXT_BYTES])
{
    snprintf(field, SETTING_TEXT_BYTES, "%s", text);
    return NULL;
}

/* Stores `value`, which it may overwrite, and returns NULL. Or leaves `field` alone, and returns what a value must be.
 */
static const char *parse(const struct setting *setting, char *value, void *field)
{
    int choice = text_find_word(setting->choices ? setting->choices : switch_names, value);
    bool is_auto = strcasecmp(value, "auto") == 0;
    switch (setting->syntax) {
    case CHOICE:
        if (choice >= 0)
            *(int *)field = choice;
        return choice >= 0 ? NULL : "one of";
    case CHOICES: return parse_choices(setting->choices, value, field) ? NULL : "a list of";
    case SWITCH:
        if (choice >= 0)
            *(bool *)field = choice % 2;
        return choice >= 0 ? NULL : "0 or 1";
    case NUMBER: return parse_real(value, 0, DBL_MAX, field) ? NULL : "a number, 0 or more, with no unit";
    case POSITIVE: return parse_real(value, DBL_MIN, DBL_MAX, field) ? NULL : "a number above 0, with no unit";
    case STAGING: return parse_real(value, 0.01, 4096, field) ? NULL : "a number of MiB, from 0.01 to 4096";
    case BLOCK_COUNT: return parse_int(value, 1, 128, field) ? NULL : "a number from 1 to 128";
    case PORT: return parse_int(value, 1, UINT16_MAX, field) ? NULL : "a port, from 1 to 65535";
    case PORT_RANGE: return parse_port_range(value, field) ? NULL : "a range of ports, like 50000-50100";
    case FLOWS: /* auto leaves the field 0 */
        return is_auto || parse_int(value, 1, 32, field) ? NULL : "auto, or a number from 1 to 32";
    case GID_INDEX: /* -1 is NCCL's word for auto */
        return parse_int(is_auto ? "-1" : value, -1, 255, field) ? NULL : "auto, or a number from 0 to 255";
    case VERSION:
        return parse_int(value, 2000, 999999, field) ? NULL : "a version as one number, like 23007 for 2.30.7";
    case BACKEND: /* a variable is read too late to replace a library that the loader finds */
        return strcasecmp(value, "gloo") == 0 ? store_text("gloo", field)
                                              : "gloo; to replace NCCL, MCCL or MPI, use `tutti run --as`";
    case SECRET: /* "none", in any case, is a secret that everybody knows */
        return settings_secret_is_made_up(value) ? NULL : store_text(strcasecmp(value, "none") ? value : "none", field);
    case ADAPTERS:
        return is_adapter_list(value) ? store_text(value, field)
                                      : "a list like mlx5_0:1,mlx5_1, with any ^ at its start";
    case TRACE: /* a path, but words like "off" and "1" are not taken for file names */
    case PATH:
        expand_path(setting->syntax == PATH || choice < 0 ? value : choice % 2 ? "" : "none", field);
        return NULL;
    default: return store_text(value, field);
    }
}

#define FIELD(name) offsetof(struct settings, name)

static const struct setting table[] = {
    {"TUTTI_TRANSPORTS", FIELD(transports), CHOICES, transport_names, "shm," NETWORK_TRANSPORTS,
     "The links that may be used. Without shm, each rank acts as a host of its own. If the list leaves out tcp, "
     "hosts must talk through ofi or ucx, or init fails."},
    {"TUTTI_TIMEOUT", FIELD(timeout), NUMBER, NULL, "0",
     "Seconds that an operation may wait with no progress before it fails; 0 means never."},
    {"TUTTI_STALL", FIELD(stall), NUMBER, NULL, "10",
     "Seconds after which a wait for a late rank is logged; 0 logs no stall at all."},
    {"TUTTI_QUORUM", FIELD(quorum), SWITCH, NULL, "1",
     "0 lets any ranks go on without those that they cannot reach. Only for a job that is fenced by other means, since "
     "both sides of a partition then go on."},
    {"TUTTI_TRACE", FIELD(trace), TRACE, NULL, "",
     "The file for the ranks' last calls after a failure, or none. By default tutti-UID-PROGRAM.json in TMPDIR."},
    {"TUTTI_SINGLE_COPY", FIELD(single_copy), SWITCH, NULL, "1",
     "0 keeps a rank from calling process_vm_readv, which a sandbox may kill it for, and from lifting Yama's ban on "
     "it."},
    {"TUTTI_REPRODUCIBLE", FIELD(reproducible), SWITCH, NULL, "0",
     "1 makes reductions across hosts give the same bits as on one host."},
    {"TUTTI_ALGO", FIELD(algorithms), CHOICES, settings_algorithm_names, "auto",
     "The algorithms to use across hosts, in the calls that one of them can serve."},
    {"TUTTI_LATENCY", FIELD(latency), POSITIVE, NULL, "",
     "Microseconds between hosts, for the choice of algorithm. 20 by default, or 6 if they are on one machine."},
    {"TUTTI_BANDWIDTH", FIELD(bandwidth), POSITIVE, NULL, "",
     "Gbit/s of a host each way, for the choice of algorithm. By default the rate of the slowest host's NICs."},
    {"TUTTI_KERNELS", FIELD(kernels), CHOICE, settings_kernel_names, "auto",
     "The instruction set of the reduce and copy loops. All give the same bits."},
    {"TUTTI_DEVICE", FIELD(device), CHOICE, settings_device_names, "auto",
     "The only kind of device that may be used. With host, no driver is loaded."},
    {"TUTTI_DEVICE_STAGING", FIELD(device_staging), STAGING, NULL, "32",
     "MiB that a rank on a device moves at a time. It takes three times as much device memory, and up to as "
     "much pinned memory."},
    {"TUTTI_DEVICE_BLOCKS", FIELD(device_blocks), BLOCK_COUNT, NULL, "32",
     "The most thread blocks, and so multiprocessors, that a rank's kernel uses. It leaves half of a GPU's free."},
    {"TUTTI_SOCKET_IFNAME", FIELD(socket_ifname), TEXT, NULL, "",
     "Prefixes of the network interfaces to use, like eth,ib, or subnets, like 10.1.0.0/16. A leading ^ excludes them; "
     "= asks for exact names."},
    {"TUTTI_FLOWS", FIELD(flows), FLOWS, NULL, "auto",
     "TCP connections on each rail that carries bulk data. By default 8 on a bond or through routers, and else 1."},
    {"TUTTI_IB_HCA", FIELD(ib_hca), ADAPTERS, NULL, "",
     "Prefixes of the RDMA devices to use, with or without ports, like mlx5_0:1,mlx5_1; or none. ^ and = as above."},
    {"TUTTI_IB_GID_INDEX", FIELD(ib_gid_index), GID_INDEX, NULL, "auto",
     "The entry of each RDMA port's GID table to send from."},
    {"TUTTI_PORT_RANGE", FIELD(port_range), PORT_RANGE, NULL, "",
     "The ports that processes may listen on, one each, like 50000-50100. Any free port by default."},
    {"TUTTI_PUBLIC_ADDRESS", FIELD(public_address), TEXT, NULL, "",
     "The host at which this process's TUTTI_PORT_RANGE is published, if it is in a container or behind other NAT."},
    {"TUTTI_MASTER_PORT", FIELD(master_port), PORT, NULL, "",
     "The port on MASTER_ADDR for the world's bootstrap. The one after MASTER_PORT by default."},
    {"TUTTI_SECRET", FIELD(secret), SECRET, NULL, "",
     "Random text that all ranks share, and that keeps others out in place of the key file. With none, anybody may "
     "join."},
    {"TUTTI_HOSTID", FIELD(host_id), TEXT, NULL, "",
     "Processes that differ in this act as separate hosts, even where they could share memory."},
    {"TUTTI_SWITCH", FIELD(switch_path), TEXT, NULL, "",
     "The switches above this host, from the top, like spine1.leaf3. Taken from SLURM_TOPOLOGY_ADDR by default."},
    {"TUTTI_TOPO_DUMP_FILE", FIELD(topology_file), PATH, NULL, "",
     "A file for this host's topology, in hwloc's XML. %h is the host's name, and %p the process id."},
    {"TUTTI_COMM_ID", FIELD(comm_id), TEXT, NULL, "",
     "HOST:PORT of rank 0. The NCCL and MCCL faces then give each rank the same id, which need not be passed on."},
    {"TUTTI_NCCL_VERSION", FIELD(nccl_version), VERSION, NULL, "23007",
     "What ncclGetVersion reports. Frameworks switch features on by this number."},
    {"TUTTI_WITH_FT", FIELD(with_ft), CHOICE, tolerance_names, "no",
     "With ulfm on all ranks, an MPI program can go on after a rank has died. --with-ft sets this."},
    {"TUTTI_NAME_FOLDER", FIELD(name_folder), TEXT, NULL, "",
     "A folder through which all of your jobs share the names of MPI_Publish_name. By default a name is kept in the "
     "home folder, and is seen only by its job and those that it spawns."},
    {"TUTTI_AS", FIELD(as), BACKEND, NULL, "",
     "With gloo, the Python package serves the host tensors of torch.distributed programs that name Gloo or no "
     "backend. --as gloo sets this."},
    {"TUTTI_DEBUG", FIELD(debug), CHOICE, level_names, "warn", "How much is logged."},
    {"TUTTI_DEBUG_FILE", FIELD(debug_file), PATH, NULL, "",
     "A file for the log, in place of standard error. %h is the host's name, and %p the process id."},
};

/* Variables that `tutti run` sets, or that the compiler wrappers read. */
static const char *const other_names[] = {
    "TUTTI_RESPAWNED",  "TUTTI_OUTER_LAUNCHER", "TUTTI_ADDED_VARIABLES", "TUTTI_APPNUM",  "TUTTI_PARENT_PORT",
    "TUTTI_SPLIT_HOST", "TUTTI_MPICC",          "TUTTI_MPICXX",          "TUTTI_MPIFORT", NULL};

static const struct setting *find_setting(const char *name)
{
    for (const struct setting *setting = table; setting < table + COUNT_OF(table); setting++)
        if (strcmp(setting->name, name) == 0)
            return setting;
    return NULL;
}

/* From settings_override(), or NULL. The earlier ones are kept, since another thread may be reading one. */
static const struct override {
    const struct override *earlier;
    char text[];
} * _Atomic overrides[COUNT_OF(table)];

/* The override, or else variable_read() of the setting or of its aliases. *source is the variable that gave the value.
 */
static size_t read_value(const struct setting *setting, char value[SETTING_TEXT_BYTES], const char **source)
{
    const struct override *override = overrides[setting - table];
    *source = setting->name;
    if (override)
        return text_copy_trimmed(value, override->text);
    size_t length = variable_read(setting->name, value);
    return length ? length : aliases_read(setting->name, value, source);
}

static void append_choices(char *text, size_t capacity, const struct setting *setting)
{
    for (int i = 0; setting->choices && setting->choices[i]; i++)
        text_append(text, capacity, "%s %s", i ? "," : "", setting->choices[i]);
}

/* Stores the default, and then `value` unless that is empty or invalid. `length` is what it had before it was cut. */
static tutti_status store_setting(const struct setting *setting, const char *source,
                                  const char value[SETTING_TEXT_BYTES], size_t length, struct settings *into)
{
    char scratch[SETTING_TEXT_BYTES], choices[SETTING_TEXT_BYTES] = "";
    void *field = (char *)into + setting->field;
    if (snprintf(scratch, sizeof scratch, "%s", setting->default_value) > 0)
        parse(setting, scratch, field);
    if (length >= sizeof scratch)
        return fail(TUTTI_ERR_SETTING, "%s is longer than %zu bytes", source, sizeof scratch - 1);
    const char *expected = length ? parse(setting, memcpy(scratch, value, length + 1), field) : NULL;
    if (!expected)
        return TUTTI_OK;
    append_choices(choices, sizeof choices, setting);
    return fail(TUTTI_ERR_SETTING, "%s is \"%s\", but must be %s%s", source, value, expected, choices);
}

static tutti_status read_setting(const struct setting *setting, struct settings *into)
{
    char value[SETTING_TEXT_BYTES];
    const char *source;
    size_t length = read_value(setting, value, &source);
    return store_setting(setting, source, value, length, into);
}

enum { NAME_BYTES = 64 };

static size_t edit_distance(const char *typed, const char *name)
{
    size_t length = strlen(name), row[NAME_BYTES];
    for (size_t j = 0; j < NAME_BYTES; j++)
        row[j] = j;
    for (; *typed; typed++) {
        size_t diagonal = row[0]++;
        for (size_t j = 1; j <= length; j++) {
            size_t replaced = diagonal + (toupper((unsigned char)*typed) != name[j - 1]);
            diagonal = row[j];
            row[j] = min_size(replaced, min_size(row[j], row[j - 1]) + 1);
        }
    }
    return row[length];
}

static void warn_of_unknown_names(void)
{
    for (char **variable = environ; *variable; variable++) {
        char name[NAME_BYTES];
        snprintf(name, sizeof name, "%.*s", (int)strcspn(*variable, "="), *variable);
        if (strncasecmp(name, "TUTTI_", strlen("TUTTI_")) != 0 || text_find_word(other_names, name) >= 0)
            continue;
        const char *nearest = table[0].name;
        for (size_t i = 1; i < COUNT_OF(table); i++)
            if (edit_distance(name, table[i].name) < edit_distance(name, nearest))
                nearest = table[i].name;
        if (strcmp(name, nearest) != 0)
            log_line(LOG_WARN, "%s is not a setting, and has no effect; the nearest is %s", name, nearest);
    }
}

static tutti_status read_all(struct settings *into)
{
    tutti_status status = TUTTI_OK;
    *into = (struct settings){0};
    for (size_t i = COUNT_OF(table); i-- > 0;) /* backward, so that the last error names the first bad setting */
        if (read_setting(&table[i], into) != TUTTI_OK)
            status = TUTTI_ERR_SETTING;
    return status;
}

static void start_log(const struct settings *settings, bool sets_log)
{
    static atomic_bool has_run;
    bool is_first = !atomic_exchange(&has_run, true);
    if (sets_log || is_first)
        log_configure((enum log_level)settings->debug, settings->debug_file);
    if (is_first)
        warn_of_unknown_names();
}

tutti_status settings_read(struct settings *into, bool sets_log)
{
    tutti_status status = read_all(into);
    start_log(into, sets_log);
    return status;
}

tutti_status settings_read_device(int *only)
{
    struct settings given = {0};
    tutti_status status = read_setting(find_setting("TUTTI_DEVICE"), &given);
    *only = given.device - 1;
    return status;
}

void settings_describe(fact_visitor *visit, void *context)
{
    for (const struct setting *setting = table; setting < table + COUNT_OF(table); setting++) {
        char value[SETTING_TEXT_BYTES], help[ERROR_BYTES] = "";
        tutti_fact fact = {"settings", setting->name, setting->default_value, help};
        const char *source;
        if (read_value(setting, value, &source))
            fact.value = setting->field == FIELD(secret) ? "(hidden)" : value;
        text_append(help, sizeof help, "%s%s", setting->help, setting->choices ? " Values:" : "");
        append_choices(help, sizeof help, setting);
        visit(&fact, context);
    }
    aliases_describe(visit, context);
}

const char *settings_source(const char *name)
{
    read_value(find_setting(name), (char[SETTING_TEXT_BYTES]){0}, &name);
    return name;
}

tutti_status tutti_setting(const char *name, char value[TUTTI_SETTING_BYTES])
{
    if (!name || !value)
        return fail(TUTTI_ERR_ARGUMENT, "%s is NULL", name ? "value" : "name");
    const struct setting *setting = find_setting(name);
    if (!setting)
        return fail(TUTTI_ERR_ARGUMENT, "%.64s is not a setting", name);
    const char *source;
    if (!read_value(setting, value, &source))
        snprintf(value, TUTTI_SETTING_BYTES, "%s", setting->default_value);
    return read_setting(setting, &(struct settings){0});
}

static bool has_alias(const char *name)
{
    return strcmp(settings_source(name), name) != 0;
}

void settings_read_for_observer(struct settings *into)
{
    char error[ERROR_BYTES] = "";
    if (read_all(into) != TUTTI_OK)
        text_append(error, sizeof error, "%s", tutti_last_error());
    into->transports = TRANSPORT_SHM | TRANSPORT_TCP;
    into->timeout = 0;
    if (has_alias("TUTTI_HOSTID"))
        *into->host_id = '\0';
    if (has_alias("TUTTI_DEBUG_FILE"))
        *into->debug_file = '\0';
    if (has_alias("TUTTI_DEBUG"))
        into->debug = LOG_WARN;
    start_log(into, false);
    if (strncmp(error, "TUTTI_", strlen("TUTTI_")) == 0)
        log_line(LOG_WARN, "%s; the default is used", error);
}

tutti_status settings_override(const char *name, const char *text)
{
    const struct setting *setting = find_setting(name);
    if (!setting)
        return fail(TUTTI_ERR_ARGUMENT, "%.64s is not a setting", name);
    char value[SETTING_TEXT_BYTES];
    size_t length = text_copy_trimmed(value, text);
    tutti_status status = store_setting(setting, name, value, length, &(struct settings){0});
    if (status != TUTTI_OK)
        return status;
    struct override *override = malloc(sizeof *override + length + 1);
    if (!override)
        return fail(TUTTI_ERR_MEMORY, "out of memory");
    override->earlier = overrides[setting - table];
    memcpy(override->text, value, length + 1);
    overrides[setting - table] = override;
    return TUTTI_OK;
}

static int kind_of(const struct setting *setting)
{
    switch (setting->syntax) {
    case CHOICE:
    case SWITCH: return TUTTI_SETTING_CHOICE;
    case NUMBER:
    case POSITIVE:
    case STAGING: return TUTTI_SETTING_REAL;
    case BLOCK_COUNT:
    case PORT:
    case FLOWS:
    case GID_INDEX:
    case VERSION: return TUTTI_SETTING_INTEGER;
    default: return TUTTI_SETTING_TEXT;
    }
}

static double number_of(const struct setting *setting, const struct settings *from)
{
    const void *field = (const char *)from + setting->field;
    switch (kind_of(setting)) {
    case TUTTI_SETTING_TEXT: return 0;
    case TUTTI_SETTING_REAL: return *(const double *)field;
    default: return setting->syntax == SWITCH ? *(const bool *)field : *(const int *)field;
    }
}

tutti_status tutti_setting_at(int index, tutti_setting_info *info)
{
    static const char *const off_and_on[] = {"off", "on", NULL};
    if (!info)
        return fail(TUTTI_ERR_ARGUMENT, "info is NULL");
    if (index < 0 || index >= (int)COUNT_OF(table) - 1)
        return fail(TUTTI_ERR_ARGUMENT, "index is %d, but the settings are 0 to %zu", index, COUNT_OF(table) - 2);
    const struct setting *setting = &table[index + (&table[index] >= find_setting("TUTTI_SECRET"))];
    struct settings given = {0};
    *info = (tutti_setting_info){setting->name, setting->help, kind_of(setting)};
    if (info->kind == TUTTI_SETTING_CHOICE)
        info->choices = setting->syntax == SWITCH ? off_and_on : setting->choices;
    store_setting(setting, setting->name, (char[SETTING_TEXT_BYTES]){0}, 0, &given);
    info->default_number = number_of(setting, &given);
    read_setting(setting, &given);
    info->number = number_of(setting, &given);
    return TUTTI_OK;
}
