/* Heap memory and strings. */
#include "face.h"

void *allocate(size_t count, size_t size)
{
    return require_memory(calloc(count ? count : 1, size));
}

void *reallocate(void *memory, size_t count, size_t size)
{
    return require_memory(reallocarray(memory, count ? count : 1, size));
}

void *duplicate(const void *memory, size_t count, size_t size)
{
    void *copy = allocate(count, size);
    return count ? memcpy(copy, memory, count * size) : copy;
}

char *text_duplicate(const char *text)
{
    return require_memory(strdup(text));
}

int buffer_allocate(size_t bytes, void *buffer_address)
{
    void *buffer;
    if (posix_memalign(&buffer, 64, bytes ? bytes : 1) != 0)
        return fail(MPI_ERR_NO_MEM, "there is no memory for %zu bytes", bytes);
    memcpy(buffer_address, &buffer, sizeof buffer);
    return MPI_SUCCESS;
}

int text_copy(char *to, size_t capacity, const char *from)
{
    size_t length = strnlen(from, capacity - 1);
    memcpy(to, from, length);
    to[length] = '\0';
    return (int)length;
}
