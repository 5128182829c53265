/* What a snapshot says about who is at fault. Each text has room for ERROR_BYTES, and is appended to. */
#ifndef DIAG_EXPLAIN_H
#define DIAG_EXPLAIN_H

#include "diag/report.h"

/* Appends "rank 3 (host b, pid 811)". */
void text_append_rank(char *text, int rank, const struct process_id *id);

/* Appends the call that the rank waits in, or else its last collective, like "allreduce #412"; or nothing. */
void text_append_call(char *text, size_t capacity, const struct rank_status *status);

struct mismatch {
    uint64_t number;        /* of the collective; set it beforehand if one is known to differ, and else to 0 */
    uint64_t majority_hash; /* the digest that more ranks have than any other, or 0 */
    bool has_missing_rank;  /* a rank has yet to make that call, or to answer */
};

/* Looks for the first of the rank status's collectives in which the ranks differ. */
bool diagnose_mismatch(const struct snapshot *snapshot, const struct rank_status *status, struct mismatch *mismatch,
                       char *text);
bool mismatch_involves(const struct mismatch *mismatch, const struct rank_status *status);

struct stall {
    enum severity severity;
    enum severity reported; /* the worst that has been logged of any wait on the way */
    bool is_cycle;
    const struct rank_status *culprit; /* NULL if the chain leads back to itself, or any rank could end the wait */
};

/* Follows the rank status's wait, which it must have, from rank to rank. */
struct stall diagnose_stall(const struct snapshot *snapshot, const struct rank_status *status, char *text);

#endif
