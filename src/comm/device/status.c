/* Querying an attached rank's device, and reporting its errors. Any thread may call these. */
#include "comm/device/attached.h"

tutti_status device_fail(tutti_comm *comm, tutti_status status, const char *verb)
{
    engine_lock(comm->engine);
    comm_fail_everywhere(
        comm, status,
        TEXT("%s on \"%s\": %s: %s", verb, comm->name, MEMBER_TEXT(&comm->team, comm->team.rank), tutti_last_error()));
    engine_unlock(comm->engine);
    return comm_error(comm);
}

bool proxy_enter(struct proxy *proxy)
{
    proxy->callers++;
    return !proxy->is_detached; /* pairs with device_detach(), which sets is_detached and then reads callers */
}

void proxy_leave(struct proxy *proxy)
{
    proxy->callers--;
}

bool device_is_idle(tutti_comm *comm, bool waits)
{
    if (!comm->proxy || comm->is_inherited)
        return true;
    tutti_status status = proxy_enter(comm->proxy) ? context_query(&comm->proxy->context, waits) : TUTTI_OK;
    proxy_leave(comm->proxy);
    if (is_error(status))
        device_fail(comm, status, "synchronize");
    return status != TUTTI_PENDING;
}

tutti_device tutti_comm_device(const tutti_comm *comm)
{
    return comm && comm->proxy ? comm->proxy->context.device : (tutti_device){TUTTI_HOST};
}
