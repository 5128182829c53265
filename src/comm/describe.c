/* The facts that `tutti info` prints, gathered from each layer. */
#include "boot/conn.h"
#include "boot/launcher.h"
#include "comm/progress.h"
#include "device/vendor.h"
#include "stack/stack.h"

#include <stdio.h>

static void describe_build(fact_visitor *visit, void *context)
{
    visit(&(tutti_fact){"build", "version", tutti_version(), ""}, context);
    visit(&(tutti_fact){"build", "wire version", TEXT("%d", WIRE_VERSION), ""}, context);
    visit(&(tutti_fact){"build", "compiler", __VERSION__, ""}, context);
}

static void describe_link(const char *name, bool is_on, fact_visitor *visit, void *context)
{
    visit(&(tutti_fact){"components", name, is_on ? "on" : "off", is_on ? "" : "TUTTI_TRANSPORTS leaves it out"},
          context);
}

static void describe_kernels(const struct kernel_set *chosen, fact_visitor *visit, void *context)
{
    char names[64] = "";
    for (int i = 0; kernel_set_at(i); i++)
        text_append(names, sizeof names, "%s%s", i ? ", " : "", kernel_set_at(i)->name);
    visit(&(tutti_fact){"kernels", "chosen", chosen ? chosen->name : "none", ""}, context);
    visit(&(tutti_fact){"kernels", "available", names, ""}, context);
}

tutti_status tutti_describe(fact_visitor *visit, void *context)
{
    if (!visit)
        return fail(TUTTI_ERR_ARGUMENT, "visit is NULL");
    struct settings given;
    const struct kernel_set *chosen;
    char cause[ERROR_BYTES];
    tutti_status status = settings_read(&given, false);
    snprintf(cause, sizeof cause, "%s", tutti_last_error());
    if (kernels_choose(given.kernels, &chosen) != TUTTI_OK && status == TUTTI_OK) {
        status = TUTTI_ERR_SETTING;
        snprintf(cause, sizeof cause, "%s", tutti_last_error());
    }

    describe_build(visit, context);
    describe_link("shm", given.transports & TRANSPORT_SHM, visit, context);
    describe_link("tcp", given.transports & TRANSPORT_TCP, visit, context);
    nics_describe(&given, visit, context);
    launcher_describe(visit, context);
    stacks_describe(visit, context);
    describe_kernels(chosen, visit, context);
    devices_describe(visit, context);
    machine_describe(visit, context);
    addresses_describe(given.socket_ifname, visit, context);
    adapters_describe(&given, visit, context);
    settings_describe(visit, context);
    return fail(status, "%s", cause);
}
