/* What /proc shows of a process, and what one with peers asks of the kernel for itself. */
#ifndef BOOT_PROCESS_H
#define BOOT_PROCESS_H

#include <stdbool.h>
#include <sys/types.h>

struct process_stat {
    char name[16];
    char state; /* as in ps */
    pid_t parent;
    int threads;
    bool is_before_exec; /* it was forked, and still runs its parent's program */
};

/* Fails if there is no such process or thread, or /proc hides it. */
bool process_stat(pid_t pid, struct process_stat *stat);

/* 0 if it has none, or /proc hides it. */
pid_t process_parent(pid_t pid);

/* The kernel may refuse either of the next two. */
void process_raise_descriptor_limit(void);

/* Lets `reader` call process_vm_readv() on this process under Yama, as earlier readers still may. Call it only after a
 * refusal, since it replaces whatever another library in this process has allowed. Needs the engine's lock. */
void process_allow_reader(pid_t reader);

/* The same for this process's descendants, until it is called with false. It keeps the grant of process_allow_reader(),
 * and takes no lock and calls no malloc(). */
void process_allow_children(bool allows);

#endif
