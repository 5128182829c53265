/* What a picture says about who is at fault. Each text has room for ERROR_BYTES, and is appended to. */
#ifndef WATCH_DIAGNOSIS_H
#define WATCH_DIAGNOSIS_H

#include "watch/report.h"

/* Appends "rank 3 (host b, pid 811)". */
void text_append_who(char *text, int rank, const struct who *who);

/* Appends the call that the rank waits in, or else its last collective, like "allreduce #412"; or nothing. */
void text_append_call(char *text, size_t capacity, const struct post *post);

struct mismatch {
    uint64_t number;    /* of the collective; set it beforehand if one is known to differ, and else to 0 */
    uint64_t usual;     /* the digest that more ranks have than any other, or 0 */
    bool has_latecomer; /* a rank has yet to make that call, or to answer */
};

/* Looks for the first of the post's collectives in which the ranks differ. */
bool diagnose_mismatch(const struct picture *picture, const struct post *post, struct mismatch *mismatch, char *text);
bool mismatch_involves(const struct mismatch *mismatch, const struct post *post);

struct stall {
    enum gravity gravity;
    enum gravity reported; /* the worst that has been logged of any wait on the way */
    bool is_cycle;
    const struct post *culprit; /* NULL if the chain leads back to itself, or any rank could end the wait */
};

/* Follows the post's wait, which it must have, from rank to rank. */
struct stall diagnose_stall(const struct picture *picture, const struct post *post, char *text);

#endif
