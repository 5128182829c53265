/* MPI-IO. A "position" counts bytes in the stream of a view, and an "offset" counts bytes in the file. */
#ifndef TUTTI_MPI_FILE_H
#define TUTTI_MPI_FILE_H

#include "request.h"
#include "slice.h"

#include <pthread.h>

#pragma GCC visibility push(hidden)

/* ---- hints.c ---- */

enum choice { AUTOMATIC, ENABLE, DISABLE };

/* The arrays are indexed by `writes`: 0 for reading, 1 for writing. */
struct hints {
    MPI_Count collective_buffering[2], data_sieving[2]; /* each an enum choice */
    MPI_Count sieve_bytes[2];
    MPI_Count collective_bytes, aggregators, stripe_bytes; /* stripe_bytes is 0 if unknown */
};

/* A collective, after which all ranks have rank 0's hints. */
int hints_update(struct file *file, const struct info *info);

/* ---- datarep.c ---- */

struct datarep; /* NULL stands for "native" */

int datarep_find(const char *name, const struct datarep **found);

/* Sets *created to a new reference to a type that has the layout of `type` in a file with this datarep. */
int datarep_lay_out(const struct datarep *datarep, struct datatype *type, struct datatype **created);

/* Some whole predefined elements of a stream. */
struct chunk {
    size_t offset, bytes; /* in the native stream */
    size_t stored_bytes;
};

/* Shrinks the chunk to whole elements that take at most `room` bytes in the file, and sets chunk->stored_bytes. */
int datarep_fit(const struct datarep *datarep, const struct data *data, size_t room, struct chunk *chunk);
int datarep_convert(const struct datarep *datarep, const struct data *data, struct chunk chunk, void *stored,
                    bool writes);

/* ---- view.c ---- */

struct view {
    MPI_Offset displacement;
    struct datatype *etype, *filetype; /* as the program gave them */
    char name[MPI_MAX_DATAREP_STRING];
    const struct datarep *datarep;
    struct datatype *tile; /* the filetype with the datarep's sizes */
    MPI_Count unit;        /* the size of an etype in the file */
    bool is_nonmonotonic;  /* offsets do not always rise with positions */
};

int view_init(struct view *view, MPI_Offset disp, struct datatype *etype, struct datatype *filetype, const char *name);
void view_release(struct view *view);

/* Checks that those positions exist, with offsets that fit in 63 bits. */
int view_check(const struct view *view, int128 position, size_t bytes);

MPI_Offset view_offset(const struct view *view, MPI_Count position);

/* The first position in [low, high) whose offset is at least `offset`, or `high` if there is none. */
MPI_Count view_search(const struct view *view, MPI_Offset offset, MPI_Count low, MPI_Count high);

/* The number of contiguous pieces of the file that those positions cover. */
MPI_Count view_count_runs(const struct view *view, MPI_Count position, MPI_Count bytes);

/* The first position that lies past the end of the file, in etypes. */
int view_find_end(const struct file *file, MPI_Offset *end);

/* ---- worker.c: a thread that runs nonblocking accesses, in order ---- */

struct job {
    struct job *next;
    void (*run)(struct job *job); /* may free the job */
    tutti_caller caller;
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

/* Waits for this rank's nonblocking collectives, which must precede the collective that it is about to start. */
void file_wait_collectives(struct file *file);
void file_wait_all(struct file *file); /* also waits for its nonblocking independent accesses */

/* ---- The file ---- */

enum file_system {
    FS_OTHER,
    FS_PAGE_CACHE, /* local, and mappings share the page cache with read() and write() */
    FS_ZFS,        /* local, with a cache of its own */
    FS_NFS,
    FS_FUSE,
};

struct file {
    struct object object;
    tutti_comm *tutti;
    struct group *group;
    char *path;
    int amode, descriptor;
    enum file_system system; /* as this rank sees it */
    bool is_readable;        /* the descriptor can read, even with MPI_MODE_WRONLY */
    bool is_local;           /* local on every rank, so the kernel's locks apply to them all */
    pthread_mutex_t locking; /* threads share the descriptor, so its file locks do not exclude them */
    bool is_atomic;
    _Atomic bool is_dirty; /* this rank has changed the file since its last fsync() */
    struct hints hints;
    int *aggregators; /* all ranks; the first hints.aggregators of them aggregate */
    char **buffers;   /* by rank: an aggregator's buffer if this rank maps it, or NULL; allocated on first use */
    struct view view;
    _Atomic MPI_Offset pointer; /* the individual file pointer, in etypes */
    struct win *shared;         /* holds the shared file pointer, on rank 0 */

    /* Indexed by is_collective. Collectives wait for other ranks, so independent accesses must not queue behind
     * them. */
    struct worker workers[2];

    bool is_split; /* between a _begin and its _end */
    MPI_Status split_status;
};

/* ---- system_error.c ---- */

int fail_system(const char *action, const char *path) __attribute__((cold)); /* takes the cause from errno */

/* ---- lock.c ---- */

#define SPARE_OFFSET (INT64_MAX - 1) /* beyond all data, so a lock here blocks no access */

/* Locks the bytes in [offset, end) against other threads, ranks and processes. file_unlock() returns `error`, or
 * else its own. */
int file_lock(struct file *file, bool is_exclusive, MPI_Offset offset, MPI_Offset end);
int file_unlock(struct file *file, int error);

bool writes_take_locks(const struct file *file);

/* Whether a write may read and rewrite the gaps between its pieces, under an exclusive lock. */
bool may_rewrite_gaps(const struct file *file);

/* A collective that fails unless a lock that one rank holds excludes the others. */
int file_require_locks(struct file *file);

/* ---- cache.c ---- */

void cache_revalidate_size(const struct file *file);
void cache_revalidate_path(const char *path); /* of each folder that it names */

/* After either call, reads see what other hosts have written. cache_refresh() skips file systems whose caches are
 * coherent. */
int cache_drop(struct file *file);
int cache_refresh(struct file *file);

/* A collective cache_refresh(), for after ranks have written on each other's behalf. Spreads `error` as
 * error_share() does. */
int cache_refresh_all(struct file *file, int error);

/* Turns O_DIRECT on or off. Does so only on FUSE, whose cache writes back whole pages. */
void cache_bypass(const struct file *file, bool bypasses);

/* ---- lustre.c ---- */

MPI_Count lustre_stripe_bytes(int descriptor); /* 0 on any other file system */

/* ---- storage.c ---- */

int storage_open(struct file *file, bool creates);
int require_writable(const struct file *file);
int storage_close(struct file *file); /* syncs first if this rank has changed the file */
int storage_sync(struct file *file);
int storage_size(const struct file *file, MPI_Offset *size);
int storage_resize(struct file *file, MPI_Offset size, bool preallocates);

/* *moved falls short only at the end of the file, or with an error. */
int storage_move(struct file *file, bool writes, void *buffer, size_t bytes, MPI_Offset offset, size_t *moved);

/* A storage_move() that reads, and fills whatever lies past the end of the file with zeros. */
int storage_read_padded(struct file *file, char *buffer, size_t bytes, MPI_Offset offset, size_t *got);

/* ---- batch.c, independent.c, two_phase.c ---- */

/* A read or write of all of `data`, starting at `position` in the view. */
struct transfer {
    struct file *file;
    bool writes;
    MPI_Count position;
    struct data data;
    bool is_locked; /* the caller has locked the whole range */
    size_t moved;   /* bytes transferred */
};

enum { BATCH_PIECES = 1024 }; /* the most that one preadv() takes */

/* Pieces of the file that wait to be read or written. */
struct batch {
    const struct transfer *transfer;
    char *stream;   /* the pieces' data, packed; advances as they are moved. Set it while the batch is empty */
    bool is_at_end; /* a read has reached the end of the file; after that or an error, nothing more moves */
    int error;
    size_t count, bytes;
    struct piece {
        MPI_Offset offset;
        size_t bytes;
    } pieces[BATCH_PIECES];
    char *mapping; /* MAPPING_BYTES of the file from mapping_offset on, or NULL */
    MPI_Offset mapping_offset;
    int memfd;
};

void batch_open(struct batch *batch, const struct transfer *transfer);
void batch_add(struct batch *batch, MPI_Offset offset, size_t bytes); /* may flush the earlier pieces */
int batch_flush(struct batch *batch);                                 /* returns the first error of any flush */
void batch_close(struct batch *batch);

enum { CALL_COST_BYTES = 8 << 10 }; /* copying this much takes about as long as one more system call */

int transfer_independent(struct transfer *transfer);

/* A collective. If any rank fails, or passes in an `error`, all ranks fail. */
int transfer_collective(struct transfer *transfer, int error);

/* Frees the aggregators' buffers. No rank may still be in a collective access. */
void buffers_close(struct file *file);

/* ---- pointer.c ---- */

/* Applies MPI_SUM or MPI_REPLACE to the shared pointer. */
int shared_pointer_update(struct file *file, MPI_Op op, MPI_Offset operand, MPI_Offset *old);

/* A collective that advances the shared pointer by the sum of all lengths, and gives each rank its offset in rank
 * order. */
int shared_pointer_reserve_ordered(struct file *file, MPI_Offset length, MPI_Offset *offset);

int require_seekable(const struct file *file);

#pragma GCC visibility pop

#endif
