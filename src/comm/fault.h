/* How a communicator fails, and how its ranks learn of that. All but the watchdogs' calls need the engine's lock. */
#ifndef COMM_FAULT_H
#define COMM_FAULT_H

#include "base/wait.h"
#include "comm/comm.h"

/* ---- failure.c ---- */

/* Fails it on this rank. The first cause stays; tells whether this is it. */
bool comm_fail(tutti_comm *comm, tutti_status status, const char *cause);

/* The same, on all ranks. */
void comm_fail_everywhere(tutti_comm *comm, tutti_status status, const char *cause);

/* Tells one rank why it has failed. */
void comm_tell_failure(tutti_comm *comm, struct mailbox_address to);

/* Appends "rank 3 (host b, pid 811)", and in the second what became of a rank that is gone. */
void text_append_member(char *text, size_t capacity, const tutti_comm *comm, int rank);
void text_append_fate(char *text, size_t capacity, const tutti_comm *comm, int rank);

/* The second without the first, like " exited". */
void text_append_ending(char *text, size_t capacity, const tutti_comm *comm, int rank);

/* Records another's word that a rank is lost, and passes it on. */
void comm_learn_loss(tutti_comm *comm, int rank, const char *text, int informant);

/* Learns of a member's loss from the process's other communicators. The news cannot spread in one that the loss has
 * kept some ranks from making. */
void comm_borrow_loss(tutti_comm *comm);

/* Whether the rank will answer no more questions. */
bool comm_has_lost_touch(const tutti_comm *comm, int rank);

/* Before the communicator is destroyed: tells of this rank's last calls, if they may yet turn out to be the odd ones.
 */
void comm_leave_last_words(tutti_comm *comm);

/* Another rank's control messages of those. */
void comm_take_failure(tutti_comm *comm, struct control_message *control, int sender);
void comm_take_last_words(tutti_comm *comm, const struct control_message *control);

/* ---- watchdog.c ---- */

/* Fails the communicator, now or once the cause is known, after a step of the claimant's call has. */
void comm_fail_call(tutti_comm *comm, const struct call *call);

/* The watch that a waiting thread keeps over one operation. It starts all zero. */
struct watchdog {
    uint16_t polls;
    bool has_news;       /* of a departure, which is yet to be judged */
    uint32_t departures; /* that were known before the last look */
    uint64_t moves;
    double checked, idle; /* when, and for how many seconds nothing had moved then */
    double next_question;
    struct wait_timer wait_timer; /* a message's */
};

/* Spinning is not slowed by checks, and no sleep goes without one. */
static inline bool watchdog_is_due(struct watchdog *watchdog)
{
    return ++watchdog->polls % 256 == 0 || wakeup_is_armed(own_wakeup);
}

/* Follows a look that found nothing, at a transfer or, with NULL, at the claimant's collective. Fails the communicator
 * if the wait is hopeless. `kind` is an act's. Tells whether to look again before sleeping. */
bool watchdog_check(struct watchdog *watchdog, tutti_comm *comm, unsigned kind, const struct transfer *transfer);

/* Follows a transfer whose watchdog has been checked. `number` is the one in the recorder, or 0. */
void watchdog_end(struct watchdog *watchdog, tutti_comm *comm, uint64_t number);

/* What another rank's watchdog asks, and its answer to this one's. Both need the engine's lock. */
void watchdog_take_question(tutti_comm *comm, const struct control_message *control);
void watchdog_take_answer(tutti_comm *comm, const struct control_message *control, int sender);

/* ---- news.c ---- */

/* The links' listener, which only takes note; and the service thread's acting on what was noted. */
void news_note(struct peer *peer, struct mailbox *mailbox);
void news_take(void);
void news_open(void);

/* Has the service thread go over what happened before a communicator knew its members. */
void news_recall(tutti_comm *comm);

#endif
