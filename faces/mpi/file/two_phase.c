/* Collective access by two-phase I/O, as in ROMIO. Where the ranks' pieces interleave, they go through aggregators,
 * each of which reads or writes one contiguous section of the file in a round. An aggregator has two buffers, so one
 * round's exchange overlaps the system call of the next or previous round. Patterns are sent for each round, so
 * memory does not grow with the access.
 *
 * Ranks on the aggregator's host copy directly to or from its buffers. The alltoall that opens a round also shows
 * that every rank has finished the previous round, so those copies need no message. */
#include "file.h"

enum { TAG_PATTERN, TAG_DATA };
enum { SAMPLE_BYTES = 256 << 10 }; /* how much of an access is sampled to estimate its run length */

/* The part of the file that a rank accesses, which is allgathered at the start. */
struct access_range {
    MPI_Offset start, end; /* equal if it has no data */
    bool has_short_runs;
    bool is_nonmonotonic, has_failed;
};

/* What each rank sends to each other rank at the start of a round. */
struct round_info {
    size_t run_count, bytes;
    size_t is_direct; /* the sender maps the aggregator's buffer, and copies its data itself */
    MPI_Offset next;  /* the sender's first offset after this round; INT64_MAX if none, -1 if it has failed */
};

/* This rank's exchange with one peer in a round. Patterns are relative to the start of the section. */
struct peer {
    struct pattern own, theirs; /* this rank's runs in the peer's section, and the peer's runs in this rank's */
    struct slice memory, stored;
    bool is_sent; /* the peer's data moves as a message */
    tutti_request *own_pending, *their_pending;
};

struct round {
    struct peer *peers;
    size_t half;       /* where this round's buffer starts in an aggregator's memory */
    char *buffer;      /* this rank's; NULL if it is no aggregator */
    MPI_Offset offset; /* of this rank's section in the file */
    size_t low, high;  /* the part of the buffer that is in use */
};

struct two_phase {
    struct transfer *transfer;
    struct file *file;
    int rank, size;
    MPI_Offset section_bytes;
    MPI_Count position, end; /* the positions that this rank has yet to move */
    MPI_Offset next;         /* the lowest offset that any rank has yet to move */
    struct round_info *sent, *received;
    struct round rounds[2];
    uint64_t *covered; /* a bit for each byte of a section that is written */
    struct batch *batch;
    int error;
};

static void record_error(struct two_phase *two_phase, int error)
{
    two_phase->error = two_phase->error ? two_phase->error : error;
}

static void record_status(struct two_phase *two_phase, tutti_status status)
{
    if (status != TUTTI_OK && !two_phase->error)
        two_phase->error = fail_engine(status);
}

static void finish(struct two_phase *two_phase, tutti_request **pending)
{
    record_status(two_phase, tutti_wait(*pending));
    *pending = NULL;
}

/* ---- Who has which bytes ---- */

struct collector {
    struct walk walk;
    struct pattern *pattern;
};

static void collect_runs(struct walk *walk, const struct runs *runs)
{
    pattern_add(((struct collector *)walk)->pattern, runs);
}

/* Splits this rank's next data among the round's sections. Section n always belongs to aggregator n mod
 * hints.aggregators, so a stripe always has the same writer. */
static void assign_sections(struct two_phase *two_phase, struct round *round)
{
    const struct view *view = &two_phase->file->view;
    MPI_Count count = two_phase->file->hints.aggregators, first = two_phase->next / two_phase->section_bytes;
    for (int rank = 0; rank < two_phase->size; rank++)
        pattern_clear(&round->peers[rank].own, 0);
    for (MPI_Count section = first; section < first + count; section++) {
        int rank = two_phase->file->aggregators[section % count];
        struct peer *peer = &round->peers[rank];
        MPI_Offset offset = (MPI_Offset)MIN((int128)section * two_phase->section_bytes, INT64_MAX);
        MPI_Offset limit = offset + MIN(two_phase->section_bytes, INT64_MAX - offset);
        MPI_Count bytes = view_search(view, limit, two_phase->position, two_phase->end) - two_phase->position;
        if (rank == two_phase->rank)
            round->offset = offset;
        datatype_walk(&(struct collector){{collect_runs}, &peer->own}.walk, view->tile, view->displacement - offset,
                      two_phase->position, bytes);
        peer->memory = slice_of_data(&two_phase->transfer->data,
                                     (size_t)(two_phase->position - two_phase->transfer->position), (size_t)bytes);
        two_phase->position += bytes;
    }
}

/* Returns whether the round goes ahead. All ranks get the same answer, unless the communicator has failed. */
static bool exchange_round_info(struct two_phase *two_phase, struct round *round)
{
    MPI_Offset next = two_phase->error                       ? -1
                      : two_phase->position < two_phase->end ? view_offset(&two_phase->file->view, two_phase->position)
                                                             : INT64_MAX;
    for (int rank = 0; rank < two_phase->size; rank++)
        two_phase->sent[rank] = (struct round_info){round->peers[rank].own.count, round->peers[rank].own.bytes,
                                                    two_phase->file->buffers[rank] != NULL, next};
    tutti_status status = tutti_alltoall(two_phase->file->tutti, two_phase->sent, two_phase->received,
                                         sizeof *two_phase->sent, TUTTI_UINT8, NULL);
    record_status(two_phase, status);
    two_phase->next = status == TUTTI_OK ? INT64_MAX : -1;
    for (int rank = 0; rank < two_phase->size; rank++)
        two_phase->next = MIN(two_phase->next, two_phase->received[rank].next);
    return two_phase->next >= 0;
}

static struct pattern *pattern_from(struct two_phase *two_phase, struct round *round, int rank)
{
    return rank == two_phase->rank ? &round->peers[rank].own : &round->peers[rank].theirs;
}

static bool exchange_patterns(struct two_phase *two_phase, struct round *round)
{
    tutti_comm *tutti = two_phase->file->tutti;
    for (int rank = 0; rank < two_phase->size; rank++) {
        struct peer *peer = &round->peers[rank];
        if (rank == two_phase->rank)
            continue;
        pattern_clear(&peer->theirs, two_phase->received[rank].run_count);
        peer->theirs.bytes = two_phase->received[rank].bytes;
        peer->is_sent = peer->theirs.bytes && !two_phase->received[rank].is_direct;
        if ((peer->theirs.count = two_phase->received[rank].run_count))
            record_status(two_phase, tutti_recv(tutti, peer->theirs.runs, peer->theirs.count * sizeof(struct runs),
                                                TUTTI_UINT8, rank, TAG_PATTERN, NULL, &peer->their_pending));
        if (peer->own.count)
            record_status(two_phase, tutti_send(tutti, peer->own.runs, peer->own.count * sizeof(struct runs),
                                                TUTTI_UINT8, rank, TAG_PATTERN, &peer->own_pending));
    }
    round->low = SIZE_MAX;
    round->high = 0;
    for (int rank = 0; rank < two_phase->size; rank++) {
        finish(two_phase, &round->peers[rank].own_pending);
        finish(two_phase, &round->peers[rank].their_pending);
        struct pattern *pattern = pattern_from(two_phase, round, rank);
        if (two_phase->error || !pattern->count)
            continue;
        const struct runs *last = &pattern->runs[pattern->count - 1];
        round->low = MIN(round->low, (size_t)pattern->runs->start);
        round->high = MAX(round->high, (size_t)(last->start + (last->count - 1) * last->stride + last->bytes));
        round->peers[rank].stored = slice_of_pattern(pattern, (MPI_Aint)round->buffer);
    }
    return !two_phase->error;
}

static bool plan(struct two_phase *two_phase, struct round *round)
{
    if (two_phase->next == INT64_MAX) {
        record_status(two_phase,
                      /* Synchronizes in place of the next round's exchange_round_info(). */
                      tutti_barrier(two_phase->file->tutti, NULL));
        return false;
    }
    assign_sections(two_phase, round);
    return exchange_round_info(two_phase, round) && exchange_patterns(two_phase, round);
}

/* ---- The exchange ---- */

static void exchange_start(struct two_phase *two_phase, struct round *round)
{
    bool writes = two_phase->transfer->writes;
    tutti_comm *tutti = two_phase->file->tutti;
    for (int step = 1; step < two_phase->size; step++) {
        int rank = (two_phase->rank + step) % two_phase->size;
        struct peer *peer = &round->peers[rank];
        if (peer->is_sent)
            record_status(two_phase, (writes ? slice_recv : slice_send)(&peer->stored, tutti, rank, TAG_DATA,
                                                                        &peer->their_pending));
        if (peer->own.count && !two_phase->file->buffers[rank])
            record_status(two_phase,
                          (writes ? slice_send : slice_recv)(&peer->memory, tutti, rank, TAG_DATA, &peer->own_pending));
    }
}

/* Each rank starts at a different aggregator, so that ranks do not contend for cache lines. */
static void copy_directly(struct two_phase *two_phase, struct round *round)
{
    bool writes = two_phase->transfer->writes;
    for (int step = 0; step < two_phase->size; step++) {
        int rank = (two_phase->rank + step) % two_phase->size;
        struct peer *peer = &round->peers[rank];
        if (!peer->own.count || !two_phase->file->buffers[rank])
            continue;
        struct slice stored = slice_of_pattern(&peer->own, (MPI_Aint)(two_phase->file->buffers[rank] + round->half));
        slice_copy(writes ? &stored : &peer->memory, writes ? &peer->memory : &stored);
    }
}

static void exchange_finish(struct two_phase *two_phase, struct round *round)
{
    for (int rank = 0; rank < two_phase->size; rank++) {
        finish(two_phase, &round->peers[rank].own_pending);
        finish(two_phase, &round->peers[rank].their_pending);
    }
}

/* ---- Writing a section ---- */

static inline void set_bits(uint64_t *bits, size_t first, size_t end)
{
    size_t word = first / 64, last = (end - 1) / 64;
    uint64_t head = UINT64_MAX << first % 64, tail = UINT64_MAX >> (63 - (end - 1) % 64);
    if (word == last) {
        bits[word] |= head & tail;
        return;
    }
    bits[word] |= head;
    memset(&bits[word + 1], 0xff, (last - word - 1) * sizeof *bits);
    bits[last] |= tail;
}

/* The index of the first bit in [first, end) that has this value, or `end`. */
static size_t find_bit(const uint64_t *bits, bool value, size_t first, size_t end)
{
    for (size_t at = first; at < end; at = (at | 63) + 1) {
        uint64_t word = (value ? bits[at / 64] : ~bits[at / 64]) >> at % 64;
        if (word)
            return MIN(at + (size_t)__builtin_ctzll(word), end);
    }
    return end;
}

/* Ranks may write the same bytes, so a byte count cannot show that there is no gap: a bitmap is needed. */
static void mark_covered(struct two_phase *two_phase, struct round *round)
{
    memset(two_phase->covered, 0, (round->high + 63) / 64 * sizeof *two_phase->covered);
    for (int rank = 0; rank < two_phase->size; rank++) {
        const struct pattern *pattern = pattern_from(two_phase, round, rank);
        for (size_t i = 0; i < pattern->count; i++) {
            const struct runs runs = pattern->runs[i];
            for (MPI_Aint left = runs.count, start = runs.start; left; left--, start += runs.stride)
                set_bits(two_phase->covered, (size_t)start, (size_t)(start + runs.bytes));
        }
    }
}

static int fill_gaps_and_write(struct two_phase *two_phase, const struct round *round)
{
    char old[PIECE_BYTES];
    size_t moved;
    for (size_t gap = round->low, start = 0, end = 0;
         (gap = find_bit(two_phase->covered, false, gap, round->high)) < round->high;) {
        if (gap >= end) {
            start = gap;
            end = MIN(start + sizeof old, round->high);
            TRY(storage_read_padded(two_phase->file, old, end - start, round->offset + (MPI_Offset)start, &moved));
        }
        size_t bytes = find_bit(two_phase->covered, true, gap, end) - gap;
        memcpy(round->buffer + gap, old + (gap - start), bytes);
        gap += bytes;
    }
    return storage_move(two_phase->file, true, round->buffer + round->low, round->high - round->low,
                        round->offset + (MPI_Offset)round->low, &moved);
}

/* Packs the covered bytes in place, and writes them as a batch, which leaves the gaps untouched. */
static int write_covered(struct two_phase *two_phase, const struct round *round)
{
    char *packed = two_phase->batch->stream = round->buffer + round->low;
    for (size_t start = round->low, end; start < round->high;) {
        end = find_bit(two_phase->covered, false, start, round->high);
        if (packed != round->buffer + start)
            memmove(packed, round->buffer + start, end - start);
        batch_add(two_phase->batch, round->offset + (MPI_Offset)start, end - start);
        packed += end - start;
        start = find_bit(two_phase->covered, true, end, round->high);
    }
    return batch_flush(two_phase->batch);
}

static int write_section(struct two_phase *two_phase, struct round *round)
{
    struct file *file = two_phase->file;
    mark_covered(two_phase, round);
    if (!may_rewrite_gaps(file))
        return write_covered(two_phase, round);
    TRY(file_lock(file, true, round->offset + (MPI_Offset)round->low, round->offset + (MPI_Offset)round->high));
    return file_unlock(file, fill_gaps_and_write(two_phase, round));
}

/* ---- The rounds ---- */

static void move_section(struct two_phase *two_phase, struct round *round)
{
    size_t got;
    if (round->low >= round->high || two_phase->error)
        return;
    record_error(two_phase,
                 two_phase->transfer->writes
                     ? write_section(two_phase, round)
                     : storage_read_padded(two_phase->file, round->buffer + round->low, round->high - round->low,
                                           round->offset + (MPI_Offset)round->low, &got));
}

/* The kernel serializes a host's writes to one file, so odd ranks copy before they write and even ranks after. */
static void write_rounds(struct two_phase *two_phase)
{
    struct round *last = NULL;
    struct batch batch;
    batch_open(two_phase->batch = &batch, two_phase->transfer);
    for (struct round *round = two_phase->rounds; plan(two_phase, round);
         round = two_phase->rounds + (last == two_phase->rounds)) {
        exchange_start(two_phase, round);
        if (two_phase->rank % 2)
            copy_directly(two_phase, round);
        if (last)
            move_section(two_phase, last);
        if (two_phase->rank % 2 == 0)
            copy_directly(two_phase, round);
        exchange_finish(two_phase, last = round);
    }
    if (last)
        move_section(two_phase, last);
    batch_close(&batch);
    two_phase->batch = NULL;
}

static void read_rounds(struct two_phase *two_phase)
{
    for (struct round *round = two_phase->rounds, *last = NULL;;
         round = two_phase->rounds + (last == two_phase->rounds)) {
        bool goes_on = plan(two_phase, round);
        if (last)
            copy_directly(two_phase, last);
        if (goes_on)
            move_section(two_phase, round);
        if (last)
            exchange_finish(two_phase, last);
        if (!goes_on)
            return;
        exchange_start(two_phase, last = round);
    }
}

/* ---- Buffers ---- */

/* Half of the buffer, in whole stripes if it holds one. */
static MPI_Offset section_bytes(const struct hints *hints)
{
    MPI_Offset bytes = (hints->collective_bytes + 1) / 2;
    return hints->stripe_bytes && hints->stripe_bytes <= bytes ? bytes - bytes % hints->stripe_bytes : bytes;
}

/* A collective. The buffers are kept between accesses, since faulting in fresh pages would cost as much as the
 * copies. */
static int buffers_open(struct file *file)
{
    size_t bytes = 2 * (size_t)section_bytes(&file->hints), *keys = allocate((size_t)file->group->size, sizeof *keys);
    char **buffers = file->buffers = allocate((size_t)file->group->size, sizeof *buffers);
    int own = file->group->rank, error = MPI_SUCCESS;
    for (int i = 0; i < file->hints.aggregators; i++)
        if (file->aggregators[i] == own && !(error = mappable_allocate(bytes, &buffers[own])))
            keys[own] = tutti_mem_key(buffers[own], bytes);
    tutti_status status = tutti_allgather(file->tutti, &keys[own], keys, sizeof *keys, TUTTI_UINT8, NULL);
    for (int rank = 0; rank < file->group->size && status == TUTTI_OK; rank++)
        if (rank != own)
            buffers[rank] = mappable_find(file->tutti, rank, keys[rank], bytes);
    free(keys);
    if ((error = error_share(file->tutti, error ? error : engine_result(status))))
        buffers_close(file);
    return error;
}

void buffers_close(struct file *file)
{
    if (file->buffers)
        mpi_free_mem(file->buffers[file->group->rank]);
    free(file->buffers);
    file->buffers = NULL;
}

static int prepare(struct two_phase *two_phase)
{
    struct transfer *transfer = two_phase->transfer;
    char *own = two_phase->file->buffers[two_phase->rank];
    MPI_Offset size;
    two_phase->sent = allocate(2 * (size_t)two_phase->size, sizeof *two_phase->sent);
    two_phase->received = two_phase->sent + two_phase->size;
    for (size_t i = 0, half = 0; i < 2; i++, half += (size_t)two_phase->section_bytes)
        two_phase->rounds[i] =
            (struct round){allocate((size_t)two_phase->size, sizeof(struct peer)), half, own ? own + half : NULL};
    if (transfer->writes)
        return own ? buffer_allocate((size_t)two_phase->section_bytes / 8 + sizeof(uint64_t), &two_phase->covered)
                   : MPI_SUCCESS;
    /* An aggregator may read what a rank on another host has written. */
    if (!(two_phase->file->amode & MPI_MODE_RDONLY))
        TRY(cache_refresh(two_phase->file));
    TRY(storage_size(two_phase->file, &size));
    two_phase->end = view_search(&two_phase->file->view, size, two_phase->position, two_phase->end);
    return MPI_SUCCESS;
}

static int run_two_phase(struct transfer *transfer, MPI_Offset start)
{
    struct file *file = transfer->file;
    struct two_phase two_phase = {transfer,
                                  file,
                                  file->group->rank,
                                  file->group->size,
                                  section_bytes(&file->hints),
                                  transfer->position,
                                  transfer->position + (MPI_Count)transfer->data.bytes,
                                  start};
    if (!file->buffers)
        TRY(buffers_open(file));
    two_phase.error = prepare(&two_phase);
    (transfer->writes ? write_rounds : read_rounds)(&two_phase);
    transfer->moved = (size_t)(two_phase.end - transfer->position);
    for (struct round *round = two_phase.rounds; round < two_phase.rounds + 2; free(round++->peers)) {
        for (int rank = 0; rank < two_phase.size; rank++) {
            free(round->peers[rank].own.runs);
            free(round->peers[rank].theirs.runs);
        }
    }
    free(two_phase.covered);
    free(two_phase.sent);
    return two_phase.error;
}

/* ---- Choosing ---- */

static struct access_range range_of(const struct transfer *transfer)
{
    const struct file *file = transfer->file;
    MPI_Count bytes = (MPI_Count)transfer->data.bytes, sample = MIN(bytes, SAMPLE_BYTES);
    if (!bytes)
        return (struct access_range){0};
    /* A call to a file server costs far more than a local one, so longer runs count as short. */
    MPI_Count short_bytes = file->is_local ? CALL_COST_BYTES : SAMPLE_BYTES;
    return (struct access_range){
        view_offset(&file->view, transfer->position), view_offset(&file->view, transfer->position + bytes - 1) + 1,
        view_count_runs(&file->view, transfer->position, sample) * short_bytes > sample, file->view.is_nonmonotonic};
}

static int by_start(const void *left, const void *right)
{
    const struct access_range *a = left, *b = right;
    return (a->start > b->start) - (a->start < b->start);
}

/* Merges all ranks' ranges. The result has_short_runs only if some rank does and the ranges overlap. */
static struct access_range combine(struct access_range *ranges, int count)
{
    struct access_range all = {.start = INT64_MAX};
    bool interleaves = false;
    qsort(ranges, (size_t)count, sizeof *ranges, by_start);
    for (const struct access_range *one = ranges; one < ranges + count; one++) {
        all.has_failed |= one->has_failed;
        all.is_nonmonotonic |= one->is_nonmonotonic;
        if (one->start == one->end)
            continue;
        interleaves |= one->start < all.end;
        all.start = MIN(all.start, one->start);
        all.end = MAX(all.end, one->end);
        all.has_short_runs |= one->has_short_runs;
    }
    all.has_short_runs &= interleaves;
    return all;
}

int transfer_collective(struct transfer *transfer, int error)
{
    struct file *file = transfer->file;
    MPI_Count choice = file->hints.collective_buffering[transfer->writes];
    struct access_range *ranges = allocate((size_t)file->group->size, sizeof *ranges),
                        *own = ranges + file->group->rank;
    *own = error ? (struct access_range){.has_failed = true} : range_of(transfer);
    tutti_status status = tutti_allgather(file->tutti, own, ranges, sizeof *own, TUTTI_UINT8, NULL);
    struct access_range all = combine(ranges, file->group->size);
    free(ranges);
    TRY(engine_result(status));
    bool collective_buffering =
        (choice == ENABLE || (choice == AUTOMATIC && all.has_short_runs)) && !all.is_nonmonotonic;
    if (!all.has_failed)
        error = collective_buffering ? run_two_phase(transfer, all.start) : transfer_independent(transfer);
    return collective_buffering && transfer->writes ? cache_refresh_all(file, error) : error_share(file->tutti, error);
}
