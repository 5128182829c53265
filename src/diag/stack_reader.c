/* Reads the stacks that a query asks this process for. That can take seconds, in which the service thread must go on
 * answering, so it has a thread of its own from the first such query on. */
#include "diag/internal.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MAX_READINGS = 64, MAX_RANKS_READ = 64, CANDIDATES = 4 };

/* One rank whose stack is asked for. Its calls may come from any thread, so there are several candidates. */
struct subject {
    struct stack_request request;
    int pid;
    int threads[CANDIDATES]; /* the likeliest first; 0 for none */
};

/* The work for one query. */
struct reading {
    struct list in_reader;
    uint64_t id;
    bool may_stop;
    double deadline;
    int count;
    struct subject subjects[MAX_RANKS_READ];
    struct process_id reader;
    struct report *report;
    bool is_done;
    stacks_handler *handler;
    max_align_t context[];
};

struct stack_reader {
    pthread_mutex_t lock; /* guards the next two, and each reading's `is_done`; taken after the engine's */
    struct list readings;
    struct engine *engine; /* NULL once it has closed; the thread then frees all this */
    pthread_cond_t has_news;
};

/* ---- The thread ---- */

/* A pool's idle thread has no frame of the program's own, and one that a library has started has none of Python's. A
 * thread that could not be read to its end may have some, so a less likely one must not be shown in its place. */
static int merit_of(const struct stack *stack)
{
    return 2 * stack->is_python + (stack_has_program(stack) || stack->is_cut || !stack->frame_count);
}

static void write_stack(FILE *stream, const struct subject *subject, const struct stack *stack)
{
    struct stack_owner owner = {subject->request.process, subject->request.serial};
    fwrite(&owner, sizeof owner, 1, stream);
    fwrite(stack, stack_bytes(stack), 1, stream);
}

/* Writes the best of the subject's stacks, and its site if it has one. Returns how many it has written. */
static uint32_t read_subject(const struct reading *reading, const struct subject *subject, FILE *stream)
{
    struct stack stacks[CANDIDATES + 1], *end = stacks, *best = stacks;
    for (int i = 0; i < CANDIDATES; i++) {
        bool is_new = subject->threads[i] != 0;
        for (int earlier = 0; earlier < i; earlier++)
            is_new &= subject->threads[earlier] != subject->threads[i];
        if (is_new)
            *end++ = (struct stack){{.thread = subject->threads[i]}};
    }
    bool has_site = subject->request.site;
    *end = (struct stack){{subject->request.site}};
    stacks_read(subject->pid, stacks, (int)(end - stacks) + has_site, reading->may_stop,
                reading->deadline - clock_now());
    for (struct stack *stack = stacks; stack < end; stack++)
        best = merit_of(stack) > merit_of(best) ? stack : best;
    write_stack(stream, subject, best);
    if (has_site)
        write_stack(stream, subject, end);
    return 1 + has_site;
}

static struct report *read_all(struct reading *reading)
{
    struct report *whole = NULL, *report = NULL;
    size_t bytes = 0;
    uint32_t count = 0;
    FILE *stream = open_memstream((char **)&whole, &bytes);
    if (!stream)
        return NULL;
    fwrite(&(struct report){.id = reading->reader}, sizeof(struct report), 1, stream);
    for (int i = 0; i < reading->count; i++)
        count += read_subject(reading, &reading->subjects[i], stream);
    if (fclose(stream) == 0 && bytes >= sizeof *whole) {
        whole->bytes = bytes;
        whole->stack_count = count;
        report = report_parse(whole, bytes);
    }
    free(whole);
    return report;
}

static struct reading *find_reading(struct stack_reader *reader, bool is_done)
{
    list_for_each(struct reading, reading, &reader->readings, in_reader)
        if (reading->is_done == is_done)
            return reading;
    return NULL;
}

static void free_reader(struct stack_reader *reader)
{
    list_for_each(struct reading, reading, &reader->readings, in_reader) {
        free(reading->report);
        free(reading);
    }
    free(reader);
}

static void *serve(void *context)
{
    struct stack_reader *reader = context;
    pthread_detach(pthread_self()); /* no destroy or exit waits for a reading */
    pthread_mutex_lock(&reader->lock);
    while (reader->engine) {
        struct reading *reading = find_reading(reader, false);
        if (!reading) {
            pthread_cond_wait(&reader->has_news, &reader->lock);
            continue;
        }
        pthread_mutex_unlock(&reader->lock);
        reading->report = read_all(reading);
        pthread_mutex_lock(&reader->lock);
        reading->is_done = true;
        if (reader->engine)
            loop_wake(reader->engine); /* for stack_reader_progress() */
    }
    pthread_mutex_unlock(&reader->lock);
    free_reader(reader);
    return NULL;
}

/* ---- Requests ---- */

static struct subject subject_of_own(struct diag_comm *comm, uint64_t site)
{
    const struct peer_info *self = comm->team->engine->self;
    struct subject subject = {{self->process, .site = site, .serial = comm->serial},
                              self->pid,
                              {load_relaxed(&comm->recorder.collectives.thread),
                               load_relaxed(&comm->recorder.messages.thread), load_relaxed(&comm->thread), self->pid}};
    if (comm->is_observed) /* its recorder is written by threads that make no calls */
        subject.threads[0] = subject.threads[1] = 0;
    return subject;
}

/* A peer may have no business with this user's other processes, so the pid never comes from its request. */
static int find_member_pid(struct engine *engine, uint64_t process)
{
    list_for_each(struct diag_comm, comm, &engine->diag->comms, in_all) {
        for (int rank = 0; comm->id && rank < comm->team->size; rank++) {
            const struct peer_info *info = team_info(comm->team, rank);
            if (info->process == process && !member_is_gone(comm, rank))
                return process_id_of(info).pid_space == process_id_of(engine->self).pid_space ? info->pid : 0;
        }
    }
    return 0;
}

static void add_request(struct engine *engine, struct reading *reading, const struct stack_request *request)
{
    bool is_own = request->process == engine->self->process;
    struct diag_comm *comm = is_own ? diag_comm_find(engine, request->serial) : NULL;
    int pid = is_own ? engine->self->pid : find_member_pid(engine, request->process);
    if (comm)
        reading->subjects[reading->count++] = subject_of_own(comm, request->site);
    else if (pid)
        reading->subjects[reading->count++] = (struct subject){*request, pid, {pid}};
}

/* The process's ranks are those of its largest communicator; of several, the oldest. */
static void add_own_ranks(struct engine *engine, struct reading *reading)
{
    uint64_t largest = 0;
    int size = -1;
    list_for_each(struct diag_comm, comm, &engine->diag->comms, in_all) {
        if (comm->team->size > size) {
            largest = comm->id;
            size = comm->team->size;
        }
    }
    list_for_each(struct diag_comm, comm, &engine->diag->comms, in_all)
        if (comm->id == largest && reading->count < MAX_RANKS_READ)
            reading->subjects[reading->count++] = subject_of_own(comm, 0);
}

/* A flood reaches each rank of a process, and a query may be repeated. */
static bool has_room_for(const struct stack_reader *reader, uint64_t id)
{
    int count = 0;
    list_for_each(struct reading, reading, &reader->readings, in_reader)
        if (reading->id == id || ++count == MAX_READINGS)
            return false;
    return true;
}

void stack_reader_start(struct engine *engine, const struct stack_options *options, uint64_t id,
                        stacks_handler *handler, const void *context, size_t context_bytes)
{
    struct stack_reader *reader = engine->diag->stack_reader;
    if (!stacks_are_asked_of(options, engine->self->process))
        return;
    if (!reader && (reader = engine->diag->stack_reader = malloc(sizeof *reader)))
        *reader = (struct stack_reader){PTHREAD_MUTEX_INITIALIZER, LIST_EMPTY(reader->readings), engine,
                                        PTHREAD_COND_INITIALIZER};
    struct reading *reading = reader && has_room_for(reader, id) ? malloc(sizeof *reading + context_bytes) : NULL;
    if (!reading)
        return;
    *reading = (struct reading){.id = id,
                                .may_stop = options->may_stop,
                                .deadline = clock_now() + stack_seconds(options),
                                .reader = process_id_of(engine->self),
                                .handler = handler};
    memcpy(reading->context, context, context_bytes);
    for (const struct stack_request *request = options->requests; request < options->requests + MAX_SUSPECTS; request++)
        if (request->reader == engine->self->process)
            add_request(engine, reading, request);
    if (options->has_all)
        add_own_ranks(engine, reading);
    pthread_mutex_lock(&reader->lock);
    list_append(&reader->readings, &reading->in_reader);
    pthread_cond_signal(&reader->has_news);
    pthread_mutex_unlock(&reader->lock);
    loop_wake(engine);
}

/* With no thread, every reading ends at once, and has no stacks. */
static struct reading *take_finished(struct stack_reader *reader, bool has_thread)
{
    pthread_mutex_lock(&reader->lock);
    struct reading *reading = find_reading(reader, has_thread);
    if (reading)
        list_remove(&reading->in_reader);
    pthread_mutex_unlock(&reader->lock);
    if (reading && !has_thread) {
        reading->count = 0;
        reading->report = read_all(reading);
    }
    return reading;
}

void stack_reader_progress(struct engine *engine)
{
    struct stack_reader *reader = engine->diag->stack_reader;
    if (!reader || list_is_empty(&reader->readings))
        return;
    if (!engine->diag->has_stack_thread) {
        engine_unlock(engine); /* pthread_create() takes the loader's lock, which the late thread may hold */
        tutti_status status = thread_start(&(pthread_t){0}, serve, reader, "tutti-stacks");
        engine_lock(engine);
        engine->diag->has_stack_thread = status == TUTTI_OK;
    }
    for (struct reading *reading; (reading = take_finished(reader, engine->diag->has_stack_thread)); free(reading)) {
        if (reading->report)
            reading->handler(engine, reading->context, reading->report);
        free(reading->report);
    }
}

void stack_reader_close(struct engine *engine)
{
    struct stack_reader *reader = engine->diag->stack_reader;
    if (engine->diag->has_stack_thread) {
        pthread_mutex_lock(&reader->lock);
        reader->engine = NULL;
        pthread_cond_signal(&reader->has_news);
        pthread_mutex_unlock(&reader->lock);
    } else if (reader) {
        free_reader(reader);
    }
}
