/* The command with which MCCL's users check an installation. */
#include "git_info.h"

#include <mccl.h>
#include <stdio.h>
#include <sys/utsname.h>
#include <tutti.h>

int main(void)
{
    int version = 0;
    struct utsname machine;
    mcclGetVersion(&version);
    uname(&machine);
    printf("MCCL version: %d.%d.%d\n", version / 10000, version / 100 % 100, version % 100);
    printf("architecture: %s\n", machine.machine);
    printf("git branch: %s\ngit commit: %s\ncommit time: %s\n", GIT_BRANCH, GIT_COMMIT, GIT_TIME);
    printf("Tutti version: %s\n", tutti_version());
    return fflush(stdout) != 0;
}
