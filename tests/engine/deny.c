/* `deny CALL... -- COMMAND` runs a command for which those system calls fail with EPERM, as in many containers. */
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

static int deny(const char *call)
{
    unsigned number = strcmp(call, "process_vm_readv") == 0  ? SYS_process_vm_readv
                      : strcmp(call, "perf_event_open") == 0 ? SYS_perf_event_open
                      : strcmp(call, "ptrace") == 0          ? SYS_ptrace
                                                             : 0;
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, number, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog filter = {sizeof rules / sizeof *rules, rules};
    return number && !prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) && !prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter);
}

int main(int argc, char **argv)
{
    int i = 1;
    while (i < argc && deny(argv[i]))
        i++;
    if (i + 1 < argc && strcmp(argv[i], "--") == 0)
        execvp(argv[i + 1], argv + i + 1);
    perror("deny CALL... -- COMMAND");
    return 1;
}
