/* IP addresses, and the choice of those that this host advertises to peers. */
#ifndef BOOT_ADDRESS_H
#define BOOT_ADDRESS_H

#include "boot/distance.h"

#include <net/if.h>
#include <netinet/in.h>

enum { ADDRESSES_MAX = 6, PUBLIC_ADDRESS = ADDRESSES_MAX - 1, ADDRESS_TEXT_BYTES = 64 };

/* Where a process listens. IPv4 addresses are mapped into IPv6 (::ffff:a.b.c.d). Sent to peers as it is. */
struct addresses {
    struct in6_addr ips[ADDRESSES_MAX]; /* best first */
    uint8_t count;
    uint8_t has_public; /* it is behind NAT, and ips[PUBLIC_ADDRESS], past `count`, is the address on the outside */
    uint16_t port;
};

/* Fills in the addresses to advertise, following TUTTI_SOCKET_IFNAME. Loopback is included only if that names it.
 * Finding none is an error only if the setting names interfaces. */
tutti_status addresses_of_host(struct engine *engine, struct addresses *addresses);

/* Resolves a host name or a literal. TUTTI_PENDING, with a last error, means that the name does not resolve yet. */
tutti_status addresses_resolve(struct addresses *addresses, const char *host);

/* By these three, a process behind NAT learns its public address when it joins a bootstrap.
 *
 * The first comes before the join is sent. `source` is its own end of a TCP connection to the root. With a Unix socket
 * that is NULL, and `root` is the address at which all ranks look for the root, or NULL. */
void addresses_note_join(struct engine *engine, struct addresses *own, const struct in6_addr *source,
                         const struct addresses *root);

/* At the root, which saw the join come from `seen`. */
void addresses_note_seen(struct addresses *theirs, const struct in6_addr *seen);

/* Keeps what a bootstrap has found, for the ids and bootstraps that follow. */
void addresses_keep_public(struct addresses *own, const struct addresses *found);

/* Whether there is at least one address, and all are loopback. */
bool addresses_are_loopback(const struct addresses *addresses);

enum address_locality { ADDRESS_ROUTED, ADDRESS_ON_SUBNET, ADDRESS_OWN };

/* Classifies each address as this host's own, on the subnet of an advertised one, or neither. Returns this host's
 * loopback address: 127.0.0.1, or ::1 if there is only that. */
struct in6_addr addresses_locality(struct engine *engine, const struct addresses *addresses,
                                   enum address_locality locality[ADDRESSES_MAX]);

/* A pair of addresses for a rail: one on an interface of this host, and one of the peer's. */
struct route {
    struct in6_addr own, far;
    char interface[IFNAMSIZ];
    bool may_hash; /* it crosses a bond or routers, which may hash flows onto different paths */
};

struct route route_between(struct engine *engine, struct in6_addr own, struct in6_addr far);

/* Given routes[0], adds a route for each other interface that can be paired with an unused address in `theirs`. Returns
 * the number of routes. */
int routes_find(struct engine *engine, const struct addresses *theirs, struct route routes[ADDRESSES_MAX]);

union socket_address {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
    struct sockaddr_un local;
};

/* An IPv4 address gets AF_INET, since the kernel may lack IPv6. Returns the length. */
socklen_t address_to_socket(const struct in6_addr *ip, int port, union socket_address *socket);
struct in6_addr address_from_socket(const void *socket);

/* One address for each interface that is advertised if TUTTI_SOCKET_IFNAME is `list`, best first, in routes[].own. A
 * virtual interface or loopback is used only if there is no other. Returns the number of routes. */
int interfaces_find(const char *list, const struct gpus *gpus, struct route routes[ADDRESSES_MAX]);

/* The index of the first item of `list` that is a prefix of `name`, or -1. Items after a '=' must match whole. Unless
 * `port` is 0, an item like "mlx5_0:1" matches only that port. */
int name_list_find(const char *list, const char *name, long port);

const char *address_ip_text(const struct in6_addr *ip, char text[INET6_ADDRSTRLEN]);

/* Writes "10.0.0.1:80" or "[fd00::1]:80", and returns `text`. */
const char *address_text(const struct in6_addr *ip, int port, char text[ADDRESS_TEXT_BYTES]);

/* For `tutti info`: each address, and whether it is advertised or why not, if TUTTI_SOCKET_IFNAME is `list`. */
void addresses_describe(const char *list, fact_visitor *visit, void *context);

/* The NICs that libfabric or UCX may use, as sysfs lists them. No library is loaded to find them. */
enum { ADAPTERS_MAX = 8, ADAPTER_NAME_BYTES = 32 };

struct adapter {
    char name[ADAPTER_NAME_BYTES];       /* like "mlx5_0:1", or "eth0" */
    char device[ADAPTER_NAME_BYTES];     /* `name` without the port */
    char folder[2 * ADAPTER_NAME_BYTES]; /* the device's, in /sys/class */
    enum distance distance;              /* when it was found */
    double gbits;                        /* of an RDMA port; 0 if it is not known */
    bool is_rdma;
    bool is_distant;    /* from the cores, and not the nearest to a GPU either */
    int gid_index;      /* -1 if it is not set */
    struct in6_addr ip; /* the source address; all zero if any will do */
};

/* Fills in the usable RDMA ports, nearest first, and returns how many. With none, the last error says why. */
int adapters_find(const struct settings *settings, const struct gpus *gpus, struct adapter adapters[ADAPTERS_MAX]);

/* Fills in the IP interfaces instead, on which a library emulates RDMA. Returns at least 1. */
int adapters_from_interfaces(const struct settings *settings, const struct gpus *gpus,
                             struct adapter adapters[ADAPTERS_MAX]);

void adapters_describe(const struct settings *settings, fact_visitor *visit, void *context);

/* What the NICs that the settings allow can send together, as sysfs has it, in tenths of a Gbit/s. 0 if that is not
 * known. Sent to peers as it is. */
struct nic_rates {
    uint16_t rdma, ip;
};

struct nic_rates nic_rates_of_host(const struct settings *settings);

/* The rates between two hosts, or sets of hosts. */
struct nic_rates nic_rates_slowest(struct nic_rates a, struct nic_rates b);

/* The Gbit/s of RDMA or else of IP, or 0. */
double nic_rates_gbits(struct nic_rates rates);

#endif
