/* The command with which MCCL's users check an installation. */
#include "origin.h"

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
    printf("git branch: %s\ngit commit: %s\ncommit time: %s\n", ORIGIN_BRANCH, ORIGIN_COMMIT, ORIGIN_TIME);
    printf("Tutti version: %s\n", tutti_version());
    return fflush(stdout) != 0;
}
