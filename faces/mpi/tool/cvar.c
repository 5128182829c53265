/* Control variables, which are the settings, and the enumerations of those that are a choice. */
#include "tool.h"

#include <locale.h>
#include <stdio.h>

struct cvar_handle {
    struct tool_item item;
    int index;
};

static struct tool_item *handles;

/* MPI lets no variable change its scope. So that is MPI_T_SCOPE_READONLY for good if the first tool comes too late. */
static enum { UNOPENED, OPENED_EARLY, OPENED_LATE } opening;

static bool is_too_late(void)
{
    return process.world || process.phase != UNINITIALIZED;
}

void cvars_open(void)
{
    if (opening == UNOPENED)
        opening = is_too_late() ? OPENED_LATE : OPENED_EARLY;
}

void cvars_close(void)
{
    while (item_free(&handles, handles))
        continue;
}

static int find_setting(int index, tutti_setting_info *setting)
{
    return tutti_setting_at(index, setting) == TUTTI_OK ? MPI_SUCCESS : MPI_T_ERR_INVALID_INDEX;
}

bool cvar_name(int index, char name[TOOL_NAME_BYTES])
{
    tutti_setting_info setting;
    return !find_setting(index, &setting) && text_copy(name, TOOL_NAME_BYTES, setting.name);
}

/* ---- Enumerations: the handle of each is its setting's index plus 1 ---- */

static int choice_count(const tutti_setting_info *setting)
{
    int count = 0;
    while (setting->choices[count])
        count++;
    return count;
}

static int find_enum(MPI_T_enum handle, tutti_setting_info *setting)
{
    uintptr_t index = (uintptr_t)handle - 1;
    return index <= INT_MAX && !find_setting((int)index, setting) && setting->choices ? MPI_SUCCESS
                                                                                      : MPI_T_ERR_INVALID_HANDLE;
}

int mpi_t_enum_get_info(MPI_T_enum enumtype, int *num, char *name, int *name_len)
{
    tutti_setting_info setting;
    TRY(find_enum(enumtype, &setting));
    TELL(num, choice_count(&setting));
    tell_text(name, name_len, setting.name);
    return MPI_SUCCESS;
}

int mpi_t_enum_get_item(MPI_T_enum enumtype, int index, int *value, char *name, int *name_len)
{
    tutti_setting_info setting;
    TRY(find_enum(enumtype, &setting));
    if (index < 0 || index >= choice_count(&setting))
        return MPI_T_ERR_INVALID_INDEX;
    TELL(value, index);
    tell_text(name, name_len, setting.choices[index]);
    return MPI_SUCCESS;
}

/* ---- Variables ---- */

int mpi_t_cvar_get_info(int index, char *name, int *name_len, int *verbosity, MPI_Datatype *datatype,
                        MPI_T_enum *enumtype, char *desc, int *desc_len, int *bind, int *scope)
{
    tutti_setting_info setting;
    TRY(find_setting(index, &setting));
    tell_text(name, name_len, setting.name);
    tell_text(desc, desc_len, setting.help);
    TELL(verbosity, MPI_T_VERBOSITY_USER_BASIC);
    TELL(datatype, setting.kind == TUTTI_SETTING_TEXT   ? MPI_CHAR
                   : setting.kind == TUTTI_SETTING_REAL ? MPI_DOUBLE
                                                        : MPI_INT);
    TELL(enumtype, setting.choices ? (MPI_T_enum)((uintptr_t)index + 1) : MPI_T_ENUM_NULL);
    TELL(bind, MPI_T_BIND_NO_OBJECT);
    TELL(scope, opening == OPENED_LATE ? MPI_T_SCOPE_READONLY : MPI_T_SCOPE_ALL);
    return MPI_SUCCESS;
}

int mpi_t_cvar_handle_alloc(int index, void *object, MPI_T_cvar_handle *handle, int *count)
{
    tutti_setting_info setting;
    (void)object;
    TRY(find_setting(index, &setting));
    if (!handle)
        return MPI_T_ERR_INVALID;
    struct cvar_handle *created = item_add(&handles, sizeof *created);
    created->index = index;
    *handle = (MPI_T_cvar_handle)created;
    TELL(count, setting.kind == TUTTI_SETTING_TEXT ? TUTTI_SETTING_BYTES : 1);
    return MPI_SUCCESS;
}

int mpi_t_cvar_handle_free(MPI_T_cvar_handle *handle)
{
    if (!handle || !item_free(&handles, *handle))
        return MPI_T_ERR_INVALID_HANDLE;
    *handle = MPI_T_CVAR_HANDLE_NULL;
    return MPI_SUCCESS;
}

static int begin_access(MPI_T_cvar_handle handle, const void *buf, tutti_setting_info *setting)
{
    const struct cvar_handle *found = (struct cvar_handle *)*item_link(&handles, handle);
    return !found ? MPI_T_ERR_INVALID_HANDLE : !buf ? MPI_T_ERR_INVALID : find_setting(found->index, setting);
}

/* A text that is invalid is still read: it is MPI_Init that refuses it. */
int mpi_t_cvar_read(MPI_T_cvar_handle handle, void *buf)
{
    tutti_setting_info setting;
    TRY(begin_access(handle, buf, &setting));
    if (setting.kind == TUTTI_SETTING_TEXT)
        tutti_setting(setting.name, buf);
    else if (setting.kind == TUTTI_SETTING_REAL)
        *(double *)buf = setting.number;
    else
        *(int *)buf = (int)setting.number;
    return MPI_SUCCESS;
}

/* A default such as 0 for "auto" may be no valid text, so it is written as an empty one. */
static const char *text_of_number(const tutti_setting_info *setting, double number, char text[TOOL_NAME_BYTES])
{
    if (number == setting->default_number)
        return "";
    if (setting->choices)
        return number >= 0 && number < choice_count(setting) ? setting->choices[(int)number] : NULL;
    locale_t plain = require_memory(newlocale(LC_NUMERIC_MASK, "C", NULL)); /* the program's may have a decimal comma */
    locale_t own = uselocale(plain);
    snprintf(text, TOOL_NAME_BYTES, "%.17g", number);
    freelocale(uselocale(own));
    return text;
}

int mpi_t_cvar_write(MPI_T_cvar_handle handle, const void *buf)
{
    tutti_setting_info setting;
    char digits[TOOL_NAME_BYTES];
    TRY(begin_access(handle, buf, &setting));
    if (is_too_late())
        return MPI_T_ERR_CVAR_SET_NEVER;
    const char *text = buf;
    if (setting.kind != TUTTI_SETTING_TEXT)
        text = text_of_number(&setting, setting.kind == TUTTI_SETTING_REAL ? *(const double *)buf : *(const int *)buf,
                              digits);
    if (!text)
        return MPI_T_ERR_INVALID;
    switch (tutti_setting_override(setting.name, text)) {
    case TUTTI_OK: return MPI_SUCCESS;
    case TUTTI_ERR_USAGE: return MPI_T_ERR_CVAR_SET_NOT_NOW;
    case TUTTI_ERR_MEMORY: return MPI_T_ERR_MEMORY;
    default: tutti_warn(tutti_last_error()); return MPI_T_ERR_INVALID; /* the code cannot say what is wrong */
    }
}
