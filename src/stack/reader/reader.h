/* The parts of tutti-stack. Each calls only those before it. */
#ifndef STACK_READER_READER_H
#define STACK_READER_READER_H

#include "stack/reader/target.h"

#include <string.h>

/* ---- names.c, owners.c ---- */

/* Sets the function from a symbol, as its source would spell it. Returns whether the symbol was mangled. */
bool frame_set_symbol(struct stack_frame *frame, const char *symbol);
void frame_set_function(struct stack_frame *frame, const char *name);
void frame_set_file(struct stack_frame *frame, const char *path);

enum frame_owner owner_of_module(const struct module *module);
enum frame_owner owner_of_source(const char *path, enum frame_owner module_owner);
enum frame_owner owner_of_python_file(const char *path);

/* The next frame, zeroed; or NULL if the stack is full, and so cut. */
static inline struct stack_frame *stack_push(struct stack *stack)
{
    if (stack->frame_count == MAX_STACK_FRAMES) {
        stack->is_cut = true;
        return NULL;
    }
    stack->frames[stack->frame_count] = (struct stack_frame){0};
    return &stack->frames[stack->frame_count++];
}

/* ---- python.c ---- */

/* Fails if the thread is in no Python function, as far as can be known. */
bool python_read(pid_t thread, struct stack *stack);

/* ---- running.c ---- */

enum capture { CAPTURED, CAPTURE_MISSED, CAPTURE_REFUSED };

/* Each takes a snapshot with all registers. The first does not disturb the thread, and misses one that is blocked. The
 * second misses one whose state, as /proc spells it, is none of the letters in `states`. */
enum capture running_sample(pid_t thread, struct snapshot *snapshot);
enum capture running_stop(pid_t thread, const char *states, struct snapshot *snapshot);

/* Fails if the snapshot does not have that word. */
static inline bool snapshot_word(const struct snapshot *snapshot, uint64_t address, uint64_t *word)
{
    uint64_t offset = address - snapshot->registers.values[STACK_POINTER];
    if (offset >= snapshot->length || snapshot->length - offset < sizeof *word)
        return false;
    memcpy(word, snapshot->memory + offset, sizeof *word);
    return true;
}

/* ---- code.c ---- */

/* Whether the instruction before this address surely calls the function that has `callee`. */
bool code_follows_call_of(uint64_t address, uint64_t callee);

/* The frame pointer of the function that has `address`, or 0 if it is in doubt. Its prologue has pushed `saved_bytes`
 * below that pointer. */
uint64_t code_find_frame_pointer(const struct snapshot *snapshot, uint64_t address, uint64_t stack_pointer,
                                 uint64_t saved_bytes);

/* ---- unwind.c ---- */

struct backtrace {
    int count;
    bool is_cut;
    bool lacks_register;                  /* that is why it is cut */
    uint64_t addresses[MAX_STACK_FRAMES]; /* each inside the instruction that its frame is executing */
};

void unwind(const struct snapshot *snapshot, struct backtrace *backtrace);

/* ---- symbols.c ---- */

/* From the quickest to the slowest. Tutti's own frames and their like never get lines. */
enum detail { SYMBOLS_ONLY, PROGRAM_LINES, LIBRARY_LINES };

void symbolize(const struct backtrace *backtrace, enum detail detail, struct stack *stack);

#endif
