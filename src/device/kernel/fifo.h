/* The FIFOs between the ranks of a host. A sender writes a piece and its header into the receiver's memory, and the
 * receiver returns a credit, so each rank polls only its own memory. A header may refer to the sender's buffer instead,
 * which the receiver then reads in place. In a block, one thread looks after each peer. */
#ifndef DEVICE_KERNEL_FIFO_H
#define DEVICE_KERNEL_FIFO_H

#include "device/kernel/loops.h"

/* What the threads of a block prepare for one step, in shared memory. Its arrays are by local rank. */
struct move {
    device_address inputs[MAX_IPC_RANKS], outputs[MAX_IPC_RANKS];
    uint64_t scalars[MAX_IPC_RANKS];
    uint32_t sizes[MAX_IPC_RANKS];                      /* of a copy from each input to its output */
    uint8_t fills[MAX_IPC_RANKS], takes[MAX_IPC_RANKS]; /* the kinds of FIFO that it uses, or FIFO_KINDS for none */
    bool reads_in_place[MAX_IPC_RANKS];
};

/* One block's part of one piece, in one stage. */
struct step {
    const struct launch_args *args;
    const struct kernel_op *op;
    const struct kernel_rank *rank;
    struct move *move;
    uint32_t piece, segment;
    uint32_t chunk; /* which of the piece's is this block's */
    bool is_first;  /* of the whole operation: all peers exchange headers in it, and so compare their calls */
    bool reports;   /* the block has waited for a while */
};

INLINE bool has_rank(uint32_t set, int rank)
{
    return set >> rank & 1;
}

/* ---- Telling the host ---- */

enum { THE_HOST = -1 };

INLINE int wait_class_of(const struct kernel_op *op)
{
    return op->lane ? WAITS_IN_MESSAGE : WAITS_IN_COLLECTIVE;
}

INLINE uint64_t encode_wait(const struct kernel_op *op, int peer, uint64_t bytes)
{
    return bytes << WAIT_BYTES_SHIFT | (uint64_t)op->kind << WAIT_KIND_SHIFT | (uint64_t)(1 + peer) << WAIT_PEER_SHIFT |
           1;
}

/* Returns false, for a step that is not ready. */
FUNCTION bool wait_for(const struct step *step, int peer)
{
    if (step->reports)
        flag_store_relaxed(&step->rank->host->waits[wait_class_of(step->op)],
                           encode_wait(step->op, peer, step->op->bytes));
    return false;
}

/* Reports the rank's first mismatch. The step then waits, until the host has failed the communicator. */
FUNCTION bool refuse_peer(const struct step *step, int peer, bool is_same_call, uint64_t sent, uint64_t expected)
{
    struct mismatch *mismatch = &step->rank->host->mismatch;
    if (flag_fetch_add(&step->rank->state->mismatches, 1) == 0) {
        STORE(uint64_t, &mismatch->is_same_call, is_same_call);
        STORE(uint64_t, &mismatch->sent_bytes, sent);
        flag_store_release(&mismatch->wait, encode_wait(step->op, peer, expected)); /* pairs with check_mismatch() */
    }
    return wait_for(step, peer);
}

/* ---- Addresses ---- */

/* The words that `owner` has for `peer`. */
INLINE struct fifo *fifo_of(const struct kernel_rank *rank, int kind, int owner, int peer)
{
    return (struct fifo *)rank->staging[owner] + (kind * rank->channels + BLOCK) * rank->local_count + peer;
}

INLINE device_address slot_of(const struct step *step, int kind, int to, int from, uint64_t number)
{
    const struct kernel_rank *rank = step->rank;
    uint64_t words = (uint64_t)FIFO_KINDS * rank->channels * rank->local_count * sizeof(struct fifo);
    uint64_t pair = (uint64_t)(kind * rank->local_count + from) * rank->channels * SLOTS * rank->slot_bytes;
    return rank->staging[to] + words + pair + (step->chunk * SLOTS + number % SLOTS) * step->op->slot_bytes;
}

/* The peer's address for a piece of this rank's buffer, or 0 if it has none. An export is looked up each time, since a
 * graph may be captured before the peer has mapped it, or replayed after it has been withdrawn. */
FUNCTION device_address reference_to(const struct kernel_rank *rank, const struct kernel_side *side, int peer,
                                     struct device_span piece)
{
    if (has_rank(side->same_address, peer))
        return piece.start;
    if (!side->export_number)
        return 0;
    const struct exported *exported = &rank->exports[side->export_number - 1];
    uint64_t offset = piece.start - flag_load_relaxed(&exported->start), bytes = flag_load_relaxed(&exported->bytes);
    device_address mapped = flag_load_relaxed(&exported->mapped[peer]);
    return mapped > IMPORT_REFUSED && offset < bytes && piece.bytes <= bytes - offset ? mapped + offset : 0;
}

/* ---- Before a step: each returns whether it is ready, and may be repeated ---- */

INLINE uint64_t own_scalar(const struct kernel_op *op)
{
    return op->has_device_scalar ? element_load(op->scalar, type_size((tutti_type)op->type)) : op->scalar;
}

/* Makes the next slot to `peer` its output, or leaves it none if the peer can read `piece` in place. */
FUNCTION bool fifo_reserve(const struct step *step, int kind, int peer, const struct kernel_side *side,
                           struct device_span piece, uint64_t block_bytes)
{
    const struct kernel_rank *rank = step->rank;
    struct fifo *own = fifo_of(rank, kind, rank->local, peer);
    uint64_t sent = LOAD(uint64_t, &own->sent);
    device_address reference = piece.bytes ? reference_to(rank, side, peer, piece) : 0;
    if (sent - flag_load_acquire(&own->credits) == SLOTS) /* pairs with fifo_return_credit() */
        return wait_for(step, peer);
    struct slot_header *header = &fifo_of(rank, kind, peer, rank->local)->headers[sent % SLOTS];
    STORE(uint64_t, &header->signature, step->op->signature);
    STORE(uint64_t, &header->block_bytes, block_bytes);
    STORE(uint64_t, &header->reference, reference);
    if (step->op->op == REDUCE_PREMUL_SUM)
        STORE(uint64_t, &header->scalar, own_scalar(step->op));
    step->move->outputs[peer] = reference ? 0 : slot_of(step, kind, peer, rank->local, sent);
    step->move->fills[peer] = (uint8_t)kind;
    return true;
}

/* Makes the next piece from `peer` its input. */
FUNCTION bool fifo_peek(const struct step *step, int kind, int peer, uint64_t block_bytes)
{
    const struct kernel_rank *rank = step->rank;
    const struct fifo *own = fifo_of(rank, kind, rank->local, peer);
    uint64_t received = LOAD(uint64_t, &own->received);
    const struct slot_header *header = &own->headers[received % SLOTS];
    if (flag_load_acquire(&header->number) != received + 1) /* pairs with fifo_post() */
        return wait_for(step, peer);
    uint64_t signature = LOAD(uint64_t, &header->signature), sent_bytes = LOAD(uint64_t, &header->block_bytes);
    device_address reference = LOAD(uint64_t, &header->reference);
    step->move->scalars[peer] = LOAD(uint64_t, &header->scalar);
    if (signature != step->op->signature || sent_bytes != block_bytes)
        return refuse_peer(step, peer, signature == step->op->signature, sent_bytes, block_bytes);
    if (reference && flag_load_relaxed(&own->is_revoked))
        return wait_for(step, peer);
    step->move->inputs[peer] = reference ? reference : slot_of(step, kind, rank->local, peer, received);
    step->move->takes[peer] = (uint8_t)kind;
    step->move->reads_in_place[peer] = reference;
    return true;
}

/* ---- After a step, and a barrier of the block ---- */

/* A peer that has failed may have reused its buffer during the read. As with a seqlock, that shows afterward. */
FUNCTION bool fifo_read_is_valid(const struct step *step, int peer)
{
    if (!step->move->reads_in_place[peer])
        return true;
    fence_system(); /* pairs with fifo_revoke() */
    return !flag_load_relaxed(&fifo_of(step->rank, step->move->takes[peer], step->rank->local, peer)->is_revoked);
}

FUNCTION void fifo_post(const struct kernel_rank *rank, int kind, int peer)
{
    struct fifo *own = fifo_of(rank, kind, rank->local, peer), *other = fifo_of(rank, kind, peer, rank->local);
    uint64_t sent = LOAD(uint64_t, &own->sent);
    flag_store_release(&other->headers[sent % SLOTS].number, sent + 1); /* pairs with fifo_peek() */
    STORE(uint64_t, &own->sent, sent + 1);
}

FUNCTION void fifo_return_credit(const struct kernel_rank *rank, int kind, int peer)
{
    struct fifo *own = fifo_of(rank, kind, rank->local, peer), *other = fifo_of(rank, kind, peer, rank->local);
    uint64_t received = LOAD(uint64_t, &own->received) + 1;
    flag_store_release(&other->credits, received); /* pairs with fifo_reserve() and fifo_is_drained() */
    STORE(uint64_t, &own->received, received);
}

/* ---- At the end of an operation ---- */

FUNCTION bool fifo_is_drained(const struct step *step, int kind, int peer)
{
    const struct fifo *own = fifo_of(step->rank, kind, step->rank->local, peer);
    /* pairs with fifo_return_credit() */
    return flag_load_acquire(&own->credits) == LOAD(uint64_t, &own->sent) || wait_for(step, peer);
}

FUNCTION void fifo_revoke(const struct kernel_rank *rank, int peer)
{
    for (int kind = 0; kind < FIFO_KINDS; kind++)
        flag_store_relaxed(&fifo_of(rank, kind, peer, rank->local)->is_revoked, true);
    fence_system(); /* pairs with fifo_read_is_valid(), before the buffers can change */
}

#endif
