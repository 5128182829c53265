/* Uses MPITRAMPOLINE_LIB as MPItrampoline does: by dlsym(), with its types, and with no header of Tutti's.
 *
 * trampoline_client standard|xla|devices, on two ranks. The last two act as XLA, so they must run from jaxlib/. */
#undef NDEBUG
#include <assert.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

typedef uintptr_t handle;

struct status {
    size_t private[3];
    int source, tag, error;
};

static void *library;
static handle world;
static int rank;

static void *find(const char *name)
{
    void *address = dlsym(library, name);
    assert(address);
    return address;
}

#define HANDLE(name) (*(const handle *)find("MPIABI_" #name))
#define INTEGER(name) (*(const int *)find("MPIABI_" #name))

/* There are no prototypes, so each argument must have its parameter's type. */
#pragma GCC diagnostic ignored "-Wstrict-prototypes"
#ifdef __clang__
#pragma clang diagnostic ignored "-Wunknown-warning-option"
#pragma clang diagnostic ignored "-Wdeprecated-non-prototype"
#endif
#define TRY(name, ...) ((int (*)())find("MPIABI_" #name))(__VA_ARGS__)
#define CALL(name, ...) expect_success(TRY(name, __VA_ARGS__))

static void expect_success(int error)
{
    assert(error == INTEGER(SUCCESS));
}

static int count_of(const struct status *status)
{
    int count;
    CALL(Get_count, status, HANDLE(INT), &count);
    return count;
}

static void check_sum(handle comm)
{
    double value = rank + 1;
    CALL(Allreduce, *(void **)find("MPIABI_IN_PLACE"), &value, 1, HANDLE(DOUBLE), HANDLE(SUM), comm);
    assert(value == 3);
}

static void check_statuses(void)
{
    enum { MESSAGES = 5, UNTOUCHED = 77 };
    int out[MESSAGES] = {0}, in[MESSAGES][MESSAGES];
    handle requests[MESSAGES];
    struct status statuses[MESSAGES + 1] = {[MESSAGES].private[0] = UNTOUCHED}, copy;
    for (int i = 0; i < MESSAGES; i++)
        CALL(Irecv, in[i], MESSAGES, HANDLE(INT), INTEGER(ANY_SOURCE), INTEGER(ANY_TAG), world, &requests[i]);
    for (int i = 0; i < MESSAGES; i++)
        CALL(Send, out, i, HANDLE(INT), !rank, 10 + i, world);
    CALL(Waitall, MESSAGES, requests, statuses);
    for (int i = 0; i < MESSAGES; i++)
        assert(statuses[i].source == !rank && statuses[i].tag == 10 + i && count_of(&statuses[i]) == i);
    assert(requests[0] == HANDLE(REQUEST_NULL) && statuses[MESSAGES].private[0] == UNTOUCHED);

    int fortran[sizeof copy / sizeof(int)];
    CALL(Status_c2f, &statuses[3], fortran);
    CALL(Status_f2c, fortran, &copy);
    assert(fortran[7] == 13 && count_of(&copy) == 3);

    copy.error = UNTOUCHED;
    CALL(Sendrecv, out, 2, HANDLE(INT), !rank, 5, in, 4, HANDLE(INT), !rank, 5, world, &copy);
    assert(copy.tag == 5 && copy.error == UNTOUCHED && count_of(&copy) == 2);
    void *ignore = *(void **)find("MPIABI_STATUS_IGNORE");
    CALL(Sendrecv, out, 2, HANDLE(INT), !rank, 5, in, 4, HANDLE(INT), !rank, 5, world, ignore);
}

static int query(void *calls, struct status *status)
{
    ++*(int *)calls;
    status->tag = 9;
    return TRY(Status_set_elements, status, HANDLE(INT), 6);
}

static int count_call(void *calls)
{
    ++*(int *)calls;
    return 0;
}

static int cancel(void *calls, int is_complete)
{
    return is_complete || count_call(calls);
}

static void check_generalized_request(void)
{
    int calls = 0;
    handle request;
    struct status status = {0};
    CALL(Grequest_start, query, count_call, cancel, &calls, &request);
    CALL(Cancel, &request);
    CALL(Grequest_complete, request);
    CALL(Wait, &request, &status);
    assert(calls == 3 && status.tag == 9 && count_of(&status) == 6);
}

static void check_errors(void)
{
    char text[1024];
    int length;
    CALL(Comm_set_errhandler, world, HANDLE(ERRORS_RETURN));
    int error = TRY(Bcast, text, -1, HANDLE(BYTE), 0, world);
    CALL(Error_string, error, text, &length);
    assert(error == INTEGER(ERR_COUNT) && strstr(text, "MPI_Bcast: count is -1"));
}

static void *ask_if_main(void *flag)
{
    CALL(Is_thread_main, flag);
    return NULL;
}

static bool is_other_thread_main(void)
{
    int flag = -1;
    pthread_t thread;
    expect_success(pthread_create(&thread, NULL, ask_if_main, &flag) || pthread_join(thread, NULL));
    return flag;
}

int main(int argc, char **argv)
{
    library = dlopen(getenv("MPITRAMPOLINE_LIB"), RTLD_NOW | RTLD_LOCAL);
    assert(argc == 2 && library);
    assert(*(int *)find("mpiabi_version_major") == 2 && *(int *)find("mpiabi_version_minor") >= 9);
    assert(!dlopen("libmpi_abi.so.1", RTLD_LAZY | RTLD_NOLOAD));

    bool is_xla = strcmp(argv[1], "standard") != 0;
    int provided, is_finalized;
    world = HANDLE(COMM_WORLD);
    CALL(Init_thread, NULL, NULL, INTEGER(THREAD_FUNNELED), &provided);
    CALL(Comm_rank, world, &rank);
    assert(provided == (is_xla ? INTEGER(THREAD_MULTIPLE) : INTEGER(THREAD_FUNNELED)));
    assert(is_other_thread_main() == is_xla);

    handle reversed;
    CALL(Comm_split, world, 0, strcmp(argv[1], "xla") == 0 ? !rank : 2 * !rank, &reversed);
    check_sum(reversed);
    CALL(Comm_free, &reversed);
    check_statuses();
    check_generalized_request();
    check_errors();

    CALL(Finalize);
    CALL(Finalized, &is_finalized);
    assert(is_finalized == !is_xla);
    return 0;
}
