/* Blocks are made of chunks, which are inaccessible while they are swapped out. A fault gives the chunk the pages of
 * the one that has been resident longest. What that held is stored by hash consing: each distinct line is kept once,
 * and so is each page as a list of lines, and each chunk as a list of pages. Nothing that is stored is ever freed. */
#include "swap.h"

#include "memory.h"

#include <signal.h>
#include <string.h>
#include <sys/mman.h>

__typeof__(mmap) __real_mmap;
__typeof__(mremap) __real_mremap;

enum {
    LINE_BYTES = 512,
    LINES_A_PAGE = 8,
    PAGES_A_CHUNK = 16,
    CHUNK_BYTES = LINE_BYTES * LINES_A_PAGE * PAGES_A_CHUNK
};
enum { SMALLEST_BLOCK = 16 << 10, MAX_CHUNKS = 1 << 26, MAX_BLOCK_CHUNKS = 1 << 12, MAX_ITEMS = 1 << 24 };
enum { MAX_RESIDENT = 24 << 10 }; /* each splits a mapping in two, and a process may have 65,530 */

/* ---- Stores of distinct items. Item 0 is all zeros. ---- */

struct store {
    size_t item_bytes;
    char *items;
    uint32_t *slots; /* a hash table, which is at most half full */
    uint32_t count, last_found;
};

static struct store lines, pages, contents;

static struct store store_create(size_t item_bytes)
{
    return (struct store){item_bytes, reserve(MAX_ITEMS * item_bytes), reserve(sizeof(uint32_t) * 2 * MAX_ITEMS), 1};
}

static void *item_at(const struct store *store, uint32_t id)
{
    return store->items + id * store->item_bytes;
}

static bool is_item(const struct store *store, uint32_t id, const void *data)
{
    return id < store->count && memcmp(item_at(store, id), data, store->item_bytes) == 0;
}

/* Data is most likely as it was, or else continues a table that another rank has stored. */
static uint32_t intern(struct store *store, const void *data, uint32_t previous)
{
    if (is_item(store, previous, data))
        return previous;
    if (is_item(store, store->last_found + 1, data))
        return ++store->last_found;
    if (is_item(store, 0, data))
        return 0;
    uint64_t hash = 0, word;
    for (size_t i = 0; i < store->item_bytes; i += sizeof word)
        hash = hash_mix(hash, *(uint64_t *)memcpy(&word, (const char *)data + i, sizeof word));
    while (store->slots[hash %= 2ULL * MAX_ITEMS] && !is_item(store, store->slots[hash], data))
        hash++;
    if (!store->slots[hash]) {
        assert(store->count < MAX_ITEMS);
        memcpy(item_at(store, store->slots[hash] = store->count++), data, store->item_bytes);
    }
    return store->last_found = store->slots[hash];
}

/* ---- Chunks ---- */

static char *region;
static struct chunk {
    uint32_t content;     /* when it was last swapped out */
    uint32_t next_free;   /* of a free block's first chunk */
    uint16_t block_count; /* of a block's first chunk: how many it has */
    bool is_resident, is_used;
} * chunks;
static uint32_t chunk_count = 1, free_blocks[MAX_BLOCK_CHUNKS];

static uint32_t resident[MAX_RESIDENT]; /* a ring, in which 0 is an empty place */
static size_t resident_limit, oldest;

static char *address_of(uint32_t chunk)
{
    return region + (size_t)chunk * CHUNK_BYTES;
}

static uint32_t save(const char *data, uint32_t previous)
{
    const uint32_t *old_pages = item_at(&contents, previous);
    uint32_t page_ids[PAGES_A_CHUNK], line_ids[LINES_A_PAGE];
    for (int page = 0; page < PAGES_A_CHUNK; page++) {
        const uint32_t *old_lines = item_at(&pages, old_pages[page]);
        for (int line = 0; line < LINES_A_PAGE; line++, data += LINE_BYTES)
            line_ids[line] = intern(&lines, data, old_lines[line]);
        page_ids[page] = intern(&pages, line_ids, old_pages[page]);
    }
    return intern(&contents, page_ids, previous);
}

static void restore(char *data, uint32_t content)
{
    const uint32_t *page_ids = item_at(&contents, content);
    for (int page = 0; page < PAGES_A_CHUNK; page++) {
        const uint32_t *line_ids = item_at(&pages, page_ids[page]);
        for (int line = 0; line < LINES_A_PAGE; line++, data += LINE_BYTES)
            memcpy(data, item_at(&lines, line_ids[line]), LINE_BYTES);
    }
}

static void *map_anonymous(void *address, size_t bytes, int protection)
{
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (address ? MAP_FIXED : 0);
    void *mapped = __real_mmap(address, bytes, protection, flags, -1, 0);
    assert(mapped != MAP_FAILED);
    return mapped;
}

static void swap_in(uint32_t chunk)
{
    uint32_t victim = resident[oldest];
    resident[oldest] = chunk;
    oldest = (oldest + 1) % resident_limit;
    if (victim) {
        if (chunks[victim].is_used)
            chunks[victim].content = save(address_of(victim), chunks[victim].content);
        chunks[victim].is_resident = false;
        void *moved = __real_mremap(address_of(victim), CHUNK_BYTES, CHUNK_BYTES, MREMAP_MAYMOVE | MREMAP_FIXED,
                                    address_of(chunk));
        assert(moved != MAP_FAILED);
        map_anonymous(address_of(victim), CHUNK_BYTES, PROT_NONE);
    } else {
        map_anonymous(address_of(chunk), CHUNK_BYTES, PROT_READ | PROT_WRITE);
    }
    restore(address_of(chunk), chunks[chunk].content);
    chunks[chunk].is_resident = true;
}

/* 0 for an address outside the region. */
static uint32_t chunk_at(const void *address)
{
    uintptr_t index = ((uintptr_t)address - (uintptr_t)region) / CHUNK_BYTES;
    return region && index < chunk_count ? (uint32_t)index : 0;
}

/* Any other fault comes again, and is then fatal. */
static void on_fault(int number, siginfo_t *fault, void *context)
{
    uint32_t chunk = chunk_at(fault->si_addr);
    if (chunk && chunks[chunk].is_used && !chunks[chunk].is_resident)
        swap_in(chunk);
    else
        signal(number, SIG_DFL);
}

void swap_start(size_t resident_bytes)
{
    lines = store_create(LINE_BYTES);
    pages = store_create(LINES_A_PAGE * sizeof(uint32_t));
    contents = store_create(PAGES_A_CHUNK * sizeof(uint32_t));
    region = map_anonymous(NULL, (size_t)MAX_CHUNKS * CHUNK_BYTES, PROT_NONE);
    chunks = reserve(MAX_CHUNKS * sizeof *chunks);
    resident_limit = min_size(resident_bytes / CHUNK_BYTES, MAX_RESIDENT);
    assert(resident_limit >= 4); /* an instruction may touch that many */
    sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = on_fault, .sa_flags = SA_SIGINFO}, NULL);
}

/* ---- Blocks ---- */

void *swap_alloc(size_t bytes, bool is_zeroed)
{
    if (!region || bytes < SMALLEST_BLOCK)
        return NULL;
    uint32_t count = (uint32_t)((bytes + CHUNK_BYTES - 1) / CHUNK_BYTES), first;
    assert(count < MAX_BLOCK_CHUNKS && chunk_count + count <= MAX_CHUNKS);
    if ((first = free_blocks[count])) {
        free_blocks[count] = chunks[first].next_free;
    } else {
        first = chunk_count;
        chunk_count += count;
    }
    chunks[first].block_count = (uint16_t)count;
    for (uint32_t chunk = first; chunk < first + count; chunk++) {
        chunks[chunk].is_used = true;
        chunks[chunk].content = 0;
        if (is_zeroed && chunks[chunk].is_resident)
            memset(address_of(chunk), 0, CHUNK_BYTES);
    }
    return address_of(first);
}

size_t swap_block_bytes(const void *block)
{
    return chunk_at(block) ? (size_t)chunks[chunk_at(block)].block_count * CHUNK_BYTES : 0;
}

void swap_free(void *block)
{
    uint32_t first = chunk_at(block), count = chunks[first].block_count;
    assert(first && chunks[first].is_used);
    for (uint32_t chunk = first; chunk < first + count; chunk++)
        chunks[chunk].is_used = false;
    chunks[first].next_free = free_blocks[count];
    free_blocks[count] = first;
}
