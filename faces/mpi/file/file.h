/* Files. Places in a view's stream are "positions", and places in the file "offsets"; both are in bytes. */
#ifndef TUTTI_MPI_FILE_H
#define TUTTI_MPI_FILE_H

#include "request.h"
#include "slice.h"

#include <pthread.h>

#pragma GCC visibility push(hidden)

/* ---- hints.c ---- */

enum choice { AUTOMATIC, ENABLE, DISABLE };

/* Each pair is for reading, and then for writing. */
struct hints {
    MPI_Count collective_buffering[2], data_sieving[2]; /* each an enum choice */
    MPI_Count sieve_bytes[2];
    MPI_Count collective_bytes, aggregators, stripe_bytes; /* the last is 0 if it is not known */
};

/* A collective, after which all ranks have rank 0's hints. */
int hints_update(struct file *file, const struct info *info);

/* ---- datarep.c ---- */

struct datarep; /* NULL is the native one */

int datarep_find(const char *name, const struct datarep **found);

/* A new reference to a type with the places that `type` has in a file. */
int datarep_lay_out(const struct datarep *datarep, struct datatype *type, struct datatype **created);

/* Some whole predefined elements of a stream. */
struct chunk {
    size_t offset, bytes; /* in the native stream */
    size_t stored_bytes;
};

/* Cuts the chunk to the elements that it has whole, and that take `room` or less in the file. */
int datarep_fit(const struct datarep *datarep, const struct data *data, size_t room, struct chunk *chunk);
int datarep_convert(const struct datarep *datarep, const struct data *data, struct chunk chunk, void *stored,
                    bool writes);

/* ---- view.c ---- */

struct view {
    MPI_Offset displacement;
    struct datatype *etype, *filetype; /* as the program gave them */
    char name[MPI_MAX_DATAREP_STRING];
    const struct datarep *datarep;
    struct datatype *tile; /* the filetype, as it lies in the file */
    MPI_Count unit;        /* an etype's bytes there */
    bool is_nonmonotonic;  /* offsets do not always rise with positions */
};

int view_init(struct view *view, MPI_Offset disp, struct datatype *etype, struct datatype *filetype, const char *name);
void view_release(struct view *view);

/* Checks that those positions exist, with offsets that fit in 63 bits. */
int view_check(const struct view *view, int128 position, size_t bytes);

MPI_Offset view_offset(const struct view *view, MPI_Count position);

/* The first position from `low` to `high` whose offset is `offset` or more; else `high`. */
MPI_Count view_search(const struct view *view, MPI_Offset offset, MPI_Count low, MPI_Count high);

/* Into how many pieces of the file those positions fall. */
MPI_Count view_count_runs(const struct view *view, MPI_Count position, MPI_Count bytes);

/* The first position that lies past the end of the file, in etypes. */
int view_find_end(const struct file *file, MPI_Offset *end);

/* ---- worker.c: a thread that runs nonblocking accesses, in order ---- */

struct job {
    struct job *next;
    void (*run)(struct job *job); /* after which the job may be gone */
};

struct worker {
    pthread_mutex_t mutex;
    pthread_cond_t changed;
    pthread_t thread;
    bool is_running, must_stop;
    struct job *first, *last;
};

void worker_init(struct worker *worker);
int worker_submit(struct worker *worker, struct job *job);
void worker_stop(struct worker *worker); /* once its jobs are done; it can start again */

/* Waits for this rank's nonblocking collectives, which are ahead of the one that it is about to start. */
void file_wait_collectives(struct file *file);
void file_wait_all(struct file *file); /* for its independent accesses too */

/* ---- The file ---- */

enum file_system {
    FS_OTHER,
    FS_PAGE_CACHE, /* local, and a mapping is the very memory that read() and write() use */
    FS_ZFS,        /* local, with a cache of its own */
    FS_NFS,
    FS_FUSE,
};

struct file {
    struct object object;
    tutti_comm *engine;
    struct group *group;
    char *path;
    int amode, descriptor;
    enum file_system system; /* as this rank sees it */
    bool is_readable;        /* the descriptor is, whatever `amode` */
    bool is_local;           /* on all ranks, so the kernel's own locks bind them */
    pthread_mutex_t locking; /* threads share the descriptor, and so its locks */
    bool is_atomic;
    _Atomic bool is_dirty; /* this rank has changed the file since its last fsync() */
    struct hints hints;
    int *aggregators; /* all ranks, in the order in which they are chosen */
    char **buffers;   /* each rank's, if it is an aggregator that this rank can map; NULL until they are needed */
    struct view view;
    _Atomic MPI_Offset pointer; /* in etypes */
    struct win *shared;         /* rank 0's part is the shared pointer */

    /* Collectives wait for other ranks, so the independent accesses must not queue behind them. */
    struct worker workers[2];

    bool is_split; /* between a _begin and its _end */
    MPI_Status split_status;
};

/* ---- system_error.c ---- */

int fail_system(const char *action, const char *path) __attribute__((cold)); /* with errno */

/* ---- lock.c ---- */

#define SPARE_OFFSET (INT64_MAX - 1) /* for locks that are to hold up no access */

/* Between the two, no other thread, rank or process has a lock in the way. The second returns `error`. */
int file_lock(struct file *file, bool is_exclusive, MPI_Offset offset, MPI_Offset end);
int file_unlock(struct file *file, int error);

bool writes_take_locks(const struct file *file);

/* Whether a write may read and rewrite the gaps between its pieces, under an exclusive lock. */
bool may_rewrite_gaps(const struct file *file);

/* A collective that fails unless the ranks' locks keep each other out. */
int file_require_locks(struct file *file);

/* ---- cache.c ---- */

void cache_revalidate_size(const struct file *file);
void cache_revalidate_folder(const char *path); /* the folder that `path` is in */

/* After either, reads find what other hosts have written. The second spares a cache that is coherent anyway. */
int cache_drop(struct file *file);
int cache_refresh(struct file *file);

/* A collective, for after ranks have changed the file on each other's behalf. It shares the error. */
int cache_refresh_all(struct file *file, int error);

/* Only for a cache that would write bytes beside those that it is given. */
void cache_bypass(const struct file *file, bool bypasses);

/* ---- storage.c ---- */

int storage_open(struct file *file, bool creates);
int storage_close(struct file *file); /* which syncs what this rank has changed */
int storage_sync(struct file *file);
int storage_size(const struct file *file, MPI_Offset *size);
int storage_resize(struct file *file, MPI_Offset size, bool preallocates);

/* *moved falls short only at the end of the file, or with an error. */
int storage_move(struct file *file, bool writes, void *buffer, size_t bytes, MPI_Offset offset, size_t *moved);

/* The same, with zeros for what lies past the end. */
int storage_read_padded(struct file *file, char *buffer, size_t bytes, MPI_Offset offset, size_t *got);

/* ---- batch.c, independent.c, two_phase.c ---- */

/* All of the data, from a position on. */
struct transfer {
    struct file *file;
    bool writes;
    MPI_Count position;
    struct data data;
    bool is_locked; /* all of it is, by the caller */
    size_t moved;   /* the result */
};

enum { BATCH_PIECES = 1024 }; /* the most that one preadv() takes */

/* Pieces of the file that wait to be read or written. */
struct batch {
    const struct transfer *transfer;
    char *stream;   /* has their bytes end to end, and advances as they move. Set it while the batch is empty */
    bool is_at_end; /* a read has met the end of the file. After that or an error, nothing more moves */
    int error;
    size_t count, bytes;
    struct piece {
        MPI_Offset offset;
        size_t bytes;
    } pieces[BATCH_PIECES];
    char *mapping; /* the mapping, or NULL */
    MPI_Offset mapping_offset;
    int memfd;
};

void batch_open(struct batch *batch, const struct transfer *transfer);
void batch_add(struct batch *batch, MPI_Offset offset, size_t bytes); /* which may flush the earlier pieces */
int batch_flush(struct batch *batch);                                 /* returns the first error of any flush */
void batch_close(struct batch *batch);

enum { CALL_COST_BYTES = 8 << 10 }; /* copying this much takes about as long as one more system call */

int transfer_independent(struct transfer *transfer);

/* A collective. It fails on all ranks if it does on one, or if one comes with an `error`. */
int transfer_collective(struct transfer *transfer, int error);

/* No rank may still be in a collective access. */
void buffers_close(struct file *file);

/* ---- pointer.c ---- */

/* Applies MPI_SUM or MPI_REPLACE to the shared pointer. */
int shared_pointer_update(struct file *file, MPI_Op op, MPI_Offset operand, MPI_Offset *old);

/* A collective that gives the ranks one stretch after another, from the shared pointer on. */
int shared_pointer_reserve_ordered(struct file *file, MPI_Offset length, MPI_Offset *offset);

int require_seekable(const struct file *file);

#pragma GCC visibility pop

#endif
