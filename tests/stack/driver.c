#include "driver.h"

#include "boot/process.h"
#include "stack/stack.h"

#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static _Atomic uint64_t site;

void driver_note_site(void)
{
    site = (uint64_t)__builtin_return_address(0);
}

void driver_allow_siblings(void)
{
    process_allow_reader(getppid());
}

/* Not by stdio, since a test may hold the lock of malloc(). */
static void say(const char *text)
{
    if (write(STDOUT_FILENO, text, strlen(text)) < 0)
        abort();
}

static void answer(char *line)
{
    static struct stack stacks[MAX_STACKS];
    pid_t process = (pid_t)strtol(line, &line, 10);
    bool may_stop = strtol(line, &line, 10);
    double timeout = strtod(line, &line), start = clock_now();
    int count = 0;
    for (const char *word; count < MAX_STACKS && (word = strtok_r(line, " \n", &line));)
        stacks[count++].key = (struct stack_key){site, (int32_t)strtol(word, NULL, 10)};
    stacks_read(process, stacks, count, may_stop, timeout);
    double seconds = clock_now() - start;
    for (const struct stack *stack = stacks; stack < stacks + count; stack++) {
        say(TEXT("stack\t%d\t%d\t%s\n", stack->is_python, stack->is_cut, stack->problem));
        for (const struct stack_frame *frame = stack->frames; frame < stack->frames + stack->frame_count; frame++)
            say(TEXT("frame\t%u\t%d\t%s\t%s\n", frame->owner, frame->line, frame->file, frame->function));
    }
    say(TEXT("end\t%f\n", seconds));
}

static void *serve(void *unused)
{
    char line[256];
    for (ssize_t length; (length = read(STDIN_FILENO, line, sizeof line - 1)) > 0;) {
        line[length] = '\0';
        answer(line);
    }
    return unused;
}

void driver_start(void)
{
    sigset_t all, kept;
    pthread_t thread;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &kept);
    if (pthread_create(&thread, NULL, serve, NULL) != 0)
        abort();
    pthread_detach(thread);
    pthread_sigmask(SIG_SETMASK, &kept, NULL);
}
