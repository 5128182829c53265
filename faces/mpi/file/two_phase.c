/* Collective access. Where the ranks' pieces interleave, they go through aggregators, each of which reads or writes one
 * whole section of the file in a round. An aggregator has two buffers, so one round's exchange runs beside the system
 * call of the round before or after. Each round's patterns are sent anew: memory does not grow with the access.
 *
 * Ranks of the aggregator's host copy straight into its buffers, or out of them. The notices that open a round also say
 * that all have done with the round before, so those copies need no message. */
#include "file.h"

enum { TAG_PATTERN, TAG_DATA };
enum { SAMPLE_BYTES = 256 << 10 }; /* of an access, from which the length of its pieces is judged */

/* What a rank tells all others at the start. */
struct outline {
    MPI_Offset start, end; /* equal if it has no data */
    bool is_fine;          /* its pieces are short */
    bool is_tangled, has_failed;
};

/* What a rank tells each other one in a round. */
struct notice {
    size_t run_count, bytes;
    size_t is_direct; /* it copies its data itself */
    MPI_Offset next;  /* its first offset past this round; INT64_MAX if there is none, and -1 if it has failed */
};

/* What this rank has to do with another in a round. Patterns are counted from the start of the section. */
struct link {
    struct pattern own, theirs; /* in that rank's section, and that rank's in ours */
    struct slice memory, stored;
    bool is_sent; /* that rank's data comes or goes as a message */
    tutti_request *own_pending, *their_pending;
};

struct round {
    struct link *links;
    size_t half;       /* where this round's buffer starts in an aggregator's memory */
    char *buffer;      /* this rank's; NULL if it is no aggregator */
    MPI_Offset offset; /* of its section */
    size_t low, high;  /* the part of the buffer that is in use */
};

struct phases {
    struct transfer *transfer;
    struct file *file;
    int rank, size;
    MPI_Offset section_bytes;
    MPI_Count position, end; /* of what is left */
    MPI_Offset next;         /* the least of all ranks' */
    struct notice *told, *heard;
    struct round rounds[2];
    uint64_t *covered; /* a bit for each byte of a section that is written */
    struct batch *batch;
    int error;
};

static void note(struct phases *phases, int error)
{
    phases->error = phases->error ? phases->error : error;
}

static void note_status(struct phases *phases, tutti_status status)
{
    if (status != TUTTI_OK && !phases->error)
        phases->error = fail_engine(status);
}

static void finish(struct phases *phases, tutti_request **pending)
{
    note_status(phases, tutti_wait(*pending));
    *pending = NULL;
}

/* ---- Who has which bytes ---- */

struct noting {
    struct walk walk;
    struct pattern *pattern;
};

static void note_runs(struct walk *walk, const struct runs *runs)
{
    pattern_add(((struct noting *)walk)->pattern, runs);
}

/* Deals this rank's data out to the round's sections. Section n is always that of aggregator n mod their number, so a
 * stripe keeps its writer. */
static void deal(struct phases *phases, struct round *round)
{
    const struct view *view = &phases->file->view;
    MPI_Count count = phases->file->hints.aggregators, first = phases->next / phases->section_bytes;
    for (int rank = 0; rank < phases->size; rank++)
        pattern_clear(&round->links[rank].own, 0);
    for (MPI_Count section = first; section < first + count; section++) {
        int rank = phases->file->aggregators[section % count];
        struct link *link = &round->links[rank];
        MPI_Offset offset = (MPI_Offset)MIN((wide)section * phases->section_bytes, INT64_MAX);
        MPI_Offset limit = offset + MIN(phases->section_bytes, INT64_MAX - offset);
        MPI_Count bytes = view_search(view, limit, phases->position, phases->end) - phases->position;
        if (rank == phases->rank)
            round->offset = offset;
        datatype_walk(&(struct noting){{note_runs}, &link->own}.walk, view->tile, view->displacement - offset,
                      phases->position, bytes);
        link->memory = slice_of_data(&phases->transfer->data, (size_t)(phases->position - phases->transfer->position),
                                     (size_t)bytes);
        phases->position += bytes;
    }
}

/* Tells whether the round takes place, which is the same on all ranks unless their communicator has failed. */
static bool trade_notices(struct phases *phases, struct round *round)
{
    MPI_Offset next = phases->error                    ? -1
                      : phases->position < phases->end ? view_offset(&phases->file->view, phases->position)
                                                       : INT64_MAX;
    for (int rank = 0; rank < phases->size; rank++)
        phases->told[rank] = (struct notice){round->links[rank].own.count, round->links[rank].own.bytes,
                                             phases->file->buffers[rank] != NULL, next};
    tutti_status status =
        tutti_alltoall(phases->file->engine, phases->told, phases->heard, sizeof *phases->told, TUTTI_UINT8, NULL);
    note_status(phases, status);
    phases->next = status == TUTTI_OK ? INT64_MAX : -1;
    for (int rank = 0; rank < phases->size; rank++)
        phases->next = MIN(phases->next, phases->heard[rank].next);
    return phases->next >= 0;
}

static struct pattern *pattern_from(struct phases *phases, struct round *round, int rank)
{
    return rank == phases->rank ? &round->links[rank].own : &round->links[rank].theirs;
}

static bool trade_patterns(struct phases *phases, struct round *round)
{
    tutti_comm *engine = phases->file->engine;
    for (int rank = 0; rank < phases->size; rank++) {
        struct link *link = &round->links[rank];
        if (rank == phases->rank)
            continue;
        pattern_clear(&link->theirs, phases->heard[rank].run_count);
        link->theirs.bytes = phases->heard[rank].bytes;
        link->is_sent = link->theirs.bytes && !phases->heard[rank].is_direct;
        if ((link->theirs.count = phases->heard[rank].run_count))
            note_status(phases, tutti_recv(engine, link->theirs.runs, link->theirs.count * sizeof(struct runs),
                                           TUTTI_UINT8, rank, TAG_PATTERN, NULL, &link->their_pending));
        if (link->own.count)
            note_status(phases, tutti_send(engine, link->own.runs, link->own.count * sizeof(struct runs), TUTTI_UINT8,
                                           rank, TAG_PATTERN, &link->own_pending));
    }
    round->low = SIZE_MAX;
    round->high = 0;
    for (int rank = 0; rank < phases->size; rank++) {
        finish(phases, &round->links[rank].own_pending);
        finish(phases, &round->links[rank].their_pending);
        struct pattern *pattern = pattern_from(phases, round, rank);
        if (phases->error || !pattern->count)
            continue;
        const struct runs *last = &pattern->runs[pattern->count - 1];
        round->low = MIN(round->low, (size_t)pattern->runs->start);
        round->high = MAX(round->high, (size_t)(last->start + (last->count - 1) * last->stride + last->bytes));
        round->links[rank].stored = slice_of_pattern(pattern, (MPI_Aint)round->buffer);
    }
    return !phases->error;
}

static bool plan(struct phases *phases, struct round *round)
{
    if (phases->next == INT64_MAX) {
        note_status(phases, tutti_barrier(phases->file->engine, NULL)); /* in place of the next round's notices */
        return false;
    }
    deal(phases, round);
    return trade_notices(phases, round) && trade_patterns(phases, round);
}

/* ---- The exchange ---- */

static void exchange_start(struct phases *phases, struct round *round)
{
    bool writes = phases->transfer->writes;
    tutti_comm *engine = phases->file->engine;
    for (int step = 1; step < phases->size; step++) {
        int rank = (phases->rank + step) % phases->size;
        struct link *link = &round->links[rank];
        if (link->is_sent)
            note_status(phases, (writes ? slice_recv : slice_send)(&link->stored, engine, rank, TAG_DATA,
                                                                   &link->their_pending));
        if (link->own.count && !phases->file->buffers[rank])
            note_status(phases,
                        (writes ? slice_send : slice_recv)(&link->memory, engine, rank, TAG_DATA, &link->own_pending));
    }
}

/* Each rank starts with another buffer, so that they do not fight for cache lines. */
static void copy_directly(struct phases *phases, struct round *round)
{
    bool writes = phases->transfer->writes;
    for (int step = 0; step < phases->size; step++) {
        int rank = (phases->rank + step) % phases->size;
        struct link *link = &round->links[rank];
        if (!link->own.count || !phases->file->buffers[rank])
            continue;
        struct slice stored = slice_of_pattern(&link->own, (MPI_Aint)(phases->file->buffers[rank] + round->half));
        slice_copy(writes ? &stored : &link->memory, writes ? &link->memory : &stored);
    }
}

static void exchange_finish(struct phases *phases, struct round *round)
{
    for (int rank = 0; rank < phases->size; rank++) {
        finish(phases, &round->links[rank].own_pending);
        finish(phases, &round->links[rank].their_pending);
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

/* The first from `first` on that has this value; else `end`. */
static size_t find_bit(const uint64_t *bits, bool value, size_t first, size_t end)
{
    for (size_t at = first; at < end; at = (at | 63) + 1) {
        uint64_t word = (value ? bits[at / 64] : ~bits[at / 64]) >> at % 64;
        if (word)
            return MIN(at + (size_t)__builtin_ctzll(word), end);
    }
    return end;
}

/* Ranks may write the same bytes, so their number alone does not show that there is no gap. */
static void mark_covered(struct phases *phases, struct round *round)
{
    memset(phases->covered, 0, (round->high + 63) / 64 * sizeof *phases->covered);
    for (int rank = 0; rank < phases->size; rank++) {
        const struct pattern *pattern = pattern_from(phases, round, rank);
        for (size_t i = 0; i < pattern->count; i++) {
            const struct runs runs = pattern->runs[i];
            for (MPI_Aint left = runs.count, start = runs.start; left; left--, start += runs.stride)
                set_bits(phases->covered, (size_t)start, (size_t)(start + runs.bytes));
        }
    }
}

static int fill_gaps_and_write(struct phases *phases, const struct round *round)
{
    char old[PIECE_BYTES];
    size_t moved;
    for (size_t gap = round->low, start = 0, end = 0;
         (gap = find_bit(phases->covered, false, gap, round->high)) < round->high;) {
        if (gap >= end) {
            start = gap;
            end = MIN(start + sizeof old, round->high);
            TRY(storage_read_padded(phases->file, old, end - start, round->offset + (MPI_Offset)start, &moved));
        }
        size_t bytes = find_bit(phases->covered, true, gap, end) - gap;
        memcpy(round->buffer + gap, old + (gap - start), bytes);
        gap += bytes;
    }
    return storage_move(phases->file, true, round->buffer + round->low, round->high - round->low,
                        round->offset + (MPI_Offset)round->low, &moved);
}

/* Moves the covered bytes together in the buffer, which makes them the batch's stream. */
static int write_covered(struct phases *phases, const struct round *round)
{
    char *packed = phases->batch->stream = round->buffer + round->low;
    for (size_t start = round->low, end; start < round->high;) {
        end = find_bit(phases->covered, false, start, round->high);
        if (packed != round->buffer + start)
            memmove(packed, round->buffer + start, end - start);
        batch_add(phases->batch, round->offset + (MPI_Offset)start, end - start);
        packed += end - start;
        start = find_bit(phases->covered, true, end, round->high);
    }
    return batch_flush(phases->batch);
}

static int write_section(struct phases *phases, struct round *round)
{
    struct file *file = phases->file;
    mark_covered(phases, round);
    if (!may_rewrite_gaps(file))
        return write_covered(phases, round);
    TRY(file_lock(file, true, round->offset + (MPI_Offset)round->low, round->offset + (MPI_Offset)round->high));
    return file_unlock(file, fill_gaps_and_write(phases, round));
}

/* ---- The rounds ---- */

static void move_section(struct phases *phases, struct round *round)
{
    size_t got;
    if (round->low >= round->high || phases->error)
        return;
    note(phases, phases->transfer->writes
                     ? write_section(phases, round)
                     : storage_read_padded(phases->file, round->buffer + round->low, round->high - round->low,
                                           round->offset + (MPI_Offset)round->low, &got));
}

/* A host's writes to one file take turns in the kernel, so half of its ranks copy while the others write. */
static void write_rounds(struct phases *phases)
{
    struct round *last = NULL;
    struct batch batch;
    batch_open(phases->batch = &batch, phases->transfer);
    for (struct round *round = phases->rounds; plan(phases, round); round = phases->rounds + (last == phases->rounds)) {
        exchange_start(phases, round);
        if (phases->rank % 2)
            copy_directly(phases, round);
        if (last)
            move_section(phases, last);
        if (phases->rank % 2 == 0)
            copy_directly(phases, round);
        exchange_finish(phases, last = round);
    }
    if (last)
        move_section(phases, last);
    batch_close(&batch);
    phases->batch = NULL;
}

static void read_rounds(struct phases *phases)
{
    for (struct round *round = phases->rounds, *last = NULL;; round = phases->rounds + (last == phases->rounds)) {
        bool goes_on = plan(phases, round);
        if (last)
            copy_directly(phases, last);
        if (goes_on)
            move_section(phases, round);
        if (last)
            exchange_finish(phases, last);
        if (!goes_on)
            return;
        exchange_start(phases, last = round);
    }
}

/* ---- Buffers ---- */

/* Half of the buffer, in whole stripes if it holds one. */
static MPI_Offset section_bytes(const struct hints *hints)
{
    MPI_Offset bytes = (hints->collective_bytes + 1) / 2;
    return hints->stripe_bytes && hints->stripe_bytes <= bytes ? bytes - bytes % hints->stripe_bytes : bytes;
}

/* A collective. The buffers last from one access to the next, since fresh pages would cost as much as the copies. */
static int buffers_open(struct file *file)
{
    size_t bytes = 2 * (size_t)section_bytes(&file->hints), *keys = allocate((size_t)file->group->size, sizeof *keys);
    char **buffers = file->buffers = allocate((size_t)file->group->size, sizeof *buffers);
    int own = file->group->rank, error = MPI_SUCCESS;
    for (int i = 0; i < file->hints.aggregators; i++)
        if (file->aggregators[i] == own && !(error = mappable_allocate(bytes, &buffers[own])))
            keys[own] = tutti_mem_key(buffers[own], bytes);
    tutti_status status = tutti_allgather(file->engine, &keys[own], keys, sizeof *keys, TUTTI_UINT8, NULL);
    for (int rank = 0; rank < file->group->size && status == TUTTI_OK; rank++)
        if (rank != own)
            buffers[rank] = mappable_find(file->engine, rank, keys[rank], bytes);
    free(keys);
    if ((error = error_share(file->engine, error ? error : engine_result(status))))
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

static int prepare(struct phases *phases)
{
    struct transfer *transfer = phases->transfer;
    char *own = phases->file->buffers[phases->rank];
    MPI_Offset size;
    phases->told = allocate(2 * (size_t)phases->size, sizeof *phases->told);
    phases->heard = phases->told + phases->size;
    for (size_t i = 0, half = 0; i < 2; i++, half += (size_t)phases->section_bytes)
        phases->rounds[i] =
            (struct round){allocate((size_t)phases->size, sizeof(struct link)), half, own ? own + half : NULL};
    if (transfer->writes)
        return own ? buffer_allocate((size_t)phases->section_bytes / 8 + sizeof(uint64_t), &phases->covered)
                   : MPI_SUCCESS;
    if (!(phases->file->amode & MPI_MODE_RDONLY)) /* a rank on another host may be reading what it has written */
        TRY(cache_refresh(phases->file));
    TRY(storage_size(phases->file, &size));
    phases->end = view_search(&phases->file->view, size, phases->position, phases->end);
    return MPI_SUCCESS;
}

static int run_phases(struct transfer *transfer, MPI_Offset start)
{
    struct file *file = transfer->file;
    struct phases phases = {transfer,
                            file,
                            file->group->rank,
                            file->group->size,
                            section_bytes(&file->hints),
                            transfer->position,
                            transfer->position + (MPI_Count)transfer->data.bytes,
                            start};
    if (!file->buffers)
        TRY(buffers_open(file));
    phases.error = prepare(&phases);
    (transfer->writes ? write_rounds : read_rounds)(&phases);
    transfer->moved = (size_t)(phases.end - transfer->position);
    for (struct round *round = phases.rounds; round < phases.rounds + 2; free(round++->links)) {
        for (int rank = 0; rank < phases.size; rank++) {
            free(round->links[rank].own.runs);
            free(round->links[rank].theirs.runs);
        }
    }
    free(phases.covered);
    free(phases.told);
    return phases.error;
}

/* ---- Choosing ---- */

static struct outline outline_of(const struct transfer *transfer)
{
    const struct file *file = transfer->file;
    MPI_Count bytes = (MPI_Count)transfer->data.bytes, sample = MIN(bytes, SAMPLE_BYTES);
    if (!bytes)
        return (struct outline){0};
    /* A call to a server costs far more than one to this kernel. */
    MPI_Count fine = file->is_local ? CALL_COST_BYTES : SAMPLE_BYTES;
    return (struct outline){
        view_offset(&file->view, transfer->position), view_offset(&file->view, transfer->position + bytes - 1) + 1,
        view_count_runs(&file->view, transfer->position, sample) * fine > sample, file->view.is_tangled};
}

static int by_start(const void *left, const void *right)
{
    const struct outline *a = left, *b = right;
    return (a->start > b->start) - (a->start < b->start);
}

/* The outline of all ranks' data, which is fine only if their pieces also interleave. */
static struct outline combine(struct outline *outlines, int count)
{
    struct outline all = {.start = INT64_MAX};
    bool interleaves = false;
    qsort(outlines, (size_t)count, sizeof *outlines, by_start);
    for (const struct outline *one = outlines; one < outlines + count; one++) {
        all.has_failed |= one->has_failed;
        all.is_tangled |= one->is_tangled;
        if (one->start == one->end)
            continue;
        interleaves |= one->start < all.end;
        all.start = MIN(all.start, one->start);
        all.end = MAX(all.end, one->end);
        all.is_fine |= one->is_fine;
    }
    all.is_fine &= interleaves;
    return all;
}

int transfer_together(struct transfer *transfer, int error)
{
    struct file *file = transfer->file;
    MPI_Count choice = file->hints.collects[transfer->writes];
    struct outline *outlines = allocate((size_t)file->group->size, sizeof *outlines),
                   *own = outlines + file->group->rank;
    *own = error ? (struct outline){.has_failed = true} : outline_of(transfer);
    tutti_status status = tutti_allgather(file->engine, own, outlines, sizeof *own, TUTTI_UINT8, NULL);
    struct outline all = combine(outlines, file->group->size);
    free(outlines);
    TRY(engine_result(status));
    bool collects = (choice == ENABLE || (choice == AUTOMATIC && all.is_fine)) && !all.is_tangled;
    if (!all.has_failed)
        error = collects ? run_phases(transfer, all.start) : transfer_alone(transfer);
    return collects && transfer->writes ? cache_refresh_all(file, error) : error_share(file->engine, error);
}
