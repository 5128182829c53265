#include "boot/address.h"

#include "boot/sysfs.h"

#include <arpa/inet.h>
#include <glob.h>
#include <limits.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* All zero if that entry of the GID table is not in use. */
static struct in6_addr read_gid(const char *folder, int index)
{
    char line[64];
    struct in6_addr gid = {0};
    *strchrnul(read_line(folder, TEXT("gids/%d", index), line, sizeof line), '\n') = '\0';
    inet_pton(AF_INET6, line, &gid);
    return gid.s6_addr32[2] || gid.s6_addr32[3] ? gid : in6addr_any;
}

/* Under RoCE a GID is an IP address. A library that connects by address selects the port and the GID by its source. */
static struct in6_addr source_address(const char *folder, int gid_index)
{
    enum { GIDS_SEARCHED = 32 };
    char line[64];
    if (!strstr(read_line(folder, "link_layer", line, sizeof line), "Ethernet"))
        return in6addr_any;
    if (gid_index >= 0)
        return read_gid(folder, gid_index);
    for (int index = 0; index < GIDS_SEARCHED; index++) {
        struct in6_addr gid = read_gid(folder, index);
        if (IN6_IS_ADDR_V4MAPPED(&gid))
            return gid;
    }
    return in6addr_any;
}

/* The number that starts a file, as in "2.5 Gb/sec (1X SDR)", in any locale. 0 if it is -1 or absent. */
static double read_rate(const char *folder, const char *name)
{
    char line[64], *end;
    double rate = (double)strtol(read_line(folder, name, line, sizeof line), &end, 10);
    return rate < 0 ? 0 : rate + (*end == '.' ? (double)strtol(end + 1, NULL, 10) / 10 : 0);
}

/* A Slingshot device has no rate of its own. Like libfabric, take that of the interface on the same PCI function. */
static double interface_gbits(const char *device_folder)
{
    glob_t found = {0};
    bool has_interface = glob(TEXT("%s/device/net/*", device_folder), 0, NULL, &found) == 0;
    double mbits = has_interface ? read_rate(found.gl_pathv[0], "speed") : 0;
    globfree(&found);
    return mbits / 1000;
}

/* Fills in `adapter` from a port's folder in sysfs. Returns NULL, or why the port cannot be used. Slingshot's devices
 * have neither ports nor GIDs. */
static const char *read_port(const char *folder, const struct settings *settings, const struct gpus *gpus,
                             struct adapter *adapter)
{
    const char *device = strchr(folder + strlen("/sys/class/"), '/') + 1, *list = settings->ib_hca;
    const char *after = strchrnul(device, '/');
    long port = *after ? strtol(strrchr(folder, '/') + 1, NULL, 10) : 1;
    char text[PATH_MAX];
    *adapter = (struct adapter){.is_rdma = true, .gid_index = settings->ib_gid_index};
    text_append(adapter->device, sizeof adapter->device, "%.*s", (int)(after - device), device);
    text_append(adapter->name, sizeof adapter->name, "%s:%ld", adapter->device, port);
    text_append(adapter->folder, sizeof adapter->folder, "%.*s", (int)(after - folder), folder);
    adapter->distance = device_distance(adapter->folder, gpus);

    if (*list && (*list == '^') == (name_list_find(list, adapter->device, port) >= 0))
        return "is left out";
    if (!*after) {
        adapter->gbits = interface_gbits(folder);
        return NULL;
    }
    if (!strstr(read_line(folder, "state", text, sizeof text), "ACTIVE"))
        return "is not active";
    struct in6_addr gid = read_gid(folder, adapter->gid_index);
    if (adapter->gid_index >= 0 && IN6_IS_ADDR_UNSPECIFIED(&gid))
        return "has no such GID";
    adapter->ip = source_address(folder, adapter->gid_index);
    adapter->gbits = read_rate(folder, "rate");
    return NULL;
}

static glob_t list_ports(void)
{
    glob_t ports = {0};
    glob("/sys/class/{infiniband/*/ports,cxi}/*", GLOB_BRACE, NULL, &ports);
    return ports;
}

/* A GPU that is not yet attached may be one that a thread has merely touched. So the adapters near the cores stay near
 * too, and a wrong guess takes no rail away. */
static void mark_distant(struct adapter *adapters, int count)
{
    enum distance nearest = DISTANCE_NODE;
    for (int i = 0; i < count; i++)
        nearest = adapters[i].distance < nearest ? adapters[i].distance : nearest;
    for (int i = 0; i < count; i++)
        adapters[i].is_distant = adapters[i].distance > nearest && device_is_distant(adapters[i].folder);
}

int adapters_find(const struct settings *settings, const struct gpus *gpus, struct adapter adapters[ADAPTERS_MAX])
{
    char skipped[ERROR_BYTES / 2] = "";
    int count = 0;
    glob_t ports = list_ports();
    for (enum distance distance = DISTANCE_PIX; distance <= DISTANCE_SYS; distance++) {
        for (size_t i = 0; i < ports.gl_pathc && count < ADAPTERS_MAX; i++) {
            const char *skip_reason = read_port(ports.gl_pathv[i], settings, gpus, &adapters[count]);
            if (skip_reason && distance == DISTANCE_PIX)
                text_append(skipped, sizeof skipped, "%s%s %s", *skipped ? ", " : "", adapters[count].name,
                            skip_reason);
            count += !skip_reason && adapters[count].distance == distance;
        }
    }
    globfree(&ports);
    mark_distant(adapters, count);

    if (*skipped && *settings->ib_hca)
        text_append(skipped, sizeof skipped, "; %s allows \"%s\"", settings_source("TUTTI_IB_HCA"), settings->ib_hca);
    if (*skipped && settings->ib_gid_index >= 0)
        text_append(skipped, sizeof skipped, "; %s is %d", settings_source("TUTTI_IB_GID_INDEX"),
                    settings->ib_gid_index);
    if (!count)
        last_error_set(*skipped ? "no RDMA port can be used: %s" : "this host has no RDMA port%s", skipped);
    return count;
}

int adapters_from_interfaces(const struct settings *settings, const struct gpus *gpus,
                             struct adapter adapters[ADAPTERS_MAX])
{
    struct route routes[ADDRESSES_MAX];
    int count = interfaces_find(settings->socket_ifname, gpus, routes);
    for (int i = 0; i < count; i++) {
        adapters[i] = (struct adapter){.gid_index = -1, .ip = routes[i].own};
        memcpy(adapters[i].name, routes[i].interface, sizeof routes[i].interface);
        memcpy(adapters[i].device, routes[i].interface, sizeof routes[i].interface);
        text_append(adapters[i].folder, sizeof adapters[i].folder, "/sys/class/net/%s", routes[i].interface);
        adapters[i].distance = device_distance(adapters[i].folder, gpus);
    }
    mark_distant(adapters, count);
    return count;
}

/* ---- Rates ---- */

static double rdma_gbits(const struct settings *settings)
{
    double gbits = 0;
    struct adapter adapter;
    glob_t ports = list_ports();
    for (size_t i = 0; i < ports.gl_pathc; i++)
        if (!read_port(ports.gl_pathv[i], settings, &(struct gpus){0}, &adapter))
            gbits += adapter.gbits;
    globfree(&ports);
    return gbits;
}

/* An interface with neither a device nor a lower interface, like a veth, reports a made-up speed. */
static bool has_hardware(const char *folder)
{
    glob_t found = {0};
    bool has_any = glob(TEXT("%s/{device,lower_*}", folder), GLOB_BRACE, NULL, &found) == 0;
    globfree(&found);
    return has_any;
}

/* The VLANs of one NIC each report its whole speed, and have its hardware address. */
static double ip_gbits(const struct settings *settings)
{
    struct adapter adapters[ADAPTERS_MAX];
    char addresses[ADAPTERS_MAX][64];
    double gbits = 0;
    for (int i = 0, count = adapters_from_interfaces(settings, &(struct gpus){0}, adapters); i < count; i++) {
        int first = 0;
        read_line(adapters[i].folder, "address", addresses[i], sizeof addresses[i]);
        while (strcmp(addresses[first], addresses[i]) != 0)
            first++;
        double mbits = first == i ? read_rate(adapters[i].folder, "speed") : 0;
        if (mbits && has_hardware(adapters[i].folder))
            gbits += mbits / 1000;
    }
    return gbits;
}

static uint16_t in_tenths(double gbits)
{
    return (uint16_t)fmin(floor(10 * gbits + 0.5), UINT16_MAX);
}

struct nic_rates nic_rates_of_host(const struct settings *settings)
{
    return (struct nic_rates){settings->transports & TRANSPORT_FABRICS ? in_tenths(rdma_gbits(settings)) : 0,
                              in_tenths(ip_gbits(settings))};
}

/* One host without RDMA makes the others wait for TCP. A host that hides the speed of its interfaces, as a virtual
 * machine may, is taken to be like the others. */
struct nic_rates nic_rates_slowest(struct nic_rates a, struct nic_rates b)
{
    return (struct nic_rates){min_size(a.rdma, b.rdma), a.ip && b.ip ? min_size(a.ip, b.ip) : max_size(a.ip, b.ip)};
}

double nic_rates_gbits(struct nic_rates rates)
{
    return (rates.rdma ? rates.rdma : rates.ip) / 10.0;
}

/* ---- For `tutti info` ---- */

void adapters_describe(const struct settings *settings, fact_visitor *visit, void *context)
{
    glob_t ports = list_ports();
    for (size_t i = 0; i < ports.gl_pathc; i++) {
        struct adapter adapter;
        const char *skip_reason = read_port(ports.gl_pathv[i], settings, &(struct gpus){0}, &adapter);
        visit(&(tutti_fact){"topology", TEXT("RDMA port %s", adapter.name),
                            adapter.distance == DISTANCE_SYS ? "distant" : "near",
                            skip_reason ? TEXT("not used: it %s", skip_reason) : ""},
              context);
    }
    globfree(&ports);
    double gbits = nic_rates_gbits(nic_rates_of_host(settings));
    visit(&(tutti_fact){"topology", "rate of the NICs", gbits ? TEXT("%g Gbit/s", gbits) : "not known", ""}, context);
}
