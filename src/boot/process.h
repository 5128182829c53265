/* What a process with peers asks of the kernel for itself. Either request may be refused. */
#ifndef BOOT_PROCESS_H
#define BOOT_PROCESS_H

#include <sys/types.h>

void process_raise_descriptor_limit(void);

/* Lets `reader` call process_vm_readv() on this process under Yama, as earlier readers still may. Call it only after a
 * refusal, since it replaces whatever another library in this process has allowed. Needs the engine's lock. */
void process_allow_reader(pid_t reader);

#endif
