/* The names that a face exports. */
#ifndef EXPORT_H
#define EXPORT_H

/* Opens the definition of an exported call. NCCL's own name is weak, so that a profiler can replace it. */
#ifdef FACE_IS_MCCL
#define PREFIX "mccl"
#define MACRO_PREFIX "MCCL"
#define API(result, name, ...)      \
    result mccl##name(__VA_ARGS__); \
    result mccl##name(__VA_ARGS__)
#else
#define PREFIX "nccl"
#define MACRO_PREFIX "NCCL"
#define API(result, name, ...)                                                  \
    result pnccl##name(__VA_ARGS__);                                            \
    result nccl##name(__VA_ARGS__) __attribute__((weak, alias("pnccl" #name))); \
    result pnccl##name(__VA_ARGS__)
#endif

/* Returns ncclInvalidUsage, for a call that is not supported. `call` is its __func__. */
int fail_unsupported(const char *call, const char *reason);

#endif
