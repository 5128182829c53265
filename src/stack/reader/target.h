/* The process that is read: its memory, and the executables and libraries in it. */
#ifndef STACK_READER_TARGET_H
#define STACK_READER_TARGET_H

#include "stack/reader/image.h"
#include "stack/request.h"

/* An executable mapping. */
struct module {
    uint64_t start, end, offset;
    char *path; /* as in /proc/PID/maps, less any " (deleted)" */
    bool is_deleted, is_executable;
    bool is_open;
    int file; /* -1 if it is not to be had; `image` is then empty */
    struct image image;
    uint64_t bias;            /* an address in the process, less the same one in the file */
    struct Dwfl_Module *dwfl; /* see libdw_module() */
};

struct target {
    pid_t process;
    struct module *modules;
    size_t module_count;
};

extern struct target target;

/* Gives 0 or an errno. */
int target_open(pid_t process);

bool target_read(uint64_t address, void *into, size_t bytes);
uint64_t target_word(uint64_t address); /* 0 if it cannot be read */

/* The opened module that has this code, or NULL. */
struct module *module_at(uint64_t address);
const char *module_name(const struct module *module); /* the last part of its path */

#endif
