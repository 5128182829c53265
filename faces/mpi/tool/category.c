/* The lists of variables, and their categories: a root, which has one for the settings and one for the counters. */
#include "tool.h"

static const struct category {
    const char *name, *description;
    enum tool_list list; /* it has all of these, but for itself */
} categories[] = {
    {"tutti", "All of Tutti's variables.", TOOL_CATEGORIES},
    {"tutti_settings", "The settings, which can be written until MPI is initialized.", TOOL_CVARS},
    {"tutti_counters", "The counters, each summed over the process's communicators and links.", TOOL_PVARS},
};

static bool is_category(int index)
{
    return (unsigned)index < COUNT_OF(categories);
}

static bool find_name(enum tool_list list, int index, char name[TOOL_NAME_BYTES])
{
    if (list == TOOL_CATEGORIES)
        return is_category(index) && text_copy(name, TOOL_NAME_BYTES, categories[index].name);
    return list == TOOL_CVARS ? cvar_name(index, name) : list == TOOL_PVARS && pvar_name(index, name);
}

static int length_of(enum tool_list list)
{
    char name[TOOL_NAME_BYTES];
    int length = 0;
    while (find_name(list, length, name))
        length++;
    return length;
}

int mpi_t_get_num(int *number, int list)
{
    if (!number)
        return MPI_T_ERR_INVALID;
    *number = length_of(list);
    return MPI_SUCCESS;
}

int mpi_t_get_index(const char *name, int *index, int list)
{
    char own[TOOL_NAME_BYTES];
    if (!name || !index)
        return MPI_T_ERR_INVALID;
    for (int i = 0; find_name(list, i, own); i++) {
        if (strcmp(own, name) == 0) {
            *index = i;
            return MPI_SUCCESS;
        }
    }
    return MPI_T_ERR_INVALID_NAME;
}

int mpi_t_pvar_get_index(const char *name, int var_class, int *index)
{
    int found, its_class;
    TRY(mpi_t_get_index(name, index ? &found : NULL, TOOL_PVARS));
    TRY(mpi_t_pvar_get_info(found, NULL, NULL, NULL, &its_class, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL));
    if (its_class != var_class)
        return MPI_T_ERR_INVALID_NAME;
    *index = found;
    return MPI_SUCCESS;
}

static int first_member(enum tool_list list)
{
    return list == TOOL_CATEGORIES;
}

static int member_total(int category, enum tool_list list)
{
    return categories[category].list == list ? length_of(list) - first_member(list) : 0;
}

int mpi_t_category_get_info(int index, char *name, int *name_len, char *desc, int *desc_len, int *num_cvars,
                            int *num_pvars, int *num_categories)
{
    if (!is_category(index))
        return MPI_T_ERR_INVALID_INDEX;
    tell_text(name, name_len, categories[index].name);
    tell_text(desc, desc_len, categories[index].description);
    TELL(num_cvars, member_total(index, TOOL_CVARS));
    TELL(num_pvars, member_total(index, TOOL_PVARS));
    TELL(num_categories, member_total(index, TOOL_CATEGORIES));
    return MPI_SUCCESS;
}

int mpi_t_category_get_num_events(int index, int *num_events)
{
    return is_category(index) ? mpi_t_get_num(num_events, TOOL_NOTHING) : MPI_T_ERR_INVALID_INDEX;
}

int mpi_t_category_get_members(int index, int len, int indices[], int list)
{
    if (!is_category(index))
        return MPI_T_ERR_INVALID_INDEX;
    if (len < 0 || (len && !indices))
        return MPI_T_ERR_INVALID;
    for (int i = 0, total = member_total(index, list); i < MIN(len, total); i++)
        indices[i] = first_member(list) + i;
    return MPI_SUCCESS;
}

/* The categories never change. */
int mpi_t_category_changed(int *update_number)
{
    return mpi_t_get_num(update_number, TOOL_NOTHING);
}
