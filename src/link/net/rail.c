/* Choosing a rail for each frame, from estimates of the rails' rates. */
#include "link/peer.h"

#include <math.h>

enum { MIN_SHARE = 16 << 10 };

static const double share_seconds = 0.5e-3; /* a frame is cut to what its rail carries in this time */
static const double sample_seconds = 100e-6, check_seconds = 0.1;
static const double rate_memory = 0.05; /* the rate is averaged over this many seconds of being busy */
static const double first_rate = 1e9, first_weight = 1e-4, lowest_rate = 1e6;
static const double latency_margin = 0.75; /* keeps noise from sending the two ends' small frames on different rails */

static double rate_of(const struct rail *rail)
{
    return fmax(lowest_rate, rail->busy_bytes / rail->busy_seconds);
}

/* The guess has little weight, so the next samples replace it. */
static void guess_rate(struct rail *rail, double rate)
{
    rail->busy_bytes = rate * first_weight;
    rail->busy_seconds = first_weight;
}

/* If the backlog has run out since the last sample, the bytes drained give only a lower bound of the rate. */
void rail_sample_rate(struct rail *rail, double now)
{
    size_t backlog = min_size(rail->transport->backlog(rail), rail->sent - rail->drained);
    double seconds = now - rail->sampled_at, bytes = (double)(rail->sent - backlog - rail->drained);
    if (rail->was_busy && (backlog >= BUSY_BYTES || bytes > seconds * rate_of(rail))) {
        double weight = rate_memory / (rate_memory + seconds);
        rail->busy_bytes = weight * rail->busy_bytes + bytes;
        rail->busy_seconds = weight * rail->busy_seconds + seconds;
    }
    rail->was_busy = backlog >= BUSY_BYTES;
    rail->drained = rail->sent - backlog;
    rail->sampled_at = now;
}

/* A new TCP connection is in slow start, and its frames block all later ones. So it begins with a small share. */
void rail_reset_rate(struct rail *rail)
{
    double rate = rail->line_rate ? rail->line_rate : first_rate;
    list_for_each(struct rail, other, &rail->peer->channel.rails, in_channel)
        if (other->state == RAIL_UP && other->transport == rail->transport)
            rate = fmin(rate, rate_of(other) / 2);
    guess_rate(rail, rate);
}

/* A fabric would copy a short remainder, so none is left. */
static size_t share_of(const struct rail *rail, size_t bytes)
{
    size_t share = max_size(MIN_SHARE, (size_t)(rate_of(rail) * share_seconds) / 4096 * 4096);
    return bytes <= share + (rail->transport->is_fabric ? SHORT_PAYLOAD_BYTES : 0) ? bytes : share;
}

static double seconds_to_deliver(const struct rail *rail, size_t bytes, double now)
{
    double rate = rate_of(rail),
           free_at = rail->sampled_at + (double)(rail->sent + rail->queued - rail->drained) / rate;
    return fmax(0, free_at - now) + (double)bytes / rate + rail->latency;
}

static struct rail *choose_among(struct peer *peer, bool fabrics, int distance, size_t *bytes)
{
    struct rail *best = NULL;
    bool is_large = *bytes >= MIN_SHARE;
    double now = clock_now(), to_beat = INFINITY;
    list_for_each(struct rail, rail, &peer->channel.rails, in_channel) {
        if (rail->state != RAIL_UP || rail->transport->is_fabric != fabrics || rail->distance != distance)
            continue;
        if (is_large && now > rail->sampled_at + sample_seconds)
            rail_sample_rate(rail, now);
        double seconds = seconds_to_deliver(rail, share_of(rail, *bytes), now);
        if (!best || seconds < to_beat) {
            best = rail;
            to_beat = is_large ? seconds : latency_margin * seconds;
        }
    }
    if (best) {
        best->was_busy |= is_large;
        *bytes = share_of(best, *bytes);
    }
    return best;
}

/* Negative if `rail` is to be used rather than `other`, and 0 if they share the frames. */
static int compare_rails(const struct rail *rail, const struct rail *other)
{
    int by_transport = other->transport->is_fabric - rail->transport->is_fabric;
    return by_transport ? by_transport : rail->distance - other->distance;
}

struct rail *rails_choose(struct peer *peer, size_t *bytes)
{
    struct rail *first = NULL;
    int alike = 0;
    list_for_each(struct rail, rail, &peer->channel.rails, in_channel) {
        if (rail->state == RAIL_UP && (!first || compare_rails(rail, first) < 0))
            first = rail, alike = 0;
        alike += rail->state == RAIL_UP && compare_rails(rail, first) == 0;
    }
    return alike > 1 ? choose_among(peer, first->transport->is_fabric, first->distance, bytes) : first;
}

struct rail *rails_choose_socket(struct peer *peer, size_t bytes)
{
    struct rail *rail = rails_choose(peer, &(size_t){bytes});
    struct rail *socket = rail && rail->transport->is_fabric ? choose_among(peer, false, 0, &(size_t){bytes}) : rail;
    return socket || bytes > MAX_FRAME_PAYLOAD ? socket : rail;
}

/* A rail that seems slow gets no frames, and so would never be measured again. Double its rate instead. */
void rails_raise_idle_rates(struct peer *peer)
{
    struct channel *channel = &peer->channel;
    double best_rate = 0;
    list_for_each(struct rail, rail, &channel->rails, in_channel)
        if (rail->drained - rail->drained_seen >= BULK_BYTES)
            best_rate = fmax(best_rate, rate_of(rail));
    list_for_each(struct rail, rail, &channel->rails, in_channel)
        if (rail->sent - rail->drained_seen < BUSY_BYTES && rate_of(rail) < best_rate)
            guess_rate(rail, fmin(best_rate, 2 * rate_of(rail)));
}

void rail_add(struct peer *peer, struct rail *rail, const struct transport *transport)
{
    rail->transport = transport;
    rail->peer = peer;
    list_init(&rail->queue);
    list_init(&rail->sending);
    list_append(&peer->channel.rails, &rail->in_channel);
}

void rails_watch(struct peer *peer)
{
    if (!list_is_empty(&peer->channel.in_watched) || peer->arena)
        return;
    list_append(&peer->engine->links->watched_peers, &peer->channel.in_watched);
    if (peer->engine->links->check_timer.due == 0)
        timer_set(peer->engine, &peer->engine->links->check_timer, check_seconds, peer->engine->links->check);
}

void rails_cancel(struct peer *peer, const struct rail *spared)
{
    list_for_each(struct rail, rail, &peer->channel.rails, in_channel)
        if (rail->transport->cancel)
            rail->transport->cancel(rail, rail == spared);
}
