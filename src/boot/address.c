#include "boot/address.h"

#include "boot/boot.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { FLAG_LOWER_UP = 1 << 16 }; /* only in <linux/if.h>, which clashes with <net/if.h> */
enum { PRIORITY_INFINIBAND, PRIORITY_DEFAULT, PRIORITY_VIRTUAL = SETTING_TEXT_BYTES };

static const double cache_seconds = 1;

/* Prefixes of the interfaces of containers, virtual machines, overlays and tunnels. The link type cannot identify
 * these: a container's only real link is a veth, and a server's may be a bridge. */
static const char virtual_names[] = "docker,br-,veth,virbr,vnet,vmnet,vboxnet,lxc,lxd,podman,cni,flannel,cali,cilium,"
                                    "kube-,nodelocaldns,weave,vxlan,dummy,tun,tap,wg,tailscale,zt,usb";

struct interface_address {
    char interface[IFNAMSIZ];
    struct in6_addr ip, mask;
    int priority;            /* lower is better */
    const char *skip_reason; /* why the address cannot be advertised, or NULL */
    enum distance distance;
    bool is_advertised;
};

static bool is_v4(const struct in6_addr *ip)
{
    return IN6_IS_ADDR_V4MAPPED(ip);
}

static bool is_loopback(const struct in6_addr *ip)
{
    return is_v4(ip) ? ip->s6_addr[12] == IN_LOOPBACKNET : IN6_IS_ADDR_LOOPBACK(ip);
}

socklen_t address_to_socket(const struct in6_addr *ip, int port, union socket_address *socket)
{
    if (!is_v4(ip)) {
        socket->v6 = (struct sockaddr_in6){.sin6_family = AF_INET6, .sin6_port = htons(port), .sin6_addr = *ip};
        return sizeof socket->v6;
    }
    socket->v4 = (struct sockaddr_in){.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {ip->s6_addr32[3]}};
    return sizeof socket->v4;
}

struct in6_addr address_from_socket(const void *socket)
{
    if (((const struct sockaddr *)socket)->sa_family == AF_INET6)
        return ((const struct sockaddr_in6 *)socket)->sin6_addr;
    return (struct in6_addr){.s6_addr32 = {0, 0, htonl(0xffff), ((const struct sockaddr_in *)socket)->sin_addr.s_addr}};
}

const char *address_ip_text(const struct in6_addr *ip, char text[INET6_ADDRSTRLEN])
{
    return is_v4(ip) ? inet_ntop(AF_INET, &ip->s6_addr32[3], text, INET6_ADDRSTRLEN)
                     : inet_ntop(AF_INET6, ip, text, INET6_ADDRSTRLEN);
}

const char *address_text(const struct in6_addr *ip, int port, char text[ADDRESS_TEXT_BYTES])
{
    char bare[INET6_ADDRSTRLEN];
    snprintf(text, ADDRESS_TEXT_BYTES, is_v4(ip) ? "%s:%d" : "[%s]:%d", address_ip_text(ip, bare), port);
    return text;
}

static void add_once(struct addresses *addresses, const struct in6_addr *ip)
{
    for (int i = 0; i < addresses->count; i++)
        if (IN6_ARE_ADDR_EQUAL(&addresses->ips[i], ip))
            return;
    if (addresses->count < ADDRESSES_MAX)
        addresses->ips[addresses->count++] = *ip;
}

int name_list_find(const char *list, const char *name, long port)
{
    bool exact = false;
    for (int index = 0; *list; index++) {
        size_t marks = strspn(list, "^=, \t"), length = strcspn(list + marks, port ? ":, \t" : ", \t");
        const char *item = list + marks;
        exact |= memchr(list, '=', marks) != NULL;
        if (length && strncasecmp(name, item, length) == 0 && !(exact && name[length]) &&
            (item[length] != ':' || strtol(item + length + 1, NULL, 10) == port))
            return index;
        list = item + strcspn(item, ", \t");
    }
    return -1;
}

/* Whether `item` is a subnet like 10.1.0.0/16 that has `ip`. It is changed. */
static bool is_in_subnet(char *item, const struct in6_addr *ip)
{
    struct in6_addr base = *ip;
    const char *address = strsep(&item, "/");
    char *end;
    long bits = item ? strtol(item, &end, 10) : -1;
    if (bits < 0 || end == item || *end || bits > (is_v4(ip) ? 32 : 128) ||
        inet_pton(is_v4(ip) ? AF_INET : AF_INET6, address, is_v4(ip) ? (void *)&base.s6_addr32[3] : &base) != 1)
        return false;
    bits += is_v4(ip) ? 96 : 0;
    return memcmp(&base, ip, (size_t)bits / 8) == 0 &&
           (bits % 8 == 0 || (base.s6_addr[bits / 8] ^ ip->s6_addr[bits / 8]) >> (8 - bits % 8) == 0);
}

/* The index of the first item that names the interface, or else of the first subnet that has its address; or -1. */
static int find_in_list(const char *list, const struct interface_address *entry)
{
    char items[SETTING_TEXT_BYTES], *rest;
    int found = name_list_find(list, entry->interface, 0), index = 0;
    snprintf(items, sizeof items, "%s", list);
    for (char *item = strtok_r(items, "^=, \t", &rest); item && found < 0;
         item = strtok_r(NULL, "^=, \t", &rest), index++)
        found = is_in_subnet(item, &entry->ip) ? index : -1;
    return found;
}

static void classify(struct interface_address *entry, unsigned flags, const char *list, const struct gpus *gpus)
{
    const struct in6_addr *ip = &entry->ip;
    int index = find_in_list(list, entry);
    bool includes = *list && *list != '^', is_requested = includes && index >= 0;

    if (includes != (index >= 0))
        entry->skip_reason = "left out by TUTTI_SOCKET_IFNAME";
    else if (!(flags & IFF_UP) || !(flags & (IFF_RUNNING | FLAG_LOWER_UP))) /* IFF_RUNNING can lag by a second */
        entry->skip_reason = "the link is down";
    else if (IN6_IS_ADDR_LINKLOCAL(ip) ||
             (!is_requested && is_v4(ip) && ip->s6_addr[12] == 169 && ip->s6_addr[13] == 254))
        entry->skip_reason = "link-local";
    else if (!is_requested && is_loopback(ip))
        entry->skip_reason = "loopback";

    if (is_requested)
        entry->priority = index;
    else if (flags & IFF_LOOPBACK || name_list_find(virtual_names, entry->interface, 0) >= 0)
        entry->priority = PRIORITY_VIRTUAL;
    else
        entry->priority = name_list_find("ib", entry->interface, 0) >= 0 ? PRIORITY_INFINIBAND : PRIORITY_DEFAULT;
    if (!entry->skip_reason && entry->priority != PRIORITY_VIRTUAL)
        entry->distance = device_distance(TEXT("/sys/class/net/%s", entry->interface), gpus);
}

/* The address with the lowest key is advertised next. Few addresses fit, and they should cover many networks, so
 * priorities and IP families take turns, as do the interfaces within each. Virtual interfaces come last. */
static size_t sort_key(const struct interfaces *interfaces, const struct interface_address *entry)
{
    size_t alike = 0, siblings = 0;
    for (const struct interface_address *other = interfaces->entries; other < interfaces->end; other++) {
        if (other->is_advertised && other->priority == entry->priority && is_v4(&other->ip) == is_v4(&entry->ip)) {
            alike++;
            siblings += strcmp(other->interface, entry->interface) == 0;
        }
    }
    return (size_t)(entry->priority == PRIORITY_VIRTUAL) << 30 | siblings << 22 | alike << 14 |
           (size_t)entry->priority << 4 | (size_t)entry->distance << 1 | !is_v4(&entry->ip);
}

static void choose_advertised(struct interfaces *interfaces)
{
    for (int index = 0; index < ADDRESSES_MAX; index++) {
        struct interface_address *best = NULL;
        size_t best_key = SIZE_MAX;
        for (struct interface_address *entry = interfaces->entries; entry < interfaces->end; entry++) {
            size_t key = entry->skip_reason || entry->is_advertised ? SIZE_MAX : sort_key(interfaces, entry);
            if (key < best_key)
                best = entry, best_key = key;
        }
        if (!best)
            return;
        best->is_advertised = true;
        add_once(&interfaces->advertised, &best->ip);
    }
}

/* The caller frees `entries`. Failure is no error: a sandbox may refuse getifaddrs(), and one host needs no address. */
static struct interfaces interfaces_read(const char *list, const struct gpus *gpus)
{
    struct interfaces interfaces = {0};
    struct ifaddrs *ifas;
    if (getifaddrs(&ifas) != 0) {
        log_later(LOG_INFO, "cannot list the network interfaces: %m");
        return interfaces;
    }
    size_t room = 1;
    for (const struct ifaddrs *ifa = ifas; ifa; ifa = ifa->ifa_next)
        room++;
    interfaces.entries = interfaces.end = calloc(room, sizeof *interfaces.entries);
    for (const struct ifaddrs *ifa = ifas; ifa && interfaces.entries; ifa = ifa->ifa_next) {
        if (!ifa->ifa_addr || (ifa->ifa_addr->sa_family != AF_INET && ifa->ifa_addr->sa_family != AF_INET6))
            continue;
        struct interface_address *entry = interfaces.end++;
        snprintf(entry->interface, sizeof entry->interface, "%s", ifa->ifa_name);
        entry->ip = address_from_socket(ifa->ifa_addr);
        entry->mask = address_from_socket(ifa->ifa_netmask);
        classify(entry, ifa->ifa_flags, list, gpus);
    }
    freeifaddrs(ifas);
    choose_advertised(&interfaces);
    return interfaces;
}

static void set_public(struct addresses *addresses, const struct in6_addr *ip)
{
    addresses->count = (uint8_t)min_size(addresses->count, PUBLIC_ADDRESS);
    addresses->ips[PUBLIC_ADDRESS] = *ip;
    addresses->has_public = true;
}

static tutti_status read_public(const char *host, struct addresses *addresses)
{
    struct addresses found = {0};
    if (addresses_resolve(&found, host) != TUTTI_OK)
        return fail(TUTTI_ERR_SETTING, "TUTTI_PUBLIC_ADDRESS: %s", tutti_last_error());
    set_public(addresses, found.ips);
    return TUTTI_OK;
}

tutti_status addresses_of_host(struct engine *engine, struct addresses *addresses)
{
    const char *list = engine->settings.socket_ifname, *variable = settings_source("TUTTI_SOCKET_IFNAME");
    if (*list != '^' && strchr(list, '^'))
        return fail(TUTTI_ERR_SETTING, "%s is \"%s\", but ^ must come first, and excludes them all", variable, list);

    struct interfaces interfaces = interfaces_read(engine->settings.socket_ifname, &engine->gpus);
    memcpy(addresses->ips, interfaces.advertised.ips, sizeof addresses->ips);
    addresses->count = interfaces.advertised.count;
    bool unmatched = *list && *list != '^' && !addresses->count;
    char present[ERROR_BYTES / 2] = "", text[INET6_ADDRSTRLEN];
    for (const struct interface_address *entry = interfaces.entries; unmatched && entry < interfaces.end; entry++) {
        bool named = find_in_list(list, entry) >= 0;
        if (named || !IN6_IS_ADDR_LINKLOCAL(&entry->ip))
            text_append(present, sizeof present, "%s %s (%s)", *present ? "," : "", entry->interface,
                        named ? entry->skip_reason : address_ip_text(&entry->ip, text));
    }
    free(interfaces.entries);
    if (unmatched)
        return fail(TUTTI_ERR_SETTING, "%s is \"%s\", which matches no usable interface; there are%s", variable, list,
                    *present ? present : " none");
    return *engine->settings.public_address ? read_public(engine->settings.public_address, addresses) : TUTTI_OK;
}

bool addresses_are_loopback(const struct addresses *addresses)
{
    for (int i = 0; i < addresses->count; i++)
        if (!is_loopback(&addresses->ips[i]))
            return false;
    return addresses->count > 0;
}

tutti_status addresses_resolve(struct addresses *addresses, const char *host)
{
    size_t length = strlen(host), brackets = length > 2 && host[0] == '[' && host[length - 1] == ']';

    struct addrinfo *results;
    int error = getaddrinfo(TEXT("%.*s", (int)(length - 2 * brackets), host + brackets), NULL,
                            &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &results);
    addresses->count = 0;
    if (error == EAI_SYSTEM)
        return fail(TUTTI_PENDING, "cannot resolve \"%s\": %m", host);
    if (error)
        return fail(TUTTI_PENDING, "cannot resolve \"%s\": %s", host, gai_strerror(error));
    for (const struct addrinfo *result = results; result; result = result->ai_next) {
        struct in6_addr ip = address_from_socket(result->ai_addr);
        if (!IN6_IS_ADDR_LINKLOCAL(&ip))
            add_once(addresses, &ip);
    }
    freeaddrinfo(results);
    if (!addresses->count)
        return fail(TUTTI_ERR_SETTING, "\"%s\" has only link-local IPv6 addresses, which Tutti cannot use", host);
    return TUTTI_OK;
}

static bool is_on_subnet(const struct interface_address *entry, const struct in6_addr *ip)
{
    uint32_t difference = is_v4(ip) != is_v4(&entry->ip);
    for (int i = 0; i < 4; i++)
        difference |= (ip->s6_addr32[i] ^ entry->ip.s6_addr32[i]) & entry->mask.s6_addr32[i];
    return !difference;
}

static enum address_locality locality_of(const struct interfaces *interfaces, const struct in6_addr *ip)
{
    enum address_locality locality = ADDRESS_ROUTED;
    for (const struct interface_address *entry = interfaces->entries; entry < interfaces->end; entry++) {
        if (IN6_ARE_ADDR_EQUAL(&entry->ip, ip))
            return ADDRESS_OWN;
        if (entry->is_advertised && is_on_subnet(entry, ip))
            locality = ADDRESS_ON_SUBNET;
    }
    return locality;
}

static struct in6_addr find_loopback(const struct interfaces *interfaces)
{
    static const struct in6_addr usual = {.s6_addr = {[10] = 0xff, 0xff, IN_LOOPBACKNET, 0, 0, 1}};
    bool only_v6 =
        locality_of(interfaces, &usual) != ADDRESS_OWN && locality_of(interfaces, &in6addr_loopback) == ADDRESS_OWN;
    return only_v6 ? in6addr_loopback : usual;
}

/* Connections come in bursts, and a host of containers has hundreds of interfaces, so the list is cached briefly. */
static const struct interfaces *cached_interfaces(struct engine *engine)
{
    struct boot *boot = engine->boot;
    if (clock_now() >= boot->interfaces_expire) {
        free(boot->interfaces.entries);
        boot->interfaces = interfaces_read(engine->settings.socket_ifname, &engine->gpus);
        boot->interfaces_expire = clock_now() + cache_seconds;
    }
    return &boot->interfaces;
}

/* Linux treats a connection to 0.0.0.0 or :: as one to loopback. */
static bool is_loopback_or_any(const struct in6_addr *ip)
{
    return is_loopback(ip) || (is_v4(ip) ? ip->s6_addr32[3] == INADDR_ANY : IN6_IS_ADDR_UNSPECIFIED(ip));
}

struct in6_addr addresses_locality(struct engine *engine, const struct addresses *addresses,
                                   enum address_locality locality[ADDRESSES_MAX])
{
    const struct interfaces *interfaces = cached_interfaces(engine);
    for (size_t i = 0; i < min_size(addresses->count, ADDRESSES_MAX); i++)
        locality[i] =
            is_loopback_or_any(&addresses->ips[i]) ? ADDRESS_OWN : locality_of(interfaces, &addresses->ips[i]);
    return find_loopback(interfaces);
}

/* A host that fills the list is no container. */
static bool may_learn_public(const struct addresses *addresses)
{
    return !addresses->has_public && addresses->count <= PUBLIC_ADDRESS;
}

/* The source travels in the unused place of the public address. A root that is on this host, though none of its
 * addresses is, must be behind NAT. */
void addresses_note_join(struct engine *engine, struct addresses *own, const struct in6_addr *source,
                         const struct addresses *root)
{
    if (may_learn_public(own) && source)
        own->ips[PUBLIC_ADDRESS] = *source;
    if (!may_learn_public(own) || source || !root || !root->count)
        return;
    enum address_locality locality[ADDRESSES_MAX];
    addresses_locality(engine, root, locality);
    for (int i = 0; i < root->count; i++)
        if (locality[i] == ADDRESS_OWN)
            return;
    set_public(own, root->ips);
}

void addresses_note_seen(struct addresses *theirs, const struct in6_addr *seen)
{
    const struct in6_addr *source = &theirs->ips[PUBLIC_ADDRESS];
    if (may_learn_public(theirs) && !IN6_IS_ADDR_UNSPECIFIED(source) && !IN6_ARE_ADDR_EQUAL(source, seen) &&
        !is_loopback_or_any(seen))
        set_public(theirs, seen);
}

void addresses_keep_public(struct addresses *own, const struct addresses *found)
{
    if (may_learn_public(own) && found->has_public)
        set_public(own, &found->ips[PUBLIC_ADDRESS]);
}

static bool is_bond(const char *interface)
{
    return name_list_find("bond,team", interface, 0) >= 0 ||
           access(TEXT("/sys/class/net/%s/bonding", interface), F_OK) == 0;
}

static struct route route_from(const struct interface_address *entry, const struct in6_addr *far)
{
    struct route route = {entry->ip, *far, "", !is_on_subnet(entry, far) || is_bond(entry->interface)};
    memcpy(route.interface, entry->interface, sizeof route.interface);
    return route;
}

struct route route_between(struct engine *engine, struct in6_addr own, struct in6_addr far)
{
    const struct interfaces *interfaces = cached_interfaces(engine);
    struct route route = {own, far, "?", false};
    for (const struct interface_address *entry = interfaces->entries; entry < interfaces->end; entry++)
        if (IN6_ARE_ADDR_EQUAL(&entry->ip, &own))
            route = route_from(entry, &far);
    return route;
}

static bool can_add_route(const struct route *routes, int count, const struct interface_address *entry,
                          const struct in6_addr *far)
{
    for (int i = 0; i < count; i++)
        if (strcmp(routes[i].interface, entry->interface) == 0 || IN6_ARE_ADDR_EQUAL(&routes[i].far, far))
            return false;
    return !entry->skip_reason && entry->priority != PRIORITY_VIRTUAL;
}

/* Pass 0 pairs addresses on the same subnet. If the first route crosses routers, pass 1 pairs the rest in order. */
int routes_find(struct engine *engine, const struct addresses *theirs, struct route routes[ADDRESSES_MAX])
{
    const struct interfaces *interfaces = cached_interfaces(engine);
    enum address_locality first = is_loopback(&routes->far) ? ADDRESS_OWN : locality_of(interfaces, &routes->far);
    int count = 1, passes = first == ADDRESS_OWN ? 0 : first == ADDRESS_ON_SUBNET ? 1 : 2;
    for (int pass = 0; pass < passes; pass++) {
        for (const struct in6_addr *far = theirs->ips; far < theirs->ips + theirs->count; far++) {
            enum address_locality locality = locality_of(interfaces, far);
            bool is_routed = locality == ADDRESS_ROUTED && is_v4(far) == is_v4(&routes->far);
            for (const struct interface_address *entry = interfaces->entries; entry < interfaces->end; entry++)
                if ((pass ? is_routed && is_v4(far) == is_v4(&entry->ip) : is_on_subnet(entry, far)) &&
                    locality != ADDRESS_OWN && count < ADDRESSES_MAX && can_add_route(routes, count, entry, far))
                    routes[count++] = route_from(entry, far);
        }
    }
    return count;
}

int interfaces_find(const char *list, const struct gpus *gpus, struct route routes[ADDRESSES_MAX])
{
    struct interfaces interfaces = interfaces_read(list, gpus);
    int count = 0;
    for (const struct in6_addr *ip = interfaces.advertised.ips;
         ip < interfaces.advertised.ips + interfaces.advertised.count; ip++)
        for (const struct interface_address *entry = interfaces.entries; entry < interfaces.end; entry++)
            if (entry->is_advertised && IN6_ARE_ADDR_EQUAL(&entry->ip, ip) &&
                (!count || can_add_route(routes, count, entry, ip)))
                routes[count++] = route_from(entry, ip);
    if (!count)
        routes[count++] = (struct route){find_loopback(&interfaces), .interface = "lo"};
    free(interfaces.entries);
    return count;
}

void addresses_describe(const char *list, fact_visitor *visit, void *context)
{
    struct interfaces interfaces = interfaces_read(list, &(struct gpus){0});
    for (const struct interface_address *entry = interfaces.entries; entry < interfaces.end; entry++) {
        char ip[INET6_ADDRSTRLEN], note[128];
        snprintf(note, sizeof note, "not advertised: %s",
                 entry->skip_reason ? entry->skip_reason : "better ones fill the list");
        for (int index = 0; entry->is_advertised && index < interfaces.advertised.count; index++)
            if (IN6_ARE_ADDR_EQUAL(&interfaces.advertised.ips[index], &entry->ip))
                snprintf(note, sizeof note, "advertised as choice %d", index + 1);
        visit(&(tutti_fact){"topology", TEXT("address %s", address_ip_text(&entry->ip, ip)), entry->interface, note},
              context);
    }
    free(interfaces.entries);
}
