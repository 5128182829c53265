/* external32: big-endian, with sizes of its own for long and wchar_t, and long double as IEEE 754's binary128. */
#include "datatype.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the conversions reverse the bytes");

struct conversion {
    struct walk walk;
    unsigned char *external;
    bool unpacks;
};

/* An integer that is narrower in external32 is truncated to its low bytes. */
static void encode(unsigned char *to, size_t to_bytes, const unsigned char *from, enum encoding encoding)
{
    quad value;
    if (encoding == AS_LONG_DOUBLE) {
        long double native;
        value = *(long double *)memcpy(&native, from, sizeof native);
        from = (const unsigned char *)&value;
    }
    for (size_t i = 0; i < to_bytes; i++)
        to[i] = from[to_bytes - 1 - i];
}

static void decode(unsigned char *to, size_t to_bytes, const unsigned char *from, size_t from_bytes,
                   enum encoding encoding)
{
    for (size_t i = 0; i < to_bytes; i++)
        to[i] = i < from_bytes ? from[from_bytes - 1 - i] : encoding == AS_SIGNED && from[0] >= 0x80 ? 0xff : 0;
    if (encoding == AS_LONG_DOUBLE) {
        quad value;
        long double native = (long double)*(quad *)memcpy(&value, to, sizeof value);
        memset(to, 0, to_bytes);
        memcpy(to, &native, LDBL_MANT_DIG == 64 ? 10 : sizeof native); /* x87's has six bytes of padding */
    }
}

static void convert_runs(struct walk *walk, const struct runs *runs)
{
    struct conversion *conversion = (struct conversion *)walk;
    const struct datatype *type = runs->type;
    size_t native = (size_t)type->size / type->components, external = (size_t)type->external_size / type->components;
    for (MPI_Count i = 0; i < runs->count; i++) {
        unsigned char *at = (unsigned char *)(runs->start + i * runs->stride), *end = at + runs->bytes;
        for (; at < end; at += native, conversion->external += external) {
            if (conversion->unpacks)
                decode(at, native, conversion->external, external, type->encoding);
            else
                encode(conversion->external, external, at, type->encoding);
        }
    }
}

static size_t convert(const struct data *data, size_t offset, unsigned char *external, size_t bytes, bool unpacks)
{
    struct conversion conversion = {{convert_runs, .is_typed = true}, external, unpacks};
    datatype_walk(&conversion.walk, data->type, data->origin, (MPI_Count)offset, (MPI_Count)bytes);
    return (size_t)(conversion.external - external);
}

size_t external_pack(const struct data *data, size_t offset, void *to, size_t bytes)
{
    return convert(data, offset, to, bytes, false);
}

size_t external_unpack(const struct data *data, size_t offset, const void *from, size_t bytes)
{
    return convert(data, offset, (void *)from, bytes, true);
}
