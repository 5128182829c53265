/* A file's layout on Lustre, from its attribute lustre.lov. The offsets are those of struct lov_user_md, lov_comp_md_v1
 * and lov_comp_md_entry_v1 in Lustre's lustre_user.h, which few hosts have. */
#include "file.h"

#include <sys/xattr.h>

enum { MAGIC_V1 = 0x0BD10BD0, MAGIC_V3 = 0x0BD30BD0, MAGIC_COMPOSITE = 0x0BD60BD0 };
enum { STRIPE_SIZE_AT = 24 };                                      /* in a plain layout */
enum { ENTRY_COUNT_AT = 14, ENTRIES_AT = 32, ENTRY_BYTES = 48 };   /* in a composite one */
enum { FLAGS_AT = 4, COMPONENT_AT = 24, FLAG_EXTENSION = 1 << 6 }; /* in one of its entries */
enum { MAX_ATTRIBUTE_BYTES = 64 << 10 };

struct attribute {
    unsigned char *data;
    size_t bytes;
};

/* A little-endian number, or 0 past the end. */
static uint32_t number_at(struct attribute layout, size_t offset, size_t width)
{
    uint32_t number = 0;
    for (size_t i = 0; i < width && offset + width <= layout.bytes; i++)
        number |= (uint32_t)layout.data[offset + i] << 8 * i;
    return number;
}

/* The last component of a composite layout holds the bulk of a large file. An extension only reserves room for the
 * component before it. */
static size_t find_last_component(struct attribute layout)
{
    for (size_t index = number_at(layout, ENTRY_COUNT_AT, 2); index--;) {
        size_t entry = ENTRIES_AT + index * ENTRY_BYTES;
        if (!(number_at(layout, entry + FLAGS_AT, 4) & FLAG_EXTENSION))
            return number_at(layout, entry + COMPONENT_AT, 4);
    }
    return 0;
}

MPI_Count lustre_stripe_bytes(int descriptor)
{
    struct attribute layout = {require_memory(malloc(MAX_ATTRIBUTE_BYTES)), 0};
    ssize_t bytes = fgetxattr(descriptor, "lustre.lov", layout.data, MAX_ATTRIBUTE_BYTES);
    layout.bytes = bytes > 0 ? (size_t)bytes : 0;
    size_t plain = number_at(layout, 0, 4) == MAGIC_COMPOSITE ? find_last_component(layout) : 0;
    uint32_t magic = number_at(layout, plain, 4), stripe_bytes = number_at(layout, plain + STRIPE_SIZE_AT, 4);
    free(layout.data);
    return magic == MAGIC_V1 || magic == MAGIC_V3 ? stripe_bytes : 0;
}
