#include "base/settings.h"

#include "base/aliases.h"

#include <ctype.h>
#include <locale.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct setting;

/* Stores the value, which is trimmed and may be changed. Returns NULL, or what a value must be. */
typedef const char *setting_parser(const struct setting *setting, char *value, void *field);

struct setting {
    const char *name;
    size_t field;
    setting_parser *parse;
    const char *const *choices; /* ends in NULL */
    const char *default_value;
    const char *help;
};

const char *const settings_kernel_names[] = {"auto", "avx512", "avx2", "neon", "plain", NULL};
#define NAME(enumerator, name) name,
const char *const settings_algorithm_names[] = {ALGORITHMS(NAME) NULL};
const char *const settings_device_names[] = {"auto", TUTTI_VENDORS(NAME) NULL};
static const char *const transport_names[] = {"shm", "tcp", "ofi", "ucx", NULL};
static const char *const level_names[] = {"none", "version", "warn", "info", "trace", NULL};
static const char *const switch_names[] = {"0", "1", "no", "yes", "off", "on", "false", "true", NULL};

static const char *parse_choice(const struct setting *setting, char *value, void *field)
{
    int choice = text_find_word(setting->choices, value);
    if (choice < 0)
        return "one of";
    *(int *)field = choice;
    return NULL;
}

static const char *parse_choices(const struct setting *setting, char *value, void *field)
{
    unsigned chosen = 0;
    for (char *rest, *word = strtok_r(value, ", \t", &rest); word; word = strtok_r(NULL, ", \t", &rest)) {
        int choice = text_find_word(setting->choices, word);
        if (choice < 0)
            return "a list of";
        chosen |= 1U << choice;
    }
    if (!chosen)
        return "a list of";
    *(unsigned *)field = chosen;
    return NULL;
}

static const char *parse_switch(const struct setting *setting, char *value, void *field)
{
    (void)setting;
    int choice = text_find_word(switch_names, value);
    if (choice < 0)
        return "0 or 1";
    *(bool *)field = choice % 2;
    return NULL;
}

static const char *parse_number(const struct setting *setting, char *value, void *field)
{
    (void)setting;
    char *end;
    locale_t plain = newlocale(LC_NUMERIC_MASK, "C", NULL); /* the program's locale may have a decimal comma */
    double number = strtod_l(value, &end, plain);
    freelocale(plain);
    if (*end || !isfinite(number) || number < 0)
        return "a number, 0 or more, with no unit";
    *(double *)field = number;
    return NULL;
}

static const char *parse_positive(const struct setting *setting, char *value, void *field)
{
    double number = 0;
    parse_number(setting, value, &number);
    if (number == 0)
        return "a number above 0, with no unit";
    *(double *)field = number;
    return NULL;
}

static const char *parse_staging(const struct setting *setting, char *value, void *field)
{
    double number = 0;
    parse_number(setting, value, &number);
    if (number < 0.01 || number > 4096)
        return "a number of MiB, from 0.01 to 4096";
    *(double *)field = number;
    return NULL;
}

static int read_port(char **text)
{
    long port = strtol(*text, text, 10);
    *text += strspn(*text, " \t");
    return port >= 1 && port <= UINT16_MAX ? (int)port : 0;
}

static const char *parse_port(const struct setting *setting, char *value, void *field)
{
    (void)setting;
    int port = read_port(&value);
    if (!port || *value)
        return "a port, from 1 to 65535";
    *(int *)field = port;
    return NULL;
}

static const char *parse_port_range(const struct setting *setting, char *value, void *field)
{
    (void)setting;
    struct port_range range;
    range.first = range.last = read_port(&value);
    if (*value == '-' || *value == ':') {
        value++;
        range.last = read_port(&value);
    }
    if (!range.first || range.last < range.first || *value)
        return "a range of ports, like 50000-50100";
    *(struct port_range *)field = range;
    return NULL;
}

static const char *parse_flows(const struct setting *setting, char *value, void *field)
{
    (void)setting;
    bool is_auto = strcasecmp(value, "auto") == 0;
    long flows = strtol(value, &value, 10);
    if (!is_auto && (*value || flows < 1 || flows > 32))
        return "auto, or a number from 1 to 32";
    *(int *)field = (int)flows;
    return NULL;
}

static const char *parse_text(const struct setting *setting, char *value, void *field)
{
    (void)setting;
    snprintf(field, SETTING_TEXT_BYTES, "%s", value);
    return NULL;
}

bool settings_secret_is_made_up(const char *secret)
{
    return strncmp(secret, TUTTI_MADE_UP_SECRET, strlen(TUTTI_MADE_UP_SECRET)) == 0;
}

/* "none" is a secret like any other, which everybody knows. */
static const char *parse_secret(const struct setting *setting, char *value, void *field)
{
    if (settings_secret_is_made_up(value))
        return NULL;
    char none[] = "none";
    return parse_text(setting, strcasecmp(value, none) == 0 ? none : value, field);
}

static const char *parse_adapters(const struct setting *setting, char *value, void *field)
{
    bool is_valid = !strchr(value + 1, '^');
    for (const char *colon = value; (colon = strchr(colon + 1, ':'));)
        is_valid &= isdigit((unsigned char)colon[1]) != 0;
    return is_valid ? parse_text(setting, value, field) : "a list like mlx5_0:1,mlx5_1, with any ^ at its start";
}

static const char *parse_gid_index(const struct setting *setting, char *value, void *field)
{
    (void)setting;
    bool is_auto = strcasecmp(value, "auto") == 0;
    long index = is_auto ? -1 : strtol(value, &value, 10);
    if (!is_auto && (*value || index < -1 || index > 255)) /* -1 is NCCL's word for auto */
        return "auto, or a number from 0 to 255";
    *(int *)field = (int)index;
    return NULL;
}

static const char *parse_version(const struct setting *setting, char *value, void *field)
{
    (void)setting;
    long code = strtol(value, &value, 10);
    if (*value || code < 2000 || code > 999999)
        return "a version as one number, like 23007 for 2.30.7";
    *(int *)field = (int)code;
    return NULL;
}

/* Like text, but %h becomes the host's name and %p the process id. */
static const char *parse_path(const struct setting *setting, char *value, void *field)
{
    (void)setting;
    char host[256] = "";
    gethostname(host, sizeof host - 1);
    for (*(char *)field = '\0'; *value; value++) {
        if (value[0] == '%' && value[1] == 'h')
            text_append(field, SETTING_TEXT_BYTES, "%s", host), value++;
        else if (value[0] == '%' && value[1] == 'p')
            text_append(field, SETTING_TEXT_BYTES, "%d", getpid()), value++;
        else
            text_append(field, SETTING_TEXT_BYTES, "%c", *value);
    }
    return NULL;
}

/* A path, where words like "off" and "1" are not taken for the names of files. */
static const char *parse_trace(const struct setting *setting, char *value, void *field)
{
    bool is_on;
    if (parse_switch(setting, value, &is_on))
        return parse_path(setting, value, field);
    snprintf(field, SETTING_TEXT_BYTES, "%s", is_on ? "" : "none");
    return NULL;
}

#define FIELD(name) offsetof(struct settings, name)

static const struct setting table[] = {
    {"TUTTI_TRANSPORTS", FIELD(transports), parse_choices, transport_names, "shm," NETWORK_TRANSPORTS,
     "The links that may be used. Without shm, each rank acts as a host of its own. If the list leaves out tcp, "
     "hosts must talk through ofi or ucx, or init fails."},
    {"TUTTI_TIMEOUT", FIELD(timeout), parse_number, NULL, "0",
     "Seconds that an operation may wait with no progress before it fails; 0 means never."},
    {"TUTTI_STALL", FIELD(stall), parse_number, NULL, "10",
     "Seconds after which a wait for a late rank is logged; 0 logs no stall at all."},
    {"TUTTI_TRACE", FIELD(trace), parse_trace, NULL, "",
     "The file for the ranks' last calls after a failure, or none. By default tutti-UID-PROGRAM.json in TMPDIR."},
    {"TUTTI_SINGLE_COPY", FIELD(single_copy), parse_switch, NULL, "1",
     "0 keeps a rank from calling process_vm_readv, for a sandbox that would kill it for that."},
    {"TUTTI_REPRODUCIBLE", FIELD(reproducible), parse_switch, NULL, "0",
     "1 makes reductions across hosts give the same bits as on one host."},
    {"TUTTI_ALGO", FIELD(algorithms), parse_choices, settings_algorithm_names, "auto",
     "The algorithms to use across hosts, in the calls that one of them can serve."},
    {"TUTTI_LATENCY", FIELD(latency), parse_positive, NULL, "",
     "Microseconds between hosts, for the choice of algorithm. 20 by default, or 6 if they are on one machine."},
    {"TUTTI_BANDWIDTH", FIELD(bandwidth), parse_positive, NULL, "10",
     "Gbit/s that a host can send, and receive at the same time, for the choice of algorithm."},
    {"TUTTI_KERNELS", FIELD(kernels), parse_choice, settings_kernel_names, "auto",
     "The instruction set of the reduce and copy loops. All give the same bits."},
    {"TUTTI_DEVICE", FIELD(device), parse_choice, settings_device_names, "auto",
     "The only kind of device that may be used. With host, no driver is loaded."},
    {"TUTTI_DEVICE_STAGING", FIELD(device_staging), parse_staging, NULL, "32",
     "MiB that a rank on a device moves at a time. It takes three times as much device memory, or as much pinned "
     "memory."},
    {"TUTTI_SOCKET_IFNAME", FIELD(socket_ifname), parse_text, NULL, "",
     "Prefixes of the network interfaces to use, like eth,ib. A leading ^ excludes them; = asks for exact names."},
    {"TUTTI_FLOWS", FIELD(flows), parse_flows, NULL, "auto",
     "TCP connections on each rail that carries bulk data. By default 8 on a bond or through routers, and else 1."},
    {"TUTTI_IB_HCA", FIELD(ib_hca), parse_adapters, NULL, "",
     "Prefixes of the RDMA devices to use, with or without ports, like mlx5_0:1,mlx5_1; or none. ^ and = as above."},
    {"TUTTI_IB_GID_INDEX", FIELD(ib_gid_index), parse_gid_index, NULL, "auto",
     "The entry of each RDMA port's GID table to send from."},
    {"TUTTI_PORT_RANGE", FIELD(port_range), parse_port_range, NULL, "",
     "The ports that processes may listen on, one each, like 50000-50100. Any free port by default."},
    {"TUTTI_MASTER_PORT", FIELD(master_port), parse_port, NULL, "",
     "The port on MASTER_ADDR where the world's ranks meet. The one after MASTER_PORT by default."},
    {"TUTTI_SECRET", FIELD(secret), parse_secret, NULL, "",
     "Random text that all ranks share, and that keeps others out in place of the key file. With none, anybody may "
     "join."},
    {"TUTTI_HOSTID", FIELD(host_id), parse_text, NULL, "",
     "Processes that differ in this act as separate hosts, even where they could share memory."},
    {"TUTTI_SWITCH", FIELD(switch_path), parse_text, NULL, "",
     "The switches above this host, from the top, like spine1.leaf3. Taken from SLURM_TOPOLOGY_ADDR by default."},
    {"TUTTI_TOPO_DUMP_FILE", FIELD(topology_file), parse_path, NULL, "",
     "A file for this host's topology, in hwloc's XML. %h is the host's name, and %p the process id."},
    {"TUTTI_COMM_ID", FIELD(comm_id), parse_text, NULL, "",
     "HOST:PORT of rank 0. The NCCL and MCCL faces then give each rank the same id, which need not be passed on."},
    {"TUTTI_NCCL_VERSION", FIELD(nccl_version), parse_version, NULL, "23007",
     "What ncclGetVersion reports. Frameworks switch features on by this number."},
    {"TUTTI_DEBUG", FIELD(debug), parse_choice, level_names, "warn", "How much is logged."},
    {"TUTTI_DEBUG_FILE", FIELD(debug_file), parse_path, NULL, "",
     "A file for the log, in place of standard error. %h is the host's name, and %p the process id."},
};

/* Variables that `tutti run` sets, or that the compiler wrappers read. */
static const char *const other_names[] = {"TUTTI_RESPAWNED", "TUTTI_OUTER_LAUNCHER", "TUTTI_MPICC",
                                          "TUTTI_MPICXX",    "TUTTI_MPIFORT",        NULL};

/* The same for a setting. *source is the variable that gave the value: its own, or an alias. */
static size_t read_value(const struct setting *setting, char value[SETTING_TEXT_BYTES], const char **source)
{
    size_t length = variable_read(*source = setting->name, value);
    return length ? length : aliases_read(setting->name, value, source);
}

static void append_choices(char *text, size_t capacity, const struct setting *setting)
{
    for (int i = 0; setting->choices && setting->choices[i]; i++)
        text_append(text, capacity, "%s %s", i ? "," : "", setting->choices[i]);
}

static tutti_status read_setting(const struct setting *setting, struct settings *into)
{
    char value[SETTING_TEXT_BYTES], scratch[SETTING_TEXT_BYTES], choices[SETTING_TEXT_BYTES] = "";
    void *field = (char *)into + setting->field;
    if (snprintf(scratch, sizeof scratch, "%s", setting->default_value) > 0)
        setting->parse(setting, scratch, field);

    const char *source;
    size_t length = read_value(setting, value, &source);
    if (length >= sizeof value)
        return fail(TUTTI_ERR_SETTING, "%s is longer than %zu bytes", source, sizeof value - 1);
    const char *expected = length ? setting->parse(setting, memcpy(scratch, value, sizeof value), field) : NULL;
    if (!expected)
        return TUTTI_OK;
    append_choices(choices, sizeof choices, setting);
    return fail(TUTTI_ERR_SETTING, "%s is \"%s\", but must be %s%s", source, value, expected, choices);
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

tutti_status settings_read(struct settings *into)
{
    static atomic_bool warned;
    tutti_status status = TUTTI_OK;
    *into = (struct settings){0};
    for (size_t i = COUNT_OF(table); i-- > 0;) /* backward, so that the first bad one is reported */
        if (read_setting(&table[i], into) != TUTTI_OK)
            status = TUTTI_ERR_SETTING;
    log_configure((enum log_level)into->debug, into->debug_file);
    if (!atomic_exchange(&warned, true))
        warn_of_unknown_names();
    return status;
}

tutti_status settings_read_device(int *only)
{
    struct settings given = {0};
    const struct setting *setting = table;
    while (setting->field != FIELD(device))
        setting++;
    tutti_status status = read_setting(setting, &given);
    *only = given.device - 1;
    return status;
}

void settings_describe(void (*visit)(const tutti_fact *fact, void *context), void *context)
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

static const struct setting *find_setting(const char *name)
{
    for (const struct setting *setting = table; setting < table + COUNT_OF(table); setting++)
        if (strcmp(setting->name, name) == 0)
            return setting;
    return NULL;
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
