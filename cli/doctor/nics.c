/* The host's NICs, from the files that the kernel documents in sysfs-class-net and sysfs-class-infiniband. */
#include "doctor.h"

#include <arpa/inet.h>
#include <glob.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>

#define ADAPTERS "/sys/class/infiniband/"
#define INTERFACES "/sys/class/net/"

enum { PORT_DOWN = 1, PORT_ACTIVE = 4, PORT_ACTIVE_DEFER = 5, LINK_DISABLED = 3, CHANNEL_ADAPTER = 1 };

struct line {
    char text[64];
};

/* A file's first line, or "". The kernel refuses to read what does not apply. */
static struct line read_line(const char *folder, const char *name)
{
    struct line line;
    char *path = cli_format("%s/%s", folder, name);
    FILE *file = fopen(path, "re");
    if (!file || !fgets(line.text, sizeof line.text, file))
        *line.text = '\0';
    line.text[strcspn(line.text, "\n")] = '\0';
    if (file)
        fclose(file);
    free(path);
    return line;
}

/* The number at its start, as in "4: ACTIVE" and "2.5 Gb/sec (1X SDR)". */
static double read_number(const char *folder, const char *name)
{
    return strtod(read_line(folder, name).text, NULL);
}

static bool has_entry(const char *folder, const char *pattern)
{
    glob_t found;
    char *path = cli_format("%s/%s", folder, pattern);
    bool has_any = glob(path, 0, NULL, &found) == 0;
    globfree(&found);
    free(path);
    return has_any;
}

static void add_nic(json_t *nics, const char *name, double rate, double payload, bool is_rdma, const char *refusal,
                    const char *advice)
{
    if (rate > 0)
        json_object_set_new(nics, name,
                            json_pack("{sf sf sb so ss}", "rate", rate, "payload", payload, "is_rdma", is_rdma,
                                      "refusal", cli_json_string(refusal), "advice", advice));
}

/* Skips an interface that has neither a device nor a lower interface: a veth or a tunnel reports a made-up speed. Also
 * skips the members of a bond, which have an upper interface and no address. */
void list_interfaces(json_t *nics, const json_t *addresses)
{
    glob_t found;
    glob(INTERFACES "*", 0, NULL, &found);
    for (size_t i = 0; i < found.gl_pathc; i++) {
        const char *folder = found.gl_pathv[i], *name = folder + strlen(INTERFACES),
                   *note = cli_json_text(addresses, name);
        if (strcmp(read_line(folder, "operstate").text, "up") != 0 ||
            !(has_entry(folder, "device") || has_entry(folder, "lower_*")))
            continue;
        const char *colon = strchr(note, ':'), *refusal = colon ? colon + 2 : *note ? "" : "it has no address";
        bool lacks_address = !*note || strstr(note, "link-local");
        double rate = read_number(folder, "speed") / 1000;
        if (!lacks_address || !has_entry(folder, "upper_*"))
            add_nic(
                nics, name, rate, rate, false, refusal,
                lacks_address ? "Give it an address on each host (ip address add)."
                : *refusal
                    ? "Name it in TUTTI_SOCKET_IFNAME."
                    : "Give all hosts an address on its subnet, and check that they reach each other there (ping -I).");
    }
    globfree(&found);
}

/* ---- RDMA ---- */

struct setting {
    const char *name, *value;
};

/* Finds a setting such as IB_HCA, under the prefix that the user set it with (TUTTI_, NCCL_ or MCCL_). The TUTTI_ name
 * comes first in `facts`, and has the value in effect. */
static struct setting find_setting(json_t *facts, const char *suffix)
{
    struct setting found = {"", ""};
    for (void *at = json_object_iter(facts); at; at = json_object_iter_next(facts, at)) {
        const char *name = json_object_iter_key(at), *tail = strchr(name, '_'), *value = cli_json_text(facts, name);
        if (tail && strcmp(tail + 1, suffix) == 0 && *value &&
            (!*found.value || (!getenv(found.name) && strcmp(value, found.value) == 0)))
            found = (struct setting){name, value};
    }
    return found;
}

static bool is_selected(const json_t *notes, const char *port)
{
    char *fact = cli_format("RDMA port %s", port);
    bool is_left_out = strstr(cli_json_text(notes, fact), "left out");
    free(fact);
    return !is_left_out;
}

enum gid { GID_ABSENT, GID_EMPTY, GID_VERSION_1, GID_LINK_LOCAL, GID_ROUTABLE };

/* An entry that is not in use has no interface id, though on InfiniBand it may have the subnet's prefix. */
static enum gid classify_gid(const char *folder, long index)
{
    char name[64];
    struct in6_addr gid;
    snprintf(name, sizeof name, "gids/%ld", index);
    if (!has_entry(folder, name))
        return GID_ABSENT;
    if (inet_pton(AF_INET6, read_line(folder, name).text, &gid) != 1 || !(gid.s6_addr32[2] | gid.s6_addr32[3]))
        return GID_EMPTY;
    snprintf(name, sizeof name, "gid_attrs/types/%ld", index);
    if (strcmp(read_line(folder, name).text, "RoCE v2") != 0)
        return GID_VERSION_1;
    return IN6_IS_ADDR_LINKLOCAL(&gid) ? GID_LINK_LOCAL : GID_ROUTABLE;
}

static long find_best_gid(const char *folder)
{
    long best = 0;
    enum gid best_kind = GID_EMPTY, kind;
    for (long index = 0; best_kind != GID_ROUTABLE && (kind = classify_gid(folder, index)) != GID_ABSENT; index++)
        if (kind > best_kind)
            best = index, best_kind = kind;
    return best;
}

/* Returns whether the port has a usable GID. classify_gid() gives GID_VERSION_1 for InfiniBand's, which is enough
 * there. */
static bool check_gids(json_t *findings, const char *folder, const char *port, bool is_roce, struct setting chosen)
{
    static const char *const problems[] = {"does not exist", "is empty", "is of RoCE v1, which no router passes",
                                           "is link-local, which no router passes"};
    enum gid enough = is_roce ? GID_ROUTABLE : GID_VERSION_1;
    char *end;
    long best = find_best_gid(folder), index = strtol(chosen.value, &end, 10);
    bool is_chosen = *chosen.value && !*end && index >= 0, has_good_one = classify_gid(folder, best) >= enough;
    enum gid kind = classify_gid(folder, is_chosen ? index : best);
    if (kind >= enough)
        return true;
    char *advice =
        has_good_one ? cli_format("Set %s=%ld, or unset it.", chosen.name, best)
        : is_roce    ? cli_format("Give its interface an IP address (`rdma link` names it), in this network namespace.")
                     : cli_format("Have the subnet manager give the port a GUID.");
    enum level level = kind <= GID_EMPTY ? LEVEL_PROBLEM : LEVEL_WARNING;
    if (is_chosen)
        add_finding(findings, level, "RDMA", advice, "%s is %ld, but that GID of %s %s", chosen.name, index, port,
                    problems[kind]);
    else if (level == LEVEL_PROBLEM)
        add_finding(findings, level, "RDMA", advice, "%s has no GID", port);
    else
        add_finding(findings, level, "RDMA", advice, "the best GID of %s %s", port, problems[kind]);
    free(advice);
    return false;
}

/* Returns whether the port is active. Many adapters have an unused port, so an inactive one is a problem only if the
 * user named it. */
static bool check_state(json_t *findings, const char *folder, const char *port, bool is_asked_for)
{
    int state = (int)read_number(folder, "state");
    if (state == PORT_ACTIVE || state == PORT_ACTIVE_DEFER)
        return true;
    struct line logical = read_line(folder, "state"), physical = read_line(folder, "phys_state");
    const char *advice =
        state > PORT_DOWN ? "No subnet manager has set it up. Start one on the fabric (opensm), or check it (sminfo)."
        : (int)read_number(folder, "phys_state") == LINK_DISABLED
            ? "Enable it (ip link set DEVICE up, or ibportstate) and check its cable, or leave it out of NCCL_IB_HCA."
            : "Check its cable and the switch's port, or leave it out of NCCL_IB_HCA.";
    add_finding(findings, is_asked_for ? LEVEL_PROBLEM : LEVEL_WARNING, "RDMA", advice,
                "%s is not active: its state is \"%s\", and its link's \"%s\"", port, logical.text, physical.text);
    return false;
}

/* iWARP and EFA are not channel adapters, and nothing depends on their GIDs. */
static void check_active_port(json_t *findings, const char *folder, const char *port, struct setting gid_index)
{
    struct line layer = read_line(folder, "link_layer");
    bool has_gids = (int)read_number(folder, "../../node_type") == CHANNEL_ADAPTER,
         is_ethernet = strcmp(layer.text, "Ethernet") == 0;
    if (!has_gids || check_gids(findings, folder, port, is_ethernet, gid_index))
        add_finding(findings, LEVEL_OK, "RDMA", "", "%s is active: %s, %s", port,
                    has_gids && is_ethernet ? "RoCE" : layer.text, read_line(folder, "rate").text);
}

/* Up to QDR, InfiniBand sends ten bits for eight. */
static double payload_rate(const char *folder)
{
    struct line rate = read_line(folder, "rate");
    const char *width = strchr(rate.text, '(');
    double whole = strtod(rate.text, NULL), lanes = width ? strtod(width + 1, NULL) : 0;
    bool is_infiniband = strcmp(read_line(folder, "link_layer").text, "InfiniBand") == 0;
    return is_infiniband && whole <= 10 * lanes && !strstr(rate.text, "FDR") ? 0.8 * whole : whole;
}

void check_rdma(json_t *findings, json_t *facts, json_t *nics, const json_t *notes)
{
    static const char install[] = "Install libfabric or UCX with verbs, and see that TUTTI_TRANSPORTS allows it.";
    struct setting adapters = find_setting(facts, "IB_HCA"), gid_index = find_setting(facts, "IB_GID_INDEX");
    bool has_fabric = strcmp(cli_json_text(facts, "ofi"), "on") == 0 || strcmp(cli_json_text(facts, "ucx"), "on") == 0;
    char *left_out = cli_format("left out by %s", adapters.name), port[2 * NAME_MAX];
    int selected = 0, active = 0;
    double total = 0;
    glob_t found;
    glob(ADAPTERS "*/ports/*", 0, NULL, &found);
    for (size_t i = 0; i < found.gl_pathc; i++) {
        const char *folder = found.gl_pathv[i], *device = folder + strlen(ADAPTERS);
        snprintf(port, sizeof port, "%.*s:%s", (int)strcspn(device, "/"), device, strrchr(folder, '/') + 1);
        bool is_wanted = is_selected(notes, port);
        double rate = read_number(folder, "rate");
        selected += is_wanted;
        if (!is_wanted && (int)read_number(folder, "state") == PORT_ACTIVE)
            add_nic(nics, port, rate, rate, true, left_out, "Allow it in NCCL_IB_HCA, and unset NCCL_IB_DISABLE.");
        if (!is_wanted || !check_state(findings, folder, port, *adapters.value && !strchr(adapters.value, '^')))
            continue;
        check_active_port(findings, folder, port, gid_index);
        add_nic(nics, port, rate, payload_rate(folder), true, has_fabric ? "" : "ofi and ucx are off",
                has_fabric ? "Start the job with TUTTI_DEBUG=info, which says why it is not used." : install);
        active++;
        total += rate;
    }
    if (*adapters.value && !selected && strcasecmp(adapters.value, "none") != 0)
        add_finding(findings, LEVEL_WARNING, "RDMA", "Give it names that `rdma link` or ibstat lists, like mlx5_0:1.",
                    "%s is \"%s\", which leaves none of this host's %zu RDMA ports", adapters.name, adapters.value,
                    found.gl_pathc);
    if (active && !has_fabric)
        add_finding(findings, LEVEL_WARNING, "RDMA", install,
                    "jobs will use TCP, since ofi is off (%s), and so is ucx (%s)", cli_json_text(notes, "ofi"),
                    cli_json_text(notes, "ucx"));
    json_object_set_new(facts, "RDMA", json_sprintf("%d active, %g Gbit/s", active, total));
    globfree(&found);
    free(left_out);
}
