/* What every layer uses: errors, the log, time, and a little arithmetic. */
#ifndef BASE_BASE_H
#define BASE_BASE_H

#include <assert.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <tutti.h>

#define PRINTF_LIKE(position) __attribute__((format(printf, position, (position) + 1)))
#define ALWAYS_INLINE inline __attribute__((always_inline))
#define SHORT_PATH ALWAYS_INLINE /* link-time optimization inlines it into callers in other files */
#define THREAD_LOCAL _Thread_local __attribute__((tls_model("initial-exec")))
#define likely(condition) __builtin_expect(!!(condition), 1)
#define unlikely(condition) __builtin_expect(!!(condition), 0)
#define COUNT_OF(array) (sizeof(array) / sizeof *(array))

#define load_relaxed(word) atomic_load_explicit(word, memory_order_relaxed)
#define load_acquire(word) atomic_load_explicit(word, memory_order_acquire)
#define store_relaxed(word, value) atomic_store_explicit(word, value, memory_order_relaxed)
#define store_release(word, value) atomic_store_explicit(word, value, memory_order_release)

/* For a counter that has one writer at a time. Compilers do not merge the atomic load and store, as x86 can. */
static ALWAYS_INLINE void add_relaxed(_Atomic uint64_t *counter, uint64_t amount)
{
#if defined(__x86_64__)
    __asm__("addq %1, %0" : "+m"(*(uint64_t *)counter) : "er"(amount) : "cc");
#else
    store_relaxed(counter, load_relaxed(counter) + amount);
#endif
}

enum {
    CACHE_LINE = 64,
    LINE_PAIR = 128, /* CPUs prefetch cache lines in pairs, so words with different writers stay this far apart */
    ERROR_BYTES = 1024,
};

/* Sets this thread's tutti_last_error(). The format may have %m, and the last error itself may be an argument. */
void last_error_set(const char *format, ...) PRINTF_LIKE(1) __attribute__((cold));

/* last_error_set() that evaluates to `status`. A macro, so that the compiler and the analyzer can see that value. */
#define fail(status, ...)                 \
    __extension__({                       \
        tutti_status failure_ = (status); \
        last_error_set(__VA_ARGS__);      \
        failure_;                         \
    })

/* Validates a status that a peer has sent. */
static inline bool is_error(int status)
{
    return status > TUTTI_PENDING && status <= TUTTI_ERR_QUORUM;
}

typedef void fact_visitor(const tutti_fact *fact, void *context);

enum log_level { LOG_NONE, LOG_VERSION, LOG_WARN, LOG_INFO, LOG_TRACE };

/* Whether this thread holds an engine's lock. Maintained only in builds with assertions. */
extern THREAD_LOCAL bool holds_engine_lock;

/* All engines of a process share the log. `path` is "" for standard error. */
void log_configure(enum log_level level, const char *path);

/* Logs one line, if TUTTI_DEBUG asks for its level. No file may be written under the engine's lock, so code that holds
 * it uses log_later(), which queues the line. The service thread calls log_flush() at least once a second. */
#define log_line(...) log_message(false, __VA_ARGS__)
#define log_later(...) log_message(true, __VA_ARGS__)
void log_message(bool is_deferred, enum log_level level, const char *format, ...) PRINTF_LIKE(3);
void log_flush(void);

/* The index of `word` in a NULL-terminated list, ignoring case; or -1. */
int text_find_word(const char *const *words, const char *word);

/* Copies an environment variable, trimmed. Returns its full length, which is 0 if it is not set. */
size_t variable_read(const char *name, char value[TUTTI_SETTING_BYTES]);
size_t text_copy_trimmed(char value[TUTTI_SETTING_BYTES], const char *text); /* the same for any text */

/* Appends to the string in `text`, and ends it in "..." where it does not fit. Returns `text`. */
char *text_append(char *text, size_t capacity, const char *format, ...) PRINTF_LIKE(3);

/* A formatted string of up to ERROR_BYTES, which lasts until the end of the enclosing block. */
#define TEXT(...) text_append(EMPTY_TEXT, ERROR_BYTES, __VA_ARGS__)
#define EMPTY_TEXT ((char[ERROR_BYTES]){0})

/* Replaces control characters and invalid UTF-8 with '?', so that text from users and peers is safe to print. */
void text_sanitize(char *text);

/* Monotonic seconds. All processes of a host share this clock. */
double clock_now(void);

static inline size_t min_size(size_t a, size_t b)
{
    return a < b ? a : b;
}

static inline size_t max_size(size_t a, size_t b)
{
    return a > b ? a : b;
}

/* `number` must not be 0. */
static inline int floor_log2(size_t number)
{
    return 63 - __builtin_clzll(number);
}

static inline int ceil_log2(size_t number)
{
    return number > 1 ? floor_log2(number - 1) + 1 : 0;
}

/* The least `order` for which 2^order holds `bytes`, but at least `min_order`. */
static inline int size_order(size_t bytes, int min_order)
{
    return bytes <= (size_t)1 << min_order ? min_order : ceil_log2(bytes);
}

static inline size_t round_up(size_t value, size_t unit)
{
    return (value + unit - 1) / unit * unit;
}

/* Exponential back-off: the delay that follows `delay`, which is 0 before the first retry. */
static inline double backoff_next(double delay, double first, double longest)
{
    return first + 2 * delay < longest ? first + 2 * delay : longest;
}

/* Folds a value into a hash, which may start as any number. The first product keeps a small difference in one argument
 * from cancelling one in the other, and the 1 keeps zeros from vanishing. It catches mistakes, not attacks. */
static inline uint64_t hash_mix(uint64_t hash, uint64_t value)
{
    const uint64_t golden = 0x9e3779b97f4a7c15U;
    hash = (hash * golden + value + 1) * golden;
    return hash ^ hash >> 29;
}

static inline uint64_t hash_text(uint64_t hash, const char *text)
{
    while (*text)
        hash = hash_mix(hash, (unsigned char)*text++);
    return hash;
}

/* A buffer that a tutti_packer supplies gets fake addresses, so that algorithms can slice it like real memory. The top
 * bits of such an address select the operation's packer, 0 or 1, and the rest is the byte offset. */
enum { PACKED_OFFSET_BITS = 61 };

static inline char *packed_start(int which)
{
    return (char *)((uintptr_t)(2 + which) << PACKED_OFFSET_BITS);
}

static inline size_t packed_offset(const void *address)
{
    return (uintptr_t)address % ((uintptr_t)1 << PACKED_OFFSET_BITS);
}

#endif
