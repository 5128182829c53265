/* Each run draws its faults from a random subset of the kinds, which finds more than drawing from all would: see "Swarm
 * Testing", by Groce and others. */
#include "faults.h"

#include "base/list.h"
#include "chance.h"
#include "history.h"

#include <errno.h>
#include <math.h>

enum { MAX_FAULTS = 6 };
static const double longest_pause = 30, longest_cut = 40;
static const double longest_delay = 0.7;      /* of a packet. To TCP's timers, one of a few seconds is a cut. */
static const double harmless_cut_seconds = 1; /* TCP rides these out */
static const double recent_seconds = 45;      /* to suspect a rank, evict it, and have the program notice */

enum fault_kind {
    FAULT_PAUSE,
    FAULT_DELAY,
    FAULT_KILL,
    FAULT_CRASH, /* of a whole host, which resets no connection */
    FAULT_CUT_HOST,
    FAULT_CUT_PAIR,
    FAULT_PARTITION,
    FAULT_LIMIT,
    FAULT_KINDS,
};

static struct fault { /* NOLINT(clang-analyzer-optin.performance.Padding): its fields are grouped by kind */
    enum fault_kind kind;
    struct proc *victim;
    double seconds;    /* infinite for a cut that never heals; 0 for a limit that denies only one call */
    double start, end; /* both infinite until it strikes */

    /* The trigger is a count of one process's system calls in one phase, or else a time after the previous fault. */
    const struct proc *watched;
    enum phase phase;
    int calls_left;
    double wait;
    struct event timer;

    uint64_t from, to; /* the sets of hosts between which packets are lost or delayed */
    double delay;
    bool is_one_way, is_reported;

    enum resource resource;
    int grants_left; /* before the first denial */
} faults[MAX_FAULTS];

static struct fault *faults_limit = faults;

/* NOLINTNEXTLINE(bugprone-macro-parentheses): it declares the name */
#define each_fault(fault) for (struct fault *fault = faults; (fault) < faults_limit; (fault)++)

static const struct {
    const char *name;
    int error;
} resources[] = {{"memory", ENOMEM}, {"descriptors", EMFILE}, {"socket buffers", ENOBUFS}};

static bool is_cut(const struct fault *fault)
{
    return fault->kind >= FAULT_CRASH && fault->kind <= FAULT_PARTITION;
}

static bool has_struck(const struct fault *fault)
{
    return fault->start <= world_time;
}

static bool is_active(const struct fault *fault)
{
    return has_struck(fault) && world_time < fault->end;
}

static bool lies_between(const struct fault *fault, int from, int to)
{
    return (fault->from >> from & fault->to >> to & 1) ||
           (!fault->is_one_way && (fault->from >> to & fault->to >> from & 1));
}

/* ---- Striking ---- */

static const char *hosts_text(char text[ERROR_BYTES], uint64_t hosts)
{
    bool is_most = __builtin_popcountll(hosts) > MAX_SEEDED_HOSTS / 2;
    text_append(text, ERROR_BYTES, "%s", is_most ? " all but" : "");
    for (int host = 0; host < MAX_SEEDED_HOSTS; host++)
        if ((hosts >> host & 1) != is_most)
            text_append(text, ERROR_BYTES, " h%d", host);
    return text;
}

static void tell(const struct fault *fault)
{
    const char *span = isinf(fault->seconds) ? "for good"
                       : fault->seconds      ? TEXT("for %.3f s", fault->seconds)
                                             : "once";
    const char *path = TEXT("from%s to%s%s", hosts_text(EMPTY_TEXT, fault->from), hosts_text(EMPTY_TEXT, fault->to),
                            fault->is_one_way ? "" : " and back");
    switch (fault->kind) {
    case FAULT_PAUSE: history_add(fault->victim, "FAULT: paused %s", span); break;
    case FAULT_KILL: history_add(fault->victim, "FAULT: killed"); break;
    case FAULT_CRASH: history_add(NULL, "FAULT: h%d crashes", fault->victim->host); break;
    case FAULT_DELAY: history_add(NULL, "FAULT: packets %s take %.3f s %s", path, fault->delay, span); break;
    case FAULT_LIMIT: history_add(fault->victim, "FAULT: no %s %s", resources[fault->resource].name, span); break;
    default: history_add(NULL, "FAULT: cut %s %s%s", path, span, fault->is_reported ? ", with EHOSTUNREACH" : "");
    }
}

static void tell_of_end(struct event *timer)
{
    const struct fault *fault = container_of(timer, struct fault, timer);
    history_add(is_cut(fault) || fault->kind == FAULT_DELAY ? NULL : fault->victim, "FAULT of %.6f is over",
                fault->start);
}

static void strike(struct event *timer)
{
    struct fault *fault = container_of(timer, struct fault, timer), *next = fault + 1;
    fault->start = world_time;
    fault->end = world_time + fault->seconds;
    if (history_is_shown)
        tell(fault);
    if (fault->kind == FAULT_PAUSE)
        fault->victim->paused_until = fmax(fault->victim->paused_until, fault->end);
    for (struct proc *process = processes; process < processes + process_count; process++)
        if ((fault->kind == FAULT_KILL && process == fault->victim) ||
            (fault->kind == FAULT_CRASH && process->host == fault->victim->host))
            process_end(process);
    if (fault->seconds && !isinf(fault->seconds))
        event_set(timer, fault->end, tell_of_end);
    if (next < faults_limit && !next->watched)
        event_set(&next->timer, world_time + next->wait, strike);
}

void faults_count_call(const struct proc *process)
{
    each_fault(fault)
        if (fault->watched == process && fault->phase == process->phase && --fault->calls_left == 0)
            strike(&fault->timer);
}

/* ---- Planning ---- */

/* The low ranks lead, so they are hit more often. */
static struct proc *pick_process(void)
{
    return &processes[pick(0, one_in(2) ? (int)min_size(2, (size_t)process_count - 1) : process_count - 1)];
}

/* Half of all durations are long enough for the timers of TCP and of the protocol. */
static double pick_duration(double longest)
{
    return pick_scale(one_in(2) ? 1e-3 : longest / 10, longest);
}

/* The first fault mostly starts a recovery, and later ones aim at that. */
static enum phase pick_phase(bool is_first, unsigned phases)
{
    static const enum phase first[] = {PHASE_INIT, PHASE_WORK, PHASE_WORK, PHASE_WORK, PHASE_CREATE, PHASE_GROW},
                            later[] = {PHASE_WORK, PHASE_CREATE, PHASE_SHRINK, PHASE_SHRINK, PHASE_SHRINK, PHASE_AGREE};
    for (;;) {
        enum phase phase = (is_first ? first : later)[pick(0, COUNT_OF(first) - 1)];
        if (phases >> phase & 1)
            return phase;
    }
}

static void plan_trigger(struct fault *fault, unsigned phases)
{
    if (one_in(fault == faults ? 10 : 3)) {
        fault->wait = fault == faults ? pick_scale(1e-3, 1) : one_in(3) ? 1e-3 * pick(0, 20000) : pick_scale(1e-5, 20);
        return;
    }
    fault->watched = one_in(4) ? pick_process() : fault->victim;
    fault->phase = pick_phase(fault == faults, phases);
    fault->calls_left = (int)pick_scale(1, fault->phase == PHASE_INIT || one_in(4) ? 300 : 40);
}

static void plan_path(struct fault *fault, int host_count)
{
    uint64_t own = 1ULL << fault->victim->host, other = 1ULL << pick_process()->host;
    if (other == own)
        other = 1ULL << (fault->victim->host + 1) % host_count;
    fault->from = own;
    if (fault->kind == FAULT_PARTITION) {
        uint64_t side = one_in(2) ? chance_word() : (1ULL << host_count / 2) - 1;
        fault->from = (own | (side & UINT64_MAX >> (MAX_SEEDED_HOSTS - host_count))) & ~other;
    }
    fault->to = fault->kind == FAULT_CUT_PAIR ? other & ~own : ~fault->from;
    fault->is_one_way = fault->kind != FAULT_CRASH && one_in(3);
    fault->is_reported = one_in(4);
    if (one_in(2)) {
        uint64_t from = fault->from;
        fault->from = fault->to;
        fault->to = from;
    }
}

static void plan(struct fault *fault, enum fault_kind kind, int host_count, unsigned phases)
{
    *fault = (struct fault){kind, pick_process(), .start = INFINITY, .end = INFINITY};
    plan_trigger(fault, phases);
    if (is_cut(fault) || kind == FAULT_DELAY)
        plan_path(fault, host_count);
    if (is_cut(fault)) {
        fault->seconds = kind == FAULT_CRASH || one_in(3) ? INFINITY : pick_duration(longest_cut);
    } else if (kind == FAULT_PAUSE) {
        fault->seconds = pick_duration(longest_pause);
    } else if (kind == FAULT_DELAY) {
        fault->seconds = pick_duration(5);
        fault->delay = pick_duration(longest_delay);
    } else if (kind == FAULT_LIMIT) {
        fault->seconds = one_in(2) ? 0 : pick_duration(20);
        fault->resource = (enum resource)pick(0, COUNT_OF(resources) - 1);
        fault->grants_left = one_in(2) ? 0 : pick(1, 8);
    }
}

void faults_plan(int host_count, unsigned phases)
{
    enum fault_kind kinds[FAULT_KINDS];
    int kind_count = 0, last_kind = one_in(8) ? FAULT_DELAY : FAULT_KINDS - 1;
    while (!kind_count)
        for (int kind = 0; kind <= last_kind; kind++)
            if (one_in(kind == FAULT_KILL || kind == FAULT_PAUSE ? 2 : 4))
                kinds[kind_count++] = (enum fault_kind)kind;
    for (int count = one_in(32) ? 0 : pick(1, MAX_FAULTS); count > 0; count--) {
        enum fault_kind kind = kinds[pick(0, kind_count - 1)];
        if (faults_limit == faults && kind <= FAULT_DELAY) /* which would start no recovery */
            kind = kinds[pick(kind_count / 2, kind_count - 1)];
        plan(faults_limit++, kind, host_count, phases);
    }
    if (faults_limit > faults && !faults->watched)
        event_set(&faults->timer, faults->wait, strike);
}

/* ---- Effects ---- */

bool faults_deny(enum resource resource)
{
    struct proc *process = this_thread->process;
    each_fault(fault) {
        if (fault->kind != FAULT_LIMIT || fault->victim != process || fault->resource != resource)
            continue;
        bool applies = fault->seconds ? is_active(fault) : has_struck(fault) && fault->grants_left >= 0;
        if (!applies || fault->grants_left-- > 0)
            continue;
        if (fault->grants_left == -1)
            history_add(process, "FAULT: a call is denied %s", resources[resource].name);
        fault->end = fmax(fault->end, world_time);
        process->has_hit_limit = true;
        errno = resources[resource].error;
        return true;
    }
    return false;
}

enum route_state faults_route(int from, int to)
{
    each_fault(fault)
        if (is_cut(fault) && is_active(fault) && lies_between(fault, from, to))
            return fault->is_reported ? ROUTE_UNREACHABLE : ROUTE_SILENT;
    return ROUTE_OPEN;
}

double faults_delay(int from, int to)
{
    each_fault(fault)
        if (fault->kind == FAULT_DELAY && is_active(fault) && lies_between(fault, from, to))
            return fault->delay;
    return 0;
}

/* ---- What the checks may excuse ---- */

double faults_slack(void)
{
    double slack = 0;
    each_fault(fault) {
        if (fault->kind == FAULT_PAUSE || fault->kind == FAULT_DELAY)
            slack += fault->seconds + fault->delay;
        else if (is_cut(fault))
            slack += 3 * fmin(fault->seconds, harmless_cut_seconds); /* TCP backs off */
    }
    return slack;
}

double faults_end(void)
{
    double end = 0;
    each_fault(fault)
        if (has_struck(fault))
            end = fmax(end, isinf(fault->end) ? fault->start : fault->end);
    return end;
}

static double seconds_cut(const struct fault *fault)
{
    return is_cut(fault) && has_struck(fault) ? fmin(world_time, fault->end) - fault->start : 0;
}

bool faults_have_harmed(void)
{
    double seconds = 0;
    each_fault(fault) {
        if ((has_struck(fault) && (fault->kind == FAULT_KILL || fault->kind == FAULT_CRASH)) ||
            fault->victim->has_hit_limit)
            return true;
        seconds += seconds_cut(fault);
    }
    return seconds >= harmless_cut_seconds;
}

bool faults_have_parted(int host, int other)
{
    double seconds = 0, since = world_time - recent_seconds - faults_slack();
    each_fault(fault)
        if (fault->end > since && (lies_between(fault, host, other) || lies_between(fault, other, host)))
            seconds += seconds_cut(fault);
    return seconds >= harmless_cut_seconds;
}

uint64_t faults_side_of(int host)
{
    const struct fault *only = NULL;
    each_fault(fault) {
        if (!is_cut(fault) || !has_struck(fault))
            continue;
        if (only)
            return 0;
        only = fault;
    }
    if (!only || only->from != ~only->to)
        return 0;
    return only->from >> host & 1 ? only->from : only->to;
}
