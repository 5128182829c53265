/* Network addresses, and which of this host's to offer to peers. */
#ifndef BOOT_ADDRESS_H
#define BOOT_ADDRESS_H

#include "base/engine.h"

#include <net/if.h>
#include <netinet/in.h>

enum { ADDRESSES_MAX = 6, ADDRESS_TEXT_BYTES = 64 };

/* Where a process listens. IPv4 addresses are mapped into IPv6's (::ffff:a.b.c.d). It travels as it is. */
struct addresses {
    struct in6_addr ips[ADDRESSES_MAX]; /* best first */
    uint16_t count;
    uint16_t port;
};

/* Fills in the addresses that other hosts may reach this one by, following TUTTI_SOCKET_IFNAME; loopback's only if
 * that asks for them. None is no error, unless the setting matches no interface. */
tutti_status addresses_of_host(struct engine *engine, struct addresses *addresses);

/* Fills in what a host name or a literal resolves to. TUTTI_PENDING means that it does not resolve now, and has a
 * last error too. */
tutti_status addresses_resolve(struct addresses *addresses, const char *host);

/* Whether there are some, and none of them leads here from another host. */
bool addresses_are_loopback(const struct addresses *addresses);

enum address_locality { ADDRESS_ROUTED, ADDRESS_ON_SUBNET, ADDRESS_OWN };

/* Whether each address is one of this host's, or on the subnet of one that it offers. Returns this host's
 * loopback address, which is IPv6's only if there is no other. */
struct in6_addr addresses_locality(struct engine *engine, const struct addresses *addresses,
                                   enum address_locality locality[ADDRESSES_MAX]);

/* A way from one of this host's interfaces to an address of another host. */
struct route {
    struct in6_addr own, far;
    char interface[IFNAMSIZ];
    bool may_hash; /* a bond or routers are on it, which may give its flows different paths */
};

struct route route_between(struct engine *engine, struct in6_addr own, struct in6_addr far);

/* Given the first, adds a route for each other interface that has an address of theirs to itself. Returns how many
 * there are. */
int routes_find(struct engine *engine, const struct addresses *theirs, struct route routes[ADDRESSES_MAX]);

union socket_address {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
    struct sockaddr_un local;
};

/* Gives an IPv4 address its own family, since a kernel may lack IPv6. Returns the length. */
socklen_t address_to_socket(const struct in6_addr *ip, int port, union socket_address *socket);
struct in6_addr address_from_socket(const void *socket);

/* One address for each interface that is offered if TUTTI_SOCKET_IFNAME is `list`, best first, as routes to itself. A
 * virtual interface or loopback counts only where there is no other. Returns how many there are. */
int interfaces_find(const char *list, struct route routes[ADDRESSES_MAX]);

/* The index of the first item of `list` that is a prefix of `name`, or -1. Items after a '=' must match whole. Unless
 * `port` is 0, an item like "mlx5_0:1" matches only that port. */
int name_list_find(const char *list, const char *name, long port);

/* Whether the device with that folder in /sys/class is far from every core that this process may run on. */
bool device_is_distant(const char *folder);

const char *address_ip_text(const struct in6_addr *ip, char text[INET6_ADDRSTRLEN]);

/* Writes "10.0.0.1:80" or "[fd00::1]:80", and returns `text`. */
const char *address_text(const struct in6_addr *ip, int port, char text[ADDRESS_TEXT_BYTES]);

/* Visits the "topology" facts about interfaces: each address, and whether it is offered or why not, if
 * TUTTI_SOCKET_IFNAME is `list`. */
void addresses_describe(const char *list, fact_visitor *visit, void *context);

#endif
