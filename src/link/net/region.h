/* Memory registration. A region is registered with a NIC when that first needs a byte of it, and stays so until it is
 * released. Nothing is cached by address, so memory that is unmapped and mapped again needs no care. */
#ifndef LINK_NET_REGION_H
#define LINK_NET_REGION_H

#include "link/net/nic.h"

struct registration {
    struct list in_nic, in_region; /* unless it is of an operation's own buffer, or its region has been released */
    struct nic *nic;
    void *handle; /* NULL if the NIC has refused the region */
    const char *start;
    unsigned access;
    int users;
};

/* NULL if the NIC refuses it. */
struct registration *registration_create(struct nic *nic, void *buffer, size_t bytes, unsigned access);

/* Clears *held, which may be NULL already. */
void registration_release(struct registration **held);

/* The region's registration, for the caller to release; or NULL if that does not allow this access to this part. */
struct registration *registration_retain(struct nic *nic, struct memory_region *region, const char *part, size_t bytes,
                                         unsigned access);

/* The same from any region that has this part of the transfer's buffer. Unless `is_needed`,
 * only a region from region_add() is registered. */
struct registration *registration_find(struct nic *nic, struct transfer *transfer, const char *part, size_t bytes,
                                       unsigned access, bool is_needed);

/* Takes a NIC's registrations from their regions, which are registered again at their next use. */
void registrations_drop(struct nic *nic);

/* Releases the region that registration_find() has made for a transfer. */
void memory_region_destroy(struct memory_region *region);

#endif
