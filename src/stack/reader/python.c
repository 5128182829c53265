/* A thread's Python frames, read from the interpreter's memory while it runs. Any pointer may be stale by the time that
 * it is followed, so frames count only once two walks have found them. */
#include "stack/reader/cpython.h"
#include "stack/reader/reader.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_THREADS = 65536, MAX_DEPTH = 1024, MAX_LINE_TABLE = 1 << 24, CODE_UNIT = 2 };

static const struct cpython *python;

static int32_t read_int(uint64_t address)
{
    int32_t value;
    return target_read(address, &value, sizeof value) ? value : 0;
}

/* ---- Strings and lines ---- */

static size_t encode_utf8(uint32_t code, char *text)
{
    if (code < 0x80 || (code >= 0xdc80 && code <= 0xdcff)) { /* the latter stand for bytes of a path */
        *text = (char)code;
        return 1;
    }
    size_t length = code < 0x800 ? 2 : code < 0x10000 ? 3 : 4;
    for (size_t i = length - 1; i; i--, code >>= 6)
        text[i] = (char)(0x80 | (code & 0x3f));
    *text = (char)(0xff00U >> length | code);
    return length;
}

/* The last PATH_MAX characters of a compact str, as the names in code objects are. */
static bool read_string(uint64_t string, char text[4 * PATH_MAX + 1])
{
    enum { KIND = 7, COMPACT = 8, ASCII = 16 };
    uint32_t state = (uint32_t)read_int(string + python->at.string_state);
    state >>= python->is_free_threaded && python->minor >= 14 ? 8 : 2; /* past the bits of `interned` */
    size_t width = state & KIND, length = target_word(string + python->at.string_length);
    size_t kept = min_size(length, PATH_MAX), more_header = state & ASCII ? 0 : python->minor < 12 ? 24 : 16;
    unsigned char characters[4 * PATH_MAX];
    if (!(state & COMPACT) || (width != 1 && width != 2 && width != 4) ||
        !target_read(string + python->at.string_data + more_header + (length - kept) * width, characters, kept * width))
        return false;
    for (size_t i = 0; i < kept; i++) {
        uint32_t code = 0;
        memcpy(&code, characters + i * width, width);
        text += encode_utf8(code, text);
    }
    *text = '\0';
    return true;
}

/* Before 3.11, pairs of steps in bytes and in lines. In 3.9 a line starts after its step in bytes; in 3.10 it spans it.
 */
static int search_pairs(const uint8_t *table, size_t bytes, int64_t offset, int line)
{
    enum { NO_LINE = -128 };
    for (size_t i = 0; i + 1 < bytes && offset >= 0; i += 2) {
        int step = table[i + 1] < 128 ? table[i + 1] : table[i + 1] - 256;
        offset -= table[i];
        if (python->minor == 9 ? offset >= 0 : step != NO_LINE)
            line += step;
    }
    return line;
}

/* From 3.11 on, an entry starts with the bits 1FFFFLLL: its form, and the code units that it spans, less one. Its other
 * bytes have the top bit clear. An instruction that has no line gets that of the one before. */
static int search_locations(const uint8_t *table, size_t bytes, int64_t offset, int line)
{
    enum { SAME_LINE = 10, NO_COLUMNS = 13, LONG_FORM = 14, MORE = 64 };
    for (size_t i = 0; i < bytes && offset >= 0; i++) {
        if (table[i] < 0x80)
            continue;
        int form = table[i] >> 3 & 15;
        offset -= ((table[i] & 7) + 1) * CODE_UNIT;
        if (form == NO_COLUMNS || form == LONG_FORM) {
            uint32_t step = 0; /* six bits to a byte, and its sign in the lowest */
            for (int shift = 0; shift < 32 && i + 1 < bytes && (!shift || table[i] & MORE); shift += 6)
                step |= (uint32_t)(table[++i] % MORE) << shift;
            line += step & 1 ? -(int)(step >> 1) : (int)(step >> 1);
        } else if (form > SAME_LINE && form < NO_COLUMNS) {
            line += form - SAME_LINE;
        }
    }
    return line;
}

static int find_line(uint64_t code, int64_t offset)
{
    uint64_t lines = target_word(code + python->at.code_lines), bytes = target_word(lines + python->at.bytes_length);
    uint8_t *table = bytes <= MAX_LINE_TABLE ? malloc(bytes + 1) : NULL;
    int line = read_int(code + python->at.code_first_line);
    if (table && target_read(lines + python->at.bytes_data, table, bytes))
        line = (python->minor < 11 ? search_pairs : search_locations)(table, bytes, offset, line);
    free(table);
    return line;
}

/* ---- Walks ---- */

struct call {
    uint64_t code;
    int64_t offset; /* of its instruction, in bytes; negative before the first */
};

struct walk {
    int depth;
    struct call calls[MAX_DEPTH]; /* the innermost first */
};

/* Before 3.11 a thread's state has only its pthread_t, and 3.11's native id is stale after a fork(). */
static pid_t thread_of(uint64_t state)
{
#ifdef __x86_64__
    enum { PTHREAD_TID = 0x2d0 }; /* in glibc's struct pthread, as its _thread_db_pthread_tid says */
#else
    enum { PTHREAD_TID = 0xd0 };
#endif
    uint64_t id = target_word(state + python->at.thread_id);
    return python->minor < 12 ? read_int(id + PTHREAD_TID) : (pid_t)id;
}

static uint64_t innermost_frame(uint64_t state)
{
    uint64_t frame = target_word(state + python->at.thread_frame);
    return python->minor == 11 || python->minor == 12 ? target_word(frame + python->at.cframe_frame) : frame;
}

/* A thread has a state in each interpreter that it has entered, and the newest interpreter is listed first. */
static uint64_t find_state(pid_t thread)
{
    int steps = 0;
    for (uint64_t interpreter = target_word(python->runtime + python->at.runtime_interpreters);
         interpreter && steps++ < MAX_THREADS; interpreter = target_word(interpreter + python->at.interpreter_next))
        for (uint64_t state = target_word(interpreter + python->at.interpreter_threads); state && steps++ < MAX_THREADS;
             state = target_word(state + python->at.thread_next))
            if (thread_of(state) == thread && innermost_frame(state))
                return state;
    return 0;
}

static uint64_t field(const char *frame, uint64_t offset, size_t bytes)
{
    uint64_t value = 0;
    memcpy(&value, frame + offset, bytes);
    return value;
}

static struct call call_of(const char *frame)
{
    const struct cpython_offsets *at = &python->at;
    uint64_t code = field(frame, at->frame_code, 8) & ~UINT64_C(3); /* 3.14 tags its references */
    if (python->minor < 11)
        return (struct call){code,
                             (int32_t)field(frame, at->frame_instruction, 4) * (python->minor == 9 ? 1 : CODE_UNIT)};
    uint64_t start = code + at->code_instructions;
    if (at->code_copies) /* a length, and then the pointers */
        start = target_word(target_word(code + at->code_copies) + 8 * (1 + field(frame, at->frame_copy, 4)));
    return (struct call){code, (int64_t)(field(frame, at->frame_instruction, 8) - start)};
}

/* From 3.12 on, a frame that C owns only marks an entry to the interpreter. */
static bool is_entry(const char *frame)
{
    enum { FIRST_OWNER_IN_C = 3 };
    return python->minor >= 12 && field(frame, python->at.frame_state, 1) >= FIRST_OWNER_IN_C;
}

/* A frame that has just returned or yielded has no previous one either. */
static bool may_be_outermost(const char *frame)
{
    enum { EXECUTING_IN_3_10 = 0, OWNED_BY_GENERATOR = 1 };
    uint64_t state = field(frame, python->at.frame_state, 1);
    switch (python->minor) {
    case 9: return state;
    case 10: return state == EXECUTING_IN_3_10;
    case 11: return state != OWNED_BY_GENERATOR;
    default: return is_entry(frame);
    }
}

/* Each frame is read at once, so that its code and its instruction belong together. */
static bool walk_frames(uint64_t state, struct walk *walk)
{
    const struct cpython_offsets *at = &python->at;
    char frame[256];
    size_t bytes = max_size(max_size(at->frame_instruction + 8, at->frame_state + 1), at->frame_copy + 4);
    uint64_t address = innermost_frame(state);
    walk->depth = 0;
    for (int steps = 0; address && steps < MAX_DEPTH; steps++, address = field(frame, at->frame_previous, 8)) {
        if (bytes > sizeof frame || !target_read(address, frame, bytes))
            return false;
        if (!is_entry(frame))
            walk->calls[walk->depth++] = call_of(frame);
    }
    return walk->depth && (address || may_be_outermost(frame));
}

/* How many calls the walks share, from the outermost in. The last of them may have gone on to another instruction. */
static int count_shared(const struct walk *first, const struct walk *second)
{
    int count = 0;
    for (int i = first->depth - 1, j = second->depth - 1; i >= 0 && j >= 0; i--, j--) {
        if (first->calls[i].code != second->calls[j].code)
            break;
        count++;
        if (first->calls[i].offset != second->calls[j].offset)
            break;
    }
    return count;
}

/* A thread that keeps calling may never be seen twice in one place. It then gets the most outer calls that were. */
static void walk_until_agreed(uint64_t state, struct walk *agreed)
{
    enum { TRIES = 2000, WALKS = 50 };
    static struct walk walks[2];
    walks[1].depth = agreed->depth = 0;
    for (int tries = 0, count = 0; tries < TRIES && count < WALKS; tries++) {
        struct walk *walk = &walks[count % 2], *earlier = &walks[1 - count % 2];
        if (!walk_frames(state, walk))
            continue;
        count++;
        int shared = count_shared(walk, earlier);
        bool is_whole = shared == walk->depth && shared == earlier->depth;
        if (is_whole || shared > agreed->depth) {
            agreed->depth = shared;
            memcpy(agreed->calls, walk->calls + walk->depth - shared, (size_t)shared * sizeof *walk->calls);
        }
        if (is_whole)
            return;
    }
}

static bool describe(const struct walk *walk, struct stack *stack)
{
    char name[4 * PATH_MAX + 1], path[4 * PATH_MAX + 1];
    stack->frame_count = stack->is_cut = 0;
    for (const struct call *call = walk->calls; call < walk->calls + walk->depth && !stack->is_cut; call++) {
        if (!read_string(target_word(call->code + python->at.code_name), name) ||
            !read_string(target_word(call->code + python->at.code_file), path))
            return false;
        /* The interpreter's own: one checks what a constructor returns, and one is an entry that is half made. */
        bool is_shim = strcmp(path, "__init__") == 0 || strcmp(name, "<interpreter trampoline>") == 0;
        struct stack_frame *frame = is_shim ? NULL : stack_push(stack);
        if (!frame)
            continue;
        frame_set_function(frame, name);
        frame_set_file(frame, path);
        frame->line = find_line(call->code, call->offset);
        frame->owner = owner_of_python_file(path);
    }
    return stack->frame_count;
}

bool python_read(pid_t thread, struct stack *stack)
{
    enum { TRIES = 5 }; /* the list of threads may change, and a code object may be freed */
    static struct walk walk;
    python = python ? python : cpython_find();
    for (int i = 0; python && i < TRIES; i++) {
        uint64_t state = find_state(thread);
        if (!state)
            continue;
        walk_until_agreed(state, &walk);
        stack->is_python = describe(&walk, stack);
        if (stack->is_python)
            return true;
    }
    stack->frame_count = stack->is_cut = 0;
    return false;
}
