/* One round of messages. Wildcards make more than one outcome right, so each rank notes what its receives got, and
 * then holds that history against the matching rules. */
#include "properties.h"

static const int tags[] = {0, 1, 2, TUTTI_PRIVATE_TAGS - 1};

struct message {
    int source, destination, tag;
    size_t bytes;
    uint64_t seed;
    struct buffer buffer; /* at the sender */
    tutti_request *request;
    bool taken;
};

struct receive {
    int source, tag;
    struct buffer buffer;
    tutti_envelope envelope;
    tutti_request *request;
    tutti_status status;
    bool cancelled_early;
};

/* One rank's state. */
struct exchange {
    struct team team;
    int round;
    uint64_t random;
    tutti_type type;
    size_t max_bytes;
    struct message *messages; /* everybody's, in the order of sending */
    struct receive *receives; /* in the order of posting */
    int message_count, receive_count, awaited;
};

static void describe(const struct exchange *exchange)
{
    set_context("--seed=%llu round %d, rank %d of %d: %d messages of %s", (unsigned long long)options.seed,
                exchange->round, exchange->team.rank, exchange->team.size, exchange->message_count,
                tutti_type_name(exchange->type));
}

static size_t draw_bytes(const struct exchange *exchange, uint64_t *random)
{
    size_t element = tutti_type_size(exchange->type);
    return element * draw_count(random, element, 1, exchange->max_bytes);
}

static struct pattern pattern_of(const struct message *message)
{
    return pattern_random(message->seed, draw_period(&(uint64_t){message->seed}));
}

/* Most rounds have a few messages a rank. Some flood one rank, past any credit. */
static void plan(struct exchange *exchange, uint64_t random)
{
    int size = exchange->team.size, flooded = draw(&random, 8) ? -1 : (int)draw(&random, size);
    exchange->type = draw(&random, TUTTI_TYPE_COUNT);
    exchange->max_bytes = flooded >= 0 && options.max_bytes > 32 * KIB ? 32 * KIB : options.max_bytes;
    exchange->message_count = 1 + (int)draw(&random, flooded >= 0 ? 600 : 4 * size);
    exchange->messages = allocate(exchange->message_count, sizeof(struct message));
    for (int i = 0; i < exchange->message_count; i++) {
        struct message *message = &exchange->messages[i];
        message->source = (int)draw(&random, size);
        message->destination = flooded >= 0 ? flooded : (int)draw(&random, size);
        message->tag = tags[draw(&random, LENGTH(tags))];
        message->bytes = draw_bytes(exchange, &random);
        message->seed = random;
        exchange->awaited += message->destination == exchange->team.rank;
    }
    exchange->receives = allocate(2 * exchange->awaited + 2, sizeof(struct receive));
    exchange->random = hash(random, exchange->team.rank);
}

static void draw_filter(struct exchange *exchange, int *source, int *tag)
{
    *source = draw(&exchange->random, 2) ? TUTTI_ANY_SOURCE : (int)draw(&exchange->random, exchange->team.size);
    *tag = draw(&exchange->random, 2) ? TUTTI_ANY_TAG : tags[draw(&exchange->random, LENGTH(tags))];
}

static void note_status(struct exchange *exchange, struct receive *receive, tutti_status status)
{
    receive->status = status;
    if (status == TUTTI_OK || status == TUTTI_ERR_TRUNCATED)
        exchange->awaited--;
    else if (status != TUTTI_PENDING)
        EXPECT(status, receive->cancelled_early ? TUTTI_ERR_CANCELLED : TUTTI_OK);
}

static struct receive *post(struct exchange *exchange, int source, int tag, size_t bytes, bool blocking)
{
    struct receive *receive = &exchange->receives[exchange->receive_count++];
    *receive = (struct receive){source, tag, buffer_create(&exchange->random, bytes), .status = TUTTI_PENDING};
    tutti_status status =
        tutti_recv(exchange->team.comm, bytes ? receive->buffer.data : NULL, bytes / tutti_type_size(exchange->type),
                   exchange->type, source, tag, &receive->envelope, blocking ? NULL : &receive->request);
    if (blocking)
        note_status(exchange, receive, status);
    else
        OK(status);
    return receive;
}

static void post_blindly(struct exchange *exchange)
{
    for (size_t left = draw(&exchange->random, exchange->awaited + 3); left; left--) {
        int source, tag;
        draw_filter(exchange, &source, &tag);
        size_t one = draw_bytes(exchange, &exchange->random), other = draw_bytes(exchange, &exchange->random);
        struct receive *receive = post(exchange, source, tag, one > other ? one : other, false);
        receive->cancelled_early = draw(&exchange->random, 8) == 0;
        if (receive->cancelled_early)
            OK(tutti_cancel(receive->request));
    }
}

/* A send may block only on a higher rank, so that no cycle can form. */
static void send_all(struct exchange *exchange, bool may_block)
{
    for (struct message *message = exchange->messages; message < exchange->messages + exchange->message_count;
         message++) {
        if (message->source != exchange->team.rank)
            continue;
        struct pattern pattern = pattern_of(message);
        message->buffer = buffer_create(&exchange->random, message->bytes);
        buffer_fill(&message->buffer, 0, message->bytes, pattern, 0);
        free(pattern.bytes);
        bool blocking = may_block && message->destination > message->source && draw(&exchange->random, 4) == 0;
        OK(tutti_send(exchange->team.comm, message->bytes ? message->buffer.data : NULL,
                      message->bytes / tutti_type_size(exchange->type), exchange->type, message->destination,
                      message->tag, blocking ? NULL : &message->request));
        if (blocking) { /* the buffer is ours again */
            memset(message->buffer.data, 0, message->bytes);
            memset(message->buffer.expected, 0, message->bytes);
        }
    }
}

/* Looks at the pending receives, and takes one message that none of them fits. */
static void advance(struct exchange *exchange, double patience)
{
    for (struct receive *receive = exchange->receives; receive < exchange->receives + exchange->receive_count;
         receive++)
        if (receive->status == TUTTI_PENDING)
            note_status(exchange, receive, tutti_test(receive->request));
    if (!exchange->awaited)
        return;
    int source, tag;
    tutti_envelope seen;
    draw_filter(exchange, &source, &tag);
    tutti_status status = tutti_probe(exchange->team.comm, source, tag, 0, &seen);
    if (status == TUTTI_PENDING)
        status = tutti_probe(exchange->team.comm, source = TUTTI_ANY_SOURCE, tag = TUTTI_ANY_TAG, patience, &seen);
    if (status == TUTTI_PENDING)
        return;
    OK(status);
    size_t bytes = draw(&exchange->random, 4) ? seen.bytes : draw_bytes(exchange, &exchange->random);
    const tutti_envelope *got = &post(exchange, source, tag, bytes, true)->envelope;
    CHECK(got->source == seen.source && got->tag == seen.tag && got->bytes == seen.bytes);
}

static bool fits(const struct receive *receive, int source, int tag)
{
    return (receive->source == TUTTI_ANY_SOURCE || receive->source == source) &&
           (receive->tag == TUTTI_ANY_TAG || receive->tag == tag);
}

/* Given its source, a receive must have the first message from there that fits and that no earlier receive has. */
static void check_match(struct exchange *exchange, struct receive *receive)
{
    const tutti_envelope *got = &receive->envelope;
    struct message *message = exchange->messages, *end = message + exchange->message_count;
    while (message < end && (message->taken || message->destination != exchange->team.rank ||
                             message->source != got->source || !fits(receive, message->source, message->tag)))
        message++;
    if (message == end || message->tag != got->tag || message->bytes != got->bytes)
        fail("receive %td (source %d, tag %d) got %zu bytes from %d with tag %d, which is not the message due",
             receive - exchange->receives, receive->source, receive->tag, got->bytes, got->source, got->tag);
    message->taken = true;
    for (const struct receive *earlier = exchange->receives; earlier < receive; earlier++)
        CHECK(earlier->status != TUTTI_ERR_CANCELLED || earlier->cancelled_early ||
              !fits(earlier, got->source, got->tag));

    bool truncated = message->bytes > receive->buffer.bytes;
    EXPECT(receive->status, truncated ? TUTTI_ERR_TRUNCATED : TUTTI_OK);
    struct pattern pattern = pattern_of(message);
    pattern_tile(pattern, 0, receive->buffer.expected, truncated ? receive->buffer.bytes : message->bytes);
    free(pattern.bytes);
}

static void finish(struct exchange *exchange)
{
    for (struct receive *receive = exchange->receives; receive < exchange->receives + exchange->receive_count;
         receive++) {
        if (receive->status == TUTTI_PENDING) {
            OK(tutti_cancel(receive->request));
            EXPECT(receive->status = tutti_wait(receive->request), TUTTI_ERR_CANCELLED);
        } else if (receive->status != TUTTI_ERR_CANCELLED) {
            check_match(exchange, receive);
        }
        buffer_check_and_free(&receive->buffer, "a receive's buffer");
    }
    EXPECT(tutti_probe(exchange->team.comm, TUTTI_ANY_SOURCE, TUTTI_ANY_TAG, 0, &(tutti_envelope){0}), TUTTI_PENDING);
    for (int i = 0; i < exchange->message_count; i++) {
        complete(&exchange->random, exchange->messages[i].request);
        buffer_check_and_free(&exchange->messages[i].buffer, "a send's buffer");
    }
    free(exchange->messages);
    free(exchange->receives);
}

static void meet(const struct exchange *exchanges, int count)
{
    OK(tutti_group_start());
    for (int i = 0; i < count; i++)
        OK(tutti_barrier(exchanges[i].team.comm, NULL));
    OK(tutti_group_end(NULL));
}

void run_messages(struct driver *driver, uint64_t random)
{
    struct exchange *exchanges = allocate(driver->rank_count, sizeof *exchanges);
    size_t team = draw(&random, TEAMS);
    bool receives_first = draw(&random, 2), apart = draw(&random, 2), may_block = driver->rank_count == 1 && !apart;
    int count = 0;
    for (int rank = 0; rank < driver->rank_count; rank++)
        if (driver->teams[rank][team].comm) {
            exchanges[count] = (struct exchange){.team = driver->teams[rank][team], .round = driver->round};
            plan(&exchanges[count], hash(random, exchanges[count].team.id));
            describe(&exchanges[count++]);
        }

    /* Wildcards must not meet the messages of the rounds before and after. */
    meet(exchanges, count);
    for (int step = 0; step < 2; step++) {
        for (int i = 0; i < count; i++) {
            describe(&exchanges[i]);
            if (step == receives_first)
                send_all(&exchanges[i], may_block);
            else
                post_blindly(&exchanges[i]);
        }
        if (step == 0 && apart)
            meet(exchanges, count);
    }
    double deadline = now() + 60;
    for (bool waiting = true; waiting;) {
        waiting = false;
        for (int i = 0; i < count; i++) {
            describe(&exchanges[i]);
            advance(&exchanges[i], count == 1 ? 2e-4 : 0);
            waiting |= exchanges[i].awaited > 0;
            if (exchanges[i].awaited && now() > deadline)
                fail("%d messages never came", exchanges[i].awaited);
        }
    }
    for (int i = 0; i < count; i++) {
        describe(&exchanges[i]);
        finish(&exchanges[i]);
    }
    meet(exchanges, count);
    free(exchanges);
}
