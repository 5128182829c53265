/* The tool interface, from before MPI_Init until after MPI_Finalize. */
#include "checks.h"

#define GIVES(call, error) CHECK((call) == (error))
#define SUCCEEDS(call) GIVES(call, MPI_SUCCESS)

static MPI_T_pvar_session whole_run;
static MPI_T_pvar_handle all_calls, all_sent;

static MPI_T_cvar_handle open_cvar(const char *name, MPI_Datatype wanted)
{
    MPI_T_cvar_handle handle;
    MPI_Datatype type;
    int index, count, scope;
    SUCCEEDS(MPI_T_cvar_get_index(name, &index));
    SUCCEEDS(MPI_T_cvar_get_info(index, NULL, NULL, NULL, &type, NULL, NULL, NULL, NULL, &scope));
    SUCCEEDS(MPI_T_cvar_handle_alloc(index, NULL, &handle, &count));
    CHECK(type == wanted && scope == MPI_T_SCOPE_ALL && count == (type == MPI_CHAR ? TUTTI_SETTING_BYTES : 1));
    return handle;
}

static MPI_T_pvar_handle open_pvar(MPI_T_pvar_session session, const char *name, int var_class)
{
    MPI_T_pvar_handle handle;
    int index, count;
    GIVES(MPI_T_pvar_get_index(name, MPI_T_PVAR_CLASS_STATE, &index), MPI_T_ERR_INVALID_NAME);
    SUCCEEDS(MPI_T_pvar_get_index(name, var_class, &index));
    SUCCEEDS(MPI_T_pvar_handle_alloc(session, index, NULL, &handle, &count));
    CHECK(count == 1);
    return handle;
}

static unsigned long long count_of(MPI_T_pvar_session session, MPI_T_pvar_handle handle)
{
    unsigned long long count;
    SUCCEEDS(MPI_T_pvar_read(session, handle, &count));
    return count;
}

static void count_setting(const tutti_fact *fact, void *count)
{
    int index;
    if (strcmp(fact->section, "settings") != 0)
        return;
    bool is_secret = strcmp(fact->name, "TUTTI_SECRET") == 0;
    GIVES(MPI_T_cvar_get_index(fact->name, &index), is_secret ? MPI_T_ERR_INVALID_NAME : MPI_SUCCESS);
    *(int *)count += !is_secret;
}

/* Each setting is a variable, and takes back what was read from it. */
static void list_settings(void)
{
    int count, described = 0;
    SUCCEEDS(MPI_T_cvar_get_num(&count));
    OK(tutti_describe(count_setting, &described));
    CHECK(count == described);
    for (int i = 0; i < count; i++) {
        MPI_T_cvar_handle handle, copy;
        _Alignas(double) char before[TUTTI_SETTING_BYTES] = "", after[TUTTI_SETTING_BYTES] = "";
        SUCCEEDS(MPI_T_cvar_handle_alloc(i, NULL, &handle, &(int){0}));
        CHECK(!MPI_T_cvar_read(handle, before) && !MPI_T_cvar_write(handle, before) && !MPI_T_cvar_read(handle, after));
        CHECK(memcmp(before, after, sizeof before) == 0);
        copy = handle;
        CHECK(!MPI_T_cvar_handle_free(&handle) && handle == MPI_T_CVAR_HANDLE_NULL);
        GIVES(MPI_T_cvar_read(copy, after), MPI_T_ERR_INVALID_HANDLE);
    }
    GIVES(MPI_T_cvar_handle_alloc(count, NULL, &(MPI_T_cvar_handle){0}, &count), MPI_T_ERR_INVALID_INDEX);
}

static void write_settings(void)
{
    char text[TUTTI_SETTING_BYTES];
    double seconds;
    int index, count, value, length = 4;
    MPI_T_enum levels;
    MPI_T_cvar_handle transports = open_cvar("TUTTI_TRANSPORTS", MPI_CHAR),
                      stall = open_cvar("TUTTI_STALL", MPI_DOUBLE);
    MPI_T_cvar_handle debug = open_cvar("TUTTI_DEBUG", MPI_INT), flows = open_cvar("TUTTI_FLOWS", MPI_INT);
    SUCCEEDS(MPI_T_cvar_write(transports, " TCP\r\n"));
    GIVES(MPI_T_cvar_write(transports, "pigeon"), MPI_T_ERR_INVALID);
    CHECK(!MPI_T_cvar_read(transports, text) && strcmp(text, "TCP") == 0);
    CHECK(!MPI_T_cvar_write(stall, &(double){77.1}) && !MPI_T_cvar_read(stall, &seconds) && seconds == 77.1);
    CHECK(!MPI_T_cvar_write(flows, &(int){2}) && !MPI_T_cvar_read(flows, &value) && value == 2);
    GIVES(MPI_T_cvar_write(flows, &(int){33}), MPI_T_ERR_INVALID);

    MPI_T_cvar_get_index("TUTTI_DEBUG", &index);
    SUCCEEDS(MPI_T_cvar_get_info(index, text, &length, NULL, NULL, &levels, NULL, &count, NULL, NULL));
    CHECK(strcmp(text, "TUT") == 0 && length == 4 && count == sizeof "How much is logged.");
    CHECK(!MPI_T_enum_get_info(levels, &count, NULL, NULL) && count == 5);
    CHECK(!MPI_T_enum_get_item(levels, 0, &value, text, &(int){sizeof text}) && strcmp(text, "none") == 0);
    CHECK(!MPI_T_cvar_write(debug, &value) && !tutti_setting("TUTTI_DEBUG", text) && strcmp(text, "none") == 0);
    GIVES(MPI_T_cvar_write(debug, &count), MPI_T_ERR_INVALID);
    GIVES(MPI_T_enum_get_item(levels, count, &value, NULL, NULL), MPI_T_ERR_INVALID_INDEX);
    GIVES(MPI_T_enum_get_info(MPI_T_ENUM_NULL, &count, NULL, NULL), MPI_T_ERR_INVALID_HANDLE);
}

/* The root leads to every variable. */
static void walk_categories(void)
{
    int root, children[3] = {-1, -1, -1}, cvars = 0, pvars = 0, count, last[100];
    SUCCEEDS(MPI_T_category_get_index("tutti", &root));
    CHECK(!MPI_T_category_get_categories(root, 3, children) && children[2] == -1);
    for (int i = 0, own_cvars, own_pvars; i < 2; i++) {
        SUCCEEDS(MPI_T_category_get_info(children[i], NULL, NULL, NULL, NULL, &own_cvars, &own_pvars, &count));
        SUCCEEDS((own_cvars ? MPI_T_category_get_cvars : MPI_T_category_get_pvars)(children[i], LENGTH(last), last));
        CHECK(!count && last[own_cvars + own_pvars - 1] == own_cvars + own_pvars - 1);
        cvars += own_cvars;
        pvars += own_pvars;
    }
    CHECK(!MPI_T_cvar_get_num(&count) && count == cvars && !MPI_T_pvar_get_num(&count) && count == pvars);
    CHECK(!MPI_T_category_get_num_events(root, &count) && !count);
    GIVES(MPI_T_category_get_cvars(3, 1, last), MPI_T_ERR_INVALID_INDEX);
    CHECK(!MPI_T_event_get_num(&count) && !count && !MPI_T_source_get_num(&count) && !count);
    GIVES(MPI_T_event_get_index("any", &count), MPI_T_ERR_INVALID_NAME);
    GIVES(MPI_T_source_get_timestamp(0, &(MPI_Count){0}), MPI_T_ERR_INVALID_INDEX);
    GIVES(MPI_T_event_handle_set_info(NULL, MPI_INFO_NULL), MPI_T_ERR_INVALID_HANDLE);
}

void tool_before_init(void)
{
    int level;
    GIVES(MPI_T_cvar_get_num(&level), MPI_T_ERR_NOT_INITIALIZED);
    CHECK(!MPI_T_init_thread(MPI_THREAD_MULTIPLE, &level) && level == MPI_THREAD_MULTIPLE);
    CHECK(!MPI_T_init_thread(MPI_THREAD_SINGLE, &level) && !MPI_T_finalize());
    list_settings();
    write_settings();
    walk_categories();
    SUCCEEDS(MPI_T_pvar_session_create(&whole_run));
    all_calls = open_pvar(whole_run, "tutti_calls", MPI_T_PVAR_CLASS_COUNTER);
    all_sent = open_pvar(whole_run, "tutti_link_sent_bytes", MPI_T_PVAR_CLASS_AGGREGATE);
    SUCCEEDS(MPI_T_pvar_start(whole_run, MPI_T_PVAR_ALL_HANDLES));
}

/* Two calls, of 1,000 bytes each. */
static void exchange(MPI_Comm comm)
{
    static char out[1000], in[1000];
    MPI_Sendrecv(out, 1000, MPI_CHAR, (rank + 1) % size, 0, in, 1000, MPI_CHAR, MPI_ANY_SOURCE, 0, comm,
                 MPI_STATUS_IGNORE);
}

void check_tool(void)
{
    MPI_T_pvar_session session, copy;
    MPI_Comm comm;
    unsigned long long count;
    double waited = -1;
    check_error(MPI_T_cvar_write(open_cvar("TUTTI_STALL", MPI_DOUBLE), &waited), MPI_T_ERR_CVAR_SET_NEVER, "any more");
    MPI_Comm_dup(WORLD, &comm);
    SUCCEEDS(MPI_T_pvar_session_create(&session));
    MPI_T_pvar_handle calls = open_pvar(session, "tutti_calls", MPI_T_PVAR_CLASS_COUNTER);
    MPI_T_pvar_handle bytes = open_pvar(session, "tutti_bytes", MPI_T_PVAR_CLASS_AGGREGATE);
    MPI_T_pvar_handle rail = open_pvar(session, "tutti_rail_sent_bytes", MPI_T_PVAR_CLASS_AGGREGATE);
    MPI_T_pvar_handle timer = open_pvar(session, "tutti_waited_seconds", MPI_T_PVAR_CLASS_TIMER);
    exchange(comm);
    CHECK(count_of(session, calls) == 0 && !MPI_T_pvar_read(session, timer, &waited) && waited == 0);

    SUCCEEDS(MPI_T_pvar_start(session, MPI_T_PVAR_ALL_HANDLES));
    exchange(comm);
    SUCCEEDS(MPI_T_pvar_stop(session, bytes));
    exchange(comm);
    MPI_Comm_free(&comm);
    CHECK(count_of(session, calls) == 4 && count_of(session, bytes) == 2000);
    CHECK(!MPI_T_pvar_readreset(session, calls, &count) && count == 4 && count_of(session, calls) == 0);
    SUCCEEDS(MPI_T_pvar_write(session, calls, &(unsigned long long){50}));
    exchange(WORLD);
    CHECK(count_of(session, calls) == 52 && !MPI_T_pvar_reset(session, calls) && count_of(session, calls) == 0);
    MPI_Barrier(WORLD);
    CHECK(size == 1 || count_of(session, rail) >= 3000); /* so the write to TUTTI_TRANSPORTS has had its effect */

    GIVES(MPI_T_pvar_read(whole_run, calls, &count), MPI_T_ERR_INVALID_HANDLE);
    GIVES(MPI_T_pvar_read(session, MPI_T_PVAR_ALL_HANDLES, &count), MPI_T_ERR_INVALID_HANDLE);
    CHECK(!MPI_T_pvar_handle_free(session, &calls) && calls == MPI_T_PVAR_HANDLE_NULL);
    copy = session;
    CHECK(!MPI_T_pvar_session_free(&session) && session == MPI_T_PVAR_SESSION_NULL);
    GIVES(MPI_T_pvar_start(copy, bytes), MPI_T_ERR_INVALID_SESSION);
}

void tool_after_finalize(void)
{
    CHECK(count_of(whole_run, all_calls) >= 8 && count_of(whole_run, all_sent) >= 4000);
    SUCCEEDS(MPI_T_finalize());
    GIVES(MPI_T_finalize(), MPI_T_ERR_NOT_INITIALIZED);
    SUCCEEDS(MPI_T_init_thread(MPI_THREAD_SINGLE, &(int){0}));
    GIVES(MPI_T_pvar_stop(whole_run, all_calls), MPI_T_ERR_INVALID_SESSION);
    SUCCEEDS(MPI_T_finalize());
}
