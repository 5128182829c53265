/* How the ranks of a new communicator learn of each other, given only its id. Needs the engine's lock. */
#ifndef BOOT_MEETING_H
#define BOOT_MEETING_H

#include "boot/card.h"
#include "boot/id.h"
#include "boot/wire.h"

/* One rank's entry in the table that all get. */
struct guest {
    struct card card;
    uint64_t host;    /* the same for ranks that can share memory */
    uint64_t terms;   /* what ranks must agree on */
    uint64_t seat[2]; /* the communicator's own business */
};

/* Opens a meeting with this process as its root. Unless it `is_local`, other hosts can reach it. */
tutti_status meeting_create(struct meeting_id *id, enum seed_kind kind, bool is_local);

/* Closes the meeting, if this process is its root. */
void meeting_discard(const struct meeting_id *id);

/* `table` has an entry for each rank, and lasts for the call; or is NULL, and there is a last error. The ranks' links
 * are to prove `key`. */
typedef void meeting_handler(void *owner, tutti_status status, const struct guest *table, const struct key *key);

/* For errors, since an id does not say whose it is. If the process is known from elsewhere, appends its name to `who`,
 * and any loss that came before to `earlier`. Each has room for ERROR_BYTES. */
typedef bool meeting_root_namer(uint64_t process, char *who, char *earlier);

struct meeting;

/* Fills in own->card and own->host itself. The handler is called later, and the meeting is gone by then. */
tutti_status meeting_join(struct meeting **joined, const struct meeting_id *id, int rank, int size,
                          const struct guest *own, meeting_root_namer *name_root, meeting_handler *handler,
                          void *owner);

/* Fails the meeting for all, and frees it with no call to the handler. */
void meeting_abandon(struct meeting *meeting, tutti_status status, const char *cause);

/* Appends what the rank is waiting for, such as "ranks 2-3 have not joined". */
void meeting_describe(const struct meeting *meeting, char *text, size_t capacity);

void meetings_open(void);
void meetings_close(void);

/* Whether this process is the root of a meeting that has not ended. */
bool meetings_are_open(void);

/* Whether a rank of this process is still waiting for its table. */
bool meetings_are_joined(void);

#endif
