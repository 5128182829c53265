/* Whose code a frame is, judged by its path. */
#include "stack/reader/reader.h"

#include <fnmatch.h>

/* The first pattern that matches decides. A star also matches slashes. */
struct rule {
    const char *pattern;
    enum frame_owner owner;
};

static const struct rule module_names[] = {
    {"libtutti*", FRAME_COMMUNICATION},
    {"lib[nm]ccl[.-]*", FRAME_COMMUNICATION},
    {"libmpi[._]*", FRAME_COMMUNICATION},
    {"python", FRAME_RUNTIME},
    {"python[0-9]*", FRAME_RUNTIME},
    {"libpython*", FRAME_RUNTIME},
    {"libc.so*", FRAME_RUNTIME},
    {"libm.so*", FRAME_RUNTIME},
    {"lib*c++*.so*", FRAME_RUNTIME},
    {"libgcc_s.so*", FRAME_RUNTIME},
    {"libgfortran*", FRAME_RUNTIME},
    {"lib*omp.so*", FRAME_RUNTIME},
    {"libcuda*", FRAME_RUNTIME},
    {"\\[vdso]", FRAME_RUNTIME},
    {NULL},
};

/* What runs the program's own code, like `python -m mpi4py` or a training framework, is not communication. */
static const struct rule paths[] = {
    {"*/lib/tutti/*.so*", FRAME_COMMUNICATION},
    {"*/tutti_ccl/ray.py", FRAME_LIBRARY},
    {"*/tutti_ccl/*", FRAME_COMMUNICATION},
    {"*/mpi4py/MPI.*", FRAME_COMMUNICATION},
    {"*/mpi4py/util/*", FRAME_COMMUNICATION},
    {"*/torch/distributed/distributed_c10d.py", FRAME_COMMUNICATION},
    {"*/torch/distributed/c10d_logger.py", FRAME_COMMUNICATION},
    {"*/torch/distributed/*functional_collectives*.py", FRAME_COMMUNICATION},
    {"*/site-packages/*", FRAME_LIBRARY},
    {"*/dist-packages/*", FRAME_LIBRARY},
    {"*/lib/python3*/*", FRAME_LIBRARY},
    {"*/lib64/python3*/*", FRAME_LIBRARY},
    {"<frozen *", FRAME_LIBRARY},
    {"/lib/*", FRAME_LIBRARY},
    {"/lib64/*", FRAME_LIBRARY},
    {"/usr/lib/*", FRAME_LIBRARY},
    {"/usr/lib64/*", FRAME_LIBRARY},
    {"/usr/local/cuda*", FRAME_LIBRARY},
    {NULL},
};

/* Headers, whose functions are compiled into the program. */
static const struct rule sources[] = {
    {"/usr/include/*", FRAME_RUNTIME}, {"*/include/c++/*", FRAME_RUNTIME},   {"*/lib/gcc/*", FRAME_RUNTIME},
    {"*/lib/clang/*", FRAME_RUNTIME},  {"*/site-packages/*", FRAME_LIBRARY}, {NULL},
};

static enum frame_owner judge(const struct rule *rule, const char *path, enum frame_owner otherwise)
{
    while (rule->pattern && fnmatch(rule->pattern, path, 0) != 0)
        rule++;
    return rule->pattern ? rule->owner : otherwise;
}

/* An executable is the program wherever it is installed, unless it is Python. */
enum frame_owner owner_of_module(const struct module *module)
{
    enum frame_owner by_path = module->is_executable ? FRAME_PROGRAM : judge(paths, module->path, FRAME_PROGRAM);
    return judge(module_names, module_name(module), by_path);
}

enum frame_owner owner_of_source(const char *path, enum frame_owner module_owner)
{
    return module_owner == FRAME_PROGRAM ? judge(sources, path, FRAME_PROGRAM) : module_owner;
}

enum frame_owner owner_of_python_file(const char *path)
{
    return judge(paths, path, FRAME_PROGRAM);
}
