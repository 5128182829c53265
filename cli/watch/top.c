/* `tutti top`: controls the terminal, and draws a frame at each interval. */
#include "watch.h"

#include <jansson.h>
#include <limits.h>
#include <locale.h>
#include <math.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <termios.h>
#include <unistd.h>

static const char usage[] = "Usage: tutti top [--interval SECONDS] [--frames N] [PID]\n"
                            "       tutti top --prometheus [PID]\n\n"
                            "Shows the calls and bytes a second of this user's jobs on this host, or of the one\n"
                            "with process PID, and the rank that the others wait for most. q ends it.\n\n"
                            "Options:\n"
                            "  --interval SECONDS  between frames (default: 1)\n"
                            "  --frames N          print that many, whole and one after the other\n"
                            "  --prometheus        print the counters once, in Prometheus' text format\n";

static const char enter_screen[] = "\033[?1049h\033[?25l", leave_screen[] = "\033[?25h\033[?1049l";
static struct termios saved_mode;
static bool has_keyboard;

/* ---- The terminal ---- */

static void restore_terminal(void)
{
    if (has_keyboard)
        tcsetattr(STDIN_FILENO, TCSAFLUSH, &saved_mode);
    if (write(STDOUT_FILENO, leave_screen, sizeof leave_screen - 1) < 0)
        _exit(CLI_FAILURE);
}

static void set_up_terminal(void)
{
    struct termios mode = saved_mode;
    mode.c_lflag &= ~(tcflag_t)(ICANON | ECHO);
    if (has_keyboard)
        tcsetattr(STDIN_FILENO, TCSANOW, &mode);
    if (write(STDOUT_FILENO, enter_screen, sizeof enter_screen - 1) < 0)
        _exit(CLI_FAILURE);
}

/* Restores the terminal and takes the default action. raise() returns only for SIGTSTP, once the process is
 * continued. */
static void on_signal(int number)
{
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, number);
    restore_terminal();
    signal(number, SIG_DFL);
    sigprocmask(SIG_UNBLOCK, &set, NULL);
    raise(number);
    signal(number, on_signal);
    set_up_terminal();
}

static void open_screen(void)
{
    static const int signals[] = {SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP};
    has_keyboard = tcgetattr(STDIN_FILENO, &saved_mode) == 0;
    for (size_t i = 0; i < CLI_COUNT(signals); i++)
        signal(signals[i], on_signal);
    atexit(restore_terminal);
    set_up_terminal();
}

static struct winsize screen_size(void)
{
    struct winsize size;
    return ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 1 ? size : (struct winsize){24, 80, 0, 0};
}

/* A line after a blank one is the heading of a table or a job, and is bold. The verdict is wrapped, and other long
 * lines are truncated. */
static void draw(const char *text)
{
    struct winsize size = screen_size();
    bool is_heading = true, is_verdict = false;
    fputs("\033[H", stdout);
    for (int row = 0; *text && row < size.ws_row; row++) {
        int columns = size.ws_col - 1;
        size_t bytes = watch_text_fit(text, &columns), whole = strcspn(text, "\n");
        const char *space = is_verdict && bytes < whole ? memrchr(text, ' ', bytes) : NULL;
        printf("%s%s%.*s\033[m\033[K", row ? "\r\n" : "", is_heading ? "\033[1m" : "",
               (int)(space ? (size_t)(space - text) : bytes), text);
        is_verdict = space || (is_heading && memchr(text, ':', whole));
        is_heading = whole == 0;
        text = space ? space + 1 : text + whole + (text[whole] != '\0');
    }
    fputs("\033[J", stdout);
}

/* Returns false if the user has quit. It reads a key even past the deadline, which a slow frame always is. */
static bool pause_until(double deadline)
{
    do {
        char key = 0;
        struct pollfd keyboard = {has_keyboard ? STDIN_FILENO : -1, POLLIN, 0};
        if (poll(&keyboard, 1, (int)fmax(0, ceil((deadline - cli_now()) * 1e3))) > 0 &&
            (read(STDIN_FILENO, &key, 1) != 1 || key == 'q' || key == 'Q'))
            return false;
    } while (cli_now() < deadline);
    return true;
}

/* ---- Frames ---- */

/* Returns the frame's text, and keeps the counters' values in frame->before for the next frame. */
static char *render_frame(struct frame *frame, int pid, int *jobs)
{
    char *text;
    size_t length;
    frame->after = json_object();
    if (!(frame->stream = open_memstream(&text, &length)))
        cli_fail("out of memory");
    if (!(*jobs = watch_jobs(pid, TUTTI_WITH_COUNTERS, frame_add_job, frame)))
        fputs(pid ? "The job has ended.\n" : "This user has no job on this host.\n", frame->stream);
    if (fclose(frame->stream) != 0)
        cli_fail("out of memory");
    json_decref(frame->before);
    frame->before = frame->after;
    return text;
}

static void show_frames(int pid, double interval, long long frames)
{
    bool is_live = !frames && isatty(STDOUT_FILENO);
    struct frame frame = {.before = json_object(), .seconds = 1};
    double last = cli_now();
    int jobs;
    free(render_frame(&frame, pid, &jobs));
    if (pid && !jobs)
        cli_fail("process %d is not a rank of any of this user's jobs", pid);
    if (is_live)
        open_screen();
    for (long long shown = 0; (!frames || shown < frames) && (jobs || !pid); shown++) {
        if (!pause_until(last + (is_live && !shown ? fmin(interval, 0.3) : interval)))
            break;
        frame.seconds = cli_now() - last;
        last += frame.seconds;
        frame.lines_a_job = is_live ? screen_size().ws_row / (jobs ? jobs : 1) : INT_MAX;
        char *text = render_frame(&frame, pid, &jobs);
        if (is_live)
            draw(text);
        else
            printf("%s%s", shown ? "\n" : "", text);
        free(text);
        if (fflush(stdout) != 0)
            break;
    }
    json_decref(frame.before);
}

static double parse_interval(const char *text)
{
    char *end;
    double seconds = strtod(text, &end);
    if (!cli_is_word(end, "") || !(seconds >= 0.1 && seconds <= 3600))
        cli_usage_error("--interval must be a number of seconds from 0.1 to 3600, not '%s'", text);
    return seconds;
}

int top_main(int argc, char **argv)
{
    static const struct option options[] = {{"interval", 1, NULL, 'i'},
                                            {"frames", 1, NULL, 'f'},
                                            {"prometheus", 0, NULL, 'p'},
                                            {"help", 0, NULL, 'h'},
                                            {0}};
    double interval = 1;
    long long frames = 0;
    bool for_prometheus = false;
    int pid = 0;
    for (int option; (option = watch_next_option(argc, argv, options, usage, &pid)) != -1;) {
        interval = option == 'i' ? parse_interval(optarg) : interval;
        frames = option == 'f' ? cli_parse_integer("--frames", optarg, 1, INT_MAX) : frames;
        for_prometheus |= option == 'p';
    }
    setlocale(LC_CTYPE, "C.UTF-8");
    if (!for_prometheus)
        show_frames(pid, interval, frames);
    else if (!prometheus_print(pid) && pid)
        cli_fail("process %d is not a rank of any of this user's jobs", pid);
    cli_flush();
    return 0;
}
