/* Counts the rounds and the partners of each rank, when the protocols of recovery run on thousands of ranks. A round
 * delivers every message of the round before.
 *
 * protocols_test [SEED] */
#include "comm/consensus.h"
#include "comm/eviction.h"

#undef fail /* cmocka has its own */

#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

enum { RANKS = 16384, LEVELS = 7, MOST_PARTNERS = 512 };

/* Every rank of an eviction keeps a row for every other, so one process holds fewer. */
enum { EVICTION_RANKS = 1024, RANKS_PER_HOST = 8 };

static uint64_t seed = 1;
static bool is_gone[RANKS];

static struct {
    struct message {
        struct message *next;
        int from, to;
        size_t bytes;
        _Alignas(16) char data[];
    } * first, **end;
    struct partners {
        int count, ranks[MOST_PARTNERS];
    } partners[RANKS];
    int most_partners;
} network;

static int draw(int limit)
{
    return (int)((seed = hash_mix(seed, 1)) % (uint64_t)limit);
}

static void reset(void)
{
    memset(is_gone, 0, sizeof is_gone);
    for (int rank = 0; rank < RANKS; rank++)
        network.partners[rank].count = 0;
    network.most_partners = 0;
    network.end = &network.first;
}

static void note_partner(int rank, int other)
{
    struct partners *partners = &network.partners[rank];
    for (int i = 0; i < partners->count; i++)
        if (partners->ranks[i] == other)
            return;
    assert_true(partners->count < MOST_PARTNERS);
    partners->ranks[partners->count++] = other;
    network.most_partners = partners->count > network.most_partners ? partners->count : network.most_partners;
}

static void post(int from, int to, const void *data, size_t bytes)
{
    struct message *message = malloc(sizeof *message + bytes);
    *message = (struct message){NULL, from, to, bytes};
    memcpy(message->data, data, bytes);
    *network.end = message;
    network.end = &message->next;
}

static void play_round(void (*deliver)(const struct message *message))
{
    struct message *message = network.first;
    network.first = NULL;
    network.end = &network.first;
    for (struct message *next; message; message = next) {
        next = message->next;
        deliver(message);
        free(message);
    }
}

/* ---- Consensus ---- */

static struct consensus members[RANKS];

static void send_consensus(struct consensus *member, int to, const struct consensus_message *message,
                           const void *entries, size_t bytes)
{
    (void)entries, (void)bytes;
    note_partner(member->place, to);
    post(member->place, to, message, sizeof *message);
}

/* The owner of a member that has decided repeats the commit to any that still asks. */
static void deliver_consensus(const struct message *message)
{
    const struct consensus_message *content = (const void *)message->data;
    if (is_gone[message->to] || is_gone[message->from])
        return;
    if (members[message->to].phase != CONSENSUS_DECIDED)
        consensus_receive(&members[message->to], message->from, content, "", 0);
    else if (content->kind != CONSENSUS_COMMIT)
        post(message->to, message->from, &(struct consensus_message){CONSENSUS_COMMIT}, sizeof *content);
}

/* The flags show whether rank 0 has contributed. */
static void enter_view(void)
{
    for (int place = 0; place < RANKS; place++)
        if (!is_gone[place] && members[place].phase != CONSENSUS_DECIDED)
            consensus_enter_view(&members[place], is_gone, (uint64_t[CONSENSUS_FLAG_WORDS]){place != 0});
}

/* Rank 0, a long run of ranks and a tenth of the rest die, one round later in each trial. */
static void a_consensus_is_uniform_and_logarithmic(void **state)
{
    (void)state;
    static char no_entries[1];
    int trials_with[2] = {0}; /* by the value decided */
    for (int moment = 0; moment <= 4 * LEVELS; moment += 1 + draw(3)) {
        reset();
        for (int place = 0; place < RANKS; place++)
            members[place] = (struct consensus){place, RANKS, "", 0, no_entries, send_consensus, true, true};
        enter_view();
        for (int round = 0; round < moment; round++)
            play_round(deliver_consensus);
        for (int place = 0, run = draw(RANKS / 2); place < RANKS; place++)
            is_gone[place] = place < RANKS - 1 && (place == 0 || (place >= run && place < 2 * run) || !draw(10));
        enter_view();
        int rounds = 0;
        for (; network.first; rounds++)
            play_round(deliver_consensus);

        uint64_t value = members[RANKS - 1].flags[0];
        for (int place = 0; place < RANKS; place++) {
            assert_true(is_gone[place] || members[place].phase == CONSENSUS_DECIDED);
            assert_true(members[place].phase != CONSENSUS_DECIDED || members[place].flags[0] == value);
        }
        assert_in_range(rounds, 0, 4 * LEVELS + 1);
        assert_in_range(network.most_partners, 1, 2 * (3 * LEVELS + 1)); /* in two views */
        trials_with[value]++;
    }
    assert_true(trials_with[0] && trials_with[1]);
}

/* ---- Eviction ---- */

static const double round_seconds = 0.01, connect_seconds = 5;

static struct voter {
    struct eviction *eviction;
    bool is_cut_off;
    double due;
    float first_tried[EVICTION_RANKS]; /* when it first sent to a rank across the cut, or 0 */
} voters[EVICTION_RANKS];

static double now;

static int rank_of(const void *voter)
{
    return (int)((const struct voter *)voter - voters);
}

static int host_of(void *voter, int rank)
{
    (void)voter;
    return rank / RANKS_PER_HOST;
}

static bool suspects(void *context, int rank)
{
    const struct voter *voter = context;
    return voter->first_tried[rank] > 0 && now >= voter->first_tried[rank] + connect_seconds;
}

static void send_eviction(void *context, int to, const void *data, size_t bytes)
{
    struct voter *voter = context;
    note_partner(rank_of(voter), to);
    if (voter->is_cut_off == voters[to].is_cut_off && bytes)
        post(rank_of(voter), to, data, bytes);
    else if (voter->is_cut_off != voters[to].is_cut_off && voter->first_tried[to] == 0)
        voter->first_tried[to] = (float)now;
}

static void convict(void *voter, int rank, enum eviction_verdict verdict, int witness)
{
    (void)witness;
    assert_int_equal(verdict, VERDICT_EVICTED);
    assert_true(voters[rank].is_cut_off && !((struct voter *)voter)->is_cut_off);
    is_gone[rank] = true;
}

static void deliver_eviction(const struct message *message)
{
    eviction_receive(voters[message->to].eviction, message->from, message->data, message->bytes, now);
    voters[message->to].due = now;
}

/* One rank notices the cut. Only the side with the quorum runs. */
static void evict(int first_cut_off, int count)
{
    int noticer = (first_cut_off + count + draw(EVICTION_RANKS - count)) % EVICTION_RANKS, left = count;
    reset();
    now = 1;
    for (int rank = 0; rank < EVICTION_RANKS; rank++) {
        struct eviction_owner owner = {rank,    EVICTION_RANKS, true,          is_gone, &voters[rank],
                                       host_of, suspects,       send_eviction, convict};
        voters[rank] = (struct voter){eviction_create(&owner), rank >= first_cut_off && rank < first_cut_off + count,
                                      .due = rank == noticer ? now + connect_seconds : INFINITY};
    }
    send_eviction(&voters[noticer], first_cut_off, NULL, 0);
    while (left && now < 60) {
        now += round_seconds;
        play_round(deliver_eviction);
        left = count;
        for (int rank = 0; rank < EVICTION_RANKS; rank++) {
            if (voters[rank].due <= now)
                voters[rank].due = eviction_tick(voters[rank].eviction, now);
            left -= is_gone[rank];
        }
    }
    print_message("%d of %d ranks evicted %.1f s after the first suspicion, with up to %d partners\n", count - left,
                  EVICTION_RANKS, now - 1 - connect_seconds, network.most_partners);
    assert_int_equal(left, 0);
    assert_in_range(network.most_partners, 1, EVICTION_RANKS / 8);
    while (network.first)
        play_round(deliver_eviction);
    for (int rank = 0; rank < EVICTION_RANKS; rank++)
        eviction_destroy(voters[rank].eviction);
}

static void a_quorum_evicts_a_host_or_almost_half_and_no_rank_asks_many(void **state)
{
    (void)state;
    evict(RANKS_PER_HOST * draw(EVICTION_RANKS / RANKS_PER_HOST), RANKS_PER_HOST);
    evict(0, EVICTION_RANKS / 2 - RANKS_PER_HOST);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_consensus_is_uniform_and_logarithmic),
        cmocka_unit_test(a_quorum_evicts_a_host_or_almost_half_and_no_rank_asks_many),
    };
    if (argc > 1)
        seed = strtoull(argv[1], NULL, 0);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
