/* An all-to-all in which a pair of hosts trades one message, and not one for each pair of ranks. It has three phases:
 *
 *   1. Each rank sends each node leader of its host the blocks for the hosts that this leader serves.
 *   2. The hosts swap in pairs, as ranks do in build_pairwise(). A host's node leaders take the rounds in turn.
 *   3. Each node leader sends each rank of its host the blocks that came for it.
 *
 * The blocks of every message are written in order and read in order, so they may differ in size: see prefixed.h. */
#include "coll/plan/algorithms.h"

static int leaders_of(const struct group *group, const struct host *host)
{
    return (int)min_size(group->leaders, host->count);
}

/* In one round, a host is its own partner. */
static const struct host *partner_in(const struct group *group, int round)
{
    int own = (int)(group->own_host - group->hosts);
    return &group->hosts[(round - own + group->host_count) % group->host_count];
}

/* The ranks of all the hosts that a node leader of this host serves. */
static int count_served(const struct group *group, int leader)
{
    int ranks = 0;
    for (int round = leader; round < group->host_count; round += leaders_of(group, group->own_host))
        ranks += partner_in(group, round)->count;
    return ranks;
}

/* The slot after the last block marks the message's end. */
static buffer new_message(const struct group *group, int blocks)
{
    return plan_scratch(group->writer, (struct span){0, blocks + 1});
}

/* A message to this rank itself is not sent, but read where it is. */
static void send_message(const struct group *group, buffer message, int blocks, int rank, buffer *own)
{
    if (rank == group->me)
        *own = message;
    else
        plan_send(group->writer, (struct span){0, blocks}, message, rank);
}

static buffer recv_message(const struct group *group, int blocks, int rank, buffer own)
{
    if (rank == group->me)
        return own;
    buffer message = new_message(group, blocks);
    plan_receive(group->writer, (struct span){0, blocks}, message, rank);
    return message;
}

/* Copies the blocks of the ranks that `leader` serves: from INPUT into a message, or from a message into OUTPUT. */
static void copy_served(const struct group *group, int leader, buffer message, bool inward)
{
    for (int round = leader; round < group->host_count; round += leaders_of(group, group->own_host)) {
        const struct host *partner = partner_in(group, round);
        for (int local = 0; local < partner->count; local++) {
            struct span block = {partner->ranks[local], 1};
            buffer place = message++ - block.block;
            plan_copy(group->writer, block, inward ? place : OUTPUT, inward ? INPUT : place);
        }
    }
}

/* One round of phase 2. Takes the next blocks from each of `sources`, and returns the partner's message. Both messages
 * are ordered by receiving rank, and then by sending rank. */
static buffer swap_with_partner(const struct group *group, int round, buffer *sources)
{
    const struct host *partner = partner_in(group, round);
    int senders = group->own_host->count, blocks = senders * partner->count;
    int peer = partner->ranks[round % leaders_of(group, partner)];
    buffer message = new_message(group, blocks), own = 0;
    for (int block = 0; block < blocks; block++)
        plan_copy(group->writer, (struct span){0, 1}, message + block, sources[block % senders]++);
    send_message(group, message, blocks, peer, &own);
    return recv_message(group, blocks, peer, own);
}

/* A node leader's part. Given this rank's own message of phase 1, returns its own message of phase 3. */
static buffer relay(const struct group *group, int leader, buffer own)
{
    const struct host *host = group->own_host;
    int leaders = leaders_of(group, host), served = count_served(group, leader);
    buffer *from_rank = group->temp, *from_round = group->temp + host->count; /* the next block of each message */
    for (int local = 0; local < host->count; local++)
        from_rank[local] = recv_message(group, served, host->ranks[local], own);
    for (int round = leader; round < group->host_count; round += leaders)
        from_round[round] = swap_with_partner(group, round, from_rank);
    for (int local = 0; local < host->count; local++) {
        buffer message = new_message(group, served), next = message;
        for (int round = leader; round < group->host_count; round += leaders) {
            struct span run = {0, partner_in(group, round)->count};
            plan_copy(group->writer, run, next, from_round[round]);
            next += run.count;
            from_round[round] += run.count;
        }
        send_message(group, message, served, host->ranks[local], &own);
    }
    return own;
}

void build_aggregated(struct group *group)
{
    const struct host *host = group->own_host;
    int leaders = leaders_of(group, host);
    assert(leaders > 0 && leaders <= group->host_count);
    buffer own = 0;
    for (int leader = 0; leader < leaders; leader++) {
        buffer message = new_message(group, count_served(group, leader));
        copy_served(group, leader, message, true);
        send_message(group, message, count_served(group, leader), host->ranks[leader], &own);
    }
    for (int leader = 0; leader < leaders; leader++)
        if (host->ranks[leader] == group->me)
            own = relay(group, leader, own);
    for (int leader = 0; leader < leaders; leader++)
        copy_served(group, leader, recv_message(group, count_served(group, leader), host->ranks[leader], own), false);
}
