/* --plot: time against size on logarithmic axes, as SVG. It has its own background, to suit light and dark pages. */
#include "cli.h"
#include "perf.h"

#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { WIDTH = 720, HEIGHT = 440, LEFT = 72, RIGHT = 690, TOP = 64, BOTTOM = 384, MAX_SIZE_LABELS = 10 };

/* From one whole power to another: of 2 for bytes, and of 10 for microseconds. */
struct axis {
    int first, last;
};

static struct {
    const char *path;
    char *host;
    int ranks;
    struct perf_row *rows;
    size_t count;
    struct axis sizes, times;
} plot;

static FILE *open_plot(const char *mode)
{
    FILE *file = fopen(plot.path, mode);
    if (!file)
        cli_fail("cannot create '%s' for --plot: %s", plot.path, strerror(errno));
    return file;
}

void perf_plot_start(const char *path, const char *host, int ranks)
{
    plot.path = path;
    plot.host = cli_format("%s", host);
    plot.ranks = ranks;
    fclose(open_plot("ae")); /* an earlier picture stays until there is a new one */
}

void perf_plot_add(const struct perf_row *row)
{
    if (!row->bytes) /* a logarithmic axis has no place for it */
        return;
    size_t at = plot.count;
    while (at && plot.rows[at - 1].bytes >= row->bytes)
        at--;
    if (at == plot.count) {
        plot.rows = cli_realloc(plot.rows, ++plot.count, sizeof *row);
        plot.rows[at] = *row;
    }
    for (int side = 0; side < 2; side++)
        if (row->outcomes[side].microseconds < plot.rows[at].outcomes[side].microseconds)
            plot.rows[at].outcomes[side] = row->outcomes[side];
}

static double time_power(const struct perf_row *row, int side)
{
    return log10(fmax(row->outcomes[side].microseconds, 1e-3)); /* a coarse clock may give 0 */
}

static struct axis axis_around(double least, double most)
{
    return (struct axis){(int)floor(least), (int)fmax(ceil(most), floor(least) + 1)};
}

static void fit_axes(void)
{
    double least = INFINITY, most = -INFINITY;
    for (const struct perf_row *row = plot.rows; row < plot.rows + plot.count; row++) {
        least = fmin(least, fmin(time_power(row, 0), time_power(row, 1)));
        most = fmax(most, fmax(time_power(row, 0), time_power(row, 1)));
    }
    plot.times = axis_around(least, most);
    plot.sizes = axis_around(log2((double)plot.rows[0].bytes), log2((double)plot.rows[plot.count - 1].bytes));
}

static double x_of(double power)
{
    return LEFT + (RIGHT - LEFT) * (power - plot.sizes.first) / (plot.sizes.last - plot.sizes.first);
}

static double y_of(double power)
{
    return BOTTOM - (BOTTOM - TOP) * (power - plot.times.first) / (plot.times.last - plot.times.first);
}

/* Frees `text`. A host's name may have any bytes, and XML forbids many, so only ASCII is written. */
static void draw_text(FILE *file, double x, double y, const char *anchor, char *text)
{
    fprintf(file, "<text x='%.1f' y='%.1f' text-anchor='%s'>", x, y, anchor);
    for (const unsigned char *at = (unsigned char *)text; *at; at++)
        fprintf(file, strchr("<>&", *at) ? "&#%d;" : "%c", *at < ' ' || *at > '~' ? '?' : *at);
    fputs("</text>\n", file);
    free(text);
}

static void draw_axes(FILE *file)
{
    static const char *const sizes[] = {"B", "KiB", "MiB", "GiB", "TiB", "PiB"}, *const times[] = {"ns", "us", "ms",
                                                                                                   "s"};
    int step = (plot.sizes.last - plot.sizes.first) / MAX_SIZE_LABELS + 1;
    for (int power = plot.sizes.first; power <= plot.sizes.last; power += step) {
        fprintf(file, "<path d='M%.1f %dV%d' stroke='#ddd'/>\n", x_of(power), TOP, BOTTOM);
        draw_text(file, x_of(power), BOTTOM + 20, "middle", cli_format("%d %s", 1 << power % 10, sizes[power / 10]));
    }
    for (int power = plot.times.first; power <= plot.times.last; power++) {
        int unit = power < 0 ? 0 : power < 3 ? 1 : power < 6 ? 2 : 3;
        fprintf(file, "<path d='M%d %.1fH%d' stroke='#ddd'/>\n", LEFT, y_of(power), RIGHT);
        draw_text(file, LEFT - 8, y_of(power) + 4, "end",
                  cli_format("%g %s", pow(10, power + 3 - 3 * unit), times[unit]));
    }
    draw_text(file, (LEFT + RIGHT) / 2.0, HEIGHT - 12, "middle", cli_format("size of the larger buffer on a rank"));
    draw_text(file, LEFT - 8, TOP - 16, "end", cli_format("time"));
}

static void draw_series(FILE *file, int side)
{
    const char *color = side ? "#d55e00" : "#0072b2";
    int key = RIGHT - 250 + 140 * side;
    fprintf(file, "<g stroke='%s' stroke-width='2' stroke-dasharray='%s' fill='none'>\n", color, side ? "6 4" : "none");
    fprintf(file, "<path d='M%d %dh28'/>\n<polyline points='", key, TOP - 20);
    for (const struct perf_row *row = plot.rows; row < plot.rows + plot.count; row++)
        fprintf(file, "%.1f,%.1f ", x_of(log2((double)row->bytes)), y_of(time_power(row, side)));
    fputs("'/>\n</g>\n", file);
    for (const struct perf_row *row = plot.rows; row < plot.rows + plot.count; row++)
        fprintf(file, "<circle cx='%.1f' cy='%.1f' r='3' fill='%s'><title>%zu B: %.2f us</title></circle>\n",
                x_of(log2((double)row->bytes)), y_of(time_power(row, side)), color, row->bytes,
                row->outcomes[side].microseconds);
    draw_text(file, key + 34, TOP - 16, "start", cli_format(side ? "in place" : "out of place"));
}

void perf_plot_finish(const struct perf_operation *operation)
{
    if (!plot.count)
        cli_fail("--plot has nothing to draw, since every row has size 0; raise -e");
    fit_axes();
    FILE *file = open_plot("we");
    fprintf(file,
            "<svg xmlns='http://www.w3.org/2000/svg' width='%d' height='%d' viewBox='0 0 %d %d' "
            "font-family='sans-serif' font-size='13' fill='#222'>\n<rect width='100%%' height='100%%' fill='#fff'/>\n",
            WIDTH, HEIGHT, WIDTH, HEIGHT);
    bool reduces = operation->traits & REDUCES;
    draw_text(file, WIDTH / 2.0, 22, "middle",
              cli_format("Tutti %s on %s: %s of %s%s%s, %d rank%s", tutti_version(), plot.host, operation->name,
                         plot.rows->type, reduces ? ", " : "", reduces ? plot.rows->operator_ : "", plot.ranks,
                         plot.ranks == 1 ? "" : "s"));
    draw_axes(file);
    draw_series(file, 0);
    draw_series(file, 1);
    fputs("</svg>\n", file);
    if (fflush(file) || ferror(file) || fclose(file))
        cli_fail("cannot write '%s' for --plot: %s", plot.path, strerror(errno));
    free(plot.rows);
    free(plot.host);
}
