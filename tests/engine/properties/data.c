/* Random numbers, sizes, patterns and guarded buffers. */
#include "properties.h"

enum { GUARD = 64, UNTOUCHED = 0xa5 };

uint64_t hash(uint64_t a, uint64_t b)
{
    uint64_t x = a ^ (b + 1) * 0x9e3779b97f4a7c15;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
}

size_t draw(uint64_t *random, size_t bound)
{
    *random = hash(*random, 0);
    return *random % bound;
}

void shuffle(uint64_t *random, int *order, int count)
{
    for (int i = 0; i < count; i++) {
        size_t other = draw(random, (size_t)i + 1);
        order[i] = i;
        order[i] = order[other];
        order[other] = i;
    }
}

size_t draw_count(uint64_t *random, size_t unit, int ranks, size_t max_bytes)
{
    size_t bytes = (size_t)1 << draw(random, 64 - __builtin_clzll(max_bytes));
    switch (draw(random, 8)) {
    case 0: return draw(random, 4) ? draw(random, 129) / unit : 0;
    case 1:
    case 2: return (bytes / 2 + draw(random, bytes / 2 + 1)) / unit + 1;
    case 3: bytes /= ranks; break;
    case 4:
        for (bytes *= ranks; bytes > max_bytes;)
            bytes /= 2;
        break;
    default: break;
    }
    size_t count = bytes / unit + draw(random, 3);
    return count ? count - 1 : 1;
}

size_t draw_period(uint64_t *random)
{
    static const size_t primes[] = {67, 97, 131, 193};
    return primes[draw(random, LENGTH(primes))];
}

struct pattern pattern_random(uint64_t seed, size_t length)
{
    struct pattern pattern = {allocate(length + sizeof seed, 1), length};
    for (size_t i = 0; i < length; i += sizeof seed)
        memcpy(pattern.bytes + i, &(uint64_t){hash(seed, i)}, sizeof seed);
    return pattern;
}

static size_t least(size_t a, size_t b)
{
    return a < b ? a : b;
}

void pattern_tile(struct pattern pattern, size_t phase, unsigned char *to, size_t bytes)
{
    size_t head = least(pattern.length - phase, bytes);
    memcpy(to, pattern.bytes + phase, head);
    memcpy(to + head, pattern.bytes, least(phase, bytes - head));
    for (size_t done = pattern.length; done < bytes; done *= 2)
        memcpy(to + done, to, least(done, bytes - done));
}

struct buffer buffer_create(uint64_t *random, size_t bytes)
{
    struct buffer buffer = {.before = GUARD, .bytes = bytes};
    buffer.before += draw(random, 2) * draw(random, GUARD);
    buffer.after = draw(random, 2) * GUARD; /* with none, AddressSanitizer sees reads past the end too */
    size_t total = buffer.before + bytes + buffer.after;
    void *data, *expected = malloc(total);
    if (options.shared && draw(random, 16))
        OK(tutti_mem_alloc(&data, total));
    else
        CHECK(!posix_memalign(&data, GUARD, total));
    CHECK(expected);
    buffer.data = (unsigned char *)memset(data, UNTOUCHED, total) + buffer.before;
    buffer.expected = (unsigned char *)memset(expected, UNTOUCHED, total) + buffer.before;
    return buffer;
}

void buffer_fill(struct buffer *buffer, size_t offset, size_t bytes, struct pattern pattern, size_t phase)
{
    pattern_tile(pattern, phase, buffer->data + offset, bytes);
    pattern_tile(pattern, phase, buffer->expected + offset, bytes);
}

void buffer_check_and_free(struct buffer *buffer, const char *name)
{
    if (!buffer->data)
        return;
    unsigned char *data = buffer->data - buffer->before, *expected = buffer->expected - buffer->before;
    size_t total = buffer->before + buffer->bytes + buffer->after;
    if (memcmp(data, expected, total)) {
        size_t first = 0, last = total - 1;
        while (data[first] == expected[first])
            first++;
        while (data[last] == expected[last])
            last--;
        fail("%s, of %zu bytes at %p, is wrong from byte %td (0x%02x, not 0x%02x) to byte %td", name, buffer->bytes,
             (void *)buffer->data, data + first - buffer->data, data[first], expected[first],
             data + last - buffer->data);
    }
    if (tutti_mem_key(data, total))
        OK(tutti_mem_free(data));
    else
        free(data);
    free(expected);
}
