/* Descriptors, and waiting for them. */
#ifndef FILES_H
#define FILES_H

#include "base/list.h"
#include "process.h"

#include <sys/epoll.h>

struct file;

/* Either may be NULL. */
struct file_type {
    uint32_t (*events)(const struct file *file); /* those of epoll's that hold now */
    void (*close)(struct file *file);
};

/* The first member of each kind of file. It is never freed, so a packet may point to a socket that has been closed. */
struct file {
    const struct file_type *type;
    struct proc *owner;  /* NULL until it has a descriptor */
    struct epoll *epoll; /* that watches it */
    struct epoll_event interest;
    struct list in_ready;
};

/* Gives the current process a descriptor for the file. */
int file_open(struct file *file, const struct file_type *type);

/* The current process's file, or NULL with errno set if `fd` is not open. A `type` of NULL allows any. */
void *file_at(int fd, const struct file_type *type);

/* Call it after anything that may have changed the file's events. */
void file_changed(struct file *file);

int files_count(const struct proc *process);
void files_close_all(struct proc *process);

#endif
