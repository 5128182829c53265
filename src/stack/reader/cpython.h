/* Where CPython keeps its threads, frames and code, in each version. */
#ifndef STACK_READER_CPYTHON_H
#define STACK_READER_CPYTHON_H

#include "base/base.h"

/* Offsets in bytes, each in the struct that its name starts with. */
struct cpython_offsets {
    uint64_t runtime_interpreters;
    uint64_t interpreter_next, interpreter_threads;
    uint64_t thread_next, thread_id, thread_frame;
    uint64_t cframe_frame; /* in 3.11 and 3.12, thread_frame leads to a _PyCFrame */
    uint64_t frame_previous, frame_code, frame_instruction;
    uint64_t frame_state; /* a byte: f_executing in 3.9, f_state in 3.10, and then owner */
    uint64_t code_file, code_name, code_lines, code_first_line, code_instructions;
    uint64_t frame_copy, code_copies; /* a free-threaded 3.14 copies the instructions for each thread; else 0 */
    uint64_t bytes_length, bytes_data;
    uint64_t string_length, string_state, string_data;
};

struct cpython {
    int minor; /* of version 3 */
    bool is_free_threaded;
    uint64_t runtime; /* the address of _PyRuntime */
    struct cpython_offsets at;
};

/* The target's interpreter; or NULL if it has none, or one of an unknown version. */
const struct cpython *cpython_find(void);

#endif
